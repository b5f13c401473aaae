"""Reads a load or store by pointer arithmetic as a tile of a matrix: base, shape and strides."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass

from xeforge._analysis.addresses import Addresses, AddressValue, Point
from xeforge._analysis.polynomials import ONE, Atom, Polynomial, Product

_PARAMETERS = {"load": ("pointer", "mask", "other"), "store": ("pointer", "value", "mask")}
_HINTS = ("cache_modifier", "eviction_policy")


@dataclass(frozen=True)
class Axis:
    tile: str
    stride: Polynomial
    start: Polynomial
    size: Polynomial
    """Zero if the tile itself is the whole axis."""
    rounded: bool = False
    """Whether no mask cuts the last tile short, so that the axis ends with that tile."""
    wraps: bool = False
    """Whether indices beyond the size wrap round, where others are masked."""


@dataclass(frozen=True)
class TileAccess:
    call: ast.Call
    statement: ast.stmt
    pointer: Atom
    offset: Polynomial
    """From the pointer to the matrix's first element."""
    axes: tuple[Axis, Axis]
    wide: bool
    stored: ast.expr | None


def _floors(bounds: frozenset[Polynomial]) -> frozenset[Polynomial]:
    """Those that hold an index from below, as `rows >= 0` does."""
    return frozenset(
        bound
        for bound in bounds
        if any(factor < 0 and any(a.is_index for a in product) for product, factor in bound.terms)
    )


class TileReader:
    """`known` are the parameters whose values the host has before a config is chosen."""

    def __init__(
        self, addresses: Addresses, pointers: Collection[str], known: Collection[str]
    ) -> None:
        self.addresses = addresses
        self._pointers = {addresses.parameters[n] for n in pointers if n in addresses.parameters}
        self.known = {addresses.parameters[n] for n in known if n in addresses.parameters}

    def is_known(self, product: Product) -> bool:
        return self.known.issuperset(product)

    def _bounded(
        self, index: Atom, stride: Polynomial, bound: Polynomial, wraps: bool
    ) -> Axis | None:
        rest = bound - Polynomial.single(index)
        size = Polynomial() - rest.where(
            lambda product, factor: factor < 0 and self.is_known(product)
        )
        start = rest + size
        if not size or not start.is_positive or any(atom.is_index for atom in start.atoms):
            return None
        return Axis(index.text, stride, start, size, wraps=wraps)

    def _unbounded(self, index: Atom, stride: Polynomial, rest: Polynomial) -> Axis:
        """If a loop walks along it a tile at a time, the axis is as long as the loop."""
        tile = self.size_of(index.text)
        for counter, loop in self.addresses.loops.items():
            start = rest.having(counter).over(stride)
            if loop.start or not start:
                continue
            if (
                start == Polynomial.single(counter)
                and loop.step == tile
                and self.known >= loop.stop.atoms
            ):
                return Axis(index.text, stride, start, loop.stop, rounded=True)
        return Axis(index.text, stride, Polynomial(), Polynomial())

    def size_of(self, tile: str) -> Polynomial:
        return Polynomial.single(
            int(tile)
            if tile.isdigit()
            else self.addresses.parameters.get(tile, Atom(tile, ((tile, 0),)))
        )

    def _axes(
        self, address: AddressValue, masked: frozenset[Polynomial]
    ) -> tuple[list[Axis], Polynomial] | None:
        indices = sorted((a for a in address.number.atoms if a.is_index), key=lambda a: a.axis)
        if [index.axis for index in indices] != [0, 1]:
            return None
        rest = address.number.where(lambda product, _: not any(a.is_index for a in product))
        found: dict[Atom, Axis | None] = {}
        floors = _floors(masked)
        strides = {
            i: address.number.having(i).over(Polynomial.single(i)) or Polynomial() for i in indices
        }
        if not all(
            len(s.terms) == 1 and s.is_positive and self.known >= s.atoms for s in strides.values()
        ):
            return None
        for bound in (masked - floors) | address.bounds:
            own = [i for i in indices if bound.having(i) == Polynomial.single(i)]
            if len(own) != 1 or own[0] in found:
                return None
            found[own[0]] = self._bounded(own[0], strides[own[0]], bound, bound not in masked)
        axes = []
        for index in sorted(indices, key=lambda index: index not in found):
            axis = found[index] if index in found else self._unbounded(index, strides[index], rest)
            if axis is None or axis.start * axis.stride not in rest:
                return None
            rest = rest - axis.start * axis.stride
            found[index] = axis
            floors -= {Polynomial() - Polynomial.single(index) - axis.start - ONE}
        axes = [axis for index in indices if (axis := found[index])]
        return None if floors else (axes, rest)

    def read(self, call: ast.Call) -> TileAccess | None:
        module = self.addresses.module
        names = _PARAMETERS.get(module.builtin(call), ())
        statement = module.statement(call)
        given = dict(zip(names, call.args, strict=False)) | {
            str(k.arg): k.value for k in call.keywords
        }
        point: Point | None = self.addresses.before.get(statement)
        if (
            point is None
            or "pointer" not in given
            or not given.keys() <= {*names, *_HINTS}
            or len(call.args) > 3
        ):
            return None
        address = self.addresses.value(given["pointer"], point)
        mask = (
            self.addresses.value(given["mask"], point)
            if "mask" in given
            else AddressValue(is_mask=True)
        )
        pads_with_zero = getattr(given.get("other", ast.Constant(0)), "value", None) == 0
        if (
            address is None
            or mask is None
            or address.is_mask
            or not mask.is_mask
            or not pads_with_zero
        ):
            return None
        # A descriptor pads a load that starts below zero, but TMA refuses such a store.
        if "value" in given and _floors(mask.bounds):
            return None
        if (found := self._axes(address, mask.bounds)) is None:
            return None
        (first, second), rest = found
        pointers = [
            atom
            for atom in rest.atoms & self._pointers
            if rest.having(atom) == Polynomial.single(atom) * ONE
        ]
        offset = rest - Polynomial.single(pointers[0]) if len(pointers) == 1 else None
        if offset is None or not offset.is_positive:
            return None
        return TileAccess(
            call, statement, pointers[0], offset, (first, second), address.wide, given.get("value")
        )
