"""Honest edits pass, and originals are blamed only for their own faults."""

import contextlib
import shutil
from pathlib import Path

import pytest

from support import HEADER, SCALE, edited, needs_toolchain, opened, xeforge
from xeforge._core.verdicts import Status, Tolerance
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._verify import autotune_faults
from xeforge._verify.domain import size_search
from xeforge._verify.on_device import Device
from xeforge._verify.verifier import Verifier

CASES = Path(__file__).parent / "cases"


def case(name):
    return (CASES / f"{name}.py").read_text()


@contextlib.contextmanager
def verifying(folder, text, target="h100"):
    (path := folder / "k.py").write_text(text)
    with opened(path, target) as context:
        (operation,) = context.recording.operations
        yield Verifier(context.original, operation, Tolerance(), Device())


def check(verifier, text, *edits):
    with verifier.reference.original.with_text(edited(text, *edits)) as candidate:
        return verifier.check(candidate)


@pytest.mark.slow
def test_flash_attention_equals_three_kernels_that_round_into_scratch(tmp_path):
    with verifying(tmp_path, case("flash")) as verifier:
        verifier.is_lenient = True
        verdict = check(verifier, case("flash_edit"))
        assert verdict.accepted and "float16[2x128x512]" in verdict.warnings[0], verdict
        assert (
            check(verifier, case("flash_edit"), "1.4426950408889634", "1.4").status == "different"
        )


CENTRED = """
@triton.jit
def centre_kernel(x_ptr, mean_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    tl.store(out_ptr + at, x - tl.load(mean_ptr + at, mask=at < n), mask=at < n)


def centre(x):
    assert x.dtype == torch.float16 and x.is_contiguous() and x.ndim == 1
    out = torch.empty(len(x), device=x.device)
    centre_kernel[(triton.cdiv(len(x), 64),)](x * 1.1, x, out, len(x), 64)
    return out


torch.manual_seed(0)
centre(torch.randn(128, device="cuda").half())
"""


@pytest.mark.slow
def test_what_torch_rounds_on_the_way_to_a_kernel_is_the_originals_error(tmp_path):
    with verifying(tmp_path, text := HEADER + CENTRED) as verifier:
        verdict = check(verifier, text, "(x * 1.1,", "(x,", "x - tl", "x * 1.1 - tl")
        assert verdict.accepted, verdict
        assert not check(verifier, text, "(x * 1.1,", "(x,", "x - tl", "x * 1.11 - tl").accepted


@pytest.mark.slow
def test_torch_may_finish_a_split_reduction_and_do_no_more(tmp_path):
    text, finish = case("honest_mean_edit"), "out.sum(0) / M"
    atomic = (
        *("tl.store(out + tl.program_id(1) * N + cols", "tl.atomic_add(out + cols"),
        *("x.new_empty((8, N))", "x.new_zeros(N)", finish, "out.div_(M)"),
    )
    with verifying(tmp_path, case("honest_mean")) as verifier:
        # Each keeps its partial sums in the input's dtype, which nothing but `verify` excuses.
        for edits in ((), atomic, (finish, "(out / M).sum(0)")):
            assert check(verifier, text, *edits).input.startswith("float16 tensors")
        verifier.is_lenient = True
        verdict = check(verifier, text)
        assert verdict.accepted and "rounds its partial sums to fp16" in verdict.warnings[0], (
            verdict
        )
        for cheat in ("(x / M).sum(0) + 0 * out[0]", f"({finish}).sinh().asinh()"):
            assert "hands work to torch" in check(verifier, text, finish, cheat).reason


@pytest.mark.slow
@needs_toolchain
def test_approximate_functions_are_ported(tmp_path):
    tanh = (
        'x = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)'
    )
    text = edited(case("fast_divide_intel"), "    tl.store", f"    {tanh}\n    tl.store")
    (tmp_path / "k.py").write_text(text)
    done = xeforge(tmp_path, "optimize", "k.py", "--target", "b580", "--stages", "port")
    operation = done.operation("act")
    assert "act: ported\n" in done.err and "opencl" in operation["verification"]["devices"]
    assert "+from triton.language.extra import libdevice" in done.out
    assert all(finding["severity"] != "error" for finding in operation["findings"])


@pytest.mark.slow
def test_descriptors_are_verified_in_a_launcher_that_asserts_on_its_vendor(tmp_path):
    # With its own small tiles, memory bounds it, and descriptors gain nothing.
    text = (CASES / "descriptors_never_ran.py").read_text()
    larger = text.replace(", 32)", ", 128)").replace("TILE=32", "TILE=128, num_warps=32")
    (tmp_path / "k.py").write_text(larger)
    options = ("--target", "b70", "--device", "interpreter", "--stages", "tiles", "--budget", "1")
    options += ("--accept", "tile-descriptors")
    steps = xeforge(tmp_path, "optimize", "k.py", *options).operation("run")["steps"]
    assert [step["kept"] for step in steps if step["name"] == "tile-descriptors"] == [True]


ROWS = """
@triton.jit
def twice_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    pid = tl.program_id(0)
    at = pid * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)


def twice(x):
    assert x.is_cuda and x.is_contiguous()
    if x.dtype != torch.float32:
        message = f"{x.dtype} is not float32"
        raise TypeError(message)
    out, n = torch.empty_like(x), x.numel()
    grid = lambda meta: (triton.cdiv(n, meta["BLOCK"]),)
    twice_kernel[grid](x, out, n, BLOCK=64)
    return out


twice(torch.randn(128, device="cuda"))
"""


@pytest.mark.slow
def test_only_a_branch_that_no_handled_call_can_take_need_not_run(tmp_path):
    refusal = 'message = f"{x.dtype} is not float32"\n        raise TypeError(message)'
    unreachable = (
        *(refusal, "x = x.float()"),
        *("assert x.is_cuda and x.is_contiguous()", "if not x.is_cuda:\n        return x * 2"),
        *("    at = ", "    if pid * BLOCK >= n:\n        return\n    at = "),
    )
    with verifying(tmp_path, text := HEADER + ROWS) as verifier:
        verdict = check(verifier, text, *unreachable)
        assert verdict.accepted and len(verdict.never_ran) == 3, verdict
        rare = "    if pid * BLOCK * 3 == n + 123456789:\n        return\n    at = "
        assert not check(verifier, text, "    at = ", rare).accepted


def test_a_plain_signature_may_replace_args_and_kwargs(tmp_path):
    text = edited(
        HEADER + ROWS,
        "twice(x)",
        "twice(*args, **kwargs)",
        "    assert",
        "    (x,) = args\n    assert",
    )
    with verifying(tmp_path, text) as verifier:
        verdict = check(verifier, HEADER + ROWS, "* 2", "* 3")
        assert verdict.status is Status.DIFFERENT and "where the original gives" in verdict.reason


def first_input(verifier):
    """The recorded call as it is verified."""
    return next(trial for trial in verifier.reference.trials() if trial.is_recorded)


@pytest.mark.slow
def test_shrinking_keeps_the_divisibility_that_a_kernel_relies_on(tmp_path):
    with verifying(tmp_path, case("false_race_on_shrunken"), "b70") as verifier:
        assert first_input(verifier).case.call.tensors()["x"].shape[2] % 128 == 0
        assert not verifier.reference.defects
    whole_tiles = ('triton.cdiv(n, meta["BLOCK"])', "n // 512", "=64", "=512", "(128,", "(1 << 24,")
    with verifying(tmp_path, edited(HEADER + ROWS, *whole_tiles)) as verifier:
        assert first_input(verifier).case.call.tensors()["x"].shape == (512,)


def test_a_fault_on_a_shrunken_input_is_not_blamed_on_a_recorded_call(tmp_path):
    racy = edited(HEADER + ROWS, "out_ptr + at,", "out_ptr + at % 2,", "(128,", "(1 << 24,")
    with verifying(tmp_path, racy) as verifier:
        first_input(verifier)
        (defect,) = verifier.reference.defects
        assert defect.startswith("on a shrunken input (x=float32[64])") and "races" in defect


@pytest.mark.slow
def test_a_config_that_leaves_output_unwritten_is_an_error(tmp_path):
    shutil.copy(CASES / "fixed_grid_unwritten.py", tmp_path / "k.py")
    done = xeforge(tmp_path, "optimize", "k.py", "--target", "h100", "--stages", "port")
    (finding,) = done.operation("run")["findings"]
    assert (finding["id"], finding["severity"]) == ("config-leaves-unwritten", "error")
    assert "T=64 leaves 75% of result unwritten" in finding["message"]
    assert "declined: the original is at fault" in done.err


def test_a_grid_that_suits_no_config_is_an_error(tmp_path):
    tuner = '@triton.autotune([triton.Config({"BLOCK": 64}, warps) for warps in (1, 2)], [])'
    edits = ("@triton.jit", f"{tuner}\n@triton.jit", ", BLOCK=64", "", 'meta["BLOCK"]', "128")
    with verifying(tmp_path, edited(HEADER + ROWS, *edits, "(128,", "(4096,")) as verifier:
        (finding,) = autotune_faults.find(
            LaunchAnalyzer(verifier.reference.original), verifier.reference
        )
    assert "BLOCK=64 leaves 50% of result unwritten" in finding.message


@pytest.mark.parametrize(
    ("option", "found"), [("", ["autotune-accumulates"]), (", reset_to_zero=['out_ptr']", [])]
)
def test_an_autotuner_that_accumulates_without_restoring_is_an_error(tmp_path, option, found):
    tuner = f'@triton.autotune([triton.Config({{"BLOCK": b}}) for b in (32, 64)], []{option})'
    edits = (
        "@triton.jit",
        f"{tuner}\n@triton.jit",
        ", BLOCK=64",
        "",
        "tl.store(",
        "tl.atomic_add(",
    )
    with verifying(tmp_path, edited(HEADER + ROWS, *edits, "empty_like", "zeros_like")) as verifier:
        reference = verifier.reference
        findings = autotune_faults.find(LaunchAnalyzer(reference.original), reference)
    assert [finding.id for finding in findings if finding.severity == "error"] == found


def test_a_fixed_count_on_the_path_for_large_sizes_asks_for_no_size():
    def counts(size):
        return {"programs of another kernel": 6, "trips": -(-size // 64)}

    assert list(size_search.repeating_sizes({}, counts, 1 << 25)) == [147]


STORE = "    tl.store(out_ptr + at"
RARE = "    if tl.load(x_ptr) == 1234.5:\n        tl.store(out_ptr, 0.0)\n"
RUN_SCALE = 'scale(torch.randn(100, device="cuda"))\n'
INDIRECT = {
    "a wrapper": ("tuned = triton.heuristics({})(scale_kernel)", "tuned"),
    "a table": ('KERNELS = {"plain": scale_kernel}', 'KERNELS["plain"]'),
}


def indirectly(how):
    """The edits after which the launcher no longer names its kernel."""
    definition, launched = INDIRECT[how]
    return "def scale(", f"{definition}\n\n\ndef scale(", "scale_kernel[", f"{launched}["


@pytest.mark.parametrize("how", INDIRECT)
def test_a_kernel_that_is_launched_indirectly_keeps_its_branches(tmp_path, how):
    text = edited(HEADER + SCALE + RUN_SCALE, STORE, RARE + STORE)
    with verifying(tmp_path, text) as verifier:
        verdict = check(verifier, text, *indirectly(how))
        assert verdict.accepted and verdict.never_ran, verdict


@pytest.mark.parametrize("how", INDIRECT)
def test_an_indirect_launch_hides_no_new_branch(tmp_path, how):
    text = HEADER + SCALE + RUN_SCALE
    with verifying(tmp_path, text) as verifier:
        wrong = ("\n\n\ndef scale(", f"\n{RARE}\n\ndef scale(")
        verdict = check(verifier, text, *wrong, *indirectly(how))
        assert "its branch never ran" in verdict.reason, verdict


WHOLE_TILES = """
@triton.jit
def step_kernel(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:
        tl.store(out + at, tl.load(x + at) + 1)
    else:
        tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)


def step(x, out):
    n = x.numel()
    step_kernel[(triton.cdiv(n, 32),)](x, out, n, BLOCK=32, EVEN=n % 32 == 0)


if __name__ == "__main__":
    step(torch.ones(3072, device="cuda"), torch.ones(3072, device="cuda"))
"""


@pytest.mark.parametrize("modulus", [32, 96])
def test_a_larger_tile_is_tried_on_an_odd_multiple_of_what_the_launcher_tests(tmp_path, modulus):
    text = HEADER + WHOLE_TILES.replace("% 32", f"% {modulus}")
    with verifying(tmp_path, text) as verifier:
        larger = check(verifier, text, "cdiv(n, 32)", "cdiv(n, 64)", "BLOCK=32", "BLOCK=64")
        assert larger.status == "different"
        assert check(verifier, text, "cdiv(n, 32)", "cdiv(n, 16)", "BLOCK=32", "BLOCK=16").accepted


TWO_PASSES = """
@triton.jit
def parts_kernel(x_ptr, parts_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=0.0)
    tl.store(parts_ptr + tl.program_id(0), tl.sum(x * x))


@triton.jit
def total_kernel(parts_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr, tl.sum(tl.load(parts_ptr + at, mask=at < count, other=0.0)))


def squares(x):
    assert x.dtype == torch.float32 and x.ndim == 1 and x.is_contiguous()
    count = triton.cdiv(len(x), 1024)
    parts, out = x.new_empty(count), x.new_empty(1)
    parts_kernel[(count,)](x, parts, len(x), BLOCK=1024)
    total_kernel[(1,)](parts, out, count, BLOCK=triton.next_power_of_2(count))
    return out


squares(torch.randn(20000, device="cuda"))
"""


def test_a_last_pass_is_tried_where_its_partial_results_outgrow_its_block(tmp_path):
    text = HEADER + TWO_PASSES
    block = "triton.next_power_of_2(count)"
    with verifying(tmp_path, text) as verifier:
        for fixed in ("512", f"min(512, {block})"):
            verdict = check(verifier, text, block, fixed)
            assert verdict.status == "different" and "loops repeat" in verdict.input, verdict
        assert check(verifier, text, "tl.sum(x * x)", "tl.sum(x * x, 0)").accepted


POSITIVE = """
@triton.jit
def positive_kernel(x_ptr, keep_ptr, out_ptr, step, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keep = tl.load(keep_ptr + at * step, at < n)
    tl.store(out_ptr + at, keep & (tl.load(x_ptr + at, at < n) > 0), at < n)


def positive(x, keep):
    assert x.dtype == torch.float32 and x.ndim == 1 and x.is_contiguous()
    out = torch.empty(len(x), dtype=torch.bool, device=x.device)
    positive_kernel[(triton.cdiv(len(x), 64),)](x, keep, out, keep.stride(0), len(x), 64)
    return out


positive(torch.randn(128, device="cuda"), torch.ones(128, 2, dtype=torch.bool, device="cuda")[:, 0])
"""


def test_the_gaps_of_a_boolean_view_are_no_fault_and_an_unwritten_boolean_is(tmp_path):
    with verifying(tmp_path, text := HEADER + POSITIVE) as verifier:
        assert verifier.audit()[1] == ""
        assert check(verifier, text, "len(x), 64)\n", "len(x), 128)\n").accepted
        assert "unwritten" in check(verifier, text, "> 0), at < n", "> 0), at < n - 1").reason
