"""A stored result serves only calls that it is right for, on the fast path as on the slow one."""

import shutil
import warnings
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import xeforge
from xeforge._analysis import tile_independence
from xeforge._analysis.index import index
from xeforge._compat import wrappers
from xeforge._core import guards
from xeforge._driver import deployment, result_guards, tuning
from xeforge._edit import withheld
from xeforge._execution.workload.describe import Describer
from xeforge._runtime import dispatcher, result_cache
from xeforge._runtime import guards as evaluation
from xeforge._store import bundles, layouts, saved_calls
from xeforge._store.layouts import file_name
from xeforge._store.results import Results

KERNEL = """
@xeforge.optimize
@triton.jit
def mix_kernel(x, y, out, n, p, offset, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mixed = tl.load(x + at, mask=at < n) * p + tl.load(y + at, mask=at < n) + offset
    tl.store(out + at, mixed, mask=at < n)

def mix(x, y, out, p=0.0, offset=100):
    grid = lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)
    mix_kernel[grid](x, y, out, len(x), p, offset, BLOCK=32)
"""
LAUNCHER = KERNEL.replace("@xeforge.optimize\n", "").replace(
    "def mix(", "@xeforge.optimize\ndef mix("
)
both = pytest.mark.parametrize("source", [KERNEL, LAUNCHER], ids=["kernel", "launcher"])


@pytest.fixture(autouse=True)
def _allow_fallbacks(spy):
    warnings.filterwarnings("ignore", ".*(runs for some calls|nothing for arguments)")


def apart(size=64):
    return torch.ones(size), torch.ones(size), torch.ones(size)


@pytest.fixture
def served(spy, monkeypatch):
    """Says which of some calls run tuned code. The last round of them must be on the fast path."""

    def run(*calls):
        rounds = []
        for number in range(5):
            with monkeypatch.context() as patch:
                if number == 4:
                    patch.delattr(dispatcher.Dispatcher, "dispatch")
                rounds.append([(call(), spy.is_tuned)[1] for call in calls])
        assert rounds == rounds[:1] * 5
        return rounds[0]

    return run


@both
def test_a_pinned_scalar_is_checked_in_every_call(source, define, searches, served, monkeypatch):
    searches.changes = {"guards": ["p == 0.0", "offset == 100"]}
    mix = define(source).mix
    mix(*apart())
    monkeypatch.setenv("XEFORGE_MODE", "frozen")
    with pytest.warns(xeforge.TuningWarning, match="verified only where p == 0.0"):
        found = served(
            lambda: mix(*apart(), p=0.5),
            lambda: mix(*apart()),
            lambda: mix(*apart(), offset=101),
            lambda: mix(*apart(), p=float("nan")),
        )
    assert found == [False, True, False, False] and len(searches) == 1


@both
def test_a_call_that_fails_a_guard_is_tuned_anew_a_few_times_and_then_stays_fast(
    source, define, searches, spy, monkeypatch
):
    mix = define(source).mix
    for offset in (*range(100, 110), 100, 103):
        searches.changes = {"guards": [f"offset == {offset}"]}
        mix(*apart(), offset=offset)
        assert spy.is_tuned == (offset < 104)
    assert len(searches) == len(Results().of()) == len(saved_calls.paths()) == 4
    monkeypatch.delattr(dispatcher.Dispatcher, "dispatch")
    mix(*apart(), offset=500)
    assert not spy.is_tuned


def test_record_mode_saves_a_call_that_the_stored_result_does_not_serve(
    define, searches, monkeypatch
):
    searches.changes = {"guards": ["p == 0.0"]}
    define(LAUNCHER).mix(*apart())
    monkeypatch.setenv("XEFORGE_MODE", "record")
    define(LAUNCHER).mix(*apart(), p=0.5)
    calls = [saved_calls.read(path).call for path in saved_calls.paths()]
    assert sorted(call.arguments["p"] for call in calls) == [0.0, 0.5]


@both
def test_a_result_serves_only_tensors_that_overlap_as_its_own_did(
    source, define, searches, served, monkeypatch
):
    mix, (x, y, _), both_halves = define(source).mix, apart(), torch.ones(128)
    searches.changes = {"guards": ["_xf_overlap(x, out) == 'apart'"]}
    mix(both_halves[:64], y, both_halves[64:])
    monkeypatch.setenv("XEFORGE_MODE", "frozen")
    found = served(
        lambda: mix(both_halves[64:], y, both_halves[:64]),
        lambda: mix(x, y, x),
        lambda: mix(x, both_halves[:64], both_halves[64:]),
        lambda: mix(both_halves[:64], y, both_halves[63:127]),
        lambda: mix(*apart()),
    )
    assert found == [True, False, False, False, False]


def test_each_pair_of_many_tensors_is_told_apart(define, searches, served, monkeypatch):
    mix = define(LAUNCHER.replace("out, p=0.0", "out, more, p=0.0")).mix
    x, y, z = apart()
    mix(x, y, z, x)
    monkeypatch.setenv("XEFORGE_MODE", "frozen")
    calls = [(y, x, z, y), (x, y, x, z), (x, y, z, z), (x, y, z, x.clone())]
    assert served(*(partial(mix, *call) for call in calls)) == [True, False, False, False]


def test_aliasing_is_seen_in_optional_and_nested_arguments(define, searches, served, monkeypatch):
    launcher = """
    @xeforge.optimize
    def mix_pair(pair, out=None):
        mix(*pair, torch.empty(64) if out is None else out)
    """
    mix_pair, (x, y, z) = (
        define(KERNEL.replace("@xeforge.optimize", ""), launcher).mix_pair,
        apart(),
    )
    mix_pair((x, y))
    mix_pair((x, y), z)
    monkeypatch.setenv("XEFORGE_MODE", "frozen")
    calls = [(y, None), (y, z), (y, x), (y, y), (x, None)]
    found = served(*(lambda o=other, out=out: mix_pair((x, o), out) for other, out in calls))
    assert found == [True, True, False, False, False]


def test_gradients_and_empty_tensors_get_no_result_that_was_not_made_for_them(
    define, searches, served, spy, monkeypatch
):
    mix, (x, y, out) = define(LAUNCHER).mix, apart()
    mix(x, y, out)
    monkeypatch.setenv("XEFORGE_MODE", "frozen")
    weight = torch.nn.Parameter(x)
    calls = lambda: mix(x, y, out), lambda: mix(weight, y, out), lambda: mix(*apart(0))
    assert served(*calls) == [True, False, False]


def test_a_smaller_tile_does_not_serve_a_grid_that_it_takes_past_the_limit(
    define, searches, served, spy
):
    spy.inner = SimpleNamespace(launch=lambda launch: None)
    searches.changes = {
        "settings": {"BLOCK": 2},
        "grid": [[(1, 1, True)], [("steps", "BLOCK", True)]],
    }
    kernel = define(KERNEL.replace(" n,", " steps,").replace("< n", "< steps")).mix_kernel

    def launch(steps):
        kernel[lambda meta: (1, -(-steps // meta["BLOCK"]))](*apart(), steps, 0.0, 1, BLOCK=32)

    assert served(lambda: launch(131_070), lambda: launch(131_071)) == [True, False]


def test_an_integer_that_was_taken_for_a_size_must_still_equal_it(define, searches, spy):
    searches.changes = {"ties": [["offset", "x.shape[0]"]]}
    mix = define(LAUNCHER).mix
    for size, offset, count in [(64, 64, 1), (50, 50, 1), (64, 50, 2)]:
        mix(*apart(size), offset=offset)
        searches.changes = {}
        assert spy.is_tuned and len(searches) == count


@pytest.mark.parametrize(
    ("tied", "checked"),
    [
        (["n", "x.shape[0]", "out.shape[0]"], ["n"]),
        (["p", "x.stride(0)"], ["p"]),
        (["p", "y.shape[0]", "y.numel()"], ["p", "y.shape[0]"]),
        (["n", "offset", "x.shape[0]"], ["n", "offset", "x.shape[0]"]),
    ],
)
def test_a_launch_reads_a_shape_only_for_an_integer_that_may_be_no_size(tied, checked):
    text = "import triton\n" + LAUNCHER.replace("y + at,", "y + at // offset,")
    result = SimpleNamespace(text=text, grid=[[("n", "BLOCK", True)]])
    assert result_guards.for_kernel(tied, ["n", "p", "offset"], result) == checked


@pytest.mark.parametrize(
    ("views", "found"),
    [
        (lambda t: (t, t.view(8, 12)), "same"),
        (lambda t: (t[:4], t[4:]), "apart"),
        (lambda t: (t[:, :4], t[:, 4:8]), "apart"),
        (lambda t: (t[:, ::2], t[:, 1::2]), "apart"),
        (lambda t: (t[1:], t[:-1]), "(7, 12) by (12, 1) and (7, 12) by (12, 1), -48 bytes on"),
        (lambda t: (t, t.T), "(8, 12) by (12, 1) and (12, 8) by (1, 12), 0 bytes on"),
    ],
)
def test_an_overlap_is_the_same_for_a_saved_call_as_for_a_live_one(views, found):
    arguments = dict(zip("ab", views(torch.ones(8, 12)), strict=True))
    call = Describer().call(arguments)
    assert list(guards.shared_memory(call)) == [f"_xf_overlap(a, b) == {found!r}"]
    assert not evaluation.first_failing(guards.exactly(call), arguments)
    assert not list(guards.shared_memory(call, only_read="ab"))


def test_a_pin_reaches_into_objects_and_holds_no_string():
    def arguments(group=128, mode="secret", scale=0.5, limit=float("inf")):
        config = SimpleNamespace(group=group, modes={"private": mode}, device=torch.device("cpu"))
        return {"config": config, "pair": (None, limit), "scale": np.float32(scale)}

    call = Describer().call(arguments())
    pins = list(guards.pinned(call, dict(call.leaves()), withheld.marker_of))
    assert "secret" not in str(pins) and "private" not in str(pins)
    assert not evaluation.first_failing(pins, arguments())
    for change in ({"group": 96}, {"mode": "other"}, {"scale": 0.0}, {"limit": 1.0}):
        assert evaluation.first_failing(pins, arguments(**change))


@pytest.mark.slow
def test_the_pipeline_pins_untried_scalars(define, pipeline, served, monkeypatch):
    from xeforge._verify.verifier import Verifier

    check = Verifier.check
    monkeypatch.setattr(Verifier, "check", lambda *a, **k: replace(check(*a, **k), untried=("p",)))
    launcher = """
    @xeforge.optimize(stages="fusion")
    def clipped(x, y, p):
        out = torch.empty_like(x)
        mix_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), p, 1, BLOCK=1024)
        return torch.relu(out)
    """
    clipped = define(KERNEL.replace("@xeforge.optimize", ""), launcher).clipped
    x, y, _ = apart(1 << 16)
    clipped(x, y, 0.25)
    assert "p == 0.25" in Results().of()[0].guards
    monkeypatch.setenv("XEFORGE_MODE", "frozen")
    assert served(lambda: clipped(x, y, 0.25), lambda: clipped(x, y, 0.5)) == [True, False]


TILED = KERNEL.replace("+ offset", "+ tl.rand(offset + tl.program_id(0), tl.arange(0, BLOCK)) * p")
TILED_LAUNCHER = TILED.replace("@xeforge.optimize\n", "").replace(
    "def mix(", "@xeforge.optimize\ndef mix("
)


@pytest.fixture
def as_format_1(searches, monkeypatch, tmp_path):
    """Tunes a call, and leaves its store, or only its bundle, as format 1 had it."""

    def tune(call, *, is_bundle=False, **changes):
        searches.changes = {"grid": [[("n", "BLOCK", True)]], **changes}
        with monkeypatch.context() as patch:
            patch.setattr(saved_calls, "FORMAT", 1)
            call()
        (result,) = Results().of()
        fields = asdict(result)
        for name in ("guards", "is_format_1", "recorded_call"):
            del fields[name]
        (Results().folder / f"{file_name(result.key)}.json").write_bytes(layouts.seal(fields, 1))
        if is_bundle:
            Path("old.json").write_bytes(layouts.seal({"results": [fields], "patches": []}, 1))
            shutil.rmtree(tmp_path / "home")
            result_cache._bundle.cache_clear()
            monkeypatch.setenv("XEFORGE_BUNDLE", "old.json")
        monkeypatch.setenv("XEFORGE_MODE", "frozen")
        searches.changes = {}

    return tune


@pytest.mark.parametrize("source", [TILED, TILED_LAUNCHER], ids=["kernel", "launcher"])
def test_a_format_1_result_serves_its_saved_call_and_others_are_tuned_anew(
    source, define, as_format_1, searches, served, monkeypatch
):
    as_format_1(lambda: define(source).mix(*apart()))
    mix = define(source).mix
    calls = (
        lambda: mix(*apart()),
        lambda: mix(*apart(), p=0.5),
        lambda: mix(*apart(), offset=101),
        lambda: mix(*apart(63)),
    )
    assert served(*calls) == [True, False, False, False]
    monkeypatch.setenv("XEFORGE_MODE", "tune")
    mix = define(source).mix
    assert all(served(*calls)) and len(searches) == 2
    assert sorted(each.is_format_1 for each in Results().of()) == [False, True]


@pytest.mark.parametrize(
    ("source", "changes", "is_served"),
    [
        (TILED, {}, False),
        (TILED_LAUNCHER, {"only_reads": True}, False),
        (TILED, {"grid": None}, True),
        (KERNEL, {}, True),
    ],
    ids=["a tile that matters", "a launcher", "only options", "a tile that cannot matter"],
)
def test_a_format_1_bundle_serves_unknown_scalars_only_if_they_cannot_matter(
    source, changes, is_served, define, as_format_1, served, monkeypatch
):
    as_format_1(lambda: define(source).mix(*apart()), is_bundle=True, **changes)
    xeforge.Bundle.load("old.json").save("new.json")
    for bundle in ("old.json", "new.json"):
        monkeypatch.setenv("XEFORGE_BUNDLE", bundle)
        mix = define(source).mix
        assert served(lambda mix=mix: mix(*apart(), p=0.5)) == [is_served]


def test_a_format_1_bundle_serves_a_call_with_no_scalars_near_its_sizes(
    define, as_format_1, served
):
    source = TILED_LAUNCHER.replace(", p=0.0, offset=100", "").replace("), p, offset", "), 0.5, 1")
    as_format_1(lambda: define(source).mix(*apart()), is_bundle=True)
    mix = define(source).mix
    assert served(lambda: mix(*apart(50)), lambda: mix(*apart(500))) == [True, False]


def test_the_saved_call_of_a_format_1_result_is_tuned_again(define, as_format_1, monkeypatch):
    as_format_1(lambda: define(TILED).mix(*apart()), budget=99)
    monkeypatch.setattr(tuning, "tune", lambda *_: ("tuned", None))
    calls = deployment.current_calls(print)
    (outcome,) = deployment.tune_calls(calls, {"target": "h100"}, print)
    assert outcome[1] == "tuned"


def test_a_models_edits_of_format_1_open_but_are_not_applied(monkeypatch):
    monkeypatch.setattr(wrappers, "VERSION", "3.9")
    xeforge.Bundle.load(Path(__file__).parent / "formats/1/bundle.json").save("new.json")
    assert "def swiglu" in bundles.read(Path("new.json"))[1][0].edits[0].after
    with pytest.warns(xeforge.TuningWarning, match="Block runs as it was.*format 1"):
        xeforge.Bundle.load("new.json").apply()
    problems = deployment.staleness(Path("new.json"), [], "3.9", print)
    assert "Block: its edits are of format 1, and are not applied" in problems


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        (
            "at = tl.program_id(0) * BLOCK",
            "pid = tl.program_id(axis=0)\n    at = pid * BLOCK",
            True,
        ),
        ("mixed, mask=at < n", "tl.exp(mixed).to(tl.float16), at < n", True),
        ("+ offset", "+ tl.program_id(0)", False),
        ("+ offset", "+ BLOCK", False),
        ("+ offset", "+ at.shape[0]", False),
        ("mixed, mask", "tl.cumsum(mixed), mask", False),
        ("mixed, mask", "mixed - mixed.max(), mask", False),
        ("mixed, mask=at < n", "mixed", False),
        ("    mixed =", "    n = n + 64\n    mixed =", False),
        ("    mixed =", "    at = at * 2\n    mixed =", False),
        ("@triton.jit", "@triton.heuristics({'p': lambda a: a['BLOCK']})\n@triton.jit", False),
    ],
)
def test_a_tile_cannot_matter_only_if_each_lane_works_alone(old, new, holds):
    text = "import triton\nimport triton.language as tl\n" + LAUNCHER.replace(old, new)
    assert tile_independence.holds(index(text), "mix_kernel", "n", "BLOCK", ["BLOCK"]) == holds
