"""What verification concluded, and on which inputs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    EQUIVALENT = "equivalent"
    DIFFERENT = "different"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Verdict:
    operation: str
    status: Status
    reason: str = ""
    input: str = ""
    """The input on which a difference showed."""
    checked: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    """The generated inputs that the original refuses or mishandles, each with the reason."""
    other_sizes: bool = False
    """Whether any size but a recorded one was checked."""
    never_ran: tuple[int, ...] = ()
    """The first line of each of the candidate's branches that no input reached."""
    warnings: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("interpreter",)

    @property
    def accepted(self) -> bool:
        return self.status is Status.EQUIVALENT

    def __str__(self) -> str:
        return self.reason + (f", on {self.input}" if self.input else "")


@dataclass(frozen=True)
class Tolerance:
    precision: str = ""
    """A format whose rounding is allowed, or `exact`. By default, only the original's own."""
    max_error: float | None = None
    """The error allowed, as a share of the larger of an element and its tensor's RMS."""

    @property
    def allows_loss(self) -> bool:
        return self.max_error is not None or self.precision not in ("", "exact")


PRECISIONS = ("exact", "fp32", "tf32", "bf16", "fp16", "fp8", "int8")
