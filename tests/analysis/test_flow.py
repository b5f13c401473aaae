"""The def-use analysis: which assignments a read may see."""

import ast
import textwrap

import pytest

from xeforge._analysis.flow import Flow
from xeforge._analysis.index import Module
from xeforge._execution.fake_device.assignments import Source


def analysed(body, kind=Flow):
    """The flow of `f(p, c)` with this body, and the arguments of its `use(...)`."""
    text = "import triton.language as tl\ndef f(p, c):\n" + textwrap.indent(body, " ")
    module = Module(text)
    flow = kind(module, module.functions["f"])
    calls = (node for node in ast.walk(flow.scope) if isinstance(node, ast.Call))
    return flow, *next(call.args for call in calls if ast.unparse(call.func) == "use")


@pytest.mark.parametrize(
    ("body", "seen"),
    [
        ("use(p)", "p"),
        ("p = 1\np = 2\nuse(p)\np = 3", "2"),
        ("q, p = 1, 2\nuse(p)", "2"),
        ("p += 1\nuse(p)", "p+1"),
        ("if c:\n p = 1\nuse(p)", "1 p"),
        ("if c:\n p = 1\nelse:\n p = 2\nuse(p)", "1 2"),
        ("if c:\n p = 1\n return\nuse(p)", "p"),
        ("if c:\n p = 1\nelse:\n use(p)", "p"),
        ("for i in c:\n use(p)\n p = 1", "1 p"),
        ("for i in c:\n p = 1\n use(p)\n p = 2", "1"),
        ("for i in c:\n p = 1\nuse(p)", "1 p"),
        ("while use(p):\n p = 1", "1 p"),
        ("for i in c:\n p = 1\n if i:\n  break\n p = 2\nuse(p)", "1 2 p"),
        ("for i in c:\n use(p)\n p = 1\n if i:\n  continue\n p = 2", "1 2 p"),
        ("for i in c:\n p = 1\nelse:\n p = 2\nuse(p)", "1 2 p"),
        ("with c:\n p = 1\nuse(p)", "1"),
        ("try:\n p = 1\n p = 2\nexcept c:\n use(p)", "1 2 p"),
        ("match c:\n case 0:\n  p = 1\nuse(p)", "1 p"),
    ],
)
def test_a_read_sees_the_assignments_that_reach_it(body, seen):
    flow, read = analysed(body)
    origins = flow.of[read].origins
    texts = (ast.unparse(each.expression) if each.statement else each.name for each in origins)
    assert sorted(text.replace(" ", "") for text in texts) == seen.split()
    assert all(read in flow.readers(each) for each in origins)


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("x = 1\nx = 2\nuse(x)", "2"),
        ("x = 1\nif c:\n use(x)", "1"),
        ("x = 1\nif c:\n x = 2\nuse(x)", None),
        ("x = 1\nfor i in c:\n use(x)\n x = 2", None),
        ("x = 1\nif x := c:\n use(x)", None),
        ("x = 1\ndef g():\n use(x)\nx = 2", None),
    ],
)
def test_a_binding_is_certain_only_if_no_other_can_reach(body, value):
    flow, read = analysed(body)
    binding = flow.reaching(read)
    assert (binding and ast.unparse(binding.value)) == value


def test_an_unpacked_name_knows_its_item_and_has_no_value():
    flow, read = analysed("a, b = c()\nuse(b)")
    binding = flow.reaching(read)
    assert (binding.value, ast.unparse(binding.source), binding.position) == (None, "c()", 1)


def test_questions_by_name_do_not_trust_a_name_that_is_assigned_twice():
    flow, once, twice = analysed("a = p + 1\nb = c\nb = 2\nuse(a, b)")
    assert ast.unparse(flow.resolve(once)) == "p + 1"
    assert flow.resolve(twice) is twice and ast.unparse(flow.expand(twice)) == "2"
    assert flow.names_behind(twice) == {"b", "c"}
    assert [ast.unparse(node) for node in flow.upstream(twice)] == ["b", "2"]


def test_uses_reach_into_a_lambda_unless_it_shadows_the_name():
    flow, _ = analysed("a = lambda p: p\nb = lambda: p\nuse(p)")
    assert [use.lineno for use in flow.uses("p")] == [4, 5]


@pytest.mark.parametrize(
    ("body", "is_same"),
    [
        ("a = p + c\nuse(a * 2, 2 * (c + p))", True),
        ("use(p.to(c), tl.cast(dtype=c, input=p))", True),
        ("use(p - c, c - p)", False),
        ("a = p + 1\np = c\nuse(a, p + 1)", False),
        ("a = tl.load(p)\nb = tl.load(p)\nuse(a, b)", False),
    ],
)
def test_value_numbers_are_equal_only_for_equal_values(body, is_same):
    flow, one, other = analysed(body)
    assert flow.same(one, other) is is_same


def test_a_loop_varies_only_what_it_assigns():
    flow, steady, moving = analysed("for i in c:\n a = i\n use(p + c, p + a)")
    (loop,) = flow.loops(steady)
    assert not flow.varies(steady, loop) and flow.varies(moving, loop)
    assert flow.holds_at(steady, loop) and not flow.holds_at(moving, loop)


def test_a_value_flows_downstream_round_a_loop():
    flow, first = analysed("a = use(p)\nfor i in c:\n g(a)\n a = a + 1\nh(c)")
    calls = [node for node in flow.downstream(first) if isinstance(node, ast.Call)]
    assert [ast.unparse(call.func) for call in calls] == ["use", "g"]


@pytest.mark.parametrize(
    ("body", "writers", "is_replaced"),
    [
        ("p = 1\np = 2\nuse(p)", ["p = 2"], True),
        ("p[0] = 1\nuse(p)", ["p[0] = 1"], False),
        ("p = []\np.append(1)\np += c\nuse(p)", ["p += c", "p = []", "p.append(1)"], True),
        ("for i in c:\n p = []\n use(p)\n p.append(i)", ["p = []"], True),
        ("p = []\nwhile c:\n use(p)\n p.append(1)", ["p = []", "p.append(1)"], True),
        ("assert (p := c) and use(p)", ["assert (p := c) and use(p)"], False),
    ],
)
def test_for_running_code_a_change_in_place_is_an_assignment(body, writers, is_replaced):
    source, read = analysed(body, Source)
    found, replaced = source.writers("p", read)
    assert (sorted(map(ast.unparse, found)), replaced) == (writers, is_replaced)
