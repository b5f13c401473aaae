"""`xeforge optimize`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from xeforge._analysis.files import SourceFile
from xeforge._analysis.writing import check_writable
from xeforge._cli import options
from xeforge._cli.saved import tune_saved
from xeforge._core.errors import InputError
from xeforge._edit import outputs


def _check_output(output: Path, source: SourceFile, command: Sequence[str]) -> None:
    if output.resolve() == source.path:
        check_writable(output)
    elif output.is_file() and os.path.realpath(output) in map(os.path.realpath, command):
        raise InputError(f"-o would overwrite {output}, which the workload runs")
    else:
        outputs.SOURCE.check(output)


def optimize(
    cli: typer.Context,
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]", help="A Python file with Triton kernels. Default: the saved calls."
        ),
    ] = None,
    target: options.Target = None,
    device: options.Device = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="Write the result here, changed or not."
        ),
    ] = None,
    write: Annotated[bool, typer.Option("--write", help="Write the result back to FILE.")] = False,
    stages: options.Stages = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    budget: options.Budget = None,
    spec: options.Spec = None,
    variant: options.Variant = None,
    json: options.Json = None,
    html: options.Html = None,
    no_autotune: options.NoAutotune = False,
    triton_version: options.TritonVersion = None,
    ray: options.Ray = None,
    patterns: options.Patterns = None,
    model: options.Model = None,
    candidates: options.Candidates = None,
    max_tokens: options.MaxTokens = None,
    profile: options.Profiles = None,
    verbose: options.Verbose = False,
) -> None:
    """Print a verified, tuned diff for FILE. The workload is FILE, or a command after `--`."""
    from xeforge._driver import optimize as pipeline
    from xeforge._driver import settings, specs
    from xeforge._driver.context import open_context
    from xeforge._report import json_report, terminal

    if output and write:
        raise InputError("-o and --write cannot go together")
    flags: dict[str, Any] = {
        "model": model,
        "candidates": candidates,
        "max_tokens": max_tokens,
        "target": target,
        "device": device,
        "stages": stages,
        "precision": precision,
        "max_error": max_error,
        "budget": budget,
        "ray": ray,
        "patterns": patterns,
        "triton_version": triton_version,
        "autotune": False if no_autotune else None,
    }
    chosen = settings.resolve(profile or (), **flags)
    is_plain = not (output or write or cli.obj or spec or variant or html)
    if is_plain and tune_saved(file, flags, json):
        return
    if file is None:
        raise InputError("-o, --write, --html, --spec and a workload each need a FILE")
    source = SourceFile.read(file)
    if write:
        check_writable(file)
    if output:
        _check_output(output, source, cli.obj)
    options.check_report_path(json, file, output, spec, *chosen.profiles)
    options.check_report_path(html, file, output, spec, json, *chosen.profiles, kind=outputs.PAGE)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(pipeline.client_for(chosen))
        run = stack.enter_context(specs.opened(spec, variant, source, cli.obj))
        command = run.command if run else cli.obj
        context = stack.enter_context(open_context(source, command, chosen, terminal.progress))
        if run:
            run.check_original(context)
        report = pipeline.optimize(context, client, run.check_result if run else None)
    if run:
        report.notes = [*run.notes, *run.rate(report), *report.notes]
    # The diff comes first, so that a refused write loses no work.
    terminal.patch(source.diff(report.text), source.encoding)
    terminal.optimized(report)
    if output:
        _check_output(output, source, cli.obj)
    if output or write:
        source.write(report.text, output)
    options.write_report(json, json_report.optimized(report))
    if html:
        from xeforge._report import html as page

        outputs.PAGE.write(html, page.optimized(report))
    if report.failure:
        raise report.failure.error()
