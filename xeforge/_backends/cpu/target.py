"""The CPU as a target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xeforge._core.target import CPU, Target


def cpu_target(facts: Mapping[str, Any] | None = None) -> Target:
    """The `opencl` device as a target. Its rates are round figures, which only order a search."""
    base = Target(
        name=CPU,
        product="a CPU (OpenCL)",
        family="xpu",
        arch=0,
        cores=1,
        clock_ghz=3.0,
        memory_gib=16,
        bandwidth_gbs=20,
        l2_mib=16,
        shared_per_block=1 << 18,
        shared_per_core=1 << 18,
        registers_per_core=131072,
        warp_size=32,
        warps_per_core=64,
        blocks_per_core=1,
        vector_tflops=0.0,
        matrix_tflops={},
        fp64_tflops=0.0,
        sub_groups=(16, 32),
    )
    target = replace(base, **facts or {})
    return replace(target, vector_tflops=0.05 * target.cores, fp64_tflops=0.025 * target.cores)
