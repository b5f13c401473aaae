"""`xeforge optimize`, for the calls that `XEFORGE_MODE=record` has saved."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xeforge._cli import options
from xeforge._core.errors import InputError
from xeforge._store import state

_OF_THE_DECORATOR = ("stages", "precision", "max_error")


def tune_saved(file: Path | None, flags: Mapping[str, Any], json: Path | None) -> bool:
    """Tunes all of them, or those of one file, into the store. False if the file has none."""
    options.check_report_path(json, file)
    if file is not None and not (state.folder() / "calls").is_dir():
        return False
    from xeforge._driver import deployment
    from xeforge._report import json_report, terminal

    calls = deployment.current_calls(terminal.progress, file)
    given = [name for name in _OF_THE_DECORATOR if flags.get(name) is not None]
    if file is not None and (given or not calls):
        return False
    if not calls:
        hint = "Name a FILE, or run a program that has @xeforge.optimize with XEFORGE_MODE=record."
        raise InputError(f"{state.folder()} has no saved call of the present source", hint)
    if given:
        flag = given[0].replace("_", "-")
        raise InputError(f"for saved calls, --{flag} is set where they are made: in the decorator")
    reports = []
    failures = []
    for saved, result, report in deployment.tune_calls(calls, flags, terminal.progress):
        if isinstance(result, str):
            failures.append(f"{saved.name} could not be tuned: {result}")
            continue
        deployment.drop_values([saved])
        if report is None:
            terminal.progress(f"{saved.name} is stored already: {result.reason}")
        else:
            reports.append(report)
            terminal.optimized(report)
    print(f"{len(calls) - len(failures)} results are in {state.folder()}", file=sys.stderr)
    options.write_report(json, json_report.together(reports))
    if failures:
        raise InputError(failures[0], "\n".join(failures[1:]))
    return True
