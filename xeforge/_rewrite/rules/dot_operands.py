"""Removes conversions to float32 that only `tl.dot` sees."""

from __future__ import annotations

import ast

from xeforge._rewrite.occasion import Occasion
from xeforge._rewrite.rules.dots import dots_at, operands
from xeforge._source.edits import Editor
from xeforge._source.flow import Flow


def _widened(flow: Flow, node: ast.expr) -> ast.expr | None:
    """The value that `node` converts to float32, if that is what it does."""
    if not isinstance(node, ast.Call):
        return None
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    if flow.module.builtin(node) != "cast":
        if not isinstance(node.func, ast.Attribute) or node.func.attr not in ("to", "cast"):
            return None
        given.insert(0, node.func.value)
    is_float32 = len(given) == 2 and flow.module.dotted(flow.resolve(given[1])).endswith(".float32")
    return given[0] if is_float32 else None


def _untransposed(flow: Flow, node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(_, [inner, *_]) if flow.module.builtin(node) in ("trans", "permute"):
            return _untransposed(flow, inner)
        case ast.Attribute(inner, "T") | ast.Call(ast.Attribute(inner, "trans" | "permute")):
            return _untransposed(flow, inner)
    return node


def _linked(flow: Flow, dot: list[ast.expr]) -> list[ast.expr]:
    """The operands of this dot, and of all that share a variable with it, since those go along."""
    pairs = [operands(flow.module, node) for node in ast.walk(flow.scope)]
    others = [[_untransposed(flow, operand) for operand in pair] for pair in pairs if pair]
    group = [_untransposed(flow, operand) for operand in dot]
    for operand in group:
        for pair in others:
            shares = isinstance(operand, ast.Name) and operand.id in map(ast.unparse, pair)
            group += pair if shares and pair[0] not in group else []
    return group


def _conversion(flow: Flow, node: ast.expr, group: list[ast.expr]) -> ast.expr | None:
    """The conversion behind an operand, if nothing but the dots of `group` reads its result."""
    if not isinstance(node, ast.Name):
        return node if _widened(flow, node) is not None else None
    binding = flow.reaching(node)
    if binding is None or binding.value is None:
        return None
    readers = [use for use in flow.uses(node.id) if flow.reaching(use) in (binding, None)]
    if any(use is not node and use not in group for use in readers):
        return None
    return _conversion(flow, _untransposed(flow, binding.value), group)


def _remove(editor: Editor, conversion: ast.expr, inner: ast.expr) -> None:
    statement = editor.module.statement(conversion)
    match statement, inner:
        case ast.Assign([ast.Name(name)], value), ast.Name(same) if (
            value is conversion and name == same
        ):
            editor.remove_lines(statement)
        case _:
            editor.splice(*editor.span(conversion), editor.operand(inner))


def narrow_dot_operands(editor: Editor, occasion: Occasion) -> None:
    for flow, dot in (each for line in occasion.lines for each in dots_at(editor.module, line)):
        group = _linked(flow, dot)
        conversions = [_conversion(flow, operand, group) for operand in group]
        for conversion in conversions if all(conversions) else ():
            if conversion and (inner := _widened(flow, conversion)):
                _remove(editor, conversion, inner)
