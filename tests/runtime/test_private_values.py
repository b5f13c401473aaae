"""What the decorator keeps of the program's strings and tensors, and state that is damaged."""

import json
import runpy
import shutil
import sys
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch

import planted
import xeforge
from decorated import HELPER, KERNEL, LAUNCHER, is_right
from support import command_line, write
from xeforge._compat import wrappers
from xeforge._driver import deployment
from xeforge._edit import withheld
from xeforge._runtime import result_cache
from xeforge._store import saved_calls, upgrade
from xeforge._store.corpus import Corpus
from xeforge._store.layouts import storable_kind
from xeforge._store.results import Results
from xeforge._store.saved_calls import spread_of

OLD = Path(__file__).parent / "formats" / "1-with-secrets"
PLAIN = KERNEL.replace("@xeforge.optimize\n", "")
BY_NAME = """
import os
CARD = os.environ["GPU_NAME"].lower()

@xeforge.optimize(stages="port")
def entry(x):
    return scale(x) if "hopper" in CARD else x
"""
IDS = [4111, 1234, 2222, 3333]


def stored_arrays(folder):
    return [name for path in folder.glob("calls/*.npz") for name in np.load(path) if name != "call"]


@pytest.fixture
def forget(monkeypatch):
    """As a new process would have."""

    def run():
        monkeypatch.setattr(withheld, "_known", {})
        monkeypatch.setattr(withheld, "_to_hand", {})

    return run


def test_the_tuner_follows_the_path_that_a_withheld_string_chooses(define, pipeline, monkeypatch):
    monkeypatch.setenv("GPU_NAME", "A Hopper Of Ours")
    assert define(HELPER, PLAIN, BY_NAME).entry(torch.ones(64)).sum() == 128
    assert pipeline[0].operations and not pipeline[0].operations[0].declined
    assert b"of ours" not in saved_calls.paths()[0].read_bytes()


def test_a_later_tuning_that_lacks_a_string_does_not_guess_its_contents(
    define, forget, monkeypatch
):
    monkeypatch.setenv("XEFORGE_MODE", "record")
    monkeypatch.setenv("GPU_NAME", "A Hopper Of Ours")
    define(HELPER, PLAIN, BY_NAME).entry(torch.ones(64))

    def tuned():
        forget()
        calls = deployment.current_calls(print)
        ((_, result, _),) = deployment.tune_calls(calls, {"target": "h100"}, print)
        return result

    assert "looks inside a string that is not saved" in tuned()
    monkeypatch.setenv("ANY_NAME", "a hopper of ours")
    assert tuned().key.target == "h100"


def test_string_arguments_tell_calls_apart_without_being_stored(define, searches, tmp_path):
    cell = define(HELPER, LAUNCHER.replace("def scale(x)", "def scale(x, user)"))
    first, second = planted.IN_FILE[:2]
    for user in (first, second, first, {second: (first, {first}, np.str_(first))}):
        cell.scale(torch.ones(8), user)
    assert len(searches) == 3 and planted.leaks(tmp_path) == {}


@pytest.mark.parametrize(
    "kind",
    [
        "flag=True n=int x=float32[2](1,0+)#0' torch.float16 grad",
        "sizes=(0:int,1:3) x=int64[1]#0@host",
        "ACT=relu x_ptr=float32[1]#0 grid[1](BLOCK)",
    ],
)
def test_a_kind_with_nothing_private_is_stored_as_it_is(kind):
    assert storable_kind(kind) == kind


def test_tensor_values_last_until_tuning_ends(define, searches, monkeypatch, tmp_path):
    home, ids = tmp_path / "home", torch.tensor(IDS)
    define(HELPER, LAUNCHER).scale(ids)
    assert searches[0].call.arguments["x"].values.tolist() == IDS and not stored_arrays(home)
    made_up = saved_calls.read(saved_calls.paths()[0]).call.arguments["x"].values
    assert made_up.shape == (4,) and set(made_up).isdisjoint(IDS)

    monkeypatch.setenv("XEFORGE_MODE", "record")
    define(HELPER, LAUNCHER).scale(ids)
    assert stored_arrays(home)
    monkeypatch.setenv("XEFORGE_KEEP_VALUES", "1")
    assert command_line(tmp_path, "optimize", "--target", "h100").status == 0
    assert stored_arrays(home)
    monkeypatch.delenv("XEFORGE_KEEP_VALUES")
    assert command_line(tmp_path, "optimize", "--target", "h100").status == 0
    assert saved_calls.paths() and not stored_arrays(home)


@pytest.mark.parametrize(
    ("values", "holds"),
    [
        (np.array([700, 3, 911, 3]), lambda v: 0 <= v.min() <= v.max() < 1000),
        (np.random.default_rng(0).permutation(1000), lambda v: sorted(v) == list(range(1000))),
        (np.array([0, 17, 640, 1000], np.int32), lambda v: v.tolist() == [0, 333, 666, 1000]),
        (np.zeros((2, 3), np.int32), lambda v: not v.any()),
        (np.array([True, False] * 20), lambda v: v.any() and not v.all()),
        (np.array([-128, 127, 5], np.int8), lambda v: v.tolist() != [-128, 127, 5]),
        (np.array([2**64 - 5, 7], np.uint64), lambda v: v.min() > 7),
        (np.array([-(2**63), 2**63 - 1, 9]), lambda v: 9 not in v),
        (np.array([0.3, 0.9, np.inf], np.float32), lambda v: 0.25 <= v.min() <= v.max() <= 1),
        (np.zeros(0, np.int64), lambda v: not v.size),
    ],
)
def test_made_up_values_are_of_the_kind_that_a_kernel_may_rely_on(values, holds):
    made_up = spread_of(values, {1000}).made_up(0)
    assert (made_up.dtype, made_up.shape) == (values.dtype, values.shape) and holds(made_up)


@pytest.mark.parametrize("mode", ["tune", "record"])
def test_a_damaged_call_is_named_set_aside_and_saved_afresh(
    define, searches, monkeypatch, capsys, mode
):
    monkeypatch.setenv("XEFORGE_MODE", "record")
    assert is_right(define(HELPER, LAUNCHER))
    (path,) = saved_calls.paths()
    path.write_bytes(path.read_bytes()[:500])
    monkeypatch.setenv("XEFORGE_MODE", mode)
    assert is_right(define(HELPER, LAUNCHER)) and len(searches) == (mode == "tune")
    assert str(path) in capsys.readouterr().err and saved_calls.read(path).name == "scale"
    assert Path(f"{path}.damaged").stat().st_size == 500


def test_a_call_from_a_folder_that_has_gone_is_tuned(define, searches, spy, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    monkeypatch.syspath_prepend("")
    (tmp_path / "gone").rmdir()
    assert is_right(define(HELPER, LAUNCHER)) and spy.is_tuned


@pytest.fixture
def old_program(tmp_path, tmp_path_factory, monkeypatch):
    """Runs the program for which format 1 wrote `OLD`, and gives its globals."""
    for name, value in planted.plant(tmp_path_factory.mktemp("vault")).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(wrappers, "VERSION", "3.9")
    monkeypatch.setenv("XEFORGE_MODE", "frozen")
    monkeypatch.setenv("REPORT", "1")
    result_cache._bundle.cache_clear()
    return lambda: runpy.run_path(shutil.copy(OLD / "serve.py.txt", tmp_path / "serve.py"))


@pytest.mark.parametrize("opener", ["the program", "a command"])
def test_a_format_1_store_is_cleaned_as_it_opens_and_still_serves(
    old_program, spy, forget, tmp_path, capsys, opener
):
    home = shutil.copytree(OLD / "home", tmp_path / "home")
    dirty = {Path(file).relative_to(home).parts[0] for file in planted.leaks(home)}
    assert dirty >= {"calls", "results", "corpus.db", "replies", "patterns", "logs"}
    if opener == "a command":
        assert "learned-" in command_line(tmp_path, "patterns", "list").out
        assert planted.leaks(home) == {}
        forget()
    old_program()
    assert spy.is_tuned and planted.found_in(capsys.readouterr().out.encode()) == planted.SECRETS
    assert planted.leaks(home) == {} and not stored_arrays(home)
    (result,), (call,) = Results().of(), map(saved_calls.read, saved_calls.paths())
    assert call.key.kind == result.key.kind and len(list(Corpus().records())) == 2


def test_a_format_1_store_that_cannot_be_written_still_serves(
    old_program, spy, tmp_path, monkeypatch
):
    def refuse(*args):
        raise PermissionError

    shutil.copytree(OLD / "home", tmp_path / "home")
    monkeypatch.setattr(upgrade, "write_atomically", refuse)
    old_program()
    assert spy.is_tuned


def test_a_format_1_bundle_serves_and_is_clean_once_it_is_saved_again(
    old_program, spy, tmp_path, monkeypatch
):
    monkeypatch.setenv("XEFORGE_BUNDLE", str(OLD / "bundle.json"))
    old_program()
    assert spy.is_tuned and "export it again" in command_line(tmp_path, "export", "--check").err
    xeforge.Bundle.load(OLD / "bundle.json").save("new.json")
    assert planted.leaks(tmp_path) == {}
    monkeypatch.setenv("XEFORGE_BUNDLE", "new.json")
    old_program()
    assert spy.is_tuned


@pytest.mark.slow
def test_a_whole_models_report_and_bundle_hold_no_secret(tmp_path, tmp_path_factory, monkeypatch):
    for name, value in planted.plant(tmp_path_factory.mktemp("vault")).items():
        monkeypatch.setenv(name, value)
    definition = """
    class Model(torch.nn.Module):
        def __init__(self, account):
            super().__init__()
            self.account, self.label = account, os.environ["PHRASE"]

        def forward(self, x):
            assert self.label.startswith("corr") and SETTINGS["headers"][0].startswith("Bearer")
            return spread(x, self.account, self.label)
    """
    source = planted.PROGRAM.replace("1024", "32")
    script = types.ModuleType("the_script")
    script.__file__ = str(write(tmp_path / "script.py", source, definition))
    monkeypatch.setitem(sys.modules, "the_script", script)
    exec(compile(Path(script.__file__).read_text(), script.__file__, "exec"), vars(script))
    model, x = script.Model(script.account), torch.randn(1 << 17)
    report, bundle = xeforge.optimize_module(model, x, stages="tune")
    bundle.save("model.json")
    assert report["diff"] and planted.found_in(json.dumps(report).encode()) == []
    assert planted.leaks(tmp_path) == {}
    before = model(x[:100])
    xeforge.Bundle.load("model.json").apply()
    assert torch.equal(model(x[:100]), before)


def test_cleaning_leaves_the_strings_of_the_users_own_code(tmp_path):
    code = (
        "ACT = 'softplus'\n"
        "if ACT == 'softplus':\n"
        "    x = tl.load(\n"
        "        at,\n"
        "        eviction_policy='evict_last',\n"
        "    )\n"
    )
    (tmp_path / "logs").mkdir()
    (tmp_path / "patterns").mkdir()
    kept = {"before": code, "run": "f(\n    act='softplus',\n)\n"}
    for name, fields in (("a", kept), ("b", kept | {"run": "f(\n    user='hunter2',\n)\n"})):
        (tmp_path / "patterns" / f"{name}.toml").write_text(tomli_w.dumps(fields))
    upgrade.clean(tmp_path)
    found = [tomllib.loads(path.read_text()) for path in sorted(tmp_path.glob("patterns/*"))]
    assert found == [kept, {"before": code}]
