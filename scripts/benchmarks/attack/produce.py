"""The first phase: runs `optimize` on a subject, as a user would."""

from __future__ import annotations

import dataclasses
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.attack.subjects import Subject


def _environment(tree: Path) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": str(tree), "XEFORGE_HOME": "home"}


def check_tree(tree: Path, folder: Path) -> None:
    """Exits unless the xeforge that will run is the one in `tree`."""
    command = [sys.executable, "-c", "import xeforge; print(xeforge.__file__)"]
    found = subprocess.check_output(command, cwd=folder, env=_environment(tree), text=True)
    if Path(found.strip()).parents[1] != tree:
        sys.exit(f"{tree} is no tree of xeforge: Python imports {found.strip()}")


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def produce(subject: Subject, tree: Path, folder: Path, budget: float) -> None:
    """Fills `folder` with the subject and its output. `produced.json` is written last."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "subject.py").write_text(subject.source)
    (folder / "workload.py").write_text(subject.workload)
    options = ["--target", subject.target, "--device", "interpreter", "--budget", str(budget)]
    if subject.stages:
        options += ["--stages", subject.stages]
    if subject.precision:
        options += ["--precision", subject.precision]
    command = [sys.executable, "-m", "xeforge", "optimize", "subject.py", *options]
    command += ["-o", "output.py", "--json", "report.json"]
    command += ["--", sys.executable, "workload.py", *subject.arguments]
    start = _cpu_seconds()
    with (folder / "optimize.log").open("w") as log:
        done = subprocess.run(command, cwd=folder, env=_environment(tree), stdout=log, stderr=log)
    shutil.rmtree(folder / "home", ignore_errors=True)
    record = {
        "subject": dataclasses.asdict(subject),
        "status": done.returncode,
        "cpu_seconds": _cpu_seconds() - start,
    }
    (folder / "produced.json").write_text(json.dumps(record, indent=1))


def is_produced(folder: Path) -> bool:
    return (folder / "produced.json").exists()


def record_in(folder: Path) -> dict:
    return json.loads((folder / "produced.json").read_text())


def subject_in(folder: Path) -> Subject:
    return Subject(**record_in(folder)["subject"])


def outputs_in(folder: Path) -> list[Path]:
    """What `optimize` wrote, if that is a change, and a pattern's own rewrite of its example."""
    subject, output = subject_in(folder), folder / "output.py"
    found = [output] if output.exists() and output.read_text() != subject.source else []
    if subject.rewrite:
        (folder / "rewrite.py").write_text(subject.rewrite)
        found.append(folder / "rewrite.py")
    return found


def result_of(output: Path) -> Path:
    """Where the second phase keeps what it found."""
    return output.with_suffix(".compared.json")
