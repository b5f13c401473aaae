"""The registers and shared memory of a program: as the compiler used them, or as estimated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xeforge._core import vendors
from xeforge._core.calls import Array, Config
from xeforge._core.evidence import CompileFacts
from xeforge._core.target import Target
from xeforge._perf.work import OPERAND_BYTES, OPERANDS, ByConfig, Work

_MAX_REGISTERS = 255
_BASE_REGISTERS = 36
_INTEL_BASE_REGISTERS = 6
_WIDEST_LOAD = 16
_NARROWEST_COPY = 4
"""In bytes. NVIDIA's asynchronous copies, which pipelining needs, move at least four."""
_AMPERE = 80
_RESERVED_SHARED = 1024
"""From that architecture on, CUDA keeps so many bytes of shared memory for each program."""


@dataclass(frozen=True)
class Resources(ByConfig):
    """By config. Registers and spills are for one of 32 threads, whatever Intel's SIMD width."""

    warps: Array
    stages: Array
    registers: Array
    spill_bytes: Array
    shared_bytes: Array
    fits: Array
    load_bytes: Array
    """For each access: what one thread moves at a time."""
    ahead: Array
    """For each access: whether it is fetched some trips before its use."""

    def resident(self, target: Target) -> Array:
        """How many programs a core holds at once."""
        registers = np.ceil(np.maximum(1, self.registers) / 8) * 8 * 32 * self.warps
        reserved = _RESERVED_SHARED if target.arch >= _AMPERE else 0
        limits = (
            target.warps_per_core // self.warps,
            target.registers_per_core // registers,
            target.shared_per_core // np.maximum(self.shared_bytes + reserved, 1),
        )
        return np.asarray(np.clip(np.minimum.reduce(limits), 1, target.blocks_per_core))


def on_matrix_units(work: Work, target: Target) -> Array:
    return np.asarray(np.array([name in target.matrix_tflops for name in OPERANDS])[work.operand])


def by_warp_groups(work: Work, warps: Array, target: Target) -> Array:
    """Whether each dot uses `wgmma` or `tcgen05`, which read their operands in shared memory."""
    suits = (work.m >= 64) & (warps % 4 == 0) & (work.operand != OPERANDS.index("fp64"))
    return np.asarray(suits & on_matrix_units(work, target) & target.has_warp_groups)


def operand_rows(work: Work, warps: Array) -> Array:
    """For each dot, the rows and columns of operands that all warps read, at the best split."""
    reads = [work.m * np.maximum(warps / rows, 1) + work.n * rows for rows in (1, 2, 4, 8, 16, 32)]
    return np.asarray(np.minimum.reduce(reads))


def _option(configs: Sequence[Config], name: str, default: int) -> Array:
    return np.array([config.get(name) or default for config in configs], float)


def _small_file(target: Target) -> int:
    return target.registers_per_core // target.warps_per_core // 32


def register_pressure(work: Work, configs: Sequence[Config], target: Target) -> Array:
    """On Intel: what a warp is likely to want, over the registers that it has in the small mode."""
    warps = _option(configs, "num_warps", vendors.DEFAULT_WARPS)
    # A warp holds its share of both operands. A long step is loaded in pieces.
    step_words = np.minimum(work.k * OPERAND_BYTES[work.operand], 64) / 4
    by_warp = operand_rows(work, warps) * step_words
    # Without DPAS, each thread holds a whole step of the rows and columns of its own square.
    by_thread = 2 * np.sqrt(work.m * work.n * 32 * warps) * work.k
    scalar = ~on_matrix_units(work, target) & target.is_intel_gpu
    operands = np.where(scalar, by_thread, by_warp).max(0, initial=0)
    words = _INTEL_BASE_REGISTERS + (work.live_words + operands) / (32 * warps)
    return np.asarray(words / _small_file(target))


def _on_intel(work: Work, configs: Sequence[Config], target: Target) -> tuple[Array, Array, Array]:
    small = _small_file(target)
    wanted = register_pressure(work, configs, target) * small
    unset = np.array([config.get("grf_mode") in (None, "default", "auto") for config in configs])
    rebuilt = unset & (128 * (wanted - small) > vendors.TOLERATED_SPILL)
    large = rebuilt | np.array([vendors.has_large_registers(config) for config in configs])
    direct = target.block_io & on_matrix_units(work, target).all(0)
    return wanted, small * (1.0 + large), (work.tile_bytes * work.feeds_dot).sum(0) * ~direct


def _on_nvidia(
    work: Work, warps: Array, stages: Array, load_bytes: Array, ahead: Array, target: Target
) -> tuple[Array, Array, Array]:
    threads = 32 * warps
    grouped = by_warp_groups(work, warps, target)
    # Each warp holds two steps of its operands, and each load in a loop an address.
    step_words = np.where(on_matrix_units(work, target), 16, np.minimum(work.k, 16) * 2)
    operands = (operand_rows(work, warps) * step_words * ~grouped).max(0, initial=0)
    held = work.tile_bytes * work.feeds_dot * (2 / load_bytes + ~ahead / 4)
    wanted = _BASE_REGISTERS + (work.live_words + operands + held.sum(0)) / threads
    # Without warp groups, the stage that is being multiplied is in registers.
    copies = np.where(ahead, np.maximum(1, stages - ~grouped.any(0)), 1)
    shared = (work.tile_bytes * work.feeds_dot * copies).sum(0)
    return wanted, np.minimum(_MAX_REGISTERS, target.registers_per_core // threads), shared


def estimated(work: Work, configs: Sequence[Config], target: Target) -> Resources:
    warps = _option(configs, "num_warps", vendors.DEFAULT_WARPS)
    stages = _option(configs, "num_stages", vendors.default_stages(target.family))
    widest = np.minimum(np.minimum(work.run_bytes, work.tile_bytes / (32 * warps)), _WIDEST_LOAD)
    load_bytes = np.maximum(widest * work.aligned, work.element_bytes)
    ahead = work.feeds_dot & work.in_loop & (stages > 1)
    if target.family == "cuda":
        ahead &= (load_bytes >= _NARROWEST_COPY) & target.has_async_copies
        wanted, limit, shared = _on_nvidia(work, warps, stages, load_bytes, ahead, target)
        registers = np.minimum(wanted, limit)
    else:
        ahead &= target.block_io
        wanted, registers, shared = _on_intel(work, configs, target)
    fits = (shared <= target.shared_per_block) & (
        registers * 32 * warps <= target.registers_per_core
    )
    spills = 4 * np.maximum(0, wanted - registers)
    return Resources(warps, stages, registers, spills, shared, fits, load_bytes, ahead)


def compiled(work: Work, config: Config, facts: CompileFacts, target: Target) -> Resources:
    """For one config: what the compiler says, and estimates of the rest."""
    found = vars(estimated(work, [config], target)).copy()
    known: dict[str, Any] = {"shared_bytes": facts.shared_bytes, "fits": facts.fits}
    if target.family == "cuda":
        known |= {"registers": facts.registers, "spill_bytes": facts.spill_bytes}
        bits = np.array([facts.load_bits.get(int(line), 0) for line in work.line[:, 0]])[:, None]
        found["load_bytes"] = np.where(work.loads & (bits > 0), bits / 8, found["load_bytes"])
        wide = found["load_bytes"] >= _NARROWEST_COPY
        found["ahead"] = work.feeds_dot & work.in_loop & wide & facts.pipelined
    elif facts.registers:
        registers = _small_file(target) * facts.registers // 128
        known |= {"registers": registers, "spill_bytes": facts.spill_bytes / 32}
    return Resources(**found | {name: np.array([value]) for name, value in known.items()})
