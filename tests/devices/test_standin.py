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
