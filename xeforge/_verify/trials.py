"""An input on which the original is known to be right, and the signs that it is not."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from xeforge._core.outcomes import RECORDED, Case, Outcome, Run
from xeforge._verify import numbers

MOST_TENSORS = 6
"""So many at most are each varied by themselves."""
QUICK_SECONDS = 0.12
"""The longest trial that is worth varying, by the interpreter's estimate."""
TUNING_SECONDS = 30.0


@dataclass(frozen=True, eq=False)
class Trial:
    """One input of an operation, with what the original did on it."""

    case: Case
    outcome: Outcome
    run: Run = field(default_factory=Run)
    every_config: bool = False
    resized: bool = True
    twin: Trial | None = None
    """For a run on a device: the trial in the interpreter that `outcome` comes from."""
    sizes: tuple[int, ...] | None = None
    """The value of each dim, if the call was made from those."""
    is_retyped: bool = False
    """Whether its dtypes may be other than the recorded ones."""

    @property
    def is_recorded(self) -> bool:
        """Whether it is a recorded call, perhaps shrunken."""
        return self.case.label.startswith(RECORDED)


def fingerprint(case: Case, run: Run) -> bytes:
    """Equal for two runs that must give the same outcome, if both are given time enough."""
    call = replace(case.call, launches=(), count=1)
    found = hashlib.sha256(repr((call, case.values, case.seed, case.undefined)).encode())
    found.update(
        repr((case.widened, case.history, case.earlier, replace(run, seconds=0.0))).encode()
    )
    found.update(bytes(spec.keeps_range for spec in call.tensors().values()))
    arrays = [spec.values for spec in call.tensors().values()]
    for planted in case.planted:
        arrays += [np.array([planted.identity, planted.value]), planted.where]
    for array in (np.zeros(0) if each is None else each for each in arrays):
        found.update(repr((array.shape, array.dtype)).encode() + array.tobytes())
    return found.digest()


def counts(outcome: Outcome) -> dict[Hashable, int]:
    """How often each thing repeated: a loop, a program along each axis of a grid, a launch."""
    found = dict[Hashable, int](outcome.trips.items())
    for launch in outcome.launches:
        for axis, programs in enumerate(launch.grid):
            key = (launch.kernel, "axis", axis)
            found[key] = max(programs, found.get(key, 0))
    found.update(Counter(launch.kernel for launch in outcome.launches).items())
    return found


def lines_reached(outcome: Outcome) -> frozenset[Hashable]:
    return outcome.coverage.visited | outcome.coverage.ran


def features(outcome: Outcome) -> set[Hashable]:
    """The loops, grid axes and launches that went round a second time, and a third."""
    found = counts(outcome).items()
    return {(key, rounds) for key, count in found for rounds in (2, 3) if count >= rounds}


def _not_finite(outcome: Outcome, infinite: bool) -> set[str]:
    outputs = numbers.float_outputs(outcome).items()
    return {path for path, tensor in outputs if numbers.has_nan(tensor, or_infinity=infinite)}


def original_failure(
    case: Case, outcome: Outcome, base: Outcome, *, may_ignore: bool = False, may_skip: bool = False
) -> str:
    """What the original does wrong on a generated input, that it does not on a recorded one."""
    if outcome.trouble:
        return outcome.trouble
    if outcome.race and not base.race:
        return outcome.race
    paths = set() if may_skip else numbers.partly_unwritten(outcome)
    if paths := paths and paths - numbers.partly_unwritten(base):
        return f"it leaves part of {min(paths)} unwritten"
    indexed = any(not spec.is_float for spec in case.call.tensors().values())
    if not (indexed or may_ignore) and (paths := set(outcome.untouched - base.untouched)):
        return f"it ignores part of {min(paths)}"
    infinite = "infinity" not in case.values
    paths = _not_finite(outcome, infinite)
    if paths := paths and paths - _not_finite(base, infinite):
        return f"{min(paths)} is not finite"
    return ""


def alike(one: Outcome, other: Outcome) -> bool:
    """Whether two runs of the original agree, give or take the order of its sums."""
    first = one.tensors
    second = other.tensors
    if first.keys() != second.keys() or any(first[p].shape != second[p].shape for p in first):
        return False
    for path, value in first.items():
        if np.array_equal(value.raw, second[path].raw) and value.dtype == second[path].dtype:
            continue
        a, b = (numbers.as_array(v).astype(np.float64) for v in (value, second[path]))
        slack = 1e-2 if value.raw.itemsize < 4 else 1e-4
        if not np.allclose(a, b, slack, slack * numbers.scale_of(value), equal_nan=True):
            return False
    return True
