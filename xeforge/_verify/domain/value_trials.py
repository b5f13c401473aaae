"""Makes the trials that keep a call's sizes and arguments, and change what its tensors hold."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from xeforge._core.outcomes import Case, Run
from xeforge._verify.domain import extremes, lengths, special_values, steps
from xeforge._verify.domain.changes import Aspect, Change
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.size_search import SteeredCode
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.trials import QUICK_SECONDS, Trial, lines_reached

_MOST_UNREAD = 4
_LOSSES = ("cross_entropy", "nll_loss")
_IGNORED = -100
"""The label that these functions of torch's pass over, unless they are given another."""


@dataclass
class ValueTrials:
    """`arguments` are the scalars that may change."""

    original: OriginalRunner
    facts: SourceFacts
    arguments: Mapping[str, Any]

    def _attempt(self, case: Case, base: Trial) -> list[Trial]:
        key = base, case.label, *(each.value for each in case.planted)
        return self.original.once(key, lambda: [self.original.attempt(case, base)])

    def _masked(self, base: Trial) -> Iterator[Trial | None]:
        yield self.original.attempt(replace(base.case, label="tied values", values="tied"), base)
        run = Run(seconds=max(4.0, 4 * base.outcome.seconds))
        for where in special_values.maskable(base.case):
            outcome = self.original.run(case := special_values.padded(base.case, *where), run)
            if outcome.trouble or not special_values.absorbs(outcome):
                continue
            is_mask = not special_values.spreads(outcome, where[1])
            for each in (case, *special_values.masked(base.case, *where)):
                outcome = outcome if each is case else self.original.run(each, run)
                if not outcome.trouble and (base.outcome.race or not outcome.race):
                    keeps = is_mask and each.label.startswith(special_values.MINUS_INFINITY)
                    kept = special_values.without_lost(outcome, keeps_infinities=keeps)
                    yield replace(base, case=each, outcome=kept, run=run, every_config=True)

    def _marked(self, base: Trial) -> Iterator[Trial | None]:
        facts = self.facts
        leaves = {**self.arguments, **dict(base.case.call.leaves())}
        own = (path for path in self.arguments if facts.is_compared_with_data(path))
        given = [leaves[path] for path in own if type(leaves.get(path)) is int]
        given += [
            n for path, n in leaves.items() if path.endswith("ignore_index") and type(n) is int
        ]
        given += [] if facts.words.isdisjoint(_LOSSES) else [_IGNORED]
        marks = list(dict.fromkeys([*given, *facts.marks, 0]))
        for case in special_values.marked(base.case, [n for n in marks if abs(n) < 1 << 31][:4]):
            yield self.original.attempt(case, base)
        for case in special_values.with_blank_rows(base.case):
            yield self.original.attempt(case, base, may_skip=True)
        for case in special_values.with_nan_masked(base.case):
            yield self.original.attempt(case, base)
        for ways in special_values.uneven(base):
            trials = (self.original.attempt(case, base, may_skip=True) for case in ways)
            if trial := next(filter(None, trials), None):
                yield replace(trial, every_config=True)

    def _with_nan(self, case: Case, base: Trial) -> Trial | None:
        """The original may hand the NaNs on, and set a flag."""
        outcome = self.original.run(case, run := Run(seconds=max(4.0, 4 * base.outcome.seconds)))
        if outcome.trouble or (outcome.race and not base.outcome.race):
            return None
        kept = special_values.without_lost(outcome, keeps_infinities=True)
        return replace(base, case=case, outcome=kept, run=run, every_config=False)

    def special(self, base: Trial) -> list[Trial]:
        def make() -> Iterator[Trial | None]:
            yield from self._marked(base)
            if self.facts.selects():
                yield from self._masked(base)
            if self.facts.looks_for_nan():
                for case in special_values.with_nan(base.case):
                    yield self._with_nan(case, base)

        return self.original.once(("values", base), make)

    def on_steps(self, base: Trial, edit: SourceFacts) -> Iterator[Trial]:
        if steps.are_changed(self.facts, edit):
            masked = special_values.masked_together(base.case)
            for case in (*steps.cases(base, self.facts, edit), *masked):
                yield from self._attempt(case, base)

    def extremes(self, base: Trial, version: SteeredCode) -> Iterator[Trial | None]:
        versions = self.facts, version.facts
        # Behind a guard the original's code is all still there, so no difference would show.
        if not (version.is_guarded or extremes.are_treated_otherwise(*versions)):
            return
        for change in extremes.far_numbers(base, self.arguments, versions):
            yield self.original.changed(base, [change])
        classes = extremes.many_classes(self.original.learned.call, self.arguments)
        varied = (self.original.changed(base, [change]) for change in classes)
        yield from self.original.once("classes", lambda: varied)
        if extremes.floors_differ(*versions):
            yield from self._attempt(
                replace(base.case, label="minute values", values="minute"), base
            )
        yield from self.original.once(
            "integers", partial(extremes.large_integers, self.original, base)
        )

    def with_both_signs(self, trial: Trial) -> Iterator[Trial]:
        """On positive values alone, a flag for a ReLU or for an absolute value changes nothing."""
        if special_values.has_one_sign(trial.case):
            label = f"{trial.case.label}, on mixed values"
            yield from self._attempt(replace(trial.case, label=label, values="mixed"), trial)

    def unpadded(self, sized: Sequence[Trial]) -> Iterator[Trial | None]:
        """Where the original's tiles have no masked lane, a larger tile's could be the extreme."""
        whole = [trial for trial in sized if trial.case.label.startswith("multiples of")]
        quick = [trial for trial in whole if trial.outcome.seconds <= QUICK_SECONDS]
        if quick and self.facts.selects():
            fills = ("negative", "tied") if self.facts.mentions("min") else ("negative",)
            for case in special_values.of_one_sign(quick[-1].case, fills):
                trial = self.original.attempt(case, quick[-1])
                yield trial and replace(trial, every_config=True)

    def _nan_unread(self, base: Trial) -> Iterator[Trial]:
        run = replace(base.run, seconds=max(4.0, base.run.seconds))
        reads = self.original.run(base.case, replace(run, notes_reads=True))
        if reads.unread:
            case = special_values.with_nan_unread(base.case, reads)
            outcome = self.original.run(case, run)
            if not outcome.trouble and special_values.ignores_nan(outcome, base.outcome):
                yield replace(base, case=case, outcome=outcome, run=run)

    def unread(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        """One trial for each way in which the original leaves some of its arguments alone."""
        firsts: dict[Hashable, Trial] = {}
        for trial in trials:
            if trial.outcome.seconds <= 4 * QUICK_SECONDS and not trial.case.planted:
                is_option = trial in self.original.made and trial.every_config
                key = trial.outcome.untouched, lines_reached(trial.outcome) if is_option else None
                firsts.setdefault(key, trial)
        for trial in itertools.islice(firsts.values(), _MOST_UNREAD):
            yield from self.original.once(("unread", trial), partial(self._nan_unread, trial))

    def other_lengths(self, first: Trial, thin: Sequence[int]) -> Iterator[Trial]:
        """Also on the recorded call: at other sizes a table's pages are drawn, and so shared."""
        steer = lengths.steer(self.facts)
        recorded = self.original.recorded
        is_quick = recorded.outcome.seconds <= QUICK_SECONDS
        for base in dict.fromkeys([first, recorded] if is_quick else [first]):
            for trial in filter(None, lengths.irregular(self.original, base, has_lengths=steer)):
                yield trial
                yield from self.unread([trial] if lengths.SHORTER in trial.case.label else [])
        if steer:
            yield from lengths.long(self.original, first, thin)

    def large(self, accepted: Mapping[Change, Trial]) -> Iterator[Trial | None]:
        """A narrow dtype overflows where the recorded one did not."""
        for change, trial in accepted.items():
            if change.value == "float16" and change.aspect is Aspect.DTYPE:
                label = f"large values in {trial.case.label}"
                yield self.original.attempt(replace(trial.case, label=label, values="large"), trial)
