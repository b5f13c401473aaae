"""Worker jobs that try a device or a compiler on a small kernel, and measure a GPU's rates."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from xeforge._backends import FAMILIES, backend_for
from xeforge._backends.cache import cached
from xeforge._compat import driver, launches
from xeforge._core.target import Selection, Target
from xeforge._execution import devices, timing
from xeforge._execution.interpreter.execute import Observed, Options
from xeforge._execution.interpreter.launch import PreparedLaunch

_LONG_ENOUGH_US = 1000.0
"""A problem is doubled until it takes this long, so that a small GPU is given a small one."""
_TIMINGS = 5
_COPY_BYTES = [1 << power for power in range(25, 30)]
_MATRIX_SIZES = [1 << power for power in range(8, 14)]


@triton.jit
def _count(out):  # type: ignore[no-untyped-def]
    tl.store(out + tl.arange(0, 64), tl.arange(0, 64))


def run(device: str, target: Target) -> str:
    """Runs the kernel. Returns what went wrong, or an empty string."""

    class Interpreting(launches.Handler):
        def launch(self, launch: launches.Launch) -> Any:
            PreparedLaunch(launch, target).run(Options(), Observed())

    devices.enter(device, target, target.family)
    if device == "interpreter":
        launches.install(Interpreting())
    out = torch.zeros(64, dtype=torch.int32, device=target.family)
    _count[(1,)](out)
    if device in FAMILIES:
        timing.time_calls(device, [lambda: _count[(1,)](out)], [], 1)
    return "" if out.tolist() == list(range(64)) else "a small kernel gives wrong results"


def compile_for(target: Target) -> str:
    arguments = {"out": torch.zeros(64, dtype=torch.int32)}
    backend = backend_for(target)
    return backend.compile_facts(backend.specialise(_count, arguments, {})).problem


def _rate(family: str, sizes: list[int], make: Callable[[int], tuple[timing.Action, int]]) -> float:
    """Work for each microsecond. `make` gives a problem of a size, and the work in it."""
    for size in sizes:
        action, work = make(size)
        rounds = timing.time_calls(family, [action], [], _TIMINGS)
        microseconds = statistics.median(times[0] for times in rounds)
        if microseconds > _LONG_ENOUGH_US:
            break
    return work / microseconds


def _bandwidth_gbs(family: str) -> float:
    def copy(size: int) -> tuple[timing.Action, int]:
        source = torch.ones(size // 4, dtype=torch.int32, device=family)
        return partial(torch.empty_like(source).copy_, source), 2 * size

    return _rate(family, _COPY_BYTES, copy) / 1e3


def _fp16_tflops(family: str) -> float:
    def product(size: int) -> tuple[timing.Action, int]:
        matrix = torch.randn(size, size, dtype=torch.float16, device=family)
        return partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix)), 2 * size**3

    return _rate(family, _MATRIX_SIZES, product) / 1e6


def calibrated(target: Target, selection: Selection) -> Target:
    """With measured rates in place of estimates, and with what the target's compiler needs to know.

    A rate is measured once for each product, and kept beside Triton's cache.
    """
    family = target.family
    enter = partial(devices.enter, family, target, family, gpu=selection)

    def measured(rate: Callable[[str], float]) -> float:
        def measure() -> float:
            enter()
            return rate(family)

        return cached((rate.__name__, target.product, target.cores), measure)

    estimated = set(target.unconfirmed)
    if "bandwidth_gbs" in estimated:
        target = replace(target, bandwidth_gbs=measured(_bandwidth_gbs))
    if "matrix_tflops" in estimated and "fp16" in target.matrix_tflops:
        scale = measured(_fp16_tflops) / target.matrix_tflops["fp16"]
        rates = {kind: rate * scale for kind, rate in target.matrix_tflops.items()}
        target = replace(target, matrix_tflops=rates)
    if backend_for(target).needs_driver_facts:
        enter()
        target = replace(target, driver_facts=driver.current_architecture())
    left = (name for name in target.unconfirmed if name not in ("bandwidth_gbs", "matrix_tflops"))
    return replace(target, unconfirmed=tuple(left))
