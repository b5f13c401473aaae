"""Finds the names, parameters and results that may hold a block pointer, and joins them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterator

from xeforge._analysis.blocks.forms import MAKE, form_of
from xeforge._analysis.blocks.routines import Definition, Program, Routine
from xeforge._analysis.blocks.webs import Web

Slot = tuple[Routine, int | None]
"""A helper's result, or one item of it."""


def length(program: Program, node: ast.AST | None, seen: tuple[Routine, ...] = ()) -> int:
    """How many items it has, if it is a tuple or a helper's call that returns one."""
    if isinstance(node, ast.Tuple | ast.List):
        return len(node.elts)
    if isinstance(node, ast.IfExp):
        return max(length(program, arm, seen) for arm in (node.body, node.orelse))
    found = program.invocations.get(node) if node else None
    if found is None or found.callee in seen:
        return 0
    results = (each.value for each in found.callee.returns)
    return max((length(program, each, (*seen, found.callee)) for each in results), default=0)


class Aliases:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.known: set[Definition | Slot] = set()
        self._leaders: dict[Hashable, Hashable] = {}
        self._webs: dict[Hashable, Web] = defaultdict(Web)
        flows = [flow for routine in program.routines for flow in self._flows(routine)]
        while fresh := {flow[0] for flow in flows if self.keys(*flow[1:])} - self.known:
            self.known |= fresh
        for key, own, value, position in flows:
            self._join([key, *found] if (found := self.keys(own, value, position)) else [])
        for routine in program.routines:
            for node in routine.nodes:
                self._join(self.keys(routine, node))
                if (form := form_of(routine.module, node)) and form.name == "advance":
                    self._join([node, *self.keys(routine, form.pointer)])

    def _flows(
        self, routine: Routine
    ) -> Iterator[tuple[Definition | Slot, Routine, ast.expr | None, int | None]]:
        for each in routine.definitions.values():
            if each.position is not None:
                yield each, routine, each.value, each.position
            else:
                yield from ((each, own, node, None) for own, node in self.program.sources(each))
        for statement in routine.returns:
            yield (routine, None), routine, statement.value, None
            for position in range(length(self.program, statement.value)):
                yield (routine, position), routine, statement.value, position

    def keys(
        self, routine: Routine, node: ast.AST | None, position: int | None = None
    ) -> list[Hashable]:
        """All that an expression may be, if it may be a block pointer. Otherwise nothing."""
        match node:
            case ast.IfExp(_, body, orelse):
                return self.keys(routine, body, position) + self.keys(routine, orelse, position)
            case ast.Tuple(parts) | ast.List(parts) if position is not None:
                return self.keys(routine, parts[position]) if position < len(parts) else []
            case ast.Name() if position is None:
                found = routine.reaching(node)
                return [] if self.known.isdisjoint(found) else list(found)
            case ast.Call() if invocation := self.program.invocations.get(node):
                slot = (invocation.callee, position)
                return [slot] if slot in self.known else []
            case ast.Call() if position is None and (form := form_of(routine.module, node)):
                is_known = not form.is_method or self.keys(routine, form.pointer)
                return [node] if form.name in (MAKE, "advance") and is_known else []
        return []

    def _leader(self, key: Hashable) -> Hashable:
        while (leader := self._leaders.get(key, key)) != key:
            key = leader
        return key

    def _join(self, keys: list[Hashable]) -> None:
        for key in keys:
            self._leaders[self._leader(key)] = self._leader(keys[0])

    def web(self, key: Hashable) -> Web:
        return self._webs[self._leader(key)]

    def is_joined(self, key: Hashable) -> bool:
        return key in self._leaders

    @property
    def webs(self) -> list[Web]:
        return list(self._webs.values())
