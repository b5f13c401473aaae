import os

import pytest
from hypothesis import settings

from xeforge._worker import forker

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_state(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith(("XEFORGE_", "OPENAI_"))]:
        del os.environ[name]
    os.environ["XEFORGE_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.getbasetemp().parent / "triton")
    with forker.reused():
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Pools share a forker only if their environments are the same."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)
