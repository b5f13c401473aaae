import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from xeforge._analysis.files import SourceFile
from xeforge._core.errors import InputError
from xeforge._store import commit, state

WRITER = """
import glob, sys
from xeforge._analysis.files import SourceFile
from xeforge._store import commit
commit.write_all([(SourceFile.read(p), "new = 1\\n") for p in sorted(glob.glob("*.py"))])
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("XEFORGE_HOME", str(tmp_path / "home"))
    paths = [tmp_path / f"m{number:03}.py" for number in range(300)]
    for path in paths:
        path.write_text("old = 1\n")
    return paths


def texts(paths):
    return {path.read_text() for path in paths}


@pytest.mark.parametrize("with_writer", [False, True])
def test_a_kill_in_the_middle_leaves_all_files_changed(files, with_writer):
    run = subprocess.Popen([sys.executable, "-c", WRITER], cwd=files[0].parent, process_group=0)
    while texts(files[:1]) == {"old = 1\n"} and run.poll() is None:
        time.sleep(0.0005)
    writers = psutil.Process(run.pid).children()
    os.killpg(run.pid, signal.SIGKILL)
    for writer in writers * with_writer:
        writer.kill()
    run.wait()
    while any(each.is_running() and each.status() != "zombie" for each in writers):
        time.sleep(0.01)
    if with_writer:
        commit.recover()
    assert texts(files) == {"new = 1\n"}
    assert not commit.recover()


@pytest.mark.parametrize("change", ["edited", "linked"])
def test_one_file_that_changed_meanwhile_stops_them_all(files, change):
    edits = [(SourceFile.read(path), "new = 1\n") for path in files[:3]]
    if change == "edited":
        files[2].write_text("mine = 1\n")
    else:
        files[2].unlink()
        files[2].symlink_to(files[9])
    with pytest.raises(InputError, match=r"m002\.py: it changed"):
        commit.write_all(edits)
    assert "new = 1\n" not in texts(files)


@pytest.mark.parametrize(
    "journal", ['{"format": 1, "files": [["m0', "[]", '{"format": 1, "files": [["a", "*", "*"]]}']
)
def test_a_damaged_journal_is_named_and_set_aside_and_the_write_goes_on(files, capsys, journal):
    (path := state.home() / "writing.json").write_text(journal)
    commit.write_all([(SourceFile.read(files[0]), "new = 1\n")])
    assert texts(files[:1]) == {"new = 1\n"} and str(path) in capsys.readouterr().err
    assert path.with_name("writing.json.damaged").read_text() == journal


def test_hard_links_are_kept_but_cannot_get_different_edits(files):
    files[1].unlink()
    files[1].hardlink_to(files[0])
    first, second = map(SourceFile.read, files[:2])
    with pytest.raises(InputError, match="hard links"):
        commit.write_all([(first, "new = 1\n"), (second, "new = 2\n")])
    assert texts(files[:2]) == {"old = 1\n"}
    commit.write_all([(first, "new = 1\n")])
    assert texts(files[:2]) == {"new = 1\n"} and files[0].samefile(files[1])
