"""Makes torch's CPU build answer as a GPU would, so that launchers take their GPU paths."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

_CORES = 2
"""So few that a persistent loop takes several trips at a small size."""
_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_MOST_FILLED = 1 << 22


def fill(tensor: torch.Tensor, filler: float) -> torch.Tensor:
    """Gives a value to memory that should never be read. NaN is 77 in an integer type."""
    if not tensor.is_floating_point() and filler != filler:
        filler = 77
    tensor.detach().fill_(filler)
    return tensor


def _is_gpu(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith(("cuda", "xpu"))


class _Tensors(TorchFunctionMode):
    def __init__(self, family: str, memory: str, filler: float) -> None:
        super().__init__()
        self._memory, self._filler = memory, filler
        self._attributes = {
            "device": torch.device(family, 0),
            "is_cuda": family == "cuda",
            "is_xpu": family == "xpu",
            "is_cpu": False,
            "is_meta": False,
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in self._attributes:
            return self._attributes[function.__self__.__name__]
        if name in ("cuda", "xpu"):
            return args[0]
        if name == "get_device":
            return 0
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = self._memory
        if name == "to":
            args = [self._memory if _is_gpu(each) else each for each in args]
        result = function(*args, **kwargs)
        if name in _UNINITIALIZED and not result.is_meta and result.numel() <= _MOST_FILLED:
            fill(result, self._filler)
        return result


class _Generator:
    """A GPU's random generator, whose state is a seed and an offset."""

    def __init__(self) -> None:
        self._state = torch.tensor([1234, 8]).view(torch.uint8)

    def get_state(self) -> torch.Tensor:
        return self._state.clone()

    def set_state(self, state: torch.Tensor) -> None:
        self._state = state


def _answers(is_attached: bool) -> dict[str, object]:
    properties = SimpleNamespace(
        name="GPU", major=9, minor=0, multi_processor_count=_CORES, gpu_subslice_count=_CORES
    )
    return {
        "is_available": lambda: is_attached,
        "current_device": lambda: 0,
        "device": lambda device: contextlib.nullcontext(),
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": lambda device=None: properties,
        "default_generators": (_Generator(),),
    }


@contextlib.contextmanager
def attached(family: str, filler: float, memory: str = "cpu") -> Iterator[None]:
    """Runs with a `cuda` or `xpu` device, whose tensors are really on `memory`."""
    target = GPUTarget(family, 90, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    modules = {vars(torch)[name]: _answers(name == family) for name in ("cuda", "xpu")}
    saved = {module: dict(vars(module)) for module in modules}
    for module, answers in modules.items():
        vars(module).update(answers)
    try:
        with _Tensors(family, memory, filler):
            yield
    finally:
        for module, names in saved.items():
            vars(module).update(names)
