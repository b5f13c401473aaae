"""Reads the user's profiles, and sums them up in a few findings, short enough for a prompt."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import Module, index
from xeforge._backends import GPUS
from xeforge._backends.profiler import TIME, UNPLACED, Digest, KernelDigest, read_lines
from xeforge._core.errors import InputError
from xeforge._core.evidence import Finding
from xeforge._perf.profilers import counter_selection

PROFILERS = [backend.profiler() for backend in GPUS.values()]
_FORMATS = f"Give {', or '.join(profiler.formats for profiler in PROFILERS)}."
MOST_BYTES = 5000
"""Of all messages. It leaves room below 6 kB for what is printed around them."""
DOMINANT = 0.3
"""The share of a line's samples from which a stall reason is named."""
_OVERHEAD = 40
_LEAST_SHARE = 0.01
_RUNNING = ("selected", "not_selected", "active")
REASONS = {name: each for tool in PROFILERS for name, each in tool.stall_reasons.items()}
_BY_NAME = {profiler.name: profiler for profiler in PROFILERS}


def _read_table(path: Path, digest: Digest, source: SourceFile) -> None:
    lines = read_lines(path)
    for line in lines:
        for profiler in PROFILERS:
            if profiler.table_head.match(line):
                return profiler.read_table(itertools.chain([line], lines), digest, source)
    raise InputError(f"{path} holds no table of a profiler's", _FORMATS)


def read(paths: Sequence[Path], source: SourceFile) -> Digest:
    digest = Digest(index(source.text).kernels)
    for path in paths:
        if not any(profiler.is_own_file(path) for profiler in PROFILERS):
            _read_table(path, digest, source)
    for profiler in PROFILERS:
        profiler.read_files(list(filter(profiler.is_own_file, paths)), digest, source)
    if paths and not digest.kernels:
        hint = f"It has: {', '.join(digest.others)}" if digest.others else _FORMATS
        raise InputError(f"the profile has no kernel of {source.shown}", hint)
    return digest


def _by_line(kernel: KernelDigest) -> dict[int, Counter[str]]:
    lines = dict(kernel.lines)
    lines[UNPLACED] = sum(kernel.offsets.values(), Counter(lines.get(UNPLACED)))
    if not any(samples.total() for samples in lines.values()):
        reason_of = _BY_NAME[kernel.tool].stall_reason
        named = ((reason_of(name), value) for name, value in kernel.last.items())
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
    for form, names in {"measured {:,.1f} us": (TIME,), **_BY_NAME[kernel.tool].headlines}.items():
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
        if size <= MOST_BYTES:
            kept.append(finding)
    return kept


def stage_of(stall: Finding) -> str:
    """The stage that can mend its commonest reason."""
    return next((REASONS[name][0] for name in stall.figures if name in REASONS), "discovery")
