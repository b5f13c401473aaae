"""Spells questions about a tensor in one way, and finds the tensor that answers them."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from xeforge._analysis.index import Module
from xeforge._analysis.language import VIEWS, allocation
from xeforge._analysis.syntax import expression, has_starred, keywords
from xeforge._backends import FAMILIES

_PLACE = ("device", "is_cpu", *(f"is_{family}" for family in FAMILIES))
KEPT_BY_A_COPY = ("shape", "size", "ndim", "dim", "numel", "dtype", *_PLACE)
_COPIES = ("contiguous", "clone", "detach")


def item(source: ast.expr, key: int | str) -> ast.expr:
    return respelled(ast.Subscript(source, ast.Constant(key), ast.Load()))


def _reshaped(tensor: ast.expr, sizes: Sequence[ast.expr]) -> ast.expr:
    """The shape that `reshape` gives, with its -1 worked out."""
    known = [ast.unparse(size) for size in sizes if ast.unparse(size) != "-1"]
    rest = f"{ast.unparse(tensor)}.numel() // ({' * '.join(f'({size})' for size in known)})"
    return ast.Tuple([expression(rest) if ast.unparse(s) == "-1" else s for s in sizes], ast.Load())


def respelled(node: ast.expr) -> ast.expr:
    """In the one way that guards have of asking each question."""
    match node:
        case ast.Call(ast.Attribute(tensor, "dim" | "ndimension"), [], []):
            return respelled(ast.Attribute(tensor, "ndim", ast.Load()))
        case ast.Call(ast.Name("len"), [ast.Attribute(tensor, "shape")]):
            return ast.Attribute(tensor, "ndim", ast.Load())
        case ast.Call(ast.Attribute(tensor, "size"), [] | [_] as given, []):
            shape = respelled(ast.Attribute(tensor, "shape", ast.Load()))
            return ast.Subscript(shape, given[0], ast.Load()) if given else shape
        case ast.Attribute(ast.Call(ast.Attribute(tensor, "contiguous"), [], []), name):
            if name in KEPT_BY_A_COPY:
                return ast.Attribute(tensor, name, ast.Load())
        case ast.Attribute(ast.Call(ast.Attribute(tensor, "reshape" | "view"), sizes, []), "shape"):
            if len(sizes) > 1 and not has_starred(sizes):
                return _reshaped(tensor, sizes)
        case ast.Subscript(ast.Call(ast.Attribute(_, "stride") as method, []), ast.Constant() as i):
            return ast.Call(method, [i], [])
        case ast.Subscript(ast.Tuple(items), ast.Constant(int(i))) if i < len(items):
            return items[i]
        case ast.Subscript(
            ast.Subscript(whole, ast.Slice(ast.Constant(int(start)), _, None)), ast.Constant(int(i))
        ):
            return item(whole, start + i)
    return node


def made_like(module: Module, node: ast.expr, name: str) -> ast.expr | None:
    """The tensor from which a copy, a view or a new tensor has its attribute `name`."""
    if isinstance(node, ast.Attribute) and node.attr in ("T", "mT") and name in ("dtype", *_PLACE):
        return node.value
    if not isinstance(node, ast.Call):
        return None
    given = keywords(node)
    kind = allocation(module, node)
    match node.func, given.get("device"):
        case ast.Attribute(tensor, method), _ if method in _COPIES:
            return tensor
        case ast.Attribute(tensor, method), _ if method in VIEWS:
            # `view` also takes a dtype, as its only argument.
            keeps_dtype = method != "view" or len(node.args) > 1
            is_kept = (
                name in _PLACE
                or (name == "numel" and keeps_dtype)
                or (name == "dtype" and keeps_dtype)
            )
            return tensor if is_kept and module.dotted(tensor) != "torch" else None
        case _, ast.Attribute(tensor, "device") if kind and name in _PLACE:
            return tensor
    if name in given or (name in _PLACE and "device" in given):
        return None
    if kind.endswith("_like") and node.args:
        return node.args[0]
    match node.func:
        case ast.Attribute(tensor, method) if kind and method.startswith("new_"):
            return tensor if name in ("dtype", *_PLACE) else None
    return None
