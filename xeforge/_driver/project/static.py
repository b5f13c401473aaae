"""The port rules that need no recorded call: across files, and for what never ran."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from xeforge._core.calls import Operation
from xeforge._core.verdicts import Status
from xeforge._driver.evaluator import Candidate, Evaluation, Evaluator
from xeforge._driver.operations import OperationSet, trimmed
from xeforge._driver.policies import Check, PortPolicy
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.inventory import Node
from xeforge._edit.patch import Patch
from xeforge._passes.unverified import port_statically
from xeforge._verify.verifier import Verifier


def _ported(project: Codebase, leave: Callable[[Node], bool], *, across: bool) -> Patch:
    inventory = project.inventory
    outlines = inventory.outlines.items()
    flawed = [(path, each.name) for path, own in outlines if own.errors for each in own.definitions]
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


def across_files(project: Codebase) -> set[Node]:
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


def unreached(project: Codebase, wrong: set[Node]) -> set[Node]:
    """Ports what never ran, and gives the functions edited. `wrong` are those to leave."""
    project.session.progress("port: applying the rules that keep the meaning to what never ran")
    patch = _ported(project, wrong.__contains__, across=False)
    edited = project.edited_by(patch, project.patch)
    project.patch |= patch
    return edited
