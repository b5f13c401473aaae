"""Catches every kernel launch in this process, however it is written, and hands it to a handler."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import triton
from triton.compiler import CompiledKernel
from triton.compiler.errors import CompilationError as CompilationError
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from xeforge._compat import autotuner, sites
from xeforge._compat.sites import CaughtSite, Request
from xeforge._core.calls import Config


@dataclass(eq=False)
class Launch:
    """A launch that was caught before it reached the driver, with its arguments by name."""

    kernel: Any
    arguments: dict[str, Any]
    options: dict[str, Any]
    grid: tuple[int, int, int]
    site: CaughtSite
    native: Callable[[], Any]
    """Launches through the active driver, as if nothing had been caught."""

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def file(self) -> str:
        return file_of(self.kernel)

    def constants(self) -> dict[str, Any]:
        """Constexprs and options, in a form that another process can compare."""
        names = [param.name for param in self.kernel.params if param.is_constexpr]
        given = {name: self.arguments[name] for name in names} | self.options
        return {name: autotuner.portable(value) for name, value in given.items()}


class Handler(autotuner.Chooser):
    """Decides what a launch does. This one changes nothing."""

    def launch(self, launch: Launch) -> Any:
        return launch.native()

    def warm_up(self, launch: Launch) -> Any:
        return launch.native()


class _Thread(threading.local):
    inside_native = False


Device = Callable[[Any, dict[str, Any], dict[str, Any], tuple[int, int, int]], Any]
"""Runs a kernel with these arguments and options, on this grid."""
_thread = _Thread()
_redirected: list[Device] = []
_handlers: list[Handler] = []
_patches: list[tuple[type, str, Any, Any]] = []


def _patch(owner: type, name: str, patched: Any) -> None:
    _patches.append((owner, name, vars(owner)[name], patched))
    setattr(owner, name, patched)


def wrappers(kernel: Any) -> Iterator[Any]:
    """The tuners and heuristics around a `@triton.jit` function, outermost first."""
    while not isinstance(kernel, JITFunction):
        yield kernel
        kernel = kernel.fn


def _fixed_by(kernel: Any) -> str:
    for wrapper in wrappers(kernel):
        if type(wrapper) not in (Autotuner, Heuristics) or "run" in vars(wrapper):
            return f"its own tuner, {type(wrapper).__name__}, chooses the settings"
    return ""


def current_handler() -> Handler:
    return _handlers[-1]


def _diverted(site: CaughtSite, request: Request) -> Callable[[], Any] | None:
    if not sites.diversions:
        return None
    diversion = sites.diversions.get(bare(request.kernel).fn.__name__)
    return diversion(site, request) if diversion else None


def _as_3d(grid: Any) -> tuple[int, int, int]:
    if not 1 <= len(grid) <= 3:
        raise ValueError(f"a grid has one to three dimensions, not {len(grid)}")
    x, y, z = (*(size.__index__() for size in grid), 1, 1)[:3]
    return x, y, z


def with_options(launch: Launch, options: Config) -> Any:
    """Makes the launch again, with these options in place of its own."""
    given = launch.arguments | launch.options | dict(options)
    return launch.kernel.run(grid=launch.grid, warmup=False, **given)


def _patch_sites() -> None:
    def getitem(self: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            request = Request(self, grid, args, kwargs)
            site = CaughtSite(sites.caller(), _fixed_by(self), request=request)
            as_written = partial(self.run, *args, grid=grid, warmup=False, **kwargs)
            return sites.launch_at(site, _diverted(site, request) or as_written)

        return launch

    _patch(KernelInterface, "__getitem__", getitem)


def _bind(kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A launch's arguments by name, and its options."""
    names = kernel.arg_names
    bound = kernel.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in names})
    bound.apply_defaults()
    options = {k: v for k, v in kwargs.items() if k not in names and v is not None}
    return dict(bound.arguments), options


def redirect(device: Device) -> None:
    """Makes `device` what a launch reaches in place of a GPU. It comes before `install`."""

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        arguments, options = _bind(self, args, kwargs)
        size = (0, 0, 0) if warmup else _as_3d(grid(arguments) if callable(grid) else grid)
        return device(self, arguments, options, size)

    JITFunction.run = run
    _redirected.append(device)


def _snapshot(argument: Any) -> Any:
    """A config's `pre_hook` sets a descriptor's block shape, and the next one's sets it again."""
    return copy.copy(argument) if isinstance(argument, TensorDescriptor) else argument


def _patch_jit() -> None:
    original = JITFunction.run

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        args = tuple(map(_snapshot, args))
        kwargs = {name: _snapshot(value) for name, value in kwargs.items()}
        arguments, options = _bind(self, args, kwargs)
        size = (1, 1, 1) if warmup else _as_3d(grid(arguments) if callable(grid) else grid)
        site = sites.current() or CaughtSite(sites.caller(), "it is launched through `run`")
        is_direct = sites.current() is None and not warmup
        if is_direct and (diverted := _diverted(site, Request(self, grid, args, kwargs))):
            return sites.launch_at(site, diverted)

        def native() -> Any:
            _thread.inside_native = True
            try:
                return original(self, *args, grid=size, warmup=warmup, **kwargs)
            finally:
                _thread.inside_native = False

        launch = Launch(self, arguments, options, size, site, native)
        return _handlers[-1].warm_up(launch) if warmup else _handlers[-1].launch(launch)

    # Python's errors for a call with wrong arguments name the function.
    _patch(JITFunction, "run", update_wrapper(run, original))


def _patch_compiled() -> None:
    original = CompiledKernel.run.fget

    def launcher(self: Any) -> Callable[..., Any]:
        inner: Callable[..., Any] = original(self)
        if _thread.inside_native or not isinstance(getattr(self.src, "fn", None), JITFunction):
            return inner

        def run(*given: Any) -> None:
            # The grid, a stream, the function, two kinds of metadata and two hooks come first.
            kernel = self.src.fn
            arguments = dict(zip(kernel.arg_names, given[9:], strict=False))
            for path, value in self.src.constants.items():
                if len(path) == 1 and kernel.params[path[0]].is_constexpr:
                    arguments[kernel.arg_names[path[0]]] = value
            options = {name: getattr(self.metadata, name) for name in ("num_warps", "num_stages")}
            site = CaughtSite(sites.caller(), "it is compiled ahead and launched directly")
            grid = _as_3d(given[:3])
            if diverted := _diverted(site, Request(kernel, grid, (), arguments | options)):
                sites.launch_at(site, diverted)
                return
            parts = (kernel, arguments, options, grid)
            native = partial(_redirected[-1], *parts) if _redirected else partial(inner, *given)
            _handlers[-1].launch(Launch(*parts, site, native))

        return run

    _patch(CompiledKernel, "run", property(launcher))


def install(handler: Handler) -> None:
    """Sends launches to `handler` from now on."""
    if not _handlers:
        # A script may ask for Triton's own interpreter, which would hide its launches.
        vars(triton.knobs.runtime)["interpret"] = False
        _patch_sites()
        _patch_jit()
        _patch_compiled()
        for name, method in autotuner.patches(current_handler).items():
            _patch(Autotuner, name, method)
        _handlers.append(Handler())
    _handlers.append(handler)


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    install(handler)
    try:
        yield
    finally:
        _handlers.pop()


@contextmanager
def uncaught() -> Iterator[None]:
    """Takes the patches off meanwhile, so that a timed launch costs what it costs the user."""
    for owner, name, original, _ in _patches:
        setattr(owner, name, original)
    try:
        yield
    finally:
        for owner, name, _, patched in _patches:
            setattr(owner, name, patched)


def bare(kernel: Any) -> Any:
    """The `@triton.jit` function under any tuners and heuristics."""
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return kernel


def file_of(kernel: Any) -> str:
    return os.path.realpath(str(bare(kernel).fn.__code__.co_filename))
