"""Which statements of a running function may have given a variable its value."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from types import CodeType

from xeforge._backends import FAMILIES

Span = tuple[tuple[int, int], tuple[int, int]]
"""The line and column at which a piece of source starts, and those at which it ends."""
Function = ast.FunctionDef | ast.AsyncFunctionDef
_LAYOUT = {
    *("shape", "size", "stride", "ndim", "dim", "numel", "dtype", "device"),
    *(f"is_{family}" for family in FAMILIES),
    *("is_contiguous", "requires_grad", "element_size", "data_ptr"),
}
"""What these say of a tensor or an array does not depend on its values."""
_STORING = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put"}
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def span_of(node: ast.AST) -> Span:
    fields = vars(node)
    return (fields["lineno"], fields["col_offset"]), (
        fields["end_lineno"],
        fields["end_col_offset"],
    )


def is_inside(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def read_by(node: ast.AST) -> tuple[set[str], set[str]]:
    """The variables and the attributes on whose values an expression depends."""
    names = set[str]()
    attributes = set[str]()
    left = [node]
    while left:
        match each := left.pop():
            case ast.Attribute(attr=name) if name in _LAYOUT:
                continue
            case ast.Attribute(attr=name, ctx=ast.Load()):
                attributes.add(name)
            case ast.Name(id=name, ctx=ast.Load()):
                names.add(name)
        left += ast.iter_child_nodes(each)
    return names, attributes


def _targets(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(id=name):
            yield name
        case ast.Attribute(attr=name):
            yield f".{name}"
        case ast.Subscript(value=inner) | ast.Starred(value=inner):
            yield from _targets(inner)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from _targets(part)


def written_by(statement: ast.stmt) -> set[str]:
    """The variables that a statement binds or changes, and its attributes, each after a dot."""
    targets: list[ast.expr] = []
    match statement:
        case ast.Assign():
            targets = statement.targets
        case ast.AugAssign() | ast.AnnAssign() | ast.For():
            targets = [statement.target]
        case ast.Expr(ast.Call(ast.Attribute(value=owner, attr=method))) if method in _STORING:
            targets = [owner]
        case ast.If(test=test) | ast.While(test=test) | ast.Assert(test=test):
            targets = [each.target for each in ast.walk(test) if isinstance(each, ast.NamedExpr)]
    return {name for target in targets for name in _targets(target)}


class Source:
    """The statements of one function or module."""

    def __init__(self, scope: ast.AST) -> None:
        self.scope = scope
        self._parents: dict[ast.stmt, ast.AST] = {}
        self._blocks: dict[ast.stmt, list[ast.stmt]] = {}
        self._collect(scope)
        self.statements = sorted(self._parents, key=span_of)
        self.results = [
            each
            for each in self.statements
            if isinstance(each, ast.Return)
            or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Yield | ast.YieldFrom))
        ]
        given = ast.walk(scope.args) if isinstance(scope, Function) else ()
        self.parameters = {each.arg for each in given if isinstance(each, ast.arg)}

    def _collect(self, parent: ast.AST) -> None:
        holders = [parent, *getattr(parent, "handlers", ()), *getattr(parent, "cases", ())]
        for holder in holders:
            for block in (getattr(holder, name, None) for name in ("body", "orelse", "finalbody")):
                for statement in block if isinstance(block, list) else ():
                    self._parents[statement] = parent
                    self._blocks[statement] = block or []
                    if not isinstance(statement, Function | ast.ClassDef):
                        self._collect(statement)

    def _around(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        while (parent := self._parents[statement]) is not self.scope:
            assert isinstance(parent, ast.stmt)
            yield (statement := parent)

    def expression_at(self, span: Span) -> ast.AST | None:
        found = (each for each in ast.walk(self.scope) if isinstance(each, ast.expr))
        return next((each for each in found if span_of(each) == span), None)

    def call_at(self, span: Span) -> ast.Call | None:
        """Python may place a method's call later than it starts, so only its end is compared."""
        found = (each for each in ast.walk(self.scope) if isinstance(each, ast.Call))
        return next((each for each in found if span_of(each)[1] == span[1]), None)

    @staticmethod
    def inputs(statement: ast.stmt, name: str) -> list[ast.AST]:
        """The parts whose values it stores under a name, or returns."""
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = zip(targets, values, strict=True)
                return [value for target, value in pairs if name in _targets(target)]
        if isinstance(statement, ast.For):
            return [statement.iter]
        if isinstance(statement, ast.If | ast.While | ast.Assert):
            return [statement.test]
        return [statement]

    @staticmethod
    def replaces(statement: ast.stmt) -> bool:
        """Whether it gives its variables values that owe nothing to their earlier ones."""
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            return False
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        parts = (part for target in targets for part in ast.walk(target))
        is_whole = not any(isinstance(part, ast.Subscript | ast.Attribute) for part in parts)
        return is_whole and written_by(statement).isdisjoint(read_by(statement.value)[0])

    def conditions(self, statement: ast.stmt) -> Iterator[tuple[ast.stmt, ast.expr]]:
        """The branches that decide whether it runs, each with its test."""
        for outer in self._around(statement):
            if isinstance(outer, ast.If | ast.While):
                yield outer, outer.test

    def writers(self, name: str, use: ast.AST) -> tuple[list[ast.stmt], bool]:
        """Those that may reach a use, and whether one of them surely replaced what was there."""
        holding = [each for each in self.statements if is_inside(span_of(use), span_of(each))]
        writers = [each for each in self.statements if name in written_by(each)]
        if not holding:
            return writers, False
        start = span_of(holding[-1])[0]
        sure = [
            each
            for each in writers
            if self.replaces(each)
            and span_of(each)[1] <= start
            and any(self._blocks[each] is self._blocks[outer] for outer in holding)
        ]
        first = span_of(sure[-1])[0] if sure else (0, 0)
        loops = [span_of(each) for each in holding if isinstance(each, _LOOPS)]
        end = max([start, *(span[1] for span in loops if span[0] > first)])
        return [each for each in writers if first <= span_of(each)[0] <= end], bool(sure)

    def arguments(self, site: ast.Call, name: str) -> list[ast.expr]:
        """Those of a call of this function that may have become the parameter."""
        assert isinstance(self.scope, Function)
        if named := [each.value for each in site.keywords if each.arg == name]:
            return named
        order = [each.arg for each in (*self.scope.args.posonlyargs, *self.scope.args.args)]
        owner = order.pop(0) if order[:1] in (["self"], ["cls"]) else None
        if name == owner:
            return [site.func]
        is_plain = not any(isinstance(each, ast.Starred) for each in site.args)
        if name in order and is_plain and all(each.arg for each in site.keywords):
            return site.args[order.index(name) :][:1]
        return [*site.args, *(each.value for each in site.keywords)]


@cache
def _tree(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None


@cache
def _source(file: str, name: str, line: int) -> Source | None:
    tree = _tree(file)
    if tree is None:
        return None
    if name == "<module>":
        return Source(tree)
    for node in (each for each in ast.walk(tree) if isinstance(each, Function)):
        lines = (node.lineno, *(each.lineno for each in node.decorator_list))
        if node.name == name and line in lines:
            return Source(node)
    return None


def source_of(code: CodeType) -> Source | None:
    """None for a lambda or a comprehension, and where the file cannot be read."""
    return _source(code.co_filename, code.co_name, code.co_firstlineno)
