"""Other values for the arguments that are flags, numbers, names or None."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xeforge._core.calls import LAUNCH_OPTIONS, Array, Call, Named, TensorSpec, is_power_of_two
from xeforge._core.outcomes import Case, Outcome
from xeforge._execution.workload.resize import SCALAR, SizeSite, places, resized
from xeforge._verify.domain.changes import FLOATS, Aspect, Change, distinct, on_call, unused_number
from xeforge._verify.domain.source_facts import BOUNDARIES, SourceFacts, name_of
from xeforge._verify.sizes import Sizes
from xeforge._verify.trials import MOST_TENSORS, Trial

Alternatives = Sequence[Change]
"""Ways to give an argument one value. The first that the original handles is used."""
A_TENSOR = "a tensor"
_MOST_VALUES = 10
_LARGEST = 1 << 16
"""A larger number that the source names might be a size, and take all the memory."""
Axes = tuple[SizeSite, ...]
"""A shape, as the axes of other arguments and results that it is made of."""
_MOST_SHAPES = 16
_WIDE_SEED = (1 << 40) + 5
_PROBABILITY = re.compile(r"^p$|_p$|prob|drop", re.IGNORECASE)
_UNSIGNED = re.compile(rf"eps|smooth|{_PROBABILITY.pattern}", re.IGNORECASE)
_INDICES = re.compile(r"ind(ex|ices)|idx|(^|_)ids?($|_)|len(gth)?s|position|offsets|labels")


def is_unsigned(path: str) -> bool:
    """Whether a float is named as an epsilon or a probability is."""
    return bool(_UNSIGNED.search(name_of(path)))


def with_argument(call: Call, path: str, value: Any) -> Call:
    if path.isidentifier():  # It may have been left to its default.
        return replace(call, arguments={**call.arguments, path: value})
    match re.fullmatch(r"(\w+)\['(\w+)'\]", path):
        case re.Match() as key if isinstance(keywords := call.arguments.get(key[1]), dict):
            return with_argument(call, key[1], keywords | {key[2]: value})
    return call.map(lambda at, leaf: value if at == path else leaf)


def setting(aspect: Aspect, path: str, value: Any, *, may_ignore: bool = True) -> Change:
    shown = value.qualname if isinstance(value, Named) else repr(value)
    change = on_call(lambda call: with_argument(call, path, value))
    return Change(aspect, f"`{path}`", shown, f"`{path}` = {shown}", change, may_ignore)


def free_arguments(learned: Sizes, facts: SourceFacts) -> dict[str, Any]:
    """The arguments that are neither tensors nor follow from their sizes, with their values."""
    recorded = dict(learned.call.leaves())
    grown = dict(learned.at([3 * dim.recorded for dim in learned.dims]).leaves())

    def is_free(path: str, value: int) -> bool:
        # A group size may equal some dimension by chance.
        is_group = facts.is_divisor(path) and bool(_group_counts(learned.call, value))
        return is_group or (value == grown[path] and not _is_memory_stride(path, recorded))

    found = {
        path: leaf
        for path, leaf in recorded.items()
        if not isinstance(leaf, TensorSpec) and facts.may_read(path)
        if name_of(path) not in LAUNCH_OPTIONS
        if type(leaf) is not int or is_free(path, leaf)
    }
    absent = {n: v for n, v in facts.defaults().items() if n not in learned.call.arguments}
    tables = [name for name, value in learned.call.arguments.items() if isinstance(value, dict)]
    return found | absent | {p: v for p, v in facts.keywords(tables).items() if p not in recorded}


def _is_memory_stride(path: str, leaves: Mapping[str, Any]) -> bool:
    """A convolution's `stride` is not one."""
    specs = (leaf for leaf in leaves.values() if isinstance(leaf, TensorSpec))
    is_named_so = "stride" in path.lower() and path.partition("[")[0] != "stride"
    return is_named_so and any(leaves[path] in spec.strides for spec in specs)


def _group_counts(call: Call, group: int) -> dict[SizeSite, SizeSite]:
    """The axes that count the groups of another, as quantization scales do, each with that one."""
    sizes = {place: size for place, size in places(call).items() if place[1] != SCALAR}
    return {
        count: whole
        for count, groups in sizes.items()
        for whole, size in sizes.items()
        if group > 1 and size >= group and groups == -(-size // group) and count[0] != whole[0]
    }


def _regrouped(
    change: Change, path: str, value: int, counts: Mapping[SizeSite, SizeSite]
) -> Change:
    def regroup(call: Call) -> Call:
        sizes = places(call)
        moved = {count: -(-sizes[whole] // value) for count, whole in counts.items()}
        return with_argument(resized(call, sizes | moved), path, value)

    return replace(change, apply=on_call(regroup), may_ignore=False)


def _with_room(change: Change, path: str, value: int, call: Call) -> Iterator[Change]:
    """An offset needs a longer table or cache, so one axis of the tensors of one shape grows."""

    def grow(like: str, axis: int, call: Call) -> Call:
        sizes = places(call)
        tensors = call.tensors()
        for other, spec in tensors.items():
            if spec.shape == tensors[like].shape:
                sizes[other, axis] += value
        return with_argument(resized(call, sizes), path, value)

    shapes = {spec.shape: name for name, spec in reversed(distinct(call).items())}
    for shape, like in list(shapes.items())[:MOST_TENSORS]:
        for axis in range(len(shape))[-3:]:
            yield replace(change, apply=on_call(partial(grow, like, axis)))


def _other_groups(value: int, call: Call) -> list[int]:
    """Each smaller power of two, and sizes that are none but that the original's tiles divide."""
    settings = (each for launch in call.launches for each in launch.constants.values())
    tiles = {n for n in settings if type(n) is int and 16 <= n <= value and not value % n}
    thirds = [3 * tile for tile in sorted(tiles)[:2]] or [value * 3 // 4]
    return [*(value >> shift for shift in range(1, 6) if value >> shift), 2 * value, *thirds]


def _near_integers(value: int) -> list[int]:
    if value <= 0:
        return [1, 3] if value == 0 else [2 * value, 0]
    if value < 32:
        return [value // 2, 2 * value, value + 1]
    # A tile may divide the recorded value, or exceed the small sizes of a trial.
    lower = [n for n in (value // 4, 64, 32) if 16 <= n < value]
    return [value // 2, 2 * value, *lower, 19]


def _near_floats(value: float) -> list[float]:
    if value == 0 or not math.isfinite(value):
        return [0.5, 0.125]
    # Doubling an epsilon, or a bound that nothing reaches, changes no result.
    return [value / 2, 2 * value, *([] if 1e-2 <= abs(value) <= 2 else [math.copysign(0.5, value)])]


def _others(values: Sequence[Any], recorded: Any) -> list[Any]:
    return [value for value in dict.fromkeys(values) if value != recorded][:_MOST_VALUES]


def _integers(path: str, recorded: int, named: list[int], call: Call) -> Iterator[Alternatives]:
    counts = _group_counts(call, recorded)
    # A tile, or a length, that is too small leaves data out. That is no call to be held to.
    is_extent = (path, SCALAR) in places(call) or (is_power_of_two(recorded) and recorded >= 16)
    named = [value for value in named if abs(value) <= _LARGEST]
    near = _other_groups(recorded, call) if counts else _near_integers(recorded)
    if "seed" in name_of(path).lower():
        near = [_WIDE_SEED, *near]
    for value in _others([*named, *near], recorded):
        plain = setting(Aspect.NUMBER, path, value, may_ignore=not is_extent or value in named)
        if counts and value > 0:
            yield [_regrouped(plain, path, value, counts), replace(plain, may_ignore=False)]
        elif recorded == 0 and value == 3:
            yield [plain, *_with_room(plain, path, value, call)]
        else:
            yield [plain]


def _names(leaf: Named, facts: SourceFacts) -> list[Named]:
    if leaf.module == "torch" and leaf.qualname in FLOATS:
        return [replace(leaf, qualname=dtype) for dtype in FLOATS[:-1]]
    enum = leaf.qualname.rpartition(".")[0]
    return [replace(leaf, qualname=f"{enum}.{member}") for member in facts.members(enum)]


def other_values(
    path: str, recorded: Any, facts: SourceFacts, call: Call
) -> Iterator[Alternatives]:
    """`call` is the recorded one."""
    named = facts.named_values(path)
    options: list[Any] = [None] if None in named else []
    if type(recorded) is bool:
        options.append(not recorded)
    elif type(recorded) is int:
        yield from _integers(path, recorded, [n for n in named if type(n) is int], call)
    elif type(recorded) is float:
        bounds = [float(n) for n in named if type(n) is float or (type(n) is int and n >= 0)]
        bounds += [0.0, 1.0] if _PROBABILITY.search(name_of(path)) else []
        # A negative factor turns a maximum into a minimum.
        negated = [-recorded] if facts.selects() and not is_unsigned(path) else []
        for value in _others([*_near_floats(recorded), *negated, *bounds], recorded):
            yield [setting(Aspect.NUMBER, path, value)]
    elif type(recorded) is tuple:  # A default, such as an optimizer's betas.
        for at, item in ((at, x) for at, x in enumerate(recorded) if type(x) in (int, float)):
            other = item + 1 if type(item) is int else _near_floats(item)[0]
            yield [setting(Aspect.NUMBER, path, (*recorded[:at], other, *recorded[at + 1 :]))]
    elif isinstance(recorded, Named):
        options += _names(recorded, facts)
    if recorded is None or type(recorded) is str:
        options += [value for value in named if type(value) is str]
    for value in _others(options, recorded):
        yield [setting(Aspect.OPTION, path, value)]


def spellings(call: Call, facts: SourceFacts) -> Iterator[Alternatives]:
    """A tuple for an int, an int for a tuple, and keywords by position."""
    for name, value in (facts.defaults() | dict(call.arguments)).items():
        if type(value) is int and facts.has_spellings(name):
            for last in (value, value + 1):
                tuples = ((*[value] * others, last) for others in (1, 2, 0))
                yield [setting(Aspect.OPTION, name, each) for each in tuples]
        elif type(value) in (tuple, list) and facts.has_spellings(name):
            yield [setting(Aspect.OPTION, name, n) for n in value[:1] if type(n) is int]
    for words, arguments in _repacked(call, *facts.packs()):
        change = on_call(arguments)
        yield [Change(Aspect.OPTION, "arguments", words, words, change, may_ignore=True)]


def left_out(call: Call, original: SourceFacts, edited: SourceFacts) -> Iterator[Alternatives]:
    """Each argument that was given, where an edit has changed its default."""
    theirs = edited.defaults()
    for name, default in original.defaults().items():
        if name in call.arguments and (name not in theirs or theirs[name] != default):
            change = on_call(partial(_without, name))
            label = f"`{name}` left to its default"
            yield [
                Change(Aspect.OPTION, f"`{name}`", "its default", label, change, may_ignore=True)
            ]


def _repacked(call: Call, args: str, kwargs: str) -> Iterator[tuple[str, Callable[[Call], Call]]]:
    """Other ways to fill the `*args` and `**kwargs` of a launcher that sorts them out itself."""

    def repack(call: Call, *, moves: bool = False, nones: bool = True, cut: int = 0) -> Call:
        keywords = call.arguments.get(kwargs, {})
        given = [*call.arguments.get(args, ()), *(keywords.values() if moves else ())]
        kept = [each for each in given[: len(given) - cut] if nones or each is not None]
        return with_argument(_without(kwargs, call) if moves else call, args, tuple(kept))

    if args:
        yield "keywords given by position", partial(repack, moves=True)
        yield "keywords given by position, and no None", partial(repack, moves=True, nones=False)
        yield "no None among the arguments", partial(repack, nones=False)
        yield "the last argument left out", partial(repack, moves=True, cut=1)
    if call.arguments.get(kwargs):
        yield "no keywords", partial(_without, kwargs)


def _without(name: str, call: Call) -> Call:
    return replace(call, arguments={n: v for n, v in call.arguments.items() if n != name})


def _shape(axes: Axes, outcome: Outcome) -> tuple[int, ...]:
    tensors = outcome.tensors
    return tuple(tensors[path].shape[axis] for path, axis in axes)


def _shapes(outcome: Outcome) -> list[Axes]:
    """Those that biases, weights, residuals and masks have. The smallest come first."""
    wholes = [
        tuple((path, axis) for axis in range(len(tensor.shape)))
        for path, tensor in outcome.tensors.items()
        if tensor.shape
    ]
    found = [*wholes]
    for axes in wholes:
        found += [(axis,) for axis in reversed(axes)]
        found += [axes[-2:], axes[:-1]]
    for axes in (axes for axes in wholes if len(axes) > 2):
        for keys in (other[-2] for other in wholes if len(other) == len(axes)):
            found += [(*axes[:-1], keys), (axes[-2], keys), (axes[0], keys)]
        found.append((*axes[:2], axes[-1], axes[-1]))  # A recurrent state.
    by_shape = {_shape(axes, outcome): axes for axes in reversed(found) if axes}
    likeliest = sorted(by_shape.values(), key=found.index)[:_MOST_SHAPES]
    return sorted(likeliest, key=lambda axes: math.prod(_shape(axes, outcome)))


def _with_tensor(path: str, axes: Axes, dtype: str, case: Case, outcome: Outcome) -> Case:
    specs = case.call.tensors().values()
    shape = _shape(axes, outcome)
    values: Array | None = None
    if BOUNDARIES.search(name_of(path)):
        values = np.array([0, shape[0] // 3, shape[0]], dtype)
        shape = values.shape
    elif dtype == "bool":
        values = np.array([True, True, False])
    elif "int" in dtype:
        values = np.arange(1, 3, dtype=dtype)
    elif not dtype:
        floats = (spec for spec in specs if spec.dtype in FLOATS)
        main = max(floats, key=lambda spec: len(spec.shape), default=None)
        dtype = main.dtype if main else "float32"
    number = unused_number(case.call)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    spec = TensorSpec(shape, strides, 0, dtype, number, number, math.prod(shape), values=values)
    return replace(case, call=with_argument(case.call, path, spec))


def _tensors(path: str, base: Trial) -> list[Change]:
    """An empty dtype stands for that of the main input."""
    name = name_of(path).lower()
    dtypes = ["", "float32"]
    if BOUNDARIES.search(name) or _INDICES.search(name):
        dtypes = ["int32", "int64"]
    elif "mask" in name:
        dtypes = ["bool", ""]
    shapes = _shapes(base.outcome)
    if BOUNDARIES.search(name):
        shapes = [axes for axes in reversed(shapes) if len(axes) == 1]
    return [
        Change(
            Aspect.OPTION,
            f"`{path}`",
            A_TENSOR,
            f"a tensor for `{path}`",
            partial(_with_tensor, path, axes, dtype),
            may_ignore=bool(dtype) and dtype != "float32",
        )
        for dtype in dtypes
        for axes in shapes
    ]


def given(path: str, facts: SourceFacts, base: Trial) -> Iterator[Alternatives]:
    """For an argument that was None: a number, a dtype, or a tensor whose shape is guessed."""
    annotation = facts.annotation(path)
    name = name_of(path)
    if "dtype" in name or "dtype" in annotation:
        for dtype in FLOATS[:-1]:
            yield [setting(Aspect.OPTION, path, Named("torch", dtype))]
    elif "bool" in annotation:
        yield from ([setting(Aspect.OPTION, path, value)] for value in (True, False))
    elif "float" in annotation:
        yield [setting(Aspect.OPTION, path, 0.5)]
    elif "int" in annotation:
        yield [setting(Aspect.OPTION, path, value) for value in (3, 32)]
    elif not any(type(value) is str for value in facts.named_values(path)):
        # Code that only asks whether it was given takes a number too, and ignores it.
        numbers = [] if annotation else [setting(Aspect.OPTION, path, n) for n in (3, 32)]
        yield [*numbers, *_tensors(path, base)]


def omitted(base: Trial, facts: SourceFacts) -> Iterator[Alternatives]:
    """None in place of each tensor that the source compares with None."""
    for path in base.case.call.tensors():
        if None in facts.named_values(path):
            yield [setting(Aspect.OPTION, path, None)]
