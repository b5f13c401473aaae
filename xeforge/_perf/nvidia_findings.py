"""Findings about how a launch suits NVIDIA's matrix units, pipelining and TMA."""

from __future__ import annotations

from collections.abc import Iterator

from xeforge._core import vendors
from xeforge._core.calls import Config
from xeforge._core.evidence import Finding, Profile
from xeforge._core.target import Target

_RULES = "hardware facts"
_GROUP_ROWS = 64
_GROUP_WARPS = 4
_DEEP_ENOUGH = 3


def about(profile: Profile, config: Config, kernel: str, target: Target) -> Iterator[Finding]:
    dots = [dot for dot in profile.dots if dot.operand in target.matrix_tflops and dot.in_loop]
    if not dots:
        return
    dot = max(dots, key=lambda dot: dot.runs * dot.m * dot.n * dot.k)
    warps = config.get("num_warps") or vendors.DEFAULT_WARPS
    stages = config.get("num_stages") or vendors.default_stages(target.family)
    if stages < _DEEP_ENOUGH < dot.runs:
        message = f"with num_stages={stages}, each of {dot.runs:.0f} trips waits for its own loads"
        yield Finding("shallow-pipeline", dot.line, message, _RULES, kernel)
    if not target.has_tma or profile.programs < target.cores:
        return
    if target.has_warp_groups and (dot.m < _GROUP_ROWS or warps % _GROUP_WARPS):
        message = (
            f"{warps} warps on {dot.m} rows cannot use the {target.name}'s warp-group "
            f"instructions, which take {_GROUP_WARPS} warps and {_GROUP_ROWS} rows"
        )
        yield Finding("no-warp-groups", dot.line, message, _RULES, kernel)
    for use in profile.memory:
        if use.feeds_dot and use.in_loop and use.aligned and not use.described:
            message = f"threads compute the addresses of `{use.argument}`, which TMA could fetch"
            yield Finding("no-tma", use.line, message, _RULES, kernel)
