"""Evaluates a spec's formula of numbers and names, without running it as Python."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping

from xeforge._core.errors import InputError, check_choice

_LONGEST = 500
_LARGEST = 1e30
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def _value(node: ast.expr, names: Mapping[str, float]) -> float:
    match node:
        case ast.Constant(int() | float() as found):
            result = found
        case ast.Name(name):
            check_choice("dim", name, names)
            result = names[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(operand, names))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            operands = _value(left, names), _value(right, names)
            if isinstance(op, ast.Pow):
                math.pow(*operands)  # It overflows at once, where a power of ints would not end.
            result = _OPERATORS[type(op)](*operands)
        case _:
            hint = "A formula has numbers, dims, brackets and + - * / // % **."
            raise InputError(f"`{ast.unparse(node)}` is not arithmetic", hint)
    if not abs(result) <= _LARGEST:
        raise OverflowError
    return result


def evaluate(formula: str, names: Mapping[str, float]) -> float:
    """The formula's value, which is an int wherever Python's would be."""
    if len(formula) > _LONGEST:
        raise InputError(f"a formula is longer than {_LONGEST} characters")
    try:
        return _value(ast.parse(" ".join(formula.split()), mode="eval").body, names)
    except OverflowError:
        raise InputError(f"`{formula}` passes {_LARGEST:g}") from None
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"`{formula}` cannot be worked out: {cause}") from None
