"""Sets what `optimize` writes against the original, on calls that xeforge never saw."""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks import packages
from benchmarks.attack import produce, subjects
from benchmarks.attack.subjects import Subject

_ROOT = Path(__file__).resolve().parents[3]
_TRITON_WITH_BLOCK_POINTERS = "triton==3.8.0"
_COLUMNS = (
    "subjects",
    "failed runs",
    "changed",
    "compared",
    "calls",
    "new statements",
    "of them run",
    "with a difference",
)


def compare(outputs: list[Path], calls_of_a_kind: int) -> None:
    """Runs the second phase, on an older Triton where the original needs one."""
    groups = defaultdict(list)
    for output in outputs:
        groups["make_block_ptr" in produce.subject_in(output.parent).source].append(output)
    for has_block_pointers, group in groups.items():
        path = [_ROOT / "scripts"]
        if has_block_pointers:
            path.append(packages.installed(_TRITON_WITH_BLOCK_POINTERS))
        environment = os.environ | {
            "TRITON_INTERPRET": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(map(str, path)),
        }
        command = [sys.executable, "-m", "benchmarks.attack.worker", str(calls_of_a_kind), *group]
        subprocess.run(command, env=environment, check=True)


def _report(folders: list[Path]) -> bool:
    """Prints each difference and a table. Returns whether all was compared, and none was found."""
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    is_clean = True
    for folder in folders:
        group = folder.parent.name
        rows[group]["subjects"] += 1
        if produce.record_in(folder)["status"]:
            rows[group]["failed runs"] += 1
            print(f"{group}/{folder.name}: `optimize` failed: see {folder / 'optimize.log'}")
        for output in produce.outputs_in(folder):
            name, row = f"{group}/{folder.name}/{output.name}", rows[group]
            if output.name == "rewrite.py":
                row = rows["pattern's rewrite"]
                row["subjects"] += 1
            row["changed"] += 1
            if not produce.result_of(output).exists():
                print(f"{name}: the comparison did not finish")
                is_clean = False
                continue
            result = json.loads(produce.result_of(output).read_text())
            if not result["compared"]:
                print(f"{name}: not compared, since the original handles no call here")
                continue
            row.update(compared=1, calls=sum(result["compared"].values()))
            row["new statements"] += result["new_statements"]
            row["of them run"] += result["new_statements"] - len(result["not_run"])
            for kind, found in result["differences"].items():
                print(f"{name}: DIFFERENT, {kind}: {found['difference']}")
                print(f"    {found['call']} {found['how']}")
            if result["differences"]:
                row["with a difference"] += 1
                is_clean = False
    print("| |", " | ".join(_COLUMNS), "|")
    print("| --- " * (len(_COLUMNS) + 1) + "|")
    for group, row in rows.items():
        print(f"| {group} |", " | ".join(str(row[column]) for column in _COLUMNS), "|")
    return is_clean


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/bench attack", description=__doc__)
    parser.add_argument("clone", type=Path, help="a clone of TritonBench; it needs no checkout")
    parser.add_argument(
        "names", nargs="*", default=["*"], help="such as kernel/softmax, 'pattern/*'"
    )
    parser.add_argument("--tree", type=Path, default=_ROOT, help="the xeforge to run")
    parser.add_argument("--work", type=Path, help="where results are kept between runs")
    parser.add_argument("--phase", choices=("produce", "compare"), help="run only this one")
    parser.add_argument(
        "--redo", action="store_true", help="drop what the phases kept for the names"
    )
    parser.add_argument("--budget", type=float, default=40, help="seconds of search for a subject")
    parser.add_argument("--calls", type=int, default=12, help="calls of each kind for an output")
    return parser


def main() -> None:
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    tree = arguments.tree.resolve()
    work = (arguments.work or packages.cache() / "attack" / tree.name).resolve()
    work.mkdir(parents=True, exist_ok=True)
    produce.check_tree(tree, work)
    known = [
        *subjects.kernels(tree),
        *subjects.examples(tree),
        *subjects.operators(arguments.clone),
    ]
    chosen: dict[Path, Subject] = {}
    for name in arguments.names:
        if not (matches := [each for each in known if fnmatch.fnmatch(each.name, name)]):
            parser.error(f"no subject is named {name}")
        chosen |= {work / each.name: each for each in matches}
    if arguments.phase != "compare":
        for folder, subject in chosen.items():
            if arguments.redo or not produce.is_produced(folder):
                print(f"optimizing {subject.name}", file=sys.stderr, flush=True)
                produce.produce(subject, tree, folder, arguments.budget)
    if arguments.phase != "produce":
        folders = list(filter(produce.is_produced, chosen))
        outputs = [output for folder in folders for output in produce.outputs_in(folder)]
        for output in outputs if arguments.redo else ():
            produce.result_of(output).unlink(missing_ok=True)
        compare([each for each in outputs if not produce.result_of(each).exists()], arguments.calls)
        sys.exit(0 if _report(folders) else 1)


if __name__ == "__main__":
    main()
