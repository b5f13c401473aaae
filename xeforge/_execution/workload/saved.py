"""The workload of a decorated function's saved call: `-m ... CALL FILE FUNCTION ORDINAL`."""

from __future__ import annotations

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import torch  # It starts the recorder, which imports some of the modules below.

from xeforge._core.calls import Named
from xeforge._core.outcomes import Case
from xeforge._edit import withheld
from xeforge._execution.allocation import Allocator
from xeforge._execution.fake_device.state import state
from xeforge._execution.workload import loader
from xeforge._execution.workload.build import Inputs
from xeforge._store import saved_calls


def _find(named: Named) -> Any:
    return loader.find(importlib.import_module(named.module), named.qualname)


def _restored(value: withheld.Text) -> withheld.Text:
    is_marker = isinstance(value, str) and withheld.MARKER.fullmatch(value)
    return withheld.restore(str(value)) if is_marker else value


def main(call: str, file: str, name: str, ordinal: str) -> None:
    if not state.installed:
        state.ordinal = int(ordinal)
        getattr(torch, state.family).set_device(state.ordinal)
    saved = saved_calls.read(Path(call))
    sys.path[:1] = [str(Path(file).parent), *saved.sys_path]
    function = getattr(loader.load(Path(file).stem, file), name)
    inputs = Inputs(saved_calls.with_strings(saved.call, _restored), _find, Allocator())
    inputs.fill(Case.recorded(saved.call))
    bound = inspect.BoundArguments(inspect.signature(function), inputs.arguments)  # type: ignore[arg-type, unused-ignore]
    with inputs.modes(0):
        function(*bound.args, **bound.kwargs)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except withheld.WithheldError as error:
        sys.exit(str(error))
