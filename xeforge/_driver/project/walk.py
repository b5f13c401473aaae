"""Finds the Python files of a codebase."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from xeforge._core.errors import InputError

_Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each with the folder that its patterns count from. Later ones have the last word."""


def _rules_in(folder: Path, name: str = ".gitignore") -> _Rules:
    try:
        lines = (folder / name).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    found: _Rules = []
    for line in lines:
        with contextlib.suppress(ValueError):  # git passes over a pattern that it cannot read.
            found.append((folder, GitIgnoreSpec.from_lines([line])))
    return found


def _rules_above(folder: Path) -> _Rules:
    """Those of the repository that the folder lies in."""
    around = [folder, *folder.parents]
    top = next((n for n, each in enumerate(around) if (each / ".git").exists()), None)
    if top is None:
        return []
    found = _rules_in(around[top], ".git/info/exclude")
    found += [rule for each in reversed(around[1 : top + 1]) for rule in _rules_in(each)]
    # A folder that is named outright is wanted, even if git ignores it.
    return [] if any(_is_ignored(each, found, True) for each in around[:top]) else found


def _is_ignored(path: Path, rules: _Rules, is_folder: bool) -> bool:
    for base, spec in reversed(rules):
        if path != base and path.is_relative_to(base):
            name = path.relative_to(base).as_posix() + ("/" if is_folder else "")
            if (verdict := spec.check_file(name).include) is not None:
                return verdict
    return False


@dataclass
class Walk:
    """Lists a folder's Python files, without those that git ignores or that links lead out to."""

    folder: Path
    """With links resolved."""
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    passed_over: dict[str, str] = field(default_factory=dict)

    def _matches(self, path: Path, globs: Sequence[str]) -> bool:
        """A glob may count from the folder, or from where the command was given."""
        try:
            spec = GitIgnoreSpec.from_lines(each.removeprefix("./") for each in globs)
        except ValueError as error:
            raise InputError(f"a glob cannot be read: {error}") from None
        bases = [base for base in (self.folder, Path.cwd()) if path.is_relative_to(base)]
        return any(spec.match_file(path.relative_to(base).as_posix()) for base in bases)

    def _walk(self, folder: Path, rules: _Rules) -> Iterator[Path]:
        rules = rules + _rules_in(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self.passed_over[str(folder)] = f"it cannot be read: {error.strerror}"
            return
        for entry in entries:
            path = Path(entry.path)
            is_folder = os.path.isdir(entry.path)
            if not (is_folder or path.suffix == ".py") or _is_ignored(path, rules, is_folder):
                continue
            if entry.is_symlink():
                # One that stays inside is found under its own name.
                if not Path(os.path.realpath(path)).is_relative_to(self.folder):
                    self.passed_over[str(path)] = "it is a link to outside the folder"
            elif is_folder:
                if entry.name[0] != "." and not (path / "pyvenv.cfg").exists():
                    yield from self._walk(path, rules)
            elif entry.is_file():
                yield path

    def files(self) -> list[Path]:
        return list(self._walk(self.folder, _rules_above(self.folder)))

    def is_wanted(self, path: Path) -> bool:
        """By `--include` and `--exclude`. Other files are still read, as they may use these."""
        is_included = not self.include or self._matches(path, self.include)
        return is_included and not (self.exclude and self._matches(path, self.exclude))
