"""Sets xeforge's search against exhaustive `triton.autotune` on the `opencl` device, both cold."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import bundled

CASES = {
    "linear_gelu": (
        (512, 512, 512),
        {
            "TILE_T": (16, 32, 64, 128),
            "TILE_O": (16, 32, 64),
            "TILE_I": (16, 32, 64),
            "num_warps": (4, 8, 16),
        },
    ),
    "attention": (
        (1, 4, 512, 32),
        {
            "BLOCK_Q": (16, 32, 64, 128, 256),
            "BLOCK_KV": (16, 32, 64, 128),
            "num_warps": (2, 4, 8, 16, 32),
        },
    ),
    "transpose": (
        (2048, 2048),
        {"ROWS": (8, 16, 32, 64, 128), "COLUMNS": (8, 16, 32, 64, 128), "num_warps": (1, 2, 4, 8)},
    ),
}
"""For each kernel: its sizes, and the grid of at least 100 configs."""


def _source(name: str) -> str:
    """The transpose gets a size for each side of its tile, since one size makes too few configs."""
    text = (bundled.KERNELS / f"{name}.py").read_text()
    edits = {
        "TILE: tl.constexpr": "ROWS: tl.constexpr, COLUMNS: tl.constexpr",
        "(0) * TILE + tl.arange(0, TILE)": "(0) * ROWS + tl.arange(0, ROWS)",
        "(1) * TILE + tl.arange(0, TILE)": "(1) * COLUMNS + tl.arange(0, COLUMNS)",
        "TILE=TILE": "ROWS=TILE, COLUMNS=TILE",
    }
    for old, new in edits.items() if name == "transpose" else ():
        text = text.replace(old, new)
    return text


def _row(name: str, folder: Path) -> str:
    (path := folder / f"{name}.py").write_text(_source(name))
    code = f"import runpy; k = runpy.run_path({str(path)!r}); k[{name!r}](*k['make_inputs'](*{CASES[name][0]}))"
    os.environ.update(XEFORGE_HOME=f"{folder}/home", TRITON_CACHE_DIR=f"{folder}/ours")
    options = ("--device", "opencl", "--stages", "tune", "--", sys.executable, "-c", code)
    report = bundled.optimize(path, path, *options)
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/theirs"
    output = bundled.run(
        path, [Path(__file__).with_name("exhaustive.py"), name, path], "max1550", "opencl"
    )
    count, exhaustive, theirs, ours = json.loads(output.splitlines()[-1])
    seconds, (search,) = report["seconds"], report["operations"][0]["searches"].values()
    return (
        f"| {name} | {count} | {exhaustive:.0f} | {theirs:,.0f} | {search['trials']} | {seconds['search']:.0f} "
        f"| {ours:,.0f} | {theirs / ours:.2f} | {seconds['search'] / exhaustive:.2f} "
        f"| {seconds['verification']:.0f} | {seconds['total']:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(CASES))
    names = parser.parse_args().kernels
    columns = (
        *("kernel", "configs", "exhaustive s", "its best us", "trials", "search s", "our best us"),
        *("score", "share of the time", "verification s", "whole command s"),
    )
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(_row(name, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
