"""Says which calls a verdict covers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from xeforge._core import private
from xeforge._verify.domain import extremes, special_values, steps
from xeforge._verify.domain.explorer import DomainExplorer
from xeforge._verify.trials import Trial

_VALUES = (
    special_values.MINUS_INFINITY,
    special_values.LOWEST,
    special_values.NAN_UNREAD,
    steps.ON_STEPS,
    extremes.LARGE_INTEGERS,
)


def _sizes(checked: Sequence[Trial]) -> str:
    specs = (spec for trial in checked for spec in trial.case.call.tensors().values())
    sizes = [size for spec in specs for size in spec.shape]
    return f"sizes: {min(sizes):,} to {max(sizes):,}" if sizes else ""


def _values(checked: Sequence[Trial]) -> str:
    found = [trial.case.values for trial in checked]
    found += [words for words in _VALUES if any(words in trial.case.label for trial in checked)]
    return f"values: {', '.join(dict.fromkeys(found))}"


def untried(explorers: Sequence[DomainExplorer]) -> tuple[str, ...]:
    """The arguments for which the original handled no other value that was tried."""
    paths = (p for each in explorers for p in each.arguments if f"`{p}`" not in each.varied)
    return tuple(dict.fromkeys(paths))


def lines(
    explorers: Sequence[DomainExplorer], checked: Sequence[Trial], excused: Collection[str]
) -> tuple[str, ...]:
    varied: dict[str, list[str]] = defaultdict(list)
    for explorer in explorers:
        for subject, values in explorer.varied.items():
            varied[subject] += [value for value in values if value not in excused]
    found = [_sizes(checked), _values(checked)]
    found += [f"{name}: also {', '.join(dict.fromkeys(own))}" for name, own in varied.items()]
    if fixed := untried(explorers):
        found.append(f"only as recorded: {', '.join(f'`{path}`' for path in fixed)}")
    return tuple(private.without_keys(line) for line in found if line)


def recorded_lines(checked: Sequence[Trial]) -> tuple[str, ...]:
    return "the recorded calls alone, with their sizes, dtypes and scalars", _values(checked)
