import subprocess
import sys

import pytest

from support import xeforge
from xeforge._backends import catalogue
from xeforge._backends.intel import toolchain
from xeforge._core.errors import InputError
from xeforge._worker import isolation


@pytest.mark.cold
def test_each_gap_has_its_remedy(tmp_path):
    done = xeforge(tmp_path, "doctor", env={"XEFORGE_TOOLCHAIN": str(tmp_path)})
    checks = {check["name"]: check for check in done.report["checks"]}
    assert done.status == 0 and checks.keys() >= {*catalogue.names(), "cuda", "xpu", "ocloc"}
    assert checks["h100"]["ok"] and checks["interpreter"]["ok"] and not checks["opencl"]["ok"]
    assert checks["replays"]["state"].startswith(f"{isolation.strongest()}: ")
    assert checks["OpenCL runtime"]["remedy"] == (toolchain.unsupported() or "xeforge setup xpu")
    assert all(check["ok"] or check["remedy"] in done.out for check in checks.values())


def test_an_unknown_toolchain_is_refused():
    done = subprocess.run([sys.executable, "-m", "xeforge", "setup", "rocm"], capture_output=True)
    assert done.returncode == 2 and b"setup xpu" in done.stderr


def test_a_failed_install_leaves_nothing_that_looks_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("XEFORGE_TOOLCHAIN", str(tmp_path))
    monkeypatch.setattr(toolchain, "unsupported", str)
    monkeypatch.setattr(toolchain, "_installer", lambda: [sys.executable, "-c", "exit('no wheel')"])
    with pytest.raises(InputError) as caught:
        toolchain.install(print)
    assert caught.value.hint == "no wheel" and not toolchain.COMPILER.installed
    assert not [path for path in toolchain.root().iterdir() if path.is_dir()]
