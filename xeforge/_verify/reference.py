"""Runs the original on the inputs that an operation is checked on, and keeps its results."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import index
from xeforge._backends import ORIGIN, backend_for
from xeforge._core.calls import Call, Operation, TensorSpec
from xeforge._core.outcomes import HOST_POINTER, RECORDED, TO_HOST, Case, Outcome, Run
from xeforge._execution.workload import values
from xeforge._execution.workload.variant import Variant
from xeforge._verify import numbers, sizes
from xeforge._verify.disagreements import Disagreement
from xeforge._verify.domain import caches, huge_tensors, ranges
from xeforge._verify.domain.explorer import DomainExplorer
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.sizes import Sizes
from xeforge._verify.trials import Trial
from xeforge._verify.variations import ODD_SIZES, Variations

Kind = tuple[object, ...]
_RECORDED_SECONDS = 1.0
_LAST_RESORT_SECONDS = 20.0
_SLOW_SECONDS = 0.12
"""A call that takes longer is too slow to be the base of a hundred variations."""
ADDRESSES_ONLY = Run(dry="meta")
PROBE = "probe"
_OTHER_DRAWS = 6
_ELEMENTS_PER_SECOND = 1e6
"""The original is quick at any size, but the interpreter must then run its candidates."""
_NARROW = ("float32", "float16", "bfloat16")


def kind_of(call: Call) -> Kind:
    """Calls of one kind differ only in sizes, so they are varied in the same ways."""
    leaves = tuple(
        (path, leaf.dtype, leaf.requires_grad, tuple(stride == 1 for stride in leaf.strides))
        if isinstance(leaf, TensorSpec)
        else (path, type(leaf).__name__ if type(leaf) in (int, float) else repr(leaf))
        for path, leaf in call.leaves()
    )
    flags = frozenset(
        (launch.line, name, repr(value))
        for launch in call.launches
        for name, value in launch.constants.items()
        if name not in launch.tuned and (not isinstance(value, int) or value < 4)
    )
    return leaves, flags, frozenset(launch.line for launch in call.launches), call.autocast


class Reference:
    """The trials of one operation: each an input, with the original's result on it.

    They are made as they are asked for, smallest first, and kept for the next candidate.
    """

    def __init__(
        self, original: Variant, operation: Operation, *, recorded_only: bool = False
    ) -> None:
        self.original = original
        self.operation = operation
        self.recorded_only = recorded_only
        self.explorers: list[DomainExplorer] = []
        """For each kind of call that another does not lead to, once all `trials` are made."""
        self.dropped: list[str] = []
        self.defects: list[str] = []
        """What the original does wrong on a recorded call or its shrunken copy, and on which."""
        self.faults: dict[str, Case] = {}
        """The same in a worker's words, each with the first input on which it showed."""
        self.disagreements: dict[Trial, Disagreement] = {}
        """The trials on which its own configs have been found to disagree."""
        self.shrunken: list[tuple[Sizes, Trial]] = []
        """The trials that stand for recorded calls which are too big to run."""
        self.unknown = ""
        """Why some kind of call could not be run at all."""
        self._false_hint = ""
        self.torch_work: set[tuple[str, bool]] = set()
        """All that the original has had torch do."""
        self._sizes: dict[Kind, Sizes] = {}
        self._conditioning: dict[Trial, dict[str, numbers.Conditioning]] = {}
        self._usual_noise: dict[Trial, dict[str, float]] = {}
        self._made: list[Trial] = []
        self._making = self._make()

    def admits(self, call: Call) -> bool:
        """Whether the call passes the guard, if this is the domain of a fast path."""
        return True

    @property
    def corners(self) -> list[Case]:
        """The largest calls that pass that guard."""
        return []

    def explore(self, case: Case, run: Run) -> Outcome:
        """A hint that is false only far from the recorded calls excuses no other."""
        run = replace(run, platform=run.platform or self.original.platform(self.operation))
        outcome = self.original.run(self.operation.entry, case, run)
        self.torch_work |= outcome.torch_work
        return replace(outcome, false_hint=self._false_hint or outcome.false_hint)

    def run(self, case: Case, run: Run) -> Outcome:
        outcome = self.explore(case, run)
        # An original whose hints fail at some sizes cannot hold a candidate's to more.
        self._false_hint = outcome.false_hint
        return outcome

    def trials(self) -> Iterator[Trial]:
        for position in itertools.count():
            if position == len(self._made):
                if (trial := next(self._making, None)) is None:
                    return
                self._made.append(trial)
            yield self._made[position]

    def known_trials(self) -> list[Trial]:
        """With the variations that have been made of them so far."""
        return [*self.trials(), *(t for each in self.explorers for t in each.original.made)]

    @cached_property
    def huge_cases(self) -> list[Case]:
        """The inputs of over 2^31 elements on which the original's addresses are right."""
        if self.recorded_only:
            return []

        def is_right(case: Case) -> bool:
            return not self.run(case, ADDRESSES_ONLY).trouble

        return [case for each in self.learned() for case in huge_tensors.cases(each, is_right)]

    @cached_property
    def _kinds(self) -> dict[Kind, Call]:
        """For each kind, the call whose sizes differ most from one another."""

        def variety(call: Call) -> int:
            return len({size for spec in call.tensors().values() for size in spec.shape} - {1})

        found: dict[Kind, Call] = {}
        for call in self.operation.calls:
            kind = kind_of(call)
            found[kind] = max(found.get(kind, call), call, key=variety)
        return found

    def _probe(self, call: Call, seconds: float) -> Outcome:
        case = Case(call, PROBE)
        outcome = self.run(case, Run(seconds=seconds))
        return self.run(case, Run(dry="cpu")) if outcome.too_big else outcome

    def _learned(self, call: Call, *, is_heavy: bool = False) -> Sizes:
        return sizes.learn(call, self._probe, is_heavy=is_heavy)

    def learn(self, call: Call) -> Sizes:
        kind = kind_of(call)
        if kind not in self._sizes:
            self._sizes[kind] = self._learned(call)
        return self._sizes[kind]

    def _lighter(self, call: Call) -> Sizes:
        """For a call that is too big to run even with each size made small."""
        self._sizes[kind_of(call)] = self._learned(call, is_heavy=True)
        return self.learn(call)

    def learned(self) -> list[Sizes]:
        """The sizes of each kind of recorded call."""
        return [self.learn(call) for call in self._kinds.values()]

    def run_recorded(self, case: Case, run: Run) -> Outcome:
        """Runs a recorded call, on which a fault is the original's own."""
        outcome = self.run(case, run)
        is_shrunken = case.label != RECORDED
        where = f"a shrunken input ({case.call})" if is_shrunken else RECORDED
        defect = f"on {where}: {outcome.fault or outcome.race}"
        if (outcome.fault or outcome.race) and defect not in self.defects:
            self.defects.append(defect)
            self.faults.setdefault(outcome.fault or outcome.race, case)
        return outcome

    def _base(self, call: Call) -> Trial | None:
        """The recorded call if the interpreter can run it, or else the same call shrunken."""
        case = Case.recorded(call)
        run = Run(seconds=_LAST_RESORT_SECONDS if self.recorded_only else _RECORDED_SECONDS)
        outcome = self.run_recorded(case, run)
        if outcome.too_big and not (outcome := self.run_recorded(case, Run(dry="cpu"))).fault:
            if (learned := self.learn(call)).dims:
                case = Case(learned.at(learned.small), f"{RECORDED}, shrunken")
            run = Run(seconds=_LAST_RESORT_SECONDS)
            outcome = self.run_recorded(case, run)
            if outcome.too_big and (lighter := self._lighter(call)).small != learned.small:
                case = Case(lighter.at(lighter.small), case.label)
                outcome = self.run_recorded(case, run)
        if outcome.trouble:
            self.unknown = self.unknown or f"the original cannot be run: {outcome.trouble}"
            return None
        return Trial(case, outcome, run, every_config=True, resized=case.call is not call)

    def _in_range(self, call: Call) -> tuple[Call, Trial | None]:
        """The call, with the tensors marked that must keep to their range, and its base."""
        unknown = self.unknown
        base = self._base(call)
        if not (base or self.operation.kernels):
            # Some of torch's ops refuse values, such as a probability of over 1.
            self._sizes.pop(kind_of(call), None)
            floats = [path for path, spec in call.tensors().items() if spec.is_float]
            if base := self._base(ranges.kept_in_range(call, floats)):
                self.unknown = unknown
        if not base or not (paths := ranges.needed(self.explore, base, self.facts(self.original))):
            return call, base
        call = ranges.kept_in_range(call, paths)
        if learned := self._sizes.get(kind_of(call)):
            self._sizes[kind_of(call)] = replace(
                learned, call=ranges.kept_in_range(learned.call, paths)
            )
        return call, self._base(call)

    def _vary(self, call: Call, base: Trial) -> Iterator[Trial]:
        vary = around = Variations(self.run, base.outcome, self.learn(call), self.dropped)
        small = base
        sized = [base]
        for small in vary.small_sizes():
            sized.append(small)
            yield small
        yield base
        if small is base:
            fresh = replace(base.case, label="fresh values", values="fresh", seed=1)
            for small in vary.attempt(fresh, seconds=_LAST_RESORT_SECONDS):
                yield (small := replace(small, resized=base.resized))
            for small in vary.quick_stand_in() if base.outcome.seconds > _SLOW_SECONDS else ():
                sized.append(small)
                yield small
                large = replace(base.case, label="large values at a larger size", values="large")
                yield from (replace(t, resized=base.resized) for t in vary.attempt(large))
                around = replace(vary, base=small.outcome)
        # Where its configs disagree, the result of tuning is no guide.
        tunes_later = small in self.disagreements
        if small.outcome.seconds <= 2 * _RECORDED_SECONDS:
            ways = [around.other_values, around.other_strides]
            for way in ways if tunes_later else [*ways, around.second_call]:
                yield from (replace(trial, resized=small.resized) for trial in way(small))
        for trial in vary.other_sizes():
            if trial.sizes:
                sized.append(trial)
            yield trial
        if tunes_later:
            agreed = [t for t in sized if t.every_config and t not in self.disagreements]
            yield from vary.second_call(min(agreed or [base], key=lambda t: t.outcome.seconds))
        if any(explorer.covers(base) for explorer in self.explorers):
            return
        original = OriginalRunner(self.explore, base, vary.learned, self.dropped)
        has_fp64 = bool(self.original.setup.target.fp64_tflops)
        facts = self.facts(self.original)
        self.explorers.append(DomainExplorer(original, sized, facts, has_fp64, vary.layouts))

    def _vary_values(self, base: Trial) -> Iterator[Trial]:
        vary = Variations(self.run, base.outcome, Sizes(base.case.call), self.dropped)
        yield base
        if base.outcome.seconds <= 2 * _RECORDED_SECONDS:
            for way in (vary.other_values, vary.second_call):
                yield from (replace(trial, resized=base.resized) for trial in way(base))

    def facts(self, version: Variant) -> SourceFacts:
        """From the file at hand, and those that define the launcher and its kernels."""
        setup = version.setup
        operation = self.operation
        launches = (launch for call in operation.calls for launch in call.launches)
        # Of two functions with one name the last counts, so the launcher's file comes last.
        files = [*sorted({each.defined_in for each in launches}), setup.file, operation.entry.file]
        texts = {**setup.overlay, setup.file: version.text}
        found = [
            texts[file] if file in texts else SourceFile.read(file).text
            for file in reversed(dict.fromkeys(reversed(files)))
            if file in texts or os.path.isfile(file)
        ]
        return SourceFacts(index("\n".join(found)), operation)

    @cached_property
    def on_origin(self) -> list[Trial]:
        """A ported result must go on working where the original did."""
        if not backend_for(self.original.setup.target).needs_port:
            return []
        found: list[Trial] = []
        for trial in self.trials():
            if trial.is_recorded or trial.case.label.startswith((ODD_SIZES, "multiples")):
                case = replace(trial.case, label=f"{trial.case.label}, on {ORIGIN.vendor}")
                run = replace(trial.run, platform=ORIGIN.family)
                if not (outcome := self.run(case, run)).trouble:
                    every = trial.case.label == ODD_SIZES or not found
                    found.append(Trial(case, outcome, run, every, trial.resized))
        return found

    @cached_property
    def under_autocast(self) -> list[Trial]:
        """Autocast changes the types in which torch computes, and never a kernel's."""
        found = []
        firsts = {kind_of(t.case.call)[0]: t for t in reversed([*self.trials()]) if t.sizes}
        for trial in [*firsts.values()] or [*self.trials()][:1]:
            for dtype in {"bfloat16", "float16", ""} - {trial.case.call.autocast}:
                label = f"autocast to {dtype}" if dtype else "no autocast"
                case = replace(
                    trial.case, call=replace(trial.case.call, autocast=dtype), label=label
                )
                if not (outcome := self.run(case, trial.run)).trouble:
                    found.append(Trial(case, outcome, trial.run, is_retyped=True))
        return sorted(found, key=lambda trial: trial.case.label)

    def _make(self) -> Iterator[Trial]:
        if self.recorded_only:
            for _, recorded in map(self._in_range, self.operation.calls):
                yield from self._vary_values(recorded) if recorded else ()
            return
        for call, base in map(self._in_range, self._kinds.values()):
            if base is not None:
                if base.resized:
                    self.shrunken.append((self.learn(call), base))
                yield from self._vary(call, base)
        for call in self.operation.calls:
            if all(call is not chosen for chosen in self._kinds.values()):
                case = Case.recorded(call)
                run = Run(seconds=_RECORDED_SECONDS)
                if not (outcome := self.run_recorded(case, run)).trouble:
                    yield Trial(case, outcome, run, every_config=True, resized=False)

    def _for_exact_run(self, case: Case) -> Case:
        return case

    @cached_property
    def _has_caches(self) -> bool:
        return bool(caches.keepers(self.facts(self.original)))

    def excused(self, got: Outcome) -> Outcome:
        """A candidate's outcome, without the behavior that is harmless for this original."""
        if self._has_caches:  # Its own may have been filled by an earlier trial.
            got = replace(got, torch_work=got.torch_work - self.torch_work)
        return replace(got, tricks=got.tricks - {HOST_POINTER})  # Such memory may be pinned.

    def conditioning(
        self, trial: Trial, version: Variant | None = None
    ) -> dict[str, numbers.Conditioning]:
        """Measures the original's own rounding error, which takes two more runs of it."""
        if trial in self._conditioning:
            return self._conditioning[trial]
        run = replace(trial.run, earlier_calls=0, tune=False)
        again = partial(version.run, self.operation.entry) if version else self.run
        exact = again(self._for_exact_run(trial.case), replace(run, exact=True)).tensors
        nudged = again(trial.case, replace(run, nudge=True)).tensors
        floats = [spec.dtype for spec in trial.case.call.tensors().values() if spec.is_float]
        nudge = max(map(values.nudge_size, floats), default=1.0)
        typical = next((t for t in self._made if t.case.values == "fresh"), trial).outcome.tensors
        found = self._conditioning[trial] = {}
        for path, value in trial.outcome.tensors.items():
            scale = numbers.scale_of(typical.get(path, value))
            found[path] = numbers.conditioning(
                value, exact.get(path), nudged.get(path), nudge, scale
            )
        return found

    def usual_noise(self, trial: Trial) -> dict[str, float]:
        """The original's largest rounding error on other draws of the same values.

        On a result of a few elements, its error on one draw may be next to none by chance.
        """
        if trial not in self._usual_noise:
            found = self._usual_noise[trial] = dict.fromkeys(trial.outcome.tensors, 0.0)
            run = replace(trial.run, earlier_calls=0, tune=False)
            fill = "fresh" if trial.case.values == "recorded" else trial.case.values
            for draw in range(1, 1 + _OTHER_DRAWS):
                case = replace(trial.case, values=fill, seed=trial.case.seed + draw)
                exact = self.explore(self._for_exact_run(case), replace(run, exact=True)).tensors
                for path, value in self.explore(case, run).tensors.items():
                    noise = numbers.conditioning(value, exact.get(path), None, 1.0, 0.0).noise
                    found[path] = max(found.get(path, 0.0), noise)
        return self._usual_noise[trial]


class EagerReference(Reference):
    """For an operation that has no kernel yet: torch, NumPy or plain Python.

    It keeps inputs small enough for the interpreter, and adds those that only a library handles.
    """

    @cached_property
    def _has_host_arguments(self) -> bool:
        specs = (spec for call in self.operation.calls for spec in call.tensors().values())
        return not all(spec.on_device for spec in specs)

    @cached_property
    def _pace(self) -> float:
        """Elements in a second. A loop in Python may be slower still than the interpreter."""
        known = self.operation.host_us
        timed = (call for call in self.operation.calls if call.outline in known)
        rates = [1e6 * call.elements() / max(1.0, known[call.outline]) for call in timed]
        return min(_ELEMENTS_PER_SECOND, max(1e4, *rates or [_ELEMENTS_PER_SECOND]))

    def run(self, case: Case, run: Run) -> Outcome:
        if not run.dry and case.call.elements() > self._pace * run.seconds:
            return Outcome(unknown="it is too big to interpret", too_big=True)
        return super().run(case, run)

    @cached_property
    def huge_cases(self) -> list[Case]:
        """The host's arrays cannot be made without their memory, so a guard must keep those out."""
        return [] if self._has_host_arguments else super().huge_cases

    def _own_cases(self, case: Case) -> Iterator[Case]:
        yield replace(case, label="one NaN", values="one NaN")
        learning = case.call.map_tensors(
            lambda spec: replace(spec, requires_grad=spec.is_float and not spec.is_array)
        )
        others = {
            "tensors on the host": case.call.map_tensors(lambda s: replace(s, on_device=False)),
            "tensors that need gradients": replace(learning, grad_enabled=True),
            "autocast": replace(case.call, autocast="bfloat16"),
            "float64": case.call.retyped(_NARROW, "float64"),
        }
        for label, call in others.items():
            yield replace(case, call=call, label=label)

    def _vary(self, call: Call, base: Trial) -> Iterator[Trial]:
        """A library's result counts even where it is not finite, as a kernel's does not."""
        trials = []
        for trial in super()._vary(call, base):
            trials.append(trial)
            yield trial
        small = trials[min(1, len(trials) - 1)]
        for case in self._own_cases(small.case):
            if not (outcome := self.run(case, run := Run())).trouble:
                yield Trial(case, outcome, run, resized=small.resized)

    def _for_exact_run(self, case: Case) -> Case:
        narrow = {s.identity: s.dtype for s in case.call.tensors().values() if s.dtype in _NARROW}
        return replace(case, call=case.call.retyped(_NARROW, "float64"), widened=narrow)

    def excused(self, got: Outcome) -> Outcome:
        """A library rounds after each of its ops, unseen. The numbers show any rounding beyond."""
        narrowings = {how: at for how, at in got.narrowings.items() if not how.startswith("rounds")}
        tricks = got.tricks - {TO_HOST} if self._has_host_arguments else got.tricks
        return replace(got, narrowings=narrowings, tricks=tricks)
