"""Progress and summaries, on standard error. The user's text is never read as markup."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console

from xeforge._core.attempts import Alignment, Usage
from xeforge._core.errors import XeforgeError
from xeforge._core.evidence import Finding
from xeforge._core.reports import Check, OperationReport, Report
from xeforge._core.verdicts import Status, Verdict
from xeforge._report.text import plain

_STYLES = {
    Status.EQUIVALENT: "bold green",
    Status.DIFFERENT: "bold red",
    Status.UNKNOWN: "bold yellow",
}


def say(text: str, style: str = "") -> None:
    text = plain(text)
    Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True).print(
        text, style=style
    )


def output(lines: Iterable[str]) -> None:
    """A command's result, on standard output."""
    encoding = sys.stdout.encoding
    for line in lines:
        print(plain(line).encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def patch(diff: bytes, encoding: str = "utf-8") -> None:
    """A pipe or a file gets the very bytes. A terminal gets text that it cannot take for orders."""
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
        dropped = f"; {len(verdict.dropped)} more dropped, which the original refuses or mishandles"
        say(
            f"  verified on {len(verdict.checked)} inputs ({', '.join(verdict.devices)})"
            f"{dropped * bool(verdict.dropped)}"
        )
        if verdict.error is not None:
            say(f"  largest error: {verdict.error:.2g}")
        if not verdict.other_sizes:
            say("  warning: no other size than the recorded ones could be checked", "yellow")
    if verdict.never_ran:
        lines = ", ".join(map(str, sorted(verdict.never_ran)))
        say(f"  branches that never ran, at lines: {lines}")
    for warning in verdict.warnings:
        say(f"  warning: {warning}", "yellow")


def headline(operation: OperationReport) -> str:
    before = operation.before
    after = operation.after
    if operation.declined:
        return f"declined: {operation.reason}"
    if operation.failed and (operation.after is None or not operation.changed):
        return (
            f"{'changed, but then failed' if operation.changed else 'failed'}: {operation.reason}"
        )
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
    calls = f"{operation.calls} recorded call{'s' * (operation.calls > 1)}"
    times = f"{before.microseconds:,.1f} us -> {after.microseconds:,.1f} us over {calls}"
    return f"{'ported, then ' * operation.ported}{operation.speedup:.2f}x, {after.source} ({times})"


def finding_line(file: str, finding: Finding) -> str:
    kind = "error: " * (finding.severity == "error")
    origin = f" [{finding.origin}]" * finding.other_version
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
        say(
            f"\n{operation.name}: {headline(operation)}",
            "bold green" if operation.changed else "bold",
        )
        _findings(file, operation.findings)
        for step in operation.steps if operation.changed else ():
            say(
                f"  {'kept' if step.kept else 'dropped'} {step.stage}/{step.name} "
                f"on {step.kernel}: {step.reason}"
            )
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
        say(
            f"{verdict.operation}: {word}{f': {verdict.reason}' * bool(verdict.reason)}",
            _STYLES[verdict.status],
        )
        if verdict.input:
            say(f"  input: {verdict.input}")
        _coverage(verdict)
        for line in verdict.domain:
            say(f"    {line}")
    show_notes(notes)


def checked(checks: Sequence[Check], failed: str = "gap") -> None:
    """It is the command's result, so it goes to standard output."""
    for section, own in itertools.groupby(checks, lambda check: check.section):
        lines = [f"{section}:"]
        for check in own:
            lines.append(
                f"  {'ok ' if check.ok else failed} {check.name:<15} {check.state}".rstrip()
            )
            lines += [f"{'':<22}to mend: {check.remedy}"] * bool(check.remedy)
        output(lines)
