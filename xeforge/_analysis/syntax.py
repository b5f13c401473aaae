"""Small questions about a syntax tree, which need nothing but the nodes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


def blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements that a compound statement holds, the empty ones too."""
    own = (getattr(statement, name, None) for name in ("body", "orelse", "finalbody"))
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [*(each for each in own if each is not None), *(each.body for each in clauses)]


def closure(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that can be reached from them, breadth first."""
    found = list(roots)
    seen = set(found)
    for each in found:
        fresh = [new for new in dict.fromkeys(successors(each)) if new not in seen]
        found += fresh
        seen.update(fresh)
    return found


def body_of(function: ast.FunctionDef) -> list[ast.stmt]:
    """Its statements, without the docstring."""
    return function.body if ast.get_docstring(function) is None else function.body[1:]


def covers(node: ast.expr | ast.stmt, lines: Iterable[int]) -> bool:
    """Whether the node spans any of these lines."""
    return any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)


def calls_in(*nodes: ast.AST) -> list[ast.Call]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def factors(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Each way to read `a * b` or `a / b` as a value and a factor that scales it."""
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            return [(left, right), (right, left)]
        case ast.BinOp(left, ast.Div(), right):
            return [(left, right)]
    return []


def chained(node: ast.expr, operator: type[ast.operator]) -> list[ast.expr]:
    """The operands of a chain of one operator, or else the node itself."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, operator):
        return [*chained(node.left, operator), *chained(node.right, operator)]
    return [node]


def conjuncts(node: ast.expr) -> list[ast.expr]:
    return chained(node, ast.BitAnd)


def addends(node: ast.expr) -> list[ast.expr]:
    return chained(node, ast.Add)


def steering(node: ast.AST) -> ast.expr | None:
    """The test of a branch or a `while`, or what a `for` goes through."""
    return getattr(node, "test", None) or getattr(node, "iter", None)


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def substituted(text: str, names: Mapping[str, str]) -> str:
    """Replaces names in an expression, with parentheses only where they are needed."""

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return expression(names[node.id]) if node.id in names else node

    return ast.unparse(Substitution().visit(expression(text)))


def keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def has_starred(items: Iterable[ast.AST]) -> bool:
    return any(isinstance(each, ast.Starred) for each in items)


def start_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def first_line(node: ast.stmt) -> int:
    """Where a statement starts, with its decorators."""
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def lines_of(statements: Iterable[ast.stmt]) -> set[int]:
    return {n for each in statements for n in range(first_line(each), (each.end_lineno or 0) + 1)}


def unpack(
    target: ast.expr, value: ast.expr | None, position: int | None = None
) -> Iterator[tuple[ast.Name, ast.expr | None, int | None]]:
    """Each name in an assignment's target, its expression, and which item of that it takes."""
    if isinstance(target, ast.Name):
        yield target, value, position
    elif isinstance(target, ast.Starred):
        yield from unpack(target.value, None)
    targets = getattr(target, "elts", [])
    values = value.elts if isinstance(value, ast.Tuple | ast.List) and position is None else []
    for place, item in enumerate(targets):
        if len(values) == len(targets) and not has_starred(values):
            yield from unpack(item, values[place])
        else:
            yield from unpack(item, value if position is None else None, place)


def code_of(function: ast.FunctionDef) -> str:
    """What two functions share if they differ only in name, docstring, comments and layout."""
    return "\n".join(map(ast.dump, (*function.decorator_list, function.args, *body_of(function))))


def and_operands(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return [each for value in test.values for each in and_operands(value)]
    return [test]
