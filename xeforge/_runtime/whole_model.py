"""`xeforge.optimize_module`, which tunes every Triton operation of the user's model."""

from __future__ import annotations

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xeforge._core.settings import Scope, size_in_bytes
from xeforge._runtime import decorator
from xeforge._runtime.bundle import Bundle


def optimize_module(
    module: torch.nn.Module,
    example_inputs: Any,
    *,
    backward: bool = False,
    target: str | None = None,
    device: str | None = None,
    stages: str | Sequence[str] | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    max_memory: int | str | None = None,
    agents: int = 0,
    offload: bool = False,
    budget: float | None = None,
    model: str | None = None,
) -> tuple[dict[str, Any], Bundle]:
    """Tunes every Triton operation that `module` runs, and returns the report and the bundle.

    `example_inputs` is one argument, a tuple of them, or a dictionary of them by name. The module
    runs with no gradients, or with `backward` in both directions. It is left as it was, until
    the bundle's `apply` is called. The other options are those of `xeforge port`.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"optimize_module takes a torch.nn.Module, not a {type(module).__name__}")
    if agents < 0:
        raise ValueError("agents cannot be below zero")
    flags = decorator.checked_options(target=target, device=device, budget=budget, model=model)
    allowed = decorator.checked_options(stages=stages, precision=precision, max_error=max_error)
    memory = size_in_bytes(None if max_memory is None else str(max_memory))
    scope = Scope(Path(), hot=1.0, offload=offload, max_memory=memory, agents=agents)
    python = random.getstate()
    numpy = np.random.get_state()
    try:
        # Some libraries draw random numbers as they are imported.
        from xeforge._runtime import model_flow

        return model_flow.tune(module, example_inputs, backward, scope, flags, allowed)
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
