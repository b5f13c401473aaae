"""Tuned results, one file each. A file appears whole or not at all, so reading needs no lock."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from xeforge._analysis.writing import write_atomically
from xeforge._core import private
from xeforge._core.errors import InputError
from xeforge._core.results import Key, Result
from xeforge._edit import withheld
from xeforge._store import damaged, sealed, state
from xeforge._store.keys import file_name, storable_kind

FORMAT = 2


def _recorded_call(key: Key, home: Path) -> tuple[str, ...]:
    """Format 1 never wrote over a saved call, so one of that format is the one that was tuned."""
    from xeforge._core import guards
    from xeforge._store import saved_calls

    path = home / "calls" / f"{file_name(replace(key, target='', triton=''))}.npz"
    try:
        version, saved = saved_calls.decode(path.read_bytes())
    except (OSError, ValueError):
        return ()
    return tuple(guards.exactly(saved.call)) if version == 1 else ()


def from_format_1(result: Result, home: Path | None = None) -> Result:
    """`home` is the state folder that it is in, if it is not in a bundle."""
    return replace(
        result,
        key=replace(result.key, kind=storable_kind(result.key.kind)),
        text=withheld.Withholder(result.text).text(),
        is_format_1=bool(result.text),
        recorded_call=_recorded_call(result.key, home) if home and result.text else (),
    )


@dataclass(frozen=True)
class Results:
    folder: Path = field(default_factory=lambda: state.folder() / "results")
    sets_aside: bool = True
    """Whether a damaged file is moved away. Either way it counts as missing."""

    def _read(self, pattern: str) -> Iterator[Result]:
        for path in sorted(self.folder.glob(f"{pattern}.json")):
            try:
                result = Result.of(sealed.unseal(data := path.read_bytes(), FORMAT))
                is_old = sealed.format_of(data) == 1
                yield from_format_1(result, self.folder.parent) if is_old else result
            except (OSError, ValueError, TypeError, KeyError, InputError) as error:
                if self.sets_aside and damaged.is_damage(error):
                    with contextlib.suppress(InputError):
                        damaged.set_aside(path, error)

    def get(self, key: Key) -> Result | None:
        # In a read-only store of format 1, its file may have another name.
        found = itertools.chain(self._read(file_name(key)), self._read(f"{key.source}-*"))
        return next((each for each in found if each.key == key), None)

    def of(self, source: str = "*") -> list[Result]:
        return list(self._read(f"{source}-*"))

    def put(self, result: Result) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        result = replace(result, reason=private.without_keys(result.reason))
        data = sealed.seal(asdict(result), FORMAT)
        write_atomically(self.folder / f"{file_name(result.key)}.json", data)
