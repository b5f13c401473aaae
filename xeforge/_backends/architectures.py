"""What a GPU has by virtue of its architecture, whether or not the card is listed."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """An entry of `data/architectures.toml`, which explains the fields."""

    kin: str
    matrix_types: Sequence[str]
    geforce_kin: str = ""
    fp64_ratio: float | None = None
    limits: Mapping[str, int] = field(default_factory=dict)
    matches: str = ""

    def kin_of(self, product: str) -> str:
        """The listed card that is most like this product, core for core."""
        return self.geforce_kin if self.geforce_kin and has_words(product, "GeForce") else self.kin


def read_data(file: str) -> dict[str, Any]:
    return tomllib.loads((resources.files("xeforge._backends") / "data" / file).read_text())


def has_words(product: str, pattern: str) -> bool:
    """Whether the pattern matches whole words of a product's name. An empty one matches none."""
    return bool(pattern and re.search(rf"\b(?:{pattern})\b", product, re.IGNORECASE))


@cache
def _table() -> dict[str, dict[str, Architecture]]:
    return {
        family: {name: Architecture(**fields) for name, fields in entries.items()}
        for family, entries in read_data("architectures.toml").items()
    }


def nvidia(arch: int) -> Architecture:
    """For a compute capability that is not in the table, the one before it."""
    known = sorted(map(int, _table()["cuda"]))
    nearest = max((each for each in known if each <= arch), default=known[0])
    return _table()["cuda"][str(nearest)]


def of(facts: Mapping[str, Any]) -> tuple[Architecture, bool]:
    """The architecture of an attached GPU, and whether it is known for sure."""
    if facts["family"] == "cuda":
        return nvidia(facts["arch"]), str(facts["arch"]) in _table()["cuda"]
    intel = _table()["xpu"]
    for architecture in intel.values():
        if has_words(facts["product"], architecture.matches):
            return architecture, True
    return intel["before-xe2" if 8 in facts.get("sub_groups", ()) else "xe2"], False
