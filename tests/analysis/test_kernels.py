"""The analyses of one kernel: effects, types, addresses and block pointers."""

import textwrap

import pytest

from xeforge._analysis.addresses import Addresses
from xeforge._analysis.effects import Effects, call_effect, is_pure
from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module
from xeforge._analysis.language import Effect
from xeforge._analysis.tile_access import TileReader
from xeforge._analysis.value_types import Types
from xeforge._edit.block_survey import survey

HEAD = """import triton
import triton.language as tl
@triton.jit
def twice(x):
    return x * 2
@triton.jit
def fetch(p):
    return twice(tl.load(p))
@triton.jit
def forever(x):
    return forever(x)
@triton.jit
def kernel(p, q, m, n, B: tl.constexpr):
"""
MAKE = "tl.make_block_ptr(p, (n,), (1,), (0,), (B,), (0,))"


def analysed(body):
    """The kernel's flow, and the expression of its last statement."""
    module = Module(HEAD + textwrap.indent(body, "    "))
    kernel = last = module.kernels["kernel"]
    while hasattr(last, "body"):
        last = last.body[-1]
    return Flow(module, kernel), last.value


@pytest.mark.parametrize(
    ("call", "effect"),
    [
        ("tl.exp(n)", Effect.NONE),
        ("twice(n)", Effect.NONE),
        ("fetch(p)", Effect.READS),
        ("tl.store(p, n)", Effect.WRITES),
        ("tl.debug_barrier()", Effect.WRITES),
        ("tl.atomic_add(p, n)", Effect.READS | Effect.WRITES),
        ("unknown(p)", Effect.READS | Effect.WRITES),
        ("forever(n)", Effect.READS | Effect.WRITES),
    ],
)
def test_the_effect_of_a_call_includes_its_helpers(call, effect):
    flow, node = analysed(call)
    assert call_effect(flow.module, node) == effect


@pytest.mark.parametrize(
    ("text", "pure"), [("tl.cdiv(n, B).to(m)", True), ("n + tl.load(p)", False), ("f(n)", False)]
)
def test_only_index_arithmetic_is_pure(text, pure):
    flow, node = analysed(text)
    assert is_pure(flow.module, node) is pure


@pytest.mark.parametrize(
    ("body", "roots"),
    [
        ("a = p + 1\ntl.load(a - n)", "p"),
        ("a = p\nfor i in range(n):\n    a += 1\ntl.load(a)", "p"),
        ("a = p\nif n:\n    a = q\ntl.load(a)", "pq"),
        (f"tl.load(tl.advance({MAKE}, (B,)))", "p"),
        ("tl.load(q.to(tl.pointer_type(tl.int8)))", ""),
    ],
)
def test_an_access_is_traced_to_the_pointers_that_it_may_use(body, roots):
    flow, node = analysed(body)
    assert Effects(flow).at(node).roots == set(roots)


@pytest.mark.parametrize(
    ("body", "waits"),
    [
        ("tl.atomic_add(p, 1)", False),
        ("old = tl.atomic_add(p, 1)", True),
        ("tl.load(p, volatile=True)", True),
        ("unknown(p)", True),
    ],
)
def test_programs_synchronise_if_they_can_see_each_other(body, waits):
    assert Effects(analysed(body)[0]).synchronises is waits


@pytest.mark.parametrize(
    ("body", "element", "rank"),
    [
        ("tl.arange(0, B)[:, None] + 1", "int32", 2),
        ("tl.zeros((B,), tl.float16) * 0.5", "fp16", 1),
        ("tl.zeros((B,), tl.float16) / 2", "fp32", 1),
        ("tl.sum(tl.zeros((B, B), tl.float32), axis=0)", "fp32", 1),
        ("a = tl.zeros((B,), tl.float32)\nfor i in range(n):\n    a += f(i)\na", "fp32", 1),
        ("a = 0.0\nif n:\n    a = tl.arange(0, B)\na", "", None),
        ("tl.load(p)", "", 0),
    ],
)
def test_the_source_shows_a_type_or_leaves_it_unknown(body, element, rank):
    flow, node = analysed(body)
    types = Types(flow, (), is_launched=True)
    assert (types.element(node), types.rank(node)) == (element, rank)


TILE = """pid = tl.program_id(0)
rows = pid * B + tl.arange(0, B)
columns = tl.arange(0, B)
at = p + rows[:, None] * n + columns[None, :]
for k in range(0, n, B):
    at += B
    tl.load(at, mask=(rows[:, None] < m) & (k + B + columns[None, :] < n), other=0.0)"""


def tile_of(body):
    flow, node = analysed(body)
    return TileReader(Addresses(flow.module, flow.scope), {"p"}, {"m", "n"}).read(node)


def test_pointer_arithmetic_is_read_as_a_tile_of_a_matrix():
    tile = tile_of(TILE)
    axes = [[part.spelled() for part in (a.size, a.stride, a.start)] for a in tile.axes]
    assert tile.pointer.text == "p" and not tile.offset
    assert axes == [["m", "n", "pid * B"], ["n", "1", "B + k"]]


@pytest.mark.parametrize(
    ("old", "new"), [("other=0.0", "other=1.0"), ("< n", "!= n"), ("at += B", "at += k")]
)
def test_an_access_that_is_no_such_tile_is_not_read(old, new):
    assert tile_of(TILE.replace(old, new)) is None


@pytest.mark.parametrize(
    ("body", "problems"),
    [
        (f"a = {MAKE}\nb = a\ntl.load(b)", [""]),
        (f"a = {MAKE}\ntl.load(a)\na = {MAKE}\ntl.load(a)", ["", ""]),
        (f"a = {MAKE}\nif n:\n    a = {MAKE}\ntl.load(a)", [""]),
        (f"a = {MAKE}\nif n:\n    a = {MAKE}\n    return\ntl.load(a)", ["", ""]),
        (f"a = {MAKE}\nb = (a, 1)", ["`a` is kept in a tuple"]),
        (f"a = {MAKE}\nb = c = a\ntl.load(b)", ["`b = c = a` is not understood"]),
    ],
)
def test_block_pointers_share_a_web_if_they_reach_one_read(body, problems):
    flow, _ = analysed(body)
    assert [web.problem for web in survey({"": flow.module}).webs] == problems
