"""The reference for an operation that has no kernel yet: torch, NumPy or plain Python."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from xeforge._core.calls import Call
from xeforge._core.outcomes import TO_HOST, Case, Outcome, Run
from xeforge._verify.reference import Reference
from xeforge._verify.trials import Trial

_ELEMENTS_PER_SECOND = 1e6
"""The original is quick at any size, but the interpreter must then run its candidates."""
_NARROW = ("float32", "float16", "bfloat16")


class EagerReference(Reference):
    """Keeps inputs small enough for the interpreter, and adds those that only a library handles."""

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
