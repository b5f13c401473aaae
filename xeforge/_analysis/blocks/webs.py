"""A web is all the definitions and uses of one block pointer. It is rewritten whole or not.

The tracer sorts every appearance of a block pointer into its web, and says what must stay.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from xeforge._analysis.blocks import forms
from xeforge._analysis.blocks.forms import MAKE, BlockCall, Checked, Unreadable, form_of, is_none
from xeforge._analysis.blocks.routines import Definition, Invocation, Program, Routine
from xeforge._analysis.effects import is_pure
from xeforge._analysis.index import defaults
from xeforge._analysis.syntax import start_of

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
        self.webs: dict[Hashable, Web] = defaultdict(Web)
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
        return self.webs[self._leader(key)]

    def is_joined(self, key: Hashable) -> bool:
        return key in self._leaders


_ELEMENT_TYPES = {
    f"{first}.element_ty{last}"
    for first in ("type", "dtype", "type.scalar")
    for last in ("", ".element_ty", ".scalar")
}


def _guard(routine: Routine, node: ast.AST) -> ast.IfExp | None:
    """The conditional around a call whose other arm is None, if a name takes its value."""
    parent = routine.module.parents[node]
    if not isinstance(parent, ast.IfExp) or not is_pure(routine.module, parent.test):
        return None
    has_none = is_none(parent.body) or is_none(parent.orelse)
    return parent if has_none and _target(routine, parent) else None


def _target(routine: Routine, node: ast.AST) -> Definition | None:
    """The name that a whole statement sets to this."""
    found = routine.by_value.get(node)
    return found if found and getattr(found.statement, "value", None) is node else None


def _check_not_rewritten(invocation: Invocation, parameter: str) -> None:
    """A helper that was rewritten without this caller no longer shows which axes it checks."""
    for name, default in defaults(invocation.callee.function).items():
        stem = re.fullmatch(r"(\w+)_(mask|offs|size|stride)[\d_]*", name)
        if stem and stem[1] in parameter and is_none(default) and name not in invocation.arguments:
            raise Unreadable(f"`{invocation.callee.function.name}` expects `{name}` along with it")


class Tracer:
    """Visits each use of a block pointer, and records it in its web or refuses the web."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.aliases = Aliases(program)
        self._advances: list[tuple[Web, Definition, ast.Name, BlockCall]] = []

    def _is_mixed(self, web: Web) -> bool:
        """Whether it may hold plain pointers too, which are then used in branches of their own."""
        for each in web.definitions:
            is_unpacked = each.position is not None
            sources = [(each.routine, each.value)] if is_unpacked else self.program.sources(each)
            for routine, node in sources:
                if not is_none(node) and not self.aliases.keys(routine, node, each.position):
                    return True
        return False

    def _make(self, web: Web, target: Definition, form: BlockCall, guard: ast.IfExp | None) -> None:
        routine = target.routine
        if (rank := forms.rank_of(self.program, routine, form)) is None:
            raise Unreadable("its number of axes is not known")
        names = ("shape", "strides", "offsets", "block_shape")
        groups = [forms.items(self.program, routine, form.given[name], rank) for name in names]
        web.makes.append(Make(target, form.given["base"], tuple(map(BlockAxis, *groups)), guard))

    def _produced(self, web: Web, routine: Routine, form: BlockCall) -> None:
        call = form.call
        if form.name == MAKE:
            web.calls.append((routine, call))
        if not form.is_complete or set(form.given) != set(forms.PARAMETERS[form.name]):
            raise Unreadable(f"the arguments of `{form.name}` are not all written out")
        guard = _guard(routine, call) if form.name == MAKE else None
        target = _target(routine, guard or call)
        parent = routine.module.parents[call]
        # The tile's shape must stay a constant, which it would not in a variable.
        values = (node for name, node in form.given.items() if name not in ("block_shape", "order"))
        parts = [part for node in values for part in getattr(node, "elts", [node])]
        if not target and not isinstance(parent, ast.Expr):
            web.nested.append((routine, call))
        elif moved := [part for part in parts if not forms.can_be_copied(routine.module, part)]:
            web.nested.append((routine, min(moved, key=start_of)))
        elif isinstance(parent, ast.Expr):
            web.discarded.append((routine, parent))
        elif target and form.name == MAKE:
            self._make(web, target, form, guard)
        elif target and isinstance(form.pointer, ast.Name):
            self._advances.append((web, target, form.pointer, form))
        elif not self.aliases.keys(routine, form.pointer):
            raise Unreadable(f"`{ast.unparse(form.given['base'])}` cannot be followed")

    def _advance(self, web: Web, target: Definition, source: ast.Name, form: BlockCall) -> None:
        ranks = {len(make.axes) for make in web.makes}
        rank = forms.rank_of(self.program, target.routine, form)
        if rank is None and len(ranks) != 1:
            raise Unreadable("its number of axes is not known")
        steps = forms.items(self.program, target.routine, form.given["offsets"], rank or min(ranks))
        web.moves.append(Move(target, source, tuple(steps)))

    def _accessed(self, web: Web, routine: Routine, node: ast.Name, form: BlockCall) -> None:
        if not form.is_complete:
            raise Unreadable(f"the arguments of `{form.name}` are not all written out")
        if form.is_method:
            if not form.needs_block and self._is_mixed(web):
                raise Unreadable(f"`{node.id}.{form.name}` may be a descriptor's")
            web.nested.append((routine, form.call))
        elif form.needs_block:
            if not all(is_none(form.given[n]) for n in ("mask", "other") if n in form.given):
                raise Unreadable(f"one `{form.name}` has both a mask and a boundary check")
            axes = forms.checked(self.program, routine, form.given.get("boundary_check"))
            web.accesses.append(BlockAccess(routine, form, node, axes))

    def _attribute(self, web: Web, routine: Routine, node: ast.Name) -> None:
        chain = []
        whole: ast.AST = node
        while isinstance(outer := routine.module.parents[whole], ast.Attribute):
            chain.append(outer)
            whole = outer
        spelled = {".".join(a.attr for a in chain[: n + 1]): chain[n] for n in range(len(chain))}
        known = [text for text in spelled if text in _ELEMENT_TYPES]
        if chain[-1].attr in ("shape", "numel") or not (known or list(spelled) == ["dtype"]):
            raise Unreadable(f"`{ast.unparse(whole)}` has no twin in a tile of pointers")
        if known and known[-1] != "dtype.element_ty":
            web.element_types.append((routine, spelled[known[-1]], node))

    def _used(self, web: Web, routine: Routine, node: ast.Name) -> None:
        parents = routine.module.parents
        parent = parents[node]
        call = parents[parent] if isinstance(parent, ast.keyword | ast.Attribute) else parent
        form = form_of(routine.module, call)
        invocation = self.program.invocations.get(call)
        given = {value: name for name, value in invocation.arguments.items()} if invocation else {}
        is_arm = isinstance(parent, ast.IfExp) and node is not parent.test
        web.uses.append((routine, node))
        if form and form.pointer is node and form.name != MAKE:
            if form.name != "advance":
                self._accessed(web, routine, node, form)
        elif isinstance(parent, ast.Attribute):
            self._attribute(web, routine, node)
        elif target := _target(routine, node):
            web.moves.append(Move(target, node))
        elif node in routine.by_value or is_arm:
            web.nested.append((routine, node))
        elif invocation and node in given:
            _check_not_rewritten(invocation, given[node])
            web.passed.append(PassedPointer(invocation, given[node], node))
        elif isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot):
            pass
        elif isinstance(parent, ast.Tuple | ast.List):
            if not isinstance(parents[parent], ast.Return):
                raise Unreadable(f"`{node.id}` is kept in a tuple")
        elif isinstance(call, ast.Call) and not routine.module.builtin(call):
            name = ast.unparse(call.func)
            raise Unreadable(f"it is passed to `{name}`, which cannot be changed along with it")
        elif not isinstance(parent, ast.Return) and not self._is_mixed(web):
            raise Unreadable(f"`{ast.unparse(parent).splitlines()[0]}` is not understood")

    def _result(self, routine: Routine, position: int | None) -> None:
        """Records a returned block pointer, which each `return` and each caller must pass on."""
        web = self.aliases.web((routine, position))
        name = routine.function.name
        for statement in routine.returns:
            value = statement.value
            if value and position is None:
                web.returned.append((routine, value))
            elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) > (position or 0):
                web.returned.append((routine, value.elts[position or 0]))
            elif value and length(self.program, value):
                web.nested.append((routine, value))
            else:
                web.refuse(f"`{name}` returns it only at times")
        callers = self.program.callers[routine]
        own = sum(each.caller.module is routine.module for each in callers)
        if not callers or routine.module.mentions[name] > own:
            web.refuse(f"`{name}` returns it to callers that cannot be changed along with it")
        for each in callers:
            caller = each.caller
            parent = caller.module.parents[each.call]
            takers = [
                d.node
                for d in caller.definitions.values()
                if d.value is each.call is getattr(d.statement, "value", None)
                if d.position == position and isinstance(d.node, ast.Name)
            ]
            web.received += [(caller, node) for node in takers]
            if isinstance(parent, ast.AnnAssign) and position is None:
                web.refuse(f"the result of `{name}` has an annotation")
            if takers or isinstance(parent, ast.Expr):
                continue
            if position is not None and isinstance(parent, ast.Assign | ast.AnnAssign):
                web.refuse(f"the result of `{name}` is kept in a tuple")
            else:
                web.nested.append((caller, each.call))

    def _routine(self, routine: Routine) -> None:
        for node in routine.nodes:
            keys = self.aliases.keys(routine, node) if isinstance(node, ast.Name | ast.Call) else []
            if not keys:
                continue
            web = self.aliases.web(keys[0])
            try:
                if isinstance(node, ast.Name):
                    self._used(web, routine, node)
                elif form := form_of(routine.module, node):
                    self._produced(web, routine, form)
            except Unreadable as error:
                web.refuse(str(error))
        lengths = (length(self.program, each.value) for each in routine.returns)
        for position in (None, *range(max(lengths, default=0))):
            if (routine, position) in self.aliases.known:
                self._result(routine, position)

    def trace(self) -> list[Web]:
        for routine in self.program.routines:
            for each in filter(self.aliases.is_joined, routine.definitions.values()):
                web = self.aliases.web(each)
                web.definitions.append(each)
                if each not in self.aliases.known:
                    web.others.append(each)
        for routine in self.program.routines:
            self._routine(routine)
        for web, target, source, form in self._advances:
            try:
                self._advance(web, target, source, form)
            except Unreadable as error:
                web.refuse(str(error))
        for web in self.aliases.webs.values():
            if not web.calls:
                web.refuse("it is made in code that cannot be changed along with this")
        return list(self.aliases.webs.values())
