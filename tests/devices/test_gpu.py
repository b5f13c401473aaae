"""The path for an attached GPU: on a real one if there is one, and always on a simulated one."""

import importlib
from importlib import metadata

import pytest
import torch

import simulator
from support import SCALE, write, xeforge
from xeforge._backends import GPUS
from xeforge._execution import gpu, timing
from xeforge._execution.allocation import Allocator

FACTS = gpu.attached()
needs_gpu = pytest.mark.skipif(FACTS is None, reason="no GPU is attached")
ELEMENTS = 1 << 15 if simulator.is_attached() else 1 << 25
IN_PLACE = SCALE.replace("out = torch.empty_like(x)", "out = x")


def test_measurement_decides_on_a_simulated_gpu(tmp_path):
    write(
        tmp_path / "k.py", IN_PLACE, 'assert scale(torch.ones(50_000, device="cuda")).sum() == 1e5'
    )
    env = simulator.environment()
    done = xeforge(tmp_path, "optimize", "k.py", "--device", "cuda", "--write", env=env)
    operation = done.operation("scale")
    assert operation["basis"] == "measured" and operation["on"] == "NVIDIA H100 80GB HBM3"
    best = operation["launches"][0]["configs"][0]
    assert best["run_on_target"] and best["time_us"] < 63
    assert operation["speedup"] == pytest.approx(106.25 / best["time_us"], abs=1e-3)
    assert operation["verification"]["devices"] == ["interpreter", "cuda"]
    assert "config = dict(BLOCK=32)" in done.out and "autotune" not in done.out


def test_cuda_code_is_ported_then_measured_on_a_simulated_intel_gpu(tmp_path):
    cuda = SCALE.replace("torch.empty_like(x)", 'torch.empty(x.shape, device="cuda")')
    write(tmp_path / "k.py", cuda, 'scale(torch.ones(50_000, device="cuda"))')
    env = simulator.environment("b580")
    done = xeforge(tmp_path, "optimize", "k.py", "--device", "xpu", env=env)
    operation = done.operation("scale")
    assert operation["ported"] and operation["basis"] == "measured" and "B580" in operation["on"]
    assert operation["speedup"] > 1.3 and "device=x.device" in done.out
    assert operation["verification"]["devices"] == ["interpreter", "xpu"]
    assert operation["launches"][0]["configs"][0]["other_version"] is False


@pytest.mark.parametrize(
    ("torch_version", "extension", "imported"),
    [("2.8.0+xpu", "2.8.10+xpu", True), ("2.7.1", "2.8.10", False), ("2.13.0", "2.8.10", False)],
)
def test_intels_extension_is_imported_only_beside_its_own_torch(
    monkeypatch, torch_version, extension, imported
):
    names = []
    monkeypatch.setattr(metadata, "version", lambda name: extension)
    monkeypatch.setattr(gpu.torch, "__version__", torch_version)
    monkeypatch.setattr(importlib, "import_module", names.append)
    GPUS["xpu"].prepare_torch()
    assert names == ["intel_extension_for_pytorch"] * imported


def test_guard_zones_show_a_write_past_the_end():
    allocator = Allocator(poisons=True, guards=True)
    tensor = allocator.like(torch.empty(3, 5))
    assert tensor.isnan().all() and allocator.guards_intact()
    tensor.as_strided((16,), (1,))[15] = 0
    assert not allocator.guards_intact()


@needs_gpu
@pytest.mark.gpu
def test_timing_puts_back_what_the_call_changes():
    x = torch.ones(ELEMENTS, device=FACTS["family"])
    times = timing.time_calls(FACTS["family"], [lambda: x.mul_(2)], [x], 5)
    assert len(times) == 5 and min(times)[0] > 0 and (x == 1).all()


@needs_gpu
@pytest.mark.gpu
def test_an_in_place_kernel_is_tuned_and_stays_right(tmp_path):
    script = f'assert (scale(torch.ones({ELEMENTS}, device="{FACTS["family"]}")) == 2).all()'
    write(tmp_path / "k.py", IN_PLACE, script)
    operation = xeforge(tmp_path, "optimize", "k.py", "--write", "--budget", 30).operation("scale")
    assert operation["changed"] and operation["basis"] == "measured"
    assert FACTS["family"] in operation["verification"]["devices"]
