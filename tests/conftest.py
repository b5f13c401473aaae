import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import settings

import warm
from xeforge._core import private
from xeforge._edit import withheld
from xeforge._worker import child_process
from xeforge._worker.pool import reused

# Tests run side by side, and a thread pool that waits for work spins.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_state(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith(("XEFORGE_", "OPENAI_"))]:
        del os.environ[name]
    os.environ["XEFORGE_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.getbasetemp().parent / "triton")
    workloads = warm.Workloads(tmp_path_factory.getbasetemp() / "workloads.log")
    with contextlib.closing(workloads), reused(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(child_process, "run", workloads.run)
        yield


@pytest.fixture(autouse=True)
def _own_timings(_own_state):
    """What one test times on the simulated GPU would correct the predictions of the next."""
    home = Path(os.environ["XEFORGE_HOME"])
    yield
    if (home / "timings.db").exists():
        for path in (*home.glob("timings.db*"), *home.glob("studies.db*")):
            path.unlink()


@pytest.fixture(autouse=True)
def _cold(request, monkeypatch):
    if request.node.get_closest_marker("cold") or request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(child_process, "run", warm.COLD_RUN)


@pytest.fixture(autouse=True)
def _own_private_values(monkeypatch):
    """They last as long as a process, which for a user is one program."""
    for name in ("_noted", "_sources"):
        monkeypatch.setattr(private, name, set())
    for name in ("_known", "_to_hand"):
        monkeypatch.setattr(withheld, name, {})


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Pools share a forker only if their environments are the same."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)
