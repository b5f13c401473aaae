"""Spells torch's elementwise operations in Triton, rounding after each one as torch does."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field

from xeforge._analysis.index import Module
from xeforge._analysis.language import number

_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_METHODS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_UNARY = {
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "abs": "tl.abs({0})",
    "neg": "-{0}",
    "sigmoid": "tl.sigmoid({0})",
    "silu": "{0} * tl.sigmoid({0})",
    "tanh": "TANH({0})",
    "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "leaky_relu": "tl.where({0} < 0, {0} * {1}, {0})",
}
_TANH_GELU = "0.5 * {0} * (1 + TANH(0.7978845608028654 * ({0} + 0.044715 * {0} * {0} * {0})))"
"""Autocast leaves all of these in their input's type."""
TANH = "TANH"


def operation(module: Module, node: ast.AST) -> tuple[str, list[ast.expr]] | None:
    """A format with a place for each operand, and the operands."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return f"{{0}} {_OPERATORS[type(node.op)]} {{1}}", [node.left, node.right]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return _UNARY["neg"], [node.operand]
    if not isinstance(node, ast.Call):
        return None
    owner, _, name = module.dotted(node.func).rpartition(".")
    given = list(node.args)
    named = {keyword.arg: keyword.value for keyword in node.keywords}
    if owner not in ("torch", "torch.nn.functional"):
        if (
            not isinstance(node.func, ast.Attribute)
            or owner.partition(".")[0] in module.imports.values()
        ):
            return None
        name = node.func.attr
        given = [node.func.value, *given]
    if name == "leaky_relu":
        given += [named.pop("negative_slope", ast.Constant(0.01))] * (len(given) == 1)
        return (_UNARY[name], given) if len(given) == 2 and not named else None
    if name == "gelu" and len(given) == 1 and list(named) == ["approximate"]:
        forms = {"'tanh'": _TANH_GELU, "'none'": _UNARY[name]}
        return (form, given) if (form := forms.get(ast.unparse(named["approximate"]))) else None
    if name in _METHODS and len(given) == 2 and not named:
        return f"{{0}} {_METHODS[name]} {{1}}", given
    return (_UNARY[name], given) if name in _UNARY and len(given) == 1 and not named else None


@dataclass
class Translation:
    """`leaf` names a value in float32, or gives nothing for what it does not know."""

    module: Module
    leaf: Callable[[ast.expr], str]
    steps: list[str] = field(default_factory=list)

    def add(self, node: ast.expr) -> str:
        """The name of the node's value, or nothing if it cannot be spelled."""
        if (literal := number(node)) is not None:
            return f"({ast.unparse(node)})" if literal < 0 else ast.unparse(node)
        if (found := operation(self.module, node)) is None:
            return self.leaf(node)
        if not all(operands := [self.add(each) for each in found[1]]):
            return ""
        # Python works out `alpha * beta` itself, and does not round it as torch would.
        if all(
            number(n) is not None or o.endswith("_number")
            for n, o in zip(found[1], operands, strict=True)
        ):
            return ""
        self.steps.append(found[0].format(*operands))
        return f"y{len(self.steps)}"
