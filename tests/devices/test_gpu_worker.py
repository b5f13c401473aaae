"""The worker for a GPU, with the installed torch as it is: no fake device, simulator or mock."""

import contextlib
from dataclasses import replace

import pytest
import torch

from support import SCALE, opened, write
from xeforge._core.errors import StartError
from xeforge._core.outcomes import Case, Run
from xeforge._core.target import Selection

ABSENT = [family for family in ("cuda", "xpu") if not getattr(torch, family).is_available()]
NO_DEVICE = "not compiled with|Found no NVIDIA driver|No CUDA GPUs|No XPU devices"


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    path = write(
        tmp_path_factory.mktemp("k") / "k.py", SCALE, 'scale(torch.ones(99, device="cuda"))'
    )
    with opened(path) as context:
        yield context


@pytest.mark.parametrize("family", ABSENT)
def test_it_gets_as_far_as_the_first_call_that_needs_the_device(context, family):
    (operation,) = context.recording.operations
    outcome = context.original.run(operation.entry, Case.recorded(operation.calls[0]), Run(family))
    assert not outcome.unknown and any(part in outcome.error for part in NO_DEVICE.split("|"))


@pytest.mark.parametrize("family", ABSENT)
def test_one_that_is_given_a_gpu_that_is_not_there_says_so(context, family):
    setup = replace(context.original.setup, device=family, gpu=Selection())
    worker = context.original.fleet.slot(family, 0).host.worker()
    with contextlib.closing(worker), pytest.raises(StartError, match=NO_DEVICE):
        worker.call("xeforge._execution.workload.program.open_session", setup)
