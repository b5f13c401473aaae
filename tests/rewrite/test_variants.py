"""Each rule fires on a case that is written otherwise than its example, and the result is right."""

from dataclasses import replace
from pathlib import Path

import pytest

from support import PATTERNS, sampled
from xeforge._core.verdicts import Tolerance
from xeforge._driver import examples

VARIANTS = {
    "projection": [
        *("tf32-dot", "bf16-dot", "fp16-dot", "fp8-dot", "int8-dot", "int8-weights"),
        *("split-k", "persistent-tiles"),
    ],
    "scores": ["exp2", "reciprocal"],
    "three_passes": ["online-softmax", "hoist-loads", "reciprocal", "unmasked-tiles"],
    "moments": [
        *("rsqrt", "needless-fp64", "needless-cast"),
        *("repeated-loads", "relaxed-atomics", "wide-loads"),
    ],
    "dense_layer": ["fuse-kernels", "hoist-scales", "unmasked-tiles", "tma-descriptors"],
    "residual": ["fuse-torch-ops", "program-lanes"],
    "by_element": ["block-loads", "swapped-indices"],
    "long_rows": ["wide-offsets"],
}
ELSEWHERE = {"dot-upcast", "grouped-order", "tile-descriptors"}
"""Their variants are in the files beside this one, as are those of the `port` stage."""


def test_every_rule_has_a_variant():
    rules = {n for n, p in PATTERNS.items() if p.kind in ("rule", "template") and p.stage != "port"}
    assert rules == {name for names in VARIANTS.values() for name in names} | ELSEWHERE


@pytest.mark.parametrize("file", sampled(VARIANTS, "scores", "residual"))
def test_a_variant_is_rewritten_and_verified(file):
    text = (Path(__file__).with_name("variants") / f"{file}.py").read_text()
    problems = {}
    with examples.recorded(PATTERNS[VARIANTS[file][0]], text) as example:
        for pattern in map(PATTERNS.get, VARIANTS[file]):
            example.pattern = pattern
            example.context = replace(example.context, patterns=[pattern])
            for verifier in example.workspace.operations.verifiers:
                verifier.tolerance = Tolerance(pattern.precision)
            proposal = example.proposal(text)
            if problem := "no edit" if proposal.text == text else example.rejection(proposal):
                problems[pattern.name] = problem
    assert problems == {}
