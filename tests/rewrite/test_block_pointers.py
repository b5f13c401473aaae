"""Each form of block pointer gives the same result once it is rewritten, or stays with a reason."""

import ast
import re
import runpy
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
import torch

from support import HEADER, ROOT, propose
from xeforge._analysis.index import index
from xeforge._backends import catalogue
from xeforge._compat import launches, wrappers
from xeforge._edit.block_survey import survey
from xeforge._execution.interpreter.execute import Observed, Options
from xeforge._execution.interpreter.launch import PreparedLaunch
from xeforge._passes.unverified import port_statically
from xeforge._perf import porting
from xeforge._perf.porting import static_errors

FORMS = ROOT / "tests/workloads/block_forms.py"
KERNELS = [f.name for f in index(FORMS.read_text()).jitted if "FLAG" in ast.unparse(f.args)]
H100 = catalogue.named("h100")
REMOVED = re.compile("make_block_ptr|advance|boundary_check|padding_option")
MAKE = "tl.make_block_ptr(x, (n,), (1,), (0,), (16,), (0,))"


class Interpreter(launches.Handler):
    def launch(self, launch):
        PreparedLaunch(launch, H100).run(Options(watch=True), Observed())


def ported(texts, target=H100, leave=lambda path, name: False, **options):
    def resolve(path, name):
        return ("lib.py", name[4:]) if name.startswith("lib.") else None

    return port_statically(texts, target, resolve, leave, **options)


def one(text, **options):
    return ported({"k.py": text}, **options).get("k.py", text)


def kernel(*lines, name="k"):
    body = textwrap.indent("\n".join(lines), "    ")
    return f"@triton.jit\ndef {name}(x, y, n, AXES: tl.constexpr = None):\n{body}\n\n\n"


def loaded(path, text):
    path.write_text(text)
    return runpy.run_path(str(path))


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    after = loaded(tmp_path_factory.mktemp("ported") / "forms.py", one(FORMS.read_text()))
    return runpy.run_path(str(FORMS)), after


def test_nothing_is_left_but_comments():
    text = one(FORMS.read_text())
    assert not REMOVED.search(text) and not static_errors(index(text), H100)
    assert re.findall("#.*", text) == re.findall("#.*", FORMS.read_text())
    assert text.count("eviction_policy=") == 1 and text.count("cache_modifier=") == 2


@pytest.mark.parametrize("name", KERNELS)
def test_a_form_keeps_its_meaning(versions, name):
    x = torch.randn(21, 37, generator=torch.Generator().manual_seed(0)) * 3
    uses_flag = ast.unparse(index(FORMS.read_text()).kernels[name]).count("FLAG") > 1
    for flag in (True, False)[: 1 + uses_flag]:
        before, after = results = torch.full((2, 21, 37), 7.0)
        with launches.handled_by(Interpreter()):
            for version, y in zip(versions, results, strict=True):
                version[name][(2,)](x, y, 21, 37, 16, flag)
        assert (before != 7).any()
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


def test_addresses_keep_64_bits(tmp_path):
    lines = (
        "p = tl.make_block_ptr(x - n.to(tl.int64) * 8, (16,), (n,), (4,), (1,), (0,))",
        "p = tl.advance(p, (4,))",
        "tl.store(y + tl.arange(0, 1), tl.load(p, boundary_check=(0,)))",
    )
    x, y = torch.full((1,), 5.0), torch.zeros(1)
    with launches.handled_by(Interpreter()):
        loaded(tmp_path / "k.py", one(HEADER + kernel(*lines)))["k"][(1,)](x, y, 2**30)
    assert y.item() == 5


def test_another_tile_shape_in_a_loop_gets_another_name():
    lines = (f"p = {MAKE}", "for i in range(n):", f"    p = {MAKE.replace('16', '32')}")
    text = one(HEADER + kernel(*lines, "    tl.store(p, i, boundary_check=(0,))"))
    assert "    p = x + " in text and "tl.store(p2, i, mask=p2_mask)" in text


def test_tabs_line_ends_and_shared_lines_are_kept():
    lines = (f"if n > 1: p = {MAKE}; tl.store(p, 1, boundary_check=(0,))", f"tl.store({MAKE}, 2)")
    text = one((HEADER + kernel(*lines)).replace("    ", "\t").replace("\n", "\r\n"))
    assert not REMOVED.search(text) and "  " not in text
    assert text.count("\n") == text.count("\r\n") and len(index(text).jitted[0].body[0].body) == 4


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        ("both = (p, p)", "kept in a tuple"),
        ("elsewhere(p)", "passed to `elsewhere`"),
        ("tl.load(p, boundary_check=AXES)", "are not known"),
        ("tl.load(p, **AXES)", "not all written out"),
        ("tl.store(y, p.offsets[0])", "`p.offsets` has no twin"),
        ("return p", "returns it to callers"),
        ("while tl.sum(tl.load(tl.advance(p, (n,)))) > 0:\n    n += 1", "a `while`"),
    ],
)
def test_what_cannot_be_rewritten_stays_whole_with_its_reason(use, reason):
    own = (f"p = {MAKE}", "a = tl.load(tl.advance(p, (1,)), boundary_check=(0,))", use)
    text = one(HEADER + kernel(f"q = {MAKE}", "tl.store(q, 0, boundary_check=(0,))", *own))
    assert textwrap.indent("\n".join(own), "    ") in text and "mask=q_mask" in text
    reasons = survey({"": index(text)}).reasons()
    (error,) = porting.with_reasons(static_errors(index(text), H100), reasons)
    assert reason in error.message and own[0] in text.splitlines()[error.line - 1]


FILES = {
    "lib.py": HEADER + kernel("return tl.load(x.advance((n,)), boundary_check=(0,))", name="fetch"),
    "k.py": HEADER
    + "import lib\n\n"
    + kernel(f"tile = lib.fetch({MAKE}, y, 8)", f"tl.store({MAKE.replace('x,', 'y,')}, tile)"),
    "broken.py": "@triton.jit\ndef (",
}


def test_a_block_pointer_is_followed_into_another_file(tmp_path, monkeypatch):
    texts = ported(FILES)
    assert sorted(texts) == ["k.py", "lib.py"] and not REMOVED.search("".join(texts.values()))
    (tmp_path / "lib.py").write_text(texts["lib.py"])
    monkeypatch.syspath_prepend(tmp_path)
    x, y = torch.arange(20.0), torch.ones(16)
    with launches.handled_by(Interpreter()):
        loaded(tmp_path / "k.py", texts["k.py"])["k"][(1,)](x, y, 20)
    assert y.tolist() == [*range(8, 20), 0, 0, 0, 0]


def test_only_what_is_asked_for_is_rewritten():
    across = ported(FILES, only_across_files=True)
    assert across["k.py"].count("make_block_ptr(y") == across["k.py"].count("make_block_ptr") == 1
    left = ported(FILES, leave=lambda path, name: name == "fetch")
    assert list(left) == ["k.py"] and f"lib.fetch({MAKE}, y, 8)" in left["k.py"]
    assert not ported(FILES, replace(H100, triton="3.8"))


def test_a_helper_that_was_rewritten_for_another_caller_is_not_left_without_its_mask():
    helper = kernel("tl.store(x, 1, boundary_check=(0,))", name="fill")
    first = one(HEADER + helper + kernel(f"fill({MAKE}, y, n)"))
    later = {"lib.py": first, "k.py": HEADER + kernel(f"lib.fill({MAKE}, y, n)")}
    assert "x_mask=None" in first and not ported(later)


def test_values_that_no_name_takes_are_dropped_unless_they_have_an_effect():
    idle, counting = ("i, j = n, 1, " + v for v in ("tl.program_id(2)", "tl.atomic_add(x, 1)"))
    text = one(HEADER + kernel(idle, counting))
    assert text == HEADER + kernel("i, j = n, 1", counting)
    assert [(f.id, f.line) for f in static_errors(index(text), H100)] == [("surplus-values", 8)]


def test_on_intel_only_the_exact_rules_are_applied():
    text = (
        HEADER
        + "from triton.language.extra.cuda import libdevice\n\n"
        + kernel("tl.store(y, libdevice.fast_sinf(tl.load(x)))")
        + 'def f(x):\n    k[(1,)](x, x, 1, maxnreg=64, grf_mode="large")\n\n\n'
        + "def g(x):\n    k[(1,)](x, x, 1, maxnreg=32)\n"
    )
    result = one(text, target=catalogue.named("b580"), leave=lambda path, name: name == "g")
    assert "from triton.language.extra import libdevice" in result and "fast_sinf" in result
    assert '**_nvidia_only(maxnreg=64), grf_mode="256"' in result and "1, maxnreg=32)" in result
    assert one(text) == text


MATMUL = """@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, m, n, k, T: tl.constexpr, BK: tl.constexpr):
    i, j = tl.swizzle2d(tl.program_id(0), tl.program_id(1), tl.cdiv(m, T), tl.cdiv(n, T), 4)
    p_a = tl.make_block_ptr(a_ptr, (m, k), (k, 1), (i * T, 0), (T, BK), (1, 0))
    p_b = tl.make_block_ptr(b_ptr, (k, n), (n, 1), (0, j * T), (BK, T), (1, 0))
    acc = tl.zeros((T, T), tl.float32)
    for step in range(tl.cdiv(k, BK)):
        a = tl.load(p_a, boundary_check=(0, 1))
        b = tl.load(p_b, boundary_check=(0, 1))
        acc = tl.dot(a, b, acc)
        p_a, p_b = tl.advance(p_a, (0, BK)), tl.advance(p_b, (BK, 0))
    p_c = tl.make_block_ptr(c_ptr, (m, n), (n, 1), (i * T, j * T), (T, T), (1, 0))
    tl.store(p_c, acc, boundary_check=(0, 1))


def launch(a, b, c, m, n, k, grid):
    matmul[grid](a, b, c, m, n, k, 64, 32)
"""


def test_the_result_can_go_on_to_descriptors():
    text = one(HEADER + MATMUL).removeprefix(HEADER)
    result = propose("tile-descriptors", text)
    assert (
        "a_desc.load([i * T, step * BK])" in result and "b_desc.load([step * BK, j * T])" in result
    )
    # Its offsets are not known to be natural, and TMA refuses a store that starts below zero.
    assert "c_desc" not in result
    assert "a_desc" not in propose("tile-descriptors", text.replace(">= 0", ">= 1"))


@pytest.mark.versions
def test_a_triton_is_asked_whether_it_has_block_pointers():
    """Intel's main branch calls itself 3.8, and has none."""
    facts = {"family": "xpu", "product": "Intel(R) Arc(TM) B580 Graphics", "triton": "3.8"}
    assert catalogue.attached(facts).has_block_pointers
    assert not catalogue.attached(facts | {"block_pointers": False}).has_block_pointers
    lie = "import triton; triton.__version__ = '3.8.0' if triton.__version__ >= '3.9' else '3.9.0'"
    ask = "from xeforge._compat import frontend; print(frontend.HAS_BLOCK_POINTERS)"
    said = subprocess.check_output(
        [sys.executable, "-W", "error", "-c", f"{lie}\n{ask}"], text=True
    )
    assert said.strip() == str(wrappers.VERSION != "3.9")
