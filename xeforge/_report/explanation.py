"""What `explain` prints, on standard output."""

from __future__ import annotations

import os
from collections.abc import Iterator

from xeforge._core.reports import ConfigReport, Explained, Explanation, LaunchReport
from xeforge._report.terminal import finding_line, recorded

_MAX_LAUNCHES = 20


def _headline(operation: Explained) -> Iterator[str]:
    time = operation.time
    roofline = operation.roofline
    if time is None:
        yield f"{operation.name}: {operation.reason or 'it does not fit the target'}"
        return
    calls = recorded(operation.calls)
    yield f"{operation.name}: {time.microseconds:,.1f} us over {calls}, {time.source}"
    if roofline is not None:
        rates = (
            f"{roofline.flops / time.microseconds / 1e6:,.1f} TFLOPS, "
            f"{roofline.bytes / time.microseconds / 1e3:,.0f} GB/s"
        )
        yield (
            f"  roofline: {roofline.shares[roofline.bound]:.0%} of the {roofline.bound} ceiling, "
            f"{'saturated' if roofline.saturated else 'not saturated'} "
            f"({rates}, {roofline.flops / max(roofline.bytes, 1):,.1f} FLOP a byte)"
        )


def _row(config: ConfigReport) -> list[str]:
    facts = config.facts
    settings = " ".join(f"{k}={v}" for k, v in config.config.items())
    known = facts is not None and facts.registers > 0
    remarks = []
    if facts and facts.problem:
        remarks.append(facts.problem + (f" [{facts.compiler}]" if facts.other_version else ""))
    if config.pruned:
        remarks.append("pruned by its author")
    return [
        settings or "(defaults)",
        "yes" if config.fits else "no",
        str(facts.registers) if facts and known else "-",
        f"{facts.spill_bytes:,}" if facts and known else "-",
        f"{config.time.microseconds:,.1f}" if config.time else "-",
        "; ".join(remarks),
    ]


def _table(launch: LaunchReport) -> Iterator[str]:
    rows = [["config", "fits", "registers", "spilled bytes", "us", ""], *map(_row, launch.configs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"  {launch.kernel}, for {launch.call}"
    for first, *figures, remark in rows:
        cells = (figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=False))
        yield "  ".join(["  ", first.ljust(widths[0]), *cells, remark]).rstrip()


def lines(explanation: Explanation) -> Iterator[str]:
    file = os.path.basename(explanation.file)
    for operation in explanation.operations:
        yield from _headline(operation)
        yield from (finding_line(file, finding) for finding in operation.findings)
        for launch in operation.launches[:_MAX_LAUNCHES]:
            yield from _table(launch)
        if rest := operation.launches[_MAX_LAUNCHES:]:
            yield f"  and {len(rest)} more launches, which --json lists"
        yield ""
    if explanation.findings:
        yield "elsewhere in the file:"
        yield from (finding_line(file, finding) for finding in explanation.findings)
    yield from (f"note: {note}" for note in explanation.notes)
