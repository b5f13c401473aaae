"""`@xeforge.optimize`. Until the first call it does little, and does not import torch."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, MethodType
from typing import Any, TypeVar, overload

from xeforge._compat import wrappers
from xeforge._core.decoration import WORKER
from xeforge._runtime import live_source

Function = TypeVar("Function")
_starting = threading.Lock()


def _is_compiling() -> bool:
    import torch

    return torch.compiler.is_dynamo_compiling()


def _untraced(function: Callable[..., Any]) -> Any:
    import torch

    return torch.compiler.disable(function)


def _can_trace() -> bool:
    """torch's compiler takes Triton kernels only where there is a GPU."""
    import torch

    from xeforge._backends import FAMILIES

    return any(getattr(torch, family).is_available() for family in FAMILIES)


class _Wrapping(live_source.Decorated):
    """Builds what takes the original's place. The first call sets up its launch path."""

    def __init__(self, original: Any, options: Mapping[str, Any], frame: FrameType) -> None:
        super().__init__(original, options, frame)
        self.is_compiling: Callable[[], bool] = _is_compiling
        self.entry = self._start
        self.path: Any = None

    def _start(self, *args: Any, **kwargs: Any) -> Any:
        import torch

        from xeforge._runtime.kernel_path import KernelPath
        from xeforge._runtime.launcher_path import LauncherPath

        with _starting:
            if self.path is None and wrappers.is_kernel(self.original):
                self.path = KernelPath(self)
            elif self.path is None:
                self.path = LauncherPath(self)
                self.entry = self.path.choose
            self.is_compiling = torch.compiler.is_dynamo_compiling
        return self.entry(*args, **kwargs)

    def kernel(self) -> Any:
        def getitem(kernel: Any, grid: Any) -> Any:
            if self.is_compiling():
                return self.original[grid] if _can_trace() else _untraced(launch_on)(grid)
            return MethodType(self.entry, tuple(grid) if grid.__class__ is list else grid)

        def launch_on(grid: Any) -> Any:
            return _untraced(functools.partial(self.entry, grid))

        return wrappers.with_launch(self.original, getitem, **{live_source.MARK: (self.original,)})

    def launcher(self) -> Any:
        @functools.wraps(self.original)
        def optimized(*args: Any, **kwargs: Any) -> Any:
            if self.is_compiling():
                return (self.original if _can_trace() else _untraced(optimized))(*args, **kwargs)
            try:
                run, recover = self.path.table[self.path.key(*args, **kwargs)]
            except Exception:
                run = None
            if run is None:
                run, recover = self.entry(args, kwargs)
            try:
                return run(*args, **kwargs)
            except Exception as error:
                if recover is None:
                    raise
                return recover(error, args, kwargs)

        vars(optimized)[live_source.MARK] = (self.original,)
        return optimized


def checked_options(**given: Any) -> dict[str, Any]:
    """Checks the options, and returns those that are given, with the stages as a list."""
    options = {name: value for name, value in given.items() if value is not None}
    if not options:
        return options
    from xeforge._core.settings import DEVICES, STAGES
    from xeforge._core.verdicts import PRECISIONS

    if isinstance(stages := options.get("stages"), str):
        stages = stages.replace(",", " ").split()
    if stages is not None:
        options["stages"] = list(stages)
    choices: list[tuple[Any, Any]] = [(stage, STAGES) for stage in stages or ()]
    choices += [(options.get("precision"), PRECISIONS), (options.get("device"), DEVICES)]
    for value, known in choices:
        if value is not None and value not in known:
            raise ValueError(f"xeforge does not know {value!r}: try {', '.join(known)}")
    for name in ("budget", "max_error"):
        if not options.get(name, 1) > 0:
            raise ValueError(f"{name} must be above zero")
    return options


@overload
def optimize(function: Function, /) -> Function: ...


@overload
def optimize(
    *,
    target: str | None = ...,
    device: str | None = ...,
    stages: str | Sequence[str] | None = ...,
    precision: str | None = ...,
    max_error: float | None = ...,
    budget: float | None = ...,
    model: str | None = ...,
) -> Callable[[Function], Function]: ...


def optimize(
    function: Any = None,
    /,
    *,
    target: str | None = None,
    device: str | None = None,
    stages: str | Sequence[str] | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    budget: float | None = None,
    model: str | None = None,
) -> Any:
    """Tunes a Triton kernel or its launcher on the first call of each kind, and keeps the result.

    The options are those of `xeforge optimize`. `XEFORGE_MODE` says whether to `tune`, only
    `record` calls, use `frozen` results, or be `off`.
    """
    options = checked_options(target=target, device=device, budget=budget, model=model)
    options |= checked_options(stages=stages, precision=precision, max_error=max_error)
    frame = sys._getframe(1)

    def decorate(original: Any) -> Any:
        if os.environ.get(WORKER):
            return original
        if isinstance(original, staticmethod | classmethod):
            return type(original)(decorate(original.__func__))
        decorated = _Wrapping(live_source.undecorated(original), options, frame)
        return decorated.kernel() if wrappers.is_kernel(original) else decorated.launcher()

    return decorate if function is None else decorate(function)


vars(optimize)[live_source.DECORATOR_MARK] = True
