"""The slow path: decides what one decorated function runs for a call that it has not seen."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from xeforge._compat import wrappers
from xeforge._core.errors import XeforgeError, describe
from xeforge._core.results import Key, Result
from xeforge._runtime import (
    format_1,
    guards,
    keys,
    live_source,
    options,
    places,
    result_cache,
    snapshot,
)
from xeforge._runtime.keys import Lookup
from xeforge._runtime.live_source import Decorated
from xeforge._runtime.notices import Untunable, warn_once
from xeforge._runtime.places import CallTarget
from xeforge._store import scratch, state, upgrade
from xeforge._store.keys import storable_kind

MISSING: Any = object()
_MOST_VERSIONS = 8
_MOST_REMEMBERED = 1 << 14
_MOST_SEARCHES = 4
"""For one kind and size. A guard may pin an argument that changes in every call."""
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _Collecting(threading.local):
    saved: list[Path] | None = None
    """While it is a list, calls are saved as in `record` mode, and noted in it."""
    folder: Path
    """The scratch folder that they are then saved in."""


collecting = _Collecting()
_all: weakref.WeakSet[Chooser] = weakref.WeakSet()
_reading = threading.RLock()
"""Python's parser cannot be used by two threads at once."""


def forget_all() -> None:
    """Makes every decorated function choose again."""
    for each in list(_all):
        each.table.clear()
        each._results.clear()


@dataclass(frozen=True)
class Dispatch:
    function: Any
    place: CallTarget | None = None
    result: Result | None = None
    """If the function is not the original."""
    lasts: bool = True
    expire: Callable[[], None] | None = None
    """After a failure, makes the chooser forget it once it is time to try again."""

    def running(self, function: Callable[..., Any]) -> Callable[..., Any]:
        placed = self.place.running(function) if self.place else function
        if (expire := self.expire) is None:
            return placed

        def run(*args: Any, **kwargs: Any) -> Any:
            expire()
            return placed(*args, **kwargs)

        return run


class Chooser:
    def __init__(self, decorated: Decorated) -> None:
        self.decorated = decorated
        self.original = decorated.original
        self.name = decorated.name
        self.table: dict[Any, Any] = {}
        """By the exact key that the generated code makes."""
        self.lock = threading.RLock()
        self._options = options.gathered(decorated.options)
        self._snapshot: snapshot.Snapshot | None = None
        self._versions: set[str] = set()
        self._results: dict[tuple[Key, str], list[Result]] = {}
        """By key and mode, those that may serve, best first."""
        self._loaded: dict[str, Any] = {}
        self._is_off = False
        self._saves = True
        self._retry_at = math.inf
        self.minds_device = False
        """Whether a tensor's GPU is part of the exact key, which costs each call a little."""
        self.guards: frozenset[str] = frozenset()
        """Those of the results that were considered. The exact key has the outcome of each."""
        _all.add(self)

    def rebinding(self) -> tuple[str, dict[str, Any]]:
        """An expression that is true once a global which the function uses has been bound anew."""
        tests = []
        names = dict[str, Any]()
        found = self._snapshot.guards if self._snapshot and not self._is_off else ()
        for number, (holder, name, value) in enumerate(found):
            place = f"[{name!r}]" if isinstance(holder, dict) else ".cell_contents"
            tests.append(f"_xf_holder{number}{place} is not _xf_value{number}")
            names |= {f"_xf_holder{number}": holder, f"_xf_value{number}": value}
        return " or ".join(tests) or "False", names

    def _current(self) -> snapshot.Snapshot:
        with _reading:
            if self._snapshot is None or not all(
                (holder.get(name, MISSING) if isinstance(holder, dict) else holder.cell_contents)
                is value
                for holder, name, value in self._snapshot.guards
            ):
                self.table.clear()
                self._loaded.clear()
                given = (self.original, self.name, self.decorated.kept, self.decorated.outer)
                self._snapshot = snapshot.take(*given)
                self._versions.add(self._snapshot.digest)
                if len(self._versions) > _MOST_VERSIONS:
                    raise Untunable("a global that it reads keeps changing")
            return self._snapshot

    def dtype_key(self, name: str) -> str:
        """The start of a tensor's part in the exact key."""
        return f"{name}.dtype, {name}.device" if self.minds_device else f"{name}.dtype"

    def remember(self, key: Any, value: Any) -> None:
        if len(self.table) >= _MOST_REMEMBERED:
            self.table.clear()
        self.table[key] = value

    def _warn(self, reason: str) -> None:
        warn_once(self, f"the original {self.name} runs, since {reason}")

    def give_up(self, reason: str) -> None:
        self._is_off = True
        self.table.clear()
        self._warn(reason)

    def _save(self, key: Key, question: Lookup, place: CallTarget, folder: Path | None) -> Path:
        """The tensors' values go into `folder` if one is given, and otherwise into the store."""
        from xeforge._runtime.saving import saved_call
        from xeforge._store import saved_calls

        key = replace(key, target="", triton="")
        upgrade.clean_once(state.folder())
        with _reading:
            earlier = saved_calls.read_if_sound(path := saved_calls.path_of(key))
            if folder is None and earlier and not earlier.spreads:
                return path
            saved = saved_call(self.name, self._current(), key, question, place, self._options)
            if folder is not None:
                return saved_calls.lend(saved, folder)
            saved_calls.write(saved)
        return path

    def _tuned(self, key: Key, question: Lookup, place: CallTarget) -> Result | None:
        try:
            storages = (tensor.untyped_storage() for tensor in question.outline.tensors)
            size = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
            with scratch.folder() as folder:
                save = partial(self._save, key, question, place, folder)
                return result_cache.tuned(self.name, key, place, self._options, save, size)
        except (Untunable, XeforgeError, OSError) as error:
            self._saves = False  # What is stored for its other keys still serves.
            self._warn(f"it cannot be tuned: {error}")
            return None

    def _expire(self) -> None:
        if time.time() > self._retry_at:
            self._retry_at = math.inf
            self.table.clear()
            self._results.clear()

    def _ranked(self, key: Key, question: Lookup, place: CallTarget, mode: str) -> list[Result]:
        if (key, mode) not in self._results:
            found = result_cache.exact(key, place.aliases)
            if found is None and mode == "tune" and self._saves:
                found = self._tuned(key, question, place)
            if found and found.failed_at and mode == "tune":
                self._warn(f"tuning failed: {found.reason}")
                self._retry_at = min(self._retry_at, result_cache.retry_time(found))
            is_refused = mode == "tune" and (found is None or found.failed_at)
            ranked = [] if is_refused else result_cache.nearest(self.name, key, place.aliases)
            self._results[key, mode] = ranked
        return self._results[key, mode]

    def _unverified(self, result: Result, key: Key, question: Lookup) -> str:
        """Why a result is not known to be right for the call. Empty if it is."""
        own = guards.of(result)
        ways: list[Sequence[str]] = [[]]
        with _reading:
            if result.is_format_1:
                given = (result, key, question.outline, self._current().text)
                ways = format_1.alternatives(*given, is_kernel=wrappers.is_kernel(self.original))
            self.guards = self.guards.union(own, *ways)
        if failing := guards.first_failing(own, question.arguments):
            return f"was verified only where {failing}"
        if all(guards.first_failing(way, question.arguments) for way in ways):
            return "is of format 1, and may be wrong for this call: tune and export it again"
        return ""

    def _first_valid(self, ranked: Iterable[Result], key: Key, question: Lookup) -> Result | None:
        for result in ranked:
            fits = result.shapes in ("", question.outline.shapes) and question.is_valid(result)
            if fits and not self._unverified(result, key, question):
                return result
        return None

    def _free_key(self, key: Key, question: Lookup, place: CallTarget) -> Key:
        """The first key of its series whose result, if it has one, is right for the call."""
        for _ in range(_MOST_SEARCHES - 1):
            found = result_cache.exact(key, place.aliases)
            if found is None or not self._unverified(found, key, question):
                break
            key = key.next()
        return key

    def _find(self, question: Lookup, place: CallTarget, mode: str) -> tuple[Result | None, bool]:
        """Also says whether the answer holds for the next such call."""
        outline = question.outline
        allows = options.allowed(self._options)
        kind = storable_kind(f"{outline.kind} {question.extra}".strip())
        where = place.target.name
        key = Key(self._current().digest, allows, kind, (*outline.sizes,), where, wrappers.VERSION)
        if mode != "frozen" and places.is_capturing():
            ranked = result_cache.nearest(self.name, key, place.aliases) if mode == "tune" else []
            return self._first_valid(ranked, key, question), False
        if mode == "record":
            key = self._free_key(key, question, place)
            if collecting.saved is None:
                self._save(key, question, place, None)
            else:
                collecting.saved.append(self._save(key, question, place, collecting.folder))
            return None, collecting.saved is None
        ranked = self._ranked(key, question, place, mode)
        for _ in range(_MOST_SEARCHES - 1 if mode == "tune" else 0):
            if ranked and self._unverified(ranked[0], key, question):
                key = key.next()
                ranked = self._ranked(key, question, place, mode)
        found = self._first_valid(ranked, key, question)
        if ranked and not found and (reason := self._unverified(ranked[0], key, question)):
            message = f"the original {self.name} runs for some calls, since its result {reason}"
            warn_once((self, "guard"), message)
        return found, True

    def _load(self, result: Result) -> Any:
        with _reading:
            if result.text not in self._loaded:
                namespace = live_source.load(result.text, self._current().live)
                self._loaded[result.text] = namespace[self.name]
            return self._loaded[result.text]

    def answer(self, question: Lookup) -> Dispatch:
        """Never fails, but for a mistake in the settings."""
        tensors = question.outline.tensors
        mode = "record" if collecting.saved is not None else options.mode()
        try:
            place = places.of(
                tensors, self._options, result_cache.bundled_targets() * (mode != "off")
            )
        except Untunable as error:
            # A launcher may have a path for the CPU, and its next call may be on the GPU.
            if mode != "off":
                warn_once((self, "place"), f"the original {self.name} runs where {error}")
            return Dispatch(self.original, lasts=False)
        if place.index is not None:
            self.minds_device = places.has_unlike_gpus(place.device)
        if self._is_off or mode == "off" or not all(tensor.numel() for tensor in tensors):
            return Dispatch(self.original, place)
        try:
            if not tensors:
                raise Untunable("it takes no tensor")
            result, lasts = self._find(question, place, mode)
            if result is None or not result.text:
                expire = self._expire if self._retry_at < math.inf else None
                return Dispatch(self.original, place, lasts=lasts, expire=expire)
            return Dispatch(self._load(result), place, result, lasts)
        except Warning:
            raise  # The program has asked for warnings to be errors.
        except Exception as error:
            cause = str(error) if isinstance(error, Untunable) else describe(error)
            self.give_up(f"it cannot be tuned: {cause}")
            return Dispatch(self.original, place)

    def stands_in(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the CPU's tensors stand for the GPU's."""
        return all(tensor.is_cpu for tensor in keys.tensors_in(dict(arguments)))


def is_plain(arguments: Mapping[str, Any]) -> bool:
    """False for the tensors of a tracer, of `vmap` and the like, which have no memory."""
    return all(
        type(each) in _PLAIN_TENSORS
        and each.layout is torch.strided
        and not each.is_meta
        and torch._C._has_storage(each)
        for each in keys.tensors_in(dict(arguments))
    )


def generate(source: str, names: Mapping[str, Any]) -> Callable[..., Any]:
    namespace = {"__name__": __name__, **names}
    exec(compile(source, "<xeforge>", "exec"), namespace)
    function: Callable[..., Any] = namespace["generated"]
    return function
