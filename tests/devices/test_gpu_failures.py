"""A failure on the GPU is never given as a result."""

import json
import math
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from simulated import RUN, Machine
from support import ROOT, SCALE, write, xeforge
from xeforge._core.errors import DoesNotFit, Unmeasured, WorkerError
from xeforge._core.results import Result
from xeforge._perf.speed import SpeedComparator
from xeforge._runtime import result_cache
from xeforge._store import results

DECORATED = """
import sys, time, warnings, xeforge
from xeforge._runtime import result_cache

tuned = xeforge.optimize(stages="tune", budget=60)(scale)
x = torch.ones(20_000, device="cuda")

def call():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", xeforge.TuningWarning)
        assert (tuned(x) == 2).all()
    print([str(each.message) for each in caught if each.category is xeforge.TuningWarning])

call()
"""


def log_of(done):
    return Path(re.search(r"\S+workers\.log", done.err)[0]).read_text()


def test_a_worker_that_cannot_start_ends_the_run(tmp_path):
    done = Machine(tmp_path, broken="init").optimize(SCALE, RUN)
    assert done.status == 2 and not done.out and "no improvement" not in done.err
    assert "error: a worker cannot start on the cuda device: RuntimeError: GPU error" in done.err
    assert "Traceback" in log_of(done) and "busy or unavailable" in log_of(done)


def test_a_file_that_a_worker_cannot_import_is_a_failure(tmp_path):
    only_as_script = "SIZE = {'__main__': 32}[__name__]\n"
    write(tmp_path / "k.py", only_as_script, SCALE.replace("32", "SIZE"), RUN)
    done = xeforge(tmp_path, "optimize", "k.py", "--target", "h100")
    assert done.status == 2 and "a worker cannot start, since k.py fails to import" in done.err


@pytest.mark.parametrize("command", ["optimize", pytest.param("explain", marks=pytest.mark.slow)])
def test_an_original_that_cannot_be_timed_is_a_failure(tmp_path, command):
    write(tmp_path / "k.py", SCALE, RUN)
    done = Machine(tmp_path, broken="events").xeforge(command, "k.py")
    assert done.status == 2 and "+++" not in done.out and "no improvement" not in done.err
    assert re.search("cannot be timed.*event profiling is not supported", done.report["failure"])
    assert "event profiling" in log_of(done)


@pytest.mark.slow
def test_a_port_goes_on_past_a_failure_but_keeps_nothing_of_it_to_resume(tmp_path):
    write(tmp_path / "pkg/k.py", SCALE, RUN)
    arguments = ("port", "pkg", "--stages", "tune")
    done = Machine(tmp_path, broken="events").xeforge(*arguments, workload=["python", "pkg/k.py"])
    assert done.status == 2 and "cannot be timed" in done.report["failure"] and not done.out
    done = Machine(tmp_path).xeforge(*arguments, workload=["python", "pkg/k.py"])
    assert done.status == 0 and done.operation("scale")["speedup"] > 1.5


@pytest.mark.slow
def test_trials_that_all_fail_are_a_failure_and_are_made_again(tmp_path):
    done = Machine(tmp_path, broken="new configs").optimize(SCALE, RUN)
    assert done.status == 2 and "no improvement" not in done.err and "none of" not in done.err
    assert re.search("error: every trial of scale_kernel failed: .*launch failure", done.err)
    operation = Machine(tmp_path).optimize(SCALE, RUN).operation("scale")
    assert operation["searches"]["scale_kernel"]["resumed"] == 0 and operation["speedup"] > 1.5


@pytest.mark.cold
def test_verbose_logs_each_job_and_keeps_the_logs(tmp_path):
    write(tmp_path / "k.py", SCALE, RUN)
    env = {"XEFORGE_HOME": str(tmp_path / "home")}
    done = xeforge(tmp_path, "explain", "k.py", "--target", "h100", "--verbose", env=env)
    assert re.search(r"xeforge\.\S+: survey on interpreter \d took [\d.]+ s", done.err)
    assert len(list(tmp_path.glob("home/logs/*/workers.log"))) == 1


@pytest.mark.slow
def test_the_decorator_warns_and_the_next_program_tries_again(tmp_path):
    done = Machine(tmp_path, broken="events").python(SCALE, DECORATED)
    assert re.search("the original scale runs, since tuning failed: .*cannot be timed", done.stdout)
    done = Machine(tmp_path).python(SCALE, DECORATED)
    assert done.stdout == "[]\n" and float(re.search(r"([\d.]+)x, measured", done.stderr)[1]) > 1.5


@pytest.mark.slow
def test_the_decorator_waits_for_room_beside_a_loaded_model(tmp_path):
    model = 'model = torch.empty(2 << 30, dtype=torch.int8, device="cuda")\n'
    later = """
    print("freed", file=sys.stderr)
    del model
    call()
    print("an hour on", file=sys.stderr)
    now = time.time
    time.time = lambda: now() + 3601
    call(), call()
    """
    machine = Machine(tmp_path, free=[3 << 30])
    done = machine.python(SCALE, model, DECORATED, later)
    assert re.search(r"tuning failed: the GPU has 62\d MiB free, and 1,7\d\d MiB", done.stdout)
    assert done.stderr.index("an hour on") < done.stderr.index("xeforge: tuning scale")
    assert "x, measured on NVIDIA" in done.stderr


@pytest.mark.slow
def test_a_gpu_with_no_room_for_a_call_is_named_as_the_cause(tmp_path):
    done = Machine(tmp_path, free=[500 << 20]).optimize(SCALE, RUN)
    assert done.status == 2 and re.search(r"error: .*the GPU has \d+ MiB free, and 256", done.err)


def test_a_candidate_does_not_beat_an_original_that_failed():
    def side(answer):
        def measure_call(*_):
            if isinstance(answer, Exception):
                raise answer
            return answer

        return SimpleNamespace(
            measure_call=measure_call, unmeasured=lambda what, cause: Unmeasured(f"{what}: {cause}")
        )

    def compare(before, after):
        operation = SimpleNamespace(name="op", calls=[SimpleNamespace(count=1)])
        return SpeedComparator("cuda").compare(side(before), side(after), [operation])

    with pytest.raises(Unmeasured, match="op cannot be timed: it crashed"):
        compare(WorkerError("it crashed"), 5.0)
    fitting = compare(DoesNotFit("shared memory"), 5.0)
    assert fitting.wins and fitting.times["op"] == (math.inf, 5.0)
    failing = compare(5.0, WorkerError("it crashed"))
    assert not failing.wins and failing.reason == "it cannot be timed: it crashed"


def test_a_stored_result_from_workers_that_never_started_counts_as_a_failure():
    fixture = next(ROOT.glob("tests/runtime/formats/1/results/*.json"))
    stored = json.loads(fixture.read_text())
    fields = {name: stored[name] for name in stored if name in Result.__annotations__}
    reason = "the original stays: none of 20 configs is measured to beat the original by 2%"
    fields |= {"text": "", "basis": "measured", "reason": reason}
    result = results.decode(fields)
    assert result_cache.retry_time(result) < time.time() and result.failed_at
    assert not results.decode(fields | {"original_us": 50.0}).failed_at


@pytest.mark.slow
def test_verify_cannot_tell_if_the_original_fails_on_the_gpu_in_a_replay(tmp_path):
    needs = "    assert READY or IS_STAND_IN()\n    out ="
    start = """
    READY = []
    IS_STAND_IN = lambda: torch.cuda.Event.__module__ != "torch.cuda.streams"

    def main():
        READY.append(1)
        scale(torch.ones(2000, device="cuda"))

    main()
    """
    write(tmp_path / "k.py", SCALE.replace("    out =", needs), start)
    done = Machine(tmp_path).xeforge("verify", "k.py", "k.py")
    assert done.status == 2 and "the original fails when it is replayed on the GPU" in done.err
