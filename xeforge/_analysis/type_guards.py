"""Recognises a choice by type, such as `half if x.dtype == half else tl.float32`."""

from __future__ import annotations

import ast

from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module
from xeforge._analysis.language import called
from xeforge._analysis.nesting import function_of


def _is_about_types(flow: Flow, node: ast.expr) -> bool:
    match node := flow.resolve(node):
        case ast.Attribute(_, "dtype") | ast.Compare(_, [ast.Is()], [ast.Constant(None)]):
            return True
        case ast.Attribute() if flow.module.dotted(node).startswith("triton.language."):
            return True
        case ast.Attribute(inner) | ast.Call(inner, [], []):
            return _is_about_types(flow, inner)
        case ast.BinOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
            return all(_is_about_types(flow, part) for part in parts)
    return False


def keeps_other_types(module: Module, arm: ast.AST) -> bool:
    """Whether it is the `else` of a test of types, and only names a type or hands a value on.

    No input reaches such an arm if the launcher refuses every other type.
    """
    choice = module.parents[arm]
    function = function_of(module, arm)
    if not isinstance(choice, ast.IfExp) or arm is not choice.orelse or function is None:
        return False
    flow = Flow(module, function)
    value = called(module, arm, "cast").get("input", choice.orelse)
    tested = (n.value for n in ast.walk(choice.test) if isinstance(n, ast.Attribute))
    is_plain = _is_about_types(flow, value) or ast.dump(value) in map(ast.dump, tested)
    return is_plain and _is_about_types(flow, choice.test)
