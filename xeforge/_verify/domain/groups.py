"""Sizes that were recorded equal, or as one, and of which one may be a multiple of the other.

Grouped-query attention and grouped convolutions are often recorded with no grouping.
"""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from xeforge._execution.workload.resize import SCALAR, SizeSite, places, resized
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.trials import Trial

_MOST_CALLS = 24


def divide_otherwise(original: SourceFacts, edit: SourceFacts) -> bool:
    """Function by function, since an edit may be in a copy. False if the original never divides."""

    def outline(function: ast.FunctionDef) -> tuple[str, ...]:
        operations = (node for node in ast.walk(function) if isinstance(node, ast.BinOp))
        own = (node for node in operations if isinstance(node.op, ast.FloorDiv | ast.Mod))
        return tuple(sorted(map(ast.unparse, own)))

    old, new = (sorted(map(outline, facts.functions)) for facts in (original, edit))
    return any(old) and old != new


def _other_sizes(original: OriginalRunner, base: Trial) -> Iterator[Mapping[SizeSite, int]]:
    sizes = places(base.case.call)
    recorded = original.learned.call.tensors()
    alike: dict[Hashable, list[SizeSite]] = defaultdict(list)
    for path, axis in (place for place in sizes if place[1] != SCALAR and place[0] in recorded):
        alike[recorded[path].shape, axis].append((path, axis))
    moving = {place for dim in original.learned.dims for place in dim.places}
    ones = [own for own in alike.values() if sizes[own[0]] == 1 and own[0] not in moving]
    for dim in original.learned.dims:
        whole = [place for place in (*dim.places, *dim.scaled) if place in sizes]
        parts = [own for own in alike.values() if own[0] in dim.places]
        scalars = [[place] for place in whole if place[1] == SCALAR]
        for part, scalar in itertools.product(parts if len(parts) > 1 else (), [[], *scalars]):
            # Nothing would show that the original ignores what such a tensor gains.
            if base.outcome.untouched.isdisjoint(path for path, _ in part):
                yield {place: 2 * sizes[place] for place in (*part, *scalar)}
        for part in ones:
            yield {place: 2 * sizes[place] for place in (*part, *whole)}


def trials(original: OriginalRunner, base: Trial) -> Iterator[Trial | None]:
    call = base.case.call
    for moved in itertools.islice(_other_sizes(original, base), _MOST_CALLS):
        case = replace(base.case, call=resized(call, places(call) | dict(moved)), values="fresh")
        trial = original.attempt(
            replace(case, label="sizes in groups of two"), base, may_ignore=False
        )
        yield trial and replace(trial, sizes=None, resized=True)
