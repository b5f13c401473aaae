"""The operations of torch and NumPy that a chain may hold, however they are spelled."""

from __future__ import annotations

import ast
from collections.abc import Callable

Parts = dict[str, ast.expr]
"""An operation's arguments, by role."""
Resolve = Callable[[ast.AST], str]
"""The dotted name of something that was imported, or nothing."""

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
    ast.USub: "neg",
    ast.Invert: "logical_not",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_FORMS = {
    "x": "neg abs square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tanh "
    "erf sigmoid relu silu mish isnan logical_not float double half bfloat16",
    "x y": "add sub mul div pow maximum minimum lt le gt ge eq ne logical_and logical_or",
    "x approximate?": "gelu",
    "x slope?": "leaky_relu",
    "x low? high?": "clamp",
    "x low": "clamp_min",
    "x high": "clamp_max",
    "mask x y": "where",
    "x mask y": "masked_fill",
    "x dtype": "to astype type type_as",
    "x axis": "unsqueeze",
    "x axis keep? * dtype?": "sum mean max min amax amin logsumexp",
    "x axis * correction? keep?": "var std",
    "x axis * dtype?": "softmax log_softmax",
    "x order? axis keep?": "norm",
    "x order? axis? eps?": "normalize",
    "x shape weight? bias? eps?": "layer_norm",
    "x shape weight? eps?": "rms_norm",
}
"""Roles after `*` are only given by keyword, since the libraries disagree on their places."""
_ROLES = {name: form.split() for form, names in _FORMS.items() for name in names.split()}
_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "power": "pow",
    "negative": "neg",
    "absolute": "abs",
    "expit": "sigmoid",
    "clip": "clamp",
    "vector_norm": "norm",
    "expand_dims": "unsqueeze",
}
_KEYWORDS = {
    "input": "x",
    "other": "y",
    "value": "y",
    "exponent": "y",
    "dim": "axis",
    "keepdim": "keep",
    "keepdims": "keep",
    "ddof": "correction",
    "unbiased": "correction",
    "min": "low",
    "max": "high",
    "a_min": "low",
    "a_max": "high",
    "negative_slope": "slope",
    "p": "order",
    "ord": "order",
    "normalized_shape": "shape",
}
_LIBRARIES = (
    *("torch", "torch.nn.functional", "torch.special", "torch.linalg"),
    *("numpy", "numpy.linalg", "scipy.special"),
)
CASTS = ("to", "astype", "type", "type_as", "float", "double", "half", "bfloat16")


def _bind(name: str, given: list[ast.expr], keywords: list[ast.keyword]) -> Parts | None:
    form = _ROLES[name]
    placed = [role.rstrip("?") for role in form[: (*form, "*").index("*")]]
    named = {_KEYWORDS.get(each.arg or "", each.arg or ""): each.value for each in keywords}
    parts = dict(zip(placed, given, strict=False)) | named
    is_whole = all(role in parts for role in form if role != "*" and not role.endswith("?"))
    is_known = parts.keys() <= {role.rstrip("?") for role in form}
    is_plain = not any(isinstance(each, ast.Starred) for each in given)
    fits = len(parts) == len(given) + len(keywords)
    return parts if is_whole and is_known and is_plain and fits else None


def _cast(parts: Parts, resolve: Resolve) -> Parts | None:
    """`to` also moves tensors. Of `y.dtype`, the type of `y` is all that matters."""
    dtype = parts["dtype"]
    is_type = "type" in ast.unparse(dtype).lower() or resolve(dtype).startswith("torch.")
    return parts if is_type else None


def _call(node: ast.Call, resolve: Resolve) -> tuple[str, Parts] | None:
    (owner, _, name) = resolve(node.func).rpartition(".")
    given = list(node.args)
    if isinstance(node.func, ast.Attribute) and not owner:
        name = node.func.attr
        given = [node.func.value, *given]
        if ast.unparse(given[0]) in ("self", "cls") or name == "where":
            return None
    elif (owner not in _LIBRARIES or name in CASTS) and (owner, name) != ("builtins", "abs"):
        return None
    name = _SYNONYMS.get(name, name)
    parts = _bind(name, given, node.keywords) if name in _ROLES else None
    if parts and name == "to":
        parts = _cast(parts, resolve)
    return (name, parts) if parts else None


def _is_new_axis(index: ast.expr, resolve: Resolve) -> bool:
    """Whether it is `[:, None]` or `[..., None]`."""
    if not isinstance(index, ast.Tuple) or len(index.elts) < 2:
        return False
    *whole, last = index.elts
    is_new = ast.unparse(last) == "None" or resolve(last) == "numpy.newaxis"
    return is_new and all(ast.unparse(each) in (":", "...") for each in whole)


def operation(node: ast.AST, resolve: Resolve) -> tuple[str, Parts] | None:
    match node:
        case ast.BinOp(x, op, y) | ast.Compare(x, [op], [y]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], {"x": x, "y": y}
        case ast.AugAssign(x, op, y) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], {"x": x, "y": y}
        case ast.UnaryOp(op, x) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], {"x": x}
        case ast.Attribute(ast.Call() as x, "values") | ast.Subscript(
            ast.Call() as x, ast.Constant(0)
        ):
            found = _call(x, resolve)
            return (f"a{found[0]}", found[1]) if found and found[0] in ("max", "min") else None
        case ast.Subscript(x, index) if _is_new_axis(index, resolve):
            return "unsqueeze", {"x": x}
        case ast.Call():
            return _call(node, resolve)
    return None
