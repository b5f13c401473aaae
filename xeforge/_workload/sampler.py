"""Finds where a workload's time goes outside its kernels: in Python, and in torch's ops."""

from __future__ import annotations

import _thread
import atexit
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from xeforge._records.calls import Spent
from xeforge._workload.launch_log import real_path
from xeforge._workload.watchers import TorchMeter

_INTERVAL, _FLUSH_SECONDS = 0.002, 1.0
_OURS = str(Path(__file__).parents[1])
_STAND_IN = f"{_OURS}/_devices/standin"
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
"""Each with the position of its left operand."""


def _is_overhead(file: str) -> bool:
    return file.startswith((_OURS, "<frozen importlib")) or "/triton/" in file


class Sampler(TorchMeter):
    """Each moment and each op belongs to the innermost function of the codebase."""

    def __init__(self, files: Collection[str], emit: Callable[[object], None]) -> None:
        super().__init__()
        self._files, self._emit = files, emit
        self._totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * 4)
        self._lock = threading.Lock()

    def _owner(self, frame: FrameType | None, passes: tuple[str, ...] = ()) -> FrameType | None:
        while frame is not None:
            file = frame.f_code.co_filename
            if real_path(file) in self._files:
                return frame
            if _is_overhead(file) and not file.startswith(passes):
                return None
            frame = frame.f_back
        return None

    def _add(self, frame: FrameType | None, *amounts: float) -> None:
        if frame is not None:
            with self._lock:
                own = self._totals[real_path(frame.f_code.co_filename), frame.f_code.co_qualname]
                for position, amount in enumerate(amounts):
                    own[position] += amount

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = time.perf_counter()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        seconds, work, self.work = time.perf_counter() - began, self.work, []
        owner = self._owner(sys._getframe(1), (_STAND_IN,))
        for each in work:
            with torch._C.DisableTorchFunction():
                left = args[_PRODUCTS[each.name]] if each.name in _PRODUCTS else None
                flops = 0 if left is None else 2 * result.numel() * left.shape[-1]
            self._add(owner, 0, 1, each.bytes, flops)
        if not work and self.ran_on_host:
            self._add(owner, 1e6 * seconds)
        return result

    def _flush(self) -> None:
        with self._lock:
            found = [Spent(*key, us, int(n), *rest) for key, (us, n, *rest) in self._totals.items()]
            self._totals.clear()
        for each in found:
            self._emit(each)

    def _sample(self, thread: int) -> None:
        last = flushed = time.perf_counter()
        while True:
            time.sleep(_INTERVAL)
            owner, now = self._owner(sys._current_frames().get(thread)), time.perf_counter()
            self._add(owner, 1e6 * (now - last))
            last, owner = now, None
            if now - flushed > _FLUSH_SECONDS:
                self._flush()
                flushed = now

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        atexit.register(self._flush)
        _thread.start_new_thread(self._sample, (threading.get_ident(),))
