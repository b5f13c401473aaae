"""Predicts a launch's time on a target: a roofline for each core, with waves, occupancy and spills.

It knows nothing of any particular kernel. It is for ranking, and its times are always predictions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from xeforge._evidence.resources import OPERAND_BYTES, Resources, operand_rows, resources_of
from xeforge._records.calls import Config
from xeforge._records.evidence import CompileFacts, DotUse, MemoryUse, Profile
from xeforge._records.target import Target

_SCHEDULERS = 4
_SHUFFLES, _SPECIAL_COST = 10, 8
"""The instructions of a reduction, and the plain operations that a special function is worth."""


@dataclass(frozen=True)
class Constants:
    """Times are in cycles of a core unless they say otherwise."""

    launch_us: float = 5.0
    block_start: float = 120.0
    memory_latency: float = 700.0
    reduction: float = 60.0
    trip: float = 60.0
    """The barrier and bookkeeping of one trip of a loop."""
    atomic_ns: float = 2.0
    """For one update of an address that other programs are waiting to update."""
    dram_efficiency: float = 0.88
    matrix_efficiency: float = 0.88
    l2_bytes_per_cycle: float = 36.0
    shared_bytes_per_cycle: float = 128.0
    l2_usable: float = 0.5
    miss_stall: float = 0.25
    """The share of the time of fetching data again that no other work hides."""
    bytes_in_flight: float = 256.0
    """What one thread can be waiting for at once."""
    pointer_operands: float = 1.1
    """On Intel, for a dot that is not fed by descriptors: a B60 then reaches 89 of 98 TFLOPS."""
    overlap: float = 4.0
    """The norm that combines times which overlap. The larger, the nearer to their maximum."""


CONSTANTS = Constants()


def running_together(
    profile: Profile, config: Config, target: Target, facts: CompileFacts | None
) -> int:
    resident = resources_of(profile, config, target, facts).resident(target)
    return min(profile.programs, resident * target.cores)


def share_fetched(use: MemoryUse, together: int) -> float:
    """The share of an access's requests that are new, among programs that run at one time."""
    sizes, distinct = zip(*use.distinct, strict=True)
    together = min(together, sizes[-1])
    return min(1.0, float(np.interp(together, (1, *sizes), (1, *distinct))) / max(1, together))


def dram_bytes(
    profile: Profile, together: int, target: Target, constants: Constants = CONSTANTS
) -> tuple[float, float]:
    """The bytes that must move, and those that are fetched again because L2 has lost them.

    Programs that run together share what they load, and a buffer that fits in L2 is read once.
    """
    cache = constants.l2_usable * target.l2_mib * 2**20
    by_buffer: dict[tuple[str, bool], tuple[float, int]] = {}
    for use in profile.memory:
        fetched = profile.programs * use.runs * use.useful_bytes * share_fetched(use, together)
        key = (use.argument, use.kind == "load")
        by_buffer[key] = (by_buffer.get(key, (0.0, 0))[0] + fetched, use.buffer_bytes)
    once = sum(min(pair) for pair in by_buffer.values())
    again = sum(
        max(0.0, fetched - size) * (1 - min(1.0, cache / max(1, size)) ** 2)
        for fetched, size in by_buffer.values()
    )
    return once, again


def _dot_cycles(
    dot: DotUse, warps: int, target: Target, constants: Constants
) -> tuple[float, float]:
    """The cycles of a core's arithmetic units, and of its shared memory, for one run of a dot."""
    rate = target.matrix_tflops.get(dot.operand)
    size, per_cycle = OPERAND_BYTES[dot.operand], 1e3 / target.cores / target.clock_ghz
    wide = target.arch >= 90 and dot.m >= 64 and warps % 4 == 0
    if rate is None:
        rate = target.fp64_tflops if dot.operand == "fp64" else target.vector_tflops
    elif target.arch >= 90 and not wide:
        rate *= 0.6  # Only the warp-group instructions reach the peak.
    if wide:
        columns = max(1, warps // 4 // (dot.m // 64))
        read = dot.m // 64 * (64 * columns + dot.n)
    else:
        read = operand_rows(dot, warps)
    flops = 2 * dot.k * max(dot.m * dot.n, 128 * warps)
    staged, width = dot.m + dot.n, constants.shared_bytes_per_cycle
    if target.block_io and dot.operand in target.matrix_tflops:
        # Each warp reads its operands straight from L1, whose width follows the matrix units'.
        staged, width = 0, target.matrix_tflops["fp16"] * per_cycle / 8
    arithmetic = flops / (max(rate, 1e-3) * per_cycle * constants.matrix_efficiency)
    return arithmetic, (read + staged) * dot.k * size / width


def _overlapped(constants: Constants, *times: float) -> float:
    return float(sum(time**constants.overlap for time in times) ** (1 / constants.overlap))


def _spill_traffic(profile: Profile, resources: Resources, warps: int) -> float:
    return 2 * resources.spill_bytes * 32 * warps * max(1.0, profile.loop_trips)


def _program_cycles(
    profile: Profile, resources: Resources, target: Target, constants: Constants
) -> tuple[float, float]:
    """How long one program keeps its core busy, and how long it takes with the core to itself."""
    warps, pipelined = resources.warps, resources.pipelined
    threads, spilled = 32 * warps, _spill_traffic(profile, resources, warps)
    matrix = shared = 0.0
    for dot in profile.dots:
        arithmetic, traffic = _dot_cycles(dot, warps, target, constants)
        matrix, shared = matrix + dot.runs * arithmetic, shared + dot.runs * traffic
    lanes = target.vector_tflops * 1e3 / 2 / target.cores / target.clock_ghz
    doubles = profile.double_ops * target.vector_tflops / max(target.fp64_tflops, 1e-3)
    overhead = threads * (profile.instructions / 2 + _SHUFFLES * profile.reductions)
    vector = (
        max(profile.plain_ops + doubles + overhead, _SPECIAL_COST * profile.special_ops) / lanes
    )
    # Short runs waste part of each request, beyond the sectors that they waste.
    requested = sum(
        u.runs * u.sector_bytes * (1 + 16 / max(u.run_bytes, 16)) for u in profile.memory
    )
    cache = (requested + spilled) / constants.l2_bytes_per_cycle
    busy = _overlapped(constants, matrix, shared, vector, cache, constants.block_start)

    # Few warps leave some of a core's schedulers idle, and can have few loads in flight.
    working = _overlapped(constants, matrix + vector, shared) * max(1, _SCHEDULERS / warps)
    direct = sum(u.runs * u.useful_bytes for u in profile.memory if not (pipelined and u.feeds_dot))
    round_trips = max(
        profile.loop_trips / max(1, resources.stages - 1 if pipelined else 1),
        (direct + spilled) / (threads * constants.bytes_in_flight),
    )
    waiting = round_trips * constants.memory_latency + cache
    ends = len({use.kind for use in profile.memory if not use.in_loop} - {"atomic"}) + pipelined
    alone = (
        (_overlapped(constants, working, waiting) if pipelined else working + waiting)
        + ends * constants.memory_latency
        + profile.loop_trips * constants.trip
        + profile.reductions * constants.reduction * (1 + math.log2(warps))
    )
    return busy, alone


def _contended_updates(profile: Profile) -> float:
    """How many atomic updates must take turns at one address."""
    return sum(
        use.runs * profile.programs / distinct
        for use in profile.memory
        for programs, distinct in use.distinct[-1:]
        if use.kind == "atomic" and distinct < programs
    )


def predict(
    profile: Profile,
    config: Config,
    target: Target,
    facts: CompileFacts | None = None,
    constants: Constants = CONSTANTS,
) -> float:
    """Microseconds, or infinity if the config does not fit. `facts` replace the estimates."""
    resources = resources_of(profile, config, target, facts)
    if not (facts.fits if facts else resources.fit(target)):
        return math.inf
    warps, resident = resources.warps, resources.resident(target)
    busy, alone = _program_cycles(profile, resources, target, constants)
    if target.block_io and profile.has_pointer_operands:
        busy, alone = busy * constants.pointer_operands, alone * constants.pointer_operands
    waves, rest = divmod(math.ceil(profile.programs / target.cores), resident)
    cycles = waves * _overlapped(constants, resident * busy, alone)
    cycles += _overlapped(constants, rest * busy, alone) if rest else 0
    cycles += max(0.0, profile.imbalance - 1) * alone

    together = resident * target.cores
    once, again = dram_bytes(profile, together, target, constants)
    # Spills are written through to memory once they crowd L2.
    crowding = resources.spill_bytes * 32 * warps * together / (target.l2_mib * 2**20)
    once += min(1.0, crowding) * _spill_traffic(profile, resources, warps) * profile.programs
    bytes_per_us = target.bandwidth_gbs * constants.dram_efficiency * 1e3
    return constants.launch_us + _overlapped(
        constants,
        cycles / target.clock_ghz / 1e3 + constants.miss_stall * again / bytes_per_us,
        (once + again) / bytes_per_us,
        _contended_updates(profile) * constants.atomic_ns / 1e3,
    )
