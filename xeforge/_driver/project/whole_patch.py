"""The steps of `port` that span files: the static port rules, and the last run of the workload."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import networkx as nx

from xeforge._core.calls import Operation, Recording
from xeforge._core.errors import WorkloadError
from xeforge._core.verdicts import Status
from xeforge._driver.evaluator import Candidate, Evaluation, Evaluator
from xeforge._driver.operations import OperationSet, trimmed
from xeforge._driver.policies import Check, PortPolicy
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.inventory import Node
from xeforge._edit import pieces
from xeforge._edit.patch import Patch
from xeforge._edit.pieces import Piece
from xeforge._execution.workload.failures import NotRepeatable
from xeforge._passes.unverified import port_statically
from xeforge._verify.verifier import Verifier

Unit = Sequence[tuple[str, Piece]]
"""Pieces, each with its file, that stand or fall together."""


def _ported(project: Codebase, leave: Callable[[Node], bool], *, across: bool) -> Patch:
    inventory = project.inventory
    outlines = inventory.outlines.items()
    is_old = project.first_port.findings.__contains__
    flawed = [
        (p, d.name) for p, own in outlines if own.errors or is_old(p) for d in own.definitions
    ]
    near = inventory.used_by(flawed) | inventory.users_of(flawed)
    files = {path for path, _ in flawed}
    files |= {node[0] for node in near if inventory.definitions[node].kind == "jit"}
    protected = {path: project.protected(path) for path in files}

    def is_left(path: str, name: str) -> bool:
        return name in protected[path] or leave((path, name))

    def resolve(path: str, name: str) -> Node | None:
        found = inventory.resolve(path, name)
        return found if found and found[0] in files else None

    texts = {path: project.text(path) for path in sorted(files)}
    target = project.session.target
    found = port_statically(texts, target, resolve, is_left, only_across_files=across)
    return Patch({path: text for path, text in found.items() if not project.why_read_only(path)})


def _evaluate(
    project: Codebase, candidate: Candidate, operation: Operation, edited: set[Node]
) -> Evaluation:
    """As seen from each edited file, since each has branches of its own to reach."""
    with project.noting_failure(f"verifying {operation.name}"):
        for path in sorted({file for file, _ in edited}):
            helpers = frozenset(name for file, name in edited if file == path)
            own = replace(trimmed(operation), helpers=helpers)
            with project.context(path, project.recording, project.patch) as context:
                operations = OperationSet(context)
                tolerance = context.settings.tolerance
                operations.verifiers = [Verifier(context.original, own, tolerance, context.device)]
                with contextlib.closing(Evaluator(context, operations)) as evaluator:
                    evaluation = evaluator.evaluate(candidate, PortPolicy(checks_reach=False))
            if evaluation.failed:
                break
        return evaluation
    return Evaluation(candidate, Check.VERIFY, "it could not be verified")


def port_across_files(project: Codebase) -> set[Node]:
    """Ports the block pointers that pass from file to file, verified through every recorded user.

    Gives the functions with which that gave another result.
    """
    refused: set[Node] = set()
    wrong: set[Node] = set()
    while patch := _ported(
        project, lambda n: n not in project.reached or n in refused, across=True
    ):
        candidate = Candidate("port", "block pointers across files", "", patch)
        edited = project.edited_by(patch, project.patch)
        count = len(refused)
        for operation in project.launchers:
            if own := project.uses[operation.name] & edited:
                project.session.progress(f"port: verifying {candidate.name}, for {operation.name}")
                found = _evaluate(project, candidate, operation, own)
                if found.failed:
                    project.notes.append(f"{candidate.name}, for {operation.name}: {found.detail}")
                    refused.update(own)
                if any(verdict.status is Status.DIFFERENT for verdict in found.verdicts):
                    wrong.update(own)
        if len(refused) == count:
            project.patch |= patch
            break
    return wrong


def port_unreached(project: Codebase, wrong: set[Node]) -> set[Node]:
    """Ports what never ran, and gives the functions edited. `wrong` are those to leave."""
    project.session.progress("port: applying the rules that keep the meaning to what never ran")
    patch = _ported(project, wrong.__contains__, across=False)
    edited = project.edited_by(patch, project.patch)
    project.patch |= patch
    return edited


def _new_failure(after: Recording) -> str:
    return f"the workload failed: {min(after.blamed)}" if after.blamed else ""


def failure_with(project: Codebase, patch: Patch) -> str:
    """How the workload does worse with this patch than it did on the original."""
    try:
        return _new_failure(project.run(patch))
    except WorkloadError as error:
        return error.message


def _units(project: Codebase) -> list[Unit]:
    found = [
        (path, piece)
        for path, text in sorted(project.patch.items())
        for piece in pieces.split(project.text(path, project.first_port.patch), text)
    ]
    graph: nx.Graph[int] = nx.empty_graph(len(found))
    offering = [(n, path, piece) for n, (path, piece) in enumerate(found) if piece.offers]
    for number, (path, piece) in enumerate(found):
        for other, file, theirs in offering:
            if file != path and theirs.offers & piece.mentions - piece.offers:
                graph.add_edge(number, other)
    return [[found[n] for n in sorted(part)] for part in nx.connected_components(graph)]


def _patch(project: Codebase, units: Sequence[Unit]) -> Patch:
    by_file: dict[str, list[Piece]] = {}
    for unit in units:
        for path, piece in unit:
            by_file.setdefault(path, []).append(piece)
    base = project.first_port.patch
    return base | {p: pieces.joined(project.text(p, base), own) for p, own in by_file.items()}


def confirm(project: Codebase) -> dict[Node, str]:
    """Runs the workload, and drops the edits that make it fail. Gives their names, and why."""
    if project.patch == project.first_port.patch:
        return {}  # It was recorded on just that.
    project.session.progress("running the workload on a patched copy")
    try:
        after = project.run(project.patch)
        if not (reason := _new_failure(after)):
            project.notes.append("the workload ran again on the whole patch, and did no worse")
            if lost := after.failures - project.recording.failures:
                project.notes.append(
                    f"that run was partial: in isolation the original fails too ({min(lost)})"
                )
            return {}
    except NotRepeatable as error:
        project.notes.append(error.message)
        return {}
    except WorkloadError as error:
        reason = error.message
    kept: list[Unit] = []
    dropped: dict[Node, str] = {}

    def bisect(units: Sequence[Unit], reason: str) -> None:
        """Together with `kept`, these are known to make the workload fail."""
        if len(units) == 1:
            why = f"its edit was dropped, because with it {reason}"
            dropped.update({(path, name): why for path, piece in units[0] for name in piece.names})
            return
        for half in (units[: len(units) // 2], units[len(units) // 2 :]):
            project.session.progress(f"looking for the edit at fault, among {len(half)}")
            if found := failure_with(project, _patch(project, [*kept, *half])):
                bisect(half, found)
            else:
                kept.extend(half)

    bisect(_units(project), reason)
    project.patch = _patch(project, kept)
    project.notes.append(
        f"on the whole patch {reason}, so some edits were dropped. It passes without"
    )
    return dropped
