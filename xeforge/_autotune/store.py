"""Keeps every finished trial in an Optuna study on disk, to resume from and for like shapes."""

from __future__ import annotations

import contextlib
import math
import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.trial import TrialState

from xeforge._autotune.sampler import TIMES
from xeforge._autotune.space import Space
from xeforge._autotune.study import ConfigTrial
from xeforge._core.calls import Config
from xeforge._core.errors import XeforgeError
from xeforge._store import damaged, layouts
from xeforge._store.digests import digest

FORMAT = 1
_HINTS = 2
_WAIT_SECONDS = 60


@dataclass(frozen=True)
class StudyKey:
    """What a study is about. Trials are reused only if all of it is the same."""

    kernel: str
    basis: str
    on: str
    code: str
    """The kernel's source and the versions that its times depend on."""
    launches: str
    sizes: Sequence[int]
    """The dimensions of the heaviest launch, by which like shapes are found."""


layouts.register(StudyKey, "Subject", "kernel basis on code launches sizes")


def _distance(one: Sequence[int], other: Sequence[int]) -> float:
    if len(one) != len(other):
        return math.inf
    return sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in zip(one, other, strict=True))


def _config(params: dict[str, Any]) -> Config:
    return {name: value for name, value in params.items() if value is not None}


class Store:
    def __init__(
        self, storage: optuna.storages.BaseStorage, subject: StudyKey, space: Space
    ) -> None:
        self._storage = storage
        self._subject = subject
        self._space = space
        self._kin = digest(subject.kernel, subject.on, subject.code)[:12]
        title = re.sub(r"\W+", "-", f"{subject.kernel} {subject.basis} {subject.on}")
        name = f"{title}-{digest(FORMAT, subject, space.axes)[:12]}"
        self._study = optuna.create_study(
            storage=storage, study_name=name, load_if_exists=True, direction="minimize"
        )
        if not self._study.user_attrs:
            about = {
                "format": FORMAT,
                "kin": self._kin,
                "basis": subject.basis,
                "sizes": list(subject.sizes),
            }
            self._study.set_user_attr("xeforge", about)

    def trials(self) -> list[ConfigTrial]:
        """Those that have a time. One that failed says nothing of its config, so is made again."""
        found = {}
        for trial in self._study.get_trials(deepcopy=False):
            position = self._space.position(_config(trial.params))
            times = trial.user_attrs.get(TIMES, [None])
            if position is not None and None not in times:
                found[position] = ConfigTrial(
                    self._space.configs[position], times, trial.state is TrialState.PRUNED
                )
        return list(found.values())

    def hints(self) -> list[Config]:
        """The best configs that were measured for this kernel on the nearest other shapes."""
        others = [
            (_distance(about["sizes"], self._subject.sizes), study.study_name)
            for study in self._storage.get_all_studies()
            for about in [study.user_attrs.get("xeforge", {})]
            if about.get("kin") == self._kin and about["basis"] == "measured"
            if study.study_name != self._study.study_name
        ]
        found = []
        for _, name in sorted(others)[:_HINTS]:
            with contextlib.suppress(ValueError):  # It has no finished trial.
                found.append(
                    _config(optuna.load_study(study_name=name, storage=self._storage).best_params)
                )
        return found

    def add(self, trial: ConfigTrial) -> None:
        """In one step, so that a kill leaves no trial half written."""
        try:
            self._study.add_trial(trial.to_optuna(self._space))
        except Exception as error:
            # Another run may have set the file aside. That costs only the chance to resume.
            cause = _root(error)
            was_moved = getattr(cause, "sqlite_errorcode", 0) == sqlite3.SQLITE_READONLY_DBMOVED
            if not (isinstance(cause, sqlite3.Error) and (was_moved or damaged.is_damage(cause))):
                raise


def _root(error: Exception) -> BaseException:
    """SQLite's own error, where SQLAlchemy and Optuna have wrapped one."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, sqlite3.Error):
        cause = cause.__cause__ or cause.__context__
    return cause or error


def _close(storage: optuna.storages.RDBStorage) -> None:
    storage.remove_session()
    storage.engine.dispose()


def _open(path: Path, subject: StudyKey, space: Space, stack: contextlib.ExitStack) -> Store:
    """Reads all that the search will, so that damage shows now and not in the middle of it."""
    with contextlib.closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as database:
        (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(" ".join(verdict.split()))
    options = {"connect_args": {"timeout": _WAIT_SECONDS}}
    storage = optuna.storages.RDBStorage(f"sqlite:///{path}", options)
    stack.callback(_close, storage)
    store = Store(storage, subject, space)
    store.trials()
    store.hints()
    return store


def _open_or_renew(
    path: Path, subject: StudyKey, space: Space, stack: contextlib.ExitStack
) -> Store:
    try:
        return _open(path, subject, space, stack)
    except Exception as error:
        # A RuntimeError is Optuna's word that the schema is of another of its versions.
        if isinstance(error, RuntimeError) or not damaged.is_damage(_root(error)):
            raise
        stack.close()
        damaged.set_aside(path, _root(error))
    return _open(path, subject, space, stack)


@contextlib.contextmanager
def opened(path: Path, subject: StudyKey, space: Space) -> Iterator[Store]:
    with contextlib.ExitStack() as stack:
        try:
            with FileLock(f"{path}.lock"):
                store = _open_or_renew(path, subject, space, stack)
        except Exception as error:
            cause = str(_root(error)).partition("\n")[0]
            raise XeforgeError(f"{path} cannot be opened: {cause}") from None
        yield store
