"""Block pointers as masked pointer arithmetic, for any version of Triton's front end.

Triton 3.9 removed them, and earlier versions each lower them in their own way. This gives them
one meaning everywhere: addresses in 64 bits, and a mask on the dimensions that are checked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.language import core

_HINTS = ("cache_modifier", "eviction_policy", "volatile")


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _items(value: Any) -> list[Any]:
    value = _plain(value)
    if value is None:
        return []
    return [_plain(v) for v in (value if isinstance(value, tuple | list | tl.tuple) else [value])]


def _refuse_mask(*values: Any) -> None:
    if any(_plain(value) is not None for value in values):
        raise ValueError("a block pointer takes neither `mask` nor `other`")


def _as_int64(values: Any, semantic: Any) -> list[Any]:
    return [semantic.cast(semantic.to_tensor(value), tl.int64) for value in _items(values)]


class _BlockPointerType(core.base_type):  # type: ignore[misc]
    def __init__(self, parts: Sequence[Any], block: tuple[int, ...]) -> None:
        self.parts = list(parts)
        self.block = block
        self.element_ty = self.parts[0].element_ty

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BlockPointerType) and self.mangle() == other.mangle()

    def __hash__(self) -> int:
        return hash(self.mangle())

    def mangle(self) -> str:
        return f"B{self.parts[0].mangle()}_{'_'.join(map(str, self.block))}B"

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        for part in self.parts:
            part._flatten_ir_types(builder, out)

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple[_BlockPointer, int]:
        parts = [tl.tensor(handles[cursor + i], part) for i, part in enumerate(self.parts)]
        return _BlockPointer(parts, self.block), cursor + len(parts)


class _BlockPointer(core.base_value):  # type: ignore[misc]
    """`parts` are the base, then the shape, the strides and the offsets."""

    def __init__(self, parts: list[Any], block: tuple[int, ...]) -> None:
        self.parts = parts
        self.block = block
        self.type = _BlockPointerType([part.type for part in parts], block)
        self.dtype = parts[0].dtype

    def _flatten_ir(self, handles: list[Any]) -> None:
        handles.extend(part.handle for part in self.parts)

    def _set_name(self, builder: Any, name: str) -> None:
        """The parts stay unnamed in the IR."""

    def _tile(self, boundary_check: Any, semantic: Any) -> tuple[Any, Any]:
        rank = len(self.block)
        pointers = self.parts[0]
        mask = None
        for axis, width in enumerate(self.block):
            size, stride, start = self.parts[1 + axis :: rank]
            index = semantic.add(start, semantic.cast(semantic.arange(0, width), tl.int64), False)
            for other in range(rank):
                if other != axis:
                    index = semantic.expand_dims(index, other)
            pointers = semantic.add(pointers, semantic.mul(index, stride, False), False)
            if axis in _items(boundary_check):
                inside = semantic.and_(
                    semantic.greater_equal(index, semantic.to_tensor(0)),
                    semantic.less_than(index, size),
                )
                mask = inside if mask is None else semantic.and_(mask, inside)
        return pointers, mask

    def advance(self, offsets: Any, _semantic: Any = None) -> _BlockPointer:
        rank = len(self.block)
        steps = zip(self.parts[-rank:], _as_int64(offsets, _semantic), strict=True)
        moved = [_semantic.add(start, step, False) for start, step in steps]
        return _BlockPointer(self.parts[:-rank] + moved, self.block)

    def load(
        self,
        mask: Any = None,
        other: Any = None,
        boundary_check: Any = (),
        padding_option: Any = "",
        *listed: Any,
        _semantic: Any = None,
        **hints: Any,
    ) -> Any:
        _refuse_mask(mask, other)
        pointers, mask = self._tile(boundary_check, _semantic)
        # Triton calls the default padding undefined, but gives zeros, and most code counts on it.
        other = float("nan") if _plain(padding_option) == "nan" else 0.0
        hints |= zip(_HINTS, listed, strict=False)
        return tl.load(
            pointers, mask, None if mask is None else other, **hints, _semantic=_semantic
        )

    def store(
        self,
        value: Any,
        mask: Any = None,
        boundary_check: Any = (),
        *listed: Any,
        _semantic: Any = None,
        **hints: Any,
    ) -> Any:
        _refuse_mask(mask)
        pointers, mask = self._tile(boundary_check, _semantic)
        hints |= zip(_HINTS, listed, strict=False)
        return tl.store(pointers, value, mask, **hints, _semantic=_semantic)


@core.builtin  # type: ignore[untyped-decorator]
def _make_block_ptr(
    base: Any,
    shape: Any,
    strides: Any,
    offsets: Any,
    block_shape: Any,
    order: Any,
    _semantic: Any = None,
) -> _BlockPointer:
    block = tuple(_items(block_shape))
    if any(len(_items(part)) != len(block) for part in (shape, strides, offsets, order)):
        raise ValueError("shape, strides, offsets, block_shape and order differ in length")
    parts = [part for group in (shape, strides, offsets) for part in _as_int64(group, _semantic)]
    return _BlockPointer([base, *parts], block)


def provide_names() -> None:
    """Puts back the names that a Triton without block pointers no longer exports."""
    for name in ("make_block_ptr", "advance"):
        if not hasattr(tl, name):
            setattr(tl, name, getattr(core, name))


def substitute(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """What to call in place of a builtin. A block pointer is taken out of the arguments."""
    if function is getattr(tl, "make_block_ptr", None):
        return _make_block_ptr
    for name, keyword in (("load", "pointer"), ("store", "pointer"), ("advance", "base")):
        if function is getattr(tl, name, None):
            pointer = args[0] if args else kwargs.get(keyword)
            if isinstance(pointer, _BlockPointer):
                if args:
                    del args[0]
                else:
                    del kwargs[keyword]
                return getattr(pointer, name)
            # Plain pointers took these too, if they were empty.
            for option in ("boundary_check", "padding_option"):
                if option in kwargs and _items(kwargs[option]) in ([], [""]):
                    del kwargs[option]
    return function
