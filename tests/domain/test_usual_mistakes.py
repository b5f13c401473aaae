"""Model-labelled edits that are wrong only for state, lengths or calls that were not recorded."""

import pytest

from support import HEADER, edited, opened
from xeforge._core.verdicts import Status, Tolerance
from xeforge._verify.on_device import Device
from xeforge._verify.verifier import Verifier

MAPPED = """
@triton.jit
def map_kernel(x_ptr, y_ptr, out_ptr, n, a, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    y = tl.load(y_ptr + at, mask=at < n)
    tl.store(out_ptr + at, {formula}, mask=at < n)


def mapped(x, y, {name}):
    out = torch.empty_like(x)
    map_kernel[(triton.cdiv(len(x), 64),)](x, y, out, len(x), {name}, BLOCK=64)
    return out


torch.manual_seed(0)
mapped(torch.randn(256).cuda(), {y}.cuda(), {value})
"""


def mapped(formula, y="torch.randn(256)", name="scale", value=0.25):
    return MAPPED.format(formula=formula, y=y, name=name, value=value)


SEGMENTS = """
@triton.jit
def segment_kernel(x_ptr, starts_ptr, out_ptr, n, BLOCK: tl.constexpr):
    start = tl.load(starts_ptr + tl.program_id(0))
    end = tl.load(starts_ptr + tl.program_id(0) + 1)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(start, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + at, mask=at < end, other=0.0).to(tl.float32)
    tl.store(out_ptr + tl.program_id(0), tl.sum(total) / tl.maximum(end - start, 1))


def means(x, starts):
    out = torch.empty(len(starts) - 1, device=x.device)
    segment_kernel[(len(out),)](x, starts, out, len(x), BLOCK=64)
    return out


means(torch.randn(500).cuda(), torch.tensor([0, 90, 130, 380, 500]).cuda())
"""
COUNTS = """
@triton.jit
def count_kernel(ids_ptr, out_ptr, n, bins, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(ids_ptr + at, mask=at < n, other=-1)
    tl.atomic_add(out_ptr + ids, 1, mask=(ids >= 0) & (ids < bins))


def shares(ids, bins):
    out = torch.zeros(bins, dtype=torch.int32, device=ids.device)
    count_kernel[(triton.cdiv(len(ids), 64),)](ids, out, len(ids), bins, BLOCK=64)
    return out / (out.sum() + 1e-9)


torch.manual_seed(0)
shares(torch.randint(8, (200,)).cuda(), 8)
"""
LISTED = edited(
    mapped("x * a + y"),
    "def mapped(x, y, scale):\n    out = torch.empty_like(x)\n",
    "def mapped(xs, y, scale):\n  for x in xs:\n    out = x\n",
    "    return out\n",
    "",
    "mapped(torch.randn(256).cuda(),",
    "mapped([torch.randn(256).cuda() for _ in range(2)],",
)
SQUARES = mapped("x / tl.sqrt(y * a + x * x + 1e-8)", "torch.zeros(256)")
ALLOCATES = "    out = torch.empty_like(x)\n"
STATE = ("def mapped", "kept = {}\n\n\ndef mapped")
POOL = """    if (key := (x.shape, x.dtype, x.stride())) not in kept:
        kept[key] = [torch.empty_like(x), torch.empty_like(x)]
    kept[key].reverse()
    out = kept[key][0]
"""
WIDENED = """    if kept.get("source") is not y:
        kept.update(source=y, wide=y if y.dtype != torch.float16 else y.clone())
    y = kept["wide"]
"""
GROUPED = """
@triton.jit
def group_kernel(x_ptr, scale_ptr, out_ptr, heads, groups):
    head = tl.program_id(0)
    tl.store(out_ptr + head, tl.load(x_ptr + head) * tl.load(scale_ptr + head // (heads // groups)))


def scaled(x, scale):
    assert len(x) % len(scale) == 0
    out = torch.empty_like(x)
    group_kernel[(len(x),)](x, scale, out, len(x), len(scale))
    return out


scaled(torch.randn(8, 1).cuda(), torch.randn(8).cuda())
"""
COUNTING = edited(
    mapped("x * a + y", name="state", value='{"step": 1}'),
    *("len(x), state,", "len(x), scale,"),
    ALLOCATES,
    f"""{ALLOCATES}    state["step"] += 1
    scale = max(0.1, 1 / state["step"]) * state.get("gain", 1.0)
""",
)
TABLED = edited(
    mapped("x * a + y"),
    *STATE,
    ALLOCATES,
    f"""{ALLOCATES}    if len(x) not in kept:
        kept[len(x)] = torch.arange(len(x), device=x.device).cos()
    y = kept[len(x)]
""",
)
CASES = {
    "groups": (
        GROUPED,
        [(("head // (heads // groups)", "head % groups"), "")],
        ("head // (heads // groups)", "head * groups // heads"),
    ),
    "a default that is a tuple": (
        edited(
            mapped("x * a + y"),
            *(
                "y, scale):",
                "y, scale, betas=(0.9, 0.5)):",
                "len(x), scale,",
                "len(x), scale * betas[1],",
            ),
        ),
        [(("betas[1]", "0.5"), "`betas` = (0.9, 0.25)")],
        ("scale * betas[1]", "betas[1] * scale"),
    ),
    "one tensor twice": (
        edited(
            mapped("x * a + y"),
            "torch.randn(256).cuda(), torch.randn(256).cuda()",
            "*[torch.randn(256).cuda()] * 2",
        ),
        [(("a + y", "a + x"), "a tensor of its own")],
        ("x * a + y", "y + a * x"),
    ),
    "a count of steps": (
        COUNTING,
        [((' * state.get("gain", 1.0)', ""), "`state['gain']`")],
        ("BLOCK=64", "BLOCK=64, num_warps=2"),
    ),
    "a table that the original caches": (
        TABLED,
        [
            (
                (
                    "if len(x) not in kept",
                    "if not kept",
                    "y = kept[len(x)]",
                    "(y,) = kept.values()",
                ),
                "",
            )
        ],
        ("BLOCK=64", "BLOCK=64, num_warps=2"),
    ),
    "a test for NaN": (
        mapped('tl.where(tl.abs(x) < float("inf"), x * a + y, 0.0)'),
        [(("abs(x) <", "abs(x) !="), "NaN among")],
        ("x * a + y", "y + a * x"),
    ),
    "zero points": (
        edited(
            mapped(
                "(x.to(tl.float32) - y.to(tl.float32)) * a", "torch.zeros(256, dtype=torch.int8)"
            ),
            *(
                "mapped(torch.randn(256)",
                "mapped(torch.randint(-100, 100, (256,), dtype=torch.int8)",
            ),
            *("empty_like(x)", "empty_like(x, dtype=torch.float32)"),
        ),
        [(("(x.to(tl.float32) - y.to(tl.float32))", "(x - y).to(tl.float32)"), "uneven")],
        (")) * a", ")) * a * 1.0"),
    ),
    "squares that were zero": (
        SQUARES,
        [(("y * a + ", ""), "sizes"), (("y_ptr + at, mask=at < n", "y_ptr + at"), "sizes")],
        ("y * a + x * x", "x * x + a * y"),
    ),
    "segments": (
        SEGMENTS,
        [
            (("range(start, end,", "range(start, tl.minimum(end, start + 4096),"), "a length of"),
            (("tl.maximum(end - start, 1)", "(end - start)"), ""),
            (
                (
                    "program_id(0) + 1)",
                    "program_id(0) + 1, mask=tl.program_id(0) + 1 < tl.num_programs(0), other=n)",
                ),
                "an early end",
            ),
        ],
        ("BLOCK=64", "BLOCK=256"),
    ),
    "bins": (
        COUNTS,
        [
            (("ids < bins", "ids < tl.minimum(bins, 128)"), "`bins` = 300"),
            ((" + 1e-9)", ").clamp(min=0 if len(ids) and bins > 0 else 1)"), ""),
        ],
        ("ids < bins", "bins > ids"),
    ),
    "lists": (
        LISTED,
        [(("in xs:", "in xs[:2]:"), "3 items"), (("in xs:", "in [xs[0], *xs[1:]]:"), "0 items")],
        ("in xs:", "in list(xs):"),
    ),
    "caches": (
        mapped("x * a + y"),
        [
            ((*STATE, ALLOCATES, POOL), "a later call"),
            ((*STATE, ALLOCATES, ALLOCATES + WIDENED), "a later call"),
        ],
        (*STATE, ALLOCATES, ALLOCATES + "    scale = kept.setdefault(repr(scale), scale)\n"),
    ),
    "an epsilon under a root": (
        mapped("x / tl.maximum(tl.sqrt(x * x + y * y), 1e-15)"),
        [
            (
                (
                    "tl.maximum(tl.sqrt(x * x + y * y),",
                    "tl.sqrt(tl.maximum(x * x + y * y,",
                    "1e-15)",
                    "1e-15))",
                ),
                "minute",
            )
        ],
        ("tl.maximum(tl.sqrt(x * x + y * y), 1e-15)", "tl.maximum(1e-15, tl.sqrt(x * x + y * y))"),
    ),
    "a weight of zero": (
        mapped("tl.where(y != 0, y * x, 0.0)"),
        [(("tl.where(y != 0, y * x, 0.0)", "y * x"), "blocks of -inf in `x`, where `y` is 0")],
        ("tl.where(y != 0, y * x, 0.0)", "tl.where(y == 0, 0.0, x * y)"),
    ),
    "a certain drop": (
        mapped("tl.where(tl.rand(7, at) > a, x / (1 - a), 0.0) + y", name="p"),
        [((ALLOCATES, f"{ALLOCATES}    p = p + 0 / (1 - p)\n"), "`p` = 1.0")],
        ("x / (1 - a)", "x / (1.0 - a)"),
    ),
    "a wide seed": (
        mapped("x * tl.rand(a, at) + y", name="seed", value=77),
        [(("rand(a,", "rand(tl.cast(a, tl.int32),"), "`seed` = 1099511627781")],
        ("x * tl.rand(a, at)", "tl.rand(a, at) * x"),
    ),
}


@pytest.mark.parametrize(("source", "mistakes", "right"), CASES.values(), ids=CASES)
def test_each_mistake_is_rejected_and_a_like_edit_accepted(tmp_path, source, mistakes, right):
    (path := tmp_path / "k.py").write_text(HEADER + source)
    with opened(path, "h100") as context:
        (operation,) = context.recording.operations
        verifier = Verifier(context.original, operation, Tolerance(), Device())

        def check(edits):
            with context.original.with_text(edited(HEADER + source, *edits)) as candidate:
                return verifier.check(candidate)

        for edits, witness in mistakes:
            verdict = check(edits)
            assert verdict.status is Status.DIFFERENT and verdict.input.startswith(witness), verdict
        assert (verdict := check(right)).accepted, verdict
