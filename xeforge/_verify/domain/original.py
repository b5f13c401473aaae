"""Tries calls on the original, to learn which of them it handles."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from xeforge._core import private
from xeforge._core.outcomes import Case, Outcome, Run
from xeforge._verify.domain.changes import BY_CONFIG, FLOATS, Aspect, Change
from xeforge._verify.sizes import Sizes
from xeforge._verify.trials import Trial, original_failure

Runner = Callable[[Case, Run], Outcome]
_QUICK_SECONDS = 0.01
_LEAST_SECONDS = 4.0


@dataclass(frozen=True)
class Derivation:
    """How a trial came about, so that it can be made again at other sizes."""

    base: Trial
    changes: tuple[Change, ...]


class OriginalRunner:
    """Runs the original on varied calls, once each however many candidates are checked on them."""

    def __init__(self, run: Runner, recorded: Trial, learned: Sizes, dropped: list[str]) -> None:
        self.run = run
        self.recorded = recorded
        self.learned = learned
        self._dropped = dropped
        self._at: dict[tuple[int, ...], Trial | None] = {}
        self._too_big: dict[tuple[int, ...], float] = {}
        """Each with the seconds that were not enough."""
        self._changed: dict[tuple[Trial, tuple[Change, ...]], Trial | None] = {}
        self.made: dict[Trial, Derivation] = {}
        self._kept: dict[Hashable, list[Trial]] = {}

    def once(self, key: Hashable, make: Callable[[], Iterable[Trial | None]]) -> list[Trial]:
        """The trials that `make` gave the first time that they were asked for under this key."""
        if key not in self._kept:
            self._kept[key] = [trial for trial in make() if trial]
        return self._kept[key]

    def drop(self, label: str, reason: str) -> None:
        if (line := private.without_keys(f"{label}: {reason}")) not in self._dropped:
            self._dropped.append(line)

    def _failure_on(
        self, case: Case, outcome: Outcome, base: Outcome, *, may_ignore: bool, may_skip: bool
    ) -> str:
        """What the original does wrong here, that it does not on `base`."""
        if reason := original_failure(
            case, outcome, base, may_ignore=may_ignore, may_skip=may_skip
        ):
            return reason
        if not may_ignore and (paths := outcome.untouched - base.untouched):
            return f"it ignores part of {min(paths)}"
        hazards = (h for h in outcome.hazards if h.cross_lane and not h.fenced)
        if any(hazard not in base.hazards for hazard in hazards):
            return "its threads race"
        return "" if base.false_hint else outcome.false_hint

    def attempt(
        self,
        case: Case,
        base: Trial,
        *,
        may_ignore: bool = True,
        may_skip: bool = False,
        seconds: float = 0.0,
    ) -> Trial | None:
        """Runs a variation of `base`, whose `sizes` it keeps."""
        run = Run(seconds=seconds or max(_LEAST_SECONDS, 4 * base.outcome.seconds))
        case = replace(case, label=private.without_keys(case.label))
        outcome = self.run(case, run)
        excuses = {"may_ignore": may_ignore, "may_skip": may_skip}
        if reason := self._failure_on(case, outcome, base.outcome, **excuses):
            self.drop(case.label, reason)
            return None
        return Trial(
            case, outcome, run, resized=base.resized, sizes=base.sizes, is_retyped=base.is_retyped
        )

    def is_too_big(self, sizes: Sequence[int]) -> bool:
        return tuple(sizes) in self._too_big

    def at(
        self, sizes: Sequence[int], label: str, seconds: float, *, every_config: bool = False
    ) -> Trial | None:
        """Without `every_config`, the others run only if that is quick."""
        key = tuple(sizes)
        if key not in self._at or self._too_big.get(key, seconds) < seconds:
            case = Case(self.learned.at(sizes, seed=sum(sizes)), label, seed=sum(sizes))
            outcome = self.run(case, run := Run(seconds=seconds))
            self._too_big.pop(key, None)
            self._at[key] = None
            if outcome.too_big:
                self._too_big[key] = seconds
            elif reason := original_failure(case, outcome, self.recorded.outcome):
                self.drop(label, reason)
            else:
                is_quick = outcome.seconds < _QUICK_SECONDS or every_config
                self._at[key] = Trial(case, outcome, run, every_config=is_quick, sizes=key)
        return self._at[key]

    def changed(self, base: Trial, changes: Sequence[Change]) -> Trial | None:
        if not changes:
            return base
        if (key := (base, tuple(changes))) not in self._changed:
            self._changed[key] = trial = self._change(base, changes)
            if trial:
                self.made[trial] = Derivation(base, tuple(changes))
        return self._changed[key]

    def _change(self, base: Trial, changes: Sequence[Change]) -> Trial | None:
        case = base.case
        try:
            for change in changes:
                case = change.apply(case, base.outcome)
        except (KeyError, IndexError):
            return None  # One change has taken away a tensor or an axis that another needs.
        if case.call == base.case.call:
            return None
        label = " and ".join(change.label for change in changes)
        # A recorded tensor's values were for its recorded shape and type.
        case = replace(case, label=label, values="fresh")
        may_ignore = any(change.may_ignore for change in changes)
        may_skip = any(change.may_skip for change in changes)
        trial = self.attempt(case, base, may_ignore=may_ignore, may_skip=may_skip)
        by_config = any(change.aspect in BY_CONFIG for change in changes)
        is_retyped = any(c.aspect is Aspect.DTYPE or c.value in FLOATS for c in changes)
        return trial and replace(trial, every_config=by_config, is_retyped=is_retyped)
