"""An output path replaces only a file of its own kind, and new files follow the umask."""

import os
from pathlib import Path

import pytest

import xeforge
from support import HEADER, SCALE, command_line, write
from xeforge._core.errors import InputError
from xeforge._edit import outputs
from xeforge._store import layouts

RUN = 'scale(torch.ones(1 << 18, device="cuda"))\n'
H100 = ("--target", "h100")
FILES = {
    "other.py": HEADER + SCALE,
    "__init__.py": "",
    "launcher": HEADER,
    "config.json": '{"format": 1, "hidden_size": 4096}',
    "index.html": "<!doctype html><title>Mine</title>",
    "notes.txt": "Mine.",
    "report.json": '{"format": 1, "operations": []}',
    "bundle.json": layouts.seal({"results": [], "patches": []}, 1).decode(),
}
COMMANDS = {
    ("export",): ["bundle.json"],
    ("export", "-o"): ["bundle.json"],
    ("optimize", "--json"): ["report.json"],
    ("optimize", "k.py", "--json"): ["report.json"],
    ("optimize", "k.py", "--html"): [],
    ("optimize", "k.py", "-o"): ["other.py", "__init__.py", "launcher"],
    ("explain", "k.py", "--json"): ["report.json"],
    ("explain", "k.py", "--html"): [],
    ("verify", "k.py", "k.py", "--json"): ["report.json"],
    ("port", ".", "--json"): ["report.json"],
    ("port", ".", "--html"): [],
    ("doctor", "--json"): ["report.json"],
    ("patterns", "list", "--json"): ["report.json"],
    ("patterns", "check", "--json"): ["report.json"],
    ("corpus", "--export"): [],
}
"""Each with the files that are of its kind."""


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_no_output_replaces_a_file_of_another_kind(tmp_path, command):
    write(tmp_path / "k.py", SCALE, RUN)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.json").symlink_to("notes.txt")
    for name in [*FILES.keys() - COMMANDS[command], "link.json"]:
        done = command_line(tmp_path, *command, name)
        assert done.status == 2 and f"would overwrite {name}" in done.err
    assert {name: (tmp_path / name).read_text() for name in FILES} == FILES


def test_neither_the_workload_nor_a_new_python_file_gets_an_output(tmp_path):
    write(tmp_path / "k.py", SCALE)
    text = write(tmp_path / "train.py", "import k").read_text()
    done = command_line(tmp_path, "optimize", "k.py", "-o", "train.py", "--", "python", "train.py")
    assert done.status == 2 and (tmp_path / "train.py").read_text() == text
    assert command_line(tmp_path, "patterns", "list", "--json", "new.py").status == 2
    with pytest.raises(InputError, match="not a bundle"):
        xeforge.Bundle().save(tmp_path / "train.py")


def test_a_file_that_the_workload_makes_meanwhile_is_not_replaced(tmp_path):
    outputs.REPORT.check(path := tmp_path / "results.json")
    path.write_text('{"loss": 0.1}')
    with pytest.raises(InputError, match="not a JSON report"):
        outputs.REPORT.write(path, b"{}")


def test_a_bundle_replaces_an_earlier_one_even_if_that_was_cut_short(tmp_path):
    (path := tmp_path / "bundle.json").write_text(FILES["bundle.json"][:30])
    xeforge.Bundle().save(path)
    assert "sha256" in path.read_text()


@pytest.fixture
def umask():
    yield os.umask
    os.umask(0o022)


def test_write_keeps_hard_links_and_every_new_file_follows_the_umask(tmp_path, umask):
    source = write(tmp_path / "k.py", SCALE, RUN)
    (tmp_path / "other.py").hardlink_to(source)
    before, env = source.read_text(), {"XEFORGE_HOME": str(tmp_path / "home")}
    umask(0o077)
    optimize = ("optimize", "k.py", *H100, "--json", "r.json", "--html", "r.html")
    for more in (["--stages", "port", "-o", "out.py"], ["--stages", "tune", "--write"]):
        assert command_line(tmp_path, *optimize, *more, env=env).status == 0
        assert command_line(tmp_path, "corpus", "--export", "all.jsonl", env=env).status == 0
    assert command_line(tmp_path, "corpus", "--export", "all.jsonl", env=env).status == 0
    assert source.samefile(tmp_path / "other.py") and source.read_text() != before
    made = [path for path in tmp_path.rglob("*") if not path.samefile(source)]
    assert len(made) > 8 and [path for path in made if path.stat().st_mode & 0o077] == []
    umask(0o002)
    command_line(tmp_path, "patterns", "list", "--json", "shared.json")
    assert Path(tmp_path, "shared.json").stat().st_mode & 0o777 == 0o664
