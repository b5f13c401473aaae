"""Runs the workload on the patch as a whole, and drops the edits that make it do worse."""

from __future__ import annotations

from collections.abc import Sequence

import networkx as nx

from xeforge._core.calls import Recording
from xeforge._core.errors import WorkloadError
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.inventory import Node
from xeforge._edit import pieces
from xeforge._edit.patch import Patch
from xeforge._edit.pieces import Piece
from xeforge._execution.workload.reruns import NotRepeatable

Unit = Sequence[tuple[str, Piece]]
"""Pieces, each with its file, that stand or fall together."""


def _new_failure(after: Recording) -> str:
    return f"the workload failed: {min(after.blamed)}" if after.blamed else ""


def _failure_with(project: Codebase, patch: Patch) -> str:
    """How the workload does worse with this patch than it did on the original."""
    try:
        return _new_failure(project.run(patch))
    except WorkloadError as error:
        return error.message


def _units(project: Codebase) -> list[Unit]:
    found = [
        (path, piece)
        for path, text in sorted(project.patch.items())
        for piece in pieces.split(project.source(path).text, text)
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
    return Patch({p: pieces.joined(project.source(p).text, own) for p, own in by_file.items()})


def confirm(project: Codebase) -> dict[Node, str]:
    """Gives the top-level names whose edits were dropped, each with the reason."""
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
            if found := _failure_with(project, _patch(project, [*kept, *half])):
                bisect(half, found)
            else:
                kept.extend(half)

    bisect(_units(project), reason)
    project.patch = _patch(project, kept)
    project.notes.append(
        f"on the whole patch {reason}, so some edits were dropped. It passes without"
    )
    return dropped
