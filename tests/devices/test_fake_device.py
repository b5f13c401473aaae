import shutil

import pytest

from support import ROOT, SCALE, workload, write

pytestmark = pytest.mark.versions


@pytest.mark.cold
def test_a_script_with_every_gpu_habit_runs_unchanged(tmp_path):
    script = shutil.copy(ROOT / "tests/workloads/gpu_habits.py", tmp_path)
    recording = workload(tmp_path / script).record()
    assert recording.finished and not recording.skipped
    assert [op.name for op in recording.operations if op.is_launcher] == ["double"]


def test_an_intel_target_answers_as_one(tmp_path):
    script = """
    x = torch.ones(100).to("xpu")
    assert torch.xpu.is_available() and x.is_xpu and x.device.type == "xpu"
    assert torch.xpu.get_device_properties(0).gpu_subslice_count == 20
    assert triton.runtime.driver.active.get_current_target().backend == "xpu"
    assert scale(x).sum() == 200
    torch.xpu.synchronize()
    """
    recording = workload(write(tmp_path / "k.py", SCALE, script), target="b580").record()
    assert recording.process.family == "xpu"


def test_a_norm_in_halves_has_the_gradients_of_a_gpu(tmp_path):
    script = """
    F = torch.nn.functional
    x, dy = (torch.randn(2000, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    for norm, over in ((F.layer_norm, (64,)), (F.group_norm, 4)):
        weight, bias = (torch.ones_like(x[0], requires_grad=True) for _ in range(2))
        y = norm(x, over, weight, bias)
        y.backward(dy)
        assert y.dtype == x.dtype and y.is_cuda
        torch.testing.assert_close(bias.grad, dy.float().sum(0).to(x.dtype), rtol=2**-7, atol=1e-3)
    scale(torch.ones(100, device="cuda"))
    """
    recording = workload(write(tmp_path / "k.py", SCALE, script)).record()
    assert recording.finished and not recording.skipped
