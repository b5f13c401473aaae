"""Tells the compiler what holds for some sizes, through a heuristic that tests each call's."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from functools import partial

from xeforge._rewrite.rules import loops
from xeforge._rewrite.rules.coalescing import axis_of
from xeforge._rewrite.rules.kernel_edits import add_heuristics, at_top, is_passed, takes_heuristics
from xeforge._rewrite.subject import Match, Subject
from xeforge._source.addresses import Addresses
from xeforge._source.edits import Editor
from xeforge._source.index import constexprs
from xeforge._source.language import number
from xeforge._source.polynomials import ONE, Atom, Polynomial

_KNOWN_TO_TRITON = 16
Guard = tuple[str, str, bool]
"""A size and a tile, and whether the tile must divide the size or only be within it."""


def _align(subject: Subject, names: Sequence[str], factor: int, editor: Editor) -> None:
    flag = subject.fresh("ALIGN")
    given = ", ".join(f"args[{editor.quote(name)}]" for name in names)
    add_heuristics(
        subject, editor, {flag: (f"{editor.require('math.gcd')}({factor}, {given})", "1")}
    )
    lines = [f"{name} = {name} // {flag} * {flag}" for name in names]
    comment = (
        f"# These change nothing, but show the compiler a multiple of {flag}, for wider loads."
    )
    at_top(subject, editor, "\n".join([comment, *lines]))


def align_sizes(subject: Subject) -> Iterator[Match]:
    if not takes_heuristics(subject):
        return
    scalars, lines = subject.occasion.views[0].scalars, subject.occasion.lines
    narrow = [
        access.node
        for access in subject.effects.accesses
        if any(access.node.lineno <= line <= (access.node.end_lineno or 0) for line in lines)
    ]
    behind = (n for node in narrow for n in subject.values.behind(node) if isinstance(n, ast.expr))
    used = set(map(subject.parameter, behind)) - {
        *constexprs(subject.function),
        *subject.flow.bindings,
    }
    names = [
        name
        for name in subject.parameters
        if name in used and is_passed(subject, name)
        if 1 < math.gcd(scalars.get(name, 0), _KNOWN_TO_TRITON) < _KNOWN_TO_TRITON
        # An optional tensor's stride may be None in other calls.
        if not any(isinstance(each.arguments.get(name), ast.IfExp) for each in subject.launchers)
    ]
    if names:
        factor = max(math.gcd(scalars[name], _KNOWN_TO_TRITON) for name in names)
        yield Match(narrow[0], partial(_align, subject, names, factor))


def _counts_tiles(subject: Subject, atom: Atom, size: str, tile: str, test: ast.Compare) -> bool:
    """Whether an index stays below `cdiv(size, tile)`."""
    statement = subject.values.statement(test)
    if (axis := axis_of(subject, atom, statement)) is not None:
        return bool(subject.launchers) and all(
            axis < len(each.axes)
            and each.in_kernel(each.axes[axis], "cdiv") == f"cdiv({size}, {tile})"
            for each in subject.launchers
        )
    for loop, bounds in loops.counted(subject):
        if subject.values.at(statement, atom.text) is loops.variable(subject, loop):
            given = subject.called(subject.values.resolve(bounds.stop), "cdiv").values()
            from_zero = bounds.start is None or number(bounds.start) == 0
            return from_zero and [subject.parameter(each) for each in given] == [size, tile]
    return False


def _guard(subject: Subject, addresses: Addresses, test: ast.Compare) -> Guard | None:
    """What makes a comparison of a tile's indices with a size true in every lane."""
    point = addresses.before.get(subject.values.statement(test))
    value = point and addresses.value(test, point)
    if not value or not value.is_mask or len(value.bounds) != 1:
        return None
    (bound,) = value.bounds
    indices = [atom for atom in bound.atoms if atom.is_index]
    size = Polynomial() - bound.where(lambda _, factor: factor < 0)
    names = [size.spelled(), *(atom.text for atom in indices)]
    if len(indices) != 1 or not all(is_passed(subject, name) for name in names):
        return None
    length, tile = (Polynomial.single(addresses.parameters[name]) for name in names)
    start = bound + size - Polynomial.single(indices[0])
    if size != length or len(start.terms) > 1:
        return None
    is_whole = False
    for atom in start.atoms - tile.atoms:
        own, loop = Polynomial.single(atom), addresses.loops.get(atom)
        is_whole |= (
            start == own
            and loop is not None
            and (loop.start, loop.stop, loop.step) == (Polynomial(), size, tile)
        )
        counts = start == own * tile and (loop is None or loop.step == ONE)
        is_whole |= counts and _counts_tiles(subject, atom, names[0], names[1], test)
    return (names[0], names[1], bool(start)) if is_whole or not start else None


def _holds(subject: Subject, guard: Guard) -> bool:
    """For the heaviest launch, with some config."""
    size, tile, divides = guard
    for view in subject.occasion.views[:1]:
        known = {**view.scalars, **view.constants}
        tiles = [config.get(tile) or known.get(tile) for config in view.declared]
        n = known.get(size)
        return any(n and t and (n % t == 0 if divides else n >= t) for t in tiles)
    return True


def _unmask(subject: Subject, found: dict[ast.Compare, Guard], editor: Editor) -> None:
    flags = {
        guard: subject.fresh(f"EVEN_{guard[0].upper()}") for guard in dict.fromkeys(found.values())
    }
    tests = {}
    for (size, tile, divides), flag in flags.items():
        first, second = (f"args[{editor.quote(name)}]" for name in (size, tile))
        tests[flag] = (f"{first} % {second} == 0" if divides else f"{first} >= {second}", "False")
    add_heuristics(subject, editor, tests)
    for test, guard in found.items():
        subject.replace(editor, test, f"({editor.excerpt(test)}) | {flags[guard]}")


def drop_masks(subject: Subject) -> Iterator[Match]:
    has_dot = any(subject.name_of(node) == "dot" for node in subject.nodes)
    # On Intel, descriptors do more for a dot, and are made only from plain masks.
    if not takes_heuristics(subject) or (has_dot and subject.occasion.target.block_io):
        return
    masks = (access.given["mask"] for access in subject.effects.accesses if "mask" in access.given)
    behind = {n for mask in masks for n in subject.values.behind(mask, through_loads=False)}
    addresses, found = Addresses(subject.module, subject.function), {}
    for node in subject.nodes:
        if isinstance(node, ast.Compare) and node in behind and subject.was_compiled(node):
            is_done = isinstance(getattr(subject.values.parent(node), "op", None), ast.BitOr)
            if (
                not is_done
                and (guard := _guard(subject, addresses, node))
                and _holds(subject, guard)
            ):
                found[node] = guard
    if found:
        sizes = ", ".join(dict.fromkeys(f"`{size}`" for size, _, _ in found.values()))
        yield Match(next(iter(found)), partial(_unmask, subject, found), {"sizes": sizes})
