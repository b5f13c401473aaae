"""An attached GPU, through torch's device API, which is the same for `cuda` and `xpu`."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import socket
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from typing import Any

import torch

from xeforge._devices.standin.state import state
from xeforge._records.vendors import release

_PROPERTIES = {
    "cores": ("multi_processor_count", "gpu_subslice_count"),
    "shared_per_block": ("shared_memory_per_block_optin", "local_mem_size"),
    "shared_per_core": ("shared_memory_per_multiprocessor",),
}
_SELECTORS = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
_FLUSH_BYTES = 256 << 20
_LONG_SECONDS = 3.0
"""On the `opencl` device, whose kernels are built beforehand, such a call needs no warm-up."""
_SECONDS_A_TIMING = 0.02
"""A call that takes longer is timed fewer times."""


def enable_intel() -> None:
    """Intel's extension ended at 2.8, and ends the process if imported beside another torch."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        version = metadata.version("intel-extension-for-pytorch")
        if release(version) == release(torch.__version__) < (2, 9):
            importlib.import_module("intel_extension_for_pytorch")


def attached(index: int = 0) -> dict[str, Any] | None:
    """What a GPU says of itself, as fields of a `Target`, or None if there is none."""
    enable_intel()
    family = next((name for name in ("cuda", "xpu") if getattr(torch, name).is_available()), None)
    if family is None or torch.version.hip:
        return None
    device = getattr(torch, family).get_device_properties(index)
    facts = {"family": family, "product": device.name, "memory_gib": device.total_memory >> 30}
    facts["triton"] = ".".join(map(str, release(importlib.import_module("triton").__version__)))
    for fact, names in _PROPERTIES.items():
        if value := next(filter(None, (getattr(device, name, 0) for name in names)), 0):
            facts[fact] = value
    if family == "cuda":
        facts |= {"arch": device.major * 10 + device.minor, "l2_mib": device.L2_cache_size / 2**20}
    else:
        facts |= _intel_features(device)
    return facts


def visible(family: str) -> list[tuple[str, str, dict[str, str]]]:
    """For each GPU: its product, what tells it from others, and the variable that selects it."""
    enable_intel()
    api, variable = getattr(torch, family), _SELECTORS[family]
    count = api.device_count() if api.is_available() else 0
    given = os.environ.get(variable)
    names = given.split(",") if given else list(map(str, range(count)))
    devices = map(api.get_device_properties, range(count))
    return [
        (each.name, str(getattr(each, "uuid", f"{socket.gethostname()}:{name}")), {variable: name})
        for each, name in zip(devices, names, strict=False)
    ]


def _intel_features(device: Any) -> dict[str, Any]:
    """An unlisted GPU, such as an integrated one, may lack what its listed kin has."""
    lacking: dict[str, dict[str, Any]] = {
        "has_fp64": {"fp64_tflops": 0.0},
        "has_subgroup_2d_block_io": {"block_io": False},
        "has_subgroup_matrix_multiply_accumulate": {"matrix_tflops": {}},
    }
    facts: dict[str, Any] = {"sub_groups": tuple(device.sub_group_sizes)}
    for feature, without in lacking.items():
        facts |= {} if getattr(device, feature, True) else without
    return facts


def synchronize(family: str) -> None:
    getattr(torch, family).synchronize()


@cache
def _scratch(family: str) -> torch.Tensor:
    """Writing this evicts all else from L2, and keeps the GPU busy while the launch is queued."""
    device = getattr(torch, family).get_device_properties(0)
    l2 = getattr(device, "L2_cache_size", 0) or getattr(device, "last_level_cache_size", 0)
    size = 2 * l2 if state.installed else max(_FLUSH_BYTES, 2 * l2)
    return torch.empty(size // 4, dtype=torch.int32, device=family)


def time_calls(
    family: str,
    calls: Sequence[Callable[[], Any]],
    changed: Sequence[torch.Tensor],
    count: int,
    cutoff: float = math.inf,
) -> list[list[float]]:
    """Microseconds for each call in up to `count` rounds, with a cold L2 and `changed` put back.

    It stops early if the first call, once warm, takes `cutoff` times as long as the last.
    """
    api = getattr(torch, family)
    saved = [tensor.clone() for tensor in changed]

    def timed(call: Callable[[], Any]) -> tuple[Any, Any]:
        start, end = api.Event(enable_timing=True), api.Event(enable_timing=True)
        _scratch(family).zero_()
        start.record()
        call()
        end.record()
        for tensor, copy in zip(changed, saved, strict=True):
            tensor.copy_(copy)
        return start, end

    def rounds(repeats: int) -> list[list[float]]:
        try:
            events = [list(map(timed, calls)) for _ in range(repeats)]
        finally:
            api.synchronize()
        return [[1e3 * start.elapsed_time(end) for start, end in each] for each in events]

    (cold,) = rounds(1)
    if state.installed and min(cold) > 1e6 * _LONG_SECONDS:
        return [cold]
    warm = list(map(min, cold, *rounds(1)))
    affordable = int(1e6 * _SECONDS_A_TIMING * count / max(*warm, 1.0))
    if not affordable or warm[0] > cutoff * warm[-1]:
        return [warm]
    return rounds(min(count, max(3, affordable)))


def profile_call(call: Callable[[], Any], changed: Sequence[torch.Tensor]) -> None:
    """Runs it once to compile, and once in sight of NVIDIA's profiler. `changed` is put back."""
    saved = [tensor.clone() for tensor in changed]
    for sight in (contextlib.nullcontext, torch.cuda.profiler.profile):
        with sight():
            call()
            synchronize("cuda")
        for tensor, copy in zip(changed, saved, strict=True):
            tensor.copy_(copy)
