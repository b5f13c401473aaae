"""Sets the failing input against the nearest one of the same sizes on which all was well."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from xeforge._core.calls import Call, Config, Named, TensorSpec
from xeforge._core.causes import Cause, CauseKind
from xeforge._core.outcomes import Case
from xeforge._verify.comparer import CheckFailed, Mismatch
from xeforge._verify.domain import special_values
from xeforge._verify.trials import Trial

_MOST_DIFFERENCES = 2
_MOST_NAMES = 4
_MOST_CONFIGS = 4
_PLAIN_FILLS = ("fresh", "recorded")
_HINTS = {
    CauseKind.STRIDES: "It assumes a layout: look for a size and a stride in each other's place, "
    "and for a stride or a `.contiguous()` that it drops",
    CauseKind.ALIGNMENT: "It assumes that a tensor starts at an aligned address",
    CauseKind.DTYPE: "Look for a cast that the original makes and the edit lacks, or for a dtype "
    "that is written out or taken from another tensor",
    CauseKind.FLAG: "It drops or changes what the original does for that option",
    CauseKind.SCALAR: "It assumes the recorded value, or differs in what matters only at other "
    "values",
    CauseKind.ALIAS: "It writes an output before it has read all of an input that may be the same "
    "memory",
    CauseKind.GRADIENT: "Autograd sees torch's ops and not a kernel's work, and it refuses "
    "in-place and `out=` ops on such tensors",
    CauseKind.MASKED_LANES: "A masked `tl.load` needs `other=`, or its masked lanes must be kept "
    "out of the result",
    CauseKind.SECOND_CALL: "Something outlives a call or a launch: a kept result or buffer, or an "
    "output that is added to and not reset",
    CauseKind.CONFIG: "It depends on a tile size: the grid, the masks, what a loop carries and any "
    "scratch buffer must be right for each config",
    CauseKind.EMPTY: "Give what the original gives there: every output is still to be written, "
    "and a size of 0 may not be divided by",
    CauseKind.RANK: "It assumes the recorded number of axes",
}
_OVERFLOWS = "Look for an overflow: a narrower type, or a shift by the maximum that is off or lost"
_EXTREME = "A maximum or a minimum may start from, or be padded with, a value that can win"
_MASKS = (
    "Where a whole block is -inf or the lowest float, look for inf - inf, 0 * inf, 0 / 0, an "
    "overflow, or a finite `other=`"
)
_BY_VALUES = {
    special_values.NAN_UNREAD: "It loads elements that the original masks off, and NaN survives "
    "a product with 0 or a sum with -inf: mask the load itself",
    special_values.MINUS_INFINITY: _MASKS,
    special_values.LOWEST: _MASKS,
    "minus infinity values": _MASKS,
    "among the values of": "The original treats that value specially",
    "nearly overflow": _OVERFLOWS,
    "large values": _OVERFLOWS,
    "far below zero": f"{_EXTREME}, or an exponential lacks its shift by the maximum",
    "negative values": _EXTREME,
    "tied values": "It breaks ties otherwise than the original",
    "tiny values": "Look at each epsilon and small constant, and for an underflow",
    "zeros values": "Look for 0 / 0, at each epsilon, and at how ties are broken",
}
"""By words in the input's label. The first that fits counts."""


def _named(paths: list[str]) -> str:
    more = ", ..." if len(paths) > _MOST_NAMES else ""
    return ", ".join(f"`{path}`" for path in paths[:_MOST_NAMES]) + more


def _sharing(call: Call) -> set[tuple[str, str]]:
    specs = call.tensors().items()
    return {(a, b) for a, one in specs for b, two in specs if a < b and one.storage == two.storage}


def _of_tensors(right: Call, wrong: Call) -> Iterator[tuple[CauseKind, str]]:
    old = right.tensors()
    pairs = {path: (old[path], spec) for path, spec in wrong.tensors().items() if path in old}

    def changed(attribute: str) -> list[str]:
        return [p for p, (a, b) in pairs.items() if getattr(a, attribute) != getattr(b, attribute)]

    if paths := changed("dtype"):
        was, now = pairs[paths[0]]
        yield CauseKind.DTYPE, f"{_named(paths)} in {now.dtype} instead of {was.dtype}"
    if shared := sorted(_sharing(wrong) - _sharing(right)):
        yield CauseKind.ALIAS, f"`{shared[0][0]}` and `{shared[0][1]}` in the same memory"
    elif paths := changed("strides"):
        was, now = pairs[paths[0]]
        strides = f"{list(now.strides)} instead of {list(was.strides)}"
        yield CauseKind.STRIDES, f"other strides for {_named(paths)}, such as {strides}"
    elif paths := changed("offset"):
        yield CauseKind.ALIGNMENT, f"{_named(paths)} at another offset in its storage"
    if paths := changed("requires_grad"):
        yield (
            CauseKind.GRADIENT,
            f"`requires_grad={pairs[paths[0]][1].requires_grad}` for {_named(paths)}",
        )
    if paths := changed("on_device"):
        yield CauseKind.DEVICE, f"{_named(paths)} on another device"


def _shown(leaf: Any, label: str) -> str:
    """A string may be a secret, unless the verifier has taken it from the source."""
    if isinstance(leaf, TensorSpec):
        return "a tensor"
    if isinstance(leaf, Named):
        return leaf.qualname
    is_plain = leaf is None or isinstance(leaf, int | float) or repr(leaf) in label
    return repr(leaf) if is_plain else "another value"


def _of_arguments(right: Call, wrong: Call, label: str) -> Iterator[tuple[CauseKind, str]]:
    old, new = (dict(call.leaves()) for call in (right, wrong))
    found: dict[CauseKind, list[str]] = {}
    for path in dict.fromkeys([*new, *old]):
        was, now = old.get(path, ...), new.get(path, ...)
        if all(isinstance(each, TensorSpec) for each in (was, now)) or repr(was) == repr(now):
            continue
        if now is ... and any(other.startswith(f"{path}[") for other in new):
            continue  # A number has become a tuple, whose items are told of.
        is_number = type(now) in (int, float) and (path in old or path.isidentifier())
        words = f"`{path}` left out" if now is ... else f"`{path}` = {_shown(now, label)}"
        found.setdefault(CauseKind.SCALAR if is_number else CauseKind.FLAG, []).append(words)
    yield from ((kind, ", ".join(words[:_MOST_NAMES])) for kind, words in found.items())


def _values(case: Case) -> object:
    """What is special about its values, if anything is."""
    if case.label.startswith(special_values.UNEVEN):
        return case.label
    return case.planted or (case.values not in _PLAIN_FILLS and case.values)


def _differences(right: Trial, wrong: Trial) -> dict[CauseKind, str]:
    old, new = right.case, wrong.case
    found = dict(_of_tensors(old.call, new.call))
    for kind, words in _of_arguments(old.call, new.call, new.label):
        # Strides and dtypes that are passed as arguments follow their tensors.
        follows = CauseKind.STRIDES if kind is CauseKind.SCALAR else CauseKind.DTYPE
        if follows not in found or words.partition(" =")[0] in new.label:
            found[kind] = words
    if old.call.autocast != new.call.autocast:
        found[CauseKind.DTYPE] = "another setting of autocast"
    if _values(old) != _values(new):
        found[CauseKind.VALUES] = (
            new.label.partition(", with ")[0] if _values(new) else "its values"
        )
    if repr(old.undefined) != repr(new.undefined):
        found[CauseKind.MASKED_LANES] = f"{new.undefined} in lanes that a load masks off"
    if (right.run.tune, right.run.earlier_calls) != (wrong.run.tune, wrong.run.earlier_calls):
        again = "a second call with new values in the same tensors, and "
        words = "autotuners that run all their configs first"
        found[CauseKind.SECOND_CALL] = again + words if wrong.run.earlier_calls else words
    if new.earlier or wrong.run.earlier_calls > 1:
        found[CauseKind.SECOND_CALL] = "earlier calls with other arguments"
    if (right.run.device, right.run.platform) != (wrong.run.device, wrong.run.platform):
        found[CauseKind.DEVICE] = f"the {wrong.run.platform or wrong.run.device} device"
    return found


def _has_same_sizes(right: Trial, wrong: Trial) -> bool:
    old = right.case.call.tensors()
    new = wrong.case.call.tensors()
    shared = old.keys() & new.keys()
    if shared and "` = " in wrong.case.label:
        # A table of scales follows the size of a group.
        shared = {max(sorted(shared), key=lambda path: new[path].numel)}
    return bool(shared) and all(old[path].shape == new[path].shape for path in shared)


def _hint(kind: CauseKind, words: str) -> str:
    if kind is CauseKind.VALUES:
        return next((hint for sign, hint in _BY_VALUES.items() if sign in words), "")
    return _HINTS.get(kind, "")


def _from_differences(found: Mapping[CauseKind, str]) -> list[Cause]:
    lead = "It is right on a like input, but wrong with"
    if len(found) == 1:
        return [Cause(kind, f"{lead} {words}", _hint(kind, words)) for kind, words in found.items()]
    # Which of them is to blame is not known.
    return [Cause(next(iter(found)), f"{lead} {' and '.join(found.values())}")]


def _settings(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def _by_config(mismatch: Mismatch) -> list[Cause]:
    got, run = mismatch.got, mismatch.run
    if run.tune or run.device != "interpreter":
        return []
    for step in range(1, min(got.configs, _MOST_CONFIGS)):
        try:
            other = mismatch.comparer.compare(mismatch.candidate, mismatch.trial, run.config - step)
        except CheckFailed:
            continue
        for right, wrong in zip(other.choices, got.choices, strict=False):
            if not other.trouble and right.kernel == wrong.kernel and right.chosen != wrong.chosen:
                evidence = (
                    f"On this input {right.kernel} is right with {_settings(right.chosen)}, "
                    f"and wrong with {_settings(wrong.chosen)}"
                )
                return [Cause(CauseKind.CONFIG, evidence, _HINTS[CauseKind.CONFIG])]
    return []


def _by_form(mismatch: Mismatch) -> list[Cause]:
    """Empty tensors and other ranks, if no such input has passed."""
    tensors = mismatch.trial.case.call.tensors()
    passed = [trial.case.call.tensors() for trial in mismatch.passed]
    for path, spec in tensors.items():
        others = [each[path] for each in passed if path in each]
        if others and not spec.numel:
            evidence = f"It is right on tensors that have elements, and `{path}` has none here"
            return [Cause(CauseKind.EMPTY, evidence, _HINTS[CauseKind.EMPTY])]
        if others and all(len(each.shape) != len(spec.shape) for each in others):
            evidence = (
                f"It is right where `{path}` has {len(others[0].shape)} axes, "
                f"and here it has {len(spec.shape)}"
            )
            return [Cause(CauseKind.RANK, evidence, _HINTS[CauseKind.RANK])]
    return []


def causes(mismatch: Mismatch) -> list[Cause] | None:
    """None if no input of these sizes has passed, so that the sizes may be to blame."""
    if found := _by_config(mismatch) or _by_form(mismatch):
        return found
    wrong = mismatch.trial
    alike = [t for t in mismatch.passed if t is not wrong and _has_same_sizes(t, wrong)]
    if not alike:
        return None
    nearest = min((_differences(trial, wrong) for trial in alike), key=len)
    return _from_differences(nearest) if 0 < len(nearest) <= _MOST_DIFFERENCES else []
