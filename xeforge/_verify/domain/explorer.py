"""Explores the calls that the original handles around one kind of recorded call."""

from __future__ import annotations

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from xeforge._core.outcomes import Run
from xeforge._verify.domain import bounds, caches, changes, groups, paths, scalars, special_values
from xeforge._verify.domain.changes import BY_CONFIG, Aspect, Change
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.scalars import Alternatives
from xeforge._verify.domain.size_search import SizeSearch, SteeredCode
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.domain.special_values import UNEVEN
from xeforge._verify.domain.value_trials import ValueTrials
from xeforge._verify.trials import (
    MOST_TENSORS,
    QUICK_SECONDS,
    TUNING_SECONDS,
    Trial,
    alike,
    features,
    lines_reached,
)
from xeforge._verify.variations import ODD_SIZES, ONES, Layout

_EXPLORING_SECONDS = 90.0
"""The limit for all the variations of one."""
_MOST_ARGUMENTS = 32
_MOST_BASES = 3
_MOST_PAIRS = 24
_MIXTURES = 6
_MOST_TUNED = 4
_AXIS = re.compile(r"\b(dims?|ax[ie]s)\b")


@dataclass
class Accepted:
    """The changes that the original handles, each with the trial that showed it."""

    trials: dict[Change, Trial] = field(default_factory=dict)
    seconds: float = 0.0
    proposed: set[str] = field(default_factory=set)
    """The labels of all that were tried."""
    postponed: list[str] = field(default_factory=list)
    """The subjects for which there was no time."""


@dataclass(eq=False)
class DomainExplorer:
    """Varies a call's dtypes, flags, scalars, aliases and values, alone and in combination.

    Its trials are made as they are asked for. `sized` are the handled calls of other sizes.
    """

    original: OriginalRunner
    sized: Sequence[Trial]
    facts: SourceFacts
    has_fp64: bool
    layouts: Sequence[Layout] = ()
    """Those that it handles at a small size."""

    def __post_init__(self) -> None:
        self.size_search = SizeSearch(self.original, self._first_base)

    @cached_property
    def _first_base(self) -> Trial:
        odd = [trial for trial in self.sized if trial.case.label == ODD_SIZES]
        quick = [trial for trial in odd if trial.outcome.seconds <= QUICK_SECONDS]
        sizable = [trial for trial in self.sized if trial.case.label != ONES]
        return min(quick or sizable or self.sized, key=lambda trial: trial.outcome.seconds)

    @cached_property
    def _round_base(self) -> Trial | None:
        """A flag or a group size may need sizes that a tile divides."""
        found = [t for t in self.sized if t.case.label == "multiples of 256" or t.is_recorded]
        return min(found, key=lambda trial: trial.outcome.seconds, default=None)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return scalars.free_arguments(self.original.learned, self.facts)

    def _proposals(self) -> Iterator[Alternatives]:
        base = self._first_base
        facts = self.facts
        call = self.original.learned.call
        for path, value in itertools.islice(self.arguments.items(), _MOST_ARGUMENTS):
            yield from scalars.other_values(path, value, facts, call)
            yield from bounds.endless(path, value, facts)
            if value is None:
                yield from scalars.given(path, facts, base)
        yield from scalars.omitted(base, facts)
        yield from scalars.spellings(call, facts)
        yield from ([each] for each in changes.dtypes(base, facts, has_fp64=self.has_fp64))
        yield [changes.gradients(base)]
        yield from ([each] for each in changes.layouts(base, facts))
        yield from ([each] for each in changes.broadcasts(base))
        yield from ([each] for each in changes.list_lengths(base, facts))
        yield from changes.separated(base)

    def _accept(self, choices: Alternatives, found: Accepted) -> None:
        found.proposed.add(choices[0].label)
        bases = [self._first_base]
        if choices[0].aspect in BY_CONFIG and self._round_base and self._round_base not in bases:
            bases.append(self._round_base)
        for base in bases:
            if found.seconds + base.outcome.seconds > _EXPLORING_SECONDS:
                if base is bases[0]:
                    found.postponed.append(choices[0].subject)
                return
            for change in choices:
                if trial := self.original.changed(base, [change]):
                    found.trials[change] = trial
                    found.seconds += trial.outcome.seconds
                    return
            if len(choices) > 2:
                return  # They are guesses, and too many to repeat.

    def _accept_aliases(self, found: Accepted) -> None:
        """A matmul in place is right while one program does it all, so larger sizes must agree."""
        larger = sorted(self.sized, key=lambda trial: -len(features(trial.outcome)))
        larger = [trial for trial in larger if trial.outcome.seconds <= 4 * QUICK_SECONDS][:2]
        proposed = {change.value: change for change in changes.aliases(self._first_base)}
        for option, trial in found.trials.items():  # It may have added an output, or an input.
            for change in changes.aliases(trial) if option.aspect is Aspect.OPTION else ():
                proposed.setdefault(change.value, changes.after(option, change))
        for change in itertools.islice(proposed.values(), MOST_TENSORS):
            trials = [self.original.changed(t, [change]) for t in (self._first_base, *larger)]
            if trials[0] and all(trials):
                found.trials[change] = trials[0]

    @cached_property
    def accepted(self) -> Accepted:
        found = Accepted()
        for choices in filter(None, self._proposals()):
            self._accept(choices, found)
        self._accept_aliases(found)
        return found

    def _named_by(self, facts: SourceFacts) -> Iterator[Trial]:
        """The values that only an edit names. Those that are accepted serve later edits too."""
        found = self.accepted
        call = self.original.learned.call
        proposals = [*scalars.left_out(call, self.facts, facts)]
        for path, value in self.arguments.items():
            if facts.named_values(path) != self.facts.named_values(path):
                proposals += scalars.other_values(path, value, facts, call)
        for choices in proposals:
            if choices[0].label not in found.proposed:
                self._accept(choices, found)
        yield from list(found.trials.values())

    def _branch_changes(self, version: SteeredCode) -> list[Change]:
        """The changes that reach code which their base did not, or that write other arguments."""

        def opens(trial: Trial) -> bool:
            base = self.original.made[trial].base
            if changes.modified(trial.outcome) != changes.modified(base.outcome):
                return True
            pairs = [(trial.outcome, base.outcome)]
            pairs += zip(version.seen.get(trial, ()), version.seen.get(base, ()), strict=False)
            return any(lines_reached(new) - lines_reached(old) for new, old in pairs)

        firsts: dict[tuple[str, frozenset[Hashable]], Change] = {}
        for change, trial in self.accepted.trials.items():
            if opens(trial) or (change.aspect is Aspect.OPTION and change.value == "True"):
                lines = lines_reached(trial.outcome).union(
                    *map(lines_reached, version.seen.get(trial, ()))
                )
                firsts.setdefault((change.subject, lines), change)
        return list(firsts.values())

    def _other_bases(
        self, trials: Sequence[Trial], version: SteeredCode
    ) -> Iterator[tuple[Trial, bool]]:
        """Quick trials that do what the first base does not, and whether they reach other code."""

        def reached(trial: Trial) -> tuple[set[Hashable], set[Hashable]]:
            sides = [("original", trial.outcome)]
            sides += [("new", outcome) for outcome in version.seen.get(trial, ())]
            lines: set[Hashable] = {(side, n) for side, each in sides for n in lines_reached(each)}
            return lines | {(side, f) for side, each in sides for f in features(each)}, lines

        limit = max(QUICK_SECONDS, 2 * self._first_base.outcome.seconds)
        quick = {t: reached(t) for t in trials if t.outcome.seconds <= limit and t.sizes}
        covered, lines = reached(self._first_base)
        for _ in range(_MOST_BASES if quick else 0):
            best = max(quick, key=lambda t: (len(quick[t][0] - covered), -t.outcome.seconds))
            if not quick[best][0] - covered:
                return
            yield best, bool(quick[best][1] - lines)
            covered |= quick[best][0]
            lines |= quick[best][1]

    def _combinations(self, branch_changes: Sequence[Change]) -> Iterator[Sequence[Change]]:
        """An argument may matter only under a flag, and a flag may be wrong only with another."""
        by_subject: dict[str, list[Change]] = defaultdict(list)
        for change in self.accepted.trials:
            if change.aspect is not Aspect.LAYOUT:
                by_subject[change.subject].append(change)
        firsts = [own[0] for own in by_subject.values()]
        partners = [*branch_changes, *firsts, *self.accepted.trials]
        pairs: dict[frozenset[Change], Sequence[Change]] = {}
        for second, first in itertools.product(partners, branch_changes):
            if first.subject != second.subject and second.aspect is not Aspect.LAYOUT:
                pairs.setdefault(frozenset((first, second)), _in_order([first, second]))
        yield from itertools.islice(pairs.values(), _MOST_PAIRS)
        # Many ways to move an axis agree on a matrix, and differ from three axes on.
        axes = [change for change in self.accepted.trials if _AXIS.search(change.subject)]
        ranks = [change for change in self.accepted.trials if change.value == changes.MORE_AXES]
        yield from itertools.product(axes, ranks)
        together = list({change.subject: change for change in branch_changes}.values())
        if len(together) > 2:
            yield _in_order(together)
        rng = random.Random(0)
        for _ in range(_MIXTURES if len(by_subject) > 3 else 0):
            chosen = rng.sample(list(by_subject.values()), max(2, len(by_subject) // 2))
            yield _in_order([rng.choice(own) for own in chosen])

    def _tuned(self, trial: Trial) -> Iterator[Trial]:
        """A first call, on which an autotuner runs the kernel again and again."""
        case = replace(trial.case, label=f"{trial.case.label}, with autotuning")
        run = Run(tune=True, seconds=TUNING_SECONDS)
        if trial.outcome.configs > 1:
            outcome = self.original.run(case, run)
            if outcome.trouble or not alike(outcome, trial.outcome):
                return  # The author's own autotuner spoils this call.
        yield replace(trial, case=case, run=run, every_config=False)

    def _autotuned(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        firsts: dict[Hashable, Trial] = {}
        for trial in trials:
            if (written := frozenset(changes.modified(trial.outcome))) and not trial.case.planted:
                tensors = trial.case.call.tensors().values()
                learns = any(spec.requires_grad for spec in tensors)
                firsts.setdefault((written, learns, len({s.storage for s in tensors})), trial)
        for trial in itertools.islice(firsts.values(), _MOST_TUNED):
            yield from self.original.once(("tuned", trial), partial(self._tuned, trial))

    @cached_property
    def _in_half(self) -> list[Change] | None:
        """The changes under which the original sums in float16, if there are any."""
        found = [([], self._first_base), *(([c], t) for c, t in self.accepted.trials.items())]
        summing = (own for own, t in found if "accumulates in fp16" in t.outcome.narrowings)
        return next(summing, None)

    @property
    def sums_in_half(self) -> bool:
        return self._in_half is not None

    def _near_overflow(self, base: Trial) -> Iterator[Trial | None]:
        """A longer tile makes such a sum overflow sooner."""
        trial = None if self._in_half is None else self.original.changed(base, self._in_half)
        if trial:
            run = self.original.run
            case = special_values.near_overflow(trial.case, lambda each: run(each, trial.run))
            found = self.original.attempt(case, trial) if case else None
            yield found and replace(found, every_config=True)

    def _short_counts(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        quick = [t for t in trials if t.sizes and t.outcome.seconds <= QUICK_SECONDS]
        fresh = [t for t in quick if t.case.values == "fresh" and not t.case.planted]
        return bounds.short_counts(self.original, fresh, self.arguments, self.facts)

    def _strided(self, base: Trial) -> list[Trial]:
        make = partial(paths.strided, self.original, base, self.layouts)
        return self.original.once(("strides", base), make)

    def _given_at_one(self, branch_changes: Sequence[Change]) -> Iterator[Trial | None]:
        """A state that is handed in matters most to a sequence of one, as in decoding."""
        given = [change for change in branch_changes if change.value == scalars.A_TENSOR]
        for base in self.original.once("degenerate", self.size_search.degenerate):
            yield from (self.original.changed(base, [c]) for c in given[:_MOST_BASES] if base.sizes)

    def _stages(self, version: SteeredCode, made: list[Trial]) -> Iterator[Iterable[Trial | None]]:
        """Each stage is worked out only when the version has run on the one before."""
        first = self._first_base
        accepted = self.accepted.trials
        values = ValueTrials(self.original, self.facts, self.arguments)
        yield self._named_by(version.facts)
        yield self.original.once("large", partial(values.large, accepted))
        yield self.original.once("unpadded", partial(values.unpadded, self.sized))
        yield self.original.once("degenerate", self.size_search.degenerate)
        yield self.size_search.repeating(version)
        yield self.size_search.at_bounds([*self.sized, *made], version)
        in_kernels = [*self.facts.kernel_bounds(), *version.facts.kernel_bounds()]
        yield self.size_search.at_kernel_bounds(in_kernels)
        plain = [trial for trial in (*self.sized, *made) if trial not in self.original.made]
        bases = list(self._other_bases([t for t in plain if t.case.values == "fresh"], version))
        branch_changes = self._branch_changes(version)
        yield self.original.once("counts", partial(self._short_counts, plain))
        widest = bases[0][0] if bases else first
        given = (self.original, widest, list(accepted), self.arguments)
        yield self.original.once(("endless", widest), partial(bounds.beside_endless, *given))
        has_new_kernels = version.facts.kernel_code != self.facts.kernel_code
        for base, is_other_code in bases:
            wanted = (c for c in accepted if is_other_code or c.aspect in BY_CONFIG)
            yield (self.original.changed(base, [change]) for change in wanted)
            if is_other_code and has_new_kernels:
                yield self._strided(base)
                yield self.original.once(
                    ("fills", base), partial(paths.filled, self.original, base)
                )
        yield values.on_steps(first, version.facts)
        yield values.extremes(first, version)
        scalar = [t for c, t in accepted.items() if c.aspect in (Aspect.OPTION, Aspect.NUMBER)]
        for varied in scalar[:_MOST_PAIRS] if version.run else ():
            yield values.with_both_signs(varied)
        for base in (first, *(base for base, _ in bases)):
            yield values.special(base)
            yield self.original.once(("overflow", base), partial(self._near_overflow, base))
        for change in branch_changes[:_MOST_BASES]:
            if trial := self.original.changed(widest, [change]):
                yield values.special(trial)
                yield values.on_steps(trial, version.facts)
                yield self._strided(trial) if has_new_kernels else ()
        for chosen in self._combinations(branch_changes):
            yield [self.original.changed(self.original.made[accepted[chosen[0]]].base, chosen)]
        yield self.size_search.at_bounds([*self.sized, *made], version)
        if version.run:
            make = partial(values.other_lengths, first, self.size_search.thin)
            yield self.original.once("lengths", make)
            yield self._given_at_one(branch_changes)
        if groups.divide_otherwise(self.facts, version.facts):
            yield self.original.once("groups", partial(groups.trials, self.original, first))
        yield values.unread([first, self.original.recorded, *made])
        if any(outcome.configs > 1 for outcome in version.seen.get(first, ())):
            yield self._autotuned(made)
        if caches.keepers(version.facts) - caches.keepers(self.facts):
            yield caches.trials(self.original, first, list(accepted.values()), self._strided(first))

    def trials(self, version: SteeredCode) -> Iterator[Trial]:
        """The caller runs the version on each trial, and notes in `version.seen` what it did."""
        made: list[Trial] = []
        for trial in itertools.chain.from_iterable(self._stages(version, made)):
            if trial and trial not in made and trial not in self.sized:
                made.append(trial)
                yield trial

    def covers(self, base: Trial) -> bool:
        """Whether a recorded call of another kind is one that the changes here have led to."""

        def ranks(trial: Trial) -> dict[str, int]:
            return {path: len(spec.shape) for path, spec in trial.case.call.tensors().items()}

        trials = (self.original.recorded, *self.sized, *self.accepted.trials.values())
        alike_trials = [trial for trial in trials if ranks(trial) == ranks(base)]
        return any(
            lines_reached(base.outcome) <= lines_reached(trial.outcome) for trial in alike_trials
        )

    @cached_property
    def for_search(self) -> tuple[list[Trial], list[Trial]]:
        """The trials that may tell one tile size from another: the likeliest, and all."""
        # What the search writes has a guard on dtypes, where they matter.
        trials = self.trials(SteeredCode(self.facts))
        found = [trial for trial in trials if trial.every_config and not trial.is_retyped]
        made = self.original.made
        alone = [t for t in found if t in made and len(made[t].changes) == 1]
        likeliest = [t for t in alone if not alike(t.outcome, made[t].base.outcome)]
        return likeliest + [t for t in found if t.case.label.startswith(UNEVEN)], found

    @property
    def varied(self) -> Mapping[str, list[str]]:
        """By subject, the other values that the original handles."""
        found: dict[str, list[str]] = defaultdict(list)
        for change in self.accepted.trials:
            found[change.subject].append(change.value)
        return found


def _in_order(chosen: Sequence[Change]) -> list[Change]:
    return sorted(chosen, key=lambda change: change.aspect)
