"""Whether the GPU pays for a region, with its copies and launches, and from what size on."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from xeforge._core.calls import Call, Operation
from xeforge._core.evidence import Time
from xeforge._driver.summary import labelled
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._perf.speed import MEASURED_MARGIN, SpeedComparator, decide
from xeforge._verify.sizes import Sizes

SEND_GBS = 10.0
FETCH_GBS = 4.0
COPY_US = 15.0
LAUNCH_US = 20.0
"""Round figures for a GPU that is not there: pageable memory over PCIe, and Triton's launcher."""
ASSUMED = f"{SEND_GBS:g} GB/s to the GPU, {FETCH_GBS:g} GB/s back and {COPY_US:g} us each"
HOST = "this host"
_STAND_IN_US = 1000.0
"""So much of a launcher's time on the host may be the stand-in's, for each launch."""
_PREDICTED_MARGIN = 0.2
"""Wider than for a rewrite, since the two sides have no error in common."""
_ROUNDS = 7
_SMALLER = 3
_STEP = 4
_JOBS = "xeforge._driver.offload.jobs."
_SECONDS = 600.0


def is_on_host(call: Call) -> bool:
    return not any(spec.on_device for spec in call.tensors().values())


def copying(sent: tuple[int, ...], fetched: tuple[int, ...]) -> float:
    moving = sum(sent) / SEND_GBS + sum(fetched) / FETCH_GBS
    return COPY_US * len(sent + fetched) + moving / 1e3


def shown(microseconds: float) -> str:
    return f"{microseconds / 1e3:,.2f} ms" if microseconds >= 1e3 else f"{microseconds:.0f} us"


@dataclass(frozen=True)
class Traffic:
    """What one call does besides running kernels."""

    sent: tuple[int, ...]
    fetched: tuple[int, ...]
    """The bytes of each copy to the GPU, and of each from it."""
    launches: int
    host_us: float


@dataclass(frozen=True)
class Figures:
    """Microseconds for one call."""

    call: Call
    size: int
    before: float
    after: float
    copies: float
    launches: float
    pays: bool


@dataclass(frozen=True)
class Decision:
    pays: bool
    reason: str
    before: Time | None = None
    after: Time | None = None
    transfer_us: float = 0.0
    """These three are for all the calls that it is about."""
    least: int = 1

    @property
    def gain(self) -> float:
        before = self.before
        after = self.after
        return before.microseconds - after.microseconds if before and after else 0.0


class Scales:
    """Weighs versions of one operation against the original. Raises `XeforgeError`."""

    def __init__(self, original: LaunchAnalyzer, operation: Operation, device: str | None) -> None:
        self._original = original
        self._operation = operation
        self._device = device
        self._target = original.target
        self._host_times: dict[str, float] = {}
        self._pace = 1.0
        """A worker has one thread, so the workload itself may have been quicker by this much."""

    def _ask(self, side: LaunchAnalyzer, job: str, *args: Any, device: str = "interpreter") -> Any:
        variant = side.variant
        where: dict[str, Any] = {"device": device, "platform": variant.platform(self._operation)}
        if device == "interpreter":  # Lane 0 is on this host, where the workload ran.
            return variant.ask(_JOBS + job, *args, **where, seconds=_SECONDS)
        return variant.fleet.stations.run(
            lambda lane: variant.ask(_JOBS + job, *args, **where, lane=lane, seconds=_SECONDS),
            first=True,
        )

    def _wall(self, side: LaunchAnalyzer, call: Call, device: str = "interpreter") -> float:
        return float(self._ask(side, "time_call", self._operation.entry, call, device=device))

    def _traffic(self, side: LaunchAnalyzer, call: Call) -> Traffic:
        found: Traffic = self._ask(side, "traffic", self._operation.entry, call)
        return found

    def _fair(self, call: Call, microseconds: float) -> float:
        """The factor that brings a worker's time for the original down to the workload's own."""
        if call.outline in self._operation.host_us and (is_on_host(call) or self._target.is_cpu):
            self._pace = min(1.0, self._operation.host_us[call.outline] / microseconds)
        return self._pace

    def on_host(self, call: Call) -> float:
        if call.outline not in self._host_times:
            microseconds = self._wall(self._original, call)
            self._host_times[call.outline] = microseconds * self._fair(call, microseconds)
        return self._host_times[call.outline]

    def _predicted(self, after: LaunchAnalyzer, call: Call, size: int, traffic: Traffic) -> Figures:
        judge = SpeedComparator(None)
        launches = LAUNCH_US * traffic.launches
        if is_on_host(call):
            before = self.on_host(call)
        else:
            own = self._traffic(self._original, call)
            before = judge.time(self._original, self._operation, call)
            before += copying(own.sent, own.fetched)
        copies = copying(traffic.sent, traffic.fetched)
        left = max(0.0, traffic.host_us - _STAND_IN_US * traffic.launches)
        device = judge.time(after, self._operation, call)
        host = launches + left
        # Unless it waits for a copy, the host runs ahead of the GPU.
        total = device + host + copies if copies else max(device, host)
        pays = decide([(call, [(before, total)])], _PREDICTED_MARGIN, "predicted")[0]
        return Figures(call, size, before, total, copies, launches, pays)

    def _measured(self, after: LaunchAnalyzer, call: Call, size: int, traffic: Traffic) -> Figures:
        assert self._device is not None
        device = self._device
        rounds = []
        for number in range(_ROUNDS):
            order = -1 if number % 2 else 1
            times = [self._wall(side, call, device) for side in (self._original, after)[::order]]
            rounds.append(times[::order])
        before, total = (statistics.median(each) for each in zip(*rounds, strict=True))
        fair = self._fair(call, before)
        pays = decide([(call, [(a * fair, b) for a, b in rounds])], MEASURED_MARGIN, "measured")[0]
        sizes = (traffic.sent, traffic.fetched)
        copies = self._ask(after, "time_copies", *sizes, device=device) if any(sizes) else 0.0
        return Figures(call, size, before * fair, total, min(copies, total), 0.0, pays)

    def _figures(self, after: LaunchAnalyzer, call: Call, main: str) -> Figures | None:
        """Nothing for a call that keeps the original path."""
        if not (traffic := self._traffic(after, call)).launches:
            return None
        weigh = self._measured if self._device else self._predicted
        return weigh(after, call, call.tensors()[main].numel, traffic)

    def _times(self, found: list[Figures]) -> tuple[Time | None, Time | None, float]:
        basis = "measured" if self._device else "predicted"
        before, after, copies = (
            sum(each.call.count * getattr(each, part) for each in found)
            for part in ("before", "after", "copies")
        )
        was = labelled(self._target, before, basis)
        was = Time(before, "measured", HOST) if is_on_host(found[0].call) else was
        return was, labelled(self._target, after, basis), copies

    def _told(self, own: Figures) -> str:
        before, after, _ = self._times([own])
        assert before is not None
        if after is None:
            return f"it does not fit the {self._target.name}"
        parts = [f"{shown(own.copies)} of copies"] * bool(own.copies)
        if not self._device:
            parts = [f"{part} at an assumed {ASSUMED}" for part in parts]
            parts.append(f"an assumed {shown(own.launches)} to launch")
        return (
            f"a call on {own.size:,} elements takes {shown(own.before)} ({before.basis}, "
            f"{before.on}), and as a kernel {shown(own.after)} ({after.basis}, {after.on})"
            + f", with {', and '.join(parts)}"
            * bool(parts)
        )

    def decide(self, after: LaunchAnalyzer, main: str) -> Decision:
        """It is kept for the largest calls, down to the first for which it does not pay."""
        calls = (call for call in self._operation.calls if main in call.tensors())
        found: list[Figures] = []
        for call in sorted(calls, key=lambda call: -call.tensors()[main].numel):
            found += filter(None, [self._figures(after, call, main)])
            if found and not found[-1].pays:
                break
        if not found:
            return Decision(False, "no recorded call would launch a kernel")
        lost = 0 if found[-1].pays else found[-1].size
        if not (won := [each for each in found if each.size > lost]):
            reason = f"it does not pay: {self._told(found[-1])}"
            return Decision(False, reason, *self._times(found[-1:]))
        return Decision(True, self._told(won[0]), *self._times(won), won[-1].size)

    def with_least(
        self, decision: Decision, after: LaunchAnalyzer, main: str, sizes: Sizes
    ) -> Decision:
        """Goes on below the recorded sizes, as far as it is shown to pay."""
        known = (
            call.tensors()[main].numel for call in self._operation.calls if main in call.tensors()
        )
        least = decision.least
        floor = max([least // _STEP**_SMALLER - 1, *(size for size in known if size < least)])
        for call in _smaller(sizes):
            size = call.tensors()[main].numel if main in call.tensors() else 0
            if size < least:
                found = self._figures(after, call, main) if size > floor else None
                if not found or not found.pays:
                    break
                least = size
        reason = f"{decision.reason}. The kernel runs from {least:,} elements on"
        return replace(decision, least=least, reason=reason)


def _smaller(sizes: Sizes) -> Iterator[Call]:
    """Fewer rows go before shorter ones."""
    values = [knob.recorded for knob in sizes.knobs]
    while shrinking := [n for n, value in enumerate(values) if value >= _STEP]:
        values[shrinking[0]] = math.ceil(values[shrinking[0]] / _STEP)
        yield sizes.at(values)
