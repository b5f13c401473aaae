"""From recorded operations to those that can be worked on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from xeforge._analysis import dependencies
from xeforge._analysis.index import index
from xeforge._backends import backend_for
from xeforge._core.calls import Call, Operation
from xeforge._core.errors import WorkerError
from xeforge._core.outcomes import Case, Run
from xeforge._driver.context import Context
from xeforge._execution.workload import selection
from xeforge._execution.workload.variant import Variant
from xeforge._verify.reference import kind_of

_MAX_CALLS = 12


def trimmed(operation: Operation) -> Operation:
    kinds: list[object] = [kind_of(call) for call in operation.calls]
    calls = selection.representative(operation.calls, kinds, _MAX_CALLS)
    note = f"{len(calls)} of its {len(operation.calls)} distinct calls stand for the rest"
    return replace(
        operation,
        calls=calls,
        stand_ins=tuple(map(trimmed, operation.stand_ins)),
        notes=operation.notes + (note,) * (len(calls) < len(operation.calls)),
    )


def refreshed(variant: Variant, operation: Operation) -> Operation:
    """With the launches that it makes in this version, which a verified edit has changed."""

    def again(call: Call) -> Call:
        outcome = variant.probe(operation.entry, Case.recorded(call), Run(seconds=0.2))
        return call if outcome.trouble else replace(call, launches=tuple(outcome.launches))

    stand_ins = tuple(refreshed(variant, each) for each in operation.stand_ins)
    return replace(
        operation, calls=tuple(map(again, trimmed(operation).calls)), stand_ins=stand_ins
    )


def to_optimize(context: Context) -> list[Operation]:
    """The launchers, and for a port their callers in the file that have CUDA code of their own."""
    recorded = context.recording.operations
    module = index(context.source.text)
    chosen = [operation for operation in recorded if operation.is_launcher]
    if backend_for(context.target).needs_port and "port" in context.settings.stages:
        lines = {obstacle.line for obstacle in backend_for(context.target).obstacles(module)}
        callers = [
            op
            for op in recorded
            if not op.is_launcher and op.entry.file == str(context.source.path)
        ]
        for operation in (*chosen, *sorted(callers, key=lambda op: -len(op.calls[0].callers))):
            own = dependencies.lines_of(dependencies.needed_by(module, [operation.entry.function]))
            chosen += [operation] * (not operation.is_launcher and bool(own & lines))
            lines -= own
    return chosen


def replayable(
    context: Context, operations: Iterable[Operation]
) -> Iterator[tuple[Operation, str]]:
    """Each operation or its stand-ins, with the reason if it is declined."""
    for operation in map(trimmed, operations):
        try:
            found, reason = selection.replayable(context.original, operation)
        except WorkerError as error:
            found, reason = [], error.message
        yield from ((each, reason) for each in found or [operation])
