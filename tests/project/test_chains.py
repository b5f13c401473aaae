import ast
import textwrap

import pytest

from support import HEADER, SCALE
from xeforge._analysis.index import index
from xeforge._driver.plan.agents import chains, inlining

PRODUCER = """
@triton.jit
def fill_kernel(out_ptr, value, row, column):
    tl.store(out_ptr + tl.program_id(0) * row + tl.program_id(1) * column, value)


def fill(x, n, value=2.0):
    out = torch.empty((len(x), n), device=x.device)
    fill_kernel[len(x), n](out, value, *out.stride())
    return out

"""


def found(body):
    module = index(f"{HEADER}{SCALE}{PRODUCER}def f(x, y):\n{textwrap.indent(body, '    ')}\n")

    def launcher(name):
        return (("m.py", name), module.functions[name]) if name in ("fill", "scale") else None

    return module, list(chains.sites("m.py", module, "f", launcher))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return scale(fill(x, 3))", ["scale(fill(...))"]),
        ("h = fill(x, 3)\nh = h.half()\nreturn scale(x=h)", ["scale(fill(...).half())"]),
        ("return torch.relu(y.b + fill(x, 3) * 2)", ["torch.relu(operand + fill(...) * 2)"]),
        ("h = fill(x, 3)\nreturn scale(h), h", []),
        ("h = fill(x, 3)\nx.zero_()\nreturn scale(h)", []),
        ("h = fill(x, 3)\nreturn x.zero_(), scale(h)", []),
        ("h = fill(x, 3)\nreturn scale(h) if y else x", []),
        ("h = fill(x, 3)\nwhile y:\n    y = scale(h)", []),
        ("h = fill(x, 3)\ny = scale(h)\nreturn lambda: h", []),
        ("return fill(x, 3) + y.pop()", []),
        ("return fill(x, 3) + x * 2", []),
        ("h = fill(x, 3)\nreturn x * 2, scale(h)", []),
        ("return scale(fill(*x))", []),
    ],
)
def test_a_chain_is_found_only_where_nothing_else_sees_or_moves_its_value(body, expected):
    assert [str(place.chain) for place in found(body)[1]] == expected


def test_a_caller_gets_the_new_operation_in_place_of_the_steps():
    module, [place] = found("h = fill(x, n=y.n)  # Three.\nreturn scale(h + y).sum")
    text = chains.redirected(module, [place], {place.chain: "both"}, {})
    assert text.endswith("def f(x, y):\n    # Three.\n    return both(x, y.n, y).sum\n")


def drafts(body):
    module, [place] = found(body)
    inlined = inlining.inline(place.chain, "both", module, module)
    return {move: draft.added()[-1] for move, draft in inlining.drafts(inlined)}


def test_inlining_keeps_the_two_launchers_names_apart():
    assert ast.unparse(ast.parse(drafts("return scale(fill(x, 3))")[""])).splitlines()[2:] == [
        "    value = 2.0",
        "    out = torch.empty((len(x), n), device=x.device)",
        "    both_kernel[len(x), n](out, value, *out.stride())",
        "    scale_out = torch.empty_like(out)",
        "    scale_kernel[triton.cdiv(out.numel(), 32),](out, scale_out, out.numel(), BLOCK=32)",
        "    return scale_out",
    ]


@pytest.mark.parametrize(
    ("tail", "move", "words"),
    [
        (".half()", "stores the wanted dtype", "device=x.device, dtype=torch.float16)"),
        (".to(torch.float32)", "drops the cast", "*out.stride())\n    scale_out"),
        (".t().contiguous()", "stores the wanted layout", "((n, len(x)), device=x.device).t()"),
        (".T.contiguous()", "reads through strides", "out = out.T\n"),
    ],
)
def test_a_boundary_has_drafts_that_do_without_its_copy(tail, move, words):
    made = drafts(f"return scale(fill(x, 3){tail})")
    assert words in made[move]
    assert ("drops the cast" in made) == ("32" in tail)
