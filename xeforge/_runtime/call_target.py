"""Where a decorated call runs, and so which target's results it may use."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from xeforge._backends import FAMILIES, ORIGIN, catalogue
from xeforge._compat import wrappers
from xeforge._core.errors import InputError, UnsupportedGpu
from xeforge._core.target import Target
from xeforge._execution import gpu
from xeforge._runtime.notices import Untunable

DEFAULT_TARGET = ORIGIN.default_target
_on_cpu = threading.RLock()
"""The interpreter and the OpenCL queue each run one launch at a time."""
_current: list[CallTarget] = []


@dataclass(frozen=True)
class CallTarget:
    """The target of one call, and the device that it runs on."""

    target: Target
    device: str
    index: int | None = None
    """The GPU's ordinal, if the call is on one."""
    is_emulated: bool = False
    """Whether xeforge runs the kernels, since Triton has no device for them."""
    aliases: tuple[str, ...] = ()
    """Other target names whose results serve this GPU, where it has none of its own."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Sends launches to this device, now and also later, when a backward pass makes them."""
        if not self.is_emulated:
            yield
            return
        with _on_cpu:
            _current[:] = [self]
            yield

    def running(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.entered()(function) if self.is_emulated else function


@cache
def _catch_launches() -> None:
    """From now on, runs launches on the CPU's tensors with the interpreter or with OpenCL."""
    from xeforge._compat import launches
    from xeforge._execution.interpreter.execute import Observed, Options
    from xeforge._execution.interpreter.launch import PreparedLaunch, tensors_of

    class OnCpu(launches.Handler):
        def choose(self, kernel: str, declared: list[Any]) -> Any:
            return None if has_gpu() else declared[0]

        def launch(self, launch: launches.Launch) -> Any:
            if not all(tensor.is_cpu for tensor in tensors_of(launch)):
                return launch.native()
            with _on_cpu:
                where = _current[0]
                if where.device == "opencl":
                    from xeforge._backends.cpu import opencl

                    given = (launch.kernel, launch.arguments, launch.options, launch.grid)
                    return opencl.run(*given, where.target)
                prepared = PreparedLaunch(launch, where.target)
                prepared.run(Options(), Observed())
                return prepared.result()

    wrappers.silence_compiler_notice()
    launches.install(OnCpu())


def has_gpu() -> bool:
    return any(getattr(torch, family).is_available() for family in FAMILIES)


@cache
def _on_gpu(family: str, index: int) -> CallTarget:
    try:
        target = catalogue.attached(gpu.attached(index) or {})
    except UnsupportedGpu as error:
        raise Untunable(error.message) from None
    return CallTarget(target, family, index, aliases=catalogue.aliases(target))


@cache
def has_unlike_gpus(family: str) -> bool:
    api = getattr(torch, family)
    return len({api.get_device_name(ordinal) for ordinal in range(api.device_count())}) > 1


def _default(bundled: Collection[str]) -> str:
    known = [name for name in (DEFAULT_TARGET, *catalogue.names()) if name in bundled]
    return known[0] if known else DEFAULT_TARGET


def of(
    tensors: Sequence[torch.Tensor], options: Mapping[str, Any], bundled: Collection[str] = ()
) -> CallTarget:
    """The call's target. On a GPU it is that GPU, whichever is named. Bundles suggest a default."""
    for own in (tensor.device for tensor in tensors if tensor.device.type in FAMILIES):
        return _on_gpu(own.type, own.index or 0)
    device = options.get("device")
    named = options.get("target")
    if has_gpu() and device not in ("interpreter", "opencl"):
        if tensors:
            raise Untunable("none of its tensors is on the GPU")
        family = next(name for name in FAMILIES if getattr(torch, name).is_available())
        return _on_gpu(family, getattr(torch, family).current_device())
    if device not in (None, "interpreter", "opencl"):
        raise InputError(f"no {device} device is attached", "Use interpreter or opencl.")
    is_cpu = device == "opencl" and not named
    target = catalogue.cpu_target() if is_cpu else catalogue.named(named or _default(bundled))
    has_own = wrappers.is_interpreted() or (wrappers.has_driver() and not device)
    where = CallTarget(target, device or "interpreter", is_emulated=not has_own)
    if where.is_emulated:
        with where.entered():
            _catch_launches()
    return where
