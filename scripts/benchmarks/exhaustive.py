"""Tunes a kernel with `triton.autotune` over a full grid: `exhaustive.py NAME FILE OURS`.

FILE has an autotuner, which is given the grid. Its choice is then timed in turns with OURS.
"""

import itertools
import json
import runpy
import statistics
import sys
import time

import triton

from benchmarks.autotune import CASES

_, name, original, ours = sys.argv
sizes, axes = CASES[name]
theirs = runpy.run_path(original)
tuner = theirs[f"{name}_kernel"]
grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
tuner.configs = [triton.Config(config, num_warps=config.pop("num_warps")) for config in grid]
inputs = theirs["make_inputs"](*sizes)
start = time.perf_counter()
theirs[name](*inputs)
seconds = time.perf_counter() - start

functions, times = (theirs[name], runpy.run_path(ours)[name]), ([], [])
for _ in range(201):
    for function, own in zip(functions, times, strict=True):
        start = time.perf_counter()
        function(*inputs)
        own.append(1e6 * (time.perf_counter() - start))
print(json.dumps([len(grid), seconds, *(statistics.median(own[1:]) for own in times)]))
