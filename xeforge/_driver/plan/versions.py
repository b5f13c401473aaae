"""The versions of a file's operations that the plan may choose among."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from xeforge._core.calls import Operation
from xeforge._core.errors import XeforgeError
from xeforge._core.verdicts import Tolerance
from xeforge._driver.candidates import Candidate
from xeforge._driver.diagnosis import Diagnosis
from xeforge._driver.gate import Gate
from xeforge._passes.pattern import Pattern, Proposal
from xeforge._perf.launch_analyzer import LaunchAnalyzer


@dataclass(frozen=True)
class FileVersion:
    """A file's text after a verified edit, with the time and memory of its operations."""

    label: str
    """The format that it rounds to, or `exact` for one that rounds no more than the original."""
    text: str
    times: Mapping[str, float]
    memory: Mapping[str, int]
    """By operation: microseconds, and the bytes that it needs beyond the original's."""


EXACT = "exact"


def _extra_memory(gate: Gate, examiner: LaunchAnalyzer, operation: Operation) -> int:
    sides = (examiner, gate.baseline)
    extra = ([side.allocated(operation, call) for side in sides] for call in operation.calls)
    return max(0, *(after - before for after, before in extra))


def _formats(gate: Gate, allowed: Tolerance) -> list[Pattern]:
    """The patterns that lower precision: all of them, unless `--precision` names a format."""
    settings = gate.context.settings
    family = gate.context.target.family
    return [
        pattern
        for pattern in gate.context.patterns
        if pattern.precision and family in pattern.targets and pattern.stage in settings.stages
        if not allowed.precision or pattern.is_allowed(allowed)
    ]


def _proposal(gate: Gate, pattern: Pattern, operation: Operation) -> Proposal:
    """Applies the pattern to each of the operation's kernels in turn."""
    found = Proposal(gate.text)
    for kernel in (k for k in gate.kernels() if k in gate.launched_by(operation)):
        with gate.current.variant.with_text(found.text) as variant:
            examiner = gate.current if found.text == gate.text else LaunchAnalyzer(variant)
            if uses := examiner.uses_of(kernel, [operation]):
                occasion = Diagnosis(gate.context, examiner, uses).occasion(pattern)
                made = pattern.proposal(found.text, occasion)
                found = Proposal(made.text, found.probes + made.probes)
    return found


def _rounded(
    gate: Gate, pattern: Pattern, operation: Operation, now: FileVersion
) -> FileVersion | None:
    """The file with one operation in a narrower format, if that is verified and faster."""
    proposal = _proposal(gate, pattern, operation)
    # An edit that needs its callers to prepare their weights gains nothing in this workload.
    if proposal.text == gate.text or any(probe.prepares for probe in proposal.probes):
        return None
    gate.context.progress(f"{pattern.stage}: weighing {pattern.name} on {operation.name}")
    kernels = ", ".join(sorted(gate.launched_by(operation)))
    candidate = Candidate(
        pattern.stage, pattern.name, kernels, proposal.text, probes=proposal.probes, is_lossy=True
    )
    with gate.tolerating(Tolerance(pattern.precision)):
        weighed = gate.weigh(candidate)
    assert weighed.examiner is not None
    with weighed.examiner.variant:
        if weighed.failed or not weighed.speedup:
            gate.add_step(weighed.step, [operation])
            return None
        reached = gate.reached_by(proposal.text)
        times = {
            op.name: now.times[op.name] / weighed.speedup for op in reached if op.name in now.times
        }
        memory = {op.name: _extra_memory(gate, weighed.examiner, op) for op in reached}
    reason = f"{weighed.reason}; it is left to the plan"
    gate.add_step(replace(weighed.step, kept=False, reason=reason), [operation])
    return FileVersion(pattern.precision, proposal.text, times, memory)


def of_file(
    gate: Gate, operations: Sequence[Operation], allowed: Tolerance | None
) -> Iterator[FileVersion]:
    """The current version, and one for each operation and allowed format that is faster."""
    every = [verifier.operation for verifier in gate.verifiers]
    times = {
        op.name: sum(call.count * gate.judge.time(gate.current, op, call) for call in op.calls)
        for op in every
    }
    changed = [op for op in every if gate.reports[op.name].changed]
    now = FileVersion(
        EXACT, gate.text, times, {op.name: _extra_memory(gate, gate.current, op) for op in changed}
    )
    yield now
    seen = set()
    for operation in operations:
        for pattern in _formats(gate, allowed) if allowed else ():
            if (pattern.name, operation.kernels) in seen:
                continue
            try:
                found = _rounded(gate, pattern, operation, now)
            except XeforgeError as error:
                gate.reports[operation.name].notes.append(f"{pattern.name} failed: {error}")
                continue
            seen.add((pattern.name, operation.kernels))
            if found:
                yield found
