"""How a launch uses an NVIDIA GPU: its registers and shared memory, and findings about it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from xeforge._backends.base import HARDWARE_FACTS, LaunchEvidence
from xeforge._core.calls import DEFAULT_WARPS, Config
from xeforge._core.evidence import CompileFacts, Finding
from xeforge._core.target import Target
from xeforge._core.work import Resources, Work, option

DEFAULT_STAGES = 3
_MAX_REGISTERS = 255
_BASE_REGISTERS = 36
_NARROWEST_COPY = 4
"""In bytes. Asynchronous copies, which pipelining needs, move at least four."""
_RESERVED_SHARED = 1024
"""From Ampere on, CUDA keeps so many bytes of shared memory for each program."""
_GROUP_ROWS = 64
_GROUP_WARPS = 4


def has_async_copies(target: Target) -> bool:
    """Whether it has `cp.async`, without which Triton pipelines no loads."""
    return target.arch >= 80


def has_tma(target: Target) -> bool:
    return target.arch >= 90


def has_warp_groups(target: Target) -> bool:
    """Whether it has `wgmma` or `tcgen05`. Compute capability 12 has only `mma.sync`."""
    return 90 <= target.arch < 120


def estimate(work: Work, configs: Sequence[Config], target: Target) -> Resources:
    warps = option(configs, "num_warps", DEFAULT_WARPS)
    stages = option(configs, "num_stages", DEFAULT_STAGES)
    threads = target.warp_size * warps
    load_bytes = work.load_bytes(threads)
    ahead = work.feeds_dot & work.in_loop & (stages > 1)
    ahead &= (load_bytes >= _NARROWEST_COPY) & has_async_copies(target)
    grouped = work.suits_warp_groups(warps, target) & has_warp_groups(target)
    # Each warp holds two steps of its operands, and each load in a loop an address.
    step_words = np.where(work.on_matrix_units(target), 16, np.minimum(work.k, 16) * 2)
    operands = (work.operand_rows(warps) * step_words * ~grouped).max(0, initial=0)
    held = work.tile_bytes * work.feeds_dot * (2 / load_bytes + ~ahead / 4)
    wanted = _BASE_REGISTERS + (work.live_words + operands + held.sum(0)) / threads
    registers = np.minimum(wanted, np.minimum(_MAX_REGISTERS, target.registers_per_core // threads))
    # Without warp groups, the stage that is being multiplied is in registers.
    copies = np.where(ahead, np.maximum(1, stages - ~grouped.any(0)), 1)
    shared = (work.tile_bytes * work.feeds_dot * copies).sum(0)
    used = Resources.estimated(target, warps, stages, wanted, registers, shared, load_bytes, ahead)
    reserved = _RESERVED_SHARED if target.arch >= 80 else 0
    return replace(used, reserved_shared=np.full(len(configs), reserved))


def compiled(work: Work, config: Config, facts: CompileFacts, target: Target) -> Resources:
    used = estimate(work, [config], target)
    bits = np.array([facts.load_bits.get(int(line), 0) for line in work.line[:, 0]])[:, None]
    load_bytes = np.where(work.loads & (bits > 0), bits / 8, used.load_bytes)
    return replace(
        used.with_facts(facts),
        registers=np.array([facts.registers]),
        spill_bytes=np.array([facts.spill_bytes]),
        load_bytes=load_bytes,
        ahead=work.feeds_dot & work.in_loop & (load_bytes >= _NARROWEST_COPY) & facts.pipelined,
    )


def findings(launch: LaunchEvidence, target: Target) -> Iterator[Finding]:
    """About the matrix units, pipelining and TMA."""
    profile = launch.profile
    dots = [dot for dot in profile.dots if dot.operand in target.matrix_tflops and dot.in_loop]
    if not dots:
        return
    dot = max(dots, key=lambda dot: dot.runs * dot.m * dot.n * dot.k)
    warps = launch.config.get("num_warps") or DEFAULT_WARPS
    stages = launch.config.get("num_stages") or DEFAULT_STAGES
    if stages < DEFAULT_STAGES < dot.runs:
        message = f"with num_stages={stages}, each of {dot.runs:.0f} trips waits for its own loads"
        yield Finding("shallow-pipeline", dot.line, message, HARDWARE_FACTS, launch.kernel)
    if not has_tma(target) or profile.programs < target.cores:
        return
    if has_warp_groups(target) and (dot.m < _GROUP_ROWS or warps % _GROUP_WARPS):
        message = (
            f"{warps} warps on {dot.m} rows cannot use the {target.name}'s warp-group "
            f"instructions, which take {_GROUP_WARPS} warps and {_GROUP_ROWS} rows"
        )
        yield Finding("no-warp-groups", dot.line, message, HARDWARE_FACTS, launch.kernel)
    for use in profile.memory:
        if use.feeds_dot and use.in_loop and use.aligned and not use.described:
            message = f"threads compute the addresses of `{use.argument}`, which TMA could fetch"
            yield Finding("no-tma", use.line, message, HARDWARE_FACTS, launch.kernel)
