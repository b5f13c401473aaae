import contextlib
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from support import PATTERNS
from xeforge._backends import catalogue
from xeforge._cli.app import app
from xeforge._core.attempts import Attempt
from xeforge._core.settings import Settings
from xeforge._driver.workspace import History
from xeforge._store.corpus import Corpus
from xeforge._store.layouts import digest

WON = Attempt(
    *("run", "2026-01-01T00:00:00+00:00", "a", "kernel", "algorithmic", "rule", "exp2", "h100"),
    *("3.9", [{"id": "scaled-exp", "line": 3}], "-a\n+b", "kept", "", "", "predicted", 1.2, None),
)


@pytest.fixture
def corpus(monkeypatch, tmp_path):
    monkeypatch.setenv("XEFORGE_HOME", str(tmp_path))
    return Corpus()


def history(target="h100", text="another file"):
    source, chosen = SimpleNamespace(text=text), catalogue.named(target)
    return History(SimpleNamespace(source=source, target=chosen, settings=Settings()))


def order(*given, **options):
    patterns = [PATTERNS[name] for name in ("exp2", "reciprocal", "rsqrt")]
    return [pattern.name for pattern in history(*given, **options).ordered(patterns)]


def test_wins_on_the_target_order_the_patterns_and_a_measurement_outweighs_predictions(corpus):
    for number in range(30):
        corpus.add(replace(WON, name="reciprocal", source=str(number)))
        corpus.add(replace(WON, name="rsqrt", source=str(number), outcome="unpaid"))
    assert order() == ["reciprocal", "exp2", "rsqrt"]
    corpus.add(replace(WON, name="reciprocal", basis="measured", outcome="unpaid"))
    corpus.add(replace(WON, name="rsqrt", basis="measured"))
    assert order() == ["rsqrt", "exp2", "reciprocal"]
    assert order("b580") == ["exp2", "reciprocal", "rsqrt"]


def test_a_rerun_counts_once_and_never_steers_itself(corpus):
    for _ in range(3):
        corpus.add(replace(WON, name="rsqrt", source=digest("this file")))
    assert corpus.tallies()["h100", "rsqrt"].predicted == 1 and order()[0] == "rsqrt"
    assert order(text="this file")[0] == "exp2" and not history(text="this file").similar(
        {"scaled-exp"}
    )


def test_like_attempts_share_a_finding_and_measured_ones_lead(corpus):
    corpus.add(replace(WON, edit="measured", basis="measured", outcome="unpaid", speedup=0.9))
    corpus.add(WON)
    corpus.add(replace(WON, edit="elsewhere", target="a100"))
    corpus.add(replace(WON, edit="unlike", findings=[{"id": "spills"}]))
    assert [each["edit"] for each in history().similar({"scaled-exp"})] == ["measured", WON.edit]


def test_runs_at_once_lose_nothing_and_a_withdrawn_win_is_none(corpus, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(corpus.add, (replace(WON, run=str(n), source=str(n)) for n in range(16))))
    corpus.withdraw("3")
    assert "15 of 16" in CliRunner().invoke(app, ["corpus"]).output
    CliRunner().invoke(app, ["corpus", "--export", str(path := tmp_path / "all.jsonl")])
    records = list(map(json.loads, path.read_text().splitlines()))
    assert len(records) == 16 and {record["format"] for record in records} == {1}
    assert [record["run"] for record in records if record["outcome"] == "withdrawn"] == ["3"]


def test_a_later_corpus_is_left_as_it_is_and_a_damaged_one_is_set_aside(corpus, capsys):
    assert list(corpus.records()) == [] and not corpus.path.exists()
    with contextlib.closing(sqlite3.connect(corpus.path)) as database:
        database.execute("PRAGMA user_version = 99")
    assert "format 99" in history().problem
    corpus.path.write_bytes(data := b"no database" * 99)
    corpus.add(WON)
    assert len(list(corpus.records())) == 1 and str(corpus.path) in capsys.readouterr().err
    assert corpus.path.with_name("corpus.db.damaged").read_bytes() == data
