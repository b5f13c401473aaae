"""Times versions of a kernel in turns, by the wall clock: `wall_times.py NAME SIZE FILE...`."""

import json
import runpy
import statistics
import sys
import time

import torch

_, name, size, *paths = sys.argv
modules = [runpy.run_path(path) for path in paths]
inputs = modules[0]["make_inputs"](*[int(size)] * 3)
times = [[] for _ in modules]
for _ in range(41):
    for module, own in zip(modules, times, strict=True):
        start = time.perf_counter()
        result = module[name](*inputs)
        own.append(1e6 * (time.perf_counter() - start))
        torch.testing.assert_close(result, module["reference"](*inputs), rtol=0.02, atol=0.1)
print(json.dumps([statistics.median(own[1:]) for own in times]))
