"""The port rules that need no recorded call: across files, and for what never ran."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from xeforge._analysis.index import index
from xeforge._core.calls import Operation
from xeforge._core.verdicts import Status, Verdict
from xeforge._driver.operations import trimmed
from xeforge._driver.project.inventory import Node
from xeforge._driver.project.work import Texts, Work
from xeforge._edit import changes
from xeforge._passes.unverified import port_statically
from xeforge._verify.verifier import Verifier


def edited(before: str, after: str) -> set[str]:
    return changes.edited_functions(index(before), index(after)) if before != after else set()


def _ported(work: Work, leave: Callable[[Node], bool], *, across: bool) -> dict[str, str]:
    inventory = work.inventory
    flawed = [(p, d.name) for p, own in work.outlines if own.errors for d in own.definitions]
    near = inventory.used_by(flawed) | inventory.users_of(flawed)
    files = {path for path, _ in flawed}
    files |= {node[0] for node in near if inventory.definitions[node].kind == "jit"}
    closed = {path: work.left_alone(path) for path in files}

    def is_left(path: str, name: str) -> bool:
        return name in closed[path] or leave((path, name))

    def resolve(path: str, name: str) -> Node | None:
        found = inventory.resolve(path, name)
        return found if found and found[0] in files else None

    texts = {path: work.text(path) for path in sorted(files)}
    found = port_statically(texts, work.rig.target, resolve, is_left, only_across_files=across)
    return {path: text for path, text in found.items() if not work.why_closed(path)}


def _verdict(work: Work, operation: Operation, moved: set[Node], texts: Texts) -> Verdict:
    """As seen from each file that changes, since each has branches of its own to reach."""
    verdict = failed = Verdict(operation.name, Status.UNKNOWN, "it could not be verified")
    with work.surviving(f"verifying {operation.name}"):
        for path in sorted({file for file, _ in moved}):
            names = frozenset(name for file, name in moved if file == path)
            with (
                work.variant(path, work.recording, work.texts) as before,
                work.variant(path, work.recording, {**work.texts, **texts}) as after,
            ):
                given = (work.rig.settings.tolerance, work.rig.device)
                verifier = Verifier(before, replace(trimmed(operation), helpers=names), *given)
                if not (verdict := verifier.check(after)).accepted:
                    break
        return verdict
    return failed


def across_files(work: Work) -> set[Node]:
    """Block pointers that pass from file to file, verified through every recorded user.

    Gives the functions with which that gave another result.
    """
    reached = {node for nodes in work.uses.values() for node in nodes}
    refused = set[Node]()
    wrong = set[Node]()
    while texts := _ported(work, lambda node: node not in reached or node in refused, across=True):
        moved = {(path, n) for path, text in texts.items() for n in edited(work.text(path), text)}
        count = len(refused)
        for operation in (op for op in work.launchers if work.uses[op.name] & moved):
            work.rig.progress(f"port: verifying block pointers across files, for {operation.name}")
            own = work.uses[operation.name] & moved
            if not (verdict := _verdict(work, operation, own, texts)).accepted:
                work.notes.append(f"block pointers across files, for {operation.name}: {verdict}")
                refused.update(own)
                wrong.update(own if verdict.status is Status.DIFFERENT else ())
        if len(refused) == count:
            work.texts |= texts
            break
    return wrong


def unreached(work: Work, wrong: set[Node]) -> set[Node]:
    """Gives the functions that it edits. `wrong` are those whose port was seen to fail."""
    work.rig.progress("port: applying the rules that keep the meaning to what never ran")
    texts = _ported(work, wrong.__contains__, across=False)
    found = {(path, n) for path, text in texts.items() for n in edited(work.text(path), text)}
    work.texts |= texts
    return found
