"""Data flow inside one function, by name and without regard to order."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from xeforge._analysis.index import Module, Scope, bound, loaded, own_nodes, parameters


@dataclass(frozen=True)
class Binding:
    statement: ast.AST
    value: ast.expr | None
    """The expression that the name then equals, if the statement is that plain."""


def pairs(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif (
        isinstance(target, ast.Tuple)
        and isinstance(value, ast.Tuple)
        and len(target.elts) == len(value.elts)
    ):
        for inner_target, inner_value in zip(target.elts, value.elts, strict=True):
            yield from pairs(inner_target, inner_value)
    else:
        yield from ((name, None) for name in bound(target))


class Flow:
    def __init__(self, module: Module, scope: Scope) -> None:
        self.module = module
        self.scope = scope
        self.parameters = (
            [p.arg for p in parameters(scope)] if isinstance(scope, ast.FunctionDef) else []
        )
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        self.statements = {node for node in own_nodes(scope) if isinstance(node, ast.stmt)}
        for node in own_nodes(scope):
            for name, value in self._binds(node):
                self.bindings[name].append(Binding(node, value))

    def _binds(self, node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    yield from pairs(target, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield from pairs(target, value)
            case ast.AugAssign(target) | ast.For(target) | ast.NamedExpr(target):
                yield from pairs(target, None)
            case ast.withitem(_, ast.expr() as target):
                yield from pairs(target, None)
            case ast.FunctionDef() | ast.ClassDef() | ast.alias():
                yield from ((name, None) for name in bound(node))

    def only(self, name: str) -> Binding | None:
        """The one binding of a local name, if it has just one."""
        found = self.bindings.get(name, [])
        return found[0] if len(found) == 1 and name not in self.parameters else None

    def resolve(self, node: ast.expr) -> ast.expr:
        """The expression behind a name that is assigned once, or the node itself."""
        seen = set()
        while isinstance(node, ast.Name) and node.id not in seen:
            seen.add(node.id)
            binding = self.only(node.id)
            if binding is None or binding.value is None:
                break
            node = binding.value
        return node

    def inputs(self, binding: Binding) -> ast.AST:
        statement = binding.statement
        return (
            binding.value
            or getattr(statement, "iter", None)
            or getattr(statement, "value", statement)
        )

    def behind(self, node: ast.AST, *, through_loads: bool = True) -> list[ast.AST]:
        """Every node that the value of `node` may be computed from, its own included."""
        nodes = [node]
        seen = set()
        for current in nodes:
            if isinstance(current, ast.Name) and current.id not in seen:
                seen.add(current.id)
                nodes += [self.inputs(binding) for binding in self.bindings.get(current.id, [])]
            elif isinstance(current, ast.Attribute) and current.attr == "dtype":
                continue  # A tile's type says nothing about its values.
            elif through_loads or self.module.builtin(current) != "load":
                nodes += ast.iter_child_nodes(current)
        return nodes

    def names_behind(self, node: ast.AST, *, through_loads: bool = True) -> set[str]:
        return {
            n.id for n in self.behind(node, through_loads=through_loads) if isinstance(n, ast.Name)
        }

    @cached_property
    def _reads(self) -> dict[str, list[ast.Name]]:
        def within(node: ast.AST) -> Iterator[ast.Name]:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                yield node
            free = loaded(node) if isinstance(node, ast.FunctionDef | ast.Lambda) else None
            for child in ast.iter_child_nodes(node):
                yield from (each for each in within(child) if free is None or each.id in free)

        found = defaultdict(list)
        for read in (read for statement in self.scope.body for read in within(statement)):
            found[read.id].append(read)
        return found

    def uses(self, name: str) -> list[ast.Name]:
        """Where the scope's `name` is read, in nested functions too."""
        return list(self._reads.get(name, ()))

    def reaching(self, use: ast.Name) -> Binding | None:
        """The binding that a use reads, if that is certain."""
        statement = self.module.statement(use)
        bindings = self.bindings.get(use.id, [])
        node: ast.AST = statement
        while node is not self.scope:
            parent = self.module.parents[node]
            block = next(b for _, b in ast.iter_fields(parent) if isinstance(b, list) and node in b)
            for earlier in reversed(block[: block.index(node)]):
                if use.id in bound(earlier):
                    return next((b for b in bindings if b.statement is earlier), None)
            if isinstance(parent, ast.For | ast.While) and use.id in bound(parent):
                return None
            node = parent
        return None

    def program_axis(self, node: ast.AST) -> int | None:
        """The axis, if the node is a call of `tl.program_id`."""
        if isinstance(node, ast.Call) and self.module.builtin(node) == "program_id":
            match [*node.args, *(keyword.value for keyword in node.keywords)]:
                case [ast.Constant(int(axis))]:
                    return axis
        return None

    def unused_name(self, wish: str) -> str:
        taken = {n.id for n in ast.walk(self.scope) if isinstance(n, ast.Name)} | set(
            self.parameters
        )
        while wish in taken:
            wish += "_"
        return wish
