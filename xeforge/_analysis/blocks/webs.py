"""A web is every place that one block pointer may reach. It is rewritten whole, or not at all."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from functools import cached_property

from xeforge._analysis.blocks.forms import BlockCall, Checked
from xeforge._analysis.blocks.routines import Definition, Invocation, Routine

Place = tuple[Routine, ast.expr | ast.stmt]


@dataclass(frozen=True)
class BlockAxis:
    size: ast.expr
    stride: ast.expr
    offset: ast.expr
    width: ast.expr


@dataclass(frozen=True)
class Make:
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
    routine: Routine
    form: BlockCall
    pointer: ast.Name
    checked: Checked


@dataclass(frozen=True)
class Handover:
    invocation: Invocation
    parameter: str
    argument: ast.Name


@dataclass(eq=False)
class Web:
    definitions: list[Definition] = field(default_factory=list)
    foreign: list[Definition] = field(default_factory=list)
    """Those of them that hold something else, such as None or plain pointers in another branch."""
    uses: list[tuple[Routine, ast.Name]] = field(default_factory=list)
    calls: list[Place] = field(default_factory=list)
    """Each call that makes one, readable or not."""
    makes: list[Make] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    accesses: list[BlockAccess] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    returned: list[tuple[Routine, ast.expr]] = field(default_factory=list)
    """What each `return` of a helper has in the pointer's place."""
    received: list[tuple[Routine, ast.Name]] = field(default_factory=list)
    """The names that take such a result."""
    element_types: list[tuple[Routine, ast.Attribute, ast.Name]] = field(default_factory=list)
    """Spellings of `p.dtype.element_ty` that hold only for a block pointer."""
    discarded: list[tuple[Routine, ast.stmt]] = field(default_factory=list)
    loose: list[tuple[Routine, ast.expr]] = field(default_factory=list)
    """Expressions whose statement must first be put in a plainer form."""
    problem: str = ""

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    @cached_property
    def routines(self) -> set[Routine]:
        places = (*self.uses, *self.calls, *self.returned)
        return {each.routine for each in self.definitions} | {place[0] for place in places}

    @property
    def is_handed_on(self) -> bool:
        return bool(self.handovers or self.returned or any(not m.steps for m in self.moves))

    @property
    def edited(self) -> list[Place]:
        """The places that a rewrite may change."""
        found: list[Place] = [*self.calls, *self.returned, *self.received, *self.discarded]
        found += [(each.target.routine, each.source) for each in self.moves]
        found += [(each.invocation.caller, each.argument) for each in self.handovers]
        found += [(routine, node) for routine, node, _ in self.element_types]
        for each in self.accesses:
            axes = each.form.given.get("boundary_check")
            arms = [axes.body, axes.orelse] if isinstance(axes, ast.IfExp) else []
            found += [(each.routine, node) for node in (each.form.call, *arms)]
        assigned = (d for d in self.foreign if self.is_handed_on and isinstance(d.node, ast.Name))
        return found + [(each.routine, each.statement) for each in assigned]
