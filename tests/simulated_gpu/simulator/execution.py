"""Runs a compiled kernel's own Triton IR on the GPU's memory, and charges the clock for it."""

import ctypes
import hashlib
import math
import os
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton._C.libtriton import ir as mlir
from triton.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from simulator import cards, runtime
from xeforge._compat import ir
from xeforge._core.errors import KernelFault
from xeforge._execution.interpreter.execute import Observed, Options, execute

_IDLE_US, _REMEMBERED = 3.0, 8


def microseconds(tiles, warps):
    """A made-up law that the cost model does not know: a lone tile of 512, or 64s, with 2 warps."""
    best = 512 if len(tiles) == 1 else 64
    distance = sum(abs(math.log2(tile / best)) for tile in tiles)
    return 50 * (1 + distance / 4 + abs(math.log2(warps / 2)) / 8)


class _Pointer:
    """What the NumPy machine needs of a tensor, with its memory said to be the host's."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.element_size, self.storage_offset = tensor.element_size, tensor.storage_offset
        self.data_ptr = tensor.data_ptr
        self._storage = SimpleNamespace(
            nbytes=storage.nbytes,
            data_ptr=storage.data_ptr,
            device=torch.device("cpu"),
            _cdata=storage._cdata,
        )
        size = storage.nbytes()
        memory = (ctypes.c_uint8 * size).from_address(storage.data_ptr()) if size else bytearray()
        self.bytes = np.frombuffer(memory, np.uint8)

    def untyped_storage(self):
        return self._storage


def _pointer(value, position):
    tensor = value if isinstance(value, torch.Tensor) else value.base
    if tensor.numel() and tensor.device.type != runtime.FAMILY:
        raise ValueError(
            f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
        )
    if tensor.numel() and tensor.device.index != runtime.native.get_device():
        runtime.State.error = "GPU error: an illegal memory access was encountered"
        raise RuntimeError(runtime.State.error)
    return _Pointer(tensor)


def _flat(kinds, values):
    for position, (kind, value) in enumerate(zip(kinds, values, strict=True)):
        if isinstance(kind, tuple):
            yield from _flat(kind, value)
        elif kind.startswith("tensordesc"):
            yield SimpleNamespace(**vars(value) | {"base": _pointer(value, position)})
            yield from (*value.shape, *value.strides)
        elif kind != "constexpr":
            yield _pointer(value, position) if kind.startswith("*") else value


def _lowered(source, metadata):
    """From the compiler's cache. Its passes take descriptors apart where there is no TMA."""
    manager = get_cache_manager(metadata.hash)
    path = manager.get_file(f"{source.name[:150]}.ttir")
    with open(manager.get_file(f"{source.name[:150]}.source")) as file:
        path = file.name if "tensordesc" in file.read() else path
    context = mlir.context()
    mlir.load_dialects(context)
    make_backend(metadata.target).load_dialects(context)
    module = mlir.parse_mlir_module(path, context)
    module.set_attr("generic", mlir.builder(context).get_bool_attr(True))
    return ir.Lowered(ir.parse(module.str(), os.path.dirname(triton.__file__)))


class Kernel:
    def __init__(self, source, metadata):
        self._source, self._metadata, self._lowered = source, metadata, None
        names = source.fn.arg_names
        constants = {names[path[0]]: value for path, value in source.constants.items()}
        self._tiles = [v for n, v in constants.items() if "BLOCK" in n and type(v) is int and v > 0]
        self._results = {}
        """By the digest of a launch's inputs, since a timing repeats one launch many times."""

    def _run(self, grid, values):
        pointers = [getattr(value, "base", value) for value in values]
        memory = [each.bytes for each in pointers if isinstance(each, _Pointer)]
        digest = hashlib.sha1(repr(grid).encode())
        for each in pointers:
            is_memory = isinstance(each, _Pointer)
            digest.update(each.bytes if is_memory else b"")
            digest.update(repr(each.storage_offset() if is_memory else each).encode())
        key = digest.digest(), tuple(a.ctypes.data == b.ctypes.data for a in memory for b in memory)
        if key in self._results:
            for array, result in zip(memory, self._results[key], strict=True):
                array[:] = result
            return
        self._lowered = self._lowered or _lowered(self._source, self._metadata)
        arguments = [(f"argument {place}", value) for place, value in enumerate(values)]
        with torch._C._DisableTorchDispatch(), torch.autocast("cpu", enabled=False):
            execute(self._lowered, arguments, grid, Options(), Observed())
        if len(self._results) == _REMEMBERED:
            del self._results[next(iter(self._results))]
        self._results[key] = [array.copy() for array in memory]

    def launch(self, grid, arguments):
        machine, warps = cards.machine(), self._metadata.num_warps
        with torch._C.DisableTorchFunction():
            values = list(_flat(self._source.signature.values(), arguments))
            is_idle = not any(isinstance(getattr(v, "base", v), _Pointer) for v in values)
            is_new = not is_idle and (warps, self._tiles) != (4, [32])
            if machine.broken == "new configs" and is_new:
                raise RuntimeError("Triton Error [CUDA]: unspecified launch failure")
            try:
                is_idle or self._run(grid, values)
            except KernelFault as fault:
                runtime.State.error = f"GPU error: an illegal memory access ({fault})"
        time = _IDLE_US if is_idle else microseconds(self._tiles, warps)
        runtime.native.enqueue(time)
        name, is_profiled = self._source.name, runtime.State.is_profiling
        machine.note("launch", kernel=name, card=runtime.number(), warps=warps, tiles=self._tiles)
        if is_profiled:
            with open(os.environ["SIMULATED_PROFILE"], "a") as file:
                print(name, time, warps, file=file)
