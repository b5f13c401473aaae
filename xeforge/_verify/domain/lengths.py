"""Other values for the integer vectors that hold lengths, or offsets that cut an axis into pieces.

A loop that such a value bounds stays short at any size, unless the value grows too.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from xeforge._analysis.flow import flow_of
from xeforge._core.calls import Array, Call, TensorSpec
from xeforge._core.outcomes import Case
from xeforge._verify.domain.changes import distinct, modified, with_tensor
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.sizes import with_size
from xeforge._verify.trials import MOST_TENSORS, Trial, counts

SHORTER = "values a little less"
_LONG = (531, 2101, 8301, 33001)
"""Each is tried in turn, for as long as the interpreter takes under `_SECONDS`."""
_SECONDS = 0.5
_MOST_LONG = 3


def steer(facts: SourceFacts) -> bool:
    """Whether a tensor's values bound a kernel's loop, or are read on the host."""
    for kernel in (each for each in facts.functions if each in facts.module.jitted):
        flow = flow_of(facts.module, kernel)
        loops = (n for n in ast.walk(kernel) if isinstance(n, ast.For | ast.While))
        for bound in (n.iter if isinstance(n, ast.For) else n.test for n in loops):
            if any(facts.module.builtin(node) == "load" for node in flow.behind(bound)):
                return True
    return facts.mentions("^(item|tolist)$")


def _vectors(trial: Trial) -> dict[str, TensorSpec]:
    written = modified(trial.outcome)
    return {
        path: spec
        for path, spec in list(distinct(trial.case.call).items())[: 2 * MOST_TENSORS]
        if spec.has_index_type and len(spec.shape) == 1 and path not in written
        if spec.has_all_values and spec.numel
    }


def _are_offsets(spec: TensorSpec) -> bool:
    values = np.asarray(spec.values)
    is_sorted = bool((np.diff(values) >= 0).all())
    return is_sorted and values[0] == 0 and values[-1] > 1 and len(values) > 1


def _with_values(call: Call, spec: TensorSpec, values: Array) -> Call:
    return with_tensor(call, replace(spec, values=values.astype(spec.dtype)))


def irregular(
    original: OriginalRunner, base: Trial, *, has_lengths: bool
) -> Iterator[Trial | None]:
    """An empty piece, pieces that do not span their axis, and lengths that end elsewhere."""
    for path, spec in _vectors(base).items():
        values = np.asarray(spec.values)
        ways = {
            "values twice as large": np.where(values > 0, 2 * values + 1, values),
            SHORTER: np.where(values > 3, values - 3, values),
        }
        if _are_offsets(spec):
            ways = {"an early end": values - (values == values[-1])}
            ways["a late start"] = np.maximum(values, 1)
            if len(values) > 2:
                ways["an empty piece"] = np.concatenate([[0, 0], values[2:]])
        elif not has_lengths:
            continue
        for words, new in ways.items():
            call = _with_values(base.case.call, spec, new)
            case = replace(base.case, call=call, label=f"{words} in `{path}`")
            yield original.attempt(case, base, may_skip=True)


def _lengthened(
    original: OriginalRunner, base: Trial, path: str, sizes: Sequence[int], length: int
) -> Trial | None:
    """With one length, or one piece, as long as that."""
    call = original.learned.at(sizes, seed=length)
    spec = call.tensors()[path]
    if not spec.has_all_values or spec.numel >= length:
        return None
    values = np.array(spec.values)
    if _are_offsets(_vectors(base)[path]):
        values[:-1] = np.arange(len(values) - 1)
        values[-1] = length
    else:
        values[0] = length
    case = Case(_with_values(call, spec, values), f"a length of {length:,} in `{path}`")
    trial = original.attempt(case, base, may_skip=True, seconds=_SECONDS)
    return trial and replace(trial, sizes=None, resized=True)


def long(original: OriginalRunner, base: Trial, thin: Sequence[int]) -> Iterator[Trial]:
    """Each vector with each size, since nothing says along which axis it measures."""
    most = counts(base.outcome)

    def longest(path: str, position: int) -> Trial | None:
        dim = original.learned.dims[position]
        found = None
        for length in map(dim.valid, _LONG if dim.step else ()):
            trial = _lengthened(original, base, path, with_size(thin, position, length), length)
            if not trial or all(n <= most.get(key, 0) for key, n in counts(trial.outcome).items()):
                break
            found = trial
        return found

    pairs = itertools.product(_vectors(base), range(len(thin)))
    return itertools.islice(filter(None, itertools.starmap(longest, pairs)), _MOST_LONG)
