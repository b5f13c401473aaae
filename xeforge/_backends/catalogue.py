"""The named targets, and the target for an attached GPU or for the CPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from xeforge._backends import GPUS, ORIGIN
from xeforge._backends.base import Architecture, has_words
from xeforge._core.errors import check_choice
from xeforge._core.target import CPU, Target

_SIZES = ("cores", "clock_ghz", "memory_gib", "bandwidth_gbs", "l2_mib")
_RATES = ("vector_tflops", "matrix_tflops", "fp64_tflops")
_LIMITS = ("shared_per_block", "shared_per_core", "warps_per_core", "blocks_per_core")


@dataclass(frozen=True)
class _Entry:
    """A listed card, and how to recognise it. The data files explain the fields."""

    target: Target
    matches: str
    serves: str
    pci_ids: tuple[str, ...]

    def covers(self, facts: Mapping[str, Any]) -> bool:
        """Whether the GPU is this card or a variant of it."""
        if facts["family"] != self.target.family or facts.get("arch", 0) != self.target.arch:
            return False
        return any(has_words(facts["product"], each) for each in (self.matches, *self.pci_ids))

    def is_exactly(self, facts: Mapping[str, Any]) -> bool:
        """Whether the listed figures are this GPU's own."""
        product = facts["product"]
        vendor = f"{GPUS[self.target.family].vendor} "
        has_name = product.removeprefix(vendor) == self.target.product.removeprefix(vendor)
        has_id = any(has_words(product, each) for each in self.pci_ids)
        return (has_name or has_id) and facts.get("cores") in (None, self.target.cores)


@cache
def _entries() -> dict[str, _Entry]:
    entries = {}
    for family, backend in GPUS.items():
        for name, facts in backend.cards().items():
            facts |= {field: tuple(v) for field, v in facts.items() if isinstance(v, list)}
            recognition = facts.pop("matches"), facts.pop("serves", ""), facts.pop("pci_ids", ())
            entries[name] = _Entry(Target(name=name, family=family, **facts), *recognition)
    return entries


def names() -> list[str]:
    return list(_entries())


def named(name: str) -> Target:
    check_choice("target", name.lower(), names())
    return _entries()[name.lower()].target


def _name_of(product: str) -> str:
    return re.sub(r"\W+", "-", product.lower()).strip("-")


def _scaled(card: Target, facts: Mapping[str, Any]) -> Target:
    """Estimates for a GPU that is like a listed card, core for core and cycle for cycle."""
    size = facts.get("cores", card.cores) / card.cores
    speed = size * facts.get("clock_ghz", card.clock_ghz) / card.clock_ghz
    return replace(
        card,
        bandwidth_gbs=card.bandwidth_gbs * size,
        vector_tflops=card.vector_tflops * speed,
        matrix_tflops={kind: rate * speed for kind, rate in card.matrix_tflops.items()},
        fp64_tflops=card.fp64_tflops * speed,
        unconfirmed=tuple(dict.fromkeys((*card.unconfirmed, *_SIZES, *_RATES))),
    )


def _unlisted(facts: Mapping[str, Any], architecture: Architecture, is_known: bool) -> Target:
    card = _scaled(named(architecture.like), facts)
    limits: Mapping[str, Any] = architecture.limits
    ratio = architecture.fp64_ratio
    guessed = () if is_known else _LIMITS
    return replace(
        card,
        name=_name_of(facts["product"]),
        matrix_tflops={kind: card.matrix_tflops[kind] for kind in architecture.matrix_types},
        fp64_tflops=card.fp64_tflops if ratio is None else card.vector_tflops * ratio,
        sources=(),
        unconfirmed=tuple(dict.fromkeys((*card.unconfirmed, *guessed))),
        **limits,
    )


def attached(facts: Mapping[str, Any]) -> Target:
    """The target for what a device says of itself, as fields of a `Target`.

    A variant of a listed card has that card's name, and any other GPU its product's. For both,
    what the device does not say is an estimate, and is named in `unconfirmed`.
    """
    # A driver gives zero for a size that it does not know.
    facts = {
        field: value for field, value in facts.items() if value or field not in _SIZES + _LIMITS
    }
    backend = GPUS[facts["family"]]
    architecture, is_known = backend.architecture_of(facts)
    entry = next((each for each in _entries().values() if each.covers(facts)), None)
    if entry or is_known:
        facts = {f: value for f, value in facts.items() if f not in backend.unreliable_facts}
    if entry is None:
        base = _unlisted(facts, architecture, is_known)
    elif entry.is_exactly(facts):
        base = entry.target
    else:
        base = _scaled(entry.target, facts)
    target = replace(base, **facts)
    known = set(facts)
    known.update(field for field in _RATES if not getattr(target, field))  # It has no such units.
    known -= backend.doubtful_facts(target.product)
    return replace(target, unconfirmed=tuple(f for f in base.unconfirmed if f not in known))


def aliases(target: Target) -> tuple[str, ...]:
    """The other names under which results for an attached GPU may be stored.

    A card was named for its product before it was listed, or for a card of its architecture.
    """
    serving = [name for name, e in _entries().items() if has_words(target.product, e.serves)]
    return tuple(name for name in (_name_of(target.product), *serving) if name != target.name)


def origin_twin(target: Target) -> Target:
    """The GPU on which a ported result is shown to work as it did."""
    return replace(named(ORIGIN.default_target), cores=target.cores, triton=target.triton)


def cpu_target(facts: Mapping[str, Any] | None = None) -> Target:
    """The `opencl` device as a target. Its rates are round figures, which only order a search."""
    base = Target(
        name=CPU,
        product="a CPU (OpenCL)",
        family="xpu",
        arch=0,
        cores=1,
        clock_ghz=3.0,
        memory_gib=16,
        bandwidth_gbs=20,
        l2_mib=16,
        shared_per_block=1 << 18,
        shared_per_core=1 << 18,
        registers_per_core=131072,
        warp_size=32,
        warps_per_core=64,
        blocks_per_core=1,
        vector_tflops=0.0,
        matrix_tflops={},
        fp64_tflops=0.0,
        sub_groups=(16, 32),
    )
    target = replace(base, **facts or {})
    return replace(target, vector_tflops=0.05 * target.cores, fp64_tflops=0.025 * target.cores)
