"""The compiled functions of some files, with their definitions and the calls among them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module, defaults, own_nodes
from xeforge._analysis.syntax import has_starred

Resolver = Callable[[str, str], tuple[str, str] | None]
"""From a file and a dotted name as it is written there, to another file and its function."""


@dataclass(eq=False)
class Definition:
    """A binding of a parameter or a variable, with the routine that it is in."""

    routine: Routine
    name: str
    node: ast.Name | ast.arg
    statement: ast.stmt
    value: ast.expr | None = None
    position: int | None = None
    """The item of `value` that it takes, if that is unpacked."""


class Routine:
    """A kernel or a helper, with the definitions that reach each read of a name."""

    def __init__(self, path: str, module: Module, name: str, function: ast.FunctionDef) -> None:
        self.path = path
        self.module = module
        self.name = name
        self.function = function
        self.flow = flow = Flow(module, function)
        self.nodes = list(own_nodes(function))
        self.parameters = {n: Definition(self, n, p, function) for n, p in flow.parameters.items()}
        self.definitions: dict[ast.AST, Definition] = {d.node: d for d in self.parameters.values()}
        bindings = {each.node: each for own in flow.bindings.values() for each in own}
        for node in self.nodes:
            if isinstance(node, ast.Name) and (each := bindings.get(node)):
                statement = module.statement(node)
                # `p = q = value` cannot be rewritten for one of its names.
                value = None if len(getattr(statement, "targets", ())) > 1 else each.source
                made = Definition(self, each.name, node, statement, value, each.position)
                self.definitions[node] = made

    def reaching(self, node: ast.AST) -> list[Definition]:
        """The definitions that a read of a name may see. A global has none."""
        origins = self.flow.of[node].origins if node in self.flow.of else []
        nodes = (each.node for each in map(self.flow.binding_of, origins) if each)
        return [self.definitions[each] for each in nodes if each in self.definitions]

    @cached_property
    def returns(self) -> list[ast.Return]:
        return [node for node in self.nodes if isinstance(node, ast.Return)]

    @cached_property
    def by_value(self) -> dict[ast.AST, Definition]:
        return {d.value: d for d in self.definitions.values() if d.value and d.position is None}


@dataclass(frozen=True)
class Invocation:
    """One call of a helper by a kernel or another helper."""

    caller: Routine
    call: ast.Call
    callee: Routine

    @cached_property
    def arguments(self) -> dict[str, ast.expr]:
        """The arguments by parameter. There are none if the call or the function unpacks any."""
        call = self.call
        if self.callee.function.args.vararg or has_starred(call.args):
            return {}
        given = dict(zip(self.callee.parameters, call.args, strict=False))
        given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        return given if given.keys() <= self.callee.parameters.keys() else {}


class Program:
    """The compiled functions of some files, and their call graph."""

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
                is_named = routine.module.dotted(call.func) and not routine.module.builtin(call)
                if not is_named or routine.reaching(call.func):  # A local hides a function.
                    continue
                name = ast.unparse(call.func)
                found = named.get((routine.path, name)) or named[resolve(routine.path, name)]
                if len(found) == 1:
                    self.invocations[call] = Invocation(routine, call, found[0])
                    self.callers[found[0]].append(self.invocations[call])

    def helper_of(self, module: Module, call: ast.Call) -> tuple[Module, ast.FunctionDef] | None:
        found = self.invocations.get(call)
        return (found.callee.module, found.callee.function) if found else None

    def sources(self, definition: Definition) -> list[tuple[Routine, ast.expr | None]]:
        """The expressions that it is set to, by its statement or by callers. None is unknown."""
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
