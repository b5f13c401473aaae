import itertools
import linecache
import textwrap
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest

import xeforge
from support import HEADER
from xeforge._compat import launches, wrappers
from xeforge._core.results import Result
from xeforge._driver import tuning
from xeforge._runtime import call_target, notices, patching, result_cache
from xeforge._store import saved_calls
from xeforge._store.results import Results

_numbers = itertools.count()


class Spy(launches.Handler):
    def __init__(self):
        self.inner, self.launches = launches._handlers[-1], []

    def choose(self, kernel, declared):
        return self.inner.choose(kernel, declared)

    def launch(self, launch):
        self.launches.append(launch)
        return self.inner.launch(launch)

    @property
    def settings(self):
        return self.launches[-1].constants()

    @property
    def is_tuned(self):
        return self.launches[-1].kernel.fn.__code__.co_filename.startswith("<xeforge-")


@pytest.fixture(autouse=True)
def spy(request, tmp_path, monkeypatch):
    """Each test has a store of its own, sees every launch, and fails on a warning of xeforge's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xeforge._store.state.folder", lambda: tmp_path / "home")
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(call_target, "has_gpu", lambda: False)
    for owner, name in ((notices, "_given"), (result_cache, "applied"), (patching, "_applied")):
        monkeypatch.setattr(owner, name, type(getattr(owner, name))())
    warnings.simplefilter("error", xeforge.TuningWarning)
    call_target._catch_launches.cache_clear()
    call_target.of((), {"device": "interpreter"})
    with launches.handled_by(found := Spy()):
        yield found
    launches._handlers.pop()


@pytest.fixture
def define():
    """Runs source as a notebook runs a cell, so that it is in no file."""

    def run(*parts, into=None):
        text = f"{HEADER}import xeforge\n{''.join(map(textwrap.dedent, parts))}"
        name, cell = f"<cell-{next(_numbers)}>", into or SimpleNamespace(__name__="__main__")
        linecache.cache[name] = (len(text), None, text.splitlines(True), name)
        exec(compile(text, name, "exec"), vars(cell))
        return cell

    return run


@pytest.fixture
def searches(monkeypatch):
    """Stands for the search: the first chooses 2 warps, the second 4, and so on."""

    def search(call, key, place, given):
        made.append(saved := saved_calls.read(call))
        settings = {"num_warps": 1 << len(made) % 5} if saved.launch else {}
        result = Result(saved.name, key, "", saved.text, settings, origins=saved.origins)
        Results().put(replace(result, shapes=saved.shapes * made.is_exact, **made.changes))
        return ""

    made = type("Searches", (list,), {"changes": {}, "is_exact": False})()
    monkeypatch.setattr(result_cache, "_run_tuner", search)
    return made


@pytest.fixture
def pipeline(monkeypatch):
    """The real pipeline, in this process, which saves starting another. Collects its reports."""
    reports = []

    def search(call, key, place, given):
        flags = {**given, "target": "" if place.target.is_cpu else key.target}
        flags |= {"device": place.device, "triton_version": wrappers.VERSION}
        settings = tuning.settings_for(saved_calls.read(call), flags)
        reports.append(tuning.tune(call, settings, lambda text: None)[1])
        return ""

    monkeypatch.setattr(result_cache, "_run_tuner", search)
    return reports
