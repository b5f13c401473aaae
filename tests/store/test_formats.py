"""Stored names are frozen. Earlier releases wrote the fixtures, which are never written again."""

import contextlib
import io
import json
import os
import shutil
import sqlite3
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np
import pytest

from support import ROOT
from xeforge._autotune import store
from xeforge._autotune.space import ConfigTrial, Space
from xeforge._core.attempts import Alignment, Attempt, Citation
from xeforge._core.evidence import Finding
from xeforge._core.verdicts import Tolerance
from xeforge._llm.client import Reply
from xeforge._store import bundles, commit, layouts, results, saved_calls, state, upgrade
from xeforge._store.corpus import Corpus
from xeforge._store.layouts import digest
from xeforge._store.replies import Replies
from xeforge._store.trees import StoredTree

FORMATS = ROOT / "tests/runtime/formats"
OLD_HOME = FORMATS / "1-with-secrets/home"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XEFORGE_HOME", str(tmp_path / "home"))
    return state.home()


def test_a_result_and_a_bundle_are_written_as_format_2_wrote_them(home):
    (path,) = FORMATS.glob("2/results/*")
    (result,) = results.Results(path.parent).of()
    assert (result.name, result.budget, result.original_us) == ("scale_kernel", 100, 7.5)
    assert (result.key.target, result.key.triton, result.basis) == ("h100", "3.9", "predicted")
    assert result.only_reads and result.guards == ("step_size == 1",)
    results.Results().put(result)
    assert (home / "results" / path.name).read_bytes() == path.read_bytes()

    stored, (patch,) = bundles.read(FORMATS / "2/bundle.json")
    assert stored == [result] and "def swiglu" in patch.edits[0].after
    bundles.write(home / "bundle.json", stored, [patch])
    assert (home / "bundle.json").read_bytes() == (FORMATS / "2/bundle.json").read_bytes()


def test_a_saved_call_is_written_as_format_2_wrote_it():
    def document(data):
        return np.load(io.BytesIO(data))["call"].tobytes()

    (path,) = FORMATS.glob("2/calls/*")
    saved = saved_calls.read(path)
    call = saved.call
    assert (call.count, call.autocast, call.current_gpu) == (3, "bfloat16", 1)
    assert call.grad_enabled and not call.has_allocator and saved.launch.grid == (8192,)
    index = call.tensors()["options.index"]
    assert (index.shape, index.strides, index.offset) == ((4,), (2,), 1)
    assert (index.storage, index.identity, index.extent) == (7, 8, 9)
    assert index.values.tolist() == [0, 1, 2, 3]
    assert call.arguments["options"].cls.qualname == "Options"
    assert saved_calls.path_of(saved.key).name == path.name
    assert document(saved_calls.encode(saved)) == document(path.read_bytes())


def test_a_call_is_spelled_as_the_keys_of_studies_and_replies_have_it():
    call = saved_calls.read(next(FORMATS.glob("1/calls/*"))).call
    assert str(call) == "x_ptr=float32[262144], out_ptr=float32[262144], n=262144, step_size=1"


def test_a_study_of_format_1_resumes_and_gives_hints(home):
    with contextlib.closing(sqlite3.connect(path := home / "studies.db")) as database:
        database.executescript((FORMATS / "1/studies.sql").read_text())
    axes = {"BLOCK": [32, 64, 128, 256], "grf_mode": [None, "256"]}
    configs = [{"BLOCK": n} | mode for n in axes["BLOCK"] for mode in ({}, {"grf_mode": "256"})]
    space = Space(axes, configs, np.ones((2, 8)), np.array([1.0, 3.0]))
    key = store.StudyKey("scale_kernel", "measured", "NVIDIA H100", "code", "launches", [1024, 4])
    with store.opened(path, key, space) as stored:
        assert stored.trials() == [
            ConfigTrial({"BLOCK": 64}, [5, 7]),
            ConfigTrial({"BLOCK": 32, "grf_mode": "256"}, [20, 30], pruned=True),
        ]
    with store.opened(path, replace(key, launches="other"), space) as stored:
        assert not stored.trials() and stored.hints() == [{"BLOCK": 64}]


def test_a_tree_is_written_as_format_1_wrote_it(tmp_path):
    root, right, wrong = StoredTree(path := FORMATS / "tree-1.json").versions()
    assert (root.speedup, right.parent, right.summary, wrong.failed) == (
        1,
        "v0",
        "edit a",
        "verify",
    )
    assert right.wins and "distance * distance" in right.text and not wrong.is_right
    assert right.speedup_range[0] < right.speedup < right.speedup_range[1]
    for version in (root, right, wrong):
        StoredTree(tmp_path / "tree.json").put(version)
    assert (tmp_path / "tree.json").read_bytes() == path.read_bytes()


def test_a_journal_of_format_1_is_finished(home):
    (home / "m.py").write_text("old = 1\n")
    journal = (FORMATS / "1/writing.json.txt").read_text()
    (home / "writing.json").write_text(journal.replace("FOLDER", str(home.resolve())))
    assert commit.recover() and (home / "m.py").read_text() == "new = 1\n"


def test_the_corpus_is_written_as_format_1_wrote_it(tmp_path):
    old = list(Corpus(Path(shutil.copy(OLD_HOME / "corpus.db", tmp_path))).records())[1]
    cited = {"id": "scaled-exp", "line": 26, "landed": True, "moved": "gone"}
    attempt = layouts.build(Attempt, {name: old[name] for name in old if name != "format"})
    assert (attempt.kernel, attempt.name, attempt.speedup) == ("spread_kernel", "coder", 1.2)
    Corpus().add(replace(attempt, alignment=Alignment(2, (Citation(*cited.values()),), ())))
    old["alignment"]["cited"].append(cited)
    assert list(Corpus().records()) == [old]
    assert list(old["findings"][0]) == list(Finding("", 1, "", "").stored())


def test_a_reply_is_found_under_the_name_that_format_1_gave_it(home):
    path = max(OLD_HOME.glob("replies/*"), key=lambda each: each.stat().st_size)
    shutil.copy(path, home / "746468434a5e100018526aa6.json")
    stored = Replies(home, "http://127.0.0.1:1/v1", "coder").get("a key")
    assert asdict(Reply(json.loads(path.read_text())["text"])) == stored


def test_a_digest_is_that_of_format_1_whatever_python_calls_its_parts():
    @dataclass
    class Renamed:
        number_format: str
        bound: float

    class Stage(StrEnum):
        MEMORY = "memory"

    layouts.register(Renamed, "Tolerance", "precision max_error")
    for stage, tolerance in (("memory", Tolerance), (Stage.MEMORY, Renamed)):
        question = ((stage,), tolerance("bf16", 0.01), True, "h100", "3.9")
        parts = ["a"], question, None, [("it's", "verify")], {"A": [1, None]}
        assert digest(*parts) == "12e31c682c592e9cf5b743f2"


@pytest.fixture
def opened(monkeypatch):
    """The stored files that are opened."""
    paths = []
    real = io.open

    def spy(path, *args, **kwargs):
        paths.append(path)
        return real(path, *args, **kwargs)

    monkeypatch.setattr(io, "open", spy)
    return paths


def test_a_start_opens_no_file_twice_yet_cleans_what_an_older_release_adds(home, opened):
    shutil.copytree(FORMATS / "2", home, dirs_exist_ok=True)
    opened.clear()
    upgrade.clean(home)
    assert len(opened) == 2
    upgrade.clean(home)
    assert len(opened) == 2

    marker = home / state.FORMAT_FILE
    os.utime(marker, (0, marker.stat().st_mtime - 0.1))  # The clock of files ticks coarsely.
    shutil.copytree(OLD_HOME / "results", home / "results", dirs_exist_ok=True)
    upgrade.clean(home)
    assert [json.loads(p.read_text())["format"] for p in home.glob("results/*")] == [2, 2]


def test_a_miss_reads_no_other_result(opened):
    stored = results.Results(FORMATS / "2/results")
    (result,) = stored.of()
    opened.clear()
    assert stored.get(result.key.next()) is None and not any(map(os.path.exists, opened))
    assert stored.get(result.key) == result
