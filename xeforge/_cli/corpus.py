"""`xeforge corpus`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from xeforge._cli import options
from xeforge._records.errors import InputError
from xeforge._source.writing import check_writable


def corpus(
    export: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Write every attempt as JSON Lines. `-` prints them."),
    ] = None,
) -> None:
    """Show how often each pattern has won on each target, or export every attempt."""
    from xeforge._report import patterns, terminal
    from xeforge._store.corpus import Corpus

    stored = Corpus()
    lines = (json.dumps(record).encode() + b"\n" for record in stored.records())
    if export is None:
        terminal.output(patterns.win_rates(stored.tallies()))
    elif str(export) == "-":
        sys.stdout.buffer.writelines(lines)
    elif export.resolve() == stored.path.resolve():
        raise InputError(f"the export would overwrite {export}")
    else:
        check_writable(export)
        options.write_report(export, b"".join(lines))
