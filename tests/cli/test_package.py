"""The package as pip installs it, away from the checkout."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import xeforge
from support import PATTERNS, ROOT, SCALE, command_line, write

RUN = 'scale(torch.ones(99, device="cuda"))\n'
HEAVY = {"numpy", "openai", "optuna", "scipy", "torch", "triton"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my site")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, ROOT]
    subprocess.run(pip, check=True)
    return folder


def installed(site, folder, *arguments, **env):
    command, env = [site / "bin/xeforge", *arguments], os.environ | env | {"PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True)


def test_it_optimizes_with_its_own_patterns_targets_and_templates(site, tmp_path):
    path = write(
        tmp_path / "k.py", SCALE.replace("empty_like(x)", 'empty(x.shape, device="cuda")'), RUN
    )
    options = ["--target", "b580", "--device", "interpreter", "--stages", "port"]
    options += ["--html", "r.html", "--write"]
    installed(site, tmp_path, "optimize", "k.py", *options, XEFORGE_TOOLCHAIN=str(tmp_path))
    assert "device=x.device" in path.read_text()
    assert "own-device" in (tmp_path / "r.html").read_text()
    assert len(list(site.glob("xeforge/_passes/patterns/*.toml"))) == len(PATTERNS)


def test_it_ships_its_types_and_licence_and_leaves_torch_and_triton_alone(site):
    (found,) = metadata.distributions(path=[str(site)])
    assert {"py.typed", "LICENSE"} <= {file.name for file in found.files}
    assert found.metadata["License-Expression"] == "Apache-2.0"
    needed = [found]
    for each in needed:
        for wanted in map(Requirement, each.requires or ()):
            if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
                assert "torch" not in wanted.name and "triton" not in wanted.name, each.name
                needed.append(metadata.distribution(wanted.name))
    assert len(needed) > 10


def test_help_and_version_import_nothing_heavy(site, tmp_path):
    assert installed(site, tmp_path, "--version").stdout == f"xeforge {xeforge.__version__}\n"
    done = installed(site, tmp_path, "optimize", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "[FILE] [-- COMMAND]" in done.stdout and "typer" in imported and not imported & HEAVY


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ver", ["verify"]),
        ("port --tar", ["--target"]),
        ("optimize --target max", ["max1100", "max1550"]),
        ("optimize --stages port,t", ["port,tiles", "port,tune"]),
    ],
)
def test_the_shell_completes_commands_options_and_values(tmp_path, typed, offered):
    env = {"COMP_WORDS": f"xeforge {typed}", "COMP_CWORD": str(len(typed.split()))}
    done = command_line(tmp_path, env=env | {"_XEFORGE_COMPLETE": "complete_bash"})
    assert done.out.split() == offered
