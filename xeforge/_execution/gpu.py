"""An attached GPU, through torch's device API, which is the same for every vendor."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from typing import Any

import torch

from xeforge._backends import GPUS
from xeforge._compat import wrappers
from xeforge._core.errors import WorkerError
from xeforge._core.target import Selection, VisibleGpu

_RELEASE_SECONDS = 2.0
"""A driver frees the memory of a process a little after that has ended."""


def _family() -> str | None:
    for backend in GPUS.values():
        backend.prepare_torch()
    family = next((name for name in GPUS if getattr(torch, name).is_available()), None)
    if family is not None:
        GPUS[family].check_supported()
    return family


def attached(ordinal: int = 0) -> dict[str, Any] | None:
    """What a GPU says of itself, as fields of a `Target`, or None if there is none."""
    if (family := _family()) is None:
        return None
    device = getattr(torch, family).get_device_properties(ordinal)
    facts = {"family": family, "product": device.name, "memory_gib": device.total_memory >> 30}
    facts |= {"triton": wrappers.VERSION, "block_pointers": wrappers.has_block_pointers()}
    return facts | GPUS[family].device_facts(device)


def _identity(family: str, ordinal: int) -> str:
    """Tells GPUs apart across hosts. Slices of one GPU may share a UUID, and then share a clock."""
    return f"{socket.gethostname()} {getattr(torch, family).get_device_properties(ordinal).uuid}"


def _narrowed(family: str, ordinal: int) -> dict[str, str]:
    """This process's variables, changed to show one of the GPUs that it sees."""
    backend = GPUS[family]
    return backend.select_one(backend.selection(os.environ).variables, ordinal)


def _set_variables(family: str, selection: Selection) -> None:
    for name in GPUS[family].selectors:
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
    """Starts this process on one GPU. It must be called before the GPU's runtime has started."""
    _set_variables(family, selection)
    GPUS[family].prepare_torch()
    getattr(torch, family).init()
    getattr(torch, family).set_device(selection.ordinal)
    synchronize(family)
    if selection.identity not in ("", _identity(family, selection.ordinal)):
        raise WorkerError(f"{dict(selection.variables)} selects another GPU than was meant")


def as_current(family: str, ordinal: int | None) -> contextlib.AbstractContextManager[Any]:
    """Makes that GPU the current one for the block, if there is one with that ordinal."""
    api = getattr(torch, family)
    is_there = ordinal is not None and ordinal < api.device_count()
    return api.device(ordinal) if is_there else contextlib.nullcontext()  # type: ignore[no-any-return, unused-ignore]


def synchronize(family: str) -> None:
    getattr(torch, family).synchronize()


def is_capturing() -> bool:
    """Whether the current stream is being captured as a graph, which nothing may wait for."""
    for family in GPUS:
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
    """A message if the GPU has less than `needed` bytes free, even without torch's cache."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (free := _free_bytes(family, ordinal)) < needed:
        if time.monotonic() > deadline:
            return f"the GPU has {free / 2**20:,.0f} MiB free, and {needed >> 20:,} MiB are needed"
        release_memory(family)
        time.sleep(0.1)
    return ""
