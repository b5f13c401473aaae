"""Edits that are right only for some calls: their guards, and the edits that get none."""

import contextlib

import pytest
from guards.specialized import LENGTHS, MASKED, PRODUCT, ROWS, WINDOW

from support import edited, opened
from xeforge._core.verdicts import Status
from xeforge._driver.evaluator import Candidate
from xeforge._driver.policies import Check
from xeforge._driver.tree import admission, feedback
from xeforge._driver.workspace import Workspace

NO_MASK = (", mask=at < n, other=0.0", "")
DENSE = '    assert x.stride(1) == 1, "the rows must be dense"\n'


@contextlib.contextmanager
def admitting(folder, source, **settings):
    """Gives a function from edits to their evaluation."""
    (path := folder / "k.py").write_text(source)
    with opened(path, **settings) as context, contextlib.closing(Workspace(context)) as root:

        def admit(*edits):
            draft = Candidate("discovery", "edit", "", root.patch(edited(source, *edits)))
            return admission.admit(root, root.operations.launchers, draft)

        admit.root = root
        yield admit


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    with admitting(tmp_path_factory.mktemp("rows"), ROWS) as admit:
        yield admit


def text_of(evaluation):
    assert evaluation.failed is None, evaluation.detail
    return evaluation.analyzer.variant.text


@pytest.mark.parametrize(
    ("edits", "guard"),
    [
        (("total = -total", "total = -2 * total"), "negate is False"),
        (("row * stride", "row * n"), "x.is_contiguous()"),
        (
            ("range(0, n, BLOCK)", "range(1)", "BLOCK=32", "BLOCK=256"),
            "x.ndim == 2 and x.shape[1] <= 256",
        ),
        ((".to(tl.int64)", ""), "x.is_contiguous() and x.numel() < 2**31"),
    ],
    ids=["flag", "strides", "one tile", "offsets"],
)
def test_a_guard_pins_only_what_the_edit_needs(rows, edits, guard):
    found = rows(*edits)
    assert found.guard == guard
    assert f"    if {guard}:\n        return _rows_fast(x, negate)\n    m, n" in text_of(found)


def test_a_fault_that_only_shows_inside_the_first_guard_narrows_it(rows):
    found = rows(*NO_MASK, "dtype=x.dtype", "dtype=torch.float32")
    assert found.guard == "x.dtype == torch.float32 and x.ndim == 2 and x.shape[1] % 32 == 0"
    # The original is all still there.
    rest = iter(text_of(found).splitlines())
    assert all(line in rest for line in ROWS.splitlines())


def test_later_edits_are_verified_inside_the_guard(rows):
    found = rows(DENSE, f"{DENSE}    assert n % 64 == 0\n", *NO_MASK)
    assert found.guard == "x.ndim == 2 and x.shape[1] % 64 == 0"
    (verifier,) = rows.root.operations.verifiers
    text = text_of(found)
    head, _, tail = text.partition("def rows_kernel_v2")
    # The whole domain tries other dtypes and flags only at odd sizes, which fail the guard.
    for edits in (("total = -total", "total = -total + 1"), ("BLOCK=32", "BLOCK=128")):
        changed = f"{head}def rows_kernel_v2{edited(tail, *edits)}"
        with found.analyzer.variant.with_text(changed) as variant:
            assert verifier.check(variant).status is Status.DIFFERENT


def test_an_edit_that_is_wrong_for_some_values_gets_no_guard(rows):
    found = rows(*NO_MASK, "tl.abs(x)", "tl.minimum(tl.abs(x), 50.0)")
    assert found.failed is Check.VERIFY and not found.guard
    assert "No guard makes it right" in found.detail and "large values" in found.detail


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ((*NO_MASK, "range(0, n, BLOCK)", "range(0, n + 1, BLOCK)"), "out of bounds"),
        (("tl.sum(total))\n", "tl.sum(total))\n    tl.store(out_ptr, tl.sum(total))\n"), "race"),
    ],
    ids=["bounds", "race"],
)
def test_a_fault_on_the_recorded_call_gets_no_guard(rows, edits, reason):
    found = rows(*edits)
    assert found.failed is Check.VERIFY and reason in found.detail and not found.guard


def test_a_dropped_check_and_the_signature_still_hold(rows):
    found = rows(DENSE, "", "x, negate=False", "x, flip=True", "NEGATE=negate", "NEGATE=flip")
    launcher = f"def rows(x, negate=False):\n    m, n = x.shape\n{DENSE}"
    assert f"{launcher}    return _rows_fast(x, negate)\n\n" in text_of(found) and not found.guard


def test_a_check_of_values_cannot_be_added(rows):
    found = rows(DENSE, f"{DENSE}    assert x[0, 0] < 1e30\n")
    assert found.failed is Check.STRUCTURE and "do not add `x[0, 0] < 1e+30`" in found.detail


ALLOCATES = "    rows_kernel[(m,)]"


@pytest.mark.parametrize(
    ("check", "guard"),
    [
        ("assert out.is_cuda", "x.is_cuda"),
        ("y = x.t()\n    assert all(t.is_cuda for t in (y, torch.empty_like(x)))", "x.is_cuda"),
        (
            "if m > 1:\n        x = x.detach()\n    assert x.numel() % 2 == 0",
            "x.numel() % 2 == 0",
        ),
        ("assert x.contiguous().is_contiguous()", ""),
        (
            "assert x.t().dtype == x.mT.dtype == torch.float32",
            "x.dtype == x.dtype == torch.float32",
        ),
        ("assert out.is_contiguous() and x.reshape(-1).is_contiguous()", "x.is_contiguous()"),
        (
            "_, k = x.reshape(-1, n).shape\n    assert k <= 512",
            "x.ndim == 2 and x.shape[1] <= 512 and x.shape[1] > 0",
        ),
        ("for t in (x, out):\n        assert t.is_cuda", "x.is_cuda"),
        (
            'for name, size in [("m", m), ("n", n)]:\n        if size % 2:\n'
            "            raise ValueError(name)",
            "x.ndim == 2 and not x.shape[0] % 2 and not x.shape[1] % 2",
        ),
        (
            "y = x.contiguous()\n    assert y.stride(0) % 2 == 0",
            "x.is_contiguous() and x.ndim == 2 and x.stride(0) % 2 == 0",
        ),
    ],
    ids=[
        *("allocated", "for each", "rebound", "always true", "view", "contiguous", "reshaped"),
        *("loop", "loop over pairs", "stride of a copy"),
    ],
)
def test_a_check_of_a_tensor_that_the_launcher_made_is_one_of_its_source(rows, check, guard):
    found = rows(ALLOCATES, f"    {check}\n{ALLOCATES}")
    assert text_of(found) and found.guard == guard


@pytest.mark.parametrize(
    "check",
    [
        "assert out.dtype == torch.empty_like(x, dtype=out.dtype).dtype",
        "assert out.numel()",
        "for t in (x,):\n        t = out\n        assert t.numel()",
    ],
)
def test_a_check_of_what_a_new_tensor_does_not_inherit_gives_no_guard(rows, check):
    assert rows(ALLOCATES, f"    {check}\n{ALLOCATES}").failed is Check.STRUCTURE


@pytest.mark.parametrize("check", ["assert m == n", "raise NotImplementedError"])
def test_a_check_that_the_recorded_call_fails_is_told_in_the_drafts_own_names(rows, check):
    edits = DENSE, f"{DENSE}    {check}\n"
    told = feedback.of_rejection(rows(*edits), edited(ROWS, *edits)).text
    assert told.startswith("That failed the compile check: it raises")
    assert f"at `{check}` (in rows), on a recorded call" in told


def test_an_edit_that_the_target_cannot_launch_in_a_wider_dtype_is_guarded(tmp_path):
    source = edited(PRODUCT, "BLOCK=32", "BLOCK=32, num_stages=3")
    with admitting(tmp_path, source) as admit:
        found = admit("BLOCK=32, num_stages=3", "BLOCK=128, num_stages=3")
    assert text_of(found) and "torch.float16" in found.guard


def test_sizes_that_a_guard_holds_in_proportion_shrink_together(tmp_path):
    large = edited(WINDOW, "randn(200,", "randn(3 << 20,", "randn(3,", "randn(1 << 20,")
    source = edited(
        large, "range(K)", "range(2)", "K=len(w)", "K=2", "w_ptr + k", "w_ptr + at // 3"
    )
    source = edited(
        source, "at // 3", "at % m", "n, K:", "n, m, K:", "len(x), K", "len(x), len(w), K"
    )
    with admitting(tmp_path, source) as admit:
        found = admit("    out = ", "    assert x.numel() == 3 * w.numel()\n    out = ")
    assert text_of(found) and "x.numel() == 3 * w.numel()" in found.guard


def test_a_new_branch_that_no_input_reaches_is_shut_off(rows):
    found = rows(ALLOCATES, f"    if m * n == 7919 * 104729:\n        return x\n{ALLOCATES}")
    assert text_of(found) and "x.shape[0] * x.shape[1] != 7919 * 104729" in found.guard


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        (("torch.randn(6,", "torch.randn(7,"), "no part of an operation"),
        (("def rows(", "def other(x):\n    return x\n\n\ndef rows("), "changes other"),
        (("def rows(", "torch.manual_seed(0)\n\n\ndef rows("), "no part of an operation"),
        (
            (
                "    return out",
                "    try:\n        return out\n    except OSError:\n        return x",
            ),
            "hides errors",
        ),
        (
            ("    return out", "    if x.device.index == 5:\n        return x\n    return out"),
            "never ran",
        ),
        (
            (
                "    return out",
                "    def pick():\n        if x.device.index == 5:\n            return x\n"
                "        return out\n\n    return pick()",
            ),
            "never ran",
        ),
    ],
    ids=["workload", "function", "statement", "handler", "branch", "nested branch"],
)
def test_code_that_never_ran_is_refused(rows, edits, reason):
    found = rows("tl.abs(x)", "tl.maximum(x, -x)", *edits)
    assert found.failed and reason in found.detail


def test_an_unrolled_window_is_kept_for_its_size(tmp_path):
    with admitting(tmp_path, WINDOW) as admit:
        assert admit("range(K)", "tl.static_range(3)").guard == "w.ndim == 1 and w.shape[0] == 3"


@pytest.mark.parametrize(
    ("source", "edits"),
    [
        (LENGTHS, (", mask=at < length, other=0.0", "")),
        (MASKED, ("tl.load(keep_ptr + row * n + at, mask=at < n)", "at <= row")),
    ],
    ids=["round lengths", "a triangular mask"],
)
def test_fixing_the_sizes_does_not_excuse_trust_in_a_tensors_integers(tmp_path, source, edits):
    with admitting(tmp_path, source) as admit:
        found = admit(*edits)
    assert found.failed is Check.VERIFY and not found.guard


def test_a_size_that_only_moves_with_a_guarded_one_is_tied_to_it(tmp_path):
    with admitting(tmp_path, MASKED) as admit:
        found = admit("x_ptr + row * n + at, mask=at < n", "x_ptr + row * 20 + at, mask=at < n")
    assert "x.shape[1] == 20" in found.guard and "keep.shape[1] == 20" in found.guard


LAUNCH = PRODUCT[PRODUCT.index("    m, k = a.shape") : PRODUCT.index("    return c") + 12]


def test_torch_may_replace_a_kernel_only_by_the_flag(tmp_path):
    with admitting(tmp_path, PRODUCT) as admit:
        assert "--allow-torch would allow it" in admit(LAUNCH, "    return a @ b").detail


@pytest.mark.slow
def test_a_library_call_is_guarded_from_autograd_autocast_and_tf32(tmp_path):
    with admitting(tmp_path, PRODUCT, allow_torch=True) as admit:
        found = admit(LAUNCH, "    return torch.matmul(a, b)")
        assert found.failed is None and "torch.float32" not in found.guard
        for part in ("a.dtype", "a.requires_grad or b.requires_grad", "is_autocast_enabled"):
            assert part in found.guard
        root = admit.root
        gain = root.context.comparator.compare(
            root.current, found.analyzer, root.operations.launchers
        )
        assert gain.wins and 1 < gain.speedup < 20
        assert "strides" in admit(LAUNCH, "    return (b.T @ a.T).T").detail


SCALED_FIRST = """
import torch
import triton
import triton.language as tl


@triton.jit
def twice_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def twice(x, gate):
    assert x.dtype == gate.dtype == torch.float32 and x.is_contiguous() and gate.is_contiguous()
    x = x * gate
    out = torch.empty_like(x)
    twice_kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), BLOCK=256)
    return out


twice(torch.randn(5000, device="cuda"), torch.randn(5000, device="cuda"))
"""


def test_a_fused_product_is_guarded_from_the_broadcasts_that_torch_took(tmp_path):
    with admitting(tmp_path, SCALED_FIRST) as admit:
        found = admit(
            *("(x_ptr, out_ptr", "(x_ptr, gate_ptr, out_ptr"),
            *("2 * tl.load", "2 * tl.load(gate_ptr + at, mask=at < n) * tl.load"),
            *("    x = x * gate\n", ""),
            *("(x, out, ", "(x, gate, out, "),
        )
    assert not found.failed and "x.shape[0] == gate.shape[0]" in found.guard, found.detail
