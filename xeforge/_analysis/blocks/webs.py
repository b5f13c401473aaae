"""A web is all the definitions and uses of one block pointer. It is rewritten whole or not."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from xeforge._analysis.blocks.forms import MAKE, BlockCall, Checked, form_of
from xeforge._analysis.blocks.routines import Definition, Invocation, Program, Routine

Place = tuple[Routine, ast.expr | ast.stmt]


@dataclass(frozen=True)
class BlockAxis:
    """The expressions that `make_block_ptr` is given for one axis."""

    size: ast.expr
    stride: ast.expr
    offset: ast.expr
    width: ast.expr


@dataclass(frozen=True)
class Make:
    """An assignment of a new block pointer."""

    target: Definition
    base: ast.expr
    axes: tuple[BlockAxis, ...]
    guard: ast.IfExp | None
    """As in `p = tl.make_block_ptr(...) if HAS_BIAS else None`."""

    @property
    def widths(self) -> tuple[str, ...]:
        return tuple(ast.unparse(axis.width) for axis in self.axes)


@dataclass(frozen=True)
class Move:
    """An advance, or with no steps a copy."""

    target: Definition
    source: ast.Name
    steps: tuple[ast.expr, ...] = ()


@dataclass(frozen=True)
class BlockAccess:
    """A load or a store with a boundary check."""

    routine: Routine
    form: BlockCall
    pointer: ast.Name
    checked: Checked


@dataclass(frozen=True)
class PassedPointer:
    """A block pointer that is passed to a helper."""

    invocation: Invocation
    parameter: str
    argument: ast.Name


@dataclass(eq=False)
class Web:
    """Everything that is done with one block pointer, and why it must stay, if it must."""

    definitions: list[Definition] = field(default_factory=list)
    others: list[Definition] = field(default_factory=list)
    """Those of them that hold something else, such as None or plain pointers in another branch."""
    uses: list[tuple[Routine, ast.Name]] = field(default_factory=list)
    calls: list[Place] = field(default_factory=list)
    """Each call that makes one, readable or not."""
    makes: list[Make] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    accesses: list[BlockAccess] = field(default_factory=list)
    passed: list[PassedPointer] = field(default_factory=list)
    returned: list[tuple[Routine, ast.expr]] = field(default_factory=list)
    """What each `return` of a helper has in the pointer's place."""
    received: list[tuple[Routine, ast.Name]] = field(default_factory=list)
    """The names that take such a result."""
    element_types: list[tuple[Routine, ast.Attribute, ast.Name]] = field(default_factory=list)
    """Spellings of `p.dtype.element_ty` that hold only for a block pointer."""
    discarded: list[tuple[Routine, ast.stmt]] = field(default_factory=list)
    nested: list[tuple[Routine, ast.expr]] = field(default_factory=list)
    """Expressions whose statement must first be put in a plainer form."""
    problem: str = ""

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    @cached_property
    def routines(self) -> set[Routine]:
        places = (*self.uses, *self.calls, *self.returned)
        return {each.routine for each in self.definitions} | {place[0] for place in places}

    @property
    def is_passed_on(self) -> bool:
        return bool(self.passed or self.returned or any(not m.steps for m in self.moves))

    @property
    def edited(self) -> list[Place]:
        """The places that a rewrite may change."""
        found: list[Place] = [*self.calls, *self.returned, *self.received, *self.discarded]
        found += [(each.target.routine, each.source) for each in self.moves]
        found += [(each.invocation.caller, each.argument) for each in self.passed]
        found += [(routine, node) for routine, node, _ in self.element_types]
        for each in self.accesses:
            axes = each.form.given.get("boundary_check")
            arms = [axes.body, axes.orelse] if isinstance(axes, ast.IfExp) else []
            found += [(each.routine, node) for node in (each.form.call, *arms)]
        assigned = (d for d in self.others if self.is_passed_on and isinstance(d.node, ast.Name))
        return found + [(each.routine, each.statement) for each in assigned]


Slot = tuple[Routine, int | None]
"""A helper's result, or one item of it."""
_Transfer = tuple[Definition | Slot, Routine, ast.expr | None, int | None]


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
    """Groups the names, parameters and results that may hold the same block pointer."""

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

    def _flows(self, routine: Routine) -> Iterator[_Transfer]:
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
        """The definitions and calls behind an expression, if it may be a block pointer."""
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
