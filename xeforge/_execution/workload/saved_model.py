"""The workload of `optimize_module`: a model and its inputs, as this run has just saved them."""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from xeforge._execution.fake_device.marks import tensors_in


def find(module: str, name: str) -> Any:
    """How the pickle refers to code that pickle itself cannot name."""
    return getattr(importlib.import_module(module), name)


def run(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        result = model(*args, **kwargs)
        outputs = [each for each in tensors_in(result) if each.requires_grad and backward]
        if outputs:
            torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])


def main(file: str, facts: str) -> None:
    given = json.loads(facts)
    sys.path[:1] = given["sys_path"]
    if given["index"]:
        getattr(torch, given["family"]).set_device(given["index"])
    # On the fake device, tensors that are loaded this way count as being on the GPU.
    with torch._C.DisableTorchFunction():
        model, args, kwargs = torch.load(file, weights_only=False)
    dtype = getattr(torch, given["autocast"]) if given["autocast"] else None
    with torch.autocast(given["family"], dtype, enabled=dtype is not None):
        run(model, args, kwargs, given["backward"])


if __name__ == "__main__":
    main(*sys.argv[1:])
