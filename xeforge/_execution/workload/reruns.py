"""Tells a failure that an edit caused from one that the original has too, once it is isolated."""

from __future__ import annotations

import threading
from collections.abc import Callable

from xeforge._core.calls import Recording
from xeforge._core.errors import WorkloadError


class NotRepeatable(WorkloadError):
    """The workload has side effects, and this machine has nothing that could isolate them."""


class Precedent:
    """How the original has fared in a workload. Every copy of that workload shares it."""

    def __init__(self) -> None:
        self.first: Recording | None = None
        self.hazard = ""
        """What the first run did that nothing here could keep from happening again."""
        self._isolated: frozenset[str] | None = None
        self._lock = threading.Lock()

    def excuses(
        self, failures: frozenset[str], run_original: Callable[[], frozenset[str]]
    ) -> frozenset[str]:
        """Those that the original has too. It is run again only if the first run lacked some."""
        assert self.first is not None
        if failures <= self.first.failures:
            return failures
        with self._lock:
            if self._isolated is None:
                self._isolated = run_original()
        return failures & (self.first.failures | self._isolated)
