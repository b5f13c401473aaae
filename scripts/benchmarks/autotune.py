"""Sets xeforge's search against exhaustive `triton.autotune` on the `opencl` device, both cold."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import bundled, usual

CASES = {
    "matmul": (
        (256, 1024, 512),
        {
            "BLOCK_M": (16, 32, 64, 128),
            "BLOCK_N": (16, 32, 64, 128),
            "BLOCK_K": (16, 32),
            "num_warps": (4, 8, 16, 32),
        },
    ),
    "transpose": (
        (2000, 2000),
        dict.fromkeys(("ROWS", "COLUMNS"), (8, 16, 32, 64, 128)) | {"num_warps": (2, 4, 8, 16)},
    ),
    "row_sum": (
        (2000, 4000),
        {"ROWS": (1, 2, 4, 8, 16), "COLUMNS": (32, 64, 128, 256, 512), "num_warps": (1, 2, 4, 8)},
    ),
}
"""For each kernel: its sizes, and the grid of at least 100 configs."""


def _source(name: str, tuned: bool = False) -> str:
    """The transpose gets a size for each side of its tile, since one size makes too few configs."""
    if (own := Path(__file__).with_name("tiled") / f"{name}.py").exists():
        decorator = "@triton.autotune([triton.Config({}), triton.Config({})], key=[])\n@triton.jit"
        opened = (
            own.read_text().replace("@triton.jit", decorator).replace(", ROWS=8, COLUMNS=8", "")
        )
        return opened if tuned else own.read_text()
    text = (bundled.KERNELS / f"{name}.py").read_text()
    text = usual.autotuned(name, text) if tuned else text
    edits = {
        "n_rows, m['TILE']": "n_rows, m['ROWS']",
        "n_cols, m['TILE']": "n_cols, m['COLUMNS']",
        "TILE: tl.constexpr": "ROWS: tl.constexpr, COLUMNS: tl.constexpr",
        "(0) * TILE + tl.arange(0, TILE)": "(0) * ROWS + tl.arange(0, ROWS)",
        "(1) * TILE + tl.arange(0, TILE)": "(1) * COLUMNS + tl.arange(0, COLUMNS)",
        "TILE=TILE": "ROWS=TILE, COLUMNS=TILE",
    }
    for old, new in edits.items() if name == "transpose" else ():
        text = text.replace(old, new)
    return text


def _script(script: str, name: str, path: Path, *others: object) -> list:
    command = [Path(__file__).with_name(script), name, path, *others]
    return json.loads(bundled.run(path, command, "max1550", "opencl").splitlines()[-1])


def _row(name: str, folder: Path, limited: bool) -> str:
    (path := folder / f"{name}.py").write_text(_source(name))
    (opened := folder / "opened.py").write_text(_source(name, tuned=True))
    code = f"import runpy; k = runpy.run_path({str(path)!r}); "
    code += f"k[{name!r}](*k['make_inputs'](*{CASES[name][0]}))"
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/theirs"
    count, exhaustive = _script("exhaustive.py", name, opened)
    os.environ.update(XEFORGE_HOME=f"{folder}/home", TRITON_CACHE_DIR=f"{folder}/ours")
    budget = ("--budget", str(exhaustive / 5)) * limited
    options = ("--device", "opencl", "--stages", "tune", *budget, "--", sys.executable, "-c", code)
    report = bundled.optimize(path, path, *options)
    theirs, ours = _script("wall_times.py", name, opened, path, json.dumps(CASES[name][0]))
    seconds, (search,) = report["seconds"], report["operations"][0]["searches"].values()
    return (
        f"| {name} | {count} | {exhaustive:.0f} | {theirs:,.0f} | {search['trials']} "
        f"| {seconds['search']:.0f} "
        f"| {ours:,.0f} | {theirs / ours:.2f} | {seconds['search'] / exhaustive:.2f} "
        f"| {seconds['verification']:.0f} | {seconds['total']:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(CASES))
    parser.add_argument("--no-budget", action="store_true", help="do not limit it to a fifth")
    arguments = parser.parse_args()
    columns = (
        *("kernel", "configs", "exhaustive s", "its best us", "trials", "search s", "our best us"),
        *("score", "share of the time", "verification s", "whole command s"),
    )
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for name in arguments.kernels:
        with tempfile.TemporaryDirectory() as folder:
            print(_row(name, Path(folder), not arguments.no_budget), flush=True)


if __name__ == "__main__":
    main()
