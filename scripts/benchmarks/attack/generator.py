"""Makes calls that are unlike the captured ones. It does not know which the original handles."""

from __future__ import annotations

import ast
import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from benchmarks.attack.calls import Call, Same, Tensor
from benchmarks.attack.sizes import Dimensions, Handles, with_size

_SIZES = (0, 1, 3, 16, 17, 48, 64, 100, 128, 136, 257, 512, 1000, 1024, 4099, 8192, 40_000, 65_536)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMBINED = 120
_NORMAL = torch.randn(4093, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
_PARTS = ("the first half of each row", "the second half of each row", "the first half of axis 0")


def constants(source: str) -> list[object]:
    """The literals that a file compares with, or has as defaults or as globals."""
    tree = ast.parse(source)
    roots = [each.value for each in tree.body if isinstance(each, ast.Assign)]
    roots += [each for each in ast.walk(tree) if isinstance(each, ast.Compare | ast.arguments)]
    found = []
    for node in itertools.chain.from_iterable(map(ast.walk, roots)):
        if isinstance(node, ast.Constant | ast.UnaryOp):
            with contextlib.suppress(ValueError):
                found.append(ast.literal_eval(node))
    return list(dict.fromkeys(found))


def _floats(call: Call) -> dict[str, Tensor]:
    return {name: each for name, each in call.tensors.items() if each.dtype in _FLOATS}


def _groups(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """All of them together, and each alone."""
    alone = [{name: each} for name, each in tensors.items()]
    return [tensors, *alone] if len(alone) > 1 else alone


def _changed(call: Call, tensors: dict[str, Tensor], *notes: str, **fields: object) -> Call:
    return call.given({name: replace(each, **fields) for name, each in tensors.items()}, *notes)


def bases(dimensions: Dimensions, smallest: list[int], handles: Handles) -> list[Call]:
    """Calls of several blocks: one that is broad all over, and one for each long dimension."""
    broad, found = smallest, []
    for size in (64, 256):
        for index in reversed(range(len(broad))):
            grown = with_size(broad, index, min(size, dimensions.recorded[index]))
            if grown[index] > broad[index] and handles(dimensions.at(grown)):
                broad = grown
    for index, recorded in enumerate(dimensions.recorded):
        sizes = [size for size in (16_384, 4096, 1024, 256) if size <= 8 * recorded]
        longer = (dimensions.at(with_size(smallest, index, size)) for size in sizes)
        found += itertools.islice(filter(handles, longer), 1)
    return [dimensions.at(broad), *found]


def sizes(dimensions: Dimensions, smallest: list[int]) -> Iterator[Call]:
    for index, recorded in enumerate(dimensions.recorded):
        for size in (*_SIZES, recorded):
            yield dimensions.at(with_size(smallest, index, size))
    draw = random.Random(0)
    for _ in range(20):
        yield dimensions.at([draw.choice((size, *_SIZES[1:11])) for size in smallest])


def huge_sizes(dimensions: Dimensions, smallest: list[int]) -> Iterator[Call]:
    """Calls for which only the grid is computed."""
    for index, power in itertools.product(range(len(smallest)), range(15, 31)):
        call = dimensions.at(with_size(smallest, index, 2**power))
        if call.elements < 2**31:
            yield call


def dtypes(call: Call) -> Iterator[Call]:
    for group in _groups(_floats(call)):
        for dtype in _FLOATS:
            yield _changed(call, group, dtype=dtype)
        scaled = {k: replace(v, samples=(v.samples * 20).clamp(-99, 99)) for k, v in group.items()}
        for dtype in (torch.int8, torch.int32):
            yield _changed(call, scaled, dtype=dtype)
    for name, tensor in call.tensors.items():
        if tensor.dtype not in _FLOATS:
            for dtype in (torch.uint8, torch.int32, torch.int64):
                yield _changed(call, {name: tensor}, dtype=dtype)


def _other_values(value: object, literals: Sequence[object]) -> list[object]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        named = [each for each in literals if type(each) is int]
        return [0, 1, -1, value // 2, 2 * value, value + 1, (value,), *named]
    if isinstance(value, float):
        named = [each for each in literals if type(each) is float]
        return [0.0, 0.3, -1.5, 3, value / 2, 2 * value, 1e-30, 1e30, None, *named]
    if isinstance(value, str):
        return ["", *(each for each in literals if isinstance(each, str))]
    return list(_FLOATS) if isinstance(value, torch.dtype) else []


def scalars(call: Call, literals: Sequence[object]) -> Iterator[Call]:
    for name, value in call.arguments.items():
        for other in _other_values(value, literals):
            yield call.given({name: other})


def optional_arguments(call: Call) -> Iterator[Call]:
    for name, value in call.arguments.items():
        if isinstance(value, Tensor):
            yield call.given({name: None})
        elif value is None:
            for other in (0.5, 2, torch.float32):
                yield call.given({name: other})
            for tensor in call.tensors.values():
                shape = tensor.shape
                for part in (shape, shape[-1:], shape[:-1], (*shape[:-1], sum(shape[-1:]) // 2)):
                    order = tuple(range(len(part)))
                    yield call.given({name: replace(tensor, shape=part, order=order)})


def aliases(call: Call) -> Iterator[Call]:
    for (name, tensor), (other, value) in itertools.product(
        call.tensors.items(), call.arguments.items()
    ):
        is_alike = isinstance(value, Tensor) and value.shape == tensor.shape
        if value is None or (is_alike and value.dtype == tensor.dtype and name != other):
            yield call.given({other: Same(name)})


def parameters(call: Call) -> Iterator[Call]:
    for group in _groups(_floats(call)):
        yield _changed(call, group, f"{', '.join(group)}: Parameter", is_parameter=True)


def strides(call: Call) -> Iterator[Call]:
    for group in _groups({name: each for name, each in call.tensors.items() if each.shape}):
        for layout in ("padded", "stepped", "offset"):
            yield _changed(call, group, layout=layout)
        swapped = {
            name: replace(each, order=each.order[:-2] + each.order[-2:][::-1])
            for name, each in group.items()
        }
        yield call.given(swapped)


def large_halves(call: Call) -> Iterator[Call]:
    """Values at which a longer sum in float16 would overflow."""
    for scale in (4, 12, 40) if _floats(call) else ():
        note = f"normal, times {scale}"
        yield _changed(call, _floats(call), note, dtype=torch.float16, samples=_NORMAL * scale)


def values(call: Call, literals: Sequence[object]) -> Iterator[Call]:
    for group, scale in itertools.product(_groups(_floats(call)), (1, 100, 1e-4, 1e-20, 1e15)):
        if all(1e-4 <= scale <= 100 or each.dtype != torch.float16 for each in group.values()):
            note = f"{', '.join(group)}: normal, times {scale:g}"
            yield _changed(call, group, note, samples=_NORMAL * scale)
    for name, tensor in call.tensors.items():
        if tensor.dtype in _FLOATS:
            specials = [-math.inf, torch.finfo(tensor.dtype).min, 0.0, 3.0]
        else:
            specials = [0, 1, *(each for each in literals if type(each) is int and each < 0)]
        for block in itertools.product(
            (*_PARTS, "every element") if tensor.shape else (), specials
        ):
            note = f"{name}: {block[1]:g} in {block[0]}"
            yield _changed(call, {name: tensor}, note, block=block)


def variations(call: Call, literals: Sequence[object]) -> dict[str, Iterator[Call]]:
    """By kind, the calls that differ from this one in anything but size."""
    return {
        "dtypes": dtypes(call),
        "scalars": scalars(call, literals),
        "optional arguments": optional_arguments(call),
        "aliases": aliases(call),
        "parameters": parameters(call),
        "strides": strides(call),
        "large halves": large_halves(call),
        "values": values(call, literals),
    }


def combined(calls: Sequence[Call], literals: Sequence[object]) -> Iterator[Call]:
    """Calls that differ in size, and in two more ways."""
    draw = random.Random(0)
    for call in draw.choices(calls, k=_COMBINED) if calls else ():
        for _ in range(2):
            kinds = variations(call, literals)
            kind = draw.choices(list(kinds), [3 if k in ("dtypes", "values") else 1 for k in kinds])
            call = draw.choice([call, *kinds[kind[0]]])
        yield call
