"""Takes each step towards a timing in one process, so that a failure gives its whole traceback."""

import torch
import triton

from xeforge._backends import catalogue
from xeforge._core.target import Selection
from xeforge._execution import devices, gpu, probe, timing
from xeforge._execution.workload.watchers import TrickWatcher

target = catalogue.attached(gpu.attached())
family = target.family
print(f"torch {torch.__version__}, Triton {triton.__version__}: {target}", flush=True)
devices.enter(family, target, family, gpu=Selection())
TrickWatcher()
assert not (problem := probe.run(family, target)), problem
x = torch.ones(1 << 22, device=family)
ours = min(timing.time_calls(family, [lambda: x.mul_(2)], [x], 9))[0]
assert (x == 1).all(), "the timer did not put back what the call changed"
theirs = 1e3 * triton.testing.do_bench(lambda: x.mul_(1), 1, 5, return_mode="median")
print(f"doubling 16 MiB: {ours:.1f} us by xeforge's timer, {theirs:.1f} by do_bench", flush=True)
