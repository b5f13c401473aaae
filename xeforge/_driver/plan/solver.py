"""The least time within budgets of error and memory, as an integer program."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

from xeforge._core.errors import InputError
from xeforge._core.project import Option

Plan = tuple[int, ...]
"""For each operation, the position of its chosen option."""
Groups = Sequence[Sequence[Option]]


def undominated(options: Sequence[Option]) -> list[int]:
    """The positions of the options on the Pareto front. Of equal options, only the first."""
    costs = [(each.microseconds, each.error, each.memory) for each in options]
    return [
        number
        for number, own in enumerate(costs)
        if not any(
            all(a <= b for a, b in zip(other, own, strict=True)) and (other != own or rank < number)
            for rank, other in enumerate(costs)
        )
    ]


def totals(groups: Groups, plan: Plan) -> Option:
    """A plan's time, error and memory. Errors are taken as independent, and add in quadrature."""
    chosen = [group[number] for group, number in zip(groups, plan, strict=True)]
    error = math.hypot(*(each.error for each in chosen))
    return Option("", sum(o.microseconds for o in chosen), error, sum(o.memory for o in chosen))


def _impossible(groups: Groups, max_error: float, max_memory: float) -> InputError:
    error = math.hypot(*(min(each.error for each in group) for group in groups))
    memory = sum(min(each.memory for each in group) for group in groups)
    if error > max_error:
        return InputError(f"--max-error {max_error:g} cannot be met: the least is {error:.2g}")
    if memory > max_memory:
        least = f"the least is {memory:,} bytes"
        return InputError(f"--max-memory {max_memory:,.0f} cannot be met: {least}")
    return InputError("--max-error and --max-memory cannot both be met, though each can alone")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """HiGHS prints a debugging line now and then, which would end up in the patch."""
    flush = ctypes.CDLL(None).fflush
    kept = os.dup(1)
    flush(None)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        flush(None)
        os.dup2(kept, 1)
        os.close(kept)


def best_plans(
    groups: Groups, max_error: float = math.inf, max_memory: float = math.inf
) -> Iterator[Plan]:
    """Every plan within the budgets, fastest first. Raises `InputError` if there is none."""
    if not groups:
        yield ()
        return
    options = [each for group in groups for each in group]
    owners = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    starts = np.searchsorted(owners, np.arange(len(groups)))
    columns = np.arange(len(options))
    times = np.array([each.microseconds for each in options])
    times -= np.minimum.reduceat(times, starts)[owners]
    constraints = [LinearConstraint(csr_array((np.ones(len(options)), (owners, columns))), 1, 1)]
    allowed = np.array([each.error <= max_error and each.memory <= max_memory for each in options])
    for costs, limit in (
        ([each.error**2 for each in options], max_error**2),
        ([each.memory for each in options], max_memory),
    ):
        # The solver's tolerances are absolute, so each budget is scaled to the same size.
        if 0 < limit < math.inf:
            scaled = np.where(allowed, costs, 0) * (1e3 / limit)
            constraints.append(LinearConstraint(scaled, ub=1e3))
    is_first = True
    while True:
        with _silenced():
            found = milp(
                times * (1e3 / (times.max() or 1)),
                constraints=constraints,
                integrality=np.ones(len(options)),
                bounds=Bounds(0, allowed.astype(float)),
                options={"mip_rel_gap": 0},
            )
        if found.x is None:
            break
        picks = np.round(found.x)
        constraints.append(LinearConstraint(picks, ub=len(groups) - 1))
        plan = tuple((np.flatnonzero(picks) - starts).tolist())
        if (spent := totals(groups, plan)).error <= max_error and spent.memory <= max_memory:
            is_first = False
            yield plan
    if is_first:
        raise _impossible(groups, max_error, max_memory)
