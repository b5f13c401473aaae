"""An edit to one kernel becomes forms that hold for others."""

import textwrap

import pytest

from support import HEADER
from xeforge._analysis.index import Module
from xeforge._backends import catalogue
from xeforge._llm.generalising import generalise
from xeforge._passes.rule import RewriteContext, Subject

FRAME = """
@triton.jit
def kernel(p, n, B: tl.constexpr):
    at = tl.arange(0, B)
    x = tl.load(p + at).to(tl.float32)
    w = tl.load(p + n + at).to(tl.float32)
{}
    tl.store(p + at, y)
"""


def forms(old, new, extra="", header=HEADER):
    def subject(body, more=""):
        text = header + more + FRAME.format(textwrap.indent(body, "    "))
        module = Module(text.replace("tl.", "T.") if " as T" in header else text)
        return Subject(
            module, module.kernels["kernel"], RewriteContext((), catalogue.named("h100"))
        )

    found, definitions = generalise(subject(old), subject(new, extra))
    return [(form.match, form.replace) for form in found], found, definitions


@pytest.mark.parametrize(
    ("old", "new", "match", "replace"),
    [
        (
            *("y = w * (1 / (1 + tl.exp(-x)))", "y = w * tl.sigmoid(x)"),
            *("1 / (1 + tl.exp(-$a))", "tl.sigmoid($a)"),
        ),
        (
            "e = tl.exp(2 * x)\nt = (e - 1) / (e + 1)\ny = w + t",
            "y = w + (2 * tl.sigmoid(2 * x) - 1)",
            *("(tl.exp($a) - 1) / (tl.exp($a) + 1)", "2 * tl.sigmoid($a) - 1"),
        ),
        (
            *("y = (x * w + 1) / n", "share = 1.0 / n\ny = (x * w + 1) * share"),
            *("$a / $b", "$a * (1.0 / $b)"),
        ),
        (
            "g = tl.log(x)\ntl.store(p + n, g)\ny = tl.exp(2 * g)",
            "g = tl.log(x)\ntl.store(p + n, g)\ny = x * x",
            *("tl.exp(2 * tl.log($a))", "$a * $a"),
        ),
        (
            "y = x\nfor i in range(n):\n    y += tl.sqrt(w) * tl.sqrt(w)",
            "y = x\nfor i in range(n):\n    y += w",
            *("tl.sqrt($a) * tl.sqrt($a)", "$a"),
        ),
        ("y = tl.abs(x * x)", "y = x * x", "tl.abs($a * $a)", "$a * $a"),
        (
            "x = x.to(tl.float64)\ny = x + w",
            "y = x + w",
            *("$a.to(tl.float64)", "$a"),
        ),
        (
            *("y = tl.load(p + at % B)", "y = tl.load(p + (at & B - 1))"),
            *("$a % $b", "$a & $b - 1"),
        ),
    ],
)
@pytest.mark.parametrize("header", [HEADER, HEADER.replace(" as tl", " as T")])
def test_a_local_edit_gets_holes_for_its_operands(old, new, match, replace, header):
    assert forms(old, new, header=header)[0] == [(match, replace)]


def test_holes_stand_only_for_like_values():
    (form,) = forms("y = x + at % B", "y = x + (at & B - 1)")[1]
    assert form.when == ('has_type($a, "int32")', "is_constant($b)")


def test_a_new_helper_comes_with_the_form():
    helper = "@triton.jit\ndef square(v):\n    return v * v\n"
    pairs, _, definitions = forms("y = tl.exp(2 * tl.log(x))", "y = square(x)", helper)
    assert pairs == [("tl.exp(2 * tl.log($a))", "square($a)")] and definitions == helper.strip()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("y = x", "y = tl.multiple_of(x, 16)"),
        ("y = x + 1", "y = x + w"),
        ("y = x * 2", "y = x * SCALE"),
        (
            "y = x\nfor i in range(n):\n    s = w * 2\n    y += s",
            "y = x\ns = w * 2\nfor i in range(n):\n    y += s",
        ),
    ],
)
def test_an_edit_that_is_not_local_gives_no_form(old, new):
    assert forms(old, new)[0] == []
