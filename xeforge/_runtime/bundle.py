"""`xeforge.Bundle`: tuned code that can be saved, shipped and applied in another process."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from xeforge._analysis import origins
from xeforge._core.errors import InputError
from xeforge._core.results import ModelPatch, Result
from xeforge._runtime.notices import warn_once
from xeforge._store import bundles


class Bundle:
    """Tuned code for one or more targets, to ship with a model."""

    def __init__(self) -> None:
        self._results: Sequence[Result] = ()
        self._patches: Sequence[ModelPatch] = ()

    @classmethod
    def _of(cls, results: Sequence[Result], patches: Sequence[ModelPatch]) -> Bundle:
        bundle = cls()
        bundle._results = results
        bundle._patches = patches
        return bundle

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Bundle:
        """Reads a bundle. If the file is missing or damaged, it warns and returns an empty one."""
        try:
            return cls._of(*bundles.read(Path(path)))
        except InputError as error:
            warn_once(os.fspath(path), f"{error.message}. The original kernels run in its place")
            return cls()

    def save(self, path: str | os.PathLike[str]) -> None:
        results = [replace(each, origins=origins.portable(each.origins)) for each in self._results]
        patches = [replace(each, origins=origins.portable(each.origins)) for each in self._patches]
        bundles.write(Path(path), results, patches)

    @property
    def targets(self) -> list[str]:
        return sorted({*(r.key.target for r in self._results), *(p.target for p in self._patches)})

    def __add__(self, other: Bundle) -> Bundle:
        """One bundle with the contents of both, as for two targets."""
        return self._of([*self._results, *other._results], [*self._patches, *other._patches])

    def apply(self) -> None:
        """Makes this process use it, in functions with no decorator too.

        Call it once the model's modules are imported, and before the model first runs.
        """
        from xeforge._runtime import dispatcher, patching, result_cache

        result_cache.applied += self._results
        patching.apply(self._patches)
        dispatcher.forget_all()
