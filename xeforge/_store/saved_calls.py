"""Calls of decorated functions, saved to be tuned by another process. They hold no pickle."""

import io
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from xeforge._core import settings
from xeforge._core.calls import Array, Call, Named, ObjectSpec, TensorSpec
from xeforge._core.errors import InputError
from xeforge._core.modules import ModuleOrigin
from xeforge._core.results import Key, Origin
from xeforge._edit import withheld
from xeforge._edit.writing import write_atomically
from xeforge._store import damaged, layouts, state

FORMAT = 2
_LARGEST_EXPONENT = 126


@dataclass(frozen=True)
class Spread:
    """A tensor's range. Each bound is a power of two or a size, so it gives no element away."""

    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float
    is_sorted: bool = False
    is_distinct: bool = False

    def made_up(self, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        count = math.prod(self.shape)
        low = int(self.low)
        high = int(self.high)
        values: Array
        if self.dtype.startswith("float"):
            values = rng.uniform(self.low, self.high, count)
        elif self.is_sorted:
            # Offsets, as into a batch of sequences, run from one end to the other.
            values = np.array([low + (high - low) * i // (count - 1) for i in range(count)])
        elif self.is_distinct and high - low < 1 << 62:
            values = rng.choice(high - low + 1, count, replace=False) + low
        else:
            wide = np.uint64 if self.dtype == "uint64" else np.int64
            values = rng.integers(low, high, count, dtype=wide, endpoint=True)
        return values.astype(self.dtype).reshape(self.shape)


def _rounded(bound: float, is_upper: bool) -> float:
    """Rounds a bound outwards, to a power of two."""
    if not bound:
        return 0.0
    exponent = math.log2(abs(bound))
    whole = math.ceil(exponent) if (bound > 0) == is_upper else math.floor(exponent)
    return math.copysign(2.0 ** min(whole, _LARGEST_EXPONENT), bound)


def spread_of(values: Array, sizes: Collection[int]) -> Spread:
    """Integers may be indices or lengths, so they stay within the least of `sizes` that held."""
    if values.dtype.kind == "f":
        finite = values[np.isfinite(values)]
        ends = (float(finite.min()), float(finite.max())) if finite.size else (-1.0, 1.0)
        bottom = _rounded(ends[0], is_upper=False)
        return Spread(values.dtype.name, values.shape, bottom, _rounded(ends[1], is_upper=True))
    least, most = (int(values.min()), int(values.max())) if values.size else (0, 0)
    limit = 1 if values.dtype.kind == "b" else int(np.iinfo(values.dtype).max)
    bounds = {0, 1, *sizes, *(size - 1 for size in sizes)}
    fitting = (bound for bound in bounds if max(most, 0) <= bound <= limit)
    high = min(fitting, default=(1 << most.bit_length()) - 1)
    low = min(least, 1) if least >= 0 else -(1 << (-least - 1).bit_length())
    flat = values.reshape(-1)
    is_sorted = least < most and bool((flat[1:] >= flat[:-1]).all())
    is_distinct = len(np.unique(flat)) == flat.size > 1
    return Spread(values.dtype.name, values.shape, low, high, is_sorted, is_distinct)


@dataclass(frozen=True)
class SavedLaunch:
    """How a decorated kernel was launched, besides its run-time arguments."""

    settings: Mapping[str, str]
    """The source of each constexpr and option that the caller gave."""
    values: Mapping[str, int]
    """Every integer that the grid may follow from: arguments, constexprs and dimensions."""
    grid: tuple[int, ...]
    samples: Sequence[tuple[str, int, tuple[int, ...]]]
    """The grid with another value for one constexpr, for each that the grid's function reads."""
    positional: int = 0
    """How many arguments must go by position."""


@dataclass(frozen=True)
class SavedCall:
    """All that another process needs to tune one call of a decorated function."""

    name: str
    key: Key
    shapes: str
    text: str
    """The function with all that it uses, as a module of its own."""
    call: Call
    options: Mapping[str, Any]
    sys_path: Sequence[str]
    origins: Sequence[Origin]
    launch: SavedLaunch | None = None
    spreads: Mapping[int, Spread] = field(default_factory=dict)
    """By identity, the tensors whose values were not kept. Reading makes up others."""


layouts.register(SavedLaunch, "SavedLaunch", "settings values grid samples positional")
layouts.register(
    SavedCall, "SavedCall", "name key shapes text call options sys_path origins launch spreads"
)
layouts.register(
    Call,
    "Call",
    "arguments launches count grad_enabled autocast default_dtype callers stack has_allocator "
    "defaults_to_gpu current_gpu",
)
layouts.register(
    TensorSpec,
    "TensorSpec",
    "shape strides offset dtype storage identity extent requires_grad on_device parameter values "
    "is_array -",
)
layouts.register(Named, "Named", "module qualname file")
layouts.register(ObjectSpec, "ObjectSpec", "kind state cls")
layouts.register(Spread, "Spread", "dtype shape low high is_sorted is_distinct")
_RECORDS: dict[str, type] = {
    layouts.tag_of(each): each
    for each in (SavedCall, SavedLaunch, Call, Key, Named, ObjectSpec, Origin, Spread, TensorSpec)
}
_SEQUENCES: dict[str, Any] = {each.__name__: each for each in (tuple, list, set, frozenset, bytes)}


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := f"array{len(arrays)}"] = value
        return ["array" if isinstance(value, np.ndarray) else "number", name]
    if type(value) in _RECORDS.values():
        stored = layouts.stored_fields(value).items()
        return [layouts.tag_of(type(value)), {name: _encode(each, arrays) for name, each in stored}]
    if kind not in (*_SEQUENCES, "dict"):
        raise InputError(f"an argument of type {kind} cannot be saved")
    return [kind, [_encode(each, arrays) for each in (value.items() if kind == "dict" else value)]]


def _decode(value: Any, arrays: Mapping[str, Any]) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("array", "number"):
        return arrays[content] if kind == "array" else arrays[content][()]
    if kind in _RECORDS:
        stored = {name: _decode(each, arrays) for name, each in content.items()}
        return layouts.build(_RECORDS[kind], stored)
    return {**_SEQUENCES, "dict": dict}[kind](_decode(each, arrays) for each in content)


def with_strings(call: Call, change: Callable[[Any], Any]) -> Call:
    """The call with each string of its arguments changed, in keys and attributes too."""

    def changed(value: Any) -> Any:
        if isinstance(value, np.character):
            return change(value.item())
        if isinstance(value, str | bytes):
            return change(value)
        if isinstance(value, dict):
            return {changed(key): changed(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(map(changed, value))
        if isinstance(value, ModuleOrigin) and value.construction:
            return replace(value, construction=with_strings(value.construction, change))
        if not isinstance(value, ObjectSpec) or value.kind == "generator":
            return value
        if value.cls and value.cls.module.startswith("triton."):
            return value  # A dtype or a constexpr, which is for the kernel.
        return replace(value, state={name: changed(item) for name, item in value.state.items()})

    return replace(call, arguments={name: changed(v) for name, v in call.arguments.items()})


def without_strings(saved: SavedCall, withholder: withheld.Withholder) -> SavedCall:
    """Withholds private strings. A kernel's arguments stay, since its strings are constexprs."""
    call = saved.call if saved.launch else with_strings(saved.call, withholder.value)
    return replace(saved, text=withholder.text(), call=call)


def from_format_1(saved: SavedCall) -> tuple[SavedCall, set[withheld.Text]]:
    """The call in the present format, and the private values that were taken out of it."""
    withholder = withheld.Withholder(saved.text, [origin.file for origin in saved.origins])
    key = replace(saved.key, kind=layouts.storable_kind(saved.key.kind))
    return without_strings(replace(saved, key=key), withholder), withholder.hidden


def _keeps_values() -> bool:
    try:
        given = settings.gather({}, ["keep_values"])
        return bool(given) and settings.validate(given).keep_values
    except InputError:
        return False  # The tuning process reports it.


def spreads_of(call: Call) -> dict[int, Spread]:
    """By identity, for each tensor whose values are known."""
    tensors = call.tensors().values()
    sizes = {leaf for _, leaf in call.leaves() if type(leaf) is int}
    sizes |= {size for spec in tensors for size in (*spec.shape, spec.numel)}
    return {t.identity: spread_of(t.values, sizes) for t in tensors if t.values is not None}


def once_tuned(saved: SavedCall) -> SavedCall:
    """The call as it is kept after tuning: without tensors' values, unless `keep-values`."""
    if saved.spreads or _keeps_values():
        return saved
    return replace(saved, spreads=spreads_of(saved.call))


def encode(saved: SavedCall) -> bytes:
    if saved.spreads:
        saved = replace(saved, call=saved.call.map_tensors(lambda spec: replace(spec, values=None)))
    arrays: dict[str, Any] = {}
    document = json.dumps({"format": FORMAT, "call": _encode(saved, arrays)})
    np.savez(data := io.BytesIO(), call=np.frombuffer(document.encode(), np.uint8), **arrays)
    return data.getvalue()


def decode(data: bytes) -> tuple[int, SavedCall]:
    """A file's format, and its call, unconverted. Raises `ValueError`."""
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            document = json.loads(arrays["call"].tobytes())
            if document["format"] > FORMAT:
                raise damaged.LaterFormat(document["format"])
            saved: SavedCall = _decode(document["call"], arrays)
        made_up = {number: spread.made_up(number) for number, spread in saved.spreads.items()}
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # Garbled bytes raise nearly anything in `zipfile` and NumPy.
        raise ValueError(str(error) or type(error).__name__) from None
    call = saved.call.map_tensors(lambda t: replace(t, values=made_up.get(t.identity, t.values)))
    return document["format"], replace(saved, call=call)


def path_of(key: Key) -> Path:
    return state.folder() / "calls" / f"{layouts.file_name(key)}.npz"


def paths() -> list[Path]:
    return sorted((state.folder() / "calls").glob("[!.]*.npz"))


def write(saved: SavedCall) -> None:
    (state.home() / "calls").mkdir(exist_ok=True)
    write_atomically(path_of(saved.key), encode(saved))


def lend(saved: SavedCall, folder: Path) -> Path:
    """Saves a call that is tuned at once. Its values go only into `folder`, at the path given."""
    write(once_tuned(saved))
    (path := folder / path_of(saved.key).name).write_bytes(encode(saved))
    return path


def read(path: Path) -> SavedCall:
    try:
        version, saved = decode(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"the saved call {path} cannot be used: {error}") from error
    return from_format_1(saved)[0] if version == 1 else saved


def read_if_sound(path: Path) -> SavedCall | None:
    """Like `read`, but gives None for a missing file, and sets a damaged one aside."""
    try:
        return read(path) if path.exists() else None
    except InputError as error:
        cause = error.__cause__ or error
        if not damaged.is_damage(cause):
            raise
        damaged.set_aside(path, cause, "the program will save the call afresh")
        return None
