"""Watches launches on Triton's interpreter, and refuses what a GPU would.

It checks the bounds of every access, records grids, and decides which config an autotuner takes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import _allocation, autotuner, interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "grf_mode", "enable_fp_fusion"}
_ELEMENTS_TO_AN_ACCESS = 8192
_ACCESSES_TO_A_PROGRAM = 10


class TooLong(BaseException):
    """The call takes more work than it was given. No `except Exception` of a launcher hides it."""


@dataclass
class Watch:
    """How the launches of one call run, and what they did."""

    family: str = "cuda"
    config: int = 0
    """Which of its configs an autotuner finds to be quickest."""
    is_first_call: bool = False
    """Whether an autotuner starts with nothing cached, and really runs every config."""
    is_reversed: bool = False
    """Whether programs run from the last to the first."""
    runs_kernels: bool = True
    work_left: float = math.inf
    """In loads and stores. A large one counts as several, and so does starting a program."""
    grids: list[tuple[int, ...]] = field(default_factory=list)
    configs: int = 1
    """The length of the longest list of configs."""
    storages: list[tuple[int, int]] = field(default_factory=list)


_watch = Watch()


@contextlib.contextmanager
def watched(watch: Watch) -> Iterator[None]:
    global _watch
    _watch = watch
    with np.errstate(all="ignore"):
        yield


def _check_bounds(pointers, mask) -> None:
    _watch.work_left -= 1 + pointers.data.size / _ELEMENTS_TO_AN_ACCESS
    if _watch.work_left < 0:
        raise TooLong
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(start <= low and high < end for start, end in _watch.storages):
            raise IndexError("an access is out of bounds")


def _bounded(method, pointers_at: int, mask_at: int):
    def checked(builder, *args, **kwargs):
        _check_bounds(args[pointers_at], args[mask_at])
        return method(builder, *args, **kwargs)

    return checked


def _storage(tensor) -> tuple[int, int]:
    storage = interpreter._unwrap_tensor(tensor).untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _watch_launches() -> None:
    run, set_program = InterpretedFunction.run, InterpreterBuilder.set_grid_idx
    make_descriptor = InterpreterBuilder.create_make_tensor_descriptor

    def launch(kernel, /, *args, grid, warmup, **kwargs):
        given = {k: v for k, v in kwargs.items() if k in kernel.arg_names or k not in _OPTIONS}
        bound = inspect.signature(kernel.fn).bind(*args, **given)
        bound.apply_defaults()
        grid = tuple(map(int, grid(bound.arguments) if callable(grid) else grid))
        _watch.grids.append(grid)
        if not _watch.runs_kernels:
            return
        _watch.work_left -= _ACCESSES_TO_A_PROGRAM * math.prod(grid)
        if _watch.work_left < 0:
            raise TooLong
        with torch._C.DisableTorchFunction():
            tensors = [each for each in bound.arguments.values() if hasattr(each, "data_ptr")]
            _watch.storages = list(map(_storage, tensors))
            run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def start_program(builder, *index):
        if _watch.is_reversed:
            index = [size - 1 - at for size, at in zip(builder.grid_dim, index, strict=True)]
        set_program(builder, *index)

    def describe(builder, *args, **kwargs):
        allocator = _allocation._allocator.get()
        if _watch.family == "cuda" and isinstance(allocator, _allocation.NullAllocator):
            raise RuntimeError("a descriptor is made with no allocator")
        return make_descriptor(builder, *args, **kwargs)

    launch.__qualname__ = "run"  # As a TypeError names it on a GPU.
    InterpretedFunction.run = launch
    InterpreterBuilder.set_grid_idx = start_program
    InterpreterBuilder.create_make_tensor_descriptor = describe
    for name, positions in {
        "masked_load": (0, 1),
        "masked_store": (0, 2),
        "atomic_rmw": (1, 3),
    }.items():
        method = getattr(InterpreterBuilder, f"create_{name}")
        setattr(InterpreterBuilder, f"create_{name}", _bounded(method, *positions))


def _steer_autotuners() -> None:
    run, prune = autotuner.Autotuner.run, autotuner.Autotuner.prune_configs

    def launch(tuner, *args, **kwargs):
        # Each choice keeps a cache of its own, so an earlier call decides for later ones.
        caches = vars(tuner).setdefault("caches", {})
        is_afresh = _watch.is_first_call or not _watch.runs_kernels
        tuner.cache = {} if is_afresh else caches.setdefault(_watch.config, {})
        _watch.configs = max(_watch.configs, len(tuner.configs))
        return run(tuner, *args, **kwargs)

    def chosen_first(tuner, kwargs):
        configs = list(prune(tuner, kwargs))
        chosen = configs.pop(_watch.config % len(configs))
        return [chosen, *configs] if _watch.is_first_call else [chosen]

    def tie(kernel_call, quantiles):
        if _watch.is_first_call:
            kernel_call()
        return [1.0] * len(quantiles)

    autotuner.Autotuner.run = launch
    autotuner.Autotuner.prune_configs = chosen_first
    autotuner.Autotuner.do_bench = staticmethod(tie)


def _drop_overheads() -> None:
    """The interpreter patches the language at every call of a helper, which is most of its time."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def install() -> None:
    _watch_launches()
    _steer_autotuners()
    _drop_overheads()
