"""The pattern library through the commands."""

import subprocess
import sys

import pytest

from scripted import KERNEL, LAUNCHER, SOURCE, SQUARED
from support import PATTERNS, write, xeforge
from xeforge._driver.examples import source_of

H100 = ["--target", "h100", "--device", "interpreter"]
COMMAND = [sys.executable, "-m", "xeforge", "patterns"]
OWN = '''
title = "Square without a logarithm"
stage = "algorithmic"
targets = ["cuda"]
finding = "slow-square"
message = "`$x` is squared by way of its logarithm"
why = "A product is one instruction."
limits = "A negative base gave NaN before."
before = """{before}"""
after = """{after}"""
run = 'spread(torch.randn(3000, device="cuda"))'

[[forms]]
match = "tl.exp(2 * tl.log($x))"
when = ["is_float($x)"]
replace = "$x * $x"
'''


def example(folder, name, *changes):
    text = source_of(PATTERNS[name].before, PATTERNS[name].run)
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "k.py").write_text(text)


def step(done, name):
    return next(s for op in done.report["operations"] for s in op["steps"] if s["name"] == name)


def test_a_users_template_is_listed_shown_checked_and_applied(tmp_path):
    kernel = KERNEL.replace('"""', "'''")
    before, after = (f"{k}\n\n{LAUNCHER}" for k in (kernel, SQUARED.replace('"""', "'''")))
    (folder := tmp_path / "mine").mkdir()
    (folder / "square.toml").write_text(OWN.format(before=before, after=after))
    (folder / "wrong.toml").write_text(OWN.format(before=before, after=before))
    listed = xeforge(tmp_path, "patterns", "list", "--patterns", "mine")
    assert len(listed.report["patterns"]) == len(PATTERNS) + 2 and "(your own)" in listed.out
    checked = xeforge(tmp_path, "patterns", "check", "mine")
    failed = {
        (each["section"], each["name"]) for each in checked.report["checks"] if not each["ok"]
    }
    assert checked.status == 1 and failed == {("wrong", "rewrite")}

    (folder / "wrong.toml").unlink()
    (tmp_path / "pyproject.toml").write_text('[tool.xeforge]\npatterns = "mine"\n')
    shown = subprocess.check_output([*COMMAND, "show", "square"], cwd=tmp_path, text=True)
    assert "tl.exp(2 * tl.log($x))  ->  $x * $x" in shown
    write(tmp_path / "k.py", SOURCE.replace("2.0 * tl.log(distance)", "tl.log(distance) * 2"))
    (folder / "exp2.toml").write_text(OWN.format(before=before, after=after))
    done = xeforge(tmp_path, "optimize", "k.py", *H100, "--stages", "algorithmic")
    assert "+        total += distance * distance" in done.out


def test_an_unknown_pattern_names_the_nearest():
    done = subprocess.run([*COMMAND, "show", "split_k"], capture_output=True, text=True)
    assert done.returncode == 2 and "Did you mean split-k?" in done.stderr


@pytest.mark.parametrize(
    ("name", "stage", "changes", "written"),
    [
        pytest.param(
            "split-k", "persistent", [("4096", "32768")], "SPLITS=splits", marks=pytest.mark.slow
        ),
        ("fuse-torch-ops", "fusion", [("(48,", "(1 << 20,")], "-    return torch.relu"),
    ],
)
def test_a_rewrite_that_pays_is_kept_with_its_gain(tmp_path, name, stage, changes, written):
    example(tmp_path, name, *changes)
    done = xeforge(tmp_path, "optimize", "k.py", *H100, "--stages", stage)
    assert step(done, name)["kept"] and step(done, name)["reason"].startswith("predicted")
    assert written in done.out


def test_quantization_waits_for_leave_and_reports_its_error(tmp_path):
    example(tmp_path, "bf16-dot")
    options = ["optimize", "k.py", *H100, "--stages", "dtype"]
    assert xeforge(tmp_path, *options).report["operations"][0]["steps"] == []
    allowed = xeforge(tmp_path, *options, "--precision", "bf16", "--max-error", "0.1")
    assert "where --max-error is 0.1" in step(allowed, "bf16-dot")["reason"]
    strict = xeforge(tmp_path, *options, "--precision", "bf16", "--max-error", "1e-5")
    assert (
        step(strict, "bf16-dot")["reason"].startswith("rejected") and "bfloat16" not in strict.out
    )
