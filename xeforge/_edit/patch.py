"""Edits to any number of files: what a candidate proposes, and what a run ends with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from xeforge._analysis.files import hunks


class Patch(Mapping[str, str]):
    """The new text of each edited file, by path. It is immutable: `a | b` is `a`, then `b`."""

    def __init__(self, texts: Mapping[str, str] | None = None) -> None:
        self._texts = dict(texts or {})

    def __getitem__(self, path: str) -> str:
        return self._texts[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __or__(self, later: Mapping[str, str]) -> Patch:
        return Patch({**self, **later})

    def diff(self, before: Mapping[str, str]) -> str:
        """Its unified hunks, with no file names, for the files whose earlier text is `before`."""
        paths = sorted(self.keys() & before.keys())
        return "\n".join(line for path in paths for line in hunks(before[path], self[path]))
