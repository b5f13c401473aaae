"""Which assignments each use of a name may read, and which functions call which."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from xeforge._analysis.index import Module, defaults, own_nodes, parameters

Resolver = Callable[[str, str], tuple[str, str] | None]
"""From a file and a dotted name as it is written there, to another file and its function."""


@dataclass(eq=False)
class Definition:
    routine: Routine
    name: str
    node: ast.Name | ast.arg
    statement: ast.stmt
    value: ast.expr | None = None
    position: int | None = None
    """The item of `value` that it takes, if that is unpacked."""


_State = dict[str, frozenset[Definition]]


def _joined(*states: _State | None) -> _State | None:
    """None stands for a path that has returned."""
    live = [state for state in states if state is not None]
    names = {name for state in live for name in state}
    merged = {n: frozenset().union(*(state.get(n, ()) for state in live)) for n in names}
    return merged if live else None


class Routine:
    def __init__(self, path: str, module: Module, name: str, function: ast.FunctionDef) -> None:
        self.path = path
        self.module = module
        self.name = name
        self.function = function
        self.nodes = list(own_nodes(function))
        self.definitions: dict[ast.AST, Definition] = {
            p: Definition(self, p.arg, p, function) for p in parameters(function)
        }
        self.parameters = {each.name: each for each in self.definitions.values()}
        self.reaching: dict[ast.AST, frozenset[Definition]] = defaultdict(frozenset)
        self._block(function.body, {n: frozenset({d}) for n, d in self.parameters.items()})

    def _read(self, node: ast.AST | None, state: _State) -> None:
        for each in ast.walk(node) if node else ():
            if isinstance(each, ast.Name):
                self.reaching[each] |= state.get(each.id, frozenset())

    def _bind(
        self, target: ast.expr, statement: ast.stmt, value: ast.expr | None, at: int | None = None
    ) -> _State:
        if isinstance(target, ast.Name):
            made = Definition(self, target.id, target, statement, value, at)
            return {target.id: frozenset({self.definitions.setdefault(target, made)})}
        state: _State = {}
        items = getattr(target, "elts", [])
        for position, item in enumerate(items):
            if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(items):
                state |= self._bind(item, statement, value.elts[position])
            else:
                state |= self._bind(item, statement, value if at is None else None, position)
        return state

    def _loop(self, loop: ast.For | ast.While, state: _State) -> _State:
        while True:
            self._read(loop.iter if isinstance(loop, ast.For) else loop.test, state)
            own = self._bind(loop.target, loop, None) if isinstance(loop, ast.For) else {}
            after = _joined(state, self._block(loop.body, state | own)) or state
            if after == state:
                return state
            state = after

    def _statement(self, statement: ast.stmt, state: _State) -> _State | None:
        match statement:
            case ast.If(test, body, orelse):
                self._read(test, state)
                return _joined(self._block(body, state), self._block(orelse, state))
            case ast.For() | ast.While():
                return self._loop(statement, state)
            case ast.With(items, body):
                for item in items:
                    self._read(item.context_expr, state)
                return self._block(body, state)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._read(value, state)
                return state | self._bind(target, statement, value)
            case ast.AugAssign(target):
                self._read(statement, state)
                return state | self._bind(target, statement, None)
        self._read(statement, state)
        return None if isinstance(statement, ast.Return) else state

    def _block(self, statements: list[ast.stmt], state: _State) -> _State | None:
        has_returned = False
        for statement in statements:
            after = self._statement(statement, state)
            has_returned |= after is None
            state = state if after is None else after
        return None if has_returned else state

    @cached_property
    def returns(self) -> list[ast.Return]:
        return [node for node in self.nodes if isinstance(node, ast.Return)]

    @cached_property
    def by_value(self) -> dict[ast.AST, Definition]:
        return {d.value: d for d in self.definitions.values() if d.value and d.position is None}

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        while (node := self.module.parents[node]) is not self.function:
            yield node

    def loops_around(self, node: ast.AST) -> list[ast.For | ast.While]:
        return [each for each in self.enclosing(node) if isinstance(each, ast.For | ast.While)]


@dataclass(frozen=True)
class Invocation:
    caller: Routine
    call: ast.Call
    callee: Routine

    @cached_property
    def arguments(self) -> dict[str, ast.expr]:
        """By parameter. There are none if the call or the function unpacks any."""
        call = self.call
        function = self.callee.function
        if function.args.vararg or any(isinstance(each, ast.Starred) for each in call.args):
            return {}
        given = dict(zip(self.callee.parameters, call.args, strict=False))
        given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        return given if given.keys() <= self.callee.parameters.keys() else {}


class Program:
    """The compiled functions of some files."""

    def __init__(self, modules: Mapping[str, Module], resolve: Resolver) -> None:
        self.modules = modules
        self.routines = [
            Routine(path, module, name, function)
            for path, module in modules.items()
            for name, function in module.definitions
            if function in module.jitted
            or any(module.builtin(node) == "make_block_ptr" for node in own_nodes(function))
        ]
        named: dict[tuple[str, str] | None, list[Routine]] = defaultdict(list)
        for routine in self.routines:
            named[routine.path, routine.function.name].append(routine)
        self.invocations: dict[ast.AST, Invocation] = {}
        self.callers: dict[Routine, list[Invocation]] = defaultdict(list)
        for routine in self.routines:
            for call in (node for node in routine.nodes if isinstance(node, ast.Call)):
                module = routine.module
                if module.builtin(call) or not module.dotted(call.func):
                    continue
                name = ast.unparse(call.func)
                if routine.reaching.get(call.func):
                    continue  # A local name hides the function.
                found = named.get((routine.path, name)) or named[resolve(routine.path, name)]
                if len(found) == 1:
                    self.invocations[call] = Invocation(routine, call, found[0])
                    self.callers[found[0]].append(self.invocations[call])

    def sources(self, definition: Definition) -> list[tuple[Routine, ast.expr | None]]:
        """What it is set to, by its statement or by the known callers. None is unknown."""
        routine = definition.routine
        name = definition.name
        if not isinstance(definition.node, ast.arg):
            return [(routine, definition.value if definition.position is None else None)]
        default = defaults(routine.function).get(name)
        return [
            (each.caller, each.arguments[name])
            if name in each.arguments
            else (routine, default if each.arguments else None)
            for each in self.callers[routine]
        ] or [(routine, None)]
