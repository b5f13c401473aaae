"""How a launcher makes tensors, and views of them."""

from __future__ import annotations

import ast

from xeforge._analysis.index import Module

VIEWS = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute")
_ALLOCATES = ("empty", "zeros", "ones", "full", "empty_strided")


def allocation(module: Module, node: ast.AST) -> str:
    """How a call makes a new tensor, such as `empty` or `zeros_like`, if it does."""
    if not isinstance(node, ast.Call) or any(k.arg in ("out", None) for k in node.keywords):
        return ""
    dotted = module.dotted(node.func)
    name = getattr(node.func, "attr", "")
    name = dotted[6:] if dotted.startswith("torch.") else name[4:] * name.startswith("new_")
    return name if name.removesuffix("_like") in _ALLOCATES else ""
