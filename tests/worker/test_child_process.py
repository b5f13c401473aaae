import os
import subprocess
import sys
import time

import psutil
import pytest

from xeforge._worker import child_process

STRAY = "setsid sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep 600' &"
STARTED = f"{STRAY} until [ -e pid ]; do sleep 0.01; done"


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("exit 3", child_process.CommandResult(3)),
        ("kill -SEGV $$", child_process.CommandResult(-11)),
        (
            "sleep 600",
            child_process.CommandResult(
                None, "it did not finish within 1 s (LIMIT sets the limit)"
            ),
        ),
    ],
)
def test_not_even_a_daemon_outlives_its_command(tmp_path, monkeypatch, ending, expected):
    monkeypatch.chdir(tmp_path)
    command, seconds = ["sh", "-c", f"{STARTED}; {ending}"], 60 if expected.status else 1
    assert child_process.run(command, os.environ, tmp_path / "log", seconds, "LIMIT") == expected
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_nothing_outlives_a_parent_that_is_killed(tmp_path):
    command = ["sh", "-c", f"{STRAY} sleep 600"]
    code = "import os, pathlib; from xeforge._worker import child_process\n"
    code += f"child_process.run({command}, os.environ, pathlib.Path('log'), 600)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as parent:
        while parent.poll() is None and not (tmp_path / "pid").exists():
            time.sleep(0.01)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    alive = psutil.wait_procs(family[1:], timeout=30)[1]
    assert len(family) >= 3 and not alive
