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
Menus = Sequence[Sequence[Option]]


def undominated(options: Sequence[Option]) -> list[int]:
    """The positions of those that no other beats. Of equals, the first."""
    costs = [(each.microseconds, each.error, each.memory) for each in options]
    return [
        number
        for number, own in enumerate(costs)
        if not any(
            all(a <= b for a, b in zip(other, own, strict=True)) and (other != own or rank < number)
            for rank, other in enumerate(costs)
        )
    ]


def totals(menus: Menus, plan: Plan) -> Option:
    """Roundings are taken to be independent, so their errors add as squares."""
    chosen = [menu[number] for menu, number in zip(menus, plan, strict=True)]
    error = math.hypot(*(each.error for each in chosen))
    return Option("", sum(o.microseconds for o in chosen), error, sum(o.memory for o in chosen))


def _impossible(menus: Menus, max_error: float, max_memory: float) -> InputError:
    error = math.hypot(*(min(each.error for each in menu) for menu in menus))
    memory = sum(min(each.memory for each in menu) for menu in menus)
    if error > max_error:
        return InputError(f"--max-error {max_error:g} cannot be met: the least is {error:.2g}")
    if memory > max_memory:
        return InputError(
            f"--max-memory {max_memory:,.0f} cannot be met: the least is {memory:,} bytes"
        )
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
    menus: Menus, max_error: float = math.inf, max_memory: float = math.inf
) -> Iterator[Plan]:
    """All that keep the budgets, quickest first. If there is none, it says which is at fault."""
    if not menus:
        yield ()
        return
    options = [each for menu in menus for each in menu]
    owners = np.repeat(np.arange(len(menus)), list(map(len, menus)))
    starts = np.searchsorted(owners, np.arange(len(menus)))
    columns = np.arange(len(options))
    times = np.array([each.microseconds for each in options])
    times -= np.minimum.reduceat(times, starts)[owners]
    rules = [LinearConstraint(csr_array((np.ones(len(options)), (owners, columns))), 1, 1)]
    allowed = np.array([each.error <= max_error and each.memory <= max_memory for each in options])
    for costs, limit in (
        ([each.error**2 for each in options], max_error**2),
        ([each.memory for each in options], max_memory),
    ):
        # The solver's tolerances are absolute, so each budget is scaled to the same size.
        if 0 < limit < math.inf:
            rules.append(LinearConstraint(np.where(allowed, costs, 0) * (1e3 / limit), ub=1e3))
    is_first = True
    while True:
        with _silenced():
            found = milp(
                times * (1e3 / (times.max() or 1)),
                constraints=rules,
                integrality=np.ones(len(options)),
                bounds=Bounds(0, allowed.astype(float)),
                options={"mip_rel_gap": 0},
            )
        if found.x is None:
            break
        picks = np.round(found.x)
        rules.append(LinearConstraint(picks, ub=len(menus) - 1))
        plan = tuple((np.flatnonzero(picks) - starts).tolist())
        if (spent := totals(menus, plan)).error <= max_error and spent.memory <= max_memory:
            is_first = False
            yield plan
    if is_first:
        raise _impossible(menus, max_error, max_memory)
