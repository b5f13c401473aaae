"""Findings about how a launch suits Intel's matrix units, block loads and register modes."""

from __future__ import annotations

from collections.abc import Iterator

from xeforge._core import vendors
from xeforge._core.calls import Config
from xeforge._core.evidence import CompileFacts, Finding, Profile
from xeforge._core.target import Target
from xeforge._perf.resources import register_pressure
from xeforge._perf.work import traced

_RULES = "hardware facts"
_LARGE_TILE = 128 * 128
_WARP_TILE = 32 * 64
"""The least that keeps a core's matrix units fed, and the most that a warp's registers hold."""


def _pointer_tiles(profile: Profile, facts: CompileFacts | None, kernel: str) -> Iterator[Finding]:
    for use in profile.memory:
        if use.feeds_dot and not use.described:
            seen = facts is not None and facts.compiles and not facts.block_loads
            effect = "gets no 2-D block loads" if seen else "may get no 2-D block loads"
            message = f"`{use.argument}` reaches tl.dot by pointer arithmetic, and {effect}"
            if facts and seen:
                figures = {"shared_bytes": facts.shared_bytes, "spill_bytes": facts.spill_bytes}
                yield Finding(
                    "pointer-tiles",
                    use.line,
                    message,
                    facts.compiler,
                    kernel,
                    figures,
                    other_version=facts.other_version,
                )
            else:
                yield Finding("pointer-tiles", use.line, message, _RULES, kernel)


def _tile_shapes(profile: Profile, warps: int, kernel: str, target: Target) -> Iterator[Finding]:
    dot = max(profile.dots, key=lambda dot: dot.runs * dot.m * dot.n * dot.k)
    tile = f"{dot.m} x {dot.n}"
    if dot.in_loop and dot.m * dot.n < _LARGE_TILE and profile.programs > 8 * target.cores:
        message = (
            f"with a {tile} tile, the {target.name} loads more for each DPAS instruction than it "
            "would with 128 x 128 or larger"
        )
        yield Finding("small-dpas-tile", dot.line, message, _RULES, kernel)
    if warps < 16 and dot.m * dot.n > _WARP_TILE * warps:
        message = (
            f"{warps} warps share a {tile} tile, and each holds at most 32 x 64 without spills"
        )
        yield Finding("few-warps", dot.line, message, _RULES, kernel)


def about(
    profile: Profile,
    config: Config,
    facts: CompileFacts | None,
    trusted: bool,
    where: tuple[str, int],
    target: Target,
) -> Iterator[Finding]:
    """`where` is the kernel and its line. `trusted` says whether its register facts still hold."""
    kernel, line = where
    warps = config.get("num_warps", vendors.DEFAULT_WARPS)
    if profile.dots and all(dot.operand in target.matrix_tflops for dot in profile.dots):
        if target.block_io:
            yield from _pointer_tiles(profile, facts, kernel)
        yield from _tile_shapes(profile, warps, kernel, target)
    if vendors.has_large_registers(config) or warps > 32:
        return
    message = "a warp needs more than the 128 registers of the default mode"
    if not (facts and facts.registers and trusted):
        if register_pressure(traced(profile), [config], target)[0] > 1:
            yield Finding("small-registers", line, message, _RULES, kernel)
    elif facts.spill_bytes or facts.registers > 128:
        yield Finding(
            "small-registers",
            line,
            message,
            facts.compiler,
            kernel,
            other_version=facts.other_version,
        )
