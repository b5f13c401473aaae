"""Checks a version of a bundled kernel against torch: `odd_shapes.py FILE NAME SIZE...`."""

import runpy
import sys

import torch

_, path, name, *sizes = sys.argv
module = runpy.run_path(path)
device = "cuda" if torch.cuda.is_available() else "xpu"
inputs = module["make_inputs"](*map(int, sizes), device=device)
values = [each for v in module.values() for each in (v if isinstance(v, list) else [v])]
wrappers = [inner for value in values for inner in (value, getattr(value, "fn", None))]
tuners = [value for value in wrappers if hasattr(value, "configs") and hasattr(value, "cache")]
lists = [list(tuner.configs) for tuner in tuners]
tolerance = 1e-4 if inputs[0].dtype == torch.float32 else 3e-2
# First as written, then with each config alone.
for position in range(-1, max(map(len, lists), default=0)):
    for tuner, configs in zip(tuners, lists, strict=True):
        tuner.configs = configs if position < 0 else [configs[position % len(configs)]]
    actual, expected = module[name](*inputs), module["reference"](*inputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
