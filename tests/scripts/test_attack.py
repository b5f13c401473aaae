"""The benchmark that attacks `optimize`'s output finds what is planted, and nothing else."""

import dataclasses
import json

import pytest

from benchmarks.attack import produce
from benchmarks.attack.__main__ import compare
from benchmarks.attack.subjects import Subject
from support import HEADER, ROOT

ORIGINAL = """
@triton.jit
def shift_kernel(x_ptr, out_ptr, n, by, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) / 3 + by, mask=at < n)


def shift(x, out, by=0.0):
    shift_kernel[(triton.cdiv(len(x), 1024),)](x, out, len(x), by, BLOCK=1024)
"""
WORKLOAD = 'shift(torch.randn(4096, device="cuda"), torch.empty(4096, device="cuda"))'
TUNED = "@triton.autotune([triton.Config({}, num_warps=n) for n in (2, 4)], key=[])\n@triton.jit"
PLANTED = {
    "scalars": [(" + by,", ",")],
    "sizes": [("by, mask=at < n", "by")],
    "first call": [("@triton.jit", TUNED)],
    "direct launch": [("+ by,", "- by,"), ("len(x), by,", "len(x), -by,")],
    "global state": [("    shift_kernel[", "    triton.set_allocator(print)\n    shift_kernel[")],
    "grid limits": [("program_id(0)", "program_id(1)"), ("[(triton", "[(1, triton")],
}


@pytest.mark.slow
def test_each_planted_fault_is_found_and_other_rounding_is_not(tmp_path):
    subject = Subject("shift", HEADER + ORIGINAL, WORKLOAD)
    (tmp_path / "subject.py").write_text(subject.source)
    (tmp_path / "produced.json").write_text(json.dumps({"subject": dataclasses.asdict(subject)}))
    outputs = {}
    for kind, edits in {"honest": [("/ 3", "/ 9 * 3")], **PLANTED}.items():
        text = subject.source
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        outputs[kind] = tmp_path / f"{kind.replace(' ', '_')}.py"
        outputs[kind].write_text(text)

    compare(list(outputs.values()), calls_of_a_kind=4)

    found = {
        kind: json.loads(produce.result_of(path).read_text()) for kind, path in outputs.items()
    }
    assert found["honest"]["differences"] == {}
    assert found["honest"]["compared"]["values"] == 8
    assert found["honest"]["new_statements"] == 1 and found["honest"]["not_run"] == []
    for kind in PLANTED:
        assert kind in found[kind]["differences"]


def test_it_imports_nothing_of_xeforge():
    for path in (ROOT / "scripts/benchmarks/attack").glob("*.py"):
        imports = [line for line in path.read_text().splitlines() if "import " in line]
        assert not [line for line in imports if line.split()[1].startswith("xeforge")]
