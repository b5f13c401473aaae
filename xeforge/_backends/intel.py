"""What Intel's compiler makes of a launch: the user's own with a GPU, else the toolchain's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from xeforge._backends import ocloc, toolchain
from xeforge._backends.cache import cached, folder
from xeforge._compat import frontend, shipping
from xeforge._core import vendors
from xeforge._core.errors import XeforgeError, describe
from xeforge._core.evidence import CompileFacts
from xeforge._core.shipment import Spirv
from xeforge._core.target import Target
from xeforge._worker.pool import Pool, Worker

_COMPILER = "xeforge._compat.intel_compiler"
_SECONDS = 60.0
_MAX_THREADS = 1024
_SCRATCH_BYTES = 1 << 18
"""What a thread can spill. Beyond it a launch raises an error that no autotuner catches."""
_DPAS = re.compile(r"matrix_mad|MatrixMultiplyAccumulate|\.dpas")
_BLOCK_LOAD = re.compile(r"2d_block_read|2DBlockRead|2DBlockLoad")


@cache
def _worker() -> Worker:
    env = dict(os.environ, TRITON_DISABLE_LINE_INFO="1")
    env.pop("XEFORGE_RECORDING", None)
    paths = (str(toolchain.COMPILER.packages), env.get("PYTHONPATH"))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return Pool([_COMPILER], env, folder() / "intel.log").worker()


def _properties(target: Target) -> dict[str, Any]:
    return {
        "sub_group_sizes": list(target.sub_groups),
        "max_work_group_size": _MAX_THREADS,
        "has_fp64": target.fp64_tflops > 0,
        "has_subgroup_matrix_multiply_accumulate": bool(target.matrix_tflops),
        "has_subgroup_matrix_multiply_accumulate_tensor_float32": "tf32" in target.matrix_tflops,
        "has_subgroup_2d_block_io": target.block_io,
        "has_bfloat16_conversions": target.is_intel_gpu,
    }


def compile_spirv(specialised: frontend.Specialised, target: Target) -> Spirv:
    """With the toolchain's compiler, in a process of its own. Raises if that fails."""
    old_ocloc = target.block_io and ocloc.lacks_block_io(target)
    given = shipping.pack(specialised), _properties(target), old_ocloc
    spirv: Spirv = cached(
        (toolchain.TRITON, *given),
        lambda: _worker().call(f"{_COMPILER}.compile_spirv", *given, seconds=_SECONDS),
    )
    return spirv


def _misfit(warps: int, width: int, shared: int, large: bool, target: Target) -> str:
    limits = [
        ("bytes of local memory", shared, target.shared_per_block),
        ("work-items", warps * width, _MAX_THREADS),
        ("hardware threads", warps, target.warps_per_core // (2 if large else 1)),
    ]
    for what, required, limit in limits:
        if required > limit:
            return f"it needs {required:,} {what}, and the {target.name} allows {limit:,}"
    return ""


def _problem(spirv: Spirv, large: bool, target: Target) -> str:
    return _misfit(spirv.num_warps, spirv.simd_width, spirv.shared_bytes, large, target)


def too_many_warps(options: Mapping[str, Any], target: Target) -> str:
    """Why no kernel can run with these options, even at the narrowest SIMD width, if none can."""
    warps = options.get("num_warps", vendors.DEFAULT_WARPS)
    return _misfit(warps, min(target.sub_groups), 0, vendors.has_large_registers(options), target)


def _allocate(spirv: Spirv, options: Mapping[str, Any], device: str) -> ocloc.Allocation | None:
    if vendors.has_large_registers(options):
        return ocloc.allocate(spirv.binary, device, ocloc.LARGE)
    small = ocloc.allocate(spirv.binary, device, ocloc.SMALL)
    free = options.get("grf_mode") in (None, "default", "auto") and spirv.num_warps <= 32
    if free and small and small.spill_bytes > vendors.TOLERATED_SPILL:
        return ocloc.allocate(spirv.binary, device, ocloc.LARGE)
    return small


def facts_of(
    spirv: Spirv, options: Mapping[str, Any], target: Target, version: str
) -> CompileFacts:
    device = ocloc.device_for(target)
    blocks = any(map(_BLOCK_LOAD.search, spirv.builtins))
    facts = CompileFacts(
        f"Intel's Triton {version}" + f" and ocloc {ocloc.version()} for {device}" * bool(device),
        problem=_problem(spirv, vendors.has_large_registers(options), target),
        shared_bytes=spirv.shared_bytes,
        matrix_instructions=("dpas",) * any(map(_DPAS.search, spirv.builtins)),
        block_loads=blocks,
        simd_width=spirv.simd_width,
    )
    if facts.problem or not device:
        return facts
    try:
        allocation = _allocate(spirv, options, device)
    except XeforgeError as error:
        return replace(facts, problem=f"ocloc cannot build it ({error})", compiles=False)
    if allocation is None:
        return facts
    overflows = allocation.spill_bytes > _SCRATCH_BYTES
    return replace(
        facts,
        problem="its spills overflow the scratch space" * overflows,
        registers=allocation.registers,
        spill_bytes=allocation.spill_bytes,
    )


def _failed(version: str, error: Exception) -> CompileFacts:
    problem = f"it does not compile ({describe(error)})"
    return CompileFacts(f"Intel's Triton {version}", problem, compiles=False)


def compile_facts(specialised: frontend.Specialised, target: Target) -> CompileFacts:
    try:
        spirv = compile_spirv(specialised, target)
        facts = facts_of(spirv, specialised.options, target, toolchain.TRITON)
    except Exception as error:
        facts = _failed(toolchain.TRITON, error)
    return replace(facts, other_version=not vendors.same_release(toolchain.TRITON, target.triton))


def attached_facts(
    kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any], target: Target
) -> CompileFacts:
    """From the user's own compiler. ocloc may be older than the driver, so it rules nothing out."""
    try:
        spirv = frontend.compile_for_intel(kernel, arguments, options, target)
    except Exception as error:
        return _failed(frontend.VERSION, error)
    problem = _problem(spirv, vendors.has_large_registers(options), target)
    return replace(
        facts_of(spirv, options, target, frontend.VERSION), problem=problem, compiles=True
    )
