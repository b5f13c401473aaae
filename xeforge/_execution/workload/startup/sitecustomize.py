"""Python runs this at start-up in every process of a workload, because it is on `PYTHONPATH`."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # The workload may run in another environment, which must not see our other packages.
    package = os.path.normpath(os.path.join(here, "..", "..", ".."))
    spec = importlib.util.spec_from_file_location("xeforge", os.path.join(package, "__init__.py"))
    if spec and spec.loader and sys.version_info[:2] >= (3, 11):
        sys.modules["xeforge"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["xeforge"])
        importlib.import_module("xeforge._execution.workload.bootstrap").start()
    # This module hides any other of its name, so that one is run from here.
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)


_start()
