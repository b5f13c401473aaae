"""The flow of `explain`: record, then examine every launch. Nothing is verified or written."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xeforge._analysis.index import index
from xeforge._core.calls import Config, Operation
from xeforge._core.errors import XeforgeError
from xeforge._core.evidence import Finding
from xeforge._core.reports import ConfigReport, Explained, Explanation, LaunchReport
from xeforge._driver import summary
from xeforge._driver.diagnosis import Profiling, findings
from xeforge._driver.session import Context
from xeforge._perf import porting, ranking
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use
from xeforge._perf.roofline import ceilings, of_profiles
from xeforge._verify import autotune_faults
from xeforge._verify.reference import Reference

_DIAGNOSED = 12
_TIMINGS = 15
_OUTDATED_COMPILES = 16
_TRACES = 300
"""Beyond so many configs in all, their work is scaled from a few traces of each launch."""


def _distinct(uses: Sequence[Use]) -> dict[Use, int]:
    """In the order first seen, each with how often it ran."""
    firsts: dict[str, Use] = {}
    counts: dict[Use, int] = {}
    for use in uses:
        view = use.view
        launches = use.call.launches
        types = launches[use.position].tensors if use.position < len(launches) else ()
        key = repr((view.kernel, view.tensors, types, view.scalars, view.constants))
        first = firsts.setdefault(key, use)
        counts[first] = counts.get(first, 0) + use.weight
    return counts


def _launch(
    context: Context, analyzer: LaunchAnalyzer, use: Use, exact: bool
) -> tuple[LaunchReport, Config, float]:
    """Also the config that an autotuner would choose, and its time."""
    configs = list(use.view.declared)
    pruned = dict(use.view.pruned)
    for place, config in pruned.items():
        configs.insert(place, config)
    times = ranking.compiled(analyzer, use, configs, exact=exact).tolist()
    allowed = [i for i in range(len(configs)) if i not in pruned]
    # The author's filter may be there to keep out a config that hangs or crashes.
    timed = [i for i in allowed if context.measures and math.isfinite(times[i])]
    if context.measures:
        times = [math.inf] * len(configs)
    if timed:
        measured = analyzer.measure(use, [configs[i] for i in timed], context.device.name, _TIMINGS)
        for i, microseconds in zip(timed, measured, strict=True):
            times[i] = microseconds
    if math.isinf(min(times)) and (cause := analyzer.failure(use, configs)):
        analyzer.unmeasured(f"{use.view.kernel} cannot be timed", cause)
    # An outdated compiler takes seconds for each config, and its figures change no time.
    limit = _OUTDATED_COMPILES if analyzer.is_outdated(use) else len(configs)
    quickest = sorted(range(len(configs)), key=times.__getitem__)[:limit]
    compiled = analyzer.each(lambda i: analyzer.facts(use, configs[i]), quickest)
    facts = dict(zip(quickest, compiled, strict=True))
    reports = []
    for i, config in enumerate(configs):
        shown = summary.shown_config(use, config)
        time = context.time(times[i])
        reports.append(ConfigReport(shown, time, facts.get(i), i in timed, i in pruned))
    best = min(allowed, key=times.__getitem__)
    return LaunchReport(use.view.kernel, str(use.call), tuple(reports)), configs[best], times[best]


def _why_untimed(analyzer: LaunchAnalyzer, uses: Sequence[Use]) -> str:
    for use in uses:
        if cause := analyzer.failure(use, use.view.declared):
            return f"it cannot be timed: {cause}"
    for use in uses:
        if problem := analyzer.misfit(use, use.view.declared[0]):
            return f"it does not fit the target: {problem}"
    return ""


def _explain(
    context: Context, analyzer: LaunchAnalyzer, operation: Operation, known: Sequence[Finding]
) -> Explained:
    counts = _distinct(analyzer.all_uses([operation]))
    exact = sum(len(use.view.declared) for use in counts) <= _TRACES
    found = {}
    for number, use in enumerate(counts):
        if number % 25 == 0:
            context.progress(f"examining {operation.name}: launch {number + 1} of {len(counts)}")
        found[use] = _launch(context, analyzer, use, exact)
    total = sum(counts[use] * time for use, (_, _, time) in found.items())
    profiles = [(counts[use], analyzer.profile(use, best)) for use, (_, best, _) in found.items()]
    heaviest = sorted(counts, key=lambda use: -counts[use] * found[use][2])[:_DIAGNOSED]
    untimed = [use for use, (_, _, time) in found.items() if math.isinf(time)]
    return Explained(
        operation.name,
        context.comparator.basis,
        operation.count,
        context.time(total),
        of_profiles(profiles, total, context.target),
        sorted([*known, *findings(context, analyzer, heaviest)], key=lambda finding: finding.line),
        [report for report, _, _ in found.values()],
        _why_untimed(analyzer, untimed),
    )


def _examinable(analyzer: LaunchAnalyzer, operation: Operation) -> tuple[Sequence[Operation], str]:
    """The operation, or else its single launches, or else why neither can be replayed."""
    try:
        analyzer.each(lambda call: analyzer.uses(operation, call), operation.calls)
    except XeforgeError as error:
        alone = [each for each in operation.stand_ins if _examinable(analyzer, each)[0]]
        return alone, "" if alone else f"its replay fails: {error}"
    return [operation], ""


def explain(context: Context) -> Explanation:
    analyzer = LaunchAnalyzer(context.original)
    module = index(context.source.text)
    profiling = Profiling(context)
    launchers = [operation for operation in context.recording.operations if operation.is_launcher]
    examined = [(operation, *_examinable(analyzer, operation)) for operation in launchers]
    operations = [each for _, found, _ in examined for each in found]
    errors = porting.errors(analyzer, operations)
    explained = []
    for launcher, found, reason in examined:
        for operation in found:
            own = porting.lines_of(module, operation, str(context.source.path))
            known = [error for error in errors if error.line in own]
            known += autotune_faults.find(analyzer, Reference(context.original, operation))
            known += profiling.findings(analyzer, operation)
            explained.append(_explain(context, analyzer, operation, known))
        if reason:
            basis = context.comparator.basis
            explained.append(Explained(launcher.name, basis, launcher.count, reason=reason))
    notes = [*context.recording.notes, *profiling.notes]
    if not context.measures:
        notes += summary.compiler_notes(analyzer, operations)
        notes.append("the cost model is validated on matmul only")
    others = [error for error in errors if all(error not in each.findings for each in explained)]
    fields = (context.source.shown, context.target.name, explained, others, notes)
    return Explanation(*fields, context.source.text, ceilings(context.target), context.failure())
