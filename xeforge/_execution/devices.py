"""Selects the device that this process's kernels run on: a GPU, `opencl` or the interpreter."""

from __future__ import annotations

from functools import partial

from xeforge._backends import FAMILIES, GPUS
from xeforge._backends.cpu import opencl
from xeforge._compat import launches
from xeforge._core.target import Selection, Target
from xeforge._execution.fake_device import install
from xeforge._execution.fake_device.state import state
from xeforge._execution.gpu import select


def enter(
    device: str, target: Target, family: str, *, strict: bool = False, gpu: Selection | None = None
) -> None:
    """`family` is what the code is written for. With `strict`, only the target's is available.

    Without `gpu`, a real GPU's runtime is not started, so that the code can still choose one.
    """
    if device in FAMILIES:
        state.family = device
        GPUS[device].prepare_torch()
        if gpu is not None:
            state.ordinal = gpu.ordinal
            select(device, gpu)
        return
    state.strict = strict
    family = target.family if strict else family
    if device == "opencl":
        install.install(target, family, opencl.do_bench)
        launches.redirect(partial(opencl.run, target=target))
    else:
        install.install(target, family)
