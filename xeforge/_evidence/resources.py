"""The registers and shared memory of a program: as the compiler used them, or as estimated."""

from __future__ import annotations

from dataclasses import dataclass

from xeforge._records import vendors
from xeforge._records.calls import Config
from xeforge._records.evidence import CompileFacts, DotUse, Profile
from xeforge._records.target import Target

OPERAND_BYTES = {"fp8": 1, "int8": 1, "fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4, "fp64": 8}
_MAX_REGISTERS, _BASE_REGISTERS, _INTEL_BASE_REGISTERS = 255, 32, 10


@dataclass(frozen=True)
class Resources:
    """Registers and spills are for one of a warp's 32 threads, whatever Intel's SIMD width."""

    warps: int
    stages: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    pipelined: bool

    def fit(self, target: Target) -> bool:
        registers = self.registers * 32 * self.warps
        return (
            self.shared_bytes <= target.shared_per_block and registers <= target.registers_per_core
        )

    def resident(self, target: Target) -> int:
        """How many programs a core holds at once."""
        registers = -(-max(1, self.registers) // 8) * 8 * 32 * self.warps
        return max(
            1,
            min(
                target.blocks_per_core,
                target.warps_per_core // self.warps,
                target.registers_per_core // registers,
                target.shared_per_core
                // (self.shared_bytes + 1024 * (target.family == "cuda") or 1),
            ),
        )


def operand_rows(dot: DotUse, warps: int) -> int:
    """The rows of one operand and columns of the other that all warps read, at the best split."""
    splits = (rows for rows in (1, 2, 4, 8, 16, 32) if rows <= warps)
    return min(dot.m * (warps // rows) + dot.n * rows for rows in splits)


def outdated(facts: CompileFacts, profile: Profile, target: Target) -> bool:
    """Intel's 3.3 stages pointer tiles in local memory, which its current compiler does not."""
    return facts.other_version and target.block_io and profile.has_pointer_operands


def _warps(config: Config) -> int:
    return int(config.get("num_warps") or vendors.DEFAULT_WARPS)


def _small_file(target: Target) -> int:
    return target.registers_per_core // target.warps_per_core // 32


def register_pressure(profile: Profile, config: Config, target: Target) -> float:
    """On Intel: what a warp is likely to want, over the registers that it has in the small mode."""
    warps = _warps(config)
    # Without DPAS too, a warp holds its share of both operands for a whole step.
    operands = max(
        (operand_rows(d, warps) * d.k * OPERAND_BYTES[d.operand] / 4 for d in profile.dots),
        default=0,
    )
    words = _INTEL_BASE_REGISTERS + (profile.live_words + operands) / (32 * warps)
    return words / _small_file(target)


def _on_intel(
    profile: Profile, config: Config, target: Target, facts: CompileFacts | None
) -> tuple[int, int, int]:
    small = _small_file(target)
    if facts is not None and facts.registers:
        return small * facts.registers // 128, facts.spill_bytes // 32, facts.shared_bytes
    wanted = int(register_pressure(profile, config, target) * small)
    rebuilt = "grf_mode" not in config and 128 * (wanted - small) > vendors.TOLERATED_SPILL
    registers = small * (2 if rebuilt or vendors.has_large_registers(config) else 1)
    direct = target.block_io and all(dot.operand in target.matrix_tflops for dot in profile.dots)
    staged = 0 if direct else sum(use.tile_bytes for use in profile.memory if use.feeds_dot)
    return registers, 4 * max(0, wanted - registers), facts.shared_bytes if facts else staged


def _on_nvidia(
    profile: Profile, warps: int, stages: int, target: Target, facts: CompileFacts | None
) -> tuple[int, int, int]:
    if facts is not None:
        return facts.registers, facts.spill_bytes, facts.shared_bytes
    wanted = _BASE_REGISTERS + profile.live_words // (32 * warps)
    limit = min(_MAX_REGISTERS, target.registers_per_core // (32 * warps))
    # Before Hopper, the stage that is being multiplied is in registers.
    copies = max(1, stages - (target.arch < 90))
    shared = sum(u.tile_bytes * (copies if u.in_loop else 1) for u in profile.memory if u.feeds_dot)
    return min(wanted, limit), 4 * max(0, wanted - limit), shared


def resources_of(
    profile: Profile, config: Config, target: Target, facts: CompileFacts | None
) -> Resources:
    warps = _warps(config)
    stages = int(config.get("num_stages") or vendors.default_stages(target.family))
    ahead = stages > 1 and any(use.feeds_dot and use.in_loop for use in profile.memory)
    if target.family == "cuda":
        used = _on_nvidia(profile, warps, stages, target, facts)
        return Resources(warps, stages, *used, facts.pipelined if facts else ahead)
    return Resources(
        warps, stages, *_on_intel(profile, config, target, facts), ahead and target.block_io
    )
