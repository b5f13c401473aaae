"""Triton's front end and compiler, driven for a named GPU with no driver involved."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import triton
from triton._C.libtriton import ir as mlir
from triton._C.libtriton import passes
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.jit import create_function_from_signature

from xeforge._compat import block_pointers, fingerprint, ir, wrappers
from xeforge._compat.ir import Lowered
from xeforge._core.evidence import ValueType
from xeforge._core.shipment import Spirv, builtins_in
from xeforge._core.target import Target
from xeforge._core.vendors import INTEL_OPTIONS

VERSION: str = triton.__version__
HAS_BLOCK_POINTERS = wrappers.has_block_pointers()

_LIBRARY = os.path.dirname(triton.__file__) + os.sep


_lowering: list[Lowered] = []


def _type_of(value: Any) -> ValueType | None:
    if isinstance(value, triton.language.tensor):
        scalar = value.type.scalar
        name = f"*{scalar.element_ty}" if scalar.is_ptr() else str(scalar)
        return ValueType(name, tuple(int(size) for size in value.shape))
    value = value.value if isinstance(value, triton.language.constexpr) else value
    element = {bool: "int1", int: "int32", float: "fp32"}.get(type(value))
    return ValueType(element, (), constant=True) if element else None


def _patch_code_generator() -> None:
    call = CodeGenerator.call_Function
    visit = CodeGenerator.visit

    def call_function(self: Any, node: Any, fn: Any, args: list[Any], kws: dict[str, Any]) -> Any:
        if _lowering or not HAS_BLOCK_POINTERS:
            replacement = block_pointers.substitute(fn, args, kws)
            if _lowering and replacement is not fn:
                _lowering[-1].block_pointers.add((self.file_name, self.begin_line + node.lineno))
            fn = replacement
        return call(self, node, fn, args, kws)

    def visit_node(self: Any, node: Any) -> Any:
        if _lowering:
            if isinstance(node, ast.IfExp):
                node.body.__dict__["arm"] = "then"
                node.orelse.__dict__["arm"] = "else"
            if hasattr(node, "lineno") and (isinstance(node, ast.stmt) or hasattr(node, "arm")):
                place = (self.file_name, self.begin_line + node.lineno, getattr(node, "arm", ""))
                _lowering[-1].visited.add(place)
        result = visit(self, node)
        is_placed = isinstance(node, ast.expr) and getattr(node, "end_lineno", None)
        if _lowering and is_placed and (found := _type_of(result)):
            first = self.begin_line + node.lineno
            last = self.begin_line + node.end_lineno
            span = (first, node.col_offset, last, node.end_col_offset)
            _lowering[-1].types.setdefault((self.file_name, span), set()).add(found)
        return result

    CodeGenerator.call_Function = call_function
    CodeGenerator.visit = visit_node


block_pointers.provide_names()
fingerprint.keep_in_cache()
_patch_code_generator()


def nvidia_target(target: Target) -> Any:
    # The IR is the same for every vendor, so NVIDIA's front end also serves Intel's GPUs.
    return GPUTarget("cuda", target.arch or 90, 32)


def cuobjdump() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


@cache
def _intel_options() -> frozenset[str]:
    """Those that NVIDIA's front end would refuse. An installed Intel backend may know of more."""
    if "intel" not in backends:
        return INTEL_OPTIONS
    intel, nvidia = (
        sys.modules[backends[name].compiler.__module__] for name in ("intel", "nvidia")
    )
    own = intel.XPUOptions.__dataclass_fields__.keys() - nvidia.CUDAOptions.__dataclass_fields__
    return INTEL_OPTIONS.union(own)


def compile_for_intel(
    kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any], target: Target
) -> Spirv:
    """With the user's own Triton, for the attached GPU, which it does not touch."""
    compiled = Specialised(kernel, arguments, options, target, on_intel=True).compile()
    facts = compiled.metadata
    code = compiled.asm
    width = getattr(facts, "threads_per_warp", None) or facts.warp_size
    return Spirv(
        facts.name, code["spv"], facts.num_warps, width, facts.shared, builtins_in(code["llir"])
    )


@contextmanager
def _collecting() -> Iterator[Lowered]:
    _lowering.append(Lowered())
    try:
        yield _lowering[-1]
    finally:
        _lowering.pop()


class Specialised:
    """A kernel with its arguments, specialised exactly as a launch on `target` would be."""

    def __init__(
        self,
        kernel: Any,
        arguments: Mapping[str, Any],
        options: Mapping[str, Any],
        target: Target,
        *,
        on_intel: bool = False,
    ) -> None:
        """With `on_intel`, the backend is Intel's own. Otherwise NVIDIA's serves any target."""
        self._kernel = kernel
        self._target = (
            GPUTarget("xpu", target.driver_facts, 32) if on_intel else nvidia_target(target)
        )
        states = kernel.__dict__.setdefault("_xeforge", {})
        self._state = states.setdefault("intel" if on_intel else self._target, {})
        if not self._state:
            backend = make_backend(self._target)
            binder = create_function_from_signature(kernel.signature, kernel.params, backend)
            self._state.update(backend=backend, binder=binder, elsewhere={})
        self.options = dict(options)
        self.compiled_elsewhere: dict[str, Any] = self._state["elsewhere"]
        """By `key`, for another compiler to keep what it made of this kernel."""
        foreign = _intel_options() if target.family == "xpu" and not on_intel else frozenset()
        self._options = {name: value for name, value in options.items() if name not in foreign}
        self._bound, self._kinds, _ = self._state["binder"](**arguments)

    def key(self) -> str:
        return repr((self._kinds, self.options))

    def source(self, **extra: Any) -> tuple[Any, Any]:
        """Triton's `ASTSource`, and the backend's options."""
        given = {"debug": bool(self._kernel.debug), **self._options, **extra}
        options, signature, constexprs, attributes = self._kernel._pack_args(
            self._state["backend"], given, self._bound, self._kinds, given
        )
        return ASTSource(self._kernel, signature, constexprs, attributes), options

    def compile(self) -> Any:
        """Triton's `CompiledKernel`."""
        source, options = self.source()
        return triton.compile(source, target=self._target, options=options.__dict__)

    def lower(self) -> Lowered:
        # Alignment changes the machine code only, and the warp count only where it is asked for.
        kinds = [
            kind if kind[0] == "constexpr" or isinstance(kind[0], tuple) else kind[0]
            for kind in self._kinds
        ]
        asks = "num_warps(" in self._kernel.src or "num_threads(" in self._kernel.src
        key = repr((kinds, sorted(self._options), asks and self._options.get("num_warps")))
        if key not in self._state:
            self._state[key] = self._lower()
        lowered: Lowered = self._state[key]
        return lowered

    def _module(self, source: Any, options: Any, context: Any) -> Any:
        backend = self._state["backend"]
        mlir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        return source.make_ir(self._target, options, functions, backend.get_module_map(), context)

    def on_chip_memory(self) -> tuple[int, int]:
        """On NVIDIA: the bytes of shared memory, and the columns of tensor memory.

        It stops before LLVM and ptxas, which take minutes over a kernel that is far too large.
        """
        from triton._C.libtriton import nvidia
        from triton.backends.nvidia.compiler import get_ptx_version_from_options

        source, options = self.source()
        backend = self._state["backend"]
        context = mlir.context()
        arch = self._target.arch
        module = backend.make_ttir(self._module(source, options, context), {}, options, arch)
        module = backend.make_ttgir(module, {}, options, arch)
        manager = mlir.pass_manager(context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.convert.add_scf_to_cf(manager)
        ptx_version = get_ptx_version_from_options(options, arch)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, arch, ptx_version)
        nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
        manager.run(module, "allocate")
        shared, columns = map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size"))
        return shared or 0, columns or 0

    def _lower(self) -> Lowered:
        source, options = self.source(sanitize_overflow=False)
        context = mlir.context()
        with _collecting() as lowered:
            module = self._module(source, options, context)
        # MLIR prints an invalid module in its generic form, which is the same in every version.
        # An attribute without a dialect prefix makes it invalid.
        module.set_attr("generic", mlir.builder(context).get_bool_attr(True))
        lowered.body = ir.parse(module.str(), _LIBRARY)
        return lowered

    def _flat(self) -> Iterator[tuple[str, str, Any]]:
        def parts(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
            if isinstance(kind, tuple):
                for item_kind, item in zip(kind, value, strict=True):
                    yield from parts(name, item_kind, item)
            elif kind.startswith("tensordesc"):
                yield name, kind, value
                yield from ((name, "i32", size) for size in value.shape)
                yield from ((name, "i64", stride) for stride in value.strides)
            elif kind != "constexpr":
                yield name, kind, value

        for (name, value), kind in zip(self._bound.items(), self._kinds, strict=True):
            yield from parts(name, kind[0], value)

    def runtime_arguments(self) -> list[tuple[str, Any]]:
        """The names and values that the lowered kernel takes, in its order."""
        return [(name, value) for name, _, value in self._flat()]

    def typed_arguments(self) -> list[tuple[str, Any]]:
        """The same values with their types, such as `i32` or `*fp16`. A descriptor is its base."""
        return [
            ("*", value.base) if kind.startswith("tensordesc") else (kind, value)
            for _, kind, value in self._flat()
        ]
