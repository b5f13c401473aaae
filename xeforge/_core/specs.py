"""One case of a YAML spec, with every formula worked out."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SpecInput:
    name: str
    shape: tuple[int, ...]
    dtype: str
    """As torch names it."""
    range: tuple[float, float] | None


@dataclass(frozen=True)
class SpecCase:
    variant: str
    inputs: tuple[SpecInput, ...]
    inits: tuple[tuple[str, Any], ...] | None
    """The model's arguments. One with an empty name goes by position."""
    flop: float | None
    rtol: float | None
    atol: float | None
    shrunken: bool = False
    """Whether its sizes are not its author's, so that the kernel may refuse them."""

    def __str__(self) -> str:
        return f"{self.variant}, shrunken" if self.shrunken else self.variant
