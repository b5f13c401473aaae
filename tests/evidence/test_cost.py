import math
from dataclasses import replace

import pytest

from benchmarks import bundled
from xeforge._evidence import cost
from xeforge._evidence.examiner import Examiner
from xeforge._records.evidence import CompileFacts
from xeforge._targets import catalogue
from xeforge._workload.resize import places, resized

H100 = catalogue.named("h100")


@pytest.fixture(scope="module")
def profile():
    """The bundled matmul at 4096 cubed, in tiles of 64 by 64 by 32."""
    with bundled.recorded("matmul") as context:
        (operation,) = context.recording.operations
        call = resized(operation.calls[0], dict.fromkeys(places(operation.calls[0]), 4096))
        examiner = Examiner(context.original)
        return examiner.profile(examiner.uses(operation, call)[0], {})


@pytest.mark.versions
def test_a_trace_counts_the_work_of_the_whole_grid(profile):
    (dot,) = profile.dots
    assert profile.programs * dot.runs * dot.m * dot.n * dot.k == 4096**3
    assert (dot.operand, dot.widened_from) == ("tf32", "fp16")
    a, b, c = profile.memory
    assert (a.run_bytes, b.run_bytes) == (
        64,
        128,
    ) and c.useful_bytes * profile.programs == 2 * 4096**2
    assert dict(a.distinct)[128] == 2 and dict(b.distinct)[128] == 64


def test_no_prediction_beats_the_roofline(profile):
    for name in catalogue.names():
        target = catalogue.named(name)
        peak = target.matrix_tflops.get("fp16", target.vector_tflops)
        assert cost.predict(profile, {}, target) > 2 * 4096**3 / peak / 1e6


def test_spills_tails_and_misfits_cost_time(profile):
    clean = CompileFacts("", registers=255, shared_bytes=200_000, pipelined=True)

    def time(facts=clean, **changes):
        return cost.predict(replace(profile, **changes), {}, H100, facts)

    assert time(replace(clean, spill_bytes=500)) > 1.5 * time()
    assert time(programs=133) > 1.5 * time(programs=132)
    assert time(replace(clean, problem="too big")) == math.inf
