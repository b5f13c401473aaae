"""The ways in which users change a module's weights between two calls."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator

import torch
from torch.nn import Module

from xeforge._core.modules import History


def weights_of(module: Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, each under every name that it has."""
    named = (module.named_parameters, module.named_buffers)
    return dict(itertools.chain.from_iterable(each(remove_duplicate=False) for each in named))


def put(module: Module, name: str, tensor: torch.Tensor) -> None:
    path, _, last = name.rpartition(".")
    owner = module.get_submodule(path)
    if last in owner._parameters and isinstance(tensor, torch.nn.Parameter):
        setattr(owner, last, tensor)
    else:  # The verifier may have made a parameter of a buffer, or integers of a parameter.
        vars(owner)["_buffers" if last in owner._buffers else "_parameters"][last] = tensor


def _pairs(module: Module, target: Module) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    own = weights_of(module)
    return ((name, own[name], new) for name, new in weights_of(target).items() if name in own)


def _step(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """As `torch.optim.SGD` does, whose import would take longer than all the checks."""
    if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
        tensor.add_(tensor - new, alpha=-1)
    else:
        tensor.copy_(new)


def _converted(history: History, module: Module) -> Module:
    """Each of these makes new tensors, and so ends any sharing of memory among the old."""
    tensors = list(weights_of(module).values())
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if history is History.DEEP_COPIED:
        return copy.deepcopy(module)
    if history is History.MOVED and tensors:
        device = tensors[0].device
        return module.cpu().to(device)
    if history is History.CAST and len(dtypes) == 1:
        return (module.float() if torch.half in dtypes else module.half()).to(dtypes.pop())
    return module


def lived(history: History, module: Module, target: Module) -> Module:
    """The module, or its copy, brought to the weights of `target`."""
    if history in (History.LOADED, History.INFERRED):
        module.load_state_dict(target.state_dict())
        return module
    module = _converted(history, module)
    with torch.no_grad():
        for name, tensor, new in _pairs(module, target):
            if history is History.REPLACED:
                put(module, name, new)
            elif history is History.STEPPED:
                _step(tensor, new)
            else:
                (tensor if history is History.COPIED_INTO else tensor.data).copy_(new)
    return module
