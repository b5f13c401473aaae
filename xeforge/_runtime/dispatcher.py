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
from xeforge._execution import gpu
from xeforge._runtime import call_target, guards, keys, live_source, options, result_cache, snapshot
from xeforge._runtime.call_target import CallTarget
from xeforge._runtime.keys import Lookup
from xeforge._runtime.live_source import Decorated
from xeforge._runtime.notices import Untunable, warn_once
from xeforge._store import scratch, state, upgrade
from xeforge._store.layouts import storable_kind

MISSING: Any = object()
_MAX_VERSIONS = 8
_MAX_TABLE_SIZE = 1 << 14
_MAX_SEARCHES = 4
"""For one kind and size. A guard may pin an argument that changes in every call."""
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _CallCollector(threading.local):
    """Lets `optimize_module` gather the calls that decorated functions get in this thread."""

    saved: list[Path] | None = None
    """While it is a list, calls are saved as in `record` mode, and noted in it."""
    folder: Path
    """The scratch folder that they are then saved in."""


collector = _CallCollector()
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_parser_lock = threading.RLock()
"""Python's parser cannot be used by two threads at once."""


def forget_all() -> None:
    """Makes every decorated function look its results up again."""
    for each in list(_dispatchers):
        each.table.clear()
        each._results.clear()


@dataclass(frozen=True)
class Dispatch:
    """What is to run for a call: the original, or the function of a tuned result."""

    function: Any
    where: CallTarget | None = None
    result: Result | None = None
    """If the function is not the original."""
    is_cacheable: bool = True
    expire: Callable[[], None] | None = None
    """After a failure, makes the dispatcher forget it once it is time to try again."""

    def running(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, wrapped so that it runs on the call's device and checks for a retry."""
        placed = self.where.running(function) if self.where else function
        if (expire := self.expire) is None:
            return placed

        def run(*args: Any, **kwargs: Any) -> Any:
            expire()
            return placed(*args, **kwargs)

        return run


class Dispatcher:
    """Finds, tunes and loads the results of one decorated function.

    A subclass generates the fast path, which looks a call's exact key up in `table`. It calls
    `dispatch` on a miss.
    """

    def __init__(self, decorated: Decorated) -> None:
        self.decorated = decorated
        self.original = decorated.original
        self.name = decorated.name
        self.table: dict[Any, Any] = {}
        """What to run, by the exact key that the generated code makes."""
        self._types: dict[str, type | None] = {}
        """The type of each run-time argument, or None once it has had several."""
        self._generated_from: Any = None
        """All that the generated code depends on, so that it is made again only on a change."""
        self.lock = threading.RLock()
        self._options = options.gathered(decorated.options)
        self._snapshot: snapshot.Snapshot | None = None
        self._versions: set[str] = set()
        self._results: dict[tuple[Key, str], list[Result]] = {}
        """By key and mode, those that may serve, best first."""
        self._loaded: dict[str, Any] = {}
        self._is_off = False
        self._can_tune = True
        self._retry_at = math.inf
        self.keys_on_device = False
        """Whether a tensor's GPU is part of the exact key, which costs each call a little."""
        self.guards: frozenset[str] = frozenset()
        """The guards of every result that was considered. The exact key has each one's outcome."""
        _dispatchers.add(self)

    def rebinding_test(self) -> tuple[str, dict[str, Any]]:
        """An expression that is true once a global which the function uses has been bound anew."""
        tests = []
        names: dict[str, Any] = {}
        found = self._snapshot.bindings if self._snapshot and not self._is_off else ()
        for number, (container, name, value) in enumerate(found):
            access = f"[{name!r}]" if isinstance(container, dict) else ".cell_contents"
            tests.append(f"_xf_holder{number}{access} is not _xf_value{number}")
            names |= {f"_xf_holder{number}": container, f"_xf_value{number}": value}
        return " or ".join(tests) or "False", names

    def _snapshot_now(self) -> snapshot.Snapshot:
        """The function's snapshot, taken again if a global that it uses has been rebound."""
        with _parser_lock:
            if self._snapshot is None or self._snapshot.is_stale():
                self.table.clear()
                self._loaded.clear()
                given = (self.original, self.name, self.decorated.file_lines, self.decorated.outer)
                self._snapshot = snapshot.take(*given)
                self._versions.add(self._snapshot.digest)
                if len(self._versions) > _MAX_VERSIONS:
                    raise Untunable("a global that it reads keeps changing")
            return self._snapshot

    def dtype_key(self, name: str) -> str:
        """The start of a tensor's part in the exact key."""
        return f"{name}.dtype, {name}.device" if self.keys_on_device else f"{name}.dtype"

    def remember(self, key: Any, value: Any) -> None:
        if len(self.table) >= _MAX_TABLE_SIZE:
            self.table.clear()
        self.table[key] = value

    def _warn(self, reason: str) -> None:
        warn_once(self, f"the original {self.name} runs, since {reason}")

    def give_up(self, reason: str) -> None:
        self._is_off = True
        self.table.clear()
        self._warn(reason)

    def _save(self, key: Key, lookup: Lookup, where: CallTarget, folder: Path | None) -> Path:
        """Saves the call, with its tensors' values in `folder` if given, or else in the store."""
        from xeforge._runtime.saving import saved_call
        from xeforge._store import saved_calls

        key = replace(key, target="", triton="")
        upgrade.clean_once(state.folder())
        with _parser_lock:
            earlier = saved_calls.read_if_sound(path := saved_calls.path_of(key))
            if folder is None and earlier and not earlier.spreads:
                return path
            saved = saved_call(self.name, self._snapshot_now(), key, lookup, where, self._options)
            if folder is not None:
                return saved_calls.lend(saved, folder)
            saved_calls.write(saved)
        return path

    def _tune(self, key: Key, lookup: Lookup, where: CallTarget) -> Result | None:
        try:
            storages = (tensor.untyped_storage() for tensor in lookup.outline.tensors)
            size = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
            with scratch.folder() as folder:
                save = partial(self._save, key, lookup, where, folder)
                return result_cache.tuned(self.name, key, where, self._options, save, size)
        except (XeforgeError, OSError) as error:
            self._can_tune = False  # What is stored for its other keys still serves.
            self._warn(f"it cannot be tuned: {error}")
            return None

    def _expire(self) -> None:
        if time.time() > self._retry_at:
            self._retry_at = math.inf
            self.table.clear()
            self._results.clear()

    def _candidates(self, key: Key, lookup: Lookup, where: CallTarget, mode: str) -> list[Result]:
        """The results that may serve the key, best first. It tunes if the mode allows that."""
        if (key, mode) not in self._results:
            found = result_cache.exact(key, where.aliases)
            if found is None and mode == "tune" and self._can_tune:
                found = self._tune(key, lookup, where)
            if found and found.failed_at and mode == "tune":
                self._warn(f"tuning failed: {found.reason}")
                self._retry_at = min(self._retry_at, result_cache.retry_time(found))
            is_refused = mode == "tune" and (found is None or found.failed_at)
            ranked = [] if is_refused else result_cache.nearest(self.name, key, where.aliases)
            self._results[key, mode] = ranked
        return self._results[key, mode]

    def _why_unverified(self, result: Result, key: Key, lookup: Lookup) -> str:
        """Why a result is not known to be right for the call. Empty if it is."""
        own = guards.of(result)
        ways: list[Sequence[str]] = [[]]
        with _parser_lock:
            if result.is_format_1:
                given = (result, key, lookup.outline, self._snapshot_now().text)
                ways = guards.for_format_1(*given, is_kernel=wrappers.is_kernel(self.original))
            self.guards = self.guards.union(own, *ways)
        if failing := guards.first_failing(own, lookup.arguments):
            return f"was verified only where {failing}"
        if all(guards.first_failing(way, lookup.arguments) for way in ways):
            return "is of format 1, and may be wrong for this call: tune and export it again"
        return ""

    def _first_valid(self, ranked: Iterable[Result], key: Key, lookup: Lookup) -> Result | None:
        for result in ranked:
            fits = result.shapes in ("", lookup.outline.shapes) and lookup.is_valid(result)
            if fits and not self._why_unverified(result, key, lookup):
                return result
        return None

    def _key_to_record(self, key: Key, lookup: Lookup, where: CallTarget) -> Key:
        """The first key of its series whose result, if it has one, is right for the call."""
        for _ in range(_MAX_SEARCHES - 1):
            found = result_cache.exact(key, where.aliases)
            if found is None or not self._why_unverified(found, key, lookup):
                break
            key = key.next()
        return key

    def _find(self, lookup: Lookup, where: CallTarget, mode: str) -> tuple[Result | None, bool]:
        """The call's result, if it has one, and whether that holds for the next such call."""
        outline = lookup.outline
        allows = options.allowed(self._options)
        kind = storable_kind(f"{outline.kind} {lookup.extra}".strip())
        digest = self._snapshot_now().digest
        key = Key(digest, allows, kind, tuple(outline.sizes), where.target.name, wrappers.VERSION)
        if mode != "frozen" and gpu.is_capturing():
            ranked = result_cache.nearest(self.name, key, where.aliases) if mode == "tune" else []
            return self._first_valid(ranked, key, lookup), False
        if mode == "record":
            key = self._key_to_record(key, lookup, where)
            if collector.saved is None:
                self._save(key, lookup, where, None)
            else:
                collector.saved.append(self._save(key, lookup, where, collector.folder))
            return None, collector.saved is None
        ranked = self._candidates(key, lookup, where, mode)
        for _ in range(_MAX_SEARCHES - 1):
            if mode == "tune" and ranked and self._why_unverified(ranked[0], key, lookup):
                key = key.next()
                ranked = self._candidates(key, lookup, where, mode)
        found = self._first_valid(ranked, key, lookup)
        if ranked and not found and (reason := self._why_unverified(ranked[0], key, lookup)):
            message = f"the original {self.name} runs for some calls, since its result {reason}"
            warn_once((self, "guard"), message)
        return found, True

    def _load(self, result: Result) -> Any:
        with _parser_lock:
            if result.text not in self._loaded:
                namespace = live_source.load(result.text, self._snapshot_now().live)
                self._loaded[result.text] = namespace[self.name]
            return self._loaded[result.text]

    def dispatch(self, lookup: Lookup) -> Dispatch:
        """Decides what runs. It raises only for a mistake in the settings."""
        tensors = lookup.outline.tensors
        mode = "record" if collector.saved is not None else options.mode()
        try:
            bundled = [] if mode == "off" else result_cache.bundled_targets()
            where = call_target.of(tensors, self._options, bundled)
        except Untunable as error:
            # A launcher may have a path for the CPU, and its next call may be on the GPU.
            if mode != "off":
                warn_once((self, "device"), f"the original {self.name} runs where {error}")
            return Dispatch(self.original, is_cacheable=False)
        if where.index is not None:
            self.keys_on_device = call_target.has_unlike_gpus(where.device)
        if self._is_off or mode == "off" or not all(tensor.numel() for tensor in tensors):
            return Dispatch(self.original, where)
        try:
            if not tensors:
                raise Untunable("it takes no tensor")
            result, is_cacheable = self._find(lookup, where, mode)
            if result is None or not result.text:
                expire = self._expire if self._retry_at < math.inf else None
                return Dispatch(self.original, where, is_cacheable=is_cacheable, expire=expire)
            return Dispatch(self._load(result), where, result, is_cacheable)
        except Warning:
            raise  # The program has asked for warnings to be errors.
        except Exception as error:
            self.give_up(f"it cannot be tuned: {describe(error)}")
            return Dispatch(self.original, where)


def is_plain(arguments: Mapping[str, Any]) -> bool:
    """False for the tensors of a tracer, of `vmap` and the like, which have no memory."""
    return all(
        type(each) in _PLAIN_TENSORS
        and each.layout is torch.strided
        and not each.is_meta
        and torch._C._has_storage(each)
        for each in keys.tensors_in(dict(arguments))
    )


def type_of(value: Any) -> type:
    """All tensors, parameters among them, count as one type."""
    return torch.Tensor if isinstance(value, torch.Tensor) else type(value)


def generate(source: str, names: Mapping[str, Any]) -> Callable[..., Any]:
    """Compiles the source of a function called `generated`, with these globals."""
    namespace = {"__name__": __name__, **names}
    exec(compile(source, "<xeforge>", "exec"), namespace)
    function: Callable[..., Any] = namespace["generated"]
    return function
