"""Looks through the tuners and heuristics around a kernel. It imports no more than Triton does."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

VERSION = ".".join(triton.__version__.split(".")[:2])
_retired: list[Any] = []
"""Compiled code that a captured graph may still launch, and that Triton would unload."""


def has_block_pointers() -> bool:
    """A Triton that has removed them keeps the function, which raises whatever it is given."""
    try:
        with warnings.catch_warnings(action="ignore"):  # From 3.7 on they are deprecated.
            inspect.unwrap(triton.language.core.make_block_ptr)(*[None] * 6)
    except NotImplementedError:
        return False
    except Exception:
        return True  # It has looked at its arguments.
    return True


def is_kernel(value: Any) -> bool:
    return isinstance(value, KernelInterface)


def layers(kernel: Any) -> list[Any]:
    """A kernel's wrappers, from the outermost to the `@triton.jit` itself."""
    return [kernel, *layers(kernel.fn)] if is_kernel(kernel) else []


def is_interpreted() -> bool:
    """Whether the user has asked for Triton's own interpreter."""
    return bool(triton.knobs.runtime.interpret)


def has_driver() -> bool:
    return getattr(triton.runtime.driver, "_active", None) is not None


def silence_compiler_notice() -> None:
    """Uses up Triton's one warning about FP fusion, which does not concern the interpreter."""
    with warnings.catch_warnings(action="ignore"):
        getattr(triton.knobs.language, "fp_fusion_enabled", bool)(None)


def minds_positions(kernel: Any) -> bool:
    """Whether the user's own code sees which of a launch's arguments were given by position."""
    return any(
        type(each) not in (Autotuner, Heuristics) or getattr(each, "early_config_prune", None)
        for each in layers(kernel)[:-1]
    )


def source_of(kernel: Any) -> str:
    """The kernel's source as it was when defined, with its decorators."""
    inner = layers(kernel)[-1]
    return "".join(inner.raw_src) if isinstance(inner, JITFunction) else ""


def configs_of(kernel: Any) -> list[dict[str, Any]]:
    tuners = (each for each in layers(kernel) if isinstance(each, Autotuner))
    return [config.all_kwargs() for tuner in tuners for config in tuner.configs]


def unspecialised(kernel: Any) -> set[str]:
    return {p.name for p in getattr(layers(kernel)[-1], "params", ()) if p.do_not_specialize}


def completed(kernel: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as the grid's function gets them, with an autotuner's first config."""
    found = dict(given)
    for layer in layers(kernel):
        if isinstance(layer, Autotuner):
            found |= layer.configs[0].all_kwargs()
        elif isinstance(layer, Heuristics):
            for name, heuristic in layer.values.items():
                found[name] = heuristic(dict(found))
    return found


def with_launch(kernel: Any, getitem: Callable[[Any, Any], Any], **members: Any) -> Any:
    """The kernel with another `__getitem__`. It is of a subclass, so `isinstance` still holds."""
    own = type(type(kernel).__name__, (type(kernel),), {"__getitem__": getitem, **members})
    twin: Any = object.__new__(own)
    twin.__dict__ = kernel.__dict__
    return twin


def become(old: Any, new: Any) -> None:
    """Changes the old kernel in place, so that every reference to it launches the new one."""
    _retired.append(old.__dict__)
    old.__dict__ = new.__dict__ if type(old) is type(new) else {**vars(old), "run": new.run}


def forget_compiled(kernel: Any) -> None:
    """Triton does not notice when a helper or a constant of a kernel is replaced."""
    if isinstance(inner := layers(kernel)[-1], JITFunction):
        _retired.append(dict(inner.device_caches))
        inner.device_caches.clear()
        inner.hash = None
        inner.used_global_vals = {}
        vars(inner).pop("_xeforge", None)
