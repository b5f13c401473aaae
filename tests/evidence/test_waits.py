"""The host's waits for the GPU: which are seen, and that an edit which drops one is kept."""

import contextlib

import pytest

from support import HEADER, SCALE, edited, opened, write
from xeforge._driver.evaluator import Candidate
from xeforge._driver.policies import EditPolicy
from xeforge._driver.workspace import Workspace
from xeforge._perf.launch_analyzer import LaunchAnalyzer

WAITS = [
    "torch.cuda.current_stream().synchronize()",
    "torch.cuda.current_stream().record_event().synchronize()",
    "x[:4].to('cpu')",
    "x[:4].cpu()",
    "torch.empty(4).copy_(x[:4])",
    "torch.ones(4).to(x.device)",
    "torch.ones(4).cuda()",
    "torch.tensor([1, 2], device=x.device)",
    "x[x > 0]",
    "torch.where(x > 0)",
    "torch.equal(x, x)",
]
OTHERS = [
    "torch.cuda.current_stream().wait_stream(torch.cuda.current_stream())",
    "torch.ones(4).to(x.device, non_blocking=True)",
    "torch.as_tensor(x, device=x.device)",
    "x.to(torch.float16)",
    "torch.tensor([1, 2]).to(torch.float16)",
    "torch.where(x > 0, x, 0)",
    "x[torch.arange(4, device=x.device)]",
]


def test_each_kind_of_wait_counts_once(tmp_path):
    body = "".join(f"    {line}\n" for line in (*WAITS, *OTHERS))
    text = edited(SCALE, "    return out", f"{body}    return out")
    with opened(write(tmp_path / "k.py", text, 'scale(torch.ones(64, device="cuda"))')) as context:
        (operation,) = context.recording.operations
        work = LaunchAnalyzer(context.original).torch_work(operation, operation.calls[0])
    lines = (HEADER + text).splitlines()
    assert [lines[each.line - 1].strip() for each in work if each.waits] == WAITS


def test_inductors_own_view_costs_nothing(tmp_path):
    view = "torch.ops.inductor._reinterpret_tensor(out, (8, 8), (8, 1), 0)"
    text = edited(SCALE, "    return out", f"    return {view}")
    with opened(write(tmp_path / "k.py", text, 'scale(torch.ones(64, device="cuda"))')) as context:
        (operation,) = context.recording.operations
        assert not LaunchAnalyzer(context.original).torch_work(operation, operation.calls[0])


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Its kernel takes so long that a wait is far within the margin."""
    text = edited(SCALE, "    return out", "    torch.cuda.synchronize()\n    return out")
    call = 'scale(torch.empty(1 << 27, device="cuda"))'
    path = write(tmp_path_factory.mktemp("waits") / "k.py", text, call)
    with opened(path) as context, contextlib.closing(Workspace(context)) as found:
        yield found


def evaluated(workspace, *edits):
    text = edited(workspace.text, "    torch.cuda.synchronize()\n", "", *edits)
    candidate = Candidate("memory", "edit", "scale_kernel", workspace.patch(text))
    return workspace.evaluate(candidate, EditPolicy(estimates_first=True))


def test_dropping_a_wait_wins_however_long_the_kernel_is(workspace):
    evaluation = evaluated(workspace)
    assert not evaluation.failed and 1 < evaluation.speedup < 1.015


def test_dropping_a_wait_excuses_no_slower_code(workspace):
    evaluation = evaluated(workspace, "return out", "return out.clone()")
    assert evaluation.failed == "speed"


def test_a_launcher_that_checks_its_kernels_result_has_a_time(tmp_path):
    text = edited(SCALE, "    return out", "    assert torch.equal(out, 2 * x)\n    return out")
    with opened(write(tmp_path / "k.py", text, 'scale(torch.ones(64, device="cuda"))')) as context:
        (operation,) = context.recording.operations
        analyzer = LaunchAnalyzer(context.original)
        assert 20 < context.comparator.baseline(analyzer, operation, operation.calls[0]) < 100
