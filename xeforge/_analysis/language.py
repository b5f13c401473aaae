"""Recognises the calls of Triton's and torch's functions, however they are spelled."""

from __future__ import annotations

import ast
import enum
from dataclasses import dataclass

from xeforge._analysis.index import Module
from xeforge._analysis.syntax import has_starred, keywords

ELEMENTWISE = frozenset(
    (
        *("abs", "cast", "ceil", "clamp", "cos", "erf", "exp", "exp2", "floor", "fma", "log"),
        *("log2", "maximum", "minimum", "pow", "rsqrt", "sigmoid", "sin", "sqrt"),
        *("sqrt_rn", "div_rn", "fdiv", "tanh", "where", "float", "cdiv", "log1p", "expm1"),
    )
)
REDUCTIONS = ("sum", "max", "min")
HINTS = ("multiple_of", "max_contiguous", "max_constancy")
_PARAMETERS = {
    "load": "pointer mask other boundary_check padding_option cache_modifier eviction_policy",
    "store": "pointer value mask boundary_check cache_modifier eviction_policy",
    "atomic": "pointer val mask sem scope",
    "atomic_cas": "pointer cmp val sem scope",
    "dot": "input other acc input_precision allow_tf32 max_num_imprecise_acc out_dtype",
    "cast": "input dtype fp_downcast_rounding bitcast",
    "sum": "input axis keep_dims dtype",
    "max": "input axis return_indices return_indices_tie_break_left keep_dims",
    "min": "input axis return_indices return_indices_tie_break_left keep_dims",
    "maximum": "x y propagate_nan",
    "minimum": "x y propagate_nan",
    "where": "condition x y",
    "zeros": "shape dtype",
    "full": "shape value dtype",
    "arange": "start end",
    "program_id": "axis",
    "num_programs": "axis",
    "cdiv": "x div",
    "make_block_ptr": "base shape strides offsets block_shape order",
    **dict.fromkeys(("trans", "permute", "zeros_like", "expand_dims", *HINTS), "input"),
    **dict.fromkeys(("abs", "exp", "exp2", "log", "log2", "rsqrt", "sigmoid", "sqrt"), "x"),
}
_METHODS = {"to": "cast", **{name: name for name in (*REDUCTIONS, "cast", "trans", "permute")}}
_METHODS |= {name: name for name in ("abs", "exp", "exp2", "log", "rsqrt", "sigmoid", "sqrt")}


FENCES = ("debug_barrier", "atomic_cas", "atomic_xchg", "inline_asm_elementwise", "gdc_wait")
"""The functions by which programs may wait for one another."""


class Effect(enum.Flag):
    """What a call may do to memory. A fence counts as a write, since nothing may move past it."""

    NONE = 0
    READS = enum.auto()
    WRITES = enum.auto()


def effect(name: str) -> Effect:
    """The effect of one of Triton's functions. With no name, the function may do anything."""
    if not name or name.startswith(("atomic_", "inline_asm")):
        return Effect.READS | Effect.WRITES
    if name.startswith("load"):
        return Effect.READS
    return Effect.WRITES if name.startswith(("store", *FENCES)) else Effect.NONE


@dataclass(frozen=True)
class Builtin:
    """A call of one of Triton's or Python's functions, with its arguments."""

    name: str
    given: dict[str, ast.expr]
    """By parameter, or by position where the parameter's name is not known."""

    @property
    def first(self) -> ast.expr:
        return next(iter(self.given.values()))


def builtin(module: Module, node: ast.AST | None) -> Builtin | None:
    """`x.to(t)`, `tl.cast(x, t)` and `tl.cast(dtype=t, input=x)` all read the same."""
    if isinstance(node, ast.Attribute) and node.attr == "T":
        return Builtin("trans", {"input": node.value})
    if not isinstance(node, ast.Call) or any(keyword.arg is None for keyword in node.keywords):
        return None
    name = module.builtin(node)
    arguments = list(node.args)
    if not name and isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
        if module.dotted(node.func.value).partition(".")[0] in module.imports.values():
            return None
        name = _METHODS[node.func.attr]
        arguments = [node.func.value, *arguments]
    elif name in ("max", "min") and module.dotted(node.func) == name:
        name += "imum"  # Python's own.
    if not name or has_starred(arguments):
        return None
    names = _PARAMETERS.get(name, _PARAMETERS.get(name.partition("_")[0], "")).split()
    names += map(str, range(len(names), len(arguments)))
    given = dict(zip(names, arguments, strict=False)) | keywords(node)
    return Builtin(name, {name: given[name] for name in names if name in given} | given)


def builtin_name(module: Module, node: ast.AST | None) -> str:
    found = builtin(module, node)
    return found.name if found else ""


def called(module: Module, node: ast.AST | None, *names: str) -> dict[str, ast.expr]:
    """The arguments by name, if the node calls one of these functions. Otherwise none."""
    found = builtin(module, node)
    return found.given if found and found.name in names else {}


def range_bounds(module: Module, node: ast.AST) -> list[ast.expr]:
    """The bounds of a `range` or a `tl.static_range`, if they are all given by position."""
    if not isinstance(node, ast.Call) or module.builtin(node) not in ("range", "static_range"):
        return []
    is_named = {keyword.arg for keyword in node.keywords} & {None, "arg1", "arg2", "step"}
    return [] if is_named or has_starred(node.args) else node.args


def number(node: ast.AST | None) -> float | None:
    """The value of a literal such as `-1`, `0.5` or `float("-inf")`."""
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), inner) if (found := number(inner)) is not None:
            return -found
        case ast.Call(ast.Name("float"), [ast.Constant(str(text))]) if "inf" in text.lower():
            return float("-inf" if "-" in text else "inf")
    return None


VIEWS = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute")
_ALLOCATES = ("empty", "zeros", "ones", "full", "empty_strided")


def allocation(module: Module, node: ast.AST) -> str:
    """How a call makes a new tensor, such as `empty` or `zeros_like`, if it does."""
    if not isinstance(node, ast.Call) or any(k.arg in ("out", None) for k in node.keywords):
        return ""
    method = getattr(node.func, "attr", "")
    name = method.removeprefix("new_") if method.startswith("new_") else ""
    if (dotted := module.dotted(node.func)).startswith("torch."):
        name = dotted.removeprefix("torch.")
    return name if name.removesuffix("_like") in _ALLOCATES else ""
