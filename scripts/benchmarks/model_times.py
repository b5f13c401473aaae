"""Times versions of the example transformer in turns, by the wall clock: `FOLDER...`."""

import importlib
import json
import random
import statistics
import sys
import time

versions = []
for folder in sys.argv[1:]:
    sys.path.insert(0, folder)
    module = importlib.import_module("model")
    versions.append((module, *module.setup()))
    for name in ("model", "kernels", "features"):
        sys.modules[f"{name}_{len(versions)}"] = sys.modules.pop(name)
    sys.path.pop(0)

outputs = [module.infer(model, power).double() for module, model, power in versions]
scale = outputs[0].abs().clamp(min=outputs[0].square().mean().sqrt().item())
errors = [((each - outputs[0]).abs() / scale).max().item() for each in outputs]
wholes, forwards = [[] for _ in versions], [[] for _ in versions]
turns, draw = list(zip(versions, wholes, forwards, strict=True)), random.Random(0)
for _ in range(31):
    # In a fixed order, the same code can differ by several percent from place to place.
    for (module, model, power), whole, forward in draw.sample(turns, len(turns)):
        marks = []
        hook = model.register_forward_pre_hook(lambda *_, to=marks: to.append(time.perf_counter()))
        began = time.perf_counter()
        module.infer(model, power)
        ended = time.perf_counter()
        hook.remove()
        whole.append(1e6 * (ended - began))
        forward.append(1e6 * (ended - marks[0]))
medians = ([statistics.median(own) for own in side] for side in (forwards, wholes))
print(json.dumps(list(zip(*medians, errors, strict=True))))
