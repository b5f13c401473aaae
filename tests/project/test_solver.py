import itertools
import math

import numpy as np
import pytest

from benchmarks.plan import brute_force, instance
from xeforge._core.errors import InputError
from xeforge._core.project import Option
from xeforge._driver.plan import solver
from xeforge._driver.plan.error_budget import distance


@pytest.mark.parametrize("seed", range(12))
def test_the_best_plans_are_those_that_brute_force_finds(seed):
    menus, *budgets = instance(seed, 1 + seed % 5, 4)
    plans = list(itertools.islice(solver.best_plans(menus, *budgets), 4))
    assert len(set(plans)) == len(plans)
    times = [solver.totals(menus, plan).microseconds for plan in plans]
    assert times == pytest.approx(brute_force(menus, *budgets)[:4])


@pytest.mark.parametrize(
    ("max_error", "max_memory", "words"),
    [
        (0.01, 100, "--max-error 0.01 cannot be met: the least is 0.1"),
        (1.0, 5, "--max-memory 5 cannot be met: the least is 10 bytes"),
        (0.2, 20, "cannot both be met"),
    ],
)
def test_an_impossible_budget_is_named(max_error, max_memory, words):
    menus = [[Option("a", 1, 0.1, 50), Option("b", 1, 0.5, 10)]]
    with pytest.raises(InputError, match=words):
        next(solver.best_plans(menus, max_error, max_memory))


def test_a_budget_of_nothing_allows_only_what_costs_nothing():
    menus = [[Option("", 9), Option("", 1, 1e-12), Option("", 2, 0, 1)]]
    assert list(solver.best_plans(menus, 0, 0)) == [(0,)]


def test_only_variants_that_nothing_beats_are_kept():
    costs = [(5, 0, 0), (5, 0, 0), (3, 0.1, 0), (4, 0.2, 0), (1, 0.1, 8), (6, 0, 0)]
    assert solver.undominated([Option("", *each) for each in costs]) == [0, 2, 4]


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([3, 0, 0, 0], [3, 0.15, 0, 0], 0.1),
        ([math.nan, -math.inf, 1], [math.nan, -math.inf, 1.5], 0.5),
        ([1, 1], [1, math.nan], math.inf),
        ([0, 0], [0, 1e-9], math.inf),
        ([1, 1], [1], math.inf),
    ],
)
def test_the_error_of_an_output(expected, actual, error):
    assert distance(np.array(expected), np.array(actual)) == pytest.approx(error)
