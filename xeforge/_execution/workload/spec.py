"""Reads a YAML spec in the format of Intel Labs' Xe-Forge: inputs, inits and variants."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, Field, StrictBool, ValidationError

from xeforge._analysis.arithmetic import evaluate
from xeforge._analysis.files import read_bytes
from xeforge._core.errors import InputError, check_choice, nearest
from xeforge._core.specs import SpecCase, SpecInput

_MAX_BYTES = 1 << 20
_SHRUNKEN = 128
_DEFAULTS = ("bench-gpu", "bench-xpu", "ci")
_FLOATS = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
_DTYPES = (*_FLOATS, "int8", "uint8", "int16", "int32", "int64", "bool")
_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
_ALIASES |= {"float": "float32", "fp64": "float64", "double": "float64", "long": "int64"}
Formula = int | float | str
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Part = TypeVar("Part", bound=BaseModel)


class _Input(BaseModel):
    shape: list[Formula] = Field(max_length=16)
    dtype: str | None = None
    range: tuple[Formula, Formula] | None = None


class _Case(BaseModel):
    params: list[str] | None = None
    dtype: str | None = None
    dims: dict[str, StrictBool | Formula | list[Formula] | None] = {}
    flop: Formula | None = None
    rtol: Tolerance | None = None
    atol: Tolerance | None = None


class _Top(BaseModel):
    inputs: dict[str, Any]
    inits: list[dict[str, StrictBool | Formula]] | None = None
    default_variant: str | None = None


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> Any:
        """Refuses a duplicate key, of which PyYAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen and key.value != "<<":
                problem = f"{key.value} is there twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node


@contextlib.contextmanager
def _within(place: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error.message}", error.hint) from None


def _checked(kind: type[Part], given: Any) -> Part:
    """Other tools have keys of their own, so only one that looks like a typo is refused."""
    if not isinstance(given, dict):
        raise InputError(f"it must be a mapping, and is {reprlib.repr(given)}")
    for key in map(str, given):
        if nearest(key, kind.model_fields, 0.8) not in ("", key, *given):
            check_choice("key", key, kind.model_fields)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":
            raise InputError(f"it lacks {first['loc'][0]}") from None
        value = reprlib.repr(first["input"])
        raise InputError(f"{first['loc'][0]} cannot have {value}: {first['msg'].lower()}") from None


def _dtype(name: str | None) -> str | None:
    if name in (None, "inherit"):
        return None
    short = str(name).lower().removeprefix("torch.")
    check_choice("dtype", found := _ALIASES.get(short, short), _DTYPES)
    return found


def _dims(given: Mapping[str, Any], shrunken: bool) -> dict[str, Any]:
    """To YAML 1.1, `1e-5` is text. Text that is no formula stays, as a model's argument may be."""
    dims: dict[str, Any] = {}
    for name, value in given.items():
        with contextlib.suppress(InputError):
            value = _number(value, dims) if isinstance(value, str) else value
        dims[name] = min(value, _SHRUNKEN) if shrunken and type(value) is int else value
    return dims


def _number(formula: Formula, dims: Mapping[str, Any]) -> float:
    numbers = {name: value for name, value in dims.items() if isinstance(value, int | float)}
    if formula in dims.keys() - numbers.keys():
        raise InputError(f"the dim {formula} is {reprlib.repr(dims[str(formula)])}, not a number")
    return evaluate(str(formula), numbers)


def _input(name: str, given: Any, case: _Case, dims: Mapping[str, Any]) -> SpecInput:
    """A variant's dtype is for the floats, so indices stay indices."""
    own = _checked(_Input, given)
    dtype = _dtype(own.dtype)
    override = _dtype(case.dtype)
    if override and dtype in (None, *_FLOATS):
        dtype = override
    if not dtype:
        raise InputError("neither it nor the variant has a dtype")
    sizes = [_number(size, dims) for size in own.shape]
    if any(size < 0 or size % 1 for size in sizes):
        raise InputError(f"its shape cannot be {sizes}")
    bounds = own.range and (_number(own.range[0], dims), _number(own.range[1], dims))
    if bounds and bounds[0] >= bounds[1]:
        raise InputError(f"its range {list(bounds)} is empty")
    return SpecInput(name, tuple(map(int, sizes)), dtype, bounds)


class Spec:
    """A spec file. Its variants are checked only when their cases are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        raw = read_bytes(path, _MAX_BYTES)
        try:
            document = yaml.load(raw, _Loader)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            cause = getattr(error, "problem", error)
            place = f"{path}:{mark.line + 1}" if mark else path
            raise InputError(f"{place}: not YAML: {str(cause).splitlines()[0]}") from None
        with _within(path):
            self._top = _checked(_Top, document)
        self._variants = {
            str(name): cases
            for name, given in document.items()
            for cases in [given if isinstance(given, list) else [given]]
            if name not in _Top.model_fields
            if any(isinstance(each, dict) and each.keys() & {"params", "dims"} for each in cases)
            or name in _DEFAULTS
        }
        if not self._variants:
            raise InputError(f"{path} has no variant, such as bench-gpu or ci")

    def __contains__(self, variant: str) -> bool:
        return variant in self._variants

    @property
    def default(self) -> str:
        named = (self._top.default_variant, *(name for name in _DEFAULTS if name in self))
        return next(filter(None, (*named, *self._variants)))

    def _inits(self, dims: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in (pair for each in self._top.inits or () for pair in each.items()):
            if isinstance(value, str):
                value = dims[value] if value in dims else _number(value, dims)
            yield "" if name == "dim" else name, value

    def _case(self, variant: str, given: Any, shrunken: bool) -> SpecCase:
        case = _checked(_Case, given)
        known = self._top.inputs
        inputs = []
        dims = _dims(case.dims, shrunken)
        for name in known if case.params is None else case.params:
            check_choice("input", name, known)
            with _within(name):
                inputs.append(_input(name, known[name], case, dims))
        with _within("inits"):
            inits = None if self._top.inits is None else tuple(self._inits(dims))
        with _within("flop"):
            flop = None if case.flop is None else _number(case.flop, dims)
        return SpecCase(variant, tuple(inputs), inits, flop, case.rtol, case.atol, shrunken)

    def cases(self, variants: Sequence[str], *, shrunken: bool = False) -> list[SpecCase]:
        found = []
        for variant in dict.fromkeys(variants):
            with _within(self.path):
                check_choice("variant", variant, self._variants)
            with _within(f"{self.path}: {variant}"):
                if not self._variants[variant]:
                    raise InputError("it has no case")
                found += [self._case(variant, each, shrunken) for each in self._variants[variant]]
        return found
