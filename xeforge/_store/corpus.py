"""Every candidate that was ever tried here, with its evidence and what became of it."""

import contextlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xeforge._core.attempts import Alignment, Attempt, Citation
from xeforge._core.errors import InputError
from xeforge._store import damaged, layouts, state

FORMAT = 1
_RECENT = 2000
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS attempts (
    number INTEGER PRIMARY KEY, run TEXT, source TEXT, kernel TEXT, target TEXT, proposer TEXT,
    name TEXT, basis TEXT, outcome TEXT, record TEXT
);
CREATE INDEX IF NOT EXISTS by_target ON attempts (target, proposer, name, source, kernel, basis);
PRAGMA user_version = {FORMAT};
"""

layouts.register(Citation, "Citation", "id line landed moved")
layouts.register(Alignment, "Alignment", "shown cited invented")
layouts.register(
    Attempt,
    "Attempt",
    "run time source kernel stage proposer name target triton findings edit outcome failed reason "
    "basis speedup alignment",
)


@dataclass
class Tally:
    """How often a pattern won on a target. Each kernel counts once, however often it ran."""

    measured_wins: int = 0
    measured: int = 0
    predicted_wins: int = 0
    predicted: int = 0

    @property
    def rate(self) -> float:
        """The smoothed win rate. All predictions together weigh as much as one measurement."""
        prior = (self.predicted_wins + 1) / (self.predicted + 2)
        return (self.measured_wins + prior) / (self.measured + 1)


@dataclass(frozen=True)
class Corpus:
    """The SQLite database of attempts."""

    path: Path = field(default_factory=lambda: state.folder() / "corpus.db")

    def _run(self, query: str, values: Sequence[object], writes: bool) -> list[Any]:
        """Reading makes no file."""
        place = self.path if writes or self.path.exists() else ":memory:"
        with contextlib.closing(sqlite3.connect(place, timeout=30)) as database, database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise damaged.LaterFormat(version)
            if not version:
                database.executescript(_SCHEMA)
            return database.execute(query, values).fetchall()

    def _query(
        self,
        query: str,
        values: Sequence[object] = (),
        read_row: Callable[..., Any] = lambda *row: row,
        *,
        writes: bool = False,
    ) -> list[Any]:
        """Runs a query. A damaged corpus is set aside, and the query runs on a new one."""
        try:
            try:
                return [read_row(*row) for row in self._run(query, values, writes)]
            except (sqlite3.Error, json.JSONDecodeError, TypeError) as error:
                if not damaged.is_damage(error):
                    raise
                damaged.set_aside(self.path, error)
            return self._run(query, values, writes)
        except (sqlite3.Error, damaged.LaterFormat) as error:
            raise InputError(f"the corpus {self.path} cannot be used: {error}") from None

    def add(self, attempt: Attempt) -> None:
        keys = ("run", "source", "kernel", "target", "proposer", "name", "basis", "outcome")
        record = layouts.as_json(attempt)
        row = [*(record[key] for key in keys), json.dumps(record)]
        self._query(f"INSERT INTO attempts VALUES (NULL{', ?' * len(row)})", row, writes=True)

    def withdraw(self, run: str) -> None:
        query = "UPDATE attempts SET outcome = 'withdrawn' WHERE run = ? AND outcome = 'kept'"
        self._query(query, [run])

    def _records(self, clause: str, *values: object) -> Iterator[dict[str, Any]]:
        def read_row(outcome: str, record: str) -> Any:
            return {"format": FORMAT} | json.loads(record) | {"outcome": outcome}

        yield from self._query(f"SELECT outcome, record FROM attempts {clause}", values, read_row)

    def records(self) -> Iterator[dict[str, Any]]:
        return self._records("ORDER BY number")

    def tallies(self, leaving_out: str = "") -> dict[tuple[str, str], Tally]:
        """The wins by target and pattern, without those on the source `leaving_out`."""
        found: dict[tuple[str, str], Tally] = defaultdict(Tally)
        query = """
            SELECT target, name, basis, sum(won), count(*) FROM (
                SELECT target, name, basis, max(outcome = 'kept') AS won FROM attempts
                WHERE proposer = 'rule' AND source != ?
                GROUP BY target, name, source, kernel, basis
            ) GROUP BY target, name, basis
        """
        for target, name, basis, wins, count in self._query(query, [leaving_out]):
            setattr(found[target, name], f"{basis}_wins", wins)
            setattr(found[target, name], basis, count)
        return dict(found)

    def like(
        self, target: str, findings: Collection[str], leaving_out: str
    ) -> list[dict[str, Any]]:
        """Recent attempts on this target that share a finding. Measured and kept ones lead."""
        clause = f"WHERE target = ? AND source != ? ORDER BY number DESC LIMIT {_RECENT}"

        def shared(record: dict[str, Any]) -> int:
            return len({each["id"] for each in record["findings"]}.intersection(findings))

        found = {
            record["edit"]: record
            for record in reversed(list(self._records(clause, target, leaving_out)))
            if record["edit"] and record["speedup"] and shared(record)
        }

        def rank(record: dict[str, Any]) -> tuple[bool, bool, int, float]:
            is_measured = record["basis"] == "measured"
            return is_measured, record["outcome"] == "kept", shared(record), record["speedup"]

        return sorted(found.values(), key=rank, reverse=True)
