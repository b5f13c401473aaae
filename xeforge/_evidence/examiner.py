"""Asks a variant's workers for evidence about its launches, once for each question."""

from __future__ import annotations

import math
import os
import queue
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from xeforge._evidence import cost, resources
from xeforge._records.calls import Call, Config, Operation
from xeforge._records.errors import XeforgeError
from xeforge._records.evidence import CompileFacts, LaunchView, Profile
from xeforge._targets import toolchain
from xeforge._workload.variant import Variant

Item = TypeVar("Item")
Result = TypeVar("Result")
_JOBS = "xeforge._evidence.jobs."
_COMPILE_SECONDS, _MAX_LANES, _CONTENDERS = 90.0, 8, 8
_OPTIONS = ("num_warps", "num_stages")
_INTEL_SECONDS = 200.0
"""Three compilers run in turn, each with a limit of its own."""


@dataclass(frozen=True, eq=False)
class Use:
    """One launch within one recorded call."""

    operation: Operation
    call: Call
    position: int
    view: LaunchView
    repeats: int = 1
    """How many launches of the call are just like it."""

    @property
    def weight(self) -> int:
        return self.repeats * self.call.count


def config_key(config: Config) -> str:
    return repr(sorted(config.items()))


def lanes() -> int:
    return min(_MAX_LANES, len(os.sched_getaffinity(0)))


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    executor = ThreadPoolExecutor(lanes())
    try:
        return list(executor.map(function, items))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


class Examiner:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.target = variant, variant.setup.target
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._uses: dict[int, tuple[Call, list[Use]]] = {}
        self._lanes: queue.LifoQueue[int] = queue.LifoQueue()
        for lane in reversed(range(lanes())):
            self._lanes.put(lane)
        self._on_intel = variant.setup.attached and self.target.is_intel_gpu

    def _ask(self, job: str, operation: Operation, *args: Any) -> Any:
        lane = self._lanes.get()
        try:
            return self.variant.ask(
                _JOBS + job,
                operation.entry,
                *args,
                device="xpu" if self._on_intel and job == "compile_launch" else "interpreter",
                platform=self.variant.platform(operation),
                lane=lane,
                seconds=_COMPILE_SECONDS if self.target.family == "cuda" else _INTEL_SECONDS,
            )
        finally:
            self._lanes.put(lane)

    def _about(self, job: str, use: Use, config: Config) -> Any:
        """The job's answer, or its error."""
        key = (job, use, config_key(config))
        if key not in self._answers:
            try:
                self._answers[key] = self._ask(job, use.operation, use.call, use.position, config)
            except XeforgeError as error:
                self._answers[key] = error
        return self._answers[key]

    def uses(self, operation: Operation, call: Call) -> list[Use]:
        if id(call) not in self._uses:
            views: list[LaunchView] = self._ask("survey", operation, call)
            outlines = [(view.line, view.tensors, view.constants) for view in views]
            self._uses[id(call)] = (
                call,
                [
                    Use(operation, call, position, view, outlines.count(outlines[position]))
                    for position, view in enumerate(views)
                    if outlines.index(outlines[position]) == position
                ],
            )
        return self._uses[id(call)][1]

    def all_uses(self, operations: Iterable[Operation]) -> list[Use]:
        return [use for op in operations for call in op.calls for use in self.uses(op, call)]

    def uses_of(self, kernel: str, operations: Iterable[Operation]) -> list[Use]:
        return [use for use in self.all_uses(operations) if use.view.kernel == kernel]

    def profile(self, use: Use, config: Config) -> Profile | None:
        """None if the front end refuses the config."""
        tiles = {k: v for k, v in config.items() if k not in (*_OPTIONS, "grf_mode")}
        # An option that the launch itself passes must not come from the config too.
        unset = {name: None for name in _OPTIONS if config}
        answer = self._about("trace", use, tiles | unset)
        return answer if isinstance(answer, Profile) else None

    def _compiled(self, use: Use, config: Config) -> CompileFacts:
        answer = self._about("compile_launch", use, config)
        if isinstance(answer, XeforgeError):
            return CompileFacts("", f"it does not compile ({answer.message})", compiles=False)
        assert isinstance(answer, CompileFacts)
        return answer

    def without_compiler(self, use: Use) -> str:
        """Why there are no compiler facts about a launch, if there are none."""
        if not self.target.is_intel_gpu:
            return ""
        if self._on_intel:
            return self.variant.obstacle(use.operation, "xpu")
        if not toolchain.COMPILER.installed:
            return "Intel's compiler is not installed"
        # An old compiler that fails on the kernel as it stands says nothing against it.
        for config in use.view.declared[:_CONTENDERS]:
            facts = self._compiled(use, config)
            if facts.compiles or not facts.other_version:
                return ""
        return f"with {facts.compiler}, {facts.problem}"

    def facts(self, use: Use, config: Config) -> CompileFacts | None:
        return None if self.without_compiler(use) else self._compiled(use, config)

    def trusted_facts(self, use: Use, config: Config) -> CompileFacts | None:
        """Leaves out what Intel's old compiler does that the user's is known not to."""
        profile, facts = self.profile(use, config), self.facts(use, config)
        if facts and profile and resources.outdated(facts, profile, self.target):
            # A new config must still fit with the only compiler that it can be shown to fit with.
            return None if facts.fits or config in use.view.declared else facts
        return facts

    def options(self, use: Use, config: Config) -> Config:
        """All that the launch is given, with `config` in place of its autotuner's choice."""
        chosen = {name for declared in use.view.declared for name in declared} if config else ()
        others = {k: v for k, v in use.view.constants.items() if k != "grf_mode" or k not in chosen}
        return others | {name: value for name, value in config.items() if value is not None}

    def predict(self, use: Use, config: Config, *, compiled: bool = True) -> float:
        """Microseconds. Without `compiled` it is some fifty times quicker, and rougher."""
        profile = self.profile(use, config)
        if profile is None:
            return math.inf
        facts = self.trusted_facts(use, config) if compiled else None
        return cost.predict(profile, self.options(use, config), self.target, facts)

    def contenders(self, use: Use) -> list[Config]:
        """The declared configs that are worth compiling: all of a short list, or the best few."""
        declared = list(use.view.declared)
        if len(declared) <= _CONTENDERS:
            return declared
        times = in_parallel(lambda config: self.predict(use, config, compiled=False), declared)
        return [
            declared[i]
            for i in sorted(sorted(range(len(times)), key=times.__getitem__)[:_CONTENDERS])
        ]

    def best_declared(self, use: Use) -> tuple[Config, float]:
        """The config that an autotuner is predicted to choose, and its time."""
        configs = self.contenders(use)
        times = in_parallel(lambda config: self.predict(use, config), configs)
        return configs[times.index(min(times))], min(times)

    def measure(self, use: Use, config: Config, device: str, count: int) -> float:
        """The median of `count` timings on the device, or infinity if the launch fails there."""
        given = (use.call, use.position, config, count)
        try:
            return self._median("time_launch", use.operation, device, *given)
        except XeforgeError:
            return math.inf

    def measure_call(self, operation: Operation, call: Call, device: str, count: int) -> float:
        return self._median("time_call", operation, device, call, count)

    def _median(self, job: str, operation: Operation, device: str, *args: Any) -> float:
        platform = self.variant.platform(operation)
        times = self.variant.ask(
            _JOBS + job, operation.entry, *args, device=device, platform=platform, seconds=600
        )
        return float(statistics.median(times))
