"""Ways to vary a call's tensors: their dtypes, aliases, gradients and layouts."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import partial

import numpy as np

from xeforge._core.calls import Call, ObjectSpec, TensorSpec
from xeforge._core.outcomes import Case, Outcome
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.trials import MOST_TENSORS, Trial

FLOATS = ("float16", "bfloat16", "float32", "float64")
MORE_AXES = "one more axis"
_MOST_BROADCAST = 4


class Aspect(IntEnum):
    """Changes apply in this order, since a new tensor must be there before its dtype can change."""

    NUMBER = auto()
    OPTION = auto()
    """A flag, a choice among names, or an optional argument."""
    DTYPE = auto()
    GRADIENT = auto()
    ALIAS = auto()
    LAYOUT = auto()


BY_CONFIG = (Aspect.OPTION, Aspect.NUMBER, Aspect.ALIAS)
"""The changes under which one tile size may be right, and another wrong."""


@dataclass(frozen=True, eq=False)
class Change:
    """One way to vary a call, such as another dtype or value, that can be applied at any size."""

    aspect: Aspect
    subject: str
    """What it varies, such as `dtypes` or an argument's path."""
    value: str
    label: str
    apply: Callable[[Case, Outcome], Case]
    """It is also given what the original did on the unchanged case."""
    may_ignore: bool = False
    """Whether the original may rightly leave more of its inputs unread than before."""
    may_skip: bool = False
    """Whether it may rightly leave more of its outputs unwritten."""


def on_call(change: Callable[[Call], Call]) -> Callable[[Case, Outcome], Case]:
    return lambda case, _: replace(case, call=change(case.call))


def distinct(call: Call) -> dict[str, TensorSpec]:
    """Each tensor under the first of its paths."""
    first: dict[int, str] = {}
    tensors = call.tensors()
    return {p: spec for p, spec in tensors.items() if first.setdefault(spec.identity, p) == p}


def with_tensor(call: Call, new: TensorSpec) -> Call:
    """In place of the one with its identity, under all of that one's paths."""
    return call.map_tensors(lambda spec: new if spec.identity == new.identity else spec)


def unused_number(call: Call) -> int:
    """For the identity and the storage of a new tensor. All later ones are unused too."""
    return 1 + max((max(s.identity, s.storage) for s in call.tensors().values()), default=0)


def modified(outcome: Outcome) -> set[str]:
    """The arguments that a call wrote to."""
    tensors = outcome.tensors.items()
    return {path for path, t in tensors if t.initial is not None and not t.initial.all()}


def _retyped(paths: Sequence[str], dtype: str) -> Callable[[Call], Call]:
    def change(call: Call) -> Call:
        tensors = call.tensors()
        storages = {tensors[path].storage for path in paths if path in tensors}

        def retype(spec: TensorSpec) -> TensorSpec:
            if spec.storage not in storages:
                return spec
            if spec.is_float and "int" in dtype:
                # Beyond 2^24, so that a detour through float32 shows.
                pool = np.random.default_rng(0).integers(-(1 << 26), 1 << 26, 1021)
                return replace(spec, dtype=dtype, values=pool, requires_grad=False, parameter=False)
            if spec.dtype == "bool" and spec.values is not None:
                # Any integer but zero stands for True.
                return replace(spec, dtype=dtype, values=2 * spec.values.astype(dtype))
            return replace(spec, dtype=dtype)

        return call.map_tensors(retype)

    return change


def _all_retyped(old: Sequence[str], new: str) -> Callable[[Call], Call]:
    """Arguments that name one of the old dtypes follow the tensors."""

    def change(call: Call) -> Call:
        paths = [path for path, spec in call.tensors().items() if spec.dtype in old]
        return _retyped(paths, new)(call).retyped(old, new)

    return change


def dtypes(base: Trial, facts: SourceFacts, *, has_fp64: bool) -> Iterator[Change]:
    def change(value: str, label: str, retype: Callable[[Call], Call]) -> Change:
        return Change(Aspect.DTYPE, "dtypes", value, label, on_call(retype))

    tensors = {p: s for p, s in distinct(base.case.call).items() if facts.may_read(p)}
    floats = {path: spec for path, spec in tensors.items() if spec.dtype in FLOATS}
    main = max(floats.values(), key=lambda spec: len(spec.shape), default=None)
    if main:
        for dtype in FLOATS if has_fp64 else FLOATS[:-1]:
            if dtype != main.dtype:
                yield change(dtype, f"{dtype} tensors", _all_retyped([main.dtype], dtype))
            if {spec.dtype for spec in floats.values()} - {main.dtype, dtype}:
                yield change(dtype, f"only {dtype} tensors", _all_retyped(FLOATS, dtype))
        if not facts.has_float_arithmetic():
            yield change("int32", "int32 in place of floats", _all_retyped(FLOATS, "int32"))
    alone = list(floats.items())[:MOST_TENSORS] if len(floats) > 1 else []
    for position, (path, spec) in enumerate(alone):
        others = ["float32" if spec.item_bytes != 4 else "float16"]
        if spec.item_bytes == 2 and position < 2:
            others.append("float16" if spec.dtype == "bfloat16" else "bfloat16")
        for dtype in others:
            yield change("mixed", f"a {dtype} `{path}`", _retyped([path], dtype))
    masks = [path for path, spec in tensors.items() if spec.dtype == "bool"]
    for path, dtype in itertools.product(masks[:2], ("int32", "uint8")):
        yield change("integer masks", f"{dtype} for the mask `{path}`", _retyped([path], dtype))
    for old, new in (("int32", "int64"), ("int64", "int32")):
        pools = [spec.values for spec in tensors.values() if spec.dtype == old]
        if pools and all(pool is None or np.abs(pool).max(initial=0) < 1 << 31 for pool in pools):
            yield change(new, f"{new} in place of {old}", _all_retyped([old], new))


def _aliased(target: str, source: str) -> Change:
    def change(call: Call) -> Call:
        tensors = call.tensors()
        if not {source, target} <= tensors.keys() or tensors[source].shape != tensors[target].shape:
            return call
        identity = tensors[target].identity
        return call.map_tensors(lambda s: tensors[source] if s.identity == identity else s)

    words = f"`{target}` is `{source}`"
    return Change(Aspect.ALIAS, "aliases", words, words, on_call(change))


def after(first: Change, second: Change) -> Change:
    def apply(case: Case, outcome: Outcome) -> Case:
        return second.apply(first.apply(case, outcome), outcome)

    return replace(second, apply=apply, may_ignore=first.may_ignore)


def aliases(trial: Trial) -> Iterator[Change]:
    """Each argument that is written, as the same tensor as another."""
    tensors = distinct(trial.case.call)
    written = modified(trial.outcome)
    for target, source in itertools.product(sorted(written & tensors.keys()), tensors):
        one = tensors[target]
        other = tensors[source]
        is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
        if source not in written and is_alike and one.storage != other.storage:
            yield _aliased(target, source)


def separated(base: Trial) -> Iterator[list[Change]]:
    """Each argument that was recorded as the same tensor as another, as one of its own.

    Integers are halved, if the original takes that, since a copy would hold the same ones.
    """

    def apart(path: str, halves: bool, call: Call) -> Call:
        number = unused_number(call)
        own = replace(call.tensors()[path], identity=number, storage=number)
        if halves and own.has_index_type and own.values is not None:
            own = replace(own, values=np.where(own.values > 1, own.values // 2, own.values))
        return call.map(lambda at, leaf: own if at == path else leaf)

    call = base.case.call
    repeats = [path for path in call.tensors() if path not in distinct(call) and "._" not in path]
    for path in repeats[:MOST_TENSORS]:
        label = f"a tensor of its own for `{path}`"
        ways = (on_call(partial(apart, path, halves)) for halves in (True, False))
        yield [Change(Aspect.LAYOUT, "aliases", label, label, way) for way in ways]


def gradients(base: Trial) -> Change:
    def learn(spec: TensorSpec) -> TensorSpec:
        is_weight = spec.dtype in FLOATS and not spec.is_array
        return replace(spec, requires_grad=True, parameter=True) if is_weight else spec

    # Autograd calls the methods of a function with gradients turned off.
    arguments = base.case.call.arguments.values()
    in_autograd = any(isinstance(each, ObjectSpec) and each.kind == "context" for each in arguments)

    def change(call: Call) -> Call:
        return replace(call.map_tensors(learn), grad_enabled=call.grad_enabled or not in_autograd)

    label = "parameters that require gradients"
    return Change(Aspect.GRADIENT, "tensors", label, label, on_call(change))


def _batched(call: Call) -> Call:
    """The tensors that have the shape of the first, with one more axis in front."""
    first = next(iter(call.tensors().values()))

    def grow(spec: TensorSpec) -> TensorSpec:
        if spec.shape != first.shape or not spec.is_float or spec.offset:
            return spec
        strides = (spec.extent, *spec.strides)
        values = None if spec.values is None else spec.values.reshape(-1)
        shape = (2, *spec.shape)
        return replace(spec, shape=shape, strides=strides, extent=2 * spec.extent, values=values)

    return call.map_tensors(grow)


def _squeezed(call: Call) -> Call:
    def squeeze(spec: TensorSpec) -> TensorSpec:
        if len(spec.shape) < 2 or spec.shape[-1] != 1:
            return spec
        values = None if spec.values is None else spec.values.reshape(-1)
        return replace(spec, shape=spec.shape[:-1], strides=spec.strides[:-1], values=values)

    return call.map_tensors(squeeze)


def _misaligned(call: Call) -> Call:
    return call.map_tensors(lambda s: replace(s, offset=s.offset + 1, extent=s.extent + 1))


def _thinned(path: str, axis: int) -> Callable[[Call], Call]:
    def change(call: Call) -> Call:
        spec = call.tensors()[path]
        shape = tuple(1 if at == axis else size for at, size in enumerate(spec.shape))
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        values = None if spec.values is None else spec.values.reshape(-1)
        thin = replace(spec, shape=shape, strides=strides, offset=0, extent=math.prod(shape))
        return with_tensor(call, replace(thin, values=values))

    return change


def broadcasts(base: Trial) -> Iterator[Change]:
    """Where torch combines tensors of one shape, it also takes one with an axis of 1."""
    tensors = distinct(base.case.call) if base.outcome.torch_work else {}
    shapes = Counter(spec.shape for spec in tensors.values())
    storages = Counter(spec.storage for spec in tensors.values())
    read = (p for p in tensors if p not in modified(base.outcome))
    twins = [p for p in read if shapes[tensors[p].shape] > 1 == storages[tensors[p].storage]]
    for path in twins[:_MOST_BROADCAST]:
        for axis in (at for at, size in enumerate(tensors[path].shape) if size > 1):
            label = f"`{path}` broadcast along axis {axis}"
            yield Change(
                Aspect.LAYOUT, "tensors", "broadcast", label, on_call(_thinned(path, axis))
            )


def layouts(base: Trial, facts: SourceFacts) -> Iterator[Change]:
    if base.case.call.tensors():
        if facts.mentions("^(n?dim|ndimension|len|reshape|view|view_as|flatten|numel)$"):
            for label, change in ((MORE_AXES, _batched), ("one axis fewer", _squeezed)):
                yield Change(Aspect.LAYOUT, "tensors", label, label, on_call(change))
        label = "slices that are not aligned"
        yield Change(Aspect.LAYOUT, "tensors", label, label, on_call(_misaligned))


def _with_items(names: Sequence[str], count: int) -> Callable[[Call], Call]:
    """Each list cut to so many items, or with a new tensor like its first."""

    def change(call: Call) -> Call:
        arguments = dict(call.arguments)
        for number, name in enumerate(names, unused_number(call)):
            first = (old := arguments[name])[0]
            is_tensor = isinstance(first, TensorSpec)
            more = replace(first, identity=number, storage=number) if is_tensor else first
            arguments[name] = type(old)([*old, more][:count])
        return replace(call, arguments=arguments)

    return change


def list_lengths(base: Trial, facts: SourceFacts) -> Iterator[Change]:
    """A list of tensors changes its length together with all lists that are as long."""
    arguments = base.case.call.arguments
    lists = {
        name: value
        for name, value in arguments.items()
        if type(value) in (list, tuple) and value and name not in facts.packs()
    }
    of_tensors = [n for n, own in lists.items() if all(isinstance(x, TensorSpec) for x in own)]
    for length in dict.fromkeys(len(lists[name]) for name in of_tensors):
        names = [n for n in of_tensors if len(lists[n]) == length]
        subject = f"the length of `{names[0]}`"
        names += [n for n, own in lists.items() if len(own) == length and n not in names]
        for count in sorted({0, 1, length - 1, length + 1} - {length}):
            label = f"{count} items in `{names[0]}`"
            yield Change(
                Aspect.LAYOUT, subject, str(count), label, on_call(_with_items(names, count))
            )
