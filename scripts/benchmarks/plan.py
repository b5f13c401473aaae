"""Compares the plan with brute force on small instances, and times it on large ones."""

from __future__ import annotations

import argparse
import itertools
import math
import random
import statistics
import time

from xeforge._core.project import Option
from xeforge._driver.plan import solver


def instance(seed: int, operations: int, variants: int) -> tuple[list[list[Option]], float, float]:
    """Quicker variants cost more error or memory, and both budgets bind."""
    draw, menus = random.Random(seed), []
    for _ in range(operations):
        slowest, sensitivity = draw.lognormvariate(4, 1.5), draw.lognormvariate(-7, 1)
        menus.append([Option("original", slowest)])
        for gain in (draw.uniform(1, 4) for _ in range(variants - 1)):
            error = sensitivity * gain**2 * draw.random()
            menus[-1].append(Option("", slowest / gain, error, int(2**20 * gain * draw.random())))
    quickest = tuple(min(range(variants), key=lambda n: menu[n].microseconds) for menu in menus)
    most = solver.totals(menus, quickest)
    return menus, most.error * draw.uniform(0.1, 0.8), most.memory * draw.uniform(0.2, 0.8)


def brute_force(menus: list[list[Option]], max_error: float, max_memory: float) -> list[float]:
    """The time of every plan that keeps the budgets, least first."""
    return sorted(
        sum(each.microseconds for each in plan)
        for plan in itertools.product(*menus)
        if sum(each.error**2 for each in plan) <= max_error**2
        if sum(each.memory for each in plan) <= max_memory
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=200)
    parser.add_argument("--large", type=int, default=20)
    arguments, equal, seconds = parser.parse_args(), 0, []
    for menus, *budgets in (instance(seed, 6, 5) for seed in range(arguments.small)):
        found = solver.totals(menus, next(solver.best_plans(menus, *budgets))).microseconds
        equal += math.isclose(found, brute_force(menus, *budgets)[0], rel_tol=1e-9)
    print(f"6 operations of 5 variants: {equal} of {arguments.small} plans equal brute force.")
    for menus, *budgets in (instance(seed, 200, 8) for seed in range(arguments.large)):
        began = time.process_time()
        next(solver.best_plans(menus, *budgets))
        seconds.append(time.process_time() - began)
    print(
        f"200 operations of 8 variants, {arguments.large} instances: a median of "
        f"{statistics.median(seconds):.2f} s of CPU time, and at most {max(seconds):.2f} s."
    )


if __name__ == "__main__":
    main()
