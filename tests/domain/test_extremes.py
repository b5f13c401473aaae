"""Edits that are right for numbers and integers like the recorded ones, and for no others."""

import pytest

from support import HEADER, edited, opened
from xeforge._core.verdicts import Status, Tolerance
from xeforge._verify.on_device import Device
from xeforge._verify.verifier import Verifier

KERNEL = """
@triton.jit
def map_kernel(x_ptr, table_ptr, out_ptr, a, b):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, FORMULA)


"""
LAUNCHER = """
def mapped(x, table, a, b):
    assert len(x) in (64, 100) and table.shape == (100,) and x.stride() == table.stride() == (1,)
    out = torch.empty(64, dtype=torch.float64, device=x.device)
    map_kernel[(1,)](x, table, out, a, b)
    return out


torch.manual_seed(0)
mapped(INPUT.cuda(), torch.randn(100).cuda(), NUMBERS)
"""
FLOATS = "torch.randn(64)"
INTEGERS = "torch.randint(100, (64,), dtype=torch.{})"
MASK = "(torch.randn(64) > 0)"
COUNT = "tl.sum((x != 0).to(tl.float32))"
VALUE = "tl.load(table_ptr + at)"
WIDE = "x.to(tl.int64)"
CASES = {
    "a slope over one": (
        (FLOATS, "0.2, 0.0"),
        ("tl.where(x > 0, x, x * a)", "tl.maximum(x, x * a)", "tl.where(x <= 0, x * a, x)"),
        "`a` = 2.5",
    ),
    "crossed bounds": (
        (FLOATS, "-1.0, 1.0"),
        (
            "tl.minimum(tl.maximum(x, a), b)",
            "tl.maximum(tl.minimum(x, b), a)",
            "tl.minimum(b, tl.maximum(a, x))",
        ),
        "`a` = 2.5",
    ),
    "a shift past the end": (
        (FLOATS, "3, 0"),
        (
            "tl.load(table_ptr + tl.abs(at + a) % 100)",
            "tl.load(table_ptr + (at + a) % 100)",
            "tl.load(table_ptr + tl.abs(a + at) % 100)",
        ),
        "`a` = -",
    ),
    "a product that needs 64 bits": (
        (INTEGERS.format("int32"), "20000, 0"),
        (f"{WIDE} * a", "x * a", f"a * {WIDE}"),
        "large integers",
    ),
    "a narrowed key": (
        (INTEGERS.format("int64"), "1000, 0"),
        ("(x % a).to(tl.int32)", "x.to(tl.int32) % a", f"({WIDE} % a).to(tl.int32)"),
        "large integers",
    ),
    "a detour through floats": (
        (INTEGERS.format("int32"), "16, 0"),
        ("x // 16", "(x.to(tl.float32) / 16).to(tl.int32)", f"{WIDE} // 16"),
        "large integers",
    ),
    "bytes that wrap": (
        (INTEGERS.format("uint8"), "0, 0"),
        ("x.to(tl.int32) + x", "x + x", "2 * x.to(tl.int32)"),
        "large integers",
    ),
    "the least byte": (
        ("torch.randint(-127, 128, (64,), dtype=torch.int8)", "0, 0"),
        ("tl.abs(x.to(tl.int32))", "tl.abs(x).to(tl.int32)", f"tl.abs({WIDE})"),
        "large integers",
    ),
    "an index that is masked": (
        (INTEGERS.format("int32"), "0, 0"),
        (
            "tl.load(table_ptr + x, x < 100, 0)",
            "tl.load(table_ptr + x)",
            "tl.load(table_ptr + x, x <= 99, 0)",
        ),
        "",
    ),
    "an index that is clamped": (
        (INTEGERS.format("int32"), "0, 0"),
        (
            "tl.load(table_ptr + tl.minimum(x, 99))",
            "tl.load(table_ptr + x)",
            "tl.load(table_ptr + tl.minimum(99, x))",
        ),
        "",
    ),
    "a mask that is all false": (
        (MASK, "0, 0"),
        (f"1 / tl.maximum({COUNT}, 1)", f"1 / {COUNT}", f"1 / tl.maximum(1, {COUNT})"),
        "rows of `x` that are all False",
    ),
    "a product with a mask": (
        ("(torch.randn(100) > 0)", "0, 0"),
        (f"tl.where(x, {VALUE}, 0)", f"(x != 0) * {VALUE}", f"tl.where(x == 0, 0, {VALUE})"),
        "",
    ),
    "a mask of integers": (
        (MASK, "0, 0"),
        ("x != 0", "x", "tl.where(x == 0, 0, 1)"),
        "int32 for the mask `x`",
    ),
}


def verdicts(folder, inputs, original, *formulas):
    template = HEADER + edited(KERNEL + LAUNCHER, "INPUT", inputs[0], "NUMBERS", inputs[1])
    (path := folder / "k.py").write_text(edited(template, "FORMULA", original))
    with opened(path, "h100") as context:
        (operation,) = context.recording.operations
        verifier = Verifier(context.original, operation, Tolerance(), Device())
        for formula in formulas:
            # As an LLM's edit is, it is in a copy beside the original kernel.
            copy = edited(KERNEL, "map_kernel", "map_copy", "FORMULA", formula)
            text = edited(
                path.read_text(), "def mapped", f"{copy}def mapped", "map_kernel[", "map_copy["
            )
            with context.original.with_text(text) as candidate:
                yield verifier.check(candidate)


@pytest.mark.parametrize(("inputs", "formulas", "witness"), CASES.values(), ids=CASES)
def test_an_edit_must_limit_and_widen_as_the_original_does(tmp_path, inputs, formulas, witness):
    rejected, accepted = verdicts(tmp_path, inputs, *formulas)
    assert rejected.status is Status.DIFFERENT and rejected.input.startswith(witness), rejected
    assert accepted.accepted, accepted


def test_an_edit_may_widen_what_overflows_in_the_original(tmp_path):
    (verdict,) = verdicts(tmp_path, (INTEGERS.format("int32"), "0, 0"), "x * x", f"{WIDE} * x")
    assert verdict.accepted, verdict


def test_an_option_is_tried_on_both_signs_if_one_was_recorded(tmp_path):
    formulas = ("tl.where(a == 1, tl.where(x < 0, 0, x), x)", "tl.where(x < 0, 0, x)")
    (verdict,) = verdicts(tmp_path, ("torch.rand(64)", "1, 0"), *formulas)
    assert verdict.status is Status.DIFFERENT and "on mixed values" in verdict.input, verdict
