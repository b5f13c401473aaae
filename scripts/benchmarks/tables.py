"""Tables of matmul timings from real GPUs, and the same problems as launches for xeforge to see."""

from __future__ import annotations

import argparse
import ast
import contextlib
import csv
import gzip
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import bundled
from xeforge._analysis.files import SourceFile
from xeforge._core.calls import Operation
from xeforge._core.settings import Settings
from xeforge._driver.session import open_context
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use

MATMULS = ("moving", "masked")
_SETTINGS = ("block_m", "block_n", "block_k", "num_warps", "num_stages")


@dataclass(frozen=True)
class Problem:
    sizes: tuple[int, int, int]
    strides: tuple[int, ...]
    dtype: str
    tf32: bool
    settings: list[tuple[int, ...]]
    us: np.ndarray

    @property
    def kind(self) -> str:
        return "tf32" if self.tf32 and self.dtype == "float32" else self.dtype

    def score(self, positions) -> float:
        """The best time in the table, over the best of those at these positions."""
        return float(self.us.min() / self.us[list(positions)].min())


def add_option(parser: argparse.ArgumentParser) -> None:
    default = bundled.ROOT.parent / "shared/timings"
    parser.add_argument("--timings", type=Path, default=default, help="the folder of tables")


def read(folder: Path, table: str) -> list[Problem]:
    if not (path := folder / f"{table}.csv.gz").is_file():
        raise SystemExit(f"error: there is no {path}. docs/benchmarks.md describes the tables")
    groups = defaultdict(list)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            m, n, k = (int(row.get(name) or row["size"]) for name in "mnk")
            usual = {"am": k, "ak": 1, "bk": n, "bn": 1}
            strides = tuple(int(row.get(f"stride_{name}", value)) for name, value in usual.items())
            dtype = row.get("dtype", "bfloat16" if "coverage" in row else "float16")
            groups[(m, n, k), strides, dtype, row.get("tf32") == "1"].append(row)
    problems = (
        Problem(
            *key,
            [tuple(int(r[n]) for n in _SETTINGS) for r in rows],
            np.array([float(r["us"]) for r in rows]),
        )
        for key, rows in groups.items()
    )
    return [problem for problem in problems if np.isfinite(problem.us).any()]


def mean(scores) -> float:
    return float(np.exp(np.mean(np.log(np.maximum(scores, 0.01)))))


@dataclass(frozen=True)
class Matmul:
    examiner: LaunchAnalyzer
    operation: Operation
    tiles: tuple[str, ...]

    def configs(self, problem: Problem) -> list[dict]:
        names = (*self.tiles, *_SETTINGS[3:])
        return [dict(zip(names, values, strict=True)) for values in problem.settings]

    def use(self, problem: Problem) -> Use:
        """The recorded launch, as it would be on the problem's matrices."""
        call, (m, n, k) = self.operation.calls[0], problem.sizes
        arguments = {"precision": "tf32" if problem.tf32 else "ieee"}
        for name, shape, strides in (
            ("a", (m, k), problem.strides[:2]),
            ("b", (k, n), problem.strides[2:]),
        ):
            extent = 1 + sum(
                (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
            )
            arguments[name] = replace(
                call.arguments[name],
                shape=shape,
                strides=strides,
                extent=extent,
                dtype=problem.dtype,
                values=None,
            )
        return self.examiner.uses(self.operation, replace(call, arguments=arguments))[0]


@contextlib.contextmanager
def matmul(name: str, target: str) -> Iterator[Matmul]:
    source = SourceFile.read(Path(__file__).with_name("matmuls") / f"{name}.py")
    tiles = ast.literal_eval(source.text.partition("\nTILES = ")[2].splitlines()[0])
    settings = Settings(target=target, device="interpreter")
    with open_context(source, (), settings, lambda text: None) as context:
        yield Matmul(LaunchAnalyzer(context.original), context.recording.operations[0], tiles)
