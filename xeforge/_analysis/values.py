"""Data flow inside one function, in order: which assignment each read of a name sees."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from xeforge._analysis.flow import pairs
from xeforge._analysis.index import Module, bound, bound_by
from xeforge._analysis.language import builtin, number
from xeforge._analysis.nesting import block_of

Loop = ast.For | ast.While


@dataclass(eq=False)
class Value:
    """What a name holds between two assignments."""

    name: str
    statement: ast.stmt | None = None
    """None for a parameter or a global."""
    expression: ast.expr | None = None
    """What it equals, if its statement is that plain. `a += b` counts as `a = a + b`."""
    merged: list[Value] = field(default_factory=list)
    """Where paths join: what it may be. Around a loop, the value from before comes first."""
    readers: list[ast.Name] = field(default_factory=list)
    joins: list[Value] = field(default_factory=list)
    """The values that it is merged into."""


class Values:
    def __init__(self, module: Module, function: ast.FunctionDef) -> None:
        self.module = module
        self.function = function
        self.of: dict[ast.AST, Value] = {}
        """By each read of a name."""
        self.made: dict[ast.AST, list[Value]] = {}
        """By statement. A loop makes its variable and the values that it carries into a trip."""
        self.updates: dict[ast.AST, ast.AugAssign] = {}
        """The `a + b` that stands for each `a += b`."""
        self._outer: dict[str, Value] = {}
        self._before: dict[ast.AST, dict[str, Value]] = {}
        self._keys: dict[tuple[object, ...], int] = {}
        self._block(function.body, {})

    def _seen(self, name: str, state: Mapping[str, Value]) -> Value:
        return state.get(name) or self._outer.setdefault(name, Value(name))

    def _read(self, node: ast.AST, state: Mapping[str, Value]) -> None:
        for inner in ast.walk(node):
            is_update = isinstance(node, ast.AugAssign) and inner is node.target
            if isinstance(inner, ast.Name) and (isinstance(inner.ctx, ast.Load) or is_update):
                self.of[inner] = self._seen(inner.id, state)
                self.of[inner].readers.append(inner)

    def _join(self, joined: Value, *values: Value) -> Value:
        for value in values:
            joined.merged.append(value)
            value.joins.append(joined)
        return joined

    def _assigned(self, statement: ast.stmt) -> Iterator[tuple[str, ast.expr | None]]:
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    yield from pairs(target, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield from pairs(target, value)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                whole = ast.copy_location(ast.BinOp(target, op, value), statement)
                self.updates[whole] = statement
                yield name, whole
            case _:
                yield from ((name, None) for name in bound(statement))

    def _loop(self, loop: Loop, state: dict[str, Value]) -> dict[str, Value]:
        inside = {name: Value(name, loop) for name in sorted(bound(loop))}
        carried = {name: inside[name] for name in sorted(bound_by(loop.body))}
        self.made[loop] = list(inside.values())
        if isinstance(loop, ast.For):
            self._read(loop.iter, state)
            carried = {n: v for n, v in carried.items() if n not in bound(loop.target)}
        else:
            self._read(loop.test, state | inside)
        end = self._block([*loop.body, *loop.orelse], state | inside)
        for name, value in carried.items():
            self._join(value, self._seen(name, state), end[name])
        after = {n: self._join(Value(n, loop), self._seen(n, state), end[n]) for n in inside}
        return state | after

    def _block(self, statements: list[ast.stmt], state: dict[str, Value]) -> dict[str, Value]:
        for statement in statements:
            self._before[statement] = state
            if isinstance(statement, ast.For | ast.While):
                state = self._loop(statement, state)
            elif isinstance(statement, ast.If):
                self._read(statement.test, state)
                arms = self._block(statement.body, state), self._block(statement.orelse, state)
                state = state | {
                    name: self._join(Value(name, statement), *(self._seen(name, a) for a in arms))
                    for name in bound(statement)
                }
            elif isinstance(statement, ast.With):
                for item in statement.items:
                    self._read(item, state)
                named = {name: Value(name, statement) for name in bound_by(statement.items)}
                state = self._block(statement.body, state | named)
            else:
                is_compound = isinstance(statement, ast.Try | ast.Match)
                made = {n: Value(n, statement, each) for n, each in self._assigned(statement)}
                self._read(statement, state | made if is_compound else state)
                self.made[statement] = list(made.values())
                state = state | made
        return state

    def at(self, statement: ast.AST, name: str) -> Value:
        """What a name holds just before a statement."""
        return self._seen(name, self._before.get(statement, {}))

    def holds_at(self, node: ast.AST, statement: ast.AST) -> bool:
        """Whether the node's names would mean the same just before this statement."""
        return all(self.at(statement, n.id) is self.of[n] for n in self.names(node))

    def names(self, node: ast.AST) -> list[ast.Name]:
        return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n in self.of]

    def resolve(self, node: ast.expr) -> ast.expr:
        """The expression behind a name, or the node itself."""
        while node in self.of and (expression := self.of[node].expression) is not None:
            node = expression
        return node

    def parent(self, node: ast.AST) -> ast.AST:
        return self.updates.get(node) or self.module.parents[node]

    def statement(self, node: ast.AST) -> ast.stmt:
        return self.updates.get(node) or self.module.statement(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """What holds the node, innermost first, short of the function."""
        while (node := self.parent(node)) is not self.function:
            yield node

    def loops(self, node: ast.AST) -> list[Loop]:
        """Those whose every trip may run the node, innermost first."""
        statement = self.statement(node)
        found = [each for each in self.around(statement) if isinstance(each, Loop)]
        return [statement, *found] if isinstance(statement, ast.While) else found

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        return block_of(self.module, statement)

    def _inputs(self, value: Value) -> list[ast.AST]:
        made = value.statement
        own = getattr(made, "iter", None) or getattr(made, "value", None)
        return [] if value.merged else list(filter(None, [value.expression or own]))

    def behind(self, node: ast.AST, *, through_loads: bool = True) -> list[ast.AST]:
        """Every node that the value of `node` may be computed from, its own included."""
        nodes = [node]
        seen = set()
        for current in nodes:
            if current in self.of:
                values = [self.of[current]]
                for value in values:
                    if value not in seen:
                        seen.add(value)
                        values += value.merged
                        nodes += self._inputs(value)
            elif through_loads or self.module.builtin(current) != "load":
                nodes += ast.iter_child_nodes(current)
        return nodes

    def readers(self, value: Value) -> list[ast.Name]:
        """Every read that may see the value."""
        values = [value]
        for each in values:
            values += [joined for joined in each.joins if joined not in values]
        return [reader for each in values for reader in each.readers]

    def ahead(self, node: ast.AST) -> list[ast.AST]:
        """Every expression and statement that the value of `node` may flow into."""
        nodes = [node]
        seen = {node}
        for current in nodes:
            if isinstance(current, ast.stmt):
                found: list[ast.AST] = [
                    reader for each in self.made.get(current, ()) for reader in self.readers(each)
                ]
            else:
                found = [self.parent(current)]
            nodes += [each for each in found if each not in seen]
            seen.update(found)
        return nodes[1:]

    def varies(self, node: ast.AST, loop: ast.AST) -> bool:
        """Whether the node reads a name that the loop assigns."""
        made = (self.of[name].statement for name in self.names(node))
        return any(each is loop or (each and loop in self.around(each)) for each in made)

    def key(
        self, node: ast.AST, aliases: Mapping[Value, Value] | None = None, *, loads: bool = False
    ) -> int:
        """Equal for expressions that have one value. With `loads`, if memory has not changed."""
        known: dict[ast.AST, int] = {}

        def parts(node: ast.AST) -> tuple[object, ...]:
            if value := self.of.get(node):
                own = value.expression
                is_pure = own and (loads or not any(map(self.may_read_memory, ast.walk(own))))
                return parts(own) if own and is_pure else ((aliases or {}).get(value, value),)
            if (literal := number(node)) is not None:
                return (repr(literal),)
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult | ast.BitAnd):
                sides = (parts(node.left), parts(node.right))
                flat = [s[1:] if s[0] is type(node.op) else [intern(s)] for s in sides]
                return (type(node.op), *sorted(map(hash, (*flat[0], *flat[1]))))
            if found := builtin(self.module, node):
                return (found.name, *sorted((n, key(each)) for n, each in found.given.items()))
            plain = [getattr(node, name, None) for name in ("attr", "arg", "id")]
            plain += [repr(node.value)] if isinstance(node, ast.Constant) else []
            return (type(node).__name__, *plain, *map(key, ast.iter_child_nodes(node)))

        def intern(found: tuple[object, ...]) -> int:
            return self._keys.setdefault(found, len(self._keys))

        def key(node: ast.AST) -> int:
            if node not in known:
                known[node] = intern(parts(node))
            return known[node]

        return key(node)

    def same(self, one: ast.AST, other: ast.AST) -> bool:
        return self.key(one) == self.key(other)

    def may_read_memory(self, node: ast.AST) -> bool:
        """A helper may, too."""
        if not isinstance(node, ast.Call):
            return False
        found = builtin(self.module, node)
        return found is None or found.name.startswith(("load", "atomic_", "inline_asm"))


values_of = lru_cache(maxsize=256)(Values)
"""Shared, since every rule asks about the same functions."""
