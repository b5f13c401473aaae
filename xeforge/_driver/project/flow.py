"""The flow of `port`: inventory, profile, each file, the plan, offload, and the whole again."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from xeforge._analysis.files import SourceFile
from xeforge._core.errors import InputError, WorkloadError
from xeforge._core.project import FileChange, ProjectReport
from xeforge._core.scope import Scope
from xeforge._core.settings import Settings
from xeforge._driver.optimize import client_for
from xeforge._driver.project import static, whole
from xeforge._driver.project.accounts import Accounts
from xeforge._driver.project.by_file import Files
from xeforge._driver.project.inventory import Node
from xeforge._driver.project.profile import WorkloadProfile
from xeforge._driver.project.work import Work
from xeforge._driver.session import Progress, open_rig
from xeforge._passes import library


@dataclass(frozen=True)
class Ported:
    report: ProjectReport
    edits: Sequence[tuple[SourceFile, str]]
    """Each file that changes, with its new text."""


def _seen_wrong(work: Work, files: Files) -> set[Node]:
    """All that an operation uses, if the verifier has rejected a port of it."""
    reports = (op for outcome in files.outcomes.values() for op in outcome.report.operations)
    wrong = {
        report.name
        for report in reports
        for step in report.steps
        if step.stage == "port" and step.reason.startswith("rejected")
    }
    return {node for op in work.launchers if op.name in wrong for node in work.uses[op.name]}


def _with_workload(work: Work, command: Sequence[str], report: ProjectReport) -> Accounts:
    work.start(command)
    settings = work.rig.settings
    scope = work.scope
    if not work.launchers and not (scope.offload or scope.include_unreached):
        hint = "It must call them, and import them from this folder, not from an installed copy."
        raise WorkloadError(f"the workload launched no kernel of {scope.folder}", hint)
    work.notes += work.recording.notes
    profile = WorkloadProfile(work)
    profile.take()
    report.hotspots = profile.hotspots()
    files = Files(work, profile)
    wrong = static.across_files(work) if "port" in settings.stages else set()
    files.run()
    if files.resumed:
        work.notes.append(f"files that are as an earlier run left them: {files.resumed}")
    planner = None
    if work.is_planned:
        from xeforge._driver.plan.planner import Planner

        planner = Planner(work, profile, files)
        report.planning = planner.run()
    if scope.offload:
        from xeforge._driver.offload.flow import Offloader

        report.offloads = Offloader(
            work, profile, planner.error_budget.violation if planner else lambda _: ""
        ).run()
    accounts = Accounts(work, profile, files.outcomes, files.failures, files.stays)
    if scope.include_unreached and "port" in settings.stages:
        accounts.unverified = static.unreached(work, wrong | _seen_wrong(work, files))
    if any(text != work.source(path).text for path, text in work.texts.items()):
        accounts.dropped = whole.confirm(work)
    accounts.stuck = profile.still_troubled()
    if planner:
        planner.finish(bool(accounts.dropped))
        accounts.added = planner.joined
    return accounts


def port(
    scope: Scope,
    command: Sequence[str],
    settings: Settings,
    progress: Progress,
    default_target: str | None = None,
) -> Ported:
    if not scope.folder.is_dir():
        hint = "For one file, use `xeforge optimize`." * scope.folder.is_file()
        raise InputError(f"{scope.folder} is not a folder", hint)
    if not command and not (scope.include_unreached and "port" in settings.stages):
        raise InputError(
            "port needs a workload, to record calls from and to verify with",
            "Give it after `--`, as in `-- pytest tests/`. Or use --include-unreached.",
        )
    library.patterns(settings.patterns)
    with (
        client_for(settings) as client,
        open_rig("port", settings, progress, default_target) as rig,
    ):
        work = Work(rig, scope, client)
        target = rig.target
        report = ProjectReport(str(scope.folder), target.name, rig.device.name, target.triton)
        if command:
            accounts = _with_workload(work, command, report)
        else:
            accounts = Accounts(work, unverified=static.unreached(work, set()))
        edits = [(work.source(path), text) for path, text in sorted(work.texts.items())]
        edits = [(source, text) for source, text in edits if text != source.text]
        report.reports = accounts.reports()
        report.kernels = accounts.kernels()
        report.changes = [FileChange(source.shown, source.text, text) for source, text in edits]
        unread = work.walk.passed_over | {p: o.problem for p, o in work.outlines if o.problem}
        report.passed_over = {work.shown(path): reason for path, reason in unread.items()}
        own = (note for each in report.reports for note in each.notes)
        report.notes = list(dict.fromkeys([*work.notes, *own]))
        for each in report.reports:
            each.notes = []
        report.target = work.rig.target.name
        report.failure = work.rig.failure()
        report.model = client.usage if client else None
        report.seconds = {"total": time.monotonic() - rig.started}
        return Ported(report, edits)
