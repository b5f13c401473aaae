"""Cleans a state folder of format 1, which held the values of globals, arguments and tensors."""

import ast
import contextlib
import fcntl
import json
import os
import re
import shutil
import sqlite3
import tomllib
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from xeforge._core import private
from xeforge._core.errors import InputError
from xeforge._edit import withheld
from xeforge._edit.withheld import Text, Withholder
from xeforge._edit.writing import write_atomically
from xeforge._store import layouts, results, state
from xeforge._store.layouts import file_name

_COPIED_GLOBAL = re.compile(r"^[ +-]?\w+ = (.*'.*)$", re.MULTILINE)
"""A global that format 1 copied in beside a function, perhaps as a diff or an LLM quoted it."""
_STRING_ARGUMENT = re.compile(r"^ +\w+=(['\"].*['\"]),$", re.MULTILINE)
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, SyntaxError, InputError, sqlite3.Error)
"""A damaged file is set aside by whatever reads it next."""


def _has_format_1(call: Path) -> bool:
    unreadable = contextlib.suppress(OSError, KeyError, RuntimeError, zipfile.BadZipFile)
    with unreadable, zipfile.ZipFile(call) as archive, archive.open("call.npy") as file:
        return bool(results.FORMAT_1_HEADER.search(file.read(160)))
    return False


def _changed_at(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_ctime_ns
    return 0


def _old_results(folder: Path, since: int = 0) -> list[Path]:
    paths = folder.glob("results/[!.]*.json")
    return [path for path in paths if _changed_at(path) >= since and results.has_format_1(path)]


def _old_calls(folder: Path, since: int = 0) -> list[Path]:
    paths = folder.glob("calls/[!.]*.npz")
    return [path for path in paths if _changed_at(path) >= since and _has_format_1(path)]


def _is_old(folder: Path) -> bool:
    """Whether the folder is of format 1, or an older xeforge has written to it since.

    The format file is dated to the last change that was checked, so only newer files are opened.
    """
    marker = folder / state.FORMAT_FILE
    try:
        checked = marker.stat().st_mtime_ns
    except OSError:
        return (folder / "logs").is_dir() or bool(_old_results(folder) or _old_calls(folder))
    changed = max(_changed_at(folder / "results"), _changed_at(folder / "calls"))
    if changed <= checked:
        return False
    if _old_results(folder, checked) or _old_calls(folder, checked):
        return True
    with contextlib.suppress(OSError):
        os.utime(marker, ns=(changed, changed))
    return False


def _replace(old: Path, new: Path, data: bytes) -> None:
    """Gives the file the mode of a new one, since format 1 took no notice of the umask."""
    write_atomically(fresh := new.with_name(f".{new.name}.clean"), data)
    fresh.replace(new)
    if old != new:
        old.unlink()


def _clean_results(folder: Path) -> Iterator[Text]:
    """Converts the results, and yields the private values that it takes out."""
    for path in _old_results(folder):
        with contextlib.suppress(*_UNREADABLE):
            old = results.decode(layouts.unseal(path.read_bytes(), 1)[1])
            if old.failed_at:
                path.unlink()  # Its reason may quote a value, and it would soon have expired.
                continue
            (withholder := Withholder(old.text)).text()
            yield from withholder.hidden
            new = results.from_format_1(old, folder)
            name = f"{file_name(new.key)}.json"
            _replace(path, path.with_name(name), results.encode(new))


def _clean_calls(folder: Path) -> Iterator[Text]:
    """Likewise for saved calls. One that has yet to be tuned keeps its tensors' values."""
    for path in _old_calls(folder):
        from xeforge._store import saved_calls

        with contextlib.suppress(*_UNREADABLE):
            saved, hidden = saved_calls.from_format_1(saved_calls.decode(path.read_bytes())[1])
            yield from hidden
            stored = results.Results(folder / "results").of(saved.key.source)
            if any(each.key.kind == saved.key.kind for each in stored):
                saved = saved_calls.once_tuned(saved)
            name = saved_calls.path_of(saved.key).name
            _replace(path, path.with_name(name), saved_calls.encode(saved))


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_strings(each, change) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _quoted_in(text: str, lines: re.Pattern[str]) -> Iterator[Text]:
    """The strings on the matching lines, except those that the rest of the code has too."""
    code = lines.sub("", text)
    for line in lines.findall(text):
        with contextlib.suppress(*_UNREADABLE):
            ast.literal_eval(line)
            (withholder := Withholder(f"value = {line}\n")).text()
            yield from (value for value in withholder.hidden if repr(value) not in code)


class _Scrubber:
    """Takes known values out of the documents that quote source or errors."""

    def __init__(self, values: Iterable[Text]) -> None:
        self._values = {value for value in values if len(value) >= private.SHORTEST}

    def _text(self, text: str) -> str:
        # A value's result and saved call may have been deleted, so the text is searched too.
        values = {*self._values, *_quoted_in(text, _COPIED_GLOBAL)}
        for value in sorted(values, key=len, reverse=True):
            marker = withheld.marker_of(value)
            text = text.replace(repr(value), repr(marker))
            # Outside quotes, a plain word may just as well be a name in the code.
            if isinstance(value, str) and (private.looks_like_key(value) or " " in value.strip()):
                text = text.replace(value, marker)
        return text

    def document(self, fields: dict[str, Any]) -> dict[str, Any]:
        cleaned: dict[str, Any] = _with_strings(fields, self._text)
        if isinstance(cleaned.get("reason"), str):
            cleaned["reason"] = private.blanked(cleaned["reason"])
        if isinstance(run := cleaned.get("run"), str):
            examples = f"{cleaned.get('before')}{cleaned.get('after')}"
            if any(str(value) not in examples for value in _quoted_in(run, _STRING_ARGUMENT)):
                del cleaned["run"]  # A pattern's call, which had a private argument.
        return cleaned

    def files(
        self, paths: Iterable[Path], load: Callable[[str], Any], dump: Callable[[Any], str]
    ) -> None:
        for path in list(paths):
            with contextlib.suppress(*_UNREADABLE, AttributeError):
                fields = load(path.read_text("utf-8-sig"))
                if (cleaned := self.document(fields)) != fields:
                    _replace(path, path, dump(cleaned).encode())

    def corpus(self, path: Path) -> None:
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database:
            # Otherwise the old text would stay in the file's free space.
            database.execute("PRAGMA secure_delete = ON")
            with database:
                rows = database.execute("SELECT number, record FROM attempts").fetchall()
                for number, record in rows:
                    if (cleaned := json.dumps(self.document(json.loads(record)))) != record:
                        update = "UPDATE attempts SET record = ? WHERE number = ?"
                        database.execute(update, [cleaned, number])
            database.execute("VACUUM")


def _clean(folder: Path) -> None:
    import tomli_w

    values = {*_clean_results(folder), *_clean_calls(folder)}
    private.note_objects(values)
    scrubber = _Scrubber(values)
    scrubber.files(folder.glob("replies/*.json"), json.loads, json.dumps)
    patterns = folder.glob("patterns/*.toml")
    scrubber.files(patterns, tomllib.loads, lambda p: tomli_w.dumps(p, multiline_strings=True))
    if (folder / "corpus.db").exists():
        with contextlib.suppress(*_UNREADABLE):
            scrubber.corpus(folder / "corpus.db")
    for leftover in (*folder.glob("calls/.*"), *folder.glob("results/.*")):
        leftover.unlink()
    if not (folder / state.FORMAT_FILE).exists():
        # Nothing tells which of their words are private, and neither is needed.
        for name in ("logs", "ports"):
            shutil.rmtree(folder / name, ignore_errors=True)
        state.mark(folder)


def clean(folder: Path) -> None:
    """Converts a folder of format 1. A read-only one stays, and is converted as it is read."""
    if not _is_old(folder):
        return
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        with contextlib.suppress(OSError):  # Not every file system can lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if _is_old(folder):
            _clean(folder)


clean_once = cache(clean)
"""For the decorator, which turns to the store many times."""
