"""Measures how far edits move the output of the user's model, against `--max-error`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from xeforge._core.calls import Array
from xeforge._core.errors import WorkloadError
from xeforge._driver.project import resume
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.resume import Memo
from xeforge._edit.patch import Patch


def distance(expected: Array, actual: Array) -> float:
    """The largest difference, as a share of the larger of its element and the tensor's RMS."""
    if expected.shape != actual.shape:
        return math.inf
    wanted = expected.astype(np.float64)
    got = actual.astype(np.float64)
    differs = (wanted != got) & ~(np.isnan(wanted) & np.isnan(got))
    if not differs.any():
        return 0.0
    finite = wanted[np.isfinite(wanted)]
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(wanted), np.sqrt(np.sum(finite**2) / max(1, finite.size)))
        shares = (np.abs(got - wanted) / scale)[differs]
    return float(shares.max()) if np.isfinite(shares).all() else math.inf


class ErrorBudget:
    """Runs the workload with edits, and compares its outputs with those of the original."""

    def __init__(self, project: Codebase) -> None:
        self._project = project
        self._errors = Memo[float]()
        self._expected: Sequence[Array | None] = ()
        self._givers: frozenset[str] = frozenset()
        self.limit = project.session.settings.tolerance.max_error
        self.problem = "" if self.limit is None else self._run_original()
        """Why the output cannot be compared, if it cannot."""

    def _run_original(self) -> str:
        self._project.session.progress("plan: running the original, for the model's output")
        try:
            if self._project.scope.offload:
                # Offloading adds launchers, so take the original's as the sources of outputs.
                self._givers = self._project.run(Patch(), "outputs").givers
            self._expected = self._project.run(Patch(), "outputs", givers=self._givers).outputs
        except WorkloadError as error:
            return error.message
        if any(each is None for each in self._expected):
            return "a launch was too big to run here: give a smaller workload, or attach the GPU"
        return "" if self._expected else "no module or launcher returned a tensor"

    @property
    def is_measured(self) -> bool:
        return self.limit is not None and not self.problem

    def _measure(self, patch: Patch) -> float:
        try:
            outputs = self._project.run(patch, "outputs", givers=self._givers).outputs
        except WorkloadError:
            return math.inf
        if len(outputs) != len(self._expected):
            return math.inf
        pairs = zip(self._expected, outputs, strict=True)
        return max(math.inf if a is None or b is None else distance(a, b) for a, b in pairs)

    def _edited(self, patch: Patch) -> list[tuple[str, str]]:
        source = self._project.source
        return sorted((path, text) for path, text in patch.items() if text != source(path).text)

    def error(self, patch: Patch) -> float | None:
        """The error with these edits. None if there is no budget, or no output to compare."""
        if not self.is_measured:
            return None
        key = tuple(self._edited(patch))
        return self._errors.get(key, lambda: self._measure(Patch(dict(key))))

    def estimate(self, patch: Patch) -> float | None:
        """Like `error`, but may come from an earlier run: good for ranking, not for checking."""
        seen = [each.ravel()[:256].tolist() for each in self._expected if each is not None]
        where = (self._project.session.target.name, self._project.workload.device)
        stored = resume.path_of("error", self._edited(patch), seen, *where)
        with contextlib.suppress(OSError, ValueError):
            return float(stored.read_text())
        if (error := self.error(patch)) is not None and math.isfinite(error):
            resume.keep(stored, repr(error).encode())
        return error

    def violation(self, patch: Patch) -> str:
        """How these edits exceed the budget, or an empty string."""
        error = self.error(patch)
        if error is None or self.limit is None or error <= self.limit:
            return ""
        return f"the model's output moves by {error:.2g}, over --max-error {self.limit:g}"
