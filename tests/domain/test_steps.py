"""Edits that differ from the original only where a value is exactly a half, or a threshold."""

import pytest

from support import HEADER, edited, opened
from xeforge._core.verdicts import Status, Tolerance
from xeforge._verify.domain.steps import ON_STEPS
from xeforge._verify.on_device import Device
from xeforge._verify.verifier import Verifier

TEMPLATE = """from triton.language.extra import libdevice


@triton.jit
def step_kernel(x_ptr, y_ptr, out_ptr, limit):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at)
    y = tl.load(y_ptr + at)
    tl.store(out_ptr + at, FORMULA)


def step(x, y, limit):
    assert x.shape == y.shape == (64,) and x.stride() == y.stride() == (1,)
    assert x.dtype == y.dtype == torch.float32
    out = torch.empty_like(x)
    step_kernel[(1,)](x, y, out, limit)
    return out


step(torch.randn(64, device="cuda"), torch.rand(64, device="cuda") + 1, 0.3)
"""
SCALED = "x / (tl.max(tl.abs(x)) / 127)"


@pytest.fixture
def check(tmp_path):
    def check(original, *formulas):
        (path := tmp_path / "k.py").write_text(HEADER + edited(TEMPLATE, "FORMULA", original))
        with opened(path, "h100") as context:
            (operation,) = context.recording.operations
            verifier = Verifier(context.original, operation, Tolerance(), Device())
            for formula in formulas:
                text = HEADER + edited(TEMPLATE, "FORMULA", formula)
                with context.original.with_text(text) as candidate:
                    yield verifier.check(candidate)

    return check


@pytest.mark.parametrize(
    ("original", "wrong", "right"),
    [
        ("libdevice.rint(x)", "tl.floor(x + 0.5)", "libdevice.nearbyint(x)"),
        ("libdevice.rint(x / y)", "libdevice.round(x / y)", "libdevice.nearbyint(x / y)"),
        (
            f"libdevice.rint({SCALED})",
            f"libdevice.round({SCALED})",
            f"libdevice.nearbyint({SCALED})",
        ),
        ("tl.where(x > limit, y, 0)", "tl.where(x >= limit, y, 0)", "tl.where(x <= limit, 0, y)"),
        (
            "tl.where(x <= 1, tl.minimum((x * 8).to(tl.int32), 7), 0)",
            "tl.where(x <= 1, (x * 8).to(tl.int32), 0)",
            "tl.where(1 >= x, tl.minimum((x * 8).to(tl.int32), 7), 0)",
        ),
        ("tl.where(x < -0.7, y, 0)", "tl.where(x <= -0.7, y, 0)", "tl.where(-0.7 > x, y, 0)"),
        ("tl.where(y > 0, x, 0)", "tl.where(y >= 0, x, 0)", "tl.where(0 < y, x, 0)"),
        ("tl.where(x > y, x, -y)", "tl.where(y > x, -y, x)", "tl.where(y < x, x, -y)"),
    ],
)
def test_an_edit_must_break_ties_as_the_original_does(check, original, wrong, right):
    rejected, accepted = check(original, wrong, right)
    assert rejected.status is Status.DIFFERENT and rejected.input.startswith(ON_STEPS), rejected
    assert accepted.accepted and any(ON_STEPS in line for line in accepted.domain), accepted


def test_other_arithmetic_before_the_same_rounding_is_not_held_to_ties(check):
    (verdict,) = check(f"libdevice.rint({SCALED})", "libdevice.rint(x / tl.max(tl.abs(x)) * 127)")
    assert verdict.accepted and not any(ON_STEPS in line for line in verdict.domain), verdict
