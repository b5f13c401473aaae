"""Finds the tensors whose values must stay in their range, as an optimizer's squares must.

Otherwise the original would give NaN on every input but the recorded one, and all be dropped.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from xeforge._core.calls import Call, TensorSpec
from xeforge._verify import numbers
from xeforge._verify.domain.changes import distinct
from xeforge._verify.domain.original import Runner
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.trials import MOST_TENSORS, Trial

_PARTIAL = "sqrt|log(?!i)|pow|acos|asin|atanh"
"""The functions that not every number may be given."""


def kept_in_range(call: Call, paths: Collection[str]) -> Call:
    identities = {spec.identity for path, spec in call.tensors().items() if path in paths}

    def mark(spec: TensorSpec) -> TensorSpec:
        return replace(spec, keeps_range=spec.identity in identities)

    return call.map_tensors(mark)


def needed(run: Runner, base: Trial, facts: SourceFacts) -> list[str]:
    """The paths of those that must, for fresh values to give no NaN and no error."""

    marked = {path for path, spec in distinct(base.case.call).items() if spec.keeps_range}

    def works(paths: Collection[str]) -> bool:
        case = replace(base.case, call=kept_in_range(base.case.call, paths), values="fresh")
        is_known = base.case.values == "fresh" and set(paths) == marked
        outcome = base.outcome if is_known else run(case, base.run)
        results = numbers.float_outputs(outcome).values()
        return not (outcome.trouble or any(numbers.has_nan(t, or_infinity=False) for t in results))

    floats = [path for path, spec in distinct(base.case.call).items() if spec.is_float]
    is_partial = facts.mentions(_PARTIAL) or not facts.kernel_code
    if not (floats and is_partial) or works(()) or not works(floats):
        return []
    return next(([path] for path in floats[: 2 * MOST_TENSORS] if works([path])), floats)
