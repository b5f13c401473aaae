"""A full disk, a read-only folder, two runs at once and a kill lose nothing."""

import errno
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from support import SCALE, write, xeforge
from xeforge._analysis.files import SourceFile
from xeforge._core.errors import InputError
from xeforge._edit.writing import write_source
from xeforge._store import state
from xeforge._worker import child_process

BIG = 'scale(torch.ones(1 << 20, device="cuda"))\n'
OPTIMIZE = ["optimize", "k.py", "--target", "h100", "--device", "interpreter", "--stages", "tune"]


def full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_disk_that_is_nearly_full_ends_the_run(tmp_path, monkeypatch):
    before = write(tmp_path / "k.py", SCALE, BIG).read_bytes()
    disk = SimpleNamespace(f_blocks=99, f_bavail=1, f_bfree=1, f_frsize=4096, f_files=0)
    monkeypatch.setattr(os, "statvfs", lambda folder: disk)
    done = xeforge(tmp_path, *OPTIMIZE, "--write")
    assert done.status == 2 and "less than 16 MiB free" in done.err and "Make room" in done.err
    assert (tmp_path / "k.py").read_bytes() == before


def test_a_write_that_fails_keeps_the_file_and_the_diff(tmp_path, monkeypatch):
    before = write(tmp_path / "k.py", SCALE, BIG).read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    done = xeforge(tmp_path, *OPTIMIZE, "--write")
    assert done.status == 2 and "cannot write k.py: No space left" in done.err
    assert " = triton.autotune(" in done.out and (tmp_path / "k.py").read_bytes() == before
    assert os.listdir(tmp_path) == ["k.py"]


def test_a_read_only_folder_is_refused_at_once_and_holds_no_state(tmp_path, monkeypatch):
    """Root may write anywhere, so the folder is only said to be read-only."""
    write(tmp_path / "k.py", SCALE, BIG)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    done = xeforge(tmp_path, *OPTIMIZE, "--write")
    assert (done.status, done.err) == (2, "error: cannot write k.py: permission denied\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XEFORGE_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert state.home() == tmp_path / "cache/xeforge/state"


def test_of_many_writes_at_once_only_one_lands(tmp_path):
    source = SourceFile.read(write(tmp_path / "k.py", SCALE))
    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(write_source, source, f"x = {number}\n") for number in range(8)]
    (winner,) = [number for number, each in enumerate(writes) if not each.exception()]
    assert source.path.read_text() == f"x = {winner}\n"
    assert sum(isinstance(each.exception(), InputError) for each in writes) == 7


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("import time; time.sleep(600)", "within 2 s (XEFORGE_WORKLOAD_TIMEOUT sets the limit)"),
        ("import time; x = b'x' * (300 << 20); time.sleep(600)", "of memory"),
    ],
    ids=["time", "memory"],
)
def test_a_workload_past_a_limit_is_stopped(tmp_path, monkeypatch, program, said):
    write(tmp_path / "k.py", SCALE)
    monkeypatch.setattr(child_process, "memory_limit", lambda: 200 << 20)
    env = {"XEFORGE_WORKLOAD_TIMEOUT": "60" if "memory" in said else "2"}
    done = xeforge(tmp_path, *OPTIMIZE, env=env, workload=[sys.executable, "-c", program])
    assert done.status == 2 and said in done.err


def started(folder, name):
    command, env = [sys.executable, "-m", "xeforge", *OPTIMIZE], {"XEFORGE_HOME": str(folder / "h")}
    with (folder / name).open("w") as output:
        return psutil.Popen(
            [*command, "--write"], cwd=folder, env=os.environ | env, stdout=output, stderr=output
        )


def test_a_run_outlasts_a_killed_twin_and_killed_workers(tmp_path):
    path = write(tmp_path / "k.py", SCALE, BIG)
    runs = survivor, twin = started(tmp_path, "survivor"), started(tmp_path, "twin")
    while not all("searching" in (tmp_path / name).read_text() for name in ("survivor", "twin")):
        assert [run.poll() for run in runs] == [None, None]
        time.sleep(0.05)
    family = [child for run in runs for child in run.children(recursive=True)]
    (forker,) = (child for keeper in survivor.children() for child in keeper.children())
    assert forker.children()
    for process in (twin, *forker.children()):
        process.send_signal(signal.SIGKILL)
    assert survivor.wait() == 0, (tmp_path / "survivor").read_text()
    assert " = triton.autotune(" in path.read_text()
    assert not psutil.wait_procs([twin, *family], timeout=30)[1]
