"""What `optimize` writes by a pattern is right for calls unlike the recorded one, and gains."""

import shutil
from pathlib import Path

import pytest

from simulated import Machine
from support import PATTERNS, opened, xeforge
from xeforge._driver.diagnosis import Diagnosis
from xeforge._perf.launch_analyzer import LaunchAnalyzer

CASES = Path(__file__).parent / "cases"
pytestmark = pytest.mark.slow


def optimized(folder, name, stages, target="h100"):
    """The operation's report. The result is in `new.py`, and the original in `old.py`."""
    shutil.copy(CASES / f"{name}.py", folder / "old.py")
    device = ("--target", target, "--device", "interpreter")
    done = xeforge(folder, "optimize", "old.py", *device, "--stages", stages, "-o", "new.py")
    (operation,) = done.report["operations"]
    return operation


def rewritten(folder, name, *patterns):
    """Applies these in turn with no verifier, which must not be what keeps a pattern right."""
    shutil.copy(CASES / f"{name}.py", folder / "old.py")
    with opened(folder / "old.py") as context:
        text = context.source.text
        for pattern in map(PATTERNS.get, patterns):
            with context.original.with_text(text) as variant:
                examiner = LaunchAnalyzer(variant)
                uses = examiner.all_uses(
                    op for op in context.recording.operations if op.is_launcher
                )
                text = pattern.propose(
                    text, Diagnosis(context, examiner, uses).rewrite_context(pattern)
                )
    (folder / "new.py").write_text(text)
    return text


def kept(operation):
    return [step["name"] for step in operation["steps"] if step["kept"]]


def test_half_activations_still_go_with_float32_weights(tmp_path):
    assert kept(optimized(tmp_path, "mixed_dot", "dtype")) == ["dot-upcast"]
    Machine(tmp_path).python("""
        import new, old
        x, w = torch.randn(8, 32, device="cuda") * 9, torch.randn(32, 8, device="cuda") * 9
        for one in (torch.float16, torch.bfloat16, torch.int32):
            for other in (one, torch.float32):
                given = x.to(one), w.to(other)
                torch.testing.assert_close(new.linear(*given).cpu(), old.linear(*given).cpu())
    """)


def test_float64_tensors_are_still_computed_in_float64(tmp_path):
    assert kept(optimized(tmp_path, "needed_fp64", "dtype", target="l4")) == ["needless-fp64"]
    Machine(tmp_path).python("""
        import new
        times = 1.7e9 + torch.arange(4.0, dtype=torch.float64)[None]
        expected = (times - times.mean()) / times.std(correction=0)
        torch.testing.assert_close(new.standardise(times.cuda()).cpu(), expected)
    """)


def test_padding_of_finfo_min_leaves_attention_finite(tmp_path):
    rewritten(tmp_path, "finfo_mask", "exp2", "reciprocal")
    Machine(tmp_path).python("""
        import new
        got, given = new.call(1, 320, 260, "cuda")
        q, k, v, bias = (each.cpu().float() for each in given)
        expected = (q @ k.mT + bias).softmax(-1) @ v
        torch.testing.assert_close(got.cpu().float(), expected, atol=0.02, rtol=0)
    """)


def test_tma_leaves_the_applications_allocator_in_place(tmp_path):
    assert "k_desc.load" in rewritten(tmp_path, "allocator_replaced", "tma-descriptors")
    Machine(tmp_path).python("""
        import old, new
        from triton.runtime import _allocation
        given = (*torch.randn(3, 2, 128, 64, device="cuda").half(), 32)
        torch.testing.assert_close(new.band(*given).cpu(), old.band(*given).cpu())
        assert _allocation._allocator.get() is new.pooled
    """)


def test_a_fusion_goes_into_a_copy_which_is_then_tuned(tmp_path):
    operation = optimized(tmp_path, "shared_producer", "fusion,tune")
    steps = [(step["name"], step["kernel"]) for step in operation["steps"] if step["kept"]]
    assert steps == [("fuse-kernels", "add_kernel"), ("search", "add_kernel_fused")]
    Machine(tmp_path).python("""
        from new import add_kernel, add_relu
        x = -torch.ones(100, device="cuda")
        out = torch.empty_like(x)
        add_kernel[(4,)](x, x, out, 100, BLOCK=32)
        assert out.cpu().eq(-2).all() and add_relu(x, x).cpu().eq(0).all()
    """)


def test_an_overflow_on_the_recorded_call_is_named_and_mended(tmp_path):
    mended = optimized(tmp_path, "overflow_not_fixed", "dtype")
    assert kept(mended) == ["wide-offsets"] and not mended["declined"]
    assert "tl.program_id(0).to(tl.int64) * stride" in (tmp_path / "new.py").read_text()
    assert "narrow-offsets" in [finding["id"] for finding in mended["findings"]]
    assert any("overflows 32 bits" in note for note in mended["notes"])


@pytest.mark.parametrize(("row", "found"), [("", 1), (".to(tl.int64)", 0)])
def test_an_overflow_that_a_small_call_does_not_reach_is_a_finding(tmp_path, row, found):
    text = (CASES / "overflow_not_fixed.py").read_text().replace("270000", "512")
    text = text.replace("8192", "4096").replace("program_id(0)", f"program_id(0){row}")
    (tmp_path / "k.py").write_text(text)
    done = xeforge(tmp_path, "explain", "k.py", "--target", "h100", "--device", "interpreter")
    messages = [finding["message"] for finding in done.operation("bias_")["findings"]]
    assert sum("32 bits, and overflow at 2^31" in message for message in messages) == found
