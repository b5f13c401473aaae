import pytest

from support import ROOT, propose


def kernel(*lines):
    return "@triton.jit\ndef k(p, q, n):\n" + "".join(f"    {line}\n" for line in lines)


def choice(a, b, mark=""):
    return [
        f"half{mark} = {a}.dtype if {a}.dtype.is_fp16() | {a}.dtype.is_bf16() else tl.float32",
        f"dot_type{mark} = half{mark} if {b}.dtype == half{mark} else tl.float32",
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            [
                "a = tl.load(p)",
                "a = a.to(tl.float32)",
                "c = tl.dot(a, tl.cast(tl.load(q), tl.float32).T, c)",
            ],
            [
                "a = tl.load(p)",
                "rhs = tl.load(q)",
                *choice("a", "rhs"),
                "c = tl.dot(a.to(dot_type), rhs.to(dot_type).T, c)",
            ],
        ),
        (
            [
                "a = tl.load(p).to(dtype=tl.float32)",
                "for i in tl.range(n):",
                "    b = tl.load(q).to(tl.float32)",
                "    c += tl.dot(a, tl.trans(b))",
            ],
            [
                "a = tl.load(p)",
                "for i in tl.range(n):",
                "    b = tl.load(q)",
                *(f"    {line}" for line in choice("a", "b")),
                "    c += tl.dot(a.to(dot_type), tl.trans(b.to(dot_type)))",
            ],
        ),
        (
            [
                "x = tl.load(p).to(tl.float32)",
                "g = tl.dot(x, tl.load(q).to(tl.float32))",
                "u = tl.dot(x, tl.load(q + n).to(tl.float32))",
            ],
            [
                "x = tl.load(p)",
                "rhs = tl.load(q)",
                *choice("x", "rhs"),
                "g = tl.dot(x.to(dot_type), rhs.to(dot_type))",
                "rhs_ = tl.load(q + n)",
                *choice("x", "rhs_", "_"),
                "u = tl.dot(x.to(dot_type_), rhs_.to(dot_type_))",
            ],
        ),
    ],
)
def test_widening_is_removed_however_it_is_written(before, after):
    assert propose("dot-upcast", kernel(*before)) == kernel(*after)


@pytest.mark.parametrize(
    "lines",
    [
        [
            "a = tl.load(p).to(tl.float32)",
            "c = tl.dot(a, tl.load(q).to(tl.float32)) + tl.sum(a * a)",
        ],
        ["c = tl.dot(tl.load(p).to(tl.float32) * n, tl.load(q).to(tl.float32))"],
        ["c = tl.dot(tl.load(p).to(tl.float32), tl.load(q))"],
        ["c = tl.dot(p.to(tl.float32), q.to(tl.float32), out_dtype=tl.float16)"],
    ],
)
def test_widening_that_matters_stays(lines):
    assert propose("dot-upcast", kernel(*lines)) == kernel(*lines)


def test_a_flat_grid_is_grouped_after_its_dot_has_been_narrowed():
    narrowed = propose("dot-upcast", (ROOT / "kernels/matmul.py").read_text(), header="")
    guard = "    if tl.num_programs(0) % tiles_n == 0:\n        pid_m, pid_n = tl.swizzle2d("
    assert guard in propose("grouped-order", narrowed, header="")


def test_a_grid_of_several_axes_is_grouped():
    lines = [
        "p += tl.program_id(0)",
        "q += tl.program_id(0)",
        "c = tl.dot(tl.load(p + tl.program_id(1)), tl.load(q + tl.program_id(axis=2)))",
    ]
    result = propose("grouped-order", kernel(*lines))
    assert "tile_i, tile_j = tl.program_id(axis=2), tl.program_id(1)" in result
    assert "tl.swizzle2d(tile_i, tile_j, tl.num_programs(2), tl.num_programs(1), 8)" in result
    assert "tl.dot(tl.load(p + tile_j), tl.load(q + tile_i))" in result


@pytest.mark.parametrize(
    "lines",
    [
        [
            "i, h = tl.program_id(0), tl.program_id(1)",
            "c = tl.dot(tl.load(p + h * n + i), tl.load(q + h * n))",
        ],
        [
            "t = tl.program_id(0)",
            "g = t // (8 * n)",
            "i = g * 8 + t % 8",
            "j = t % (8 * n) // 8",
            "c = tl.dot(tl.load(p + i), tl.load(q + j))",
        ],
    ],
    ids=["attention", "grouped by hand"],
)
def test_other_orders_stay(lines):
    assert propose("grouped-order", kernel(*lines)) == kernel(*lines)
