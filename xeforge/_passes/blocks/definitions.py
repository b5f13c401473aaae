"""The statements that replace the making, advancing and copying of a block pointer."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Mapping

from xeforge._analysis.blocks.forms import is_none
from xeforge._analysis.blocks.webs import BlockAxis, Make, Move
from xeforge._analysis.effects import is_pure
from xeforge._analysis.index import bound, loaded, loaded_by
from xeforge._analysis.language import number
from xeforge._passes.blocks.layout import Companion, Layout
from xeforge._passes.blocks.signs import Signs
from xeforge._passes.blocks.spelling import Speller, conjunction

UNUSED = "0"
"""Stands for a companion that a value has no need of. Unlike None, it can be set in a loop."""
_Indices = dict[Hashable, set[str]]
"""The index vectors that still hold, each with the names that it was computed from."""


def _along(index: str, axis: int, rank: int) -> str:
    places = (":" if each == axis else "None" for each in range(rank))
    return f"{index}[{', '.join(places)}]" if rank > 1 else index


class Definitions:
    def __init__(
        self, speller: Speller, signs: Signs, makes: Mapping[ast.stmt, tuple[Layout, Make]]
    ) -> None:
        self._speller = speller
        self._signs = signs
        self._makes = makes
        self.lines: dict[ast.stmt, list[str]] = {}
        self._walk(speller.routine.function.body, {})

    def _walk(self, statements: list[ast.stmt], indices: _Indices) -> None:
        for statement in statements:
            if statement in self._makes:
                self.lines[statement] = self._make(*self._makes[statement], indices)
            before = dict(indices)
            changed = bound(statement)
            for key in [key for key, names in indices.items() if names & changed]:
                del indices[key]
            for block in (getattr(statement, name, []) for name in ("body", "orelse")):
                self._walk(block, dict(before if isinstance(statement, ast.If) else indices))

    def _assign(self, make: Make, name: str, terms: list[str], operator: str = "+") -> str:
        speller = self._speller
        if make.guard is None:
            return speller.assignment(f"{name} =", terms, operator, make.target.statement)
        value = f" {operator} ".join(terms)
        test = speller.text(make.guard.test)
        test = f"({test})" if isinstance(make.guard.test, ast.IfExp) else test
        arms = ("None", value) if is_none(make.guard.body) else (value, "None")
        parts = [arms[0], f"if {test}", f"else {arms[1]}"]
        return speller.assignment(f"{name} =", parts, "", make.target.statement)

    def _index(self, make: Make, axis: BlockAxis, indices: _Indices, lines: list[str]) -> str:
        speller = self._speller
        key: Hashable = (ast.unparse(axis.offset), ast.unparse(axis.width))
        if key in indices:
            return speller.names.index(key, axis)
        name = speller.names.index((key, make.guard) if make.guard else key, axis)
        terms = [speller.operand(axis.offset, "+")] * (number(axis.offset) != 0)
        tl = speller.editor.tl
        terms.append(f"{tl('arange')}(0, {speller.text(axis.width)}).to({tl('int64')})")
        lines.append(self._assign(make, name, terms))
        if not make.guard and is_pure(speller.routine.module, axis.offset):
            indices[key] = loaded_by((axis.offset, axis.width))
        return name

    def _companion(self, make: Make, companion: Companion, indices: list[str]) -> list[str]:
        speller = self._speller
        axes = [a for a in companion.axes if a < len(make.axes)]
        if not axes:
            return [UNUSED]
        if companion.kind == "offs":
            return [indices[axes[0]]]
        if companion.kind != "mask":
            return [speller.wide(getattr(make.axes[axes[0]], companion.kind))]
        tests = []
        for axis in axes:
            tests += [f"{indices[axis]} >= 0"] * (
                not self._signs.is_natural(make.axes[axis].offset)
            )
            tests += [f"{indices[axis]} < {speller.operand(make.axes[axis].size, '+')}"]
        return conjunction(tests)

    def _make(self, layout: Layout, make: Make, known: _Indices) -> list[str]:
        speller = self._speller
        lines = list[str]()
        target = make.target.name
        indices = [
            _along(self._index(make, axis, known, lines), position, len(make.axes))
            for position, axis in enumerate(make.axes)
        ]
        terms = [speller.operand(make.base, "+")] + [
            index if number(axis.stride) == 1 else f"{index} * {speller.operand(axis.stride)}"
            for index, axis in zip(indices, make.axes, strict=True)
        ]
        pointer = self._assign(make, speller.names.pointer(layout.web, target), terms)
        companions = [
            self._assign(
                make,
                speller.names.companion(layout.web, target, each),
                self._companion(make, each, indices),
                "&",
            )
            for each in layout.companions
        ]
        read = loaded_by(node for axis in make.axes for node in (axis.size, axis.stride))
        is_last = target in read | (loaded(make.guard.test) if make.guard else set())
        return lines + ([*companions, pointer] if is_last else [pointer, *companions])


def _distance(speller: Speller, layout: Layout, move: Move, axis: int) -> str:
    """In elements, and in 64 bits wherever there is a product."""
    step = move.steps[axis]
    stride = layout.strides[axis]
    if stride is None:
        name = speller.names.companion(layout.web, move.source.id, Companion("stride", (axis,)))
        return name if number(step) == 1 else f"{speller.operand(step, '*')} * {name}"
    if number(stride) == 1 or number(step) == 1:
        return speller.operand(step if number(stride) == 1 else stride, "*")
    return f"{speller.wide(step)} * {speller.operand(stride)}"


def moved(speller: Speller, layout: Layout, move: Move) -> list[str]:
    names = speller.names
    web = layout.web
    axes = [axis for axis, step in enumerate(move.steps) if number(step) != 0]

    def update(target: str, source: str, terms: list[str]) -> list[str]:
        # Two narrow terms are added to the pointer one by one, since their sum could overflow.
        if target == source and len(terms) == 1:
            is_bracketed = terms[0] in (f"({speller.text(step)})" for step in move.steps)
            return [f"{target} += {terms[0][1:-1] if is_bracketed else terms[0]}"]
        line = speller.assignment(f"{target} =", [source, *terms], "+", move.target.statement)
        return [line] * (target != source or bool(terms))

    pair = (move.target.name, move.source.id)
    distances = [_distance(speller, layout, move, axis) for axis in axes]
    pointer = update(names.pointer(web, pair[0]), names.pointer(web, pair[1]), distances)
    companions = []
    for each in layout.companions:
        is_moved = each.kind == "offs" and each.axes[0] in axes
        terms = [speller.operand(move.steps[each.axes[0]], "*")] if is_moved else []
        target, source = (names.companion(web, name, each) for name in pair)
        companions += update(target, source, terms)
    is_last = move.target.name in loaded_by(move.steps)
    return (companions + pointer if is_last else pointer + companions) or ["pass"]
