"""A bundle serves a result only to calls that it is right for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from xeforge._store import bundles

CASES = Path(__file__).parent / "cases"


@pytest.mark.slow
def test_a_result_for_one_group_size_is_not_served_wrongly_to_another(tmp_path):
    def run(*arguments, **variables):
        env = os.environ | {"XEFORGE_HOME": str(tmp_path / "home")} | variables
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=env, text=True
        )

    shutil.copy(CASES / "frozen_group.py", tmp_path)
    said = [run("frozen_group.py", "128")]
    run("-m", "xeforge", "export", "b.json")
    said.append(run("frozen_group.py", "32", XEFORGE_BUNDLE="b.json"))
    assert all(float(line.split()[-1]) < 1e-3 for line in said)
    (result,) = bundles.read(tmp_path / "b.json")[0]
    assert result.text and result.speedup > 1
