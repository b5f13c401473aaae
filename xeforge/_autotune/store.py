"""Keeps every finished trial in an Optuna study on disk, to resume and to seed other shapes."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.storages import RDBStorage
from optuna.trial import TrialState

from xeforge._autotune.space import TIMES, ConfigTrial, Space, distance
from xeforge._core.calls import Config
from xeforge._core.errors import XeforgeError
from xeforge._store import damaged, layouts
from xeforge._store.layouts import digest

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
    """The dimensions of the heaviest launch, by which similar shapes are found."""


layouts.register(StudyKey, "Subject", "kernel basis on code launches sizes")


class StoredStudy:
    """One kernel's study in the database."""

    def __init__(self, storage: RDBStorage, key: StudyKey, space: Space) -> None:
        self._storage = storage
        self._key = key
        self._space = space
        self._kin = digest(key.kernel, key.on, key.code)[:12]
        title = re.sub(r"\W+", "-", f"{key.kernel} {key.basis} {key.on}")
        name = f"{title}-{digest(FORMAT, key, space.axes)[:12]}"
        self._study = optuna.create_study(
            storage=storage, study_name=name, load_if_exists=True, direction="minimize"
        )
        if not self._study.user_attrs:
            about = {"format": FORMAT, "kin": self._kin, "basis": key.basis}
            self._study.set_user_attr("xeforge", {**about, "sizes": list(key.sizes)})

    def trials(self) -> list[ConfigTrial]:
        """Those that have a time. One that failed says nothing of its config, so is made again."""
        found = {}
        for trial in self._study.get_trials(deepcopy=False):
            position = self._space.position(trial.params)
            times = trial.user_attrs.get(TIMES, [None])
            if position is not None and None not in times:
                pruned = trial.state is TrialState.PRUNED
                found[position] = ConfigTrial(self._space.configs[position], times, pruned)
        return list(found.values())

    def hints(self) -> list[Config]:
        """The best configs that were measured for this kernel on the nearest other shapes."""
        others = [
            (distance(about["sizes"], self._key.sizes), study.study_name)
            for study in self._storage.get_all_studies()
            for about in [study.user_attrs.get("xeforge", {})]
            if about.get("kin") == self._kin and about["basis"] == "measured"
            if study.study_name != self._study.study_name
        ]
        found: list[Config] = []
        for _, other in sorted(others)[:_HINTS]:
            with contextlib.suppress(ValueError):  # It has no finished trial.
                best = optuna.load_study(study_name=other, storage=self._storage).best_params
                found.append({name: value for name, value in best.items() if value is not None})
        return found

    def add(self, trial: ConfigTrial) -> None:
        """Stores a trial in one step, so that a kill leaves no trial half written."""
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


def _open(path: Path, key: StudyKey, space: Space, stack: contextlib.ExitStack) -> StoredStudy:
    """Reads all that the search will, so that damage shows now and not in the middle of it."""
    with contextlib.closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as database:
        (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(" ".join(verdict.split()))
    storage = RDBStorage(f"sqlite:///{path}", {"connect_args": {"timeout": _WAIT_SECONDS}})
    stack.callback(storage.engine.dispose)
    stack.callback(storage.remove_session)
    store = StoredStudy(storage, key, space)
    store.trials()
    store.hints()
    return store


@contextlib.contextmanager
def opened(path: Path, key: StudyKey, space: Space) -> Iterator[StoredStudy]:
    """Opens or makes the study. A damaged database is set aside, and a new one is made."""
    with contextlib.ExitStack() as stack:
        try:
            with FileLock(f"{path}.lock"):
                try:
                    store = _open(path, key, space, stack)
                except Exception as error:
                    # Optuna raises a RuntimeError if the schema is of another of its versions.
                    if isinstance(error, RuntimeError) or not damaged.is_damage(_root(error)):
                        raise
                    stack.close()
                    damaged.set_aside(path, _root(error))
                    store = _open(path, key, space, stack)
        except Exception as error:
            cause = str(_root(error)).partition("\n")[0]
            raise XeforgeError(f"{path} cannot be opened: {cause}") from None
        yield store
