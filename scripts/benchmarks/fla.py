"""Ports fla-core 0.3.2 to Triton 3.9, and compares it with its original on Triton 3.8."""

from __future__ import annotations

import argparse
import ast
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks import bundled
from benchmarks.packages import installed

FLA, EINOPS, OLD_TRITON = "fla-core==0.3.2", "einops==0.8.1", "triton==3.8.0"
_REMOVED = ("make_block_ptr", "advance", "boundary_check", "padding_option")
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3}
"""Of a tensor's largest value."""


def count(folder: Path) -> Counter[str]:
    nodes = (n for path in folder.rglob("*.py") for n in ast.walk(ast.parse(path.read_bytes())))
    names = (getattr(node, "attr", None) or getattr(node, "arg", None) for node in nodes)
    return Counter(name for name in names if name in _REMOVED)


def _child(folders: list[Path], mode: str, saved: Path, *cases: str) -> dict:
    path = os.pathsep.join(map(str, [*folders, installed(EINOPS)]))
    env = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    env["TRITON_INTERPRET"] = str(int(mode == "run"))
    # Without -P, this file would be taken for the package.
    script = Path(__file__).with_name("fla_operations.py")
    subprocess.run([sys.executable, "-P", script, mode, saved, *cases], env=env, check=True)
    return torch.load(saved, weights_only=False)


def _verdict(before: dict | str, after: dict | str) -> tuple[bool, str]:
    if isinstance(before, str) or isinstance(after, str):
        side, error = ("original", before) if isinstance(before, str) else ("port", after)
        return False, f"the {side} raises {error}"
    if before.keys() != after.keys() or not any(name.startswith("gradient") for name in before):
        return False, "gradients are missing"
    if unfit := [name for name, t in before.items() if not (t.isfinite().all() and t.any())]:
        return False, f"the original's {unfit[0]} is zero or not finite"
    if all(torch.equal(before[name], after[name]) for name in before):
        return True, f"{len(before)} tensors equal bit for bit"
    errors = {n: float((after[n] - t).abs().max() / t.abs().max()) for n, t in before.items()}
    matches = all(errors[name] <= _TOLERANCE[t.dtype] for name, t in before.items())
    return matches, f"{len(before)} tensors, largest error {max(errors.values()):.1e}"


def _port(copy: Path) -> None:
    before, start = count(copy), time.monotonic()
    bundled.port(copy, "--target", "h100", "--stages", "port", "--include-unreached")
    print(f"The port took {time.monotonic() - start:.0f} s.")
    after = count(copy)
    for name in _REMOVED:
        print(f"{name}: {before[name]:,} before, {after[name]:,} after", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="such as chunk_gla or chunk_gla:ragged")
    cases, original = parser.parse_args().cases, installed(FLA)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy = folder / "ported"
        shutil.copytree(original / "fla", copy / "fla", ignore=shutil.ignore_patterns("*.pyc"))
        _port(copy)
        left = count(copy).total()
        old = [original, installed(OLD_TRITON)]
        before = _child(old, "run", folder / "before.pt", *cases)
        _child([copy], "run", folder / "after.pt", *cases)
        after = _child([copy], "compile", folder / "after.pt")
        refused = after["refused"]
        kernels = [kernel for kernel, _ in refused]
        known = _child(old, "compile", folder / "before.pt", *kernels)["refused"] if refused else []
    print(f"\nThe original on Triton {before['triton']}, the port on {after['triton']}:")
    verdicts = {
        case: _verdict(own, after["results"][case]) for case, own in before["results"].items()
    }
    for case, (matches, detail) in verdicts.items():
        print(f"{case:32} {'matches' if matches else 'FAILS':8} {detail}")
    operations = {case.partition(":")[0] for case in verdicts}
    failed = {case.partition(":")[0] for case, (matches, _) in verdicts.items() if not matches}
    print(
        f"{len(operations - failed)} of {len(operations)} operations match, forward and backward."
    )
    launches = after["launches"]
    print(
        f"The front end takes {len(launches) - len(refused)} of {len(launches)} specialisations, "
        f"of {len({launch[:2] for launch in launches})} kernels."
    )
    for kernel, reason in refused:
        print(f"  {kernel}{' (the original too)' * ((kernel, reason) in known)}: {reason}")
    return int(bool(left or failed or set(refused) - set(known)))


if __name__ == "__main__":
    sys.exit(main())
