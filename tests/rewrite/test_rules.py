import pytest

from support import propose


def kernel(*lines):
    return "@triton.jit\ndef k(p, q, n):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            [
                "a = tl.load(p)",
                "a = a.to(tl.float32)",
                "c = tl.dot(a, tl.cast(tl.load(q), tl.float32).T, c)",
            ],
            ["a = tl.load(p)", "c = tl.dot(a, tl.load(q).T, c)"],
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
                "    c += tl.dot(a, tl.trans(b))",
            ],
        ),
        (
            [
                "x = tl.load(p).to(tl.float32)",
                "g = tl.dot(x, tl.load(q).to(tl.float32))",
                "u = tl.dot(x, tl.load(q + n).to(tl.float32))",
            ],
            ["x = tl.load(p)", "g = tl.dot(x, tl.load(q))", "u = tl.dot(x, tl.load(q + n))"],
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
    ],
)
def test_widening_that_matters_stays(lines):
    assert propose("dot-upcast", kernel(*lines)) == kernel(*lines)


def test_a_grid_of_several_axes_is_grouped():
    lines = [
        "p += tl.program_id(0)",
        "q += tl.program_id(0)",
        "c = tl.dot(tl.load(p + tl.program_id(1)), tl.load(q + tl.program_id(axis=2)))",
    ]
    result = propose("grouped-order", kernel(*lines))
    assert (
        "tl.program_id(axis=2), tl.program_id(1), tl.num_programs(2), tl.num_programs(1), 8"
        in result
    )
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
