"""Works out which calls a decorated function's result is right for, from what was verified."""

from __future__ import annotations

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from xeforge._analysis.index import index, loaded_by
from xeforge._analysis.syntax import and_operands
from xeforge._core import guards
from xeforge._core.results import Result
from xeforge._driver.workspace import Workspace
from xeforge._edit import withheld
from xeforge._store.saved_calls import SavedCall
from xeforge._verify.verifier import Verifier

_ALWAYS_KNOWN = {"torch", "triton", *vars(builtins)}
_DIVISIONS = (ast.FloorDiv, ast.Mod)
_OF_DTYPES = re.compile(r"(\w+\.element_size\(\) == )+\d+")
"""A test that the key makes already."""


def ties(calls: Sequence[Mapping[str, int]]) -> list[list[str]]:
    """The integers that changed from call to call, but only ever together."""
    groups = defaultdict(list)
    for name in calls[0]:
        groups[tuple(call.get(name) for call in calls)].append(name)
    return [names for values, names in groups.items() if len(names) > 1 and len(set(values)) > 1]


def _divisors(text: str) -> set[str]:
    nodes = (node for kernel in index(text).jitted for node in ast.walk(kernel))
    divisions = (n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, _DIVISIONS))
    return loaded_by(division.right for division in divisions)


def for_kernel(tied: Sequence[str], arguments: Collection[str], result: Result) -> list[str]:
    """Which of some equal integers a launch compares. Reading a shape costs each launch time.

    So one shape stands for all, and none is read for a stride or for a size of the grid, unless
    the kernel divides by it as it would by the size of a group.
    """
    own = [name for name in tied if name in arguments]
    shapes = [name for name in tied if name not in arguments]
    in_grid = {size for axis in result.grid or () for size, _, _ in axis}
    is_plain = not in_grid.isdisjoint(own) or any(".stride(" in name for name in shapes)
    return own if is_plain and _divisors(result.text).isdisjoint(own) else own + shapes[:1]


def _ties(verifier: Verifier, result: Result, *, is_kernel: bool) -> list[list[str]]:
    """An argument that equals a size by chance may have been taken for that size."""
    if is_kernel and result.grid is None:
        return []  # Only launch options have changed.
    calls = [verifier.operation.calls[0], *(t.case.call for t in verifier.reference.trials())]
    arguments = guards.integers(calls[0])
    found = ties([guards.integers(call) | guards.sizes(call) for call in calls])
    found = [names for names in found if names[0] in arguments]
    found = [for_kernel(names, arguments, result) if is_kernel else names for names in found]
    return [names for names in found if len(names) > 1]


def _only_read(verifier: Verifier) -> set[str]:
    written = {
        path
        for trial in verifier.reference.trials()
        for path, value in trial.outcome.tensors.items()
        if value.from_kernel or (value.initial is not None and not value.initial.all())
    }
    return verifier.operation.calls[0].tensors().keys() - written


def _written_tests(
    workspace: Workspace, verifier: Verifier
) -> tuple[list[str] | None, Sequence[str]]:
    """The tests that a kernel's config needs, and the scalars that stayed untried without them.

    The search writes tests around its config, some for speed alone. The decorator takes the
    config out of them, so it is verified that way too. None means that they cannot be taken along.
    """
    launcher = index(workspace.text).functions[verifier.operation.entry.function]
    choices = [each for each in launcher.body if isinstance(each, ast.If)]
    if not choices:
        return [], ()
    body: list[ast.stmt] = []
    for each in launcher.body:
        body += each.body if isinstance(each, ast.If) else [each]
    lines = workspace.text.splitlines(keepends=True)
    lines[launcher.body[0].lineno - 1 : launcher.end_lineno] = [
        f"    {line}\n" for statement in body for line in ast.unparse(statement).splitlines()
    ]
    unconditional = workspace.current.variant.with_text("".join(lines))
    with unconditional, workspace.evaluator.verifying():
        verdict = verifier.check(unconditional)
    if verdict.accepted:
        return [], verdict.untried
    tests = [test for each in choices for test in and_operands(each.test)]
    known = _ALWAYS_KNOWN | verifier.operation.calls[0].arguments.keys()
    if not loaded_by(tests) <= known:
        return None, ()
    return [test for test in map(ast.unparse, tests) if not _OF_DTYPES.fullmatch(test)], ()


def guarded(result: Result, saved: SavedCall, workspace: Workspace, entry: str) -> Result:
    """`entry` is the function that the saved call was made to."""
    untried = {
        name: report.verdict.untried
        for name, report in workspace.reports.items()
        if report.changed and report.verdict
    }
    verifiers = workspace.operations.verifiers
    own = next((each for each in verifiers if each.operation.name == entry), None)
    paths = set(untried.pop(entry, ()))
    is_kernel = saved.launch is not None
    if any(untried.values()):
        # Nothing shows which of this call's arguments those of an inner launcher come from.
        return replace(result, guards=guards.exactly(saved.call))
    if own is None:
        return replace(result, guards=list(guards.shared_memory(saved.call)))
    tests, more = _written_tests(workspace, own) if is_kernel else ([], ())
    if tests is None:
        return replace(result, guards=guards.exactly(saved.call))
    call = own.operation.calls[0]
    pins = guards.pinned(call, {*paths, *more}, withheld.marker_of)
    found = [*tests, *pins, *guards.shared_memory(call, _only_read(own))]
    return replace(result, guards=found, ties=_ties(own, result, is_kernel=is_kernel))
