"""Runs Nsight Compute's command: on a replay of one launch, or to print a report as CSV."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from xeforge._core.errors import InputError, XeforgeError
from xeforge._isolation.policy import Policy
from xeforge._worker import isolation, watch

_SECONDS = 300.0
_SECTIONS = (
    *("SpeedOfLight", "ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis", "LaunchStats"),
    *("MemoryWorkloadAnalysis_Tables", "Occupancy", "SourceCounters", "WarpStateStats"),
)


def find() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("ncu") or shutil.which("ncu", path=toolkit)


def _run(
    arguments: Sequence[object], output: Path, env: Mapping[str, str], policy: Policy | None = None
) -> str:
    """Why it failed, if it did."""
    command = [find() or "ncu", *map(str, arguments)]
    try:
        ended = watch.run(command, dict(env, LC_ALL="C"), output, _SECONDS, policy=policy)
    except OSError as error:
        return f"ncu does not start: {error.strerror}"
    if not ended.status:
        return ended.passed
    with output.open(errors="replace") as file:
        lines = [line.strip() for line in file.readlines(1 << 16) if line.strip()]
    errors = [line.removeprefix("==ERROR== ") for line in lines if line.startswith("==ERROR==")]
    return (errors or lines[-1:] or [f"exit status {ended.status}"])[0][:300]


def export(report: Path, folder: Path, last: int | None) -> list[Path]:
    """Writes the raw page and the source page into the folder."""
    if not find():
        raise InputError(
            f"only ncu can read {report}, and it is not installed",
            "Where it is, run `ncu -i REPORT --csv --page raw`, and again with "
            "`--page source --print-source cuda,sass`.",
        )
    common = ["--import", report, "--csv"]
    only = ["--launch-skip", last] if last else []
    raw = folder / "raw.csv"
    source = folder / "source.csv"
    if problem := _run([*common, "--page", "raw"], raw, os.environ):
        raise InputError(f"ncu cannot read {report}: {problem}")
    # A report with no source counters has no such page.
    _run([*common, "--page", "source", "--print-source", "cuda,sass", *only], source, os.environ)
    return [raw, source]


def collect(program: Sequence[object], kernel: str, folder: Path, env: Mapping[str, str]) -> Path:
    """Profiles the launches of one kernel that a program makes, and returns the report."""
    options = [word for section in _SECTIONS for word in ("--section", section)]
    # By default ncu locks the GPU's clocks, and leaves them so if it is killed.
    options += ["--clock-control", "none"]
    options += ["--profile-from-start", "off", "--kernel-name", kernel]
    env = {name: value for name, value in env.items() if name != "TRITON_DISABLE_LINE_INFO"}
    arguments = [*options, "--export", folder / "launches", *program]
    with isolation.policy(env, [folder]) as policy:
        problem = _run(arguments, folder / "log", env, policy)
    report = next(folder.glob("launches.ncu-rep*"), None)
    if problem or report is None:
        raise XeforgeError(problem or "it saw no launch")
    return report
