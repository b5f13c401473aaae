"""Fits the cost model's constants to the `random` tables, and to no others."""

from __future__ import annotations

import argparse
import random
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks import tables
from xeforge._core.target import Target
from xeforge._core.work import Resources, Work
from xeforge._perf import constants, cost, ranking

_BOUNDS = {f.name: f.metadata["bounds"] for f in fields(constants.Constants) if f.metadata}
_LEVEL, _PULL = 1.0, 0.01
"""The weights of a problem's absolute time, and of staying near the constants' round figures."""


@dataclass
class Rows:
    target: Target
    work: Work
    used: Resources
    us: np.ndarray
    problem: np.ndarray

    def predict(self, given: constants.Constants) -> np.ndarray:
        return cost.predict(self.work, self.used, self.target, given)

    def residuals(self, given: constants.Constants) -> np.ndarray:
        """Errors in the order within a problem count most, and there those of the fast configs."""
        predicted, count = self.predict(given), self.problem.max() + 1
        usable = np.isfinite(predicted) & np.isfinite(self.us)
        problem, times = self.problem[usable], (self.us[usable], predicted[usable])
        nearness = []
        for each in times:
            np.minimum.at(best := np.full(count, np.inf), problem, each)
            nearness.append(best[problem] / each)
        weight, error = nearness[0] ** 3 + nearness[1] ** 3, np.log(times[1] / times[0])
        level = np.bincount(problem, weight * error, count) / np.maximum(
            np.bincount(problem, weight, count), 1e-9
        )
        return np.concatenate(
            [np.sqrt(weight) * (error - level[problem]), _LEVEL * level]
        ) / np.sqrt(count)

    def score(self, given: constants.Constants) -> float:
        predicted, own = self.predict(given), (self.problem == p for p in np.unique(self.problem))
        return tables.mean(
            [self.us[rows].min() / self.us[rows][predicted[rows].argmin()] for rows in own]
        )


def gather(matmul: tables.Matmul, problems: list[tables.Problem], compiles) -> Rows:
    """`compiles` says whether a problem gets the compiler's facts, or estimates."""
    examiner, parts = matmul.examiner, []
    for number, problem in enumerate(problems):
        use, configs = matmul.use(problem), matmul.configs(problem)
        if compiled := compiles(problem):
            examiner.each(lambda config, use=use: examiner.facts(use, config), configs)
        for positions, work in ranking.works(examiner, use, configs):
            used = [
                examiner.resources(use, configs[p], work[[i]], compiled=compiled)
                for i, p in enumerate(positions)
            ]
            parts.append(
                (
                    work,
                    Resources.join(used),
                    problem.us[positions],
                    np.full(len(work), number),
                )
            )
    works, used, *others = zip(*parts, strict=True)
    return Rows(
        examiner.target,
        Work.join(works),
        Resources.join(used),
        *map(np.concatenate, others),
    )


def as_timed(rows: Rows) -> Rows:
    """The tables' H100 never moves over 2.3 TB/s, so it has slower memory than the target's."""
    slower = {"bandwidth_gbs": 2450} if rows.target.name == "h100" else {}
    return replace(rows, target=replace(rows.target, **slower))


def fit(sets: list[Rows]) -> constants.Constants:
    usual, sets = constants.Constants(), list(map(as_timed, sets))
    start = np.log([getattr(usual, name) for name in _BOUNDS])

    def at(point: np.ndarray) -> constants.Constants:
        return replace(usual, **dict(zip(_BOUNDS, np.exp(point).tolist(), strict=True)))

    def residuals(point: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [*(rows.residuals(at(point)) for rows in sets), _PULL * (point - start)]
        )

    # An outlier costs in proportion to its size, and not to its square.
    options = {"loss": "soft_l1", "f_scale": 0.005, "max_nfev": 40, "diff_step": 1e-3, "ftol": 1e-4}
    return at(least_squares(residuals, start, bounds=np.log(list(_BOUNDS.values())).T, **options).x)


def is_common(problem: tables.Problem) -> bool:
    """Aligned fp16 problems share a few specialisations, so compiling them is quick."""
    sizes = (*problem.sizes, *problem.strides)
    return (
        problem.dtype == "float16"
        and min(problem.sizes) >= 128
        and all(n == 1 or n % 16 == 0 for n in sizes)
    )


def sample(folder: Path, target: str, count: int) -> list[tables.Problem]:
    """Short problems are few, and only they show latencies, so they make up to half."""
    problems = sorted(tables.read(folder, f"{target}_matmul_random"), key=lambda p: p.us.min())
    short, others = problems[: count // 2], problems[count // 2 :]
    return short + random.Random(0).sample(others, min(count // 2, len(others)))


def write(fitted: constants.Constants) -> None:
    lines = [f"{name} = {getattr(fitted, name):.3g}\n" for name in _BOUNDS]
    Path(str(constants.FILE)).write_text("".join(["# Written by `scripts/bench fit`.\n", *lines]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables.add_option(parser)
    parser.add_argument("--problems", type=int, default=600, help="the most for each GPU")
    parser.add_argument("--write", action="store_true", help="replace the package's constants")
    arguments, sets = parser.parse_args(), []
    for target in ("a100", "h100"):
        with tables.matmul("moving", target) as matmul:
            sets.append(
                gather(matmul, sample(arguments.timings, target, arguments.problems), is_common)
            )
    fitted = fit(sets)
    for rows in sets:
        scores = (rows.score(each) for each in (constants.Constants(), constants.FITTED, fitted))
        print(
            "{}: the first pick scores {:.3f} unfitted, {:.3f} as shipped, {:.3f} now".format(
                rows.target.name, *scores
            )
        )
    if arguments.write:
        write(fitted)


if __name__ == "__main__":
    main()
