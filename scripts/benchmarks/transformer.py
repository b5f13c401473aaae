"""Ports the example transformer: each kernel alone, the plan, agents, and offload."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import bundled

_EXAMPLE, _AGENTS = bundled.ROOT / "examples/transformer", (1, 2, 4)


class Ports:
    """All run in one place, so that later ones resume the first one's searches."""

    def __init__(self, folder: Path, *options: str) -> None:
        self._folder, self._options = folder, options
        self.kept = [shutil.copytree(_EXAMPLE, folder / "original")]

    def __call__(self, *options: str) -> dict:
        copy = shutil.copytree(_EXAMPLE, self._folder / "transformer")
        workload = ("--", sys.executable, "transformer/model.py")
        report = bundled.port(copy, *self._options, *options, *workload)
        self.kept.append(copy.rename(self._folder / f"version{len(self.kept)}"))
        print(f"{' '.join(options)}: {report['seconds']['total']:.0f} s", file=sys.stderr)
        return report


def _rounded(report: dict) -> str:
    chosen = ((each["operation"], each["chosen"]["label"]) for each in report["plan"]["choices"])
    own = (f"{name} in {label}" for name, label in chosen if label not in ("original", "exact"))
    return ", ".join(own) or "nothing"


def _moves(report: dict) -> str:
    won = (each for each in report["plan"]["agents"] if each["won"])
    return next((f"from plan {each['plan']}: {'; '.join(each['moves'])}" for each in won), "")


def _code(folder: Path) -> tuple[bytes, ...]:
    return tuple(path.read_bytes() for path in sorted(folder.glob("*.py")))


def _offloads(report: dict) -> None:
    for each in report["offloads"]:
        print(f"{each['name']}: {'offloaded' if each['offloaded'] else 'left'}: {each['reason']}")


def predicted(port: Ports, max_errors: list[str]) -> None:
    reports = {n: port("--max-error", max_errors[0], "--agents", str(n)) for n in _AGENTS}
    totals = reports[1]["plan"]["totals"]
    rows = [(name, totals[name], "") for name in ("original", "each alone", "plan")]
    rows += [(f"{n} agents", r["plan"]["totals"]["agents"], r) for n, r in reports.items()]
    print("| version | predicted, us | ratio | output's error | moves |\n" + "| --- " * 5 + "|")
    for name, time, report in rows:
        ratio = totals["original"]["microseconds"] / time["microseconds"]
        rest = f"{report['plan']['error']:.1e} | {_moves(report)}" if report else "|"
        print(f"| {name} | {time['microseconds']:.1f} | {ratio:.2f} | {rest} |")
    print("\n| --max-error | measured error | rounded | predicted, us |\n" + "| --- " * 4 + "|")
    for limit in max_errors:
        plan = (report := port("--max-error", limit))["plan"]
        time = plan["totals"]["plan"]["microseconds"]
        print(f"| {limit} | {plan['error']:.1e} | {_rounded(report)} | {time:.1f} |", flush=True)
    _offloads(port("--max-error", max_errors[0], "--offload"))


def measured(port: Ports, max_error: str) -> None:
    budget = ("--max-error", max_error)
    # With a budget that never binds, each kernel takes its best from the same search as the plan.
    reports = {"each alone": port("--max-error", "0.99"), "plan": port(*budget)}
    reports |= {f"{n} agents": port(*budget, "--agents", str(n)) for n in _AGENTS}
    reports["4 agents, offload"] = port(*budget, "--agents", "4", "--offload")
    folders = [port.kept[0], *port.kept]
    timer = [Path(__file__).with_name("model_times.py"), *folders]
    output = bundled.run(port.kept[0] / "kernels.py", timer, "max1550", "opencl")
    rows = json.loads(next(line for line in output.splitlines() if line.startswith("[[")))
    print("| version | forward, us | ratio | with NumPy, us | ratio | output's error | moves |")
    print("| --- " * 7 + "|")
    names = ["original", "original again", *reports]
    first: dict[tuple[bytes, ...], str] = {}
    for name, folder, (forward, whole, error) in zip(names, folders, rows, strict=True):
        moves = _moves(reports[name]) if "agents" in name else ""
        # Rows with the same code differ by noise alone, which must not be read as a gain.
        if (same := first.setdefault(_code(folder), name)) != name:
            moves = f"same code as {same}"
        times = f"{forward:,.0f} | {rows[0][0] / forward:.2f} | {whole:,.0f}"
        print(f"| {name} | {times} | {rows[0][1] / whole:.2f} | {error:.1e} | {moves} |")
    print(f"The plan rounds {_rounded(reports['plan'])}.")
    _offloads(reports["4 agents, offload"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["opencl", "h100", "b580"])
    parser.add_argument("--max-errors", default="1e-2,1.7e-3,1e-5", help="the first is for agents")
    parser.add_argument("--budget", default="240", help="seconds for each run's searches")
    parser.add_argument("--keep", type=Path, help="a new folder to keep each version in")
    arguments = parser.parse_args()
    limits = arguments.max_errors.split(",")
    with tempfile.TemporaryDirectory() as name:
        for target in arguments.targets:
            print(f"\n{target}:", flush=True)
            folder = (arguments.keep or Path(name)).resolve() / target
            where = ("--device" if target == "opencl" else "--target", target)
            port = Ports(folder, *where, "--hot", "1", "--budget", arguments.budget)
            measured(port, limits[0]) if target == "opencl" else predicted(port, limits)


if __name__ == "__main__":
    main()
