"""Finds `if guard: return new_function(...)` in a launcher, and the code that each side runs."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module, loaded
from xeforge._analysis.syntax import closure, expression
from xeforge._core.calls import Call, Operation
from xeforge._verify import branches
from xeforge._verify.branches import Branch
from xeforge._verify.guarded import conditions
from xeforge._verify.guarded.conditions import Arguments
from xeforge._verify.guarded.guarantee import Guarantee
from xeforge._verify.guarded.lifting import Lifter

ALWAYS = "True"


def _handed_on(statement: ast.stmt) -> tuple[ast.expr | None, ast.Call] | None:
    match statement:
        case ast.If(test, [ast.Return(ast.Call(ast.Name()) as call)], []):
            return test, call
        case ast.Return(ast.Call(ast.Name()) as call):
            return None, call
    return None


@dataclass(frozen=True, eq=False)
class FastPath:
    """A new function to which a launcher hands the calls that pass a guard, the recorded included.

    All of this is read from the text, so later edits of that text are verified in the same way.
    """

    module: Module
    name: str
    """The launcher's."""
    call: ast.Call
    guard: str
    """On the launcher's arguments. `ALWAYS`, if every call is handed on."""
    recorded: Sequence[Call]

    @classmethod
    def find(cls, original: Module, edited: Module, operation: Operation) -> FastPath | None:
        entry = operation.entry
        launcher = edited.functions.get(entry.function)
        if not launcher or entry.site is not None or entry.function not in original.functions:
            return None
        flow = flow_of(edited, launcher)
        for statement in launcher.body:
            if not (found := _handed_on(statement)):
                continue
            test, call = found
            name = ast.unparse(call.func)
            if name in original.functions or name not in edited.functions:
                continue
            path = cls(edited, entry.function, call, ALWAYS, operation.calls)
            is_as_given = all(flow.of[each].statement is None for each in flow.names(test or call))
            if test is None:
                return path if is_as_given else None
            if is_as_given and (lifted := path.lifter.lifted(test)) and conditions.is_plain(lifted):
                path = replace(path, guard=ast.unparse(lifted))
                if all(map(path.admits, operation.calls)):
                    return path
        return None

    @property
    def launcher(self) -> ast.FunctionDef:
        return self.module.functions[self.name]

    @property
    def function(self) -> ast.FunctionDef:
        return self.module.functions[ast.unparse(self.call.func)]

    @cached_property
    def _left_out(self) -> dict[str, object]:
        return conditions.left_out(self.launcher)

    def arguments(self, call: Call) -> Arguments:
        return Arguments(call, self._left_out)

    def admits(self, call: Call) -> bool:
        return self.arguments(call).meets(self.guard)

    @cached_property
    def functions(self) -> list[ast.FunctionDef]:
        """Those that the fast side may run."""
        return [f for f in self.module.reachable([self.function.name]) if f is not self.launcher]

    @cached_property
    def _general(self) -> list[ast.FunctionDef]:
        """Those that may run on any other call."""

        def callees(function: ast.FunctionDef) -> Iterator[ast.FunctionDef]:
            return (each for each in self.module.callees(function) if each is not self.function)

        return closure([self.launcher], callees)

    @cached_property
    def _known(self) -> Guarantee:
        return Guarantee(expression(self.guard), self.arguments(self.recorded[0]))

    @cached_property
    def lifter(self) -> Lifter:
        """For the fast side, which the launcher enters by one call alone."""
        return Lifter(self.module, self.launcher, [self.call, *self.functions], self._known)

    def lifter_in(self, original: Module) -> Lifter:
        functions = original.reachable([self.name])
        return Lifter(original, original.functions[self.name], functions, self._known)

    def is_on_fast_side(self, node: ast.AST) -> bool:
        return any(each in self.functions for each in self.module.enclosing(node))

    def marked(self, unreached: Sequence[Branch], sound: Collection[Module]) -> list[Branch]:
        """What the guard shuts off need not run, nor what is left as `sound` versions have it."""
        known = {outline for module in sound for outline in branches.all_outlines(module)}

        def is_excused(branch: Branch) -> bool:
            outer = list(self.module.enclosing(branch.node))
            is_fast = self.is_on_fast_side(branch.node)
            is_general = not is_fast or any(each in self._general for each in outer)
            if is_general and (branch.condition, branch.code) not in known:
                return False
            return not is_fast or self.lifter.never_runs(branch.node)

        return [replace(b, is_unreachable=True) if is_excused(b) else b for b in unreached]

    def own_calls(self) -> list[Call]:
        """The recorded calls, as far as it is plain what the fast side's function is given."""
        given = self.lifter.bound(self.function, self.call)
        names = {name: node.id for name, node in given.items() if isinstance(node, ast.Name)}
        return [
            replace(c, arguments={n: c.arguments[o] for n, o in names.items() if o in c.arguments})
            for c in self.recorded
        ]


def reads_only(test: ast.expr, launcher: ast.FunctionDef) -> bool:
    """Whether a lifted test can stand in the launcher as a guard."""
    own = {each.arg for each in ast.walk(launcher.args) if isinstance(each, ast.arg)}
    known = {*own, "torch", "triton", *conditions.BUILTINS}
    return conditions.is_plain(test) and loaded(test) <= known
