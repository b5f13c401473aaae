"""What each vendor's Triton accepts, by version."""

from __future__ import annotations

import re
from collections.abc import Mapping

CURRENT_TRITON = "3.9"
INTEL_OPTIONS = frozenset(
    {
        *("grf_mode", "threads_per_warp", "warp_size", "optimize_epilogue", "use_barrier"),
        *("generate_native_code", "reduce_variable_liveness", "loop_distribute", "code_sinking"),
        *("sub_32_dpas", "dynamic_shared_memory", "allow_fp8e4nv", "allow_fp8e4b15"),
        *("advanced_path", "one_matrix_per_load_for_bt"),
    }
)
"""The launch options of Intel's Triton, from 3.3 to its main branch, that NVIDIA's lacks."""
NVIDIA_OPTIONS = frozenset(
    {
        *("maxnreg", "num_ctas", "cluster_dims", "launch_pdl", "clc", "ptx_version", "ptx_options"),
        *("enable_reflect_ftz", "sched4reg", "min_shared_mem", "num_buffers_warp_spec"),
        *("num_consumer_groups", "reg_dec_producer", "reg_inc_consumer"),
    }
)
NOT_IN_INTEL_LIBDEVICE = {
    "fast_sinf": "sin",
    "fast_cosf": "cos",
    "fast_tanf": "tan",
    "fma_rn": "fma",
    "rsqrt_rn": "rsqrt",
    **dict.fromkeys(("fma_rd", "fma_ru", "fma_rz", "rcp64h"), ""),
}
"""Each with the portable function that stands for it, if one does."""
GRF_NAMES = {"128": "small", "256": "large"}
"""The values of `grf_mode` since Intel's Triton 3.6, and before it."""
TOLERATED_SPILL = 1000
"""With no `grf_mode`, Intel's driver builds again with large registers beyond this many bytes."""
DEFAULT_WARPS = 4


def default_stages(family: str) -> int:
    return 2 if family == "xpu" else 3


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version such as `3.3.0b1`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def same_release(one: str, other: str) -> bool:
    return release(one) == release(other)


def has_descriptors(version: str) -> bool:
    return release(version) >= (3, 4)


def grf_mode(mode: str, version: str) -> str:
    """A register mode in either spelling, as this version spells it."""
    if release(version) >= (3, 6):
        return {old: new for new, old in GRF_NAMES.items()}.get(mode, mode)
    return GRF_NAMES.get(mode, mode)


def has_large_registers(config: Mapping[str, object]) -> bool:
    return config.get("grf_mode") in ("256", "large")
