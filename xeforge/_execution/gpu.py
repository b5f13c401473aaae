"""An attached GPU, through torch's device API, which is the same for `cuda` and `xpu`."""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
import time
from importlib import metadata
from typing import Any

import torch

from xeforge._compat import wrappers
from xeforge._core.errors import UnsupportedGpu, WorkerError
from xeforge._core.gpus import SELECTORS, Selection, VisibleGpu
from xeforge._core.vendors import release

_PROPERTIES = {
    "cores": ("multi_processor_count", "gpu_subslice_count"),
    "shared_per_block": ("shared_memory_per_block_optin", "local_mem_size"),
    "shared_per_core": ("shared_memory_per_multiprocessor",),
}
_RELEASE_SECONDS = 2.0
"""A driver frees the memory of a process a little after that has ended."""


def enable_intel() -> None:
    """Intel's extension ended at 2.8, and ends the process if imported beside another torch."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        version = metadata.version("intel-extension-for-pytorch")
        if release(version) == release(torch.__version__) < (2, 9):
            importlib.import_module("intel_extension_for_pytorch")


def _family() -> str | None:
    enable_intel()
    family = next((name for name in SELECTORS if getattr(torch, name).is_available()), None)
    if family == "cuda" and torch.version.hip:
        raise UnsupportedGpu(
            f"AMD GPUs are not supported, and this is the {torch.cuda.get_device_name()}",
            "xeforge measures on NVIDIA and Intel GPUs. It predicts for one that --target names.",
        )
    return family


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


def attached(ordinal: int = 0) -> dict[str, Any] | None:
    """What a GPU says of itself, as fields of a `Target`, or None if there is none."""
    if (family := _family()) is None:
        return None
    device = getattr(torch, family).get_device_properties(ordinal)
    facts = {"family": family, "product": device.name, "memory_gib": device.total_memory >> 30}
    facts |= {"triton": wrappers.VERSION, "block_pointers": wrappers.has_block_pointers()}
    for fact, names in _PROPERTIES.items():
        if value := next(filter(None, (getattr(device, name, 0) for name in names)), 0):
            facts[fact] = value
    if family == "cuda":
        facts |= {"arch": device.major * 10 + device.minor, "l2_mib": device.L2_cache_size / 2**20}
    else:
        facts |= _intel_features(device)
    return facts


def _identity(family: str, ordinal: int) -> str:
    """The slices of one NVIDIA GPU may share its UUID, but then they share its clock too."""
    return f"{socket.gethostname()} {getattr(torch, family).get_device_properties(ordinal).uuid}"


def _narrowed(family: str, ordinal: int) -> dict[str, str]:
    """This process's variables, changed to show one of the GPUs that it sees."""
    variables = dict(Selection.of(family, os.environ).variables)
    # Intel's selector chooses among the GPUs that its mask leaves.
    backend, _, devices = variables.get("ONEAPI_DEVICE_SELECTOR", "").partition(":")
    if len(listed := devices.split(",")) > ordinal and listed[ordinal].isdigit():
        return variables | {"ONEAPI_DEVICE_SELECTOR": f"{backend}:{listed[ordinal]}"}
    name = SELECTORS[family][0]
    listed = variables[name].split(",") if variables.get(name) else []
    return variables | {name: listed[ordinal].strip() if ordinal < len(listed) else str(ordinal)}


def _set_variables(family: str, selection: Selection) -> None:
    for name in SELECTORS[family]:
        os.environ.pop(name, None)
    os.environ.update(selection.variables)


def visible(under: tuple[str, Selection] | None = None) -> list[VisibleGpu]:
    """By ordinal, the GPUs that this process sees, or would under a family's other variables.

    It makes no context on any of them.
    """
    if under is not None:
        _set_variables(*under)
    if (family := _family()) is None:
        return []
    return [
        VisibleGpu(attached(n) or {}, Selection(_narrowed(family, n), 0, _identity(family, n)))
        for n in range(getattr(torch, family).device_count())
    ]


def select(family: str, selection: Selection) -> None:
    """Starts this process on one GPU. The variables count no more once the runtime has started."""
    _set_variables(family, selection)
    enable_intel()
    getattr(torch, family).init()
    getattr(torch, family).set_device(selection.ordinal)
    synchronize(family)
    if selection.identity not in ("", _identity(family, selection.ordinal)):
        raise WorkerError(f"{dict(selection.variables)} selects another GPU than was meant")


def as_current(family: str, ordinal: int | None) -> contextlib.AbstractContextManager[Any]:
    """Makes that GPU the current one meanwhile, if there is such a one."""
    api = getattr(torch, family)
    is_there = ordinal is not None and ordinal < api.device_count()
    return api.device(ordinal) if is_there else contextlib.nullcontext()  # type: ignore[no-any-return, unused-ignore]


def synchronize(family: str) -> None:
    getattr(torch, family).synchronize()


def is_capturing() -> bool:
    """Whether the current stream is being captured as a graph, which nothing may wait for."""
    for family in SELECTORS:
        api = getattr(torch, family)
        with contextlib.suppress(RuntimeError, AssertionError, AttributeError):
            if api.is_initialized() and api.is_current_stream_capturing():
                return True
    return False


def release_memory(family: str) -> None:
    """Gives back what torch has cached, for another process to use."""
    getattr(torch, family).empty_cache()


def _free_bytes(family: str, ordinal: int) -> float:
    try:
        return int(getattr(torch, family).mem_get_info(ordinal)[0])
    except RuntimeError:
        return float("inf")  # Some of Intel's drivers cannot say.


def shortage(family: str, ordinal: int, needed: int) -> str:
    """Says so if the GPU has less than `needed` bytes free, even without torch's cache."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (free := _free_bytes(family, ordinal)) < needed:
        if time.monotonic() > deadline:
            return f"the GPU has {free / 2**20:,.0f} MiB free, and {needed >> 20:,} MiB are needed"
        release_memory(family)
        time.sleep(0.1)
    return ""
