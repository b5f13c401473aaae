"""A quick, seeded part of `scripts/bench verifier`."""

import pytest

from benchmarks import bundled, verifier
from benchmarks.equivalents import EQUIVALENT
from benchmarks.mutants import mutants
from support import sampled


@pytest.mark.parametrize("kernel", sampled(bundled.ROUND_SIZES, "matmul", "softmax", "transpose"))
def test_sampled_mutants_are_rejected_and_rewrites_accepted(kernel):
    results = verifier.score(kernel, sample=6)
    assert len(results) >= 7 and [result for result in results if result.is_error] == []


def test_every_excuse_is_for_a_mutant_that_exists():
    labels = {m.label for path in bundled.KERNELS.glob("*.py") for m in mutants(path.read_text())}
    assert len(labels) >= 200 and set(EQUIVALENT) <= labels
