"""`xeforge optimize`, end to end."""

import ast
import re
import shutil
import sys

import pytest

from benchmarks.bundled import KERNELS, ODD_SIZES
from benchmarks.packages import LIGER, installed
from support import HEADER, ROOT, SCALE, python_path, sampled, workload, write, xeforge

H100 = ["--target", "h100", "--device", "interpreter"]
BIG = 'scale(torch.ones(1 << 24, device="cuda"))\n'


def signatures(text):
    return [ast.dump(n.args) for n in ast.walk(ast.parse(text)) if isinstance(n, ast.FunctionDef)]


@pytest.mark.slow
def test_the_bundled_matmul_is_rewritten_tuned_right_and_then_left_alone(tmp_path):
    original = (KERNELS / "matmul.py").read_text()
    done = xeforge(tmp_path, "optimize", KERNELS / "matmul.py", *H100, "-o", "out.py")
    operation, text = done.operation("matmul"), (tmp_path / "out.py").read_text()
    assert (
        done.status == 0
        and done.report["format"] == 1
        and (KERNELS / "matmul.py").read_text() == original
    )
    assert operation["changed"] and operation["basis"] == "predicted" and operation["speedup"] > 1.5
    assert "a.to(dot_type)" in text and "# Accumulate in fp32" in text and "xeforge" not in text
    assert signatures(text) == signatures(original) and "restore_value" not in text
    shown = re.findall(
        r"(?m)^[-+] .*|^[-+]@.*",
        (ROOT / "README.md").read_text().split("```diff")[1].split("```")[0],
    )
    assert {line for line in shown if not re.search(r"Config|\.\.\.", line)} <= set(
        done.out.splitlines()
    )
    assert 'key=["N", "K"]' in text and "too big to interpret" in done.err
    configs = operation["launches"][0]["configs"]
    assert 2 <= len(configs) <= 6 and configs[0]["config"]["BLOCK_M"] == 64
    assert all(c["fits"] and not c["run_on_target"] and c["registers"] for c in configs)

    check = [
        sys.executable,
        ROOT / "scripts/benchmarks/odd_shapes.py",
        tmp_path / "out.py",
        "matmul",
    ]
    assert not workload(tmp_path / "out.py", [*check, *ODD_SIZES["matmul"]]).record().skipped
    again = xeforge(tmp_path, "optimize", "out.py", *H100)
    assert again.out == "" and "no improvement found" in again.err


@pytest.mark.slow
def test_grouped_order_is_kept_where_it_is_accepted_and_predicted_to_pay(tmp_path):
    text = (KERNELS / "linear_gelu.py").read_text().replace("= 32, 32, 32", "= 128, 128, 64")
    text = text.partition("if __name__")[0] + "linear_gelu(*make_inputs(16384, 4096, 2048))\n"
    (tmp_path / "k.py").write_text(text)
    options = ("--target", "a100", "--stages", "memory", "--accept", "grouped-order")
    done = xeforge(tmp_path, "optimize", "k.py", *options)
    operation = done.operation("linear_gelu")
    low, high = operation["speedup_range"]
    assert low < operation["speedup"] < high and operation["speedup"] > 1.03
    assert "tl.swizzle2d" in done.out and (tmp_path / "k.py").read_text() == text


@pytest.mark.versions
@pytest.mark.cold
@pytest.mark.slow
def test_a_kernel_that_accumulates_is_restored_and_its_file_keeps_its_form(tmp_path):
    text = HEADER + SCALE.replace("empty_like(x)", "zeros_like(x)  # Größe") + BIG
    text = text.replace("* 2,", "+ tl.load(out_ptr + at, mask=at < n),")
    (path := tmp_path / "my kernel.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    done = xeforge(tmp_path, "optimize", path, *H100, "--write")
    raw = path.read_bytes()
    assert done.status == 0 and b'restore_value=["out_ptr"]' in raw and b"key=[]" in raw
    assert (
        raw.startswith(b"\xef\xbb\xbf")
        and raw.count(b"\n") == raw.count(b"\r\n")
        and "Größe".encode() in raw
    )


def test_no_autotune_writes_choices_by_shape(tmp_path):
    path = write(
        tmp_path / "k.py", SCALE, BIG, 'assert scale(torch.ones(99, device="cuda")).sum() == 198'
    )
    done = xeforge(tmp_path, "optimize", "k.py", *H100, "--no-autotune", "--write")
    text = path.read_text()
    assert done.operation("scale")["changed"] and "autotune" not in text
    assert "x.numel() >= 8388608" in text and "config = dict(BLOCK=32)" in text


def test_a_tile_that_is_right_only_up_to_its_size_never_grows(tmp_path):
    unmasked = SCALE.replace(", mask=at < n", "").replace("32", "64")
    write(tmp_path / "k.py", unmasked, BIG)
    done = xeforge(tmp_path, "optimize", "k.py", *H100)
    configs = done.operation("scale")["launches"][0]["configs"]
    assert max(config["config"]["BLOCK"] for config in configs) == 64
    assert "raising it is wrong at some sizes" in done.err


def test_a_faulty_original_is_reported_and_left_alone(tmp_path):
    write(
        tmp_path / "k.py",
        SCALE.replace("at, mask=at < n)", "at)"),
        'scale(torch.ones(1000, device="cuda"))',
    )
    done = xeforge(tmp_path, "optimize", "k.py", *H100, "-o", "out.py")
    assert done.status == 0 and "k.py:9 reads out of bounds" in done.operation("scale")["reason"]
    assert (tmp_path / "out.py").read_text() == (tmp_path / "k.py").read_text()


def test_a_result_that_breaks_the_workload_is_withdrawn(tmp_path):
    path = write(tmp_path / "ops.py", SCALE)
    write(
        tmp_path / "run.py",
        "from ops import *\n",
        BIG,
        'if "scale_kernel_tuned" in globals():\n    raise SystemExit(3)',
    )
    done = xeforge(tmp_path, "optimize", path, *H100, workload=["python", "run.py"])
    assert done.status == 0 and done.out == "" and "withdrawn" in done.operation("scale")["reason"]


@pytest.mark.long
@pytest.mark.parametrize("name", sampled(["rms_norm", "cross_entropy"], "rms_norm"))
def test_liger_kernel(tmp_path, name):
    package = shutil.copytree(installed(LIGER) / "liger_kernel", tmp_path / "liger_kernel")
    path, env = package / "ops" / f"{name}.py", python_path(tmp_path)
    command = [sys.executable, ROOT / "tests/workloads/liger_ops.py", name]
    done = xeforge(tmp_path, "optimize", path, *H100, "--write", env=env, workload=command)
    operations = done.report["operations"]
    assert sorted("forward" in op["name"] for op in operations) == [False, True]
    (forward,) = (op for op in operations if "forward" in op["name"])
    assert any(search["trials"] for search in forward["searches"].values())
    for operation in operations:
        assert not operation["declined"] and operation["verification"]["verdict"] == "equivalent"
        assert operation["verification"]["other_sizes"]
        assert {launch["call"].count("bfloat16") > 0 for launch in operation["launches"]} == {
            False,
            True,
        }
        assert all(
            c["fits"] and c["registers"] for x in operation["launches"] for c in x["configs"]
        )
    # The workload compares with torch, and has run in full on what the file now holds.
    assert not any("skipped" in note for note in done.report["notes"])
    assert not done.out or "the workload ran again on the result" in done.report["notes"]
