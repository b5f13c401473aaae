import itertools
import math
from dataclasses import fields, replace

import numpy as np
import pytest

from benchmarks import bundled, tables
from xeforge._backends import backend_for, catalogue
from xeforge._backends.base import LaunchEvidence
from xeforge._core.evidence import CompileFacts
from xeforge._execution.workload.resize import places, resized
from xeforge._perf import constants, cost, ranking
from xeforge._perf.launch_analyzer import LaunchAnalyzer
from xeforge._perf.work import traced

H100 = catalogue.named("h100")


@pytest.fixture(scope="module")
def profile():
    """The bundled matmul at 4096 cubed, in tiles of 64 by 64 by 32."""
    with bundled.recorded("matmul") as context:
        (operation,) = context.recording.operations
        call = resized(operation.calls[0], dict.fromkeys(places(operation.calls[0]), 4096))
        examiner = LaunchAnalyzer(context.original)
        return examiner.profile(examiner.uses(operation, call)[0], {})


@pytest.mark.versions
def test_a_trace_counts_the_work_of_the_whole_grid(profile):
    (dot,) = profile.dots
    assert profile.programs * dot.runs * dot.m * dot.n * dot.k == 4096**3
    assert (dot.operand, dot.widened_from) == ("tf32", "fp16")
    a, b, c = profile.memory
    assert (a.run_bytes, b.run_bytes) == (64, 128) and (a.across, b.across) == (False, True)
    assert c.useful_bytes * profile.programs == 2 * 4096**2 and a.aligned
    assert dict(a.distinct)[128] == 2 and dict(b.distinct)[128] == 64


def test_no_prediction_beats_the_roofline(profile):
    work = traced(profile)
    for target in map(catalogue.named, catalogue.names()):
        peak = target.matrix_tflops.get("tf32", target.vector_tflops)
        (time,) = cost.predict(work, backend_for(target).estimate_resources(work, [{}]), target)
        assert 2 * 4096**3 / peak / 1e6 < time < math.inf


def test_spills_tails_and_misfits_cost_time(profile):
    clean = CompileFacts("", registers=255, shared_bytes=200_000, pipelined=True)

    def time(facts=clean, **changes):
        work = traced(replace(profile, **changes))
        return cost.predict(work, backend_for(H100).compiled_resources(work, {}, facts), H100)[0]

    assert time(replace(clean, spill_bytes=1000)) > 1.3 * time()
    assert time(programs=133) > 1.5 * time(programs=132)
    assert time(replace(clean, problem="too big")) == math.inf


@pytest.mark.parametrize("name", tables.MATMULS)
@pytest.mark.parametrize("sizes", [(2048, 4096, 1024), (40, 3000, 520)])
def test_a_few_traces_scale_to_what_a_trace_of_each_config_gives(name, sizes):
    settings = list(itertools.product((16, 64, 128), (16, 32, 128), (16, 64), [4], [3]))
    strides = (sizes[2], 1, sizes[1], 1)
    problem = tables.Problem(sizes, strides, "float16", False, settings, np.ones(1))
    with tables.matmul(name, "a100") as matmul:
        use, configs = matmul.use(problem), matmul.configs(problem)
        assert len(list(ranking.works(matmul.examiner, use, configs))) == 1
        rough = ranking.rough(matmul.examiner, use, configs).microseconds
        exact = [matmul.examiner.predict(use, config, compiled=False) for config in configs]
    assert rough == pytest.approx(exact, rel=0.15)


def test_every_fitted_constant_is_within_its_bounds():
    for field in (field for field in fields(constants.FITTED) if field.metadata):
        least, most = field.metadata["bounds"]
        assert least <= getattr(constants.FITTED, field.name) <= most
        assert f"\n{field.name} = " in constants.FILE.read_text()


def test_an_intel_gpu_with_block_loads_but_no_matrix_units_is_predicted(profile):
    target, work = replace(catalogue.named("b580"), matrix_tflops={}), traced(profile)
    assert (
        0
        < cost.predict(work, backend_for(target).estimate_resources(work, [{}]), target)[0]
        < math.inf
    )


def test_compute_capability_12_has_tma_but_no_warp_groups(profile):
    work, config = traced(profile), {"num_warps": 2}
    for arch, has_groups in ((90, True), (120, False)):
        target = replace(H100, arch=arch)
        backend = backend_for(target)
        assert work.suits_warp_groups(np.array([4]), target).all()
        assert backend.has_warp_groups == has_groups
        found = {
            each.id for each in backend.findings(LaunchEvidence("k", 1, config, profile, work))
        }
        assert "no-tma" in found and ("no-warp-groups" in found) == has_groups


def test_stages_take_no_shared_memory_without_asynchronous_copies(profile):
    configs = [{"num_stages": 2}, {"num_stages": 5}]
    used = backend_for(catalogue.named("t4")).estimate_resources(traced(profile), configs)
    assert not used.ahead.any() and used.shared_bytes[0] == used.shared_bytes[1]
