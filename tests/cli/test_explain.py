import pytest

from support import ROOT, SCALE, write, xeforge

CONFIGS = """
@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in SETTINGS],
    key=["n"],
    prune_configs_by={"early_config_prune": lambda configs, *args, **kwargs: configs[1:]},
)"""


def test_each_launch_and_each_declared_config_is_listed_in_order(tmp_path):
    source = SCALE.replace(
        "(triton.cdiv(x.numel(), 32),)", 'lambda m: (triton.cdiv(x.numel(), m["BLOCK"]),)'
    )
    path = write(
        tmp_path / "k.py",
        "SETTINGS = [(64, 1), (32, 1), (2048, 4), (2048, 64)]\n",
        CONFIGS + source.replace(", BLOCK=32", ""),
        'for n in [2**24, *range(100, 115), 2**24]:\n    scale(torch.empty(n, device="cuda"))\n',
    )
    before = path.read_bytes()
    done = xeforge(tmp_path, "explain", "k.py", "--target", "a100")
    operation = done.operation("scale")
    assert done.status == 0 and path.read_bytes() == before and operation["calls"] == 17
    assert [launch["call"] for launch in operation["launches"]] == [
        f"x=float32[{n}]" for n in (1 << 24, *range(100, 115))
    ]
    pruned, small, large, misfit = operation["launches"][0]["configs"]
    assert pruned["pruned"] and pruned["config"]["BLOCK"] == 64 and large["registers"] > 0
    assert (misfit["fits"], misfit["time_us"]) == (False, None) and "threads" in done.out
    # It moves 128 MiB at 2,039 GB/s at best.
    assert 65 < large["time_us"] < small["time_us"] and large["basis"] == "predicted"


@pytest.mark.parametrize(
    ("name", "bound", "saturated", "finding"),
    [("matmul", "matrix", False, "dot-upcast"), ("rms_norm", "memory", True, None)],
)
def test_the_roofline_and_the_findings(tmp_path, name, bound, saturated, finding):
    done = xeforge(tmp_path, "explain", ROOT / f"kernels/{name}.py", "--target", "h100")
    operation = done.report["operations"][0]
    assert (operation["roofline"]["bound"], operation["roofline"]["saturated"]) == (
        bound,
        saturated,
    )
    assert f"of the {bound} ceiling" in done.out
    assert not finding or f"{name}.py:47  {finding}" in done.out


def test_errors_for_intel_are_findings(tmp_path):
    path, env = ROOT / "tests/workloads/cuda_only.py", {"XEFORGE_TOOLCHAIN": str(tmp_path)}
    done = xeforge(tmp_path, "explain", path, "--target", "a770", env=env)
    assert {"inline-ptx", "fp64"} <= {f["id"] for f in done.operation("act")["findings"]}
