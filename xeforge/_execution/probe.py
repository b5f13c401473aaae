"""Worker jobs that try a device or a compiler on one small kernel. Each says what went wrong."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from xeforge._backends import FAMILIES, backend_for
from xeforge._compat import launches
from xeforge._core.target import Target
from xeforge._execution import entering, timing
from xeforge._execution.interpreter.execute import Observed, Options
from xeforge._execution.interpreter.launch import Prepared


@triton.jit
def _count(out):  # type: ignore[no-untyped-def]
    tl.store(out + tl.arange(0, 64), tl.arange(0, 64))


def run(device: str, target: Target) -> str:
    class Interpreting(launches.Handler):
        def launch(self, launch: launches.Launch) -> Any:
            Prepared(launch, target).run(Options(), Observed())

    entering.enter(device, target, target.family)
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
