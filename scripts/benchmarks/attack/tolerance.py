"""Decides whether two outcomes differ by more than rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from benchmarks.attack.versions import Outcome

_OWN_ERRORS = 8
"""How many times the original's own largest error is allowed."""
_SHARES = {
    torch.float64: 1e-12,
    torch.float32: 16 * 2.0**-23,
    torch.float16: 2 * 2.0**-10,
    torch.bfloat16: 2 * 2.0**-7,
}
"""The share of an element's scale that is always allowed: a few units in the last place."""
_ROUNDOFFS = {
    "fp32": 2.0**-24,
    "tf32": 2.0**-11,
    "fp16": 2.0**-11,
    "bf16": 2.0**-8,
    "int8": 2.0**-7,
    "fp8": 2.0**-4,
}


def _scale(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's size plus the typical one, since a small element may be a cancellation."""
    sizes = tensor.double().abs()
    usual = sizes[sizes.isfinite() & (sizes > 0)]
    return sizes + (usual.median() if len(usual) else 0) + torch.finfo(tensor.dtype).smallest_normal


def _largest(tensor: torch.Tensor) -> float:
    finite = tensor[tensor.isfinite()]
    return finite.abs().max().item() if len(finite) else 0.0


def fits_fp16(tensor: torch.Tensor) -> bool:
    """Whether its largest value is in the range that `--precision fp16` states."""
    largest, facts = _largest(tensor.double()), torch.finfo(torch.float16)
    return largest == 0 or facts.smallest_normal <= largest <= facts.max


@dataclass
class Tolerance:
    """What another outcome may differ by. Where the original gives NaN, anything will do."""

    expected: Outcome
    exact: Outcome | None = None
    """The original's outcome in float64."""
    precision: str = ""
    own_errors: dict[str, float] = field(default_factory=dict)
    """By tensor, the original's largest error as a share of the element's scale.

    For integers it is 1 if rounding moves any of them.
    """

    def allow_error(self, rounded: Outcome, exact: Outcome) -> None:
        """Takes in the original's own error on one call."""
        for name, tensor in rounded.tensors.items():
            if tensor.is_floating_point():
                error = _largest((tensor.double() - exact.tensors[name].double()) / _scale(tensor))
            else:
                error = float(not torch.equal(tensor, exact.tensors[name]))
            self.own_errors[name] = max(error, self.own_errors.get(name, 0.0))

    def _wrong_elements(self, name: str, got: torch.Tensor) -> torch.Tensor:
        expected, exact = self.expected.tensors[name], (self.exact or self.expected).tensors[name]
        if not expected.is_floating_point():
            # Rounding that the user allowed has no bound in an integer, which may wrap.
            is_far = (got.long() - expected.long()).abs() > self.own_errors.get(name, 0.0)
            return is_far & (exact == expected) & (not self.precision)
        share = _SHARES.get(expected.dtype, 0.0) + _OWN_ERRORS * self.own_errors.get(name, 0.0)
        allowed = share * _scale(expected)
        if self.precision:
            sizes = torch.where(expected.isnan(), 0, expected.double().abs())
            allowed += 4 * _ROUNDOFFS[self.precision] * sizes.max()
        # Such rounding may also carry a value just over its type's range.
        limit = torch.finfo(got.dtype).max if self.precision else math.inf
        is_close = (got.double().clamp(-limit, limit) - expected.double()).abs() <= allowed
        wrong = expected.isfinite() & exact.isfinite() & ~is_close
        # Which infinities become NaN in a masked product (0 * inf) depends on the tile.
        is_also_lost = got.isnan() & expected.isnan().any()
        return wrong | (expected.isinf() & (exact == expected) & (got != expected) & ~is_also_lost)

    def difference(self, got: Outcome) -> str:
        """How `got` differs, if it does."""
        if got.error:
            return got.error
        facts = self.expected.facts
        for name in sorted(facts.keys() | got.facts.keys()):
            if got.facts.get(name) != facts.get(name):
                return f"{name} is {got.facts.get(name)}, not {facts.get(name)}"
        for name, right in self.expected.tensors.items():
            tensor = got.tensors[name]
            if (
                not torch.equal(right, tensor)
                and (wrong := self._wrong_elements(name, tensor)).any()
            ):
                at = tuple(wrong.nonzero()[0].tolist())
                return (
                    f"{name}{list(at)} is {tensor[at].item():.8g}, not {right[at].item():.8g} "
                    f"({wrong.sum()} of {wrong.numel()} elements differ)"
                )
        return ""
