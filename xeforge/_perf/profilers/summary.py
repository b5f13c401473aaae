"""Turns a digest into a few findings, short enough for a prompt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from xeforge._analysis.index import Module
from xeforge._core.evidence import Finding
from xeforge._perf.profilers import counter_selection, nsight
from xeforge._perf.profilers.digest import TIME, UNPLACED, KernelDigest

MOST_BYTES = 5000
DOMINANT = 0.3
"""The limit counts messages, and leaves room below 6 kB for what is printed around them."""
_OVERHEAD = 40
_LEAST_SHARE = 0.01
_RUNNING = ("selected", "not_selected", "active")
REASONS = {
    "long_sb": ("memory", "waiting for a load from global memory, or of a spill"),
    "lg": ("memory", "the queue of global accesses is full"),
    "tex": ("memory", "the L1 cache's queue is full"),
    "drain": ("memory", "waiting for stores to finish"),
    "membar": ("memory", "waiting at a memory fence"),
    "short_sb": ("device", "waiting for shared memory or a special function"),
    "mio": ("device", "the queue for shared memory and special functions is full"),
    "barrier": ("device", "waiting for other warps at a barrier"),
    "gmma": ("device", "waiting for a warp-group matrix instruction"),
    "no_inst": ("device", "waiting for instructions to be fetched"),
    "math": ("algorithmic", "an arithmetic pipe is full"),
    "wait": ("algorithmic", "waiting for the last instruction's result"),
    "sbid": ("memory", "waiting for an earlier load, DPAS or special function"),
    "send": ("memory", "the queue of memory messages is full"),
    "sync": ("device", "waiting at a barrier"),
    "instrfetch": ("device", "waiting for instructions to be fetched"),
    "dist": ("algorithmic", "waiting for an earlier instruction's result"),
    "pipe": ("algorithmic", "an arithmetic pipe is busy"),
    "control": ("algorithmic", "waiting for a branch"),
}
"""Each with the stage that can mend it, and what it means."""
_HEADLINES = {
    "compute throughput {:.0f}% of peak": (
        *("sm__throughput.avg.pct_of_peak_sustained_elapsed", "Compute (SM) Throughput"),
    ),
    "DRAM throughput {:.0f}% of peak": (
        *("gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed", "DRAM Throughput"),
        "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    ),
    "matrix units busy {:.0f}%": (
        "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
        "XVE_INST_EXECUTED_XMX_ALL_UTILIZATION[%]",
    ),
    "occupancy {:.0f}%": (
        *("sm__warps_active.avg.pct_of_peak_sustained_active", "Achieved Occupancy"),
        "XVE_THREADS_OCCUPANCY_ALL[%]",
    ),
    "L2 hit rate {:.0f}%": ("lts__t_sector_hit_rate.pct", "L2 Hit Rate"),
    "{:.0f} registers": ("launch__registers_per_thread", "Registers Per Thread"),
    "{:,.0f} bank conflicts": ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",),
    "vector engines active {:.0f}%": ("XVE_ACTIVE[%]",),
    "stalled {:.0f}%": ("XVE_STALL[%]",),
    "{:,.0f} bytes read from memory": ("dram__bytes_read.sum", "GPU_MEMORY_BYTE_READ[bytes]"),
}


def _by_line(kernel: KernelDigest) -> dict[int, Counter[str]]:
    lines = dict(kernel.lines)
    lines[UNPLACED] = sum(kernel.offsets.values(), Counter(lines.get(UNPLACED)))
    if not any(samples.total() for samples in lines.values()):
        named = ((nsight.reason_of(name), value) for name, value in kernel.last.items())
        lines[UNPLACED] = Counter({reason: int(value) for reason, value in named if reason})
    return lines


def _stalls(name: str, kernel: KernelDigest, first_line: int) -> Iterator[Finding]:
    lines = _by_line(kernel)
    total = sum(samples.total() for samples in lines.values())
    for line, samples in lines.items():
        if not samples.total() or (share := samples.total() / total) < _LEAST_SHARE:
            continue
        reasons = {
            reason: count / samples.total()
            for reason, count in samples.most_common()
            if count >= DOMINANT * samples.total() and reason not in _RUNNING
        }
        causes = "; ".join(
            f"{part:.0%} {reason[:40]}" + (f" ({REASONS[reason][1]})" if reason in REASONS else "")
            for reason, part in reasons.items()
        )
        where = "are at this line" if line else "have no known line"
        if reasons:
            figures = {"samples": round(share, 3)} | {r: round(s, 3) for r, s in reasons.items()}
            message = f"{share:.0%} of the kernel's samples {where}: {causes}"
            yield Finding("stall", line or first_line, message, kernel.tool, name, figures)


def _whole(name: str, kernel: KernelDigest, line: int) -> Iterator[Finding]:
    last = kernel.last
    parts = []
    for form, names in {"measured {:,.1f} us": (TIME,), **_HEADLINES}.items():
        parts += [form.format(last[each]) for each in names if each in last][:1]
    if parts:
        figures = {TIME: last[TIME]} if TIME in last else {}
        yield Finding("profile", line, ", ".join(parts), kernel.tool, name, figures)
    if chosen := counter_selection.explain(kernel.launches):
        listed = ", ".join(
            f"{counter} ({abs(weight):.0%}, more is {'slower' if weight > 0 else 'faster'})"
            for counter, weight in chosen
        )
        message = f"over {len(kernel.launches)} launches, run time goes with: {listed}"
        weights = {counter: round(weight, 3) for counter, weight in chosen}
        yield Finding("counters", line, message, kernel.tool, name, weights)


def findings(kernels: Mapping[str, KernelDigest], module: Module) -> list[Finding]:
    """If there are too many, those with the fewest samples go."""
    found = [
        finding
        for name, kernel in kernels.items()
        for part in (_whole, _stalls)
        for finding in part(name, kernel, module.kernels[name].lineno)
    ]
    kept = []
    size = 0
    for finding in sorted(found, key=lambda each: -float(each.figures.get("samples", 0.2))):
        size += len(finding.message.encode()) + len(finding.kernel) + _OVERHEAD
        kept += [finding] * (size <= MOST_BYTES)
    return kept


def stage_of(stall: Finding) -> str:
    """That of its commonest reason."""
    return next((REASONS[name][0] for name in stall.figures if name in REASONS), "discovery")
