"""The files that are optimized: the bundled kernels, the patterns' examples and TritonBench."""

from __future__ import annotations

import ast
import re
import subprocess
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TRITONBENCH_COMMIT = "603e28a"
OPERATORS = {
    "sin_computation": 5,
    "relu_triton_kernel": 14,
    "vector_addition": 12,
    "triton_mul2": 9,
    "kldiv_compute": 13,
    "cosine_compute": 13,
    "reversed_cumsum_scalar": 9,
    "f8_conversion_utils": 24,
    "matmul_kernel": 5,
    "mean_reduction": 9,
    "swiglu_fwd": 14,
    "chunk_cumsum_vector": 4,
    "reversed_cumsum": 7,
    "logsumexp_fwd": 0,
    "fused_activation": 13,
    "softmax_triton2": 6,
    "rmsnorm_fused_llama": 9,
    "flash_decode2_llama": 0,
    "flash_decode2_phi": 11,
    "softmax_reducev": 3,
    "chunk_gla_simple": 6,
    "matmul_leakyrelu": 10,
    "bgmv_shrink_kernel": 5,
    "matmul_triton2": 16,
    "matmul_leakyrelu_fp8": 13,
    "token_attn_mistral": 10,
    "dequantize_matmul": 15,
    "uniform_sampling": 14,
    "chunk_delta_fwd": 6,
    "rope_backward_transform": 5,
    "fused_rwkv6_kernel": 3,
    "matmul_triton_autotune": 14,
    "rope_embedding": 5,
    "triton_matmul": 13,
    "kldiv_ops": 10,
    "chunk_bwd_dqkg": 12,
    "cache_transform_triton": 16,
    "attention_forward_triton": 0,
    "fast_rope_embedding": 4,
    "attention_kernel_aligned": 10,
}
"""Each operator, and the first input of its workload that took 100 us or more on an A100.

docs/benchmarks.md gives the rule by which they were chosen.
"""

_HEADER = "import torch\nimport triton\nimport triton.language as tl\n\n"
_TARGETS = {"cuda": "h100", "xpu": "max1550"}
_ONE_INPUT = """
import builtins


def range(*bounds):
    \"\"\"Makes the loop over sizes take one of them.\"\"\"
    return [builtins.range(*bounds)[int(sys.argv[1])]]


metrics = performance_metrics()
metrics.get_input_tensors()
metrics.call_op(metrics.to_cuda(metrics.input_tensors[0]))
"""
_METRICS = """class Performance_Metrics:
    def __init__(self, name, dtype=None, **options):
        self.dtype, self.input_tensors = dtype, []
"""


@dataclass(frozen=True)
class Subject:
    """A file, with the workload and the options under which it is optimized."""

    name: str
    source: str
    workload: str
    """A script that imports the file as `subject`."""
    arguments: tuple[str, ...] = ()
    target: str = "h100"
    stages: str = ""
    precision: str = ""
    test: str = ""
    """A script with more calls, which `optimize` never sees."""
    rewrite: str = ""
    """What a pattern makes of its example, whether or not that pays."""


def kernels(tree: Path) -> Iterator[Subject]:
    for path in sorted((tree / "kernels").glob("*.py")):
        workload = f"import subject\n\nsubject.{path.stem}(*subject.make_inputs())\n"
        yield Subject(f"kernel/{path.stem}", path.read_text(), workload)


def examples(tree: Path) -> Iterator[Subject]:
    for path in sorted((tree / "patterns").glob("*.toml")):
        pattern = tomllib.loads(path.read_text())
        is_rule = "rule" in pattern and pattern.get("scope") != "launcher"
        is_automatic = is_rule or any("replace" in form for form in pattern.get("forms", ()))
        yield Subject(
            f"pattern/{path.stem}",
            _HEADER + pattern["before"],
            "from subject import *\n\n" + pattern["run"],
            target=pattern.get("example_target", _TARGETS[pattern["targets"][0]]),
            stages=pattern["stage"],
            precision=pattern.get("precision", "fp32" if pattern.get("loses_precision") else ""),
            rewrite=_HEADER + pattern["after"] if is_automatic else "",
        )


def operators(clone: Path) -> Iterator[Subject]:
    """Reads the listed operators from git's objects, so the clone needs no checkout."""

    def read(path: str) -> str:
        command = ["git", "-C", str(clone), "show", f"{TRITONBENCH_COMMIT}:{path}"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    for name, position in OPERATORS.items():
        source, test = re.split(r"(?m)^#{30,}$", read(f"data/TritonBench_G_v1/{name}.py"))
        script = read(f"performance_metrics/perf_G/golden_metrics/{name}_perf.py")
        script = re.sub(r"from TritonBench_v1\.\w+", "from subject", script)
        script = re.sub(r"from performance_utils .*\n", _METRICS, script)
        statements = [each for each in ast.parse(script).body if not isinstance(each, ast.If)]
        workload = "\n".join(map(ast.unparse, statements)) + _ONE_INPUT
        yield Subject(f"tritonbench/{name}", source, workload, (str(position),), test=test)
