"""The named targets, and the target for an attached GPU."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any

from xeforge._records.choices import check_choice
from xeforge._records.target import Target

_FILES: dict[str, dict[str, Any]] = {
    "nvidia.toml": {"family": "cuda", "registers_per_core": 65536},
    "intel.toml": {"family": "xpu", "arch": 0},
}


@cache
def _entries() -> dict[str, tuple[Target, str]]:
    entries = {}
    for file, common in _FILES.items():
        text = (resources.files("xeforge._targets") / "data" / file).read_text()
        for name, facts in tomllib.loads(text).items():
            pattern = facts.pop("matches")
            facts |= {field: tuple(v) for field, v in facts.items() if isinstance(v, list)}
            entries[name] = (Target(name=name, **common, **facts), pattern)
    return entries


def names() -> list[str]:
    return list(_entries())


def named(name: str) -> Target:
    check_choice("target", name.lower(), names())
    return _entries()[name.lower()][0]


def cpu(facts: Mapping[str, Any] | None = None) -> Target:
    """The `opencl` device as a target. Its rates are round figures, which only order a search."""
    base = Target(
        name="opencl",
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
        warps_per_core=64,
        blocks_per_core=1,
        vector_tflops=0.0,
        matrix_tflops={},
        fp64_tflops=0.0,
        sub_groups=(16, 32),
    )
    target = replace(base, **facts or {})
    return replace(target, vector_tflops=0.05 * target.cores, fp64_tflops=0.025 * target.cores)


def attached(facts: Mapping[str, Any]) -> Target:
    """The target for what a device says of itself. An unlisted GPU borrows its kin's rates."""
    kin = [entry for entry in _entries().values() if entry[0].family == facts["family"]]
    listed = [target for target, pattern in kin if re.search(pattern, facts["product"])]
    if listed:
        base = listed[0]
    else:
        arch, cores = facts.get("arch", 0), facts.get("cores", 0)
        base = min((t for t, _ in kin), key=lambda t: (abs(t.arch - arch), abs(t.cores - cores)))
        base = replace(base, name=re.sub(r"\W+", "-", facts["product"].lower()).strip("-"))
    scale = facts.get("cores", base.cores) / base.cores
    rates = {kind: rate * scale for kind, rate in base.matrix_tflops.items()}
    scaled = replace(base, matrix_tflops=rates, vector_tflops=base.vector_tflops * scale)
    return replace(scaled, **facts)


def nvidia_twin(target: Target) -> Target:
    """The GPU on which a result for Intel is shown to work as it did."""
    return replace(named("h100"), cores=target.cores, triton=target.triton)
