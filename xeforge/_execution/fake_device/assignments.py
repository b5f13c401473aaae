"""Which statements of a running function may have given a variable its value."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import cache, cached_property
from types import CodeType
from typing import cast

from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module, bound, own_nodes
from xeforge._analysis.syntax import start_of
from xeforge._backends import FAMILIES
from xeforge._core.errors import InputError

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


def span_of(node: ast.AST) -> Span:
    fields = vars(node)
    return start_of(node), (fields["end_lineno"], fields["end_col_offset"])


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


def _changed_in_place(node: ast.AST) -> set[str]:
    """The variables whose new values build on their old ones, as in `a[i] = b` or `a += b`."""
    if not isinstance(node, ast.stmt):
        return set()
    names = {name for name in written_by(node) if not name.startswith(".")}
    return names if isinstance(node, ast.AugAssign) else names - bound(node)


class Source(Flow):
    """The def-use analysis of running code, in which to change an object is to assign its name."""

    def assigned(self, node: ast.AST) -> set[str]:
        inner = own_nodes(ast.Module([node], [])) if isinstance(node, ast.stmt) else ()
        return bound(node).union(*map(_changed_in_place, inner))

    @cached_property
    def results(self) -> list[ast.stmt]:
        return [
            each
            for each in self.statements
            if isinstance(each, ast.Return)
            or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Yield | ast.YieldFrom))
        ]

    def takes(self, name: str) -> bool:
        """Whether the name is a parameter, `*args` and `**kwargs` included."""
        given = ast.walk(self.scope.args) if isinstance(self.scope, Function) else ()
        return any(isinstance(each, ast.arg) and each.arg == name for each in given)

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
            case ast.For(iter=part) | ast.If(test=part) | ast.While(test=part) | ast.Assert(part):
                return [part]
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
        for outer in self.around(statement):
            if isinstance(outer, ast.If | ast.While):
                yield outer, outer.test

    def writers(self, name: str, use: ast.AST) -> tuple[list[ast.stmt], bool]:
        """The statements that may reach a use, and whether all paths replace the first value."""
        reads = (each for each in self.names(use) if each.id == name)
        values = [origin for each in reads for origin in self.of[each].origins]
        for value in values:
            if value.statement and name in _changed_in_place(value.statement):
                values += [v for v in self.at(value.statement, name).origins if v not in values]
        # A `:=` earlier in the same test assigns too.
        found = [*(value.statement for value in values), self.module.statement(use)]
        if not isinstance(found[-1], ast.If | ast.While | ast.Assert):
            found.pop()
        writers = [each for each in found if each and name in written_by(each)]
        return writers, all(value.statement for value in values)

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
def _module(file: str) -> Module | None:
    try:
        return Module("".join(linecache.getlines(file)))
    except InputError:
        return None


@cache
def _source(file: str, name: str, line: int) -> Source | None:
    module = _module(file)
    if module is None:
        return None
    if name == "<module>":
        return Source(module, module.tree)
    for node in (each for each in ast.walk(module.tree) if isinstance(each, Function)):
        lines = (node.lineno, *(each.lineno for each in node.decorator_list))
        if node.name == name and line in lines:
            return Source(module, cast(ast.FunctionDef, node))
    return None


def source_of(code: CodeType) -> Source | None:
    """None for a lambda or a comprehension, and where the file cannot be read."""
    return _source(code.co_filename, code.co_name, code.co_firstlineno)
