"""Keeps vendors' names, and tests for a vendor, inside `xeforge/_backends/`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from xeforge._backends import BACKENDS, GPUS, backend_for, catalogue
from xeforge._core.settings import DEVICES

PACKAGE = Path(__file__).parents[1] / "xeforge"
VENDOR_WORDS = re.compile(r"nvidia|intel(?!l)|cuda|xpu|grf|ocloc|nsight|unitrace", re.IGNORECASE)
FOREIGN_NAMES = {"use_cuda_graph", "do_bench_cudagraph", "bench-xpu"}
"""Names that only sound like a vendor's: two in every Triton's API, and one of the spec format."""
HELP = ("help", "short_help", "metavar")
VENDOR_FIELDS = re.compile(r"target\.(arch|architectures|sub_groups|driver_facts)\b")
"""Fields of a `Target` that only its backend can interpret."""
EXCEPTIONS = {
    "the porting rules read the user's `torch.cuda`, and write `torch.xpu` beside it": (
        "_driver/port.py",
        "_passes/rules/porting.py",
        "_passes/unverified.py",
    ),
    "what may leave the sandbox, or be stored unblanked, is listed in full for review": (
        "_core/private.py",
        "_isolation/handles.py",
        "_worker/isolation.py",
    ),
    "the values of `--device` and the names of launch options are read before there is a target": (
        "_core/calls.py",
        "_core/settings.py",
    ),
}


def _mentions(source):
    """The vendors' names in a module's code. Comments, docstrings and `--help` may have them."""
    if not VENDOR_WORDS.search(source) and not VENDOR_FIELDS.search(source):
        return
    nodes = list(ast.walk(ast.parse(source)))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    prose |= {node.value for node in nodes if isinstance(node, ast.keyword) and node.arg in HELP}
    for node in nodes:
        if isinstance(node, ast.Attribute) and VENDOR_FIELDS.search(ast.unparse(node)):
            yield node.lineno, node.attr
        if isinstance(node, ast.Constant) and node in prose:
            continue
        for _, value in ast.iter_fields(node):
            if isinstance(value, str) and VENDOR_WORDS.search(value) and value not in FOREIGN_NAMES:
                yield node.lineno, value


def test_no_vendor_is_named_outside_the_backends():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith("_backends/") and (mentions := list(_mentions(path.read_text()))):
            found[name] = mentions
    excepted = {name for names in EXCEPTIONS.values() for name in names}
    assert {name: found[name] for name in found.keys() - excepted} == {}
    assert excepted - found.keys() == set(), "these exceptions are no longer needed"


@pytest.mark.parametrize(
    "line",
    [
        'if target.family == "xpu": pass',
        "is_new = target.arch >= 90",
        "torch.cuda.synchronize()",
        "from xeforge._backends.intel import ocloc",
        'message = f"on NVIDIA, {reason}"',
        "def run(on_intel): pass",
    ],
)
def test_the_check_sees_each_way_to_name_a_vendor(line):
    assert list(_mentions(line))


def test_each_folder_is_a_backend_with_targets():
    folders = {path.parent.name for path in PACKAGE.glob("_backends/*/__init__.py")}
    assert len(BACKENDS) == len(folders) and set(DEVICES) == {*BACKENDS, "interpreter"}
    for family, backend in GPUS.items():
        target = catalogue.named(backend.default_target)
        assert target.family == family and type(backend_for(target)) is backend
    assert type(backend_for(catalogue.cpu_target())) is BACKENDS["opencl"]


def test_the_backends_import_neither_torch_nor_triton():
    program = (
        "import sys; from xeforge._backends import GPUS, backend_for, catalogue\n"
        "for name in catalogue.names(): backend_for(catalogue.named(name)).prompt_facts()\n"
        "assert not {'numpy', 'xeforge._core.evidence'} & sys.modules.keys()\n"
        "for backend in GPUS.values(): backend.profiler()\n"
        "assert not {'torch', 'triton'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
