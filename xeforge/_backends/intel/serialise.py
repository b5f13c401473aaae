"""Serialises a kernel as source and plain values, so that another Triton can compile it.

That Triton's process imports this module too, for its records.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import triton.language as tl
from triton.runtime import jit

from xeforge._core.calls import DEFAULT_WARPS

if TYPE_CHECKING:
    from xeforge._compat.frontend import Specialised

_DESCRIPTOR = re.compile(r"tensordesc<(\w+)(\[[\d, ]+\])")
_OPTIONS = ("num_warps", "threads_per_warp", "enable_fp_fusion")
"""Those that change the SPIR-V. The register mode matters only after that."""
Packed = tuple[str, Any]
"""A value that a kernel can see: what kind it is, and what that kind needs to build it again."""


@dataclass(frozen=True)
class SerialisedFunction:
    source: str
    """From `def` on, with no decorator."""
    scope: Mapping[str, Packed]
    is_jit: bool
    """False for a function that runs at compile time."""


@dataclass(frozen=True)
class SerialisedKernel:
    functions: tuple[SerialisedFunction, ...]
    """The kernel, then its helpers. They name one another by position."""
    signature: Mapping[str, Any]
    constexprs: Mapping[tuple[int, ...], Packed]
    attributes: Mapping[tuple[int, ...], Any]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Spirv:
    """A kernel as Intel's Triton compiled it."""

    name: str
    binary: bytes
    num_warps: int
    simd_width: int
    shared_bytes: int
    builtins: frozenset[str]
    """The functions that it leaves to the device's compiler, which show its instructions."""


def builtins_in(llvm: str) -> frozenset[str]:
    return frozenset(re.findall(r"^declare .*?@([\w.]+)", llvm, re.MULTILINE))


def _is_triton(module: str | None) -> bool:
    return f"{module}.".startswith("triton.")


class _Packer:
    def __init__(self) -> None:
        self.positions: dict[int, int] = {}
        self.functions: dict[int, SerialisedFunction] = {}

    def function(self, wrapper: Any) -> int:
        """Packs a function and all that it can see, and returns its position."""
        if id(wrapper) not in self.positions:
            position = self.positions[id(wrapper)] = len(self.positions)
            nodes = list(ast.walk(ast.parse(wrapper.src)))
            attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
            visible = wrapper.fn.__globals__ | dict(inspect.getclosurevars(wrapper.fn).nonlocals)
            local = set(wrapper.fn.__code__.co_varnames)
            names = {node.id for node in nodes if isinstance(node, ast.Name)} - local
            scope = {n: self.value(visible[n], attributes) for n in sorted(names) if n in visible}
            is_jit = isinstance(wrapper, jit.JITFunction)
            self.functions[position] = SerialisedFunction(wrapper.src, scope, is_jit)
        return self.positions[id(wrapper)]

    def value(self, value: Any, attributes: set[str]) -> Packed:
        """Of a module or an object, only `attributes` are packed."""
        if value is None or type(value) in (bool, int, float, str):
            return "plain", value
        if isinstance(value, tl.constexpr):
            return "constexpr", self.value(value.value, attributes)
        if isinstance(value, tl.dtype):
            return "dtype", value.name
        if isinstance(value, tuple | list):
            return "tuple", [self.value(item, attributes) for item in value]
        if isinstance(value, ModuleType):
            if _is_triton(value.__name__) or value.__name__ in sys.stdlib_module_names:
                return "named", (value.__name__, "")
        elif hasattr(value, "__name__"):
            owner = getattr(getattr(value, "fn", value), "__module__", None)
            if _is_triton(owner) or owner in sys.stdlib_module_names:
                return "named", (owner, value.__name__)
            if hasattr(value, "src"):
                return "function", self.function(value)
        present = sorted(name for name in attributes if hasattr(value, name))
        return "object", {n: self.value(getattr(value, n), attributes - {n}) for n in present}


def _open_descriptors(source: str, signature: dict[str, Any]) -> str:
    """Passes each descriptor from the host as its parts, from which the kernel makes it again."""
    tree = ast.parse(source)
    kernel = tree.body[0]
    assert isinstance(kernel, ast.FunctionDef)
    for name, kind in signature.items():
        if isinstance(kind, str) and (match := _DESCRIPTOR.match(kind)):
            rank = match[2].count(",") + 1
            signature[name] = (f"*{match[1]}", *["i32"] * rank, *["i64"] * rank)
            parts = [f"{name}[{i + 1}]" for i in range(2 * rank - 1)] + ["1"]
            shape = ", ".join(parts[:rank])
            strides = ", ".join(parts[rank:])
            made = f"_tl.make_tensor_descriptor({name}[0], [{shape}], [{strides}], {match[2]})"
            kernel.body.insert(0, ast.parse(f"{name} = {made}").body[0])
    return ast.unparse(tree)


def pack(specialised: Specialised) -> SerialisedKernel:
    source, _ = specialised.source()
    packer = _Packer()
    packer.function(source.fn)
    constexprs = {path: packer.value(value, set()) for path, value in source.constants.items()}
    kernel, *helpers = (packer.functions[i] for i in range(len(packer.functions)))
    signature = dict(source.signature)
    scope = {**kernel.scope, "_tl": ("named", ("triton.language", ""))}
    kernel = SerialisedFunction(_open_descriptors(kernel.source, signature), scope, True)
    attributes = {path: value for path, value in source.attrs.items() if value}
    given = {"num_warps": DEFAULT_WARPS} | specialised.options
    options = {name: given[name] for name in _OPTIONS if name in given}
    return SerialisedKernel((kernel, *helpers), signature, constexprs, attributes, options)
