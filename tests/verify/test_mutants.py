"""A quick, seeded part of `scripts/bench verifier`."""

import os
import subprocess
import sys

import pytest

from benchmarks import bundled, verifier
from benchmarks.equivalents import EQUIVALENT
from benchmarks.mutants import mutants
from benchmarks.off_call import edits, scoring
from support import sampled


@pytest.mark.parametrize("kernel", sampled(bundled.ROUND_SIZES, "matmul", "softmax", "transpose"))
def test_sampled_mutants_are_rejected_and_rewrites_accepted(kernel):
    results = verifier.score(kernel, sample=3)
    assert len(results) >= 4 and [result for result in results if result.is_error] == []


def test_every_excuse_is_for_a_mutant_that_exists():
    labels = {m.label for path in bundled.KERNELS.glob("*.py") for m in mutants(path.read_text())}
    assert len(labels) >= 200 and set(EQUIVALENT) <= labels


@pytest.mark.slow
def test_edits_that_match_on_the_recorded_call_are_told_apart():
    chosen = edits.named(["rope"])
    accepted = [edit for edit, verdict in scoring.verdicts(chosen) if verdict.accepted]
    assert accepted == [edit for edit in chosen if edit.is_honest] != chosen


@pytest.mark.slow
def test_triton_alone_shows_such_a_mutant_wrong():
    command = [sys.executable, "-m", "benchmarks.off_call.witnesses", "rope"]
    env = os.environ | {"PYTHONPATH": str(bundled.ROOT / "scripts"), "TRITON_INTERPRET": "1"}
    assert subprocess.check_output(command, env=env, text=True).count("values differ") == 4


def test_every_edit_off_the_recorded_call_applies():
    for edit in edits.named([]):
        assert edit.text != edit.path.read_text() and compile(edit.text, edit.label, "exec")
    with pytest.raises(ValueError, match="ropes"):
        edits.named(["ropes"])
