"""Runs the workload on the patch as a whole, and drops the edits that make it do worse."""

from __future__ import annotations

import re
from collections.abc import Sequence

import networkx as nx

from xeforge._project.inventory import Node
from xeforge._project.work import Texts, Work
from xeforge._records.errors import WorkloadError
from xeforge._source import pieces
from xeforge._source.pieces import Piece

Unit = Sequence[tuple[str, Piece]]
"""Pieces, each with its file, that stand or fall together."""
_LINE = re.compile(r"(?<=\.py):\d+")


def harm(work: Work, texts: Texts) -> str:
    """How the workload does worse on these texts than it did on the original."""
    before = work.recording
    try:
        after = work.run(texts)
    except WorkloadError as error:
        return error.message
    # A failure that follows a skipped launch names a line, which an edit may have moved.
    known = {_LINE.sub("", each) for each in before.failures}
    new = sorted(each for each in after.failures if _LINE.sub("", each) not in known)
    return f"the workload failed: {new[0]}" if new else ""


def _units(work: Work) -> list[Unit]:
    found = [
        (path, piece)
        for path, text in sorted(work.texts.items())
        for piece in pieces.split(work.source(path).text, text)
    ]
    graph: nx.Graph[int] = nx.empty_graph(len(found))
    offering = [(n, path, piece) for n, (path, piece) in enumerate(found) if piece.offers]
    for number, (path, piece) in enumerate(found):
        for other, file, theirs in offering:
            if file != path and theirs.offers & piece.mentions - piece.offers:
                graph.add_edge(number, other)
    return [[found[n] for n in sorted(part)] for part in nx.connected_components(graph)]


def _texts(work: Work, units: Sequence[Unit]) -> dict[str, str]:
    own = [each for unit in units for each in unit]
    return {
        path: pieces.joined(work.source(path).text, (p for file, p in own if file == path))
        for path in {file for file, _ in own}
    }


def confirm(work: Work) -> dict[Node, str]:
    """Gives the top-level names whose edits were dropped, each with the reason."""
    work.rig.progress("running the workload on a patched copy")
    if not (reason := harm(work, work.texts)):
        work.notes.append("the workload ran again on the whole patch, and did no worse")
        return {}
    kept: list[Unit] = []
    dropped: dict[Node, str] = {}

    def sift(units: Sequence[Unit], reason: str) -> None:
        """With `kept`, these are known to do harm."""
        if len(units) == 1:
            why = f"its edit was dropped, because with it {reason}"
            dropped.update({(path, name): why for path, piece in units[0] for name in piece.names})
            return
        for half in (units[: len(units) // 2], units[len(units) // 2 :]):
            work.rig.progress(f"looking for the edit at fault, among {len(half)}")
            if found := harm(work, _texts(work, [*kept, *half])):
                sift(half, found)
            else:
                kept.extend(half)

    sift(_units(work), reason)
    work.texts = _texts(work, kept)
    work.notes.append(f"on the whole patch {reason}, so some edits were dropped. It passes without")
    return dropped
