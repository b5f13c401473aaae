"""A file as others would have saved it gets the edits that the plain one gets."""

import ast
import functools
import re
import subprocess
import textwrap

import pytest

import saved_forms as forms
from support import HEADER, PATTERNS, SCALE, command_line, write
from xeforge._driver import examples

SOURCE = HEADER + SCALE.replace("empty_like(x)", 'empty(x.shape, device="cuda")')
RUN = 'scale(torch.ones(1 << 20, device="cuda"))\n'
OPTIONS = ["--target", "max1550", "--device", "interpreter", "--stages", "port,tune"]


def optimized(folder, name, *options):
    env = {"XEFORGE_TOOLCHAIN": str(folder.parent / "nothing")}
    done = command_line(folder, "optimize", name, *OPTIONS, *options, env=env)
    assert done.status == 0, done.err
    return done


def meaning(text):
    """Without the imports, which each form spells in its own way."""
    body = ast.parse(text).body
    return [ast.unparse(each) for each in body if not isinstance(each, ast.Import | ast.ImportFrom)]


def settings(text):
    return re.findall(r"Config(\(.*\)),", text)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plain") / "k.py").write_text(SOURCE + RUN)
    optimized(path.parent, "k.py", "--write")
    assert " = triton.autotune(" in path.read_text() and "device=x.device" in path.read_text()
    return path.read_text()


@pytest.mark.parametrize(
    ("changes", "encoding"),
    [
        ((forms.in_if, forms.language_as_t, forms.comments, forms.tabs, forms.crlf), "utf-8-sig"),
        ((forms.in_class, forms.jit_arguments, forms.comments, forms.coding_line), "latin-1"),
        ((forms.in_function, forms.from_imports, forms.two_spaces, forms.no_last_newline), "utf-8"),
    ],
    ids=["if", "class", "function"],
)
def test_the_result_is_the_same_and_is_saved_the_same(tmp_path, plain, changes, encoding):
    def saved(text):
        return functools.reduce(lambda text, change: change(text), changes, text)

    (path := tmp_path / "my kernel.py").write_bytes(
        (before := saved(SOURCE + RUN)).encode(encoding)
    )
    optimized(tmp_path, path.name, "--write")
    after = path.read_bytes().decode(encoding)
    assert path.read_bytes() == after.encode(encoding)
    assert settings(after) == settings(plain) and len(settings(after)) > 1
    assert "tune_scale_kernel(" in after and "device=x.device" in after
    assert forms.style(after) == forms.style(before)


def test_a_module_with_relative_imports_gets_a_patch_that_applies(tmp_path, plain):
    write(tmp_path / "my src/ops/__init__.py")
    write(tmp_path / "my src/ops/sizes.py", "LENGTH = 1 << 20\n")
    own = "from .sizes import LENGTH\n", RUN.replace("1 << 20", "LENGTH")
    (path := tmp_path / "my src/ops/k.py").write_text(SOURCE + "".join(own))
    patch = optimized(tmp_path, "my src/ops/k.py").out
    subprocess.run(["git", "apply"], cwd=tmp_path, input=patch, text=True, check=True)
    assert path.read_text() == plain.replace(RUN, "".join(own))


def test_a_kernel_that_its_launcher_defines_gets_no_autotuner(tmp_path):
    kernel, launcher = SCALE.split("def scale(x):\n")
    write(tmp_path / "k.py", f"def scale(x):{textwrap.indent(kernel, '    ')}{launcher}", RUN)
    patch = optimized(tmp_path, "k.py").out
    assert "config = dict(BLOCK=" in patch and "autotune" not in patch


@pytest.mark.parametrize("form", [forms.in_if, forms.in_class, forms.in_function])
def test_a_rule_that_edits_the_launcher_finds_it(form):
    pattern = PATTERNS["program-lanes"]
    before, after = (
        form(examples.source_of(s, pattern.run)) for s in (pattern.before, pattern.after)
    )
    with examples.recorded(pattern, before) as example:
        assert meaning(example.proposal(before).text) == meaning(after)
