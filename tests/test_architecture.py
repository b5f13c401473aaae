"""Keeps vendors' names, and tests for a vendor, inside `xeforge/_backends/`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from xeforge._backends import BACKENDS, DEVICES, GPUS, backend_for, catalogue
from xeforge._backends.cpu.target import cpu_target

PACKAGE = Path(__file__).parents[1] / "xeforge"
VENDOR_WORDS = re.compile(r"nvidia|intel(?!l)|cuda|xpu|grf|ocloc|nsight|unitrace", re.IGNORECASE)
VENDOR_FIELDS = {"sub_groups", "architectures", "arch"}
"""Fields of a `Target` that only its backend can interpret."""
EXCEPTIONS = {
    "the porting rules read the user's `torch.cuda`, and write `torch.xpu` beside it": (
        "_passes/rules/port_host.py",
        "_passes/rules/port_kernels.py",
        "_passes/unverified.py",
    ),
    "the sandbox lists the drivers' folders and sockets in full, so that it can be reviewed": (
        "_isolation/network.py",
        "_worker/isolation.py",
    ),
}


def _mentions(source):
    """The vendors' names in a module's code. Comments and docstrings may give examples."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr in VENDOR_FIELDS:
            yield node.lineno, node.attr
        if isinstance(node, ast.Constant) and node in docstrings:
            continue
        for _, value in ast.iter_fields(node):
            if isinstance(value, str) and VENDOR_WORDS.search(value):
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
    assert len(BACKENDS) == len(folders) and DEVICES == ("cuda", "xpu", "opencl", "interpreter")
    for family, backend in GPUS.items():
        target = catalogue.named(backend.default_target)
        assert target.family == family and type(backend_for(target)) is backend
    assert type(backend_for(cpu_target())) is BACKENDS["opencl"]


def test_the_backends_import_neither_torch_nor_triton():
    program = (
        "import sys; from xeforge._backends import GPUS, backend_for, catalogue\n"
        "for name in catalogue.names(): backend_for(catalogue.named(name)).prompt_facts()\n"
        "for backend in GPUS.values(): backend.profiler()\n"
        "assert not {'torch', 'triton'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
