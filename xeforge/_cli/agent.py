"""`xeforge try`, `evidence` and `tree`: the commands of a coding agent that has a shell."""

import contextlib
import io
import sys
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from xeforge._analysis.files import MAX_BYTES, SourceFile, read_bytes
from xeforge._cli import options
from xeforge._core import settings
from xeforge._core.errors import InputError
from xeforge._core.tries import Outcome
from xeforge._core.versions import ROOT
from xeforge._edit.writing import check_writable, write_source

if TYPE_CHECKING:
    from xeforge._core.reports import Report
    from xeforge._driver.agent.recording import Assignment
    from xeforge._driver.agent.session import AgentSession

_EXIT = {Outcome.BETTER: 0, Outcome.WRONG: 1, Outcome.UNKNOWN: 2, Outcome.NOT_BETTER: 4}
_STDOUT = Path("/dev/stdout")
File = Annotated[Path, Argument(metavar="FILE", help="A Python file with Triton kernels.")]
Operation = Annotated[
    str | None, Option(metavar="NAME", help="Only this operation, where the file has several.")
]
Refresh = Annotated[
    bool, Option("--refresh", help="Record the workload again, and trust no stored result.")
]
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="OUT", help="Write the best version here.")
]
Write = Annotated[bool, Option("--write", help="Write the best version back to the file.")]


def _assignment(cli: typer.Context, file: Path) -> "Assignment":
    from xeforge._driver.agent.recording import Assignment

    given = cli.params
    spec = given["spec"] and Path(given["spec"])
    chosen = settings.resolve(**options.flags(cli))
    return Assignment.of(SourceFile.read(file), cli.obj, chosen, spec, given["variant"])


@contextlib.contextmanager
def _session(cli: typer.Context, assignment: "Assignment") -> Iterator["AgentSession"]:
    from xeforge._driver.agent.session import AgentSession
    from xeforge._report.progress import ProgressDisplay

    with ProgressDisplay(cli.params["verbose"]) as progress:
        session = AgentSession(assignment, progress, refresh=cli.params["refresh"])
        with contextlib.closing(session):
            yield session


def read_candidate(path: Path) -> str:
    """Unparsed, since a syntax error is the candidate's fault and not the command's."""
    raw = read_bytes(path, MAX_BYTES)
    try:
        return raw.decode(tokenize.detect_encoding(io.BytesIO(raw).readline)[0])
    except (SyntaxError, UnicodeError, LookupError):
        raise InputError(f"{path} is not text in the encoding that it declares") from None


def check_destination(assignment: "Assignment", output: Path | None, write: bool) -> None:
    if output and write:
        raise InputError("-o and --write cannot go together")
    if write:
        check_writable(assignment.source.path)
    if output:
        options.check_output(output, assignment.source, assignment.command)


def write_result(assignment: "Assignment", report: "Report", output: Path | None) -> None:
    """To `output`, or else back to the file."""
    if report.failure:
        raise report.failure.error()
    if output:
        options.check_output(output, assignment.source, assignment.command)
    write_source(assignment.source, report.text, output)


def _write_best(
    assignment: "Assignment", output: Path | None, verbose: bool, json: Path | None
) -> None:
    from xeforge._driver.agent.workbench import best_result
    from xeforge._report import json_report, streams, terminal
    from xeforge._report.progress import ProgressDisplay

    with ProgressDisplay(verbose) as progress:
        report = best_result(assignment, progress)
    if json != _STDOUT:
        streams.patch(assignment.source.diff(report.text), assignment.source.encoding)
    terminal.optimized(report, verbose)
    write_result(assignment, report, output)
    if output and report.text == assignment.source.text:
        print(f"{output} is an unchanged copy", file=sys.stderr)
    options.write_report(json, json_report.optimized(report))


def _print(lines: Iterable[str], json: Path | None) -> None:
    """Unless the JSON goes to standard output."""
    from xeforge._report import streams

    if json != _STDOUT:
        streams.output(lines)


def try_edit(
    cli: typer.Context,
    original: Annotated[Path, Argument(metavar="ORIGINAL", help="The file that is trusted.")],
    candidate: Annotated[
        Path, Argument(metavar="CANDIDATE", help="An edited copy, or only its changed functions.")
    ],
    note: Annotated[
        str, Option("--note", "-m", metavar="TEXT", help="What the edit does, and why.")
    ] = "",
    parent: Annotated[
        str | None, Option(metavar="VERSION", help="What it is an edit of. Default: the nearest.")
    ] = None,
    operation: Operation = None,
    output: Output = None,
    write: Write = False,
    refresh: Refresh = False,
    target: options.Target = None,
    device: options.Device = None,
    stages: options.Stages = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    budget: options.Budget = None,
    accept: options.Accept = None,
    allow_torch: options.AllowTorch = None,
    no_autotune: options.NoAutotune = False,
    triton_version: options.TritonVersion = None,
    patterns: options.Patterns = None,
    spec: options.Spec = None,
    variant: options.Variant = None,
    json: options.Json = None,
    verbose: options.Verbose = False,
) -> None:
    """Verify, tune and score CANDIDATE, and add it to the tree of ORIGINAL's versions.

    Exit 0: right, and the best so far. 4: right, but not better. 1: wrong. 2: cannot tell.
    """
    from xeforge._report import tries

    assignment = _assignment(cli, original)
    text = read_candidate(candidate)
    if candidate.resolve() == assignment.source.path:
        raise InputError("CANDIDATE is ORIGINAL itself", "Edit a copy: it is the reference.")
    check_destination(assignment, output, write)
    options.check_report_path(json, original, candidate, output, spec)
    with _session(cli, assignment) as session:
        report = session.try_edit(text, note, parent, operation)
    _print(tries.tried_lines(report), json)
    options.write_report(json, tries.tried(report))
    if output or write:
        if report.outcome is Outcome.BETTER:
            _write_best(assignment, output, verbose, None)
        else:
            print("nothing is written, since this edit is not the best", file=sys.stderr)
    raise typer.Exit(_EXIT[report.outcome])


def evidence(
    cli: typer.Context,
    file: File,
    of: Annotated[
        str, Option("--of", metavar="VERSION", help="The version. Default: the original.")
    ] = ROOT,
    operation: Operation = None,
    refresh: Refresh = False,
    target: options.Target = None,
    device: options.Device = None,
    stages: options.Stages = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    budget: options.Budget = None,
    accept: options.Accept = None,
    allow_torch: options.AllowTorch = None,
    no_autotune: options.NoAutotune = False,
    triton_version: options.TritonVersion = None,
    patterns: options.Patterns = None,
    spec: options.Spec = None,
    variant: options.Variant = None,
    verbose: options.Verbose = False,
) -> None:
    """Print what an LLM would be shown: the calls, times, findings, and what has been tried."""
    from xeforge._report import streams, tries

    with _session(cli, _assignment(cli, file)) as session:
        found = session.evidence(of, operation)
    streams.output(tries.evidence_lines(found))


def tree(
    cli: typer.Context,
    file: File,
    draft: Annotated[
        str | None, Option(metavar="VERSION", help="Print this version's code, to edit further.")
    ] = None,
    operation: Operation = None,
    output: Output = None,
    write: Write = False,
    refresh: Refresh = False,
    target: options.Target = None,
    device: options.Device = None,
    stages: options.Stages = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    budget: options.Budget = None,
    accept: options.Accept = None,
    allow_torch: options.AllowTorch = None,
    no_autotune: options.NoAutotune = False,
    triton_version: options.TritonVersion = None,
    patterns: options.Patterns = None,
    spec: options.Spec = None,
    variant: options.Variant = None,
    json: options.Json = None,
    verbose: options.Verbose = False,
) -> None:
    """Show the versions of FILE that have been tried, or write the best."""
    from xeforge._report import streams, tries

    assignment = _assignment(cli, file)
    if draft and (output or write or json):
        raise InputError("--draft prints unverified code, so cannot go with -o, --write or --json")
    if operation and (output or write):
        raise InputError("-o and --write take the best of every operation, so not --operation")
    check_destination(assignment, output, write)
    options.check_report_path(json, file, output, spec)
    if output or write:
        return _write_best(assignment, output, verbose, json)
    if draft:
        with _session(cli, assignment) as session:
            text = session.draft(draft, operation)
        return streams.patch(assignment.source.encode(text), assignment.source.encoding)
    with _session(cli, assignment) as session:
        overview = session.overview(operation)
    _print(tries.overview_lines(overview), json)
    options.write_report(json, tries.overview(overview))
