"""Reports as text. Progress and summaries go to standard error, and results to standard output."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console

from xeforge._core.attempts import Alignment, Usage
from xeforge._core.errors import XeforgeError
from xeforge._core.evidence import Finding
from xeforge._core.reports import Check, OperationReport, Report
from xeforge._core.verdicts import Status, Verdict
from xeforge._worker.env_filter import redacted

_STYLES = {
    Status.EQUIVALENT: "bold green",
    Status.DIFFERENT: "bold red",
    Status.UNKNOWN: "bold yellow",
}
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Makes text safe to show: no API key, terminal escape or bidirectional override."""
    return _UNSAFE.sub("?", redacted(text))


def say(text: str, style: str = "") -> None:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(plain(text), style=style)


def output(lines: Iterable[str]) -> None:
    """A command's result, on standard output."""
    encoding = sys.stdout.encoding
    for line in lines:
        print(plain(line).encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def patch(diff: bytes, encoding: str = "utf-8") -> None:
    """Writes a diff: the exact bytes to a pipe or a file, and escaped text to a terminal."""
    if sys.stdout.isatty():
        output(line.decode(encoding, "replace") for line in diff.splitlines())
    else:
        sys.stdout.buffer.write(diff)
        sys.stdout.flush()


def progress(text: str) -> None:
    say(text, "dim")


def error(problem: XeforgeError) -> None:
    say(f"error: {problem.message}", "bold red")
    if problem.hint:
        say(problem.hint)


def _coverage(verdict: Verdict) -> None:
    if verdict.accepted:
        line = f"  verified on {len(verdict.checked)} inputs ({', '.join(verdict.devices)})"
        dropped = f"; {len(verdict.dropped)} more dropped, which the original refuses or mishandles"
        say(line + dropped if verdict.dropped else line)
        if verdict.error is not None:
            say(f"  largest error: {verdict.error:.2g}")
        if not verdict.other_sizes:
            say("  warning: no other size than the recorded ones could be checked", "yellow")
    if verdict.never_ran:
        lines = ", ".join(map(str, sorted(verdict.never_ran)))
        say(f"  branches that never ran, at lines: {lines}")
    for warning in verdict.warnings:
        say(f"  warning: {warning}", "yellow")


def recorded(calls: int) -> str:
    return f"{calls} recorded calls" if calls > 1 else f"{calls} recorded call"


def headline(operation: OperationReport) -> str:
    before = operation.before
    after = operation.after
    if operation.declined:
        return f"declined: {operation.reason}"
    if operation.failed and (operation.after is None or not operation.changed):
        outcome = "changed, but then failed" if operation.changed else "failed"
        return f"{outcome}: {operation.reason}"
    if operation.ported and not operation.rewritten:
        is_whole = all(finding.severity != "error" for finding in operation.findings)
        return "ported" if is_whole else "partly ported, and not right for the target yet"
    if not operation.changed and any(f.severity == "error" for f in operation.findings):
        return f"not right for the target yet, and unchanged: {operation.reason}"
    if not operation.changed and operation.out_of_time:
        return f"not searched, for lack of time: {operation.reason}"
    if not operation.changed or after is None:
        return f"no improvement found: {operation.reason}"
    if before is None:
        return f"now fits the target ({after.microseconds:,.1f} us, {after.source})"
    times = f"{before.microseconds:,.1f} us -> {after.microseconds:,.1f} us"
    gain = f"{operation.speedup:.2f}x, {after.source} ({times} over {recorded(operation.calls)})"
    return f"ported, then {gain}" if operation.ported else gain


def finding_line(file: str, finding: Finding) -> str:
    kind = "error: " if finding.severity == "error" else ""
    origin = f" [{finding.origin}]" if finding.other_version else ""
    return f"  {file}:{finding.line}  {finding.id}  {kind}{finding.message}{origin}"


def _findings(file: str, findings: Sequence[Finding]) -> None:
    if ported := sorted({finding.line for finding in findings if finding.severity == "ported"}):
        say(f"  ported at lines: {', '.join(map(str, ported))}")
    for finding in (finding for finding in findings if finding.severity != "ported"):
        say(finding_line(file, finding), "bold red" if finding.severity == "error" else "")


def show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(f"note: {note}")


def _alignment(alignment: Alignment) -> None:
    say(f"    it cites {len(alignment.cited)} of {alignment.shown} findings")
    for each in alignment.cited:
        say(f"    {each.id}: the edit {'lands on' if each.landed else 'misses'} it; {each.moved}")
    if alignment.invented:
        say(f"    warning: invented citations: {', '.join(alignment.invented)}", "yellow")


def show_usage(usage: Usage) -> None:
    say(
        f"{usage.name}: requests sent: {usage.requests}, answered from the store: {usage.cached}; "
        f"{usage.prompt_tokens:,} tokens of prompts and {usage.reply_tokens:,} of replies"
    )


def optimized(report: Report) -> None:
    file = os.path.basename(report.file)
    for operation in report.operations:
        style = "bold green" if operation.changed else "bold"
        say(f"\n{operation.name}: {headline(operation)}", style)
        _findings(file, operation.findings)
        for step in operation.steps if operation.changed else ():
            outcome = "kept" if step.kept else "dropped"
            say(f"  {outcome} {step.stage}/{step.name} on {step.kernel}: {step.reason}")
            if step.alignment:
                _alignment(step.alignment)
        for kernel, pinned in operation.pinned.items():
            for reason in dict.fromkeys(pinned.values()):
                names = ", ".join(name for name, why in pinned.items() if why == reason)
                say(f"  not tuned in {kernel}: {names} ({reason})")
        if operation.verdict and not operation.declined:
            _coverage(operation.verdict)
        for note in operation.notes:
            say(f"  note: {note}")
    if report.findings:
        say("\nelsewhere in the file:", "bold")
        _findings(file, report.findings)
    say("")
    if report.model:
        show_usage(report.model)
    show_notes(report.notes)


def verified(verdicts: Sequence[Verdict], notes: Sequence[str]) -> None:
    for verdict in verdicts:
        word = "cannot tell" if verdict.status is Status.UNKNOWN else verdict.status.value
        reason = f": {verdict.reason}" if verdict.reason else ""
        say(f"{verdict.operation}: {word}{reason}", _STYLES[verdict.status])
        if verdict.input:
            say(f"  input: {verdict.input}")
        _coverage(verdict)
        for line in verdict.domain:
            say(f"    {line}")
    show_notes(notes)


def checked(checks: Sequence[Check], failed: str = "gap") -> None:
    """The result of `doctor` or `patterns check`, on standard output."""
    for section, own in itertools.groupby(checks, lambda check: check.section):
        lines = [f"{section}:"]
        for check in own:
            mark = "ok " if check.ok else failed
            lines.append(f"  {mark} {check.name:<15} {check.state}".rstrip())
            if check.remedy:
                lines.append(f"{'':<22}to mend: {check.remedy}")
        output(lines)
