"""Answers that several threads share, each worked out once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Answer = TypeVar("Answer")


class Memo(Generic[Answer]):
    """A thread-safe cache, in which a second thread waits for the first one's answer."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, Answer] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, key: Hashable, find: Callable[[], Answer]) -> Answer:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._answers:
                self._answers[key] = find()
            return self._answers[key]
