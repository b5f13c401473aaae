"""Tells the torch arithmetic that finishes a split reduction from work handed to torch.

A kernel may leave partial sums, or add them up with atomics. Scaling them before they are summed,
or dividing the sum, as a mean does, is then a part of the reduction.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

_REDUCTIONS = {"sum", "amax", "amin", "max", "min", "mean", "logsumexp"}
_ARITHMETIC = {
    *("add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "pow", "sqrt", "rsqrt"),
    *("log", "log2", "exp", "exp2", "maximum", "minimum", "clamp", "clamp_min"),
}
_COPIES = {"clone", "copy", "_to_copy", "_unsafe_view", "cat", "stack"}


class Finishing:
    """Follows tensors by the keys of their storages."""

    def __init__(self, from_kernels: Set[int], accumulated: Set[int]) -> None:
        self._from_kernels = from_kernels
        self._accumulated = accumulated
        self._reduced: set[int] = set()
        self._ops: list[str] = []
        self._finishing: set[int] = set()
        """Positions in `_ops`."""
        self._pending: dict[int, set[int]] = {}
        """For a tensor that is computed from partial results: the ops that did it."""

    def note(self, name: str, inputs: Sequence[tuple[int, int]], outputs: Set[int]) -> None:
        """`inputs` are the tensors that it reads, each as its key and its number of elements."""
        position = len(self._ops)
        self._ops.append(name)
        on_partials = all(key in self._from_kernels for key, _ in inputs)
        combines = name in _REDUCTIONS or (name == "add" and len(inputs) > 1)
        is_plain = name in _ARITHMETIC or name in _COPIES
        largest = max((count for _, count in inputs), default=0)
        on_reduced = any(
            count == largest and (key in self._reduced or key in self._accumulated)
            for key, count in inputs
        )
        behind = {position}.union(*(self._pending.get(key, ()) for key, _ in inputs))
        if (combines and on_partials) or (is_plain and on_reduced):
            self._finishing |= behind
            self._reduced |= outputs
        elif is_plain and on_partials:
            self._pending |= dict.fromkeys(outputs, behind)

    def names(self) -> frozenset[str]:
        """The ops that did nothing else."""
        others = {name for i, name in enumerate(self._ops) if i not in self._finishing}
        return frozenset(self._ops) - others
