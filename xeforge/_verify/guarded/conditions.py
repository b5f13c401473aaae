"""Evaluates a launcher's conditions on a call's specs, with no tensor and none of the user's code.

Only arithmetic on what a spec records can be written in them, which `is_plain` checks.
"""

from __future__ import annotations

import ast
import builtins
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from types import CodeType, SimpleNamespace
from typing import Any

from xeforge._analysis.index import defaults
from xeforge._analysis.syntax import expression
from xeforge._backends import FAMILIES, ORIGIN
from xeforge._core.calls import Call, Named, ObjectSpec, TensorSpec
from xeforge._core.modules import is_library

_DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
    *("int8", "uint8", "int16", "int32", "int64", "bool"),
)
_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "long": "int64"}
_FROM_PYTHON = "len isinstance min max abs set int float bool tuple list dict str type"
BUILTINS = {name: vars(builtins)[name] for name in _FROM_PYTHON.split()}
_METHODS = ("dim", "size", "stride", "numel", "is_contiguous", "element_size", "get")
_FUNCTIONS = ("is_tensor", "is_grad_enabled", "is_autocast_enabled", "cdiv", "next_power_of_2")
_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List, ast.Set),
    *(ast.Constant, ast.Name, ast.Subscript, ast.Slice),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)
_HOLDERS = ("_parameters", "_buffers", "_modules")
_OF_LAYERS = ("_forward_hooks", "_forward_pre_hooks", "__module__", "__qualname__")
_NEGATIONS: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.NotEq: ast.Eq,
    ast.NotIn: ast.In,
    ast.IsNot: ast.Is,
    ast.GtE: ast.Lt,
    ast.Gt: ast.LtE,
}
UNKNOWN: Any = object()


def positive(test: ast.expr) -> tuple[ast.expr, bool]:
    """The test without its negation, and whether it had none."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            inner, same = positive(operand)
            return inner, not same
        case ast.Compare(left, [op], rights) if type(op) in _NEGATIONS:
            return ast.Compare(left, [_NEGATIONS[type(op)]()], rights), False
    return test, True


def negated(test: ast.expr) -> ast.expr:
    opposites = _NEGATIONS | {value: key for key, value in _NEGATIONS.items()}
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.Compare(left, [op], rights):
            return ast.Compare(left, [opposites[type(op)]()], rights)
        case ast.BoolOp(ast.Or(), values):
            return ast.BoolOp(ast.And(), [*map(negated, values)])
    return ast.UnaryOp(ast.Not(), test)


def implied(test: ast.expr, truth: bool) -> Iterator[tuple[ast.expr, bool]]:
    """The tests whose truth follows from this one's."""
    test, same = positive(test)
    truth = truth == same
    yield test, truth
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == truth:
        for value in test.values:
            yield from implied(value, truth)


def all_of(tests: tuple[str, ...]) -> str:
    return " and ".join(f"({each})" for each in tests) or "True"


@dataclass(frozen=True)
class _Device:
    type: str


class Tensor:
    """What a condition can ask of a tensor."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec
        self.shape = spec.shape
        self.ndim = len(spec.shape)
        self.dtype = Named("torch", spec.dtype)
        self.requires_grad = spec.requires_grad
        self.device = _Device(ORIGIN.family if spec.on_device else "cpu")
        self.is_cpu = not spec.on_device
        for family in FAMILIES:
            setattr(self, f"is_{family}", spec.on_device)

    @property
    def mT(self) -> Tensor:
        spec = self._spec
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (spec.shape, spec.strides))
        return Tensor(replace(spec, shape=shape, strides=strides))

    def dim(self) -> int:
        return self.ndim

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        return self._spec.strides if axis is None else self._spec.strides[axis]

    def numel(self) -> int:
        return self._spec.numel

    def element_size(self) -> int:
        return self._spec.item_bytes

    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], self._spec.strides[::-1], strict=True):
            if size > 1 and stride != step:
                return not self.numel()
            step *= size
        return True


class _Object(SimpleNamespace):
    """With the layers of a `Sequential` as its items."""

    def __getitem__(self, position: int) -> Any:
        return getattr(self, str(position))

    def __len__(self) -> int:
        return sum(name.isdigit() for name in vars(self))

    def __bool__(self) -> bool:
        return True


@cache
def _class(module: str, name: str) -> type[_Object]:
    return type(name, (_Object,), {"__module__": module})


class _Layers:
    """Stands for `torch.nn`."""

    def __getattr__(self, name: str) -> type[_Object]:
        return _class("torch.nn", name)


def _stand_in(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return SimpleNamespace() if value.is_array else Tensor(value)
    if isinstance(value, ObjectSpec):
        state = dict(value.state)
        for holder in _HOLDERS:
            state |= state.get(holder) or {}
        kind = value.cls or Named("", "")
        cls = _class("torch.nn" if is_library(value) else kind.module, kind.qualname)
        return cls(**{name: _stand_in(item) for name, item in state.items()})
    if isinstance(value, dict):
        return {key: _stand_in(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_stand_in, value))
    return value


def _libraries(call: Call) -> dict[str, Any]:
    names = {name: name for name in _DTYPES} | _ALIASES
    torch = SimpleNamespace(
        **{name: Named("torch", dtype) for name, dtype in names.items()},
        Tensor=Tensor,
        nn=_Layers(),
        is_tensor=lambda value: isinstance(value, Tensor),
        is_grad_enabled=lambda: call.grad_enabled,
        is_autocast_enabled=lambda device: bool(call.autocast),
    )
    triton = SimpleNamespace(
        cdiv=lambda size, tile: -(-size // tile),
        next_power_of_2=lambda size: 1 << (size - 1).bit_length() if size else 0,
    )
    return {"torch": torch, "triton": triton, "__builtins__": BUILTINS}


def _is_plain(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name)):
            return name in BUILTINS
        case ast.Call(ast.Attribute(_, name)):
            return name in (*_METHODS, *_FUNCTIONS)
        case ast.Attribute(_, name):
            return not name.startswith("_") or name in _OF_LAYERS
        case ast.BinOp(left, ast.Pow() | ast.LShift(), right):
            numbers = [getattr(each, "value", None) for each in (left, right)]
            return all(type(each) is int and each < 64 for each in numbers)
    return isinstance(node, _NODES)


def is_plain(test: ast.expr) -> bool:
    """Whether it only reads sizes, dtypes and the like, and so costs the host next to nothing."""
    return all(map(_is_plain, ast.walk(test)))


@lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType | None:
    # A test of the user's may say `x is 1`, once a parameter's value is put in.
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return compile(text, "<guard>", "eval") if is_plain(expression(text)) else None


def _evaluated(text: str, names: dict[str, Any]) -> Any:
    try:
        return eval(code, names) if (code := _compiled(text)) else UNKNOWN
    except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError):
        return UNKNOWN


class Arguments:
    """One call of a launcher, as conditions see it."""

    def __init__(self, call: Call, left_out: Mapping[str, Any]) -> None:
        self.call = call
        given = {name: _stand_in(value) for name, value in call.arguments.items()}
        self._names = _libraries(call) | dict(left_out) | given

    def value(self, text: str) -> Any:
        """`UNKNOWN` if it raises, or asks what a spec does not say."""
        return _evaluated(text, self._names)

    def meets(self, test: str) -> bool:
        value = self.value(test)
        return value is not UNKNOWN and bool(value)


def left_out(launcher: ast.FunctionDef) -> dict[str, Any]:
    """What each parameter is if a call gives it nothing, where that is plain to see."""
    names = _libraries(Call({}))
    found = {n: _evaluated(ast.unparse(node), names) for n, node in defaults(launcher).items()}
    for pack, empty in ((launcher.args.vararg, ()), (launcher.args.kwarg, {})):
        if pack:
            found[pack.arg] = empty
    return {name: value for name, value in found.items() if value is not UNKNOWN}
