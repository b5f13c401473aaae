"""One kernel's search within its budget: rank, resume, try, and time the finalists again."""

import ast
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from optuna.pruners import NopPruner, ThresholdPruner

from xeforge._analysis.index import index
from xeforge._autotune import shortlist, store
from xeforge._autotune.bench import TOO_SLOW, Bench, TileChecker
from xeforge._autotune.sampler import BASELINES, Effort
from xeforge._autotune.space import Axes, ConfigTrial, Space, ranked
from xeforge._autotune.study import Search
from xeforge._core import digits
from xeforge._core.calls import Config
from xeforge._core.errors import OutOfTime
from xeforge._core.progress import Progress, TrialEnded
from xeforge._core.reports import SearchReport, TrialReport
from xeforge._core.settings import Settings
from xeforge._core.version import __version__
from xeforge._perf.constants import constants_for
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use, config_key

PREDICTED = Effort(starts=10, trials=12, reach=2, shortlist=shortlist.MAX_CONFIGS)
MEASURED = Effort(starts=4, trials=20, compile_penalty=0.3)
_BRIEF = replace(PREDICTED, starts=shortlist.MAX_CONFIGS, trials=shortlist.MAX_CONFIGS)
_HOPELESS = Effort(starts=3, trials=3)
"""For when the ranking expects no config to beat the original."""
_LEAST_GAIN = 1.02
_MEASURING_SECONDS = 900.0
"""With no budget. Only compiles or timings that hardly end take so long."""
_MAX_TRIALS = 200
_RANKING_SHARE = 0.4
_TRYING_SHARE = 0.85
"""The shares of the budget after which each part stops."""


@dataclass(frozen=True)
class SearchSetup:
    """Where a search measures, where it stores its trials, and how long it may take."""

    device: str | None
    """Where to measure, if the target is attached."""
    studies: Path
    progress: Progress
    budget: float | None = None
    """Seconds for this search. Without it, it ends after its trials."""
    only_stored: bool = False
    """Whether the trials were all made beforehand."""
    sampler: str = Settings.sampler
    starts: Sequence[Config] = ()
    """Settings to try first. Each may leave some out, or name some that are not searched."""
    to_beat: float = math.inf
    """A rival's microseconds, for all the launches. A search that falls short raises `Outdone`."""
    is_brief: bool = False
    """Whether, with no GPU, it is to compile no more configs than a shortlist holds."""
    known: Sequence[Config] = ()
    """The best for other versions of the kernel, which are tried however they rank."""


@dataclass
class Outdone(Exception):
    """A search has given up, since it falls short of its rival."""

    microseconds: float
    """The best that it found. With no `report` it made no trial, and this is an estimate."""
    report: SearchReport | None = None


@dataclass(frozen=True)
class SearchResult:
    """The best trials of a search, and the original's configs to compare them with."""

    originals: list[ConfigTrial]
    finalists: list[ConfigTrial]
    before: list[float]
    """Each launch's time, with the best of its own configs."""
    report: SearchReport | None = None
    resumed: int = 0
    is_cut_short: bool = False
    """Whether its time ran out."""


def _study_key(
    analyzer: LaunchAnalyzer, uses: Sequence[Use], setup: SearchSetup, fixed: Config
) -> store.StudyKey:
    """Stored studies are named by this, so each part must stay spelled as it is."""
    target = analyzer.target
    variant = analyzer.variant
    kernel = uses[0].view.kernel
    module = index(variant.text)
    functions = module.reachable(module.named({kernel}))
    bodies = [ast.dump(part) for f in functions if f in module.jitted for part in f.body]
    versions: list[object] = [variant.setup.process.triton_version]
    if setup.device is None:
        constants = constants_for(analyzer.target)
        versions += [__version__, constants, analyzer.backend.compiler_version()]
        versions += [analyzer.corrector.version(analyzer)] if analyzer.corrector else []
    views = [
        (u.view.tensors, u.view.scalars, u.view.constants, u.weight, str(u.call)) for u in uses
    ]
    heaviest = max(
        uses, key=lambda u: u.weight * sum(math.prod(t[0]) for t in u.view.tensors.values())
    )
    sizes = [n for shape, _, element in heaviest.view.tensors.values() for n in (*shape, element)]
    basis, on = ("measured", target.product) if setup.device else ("predicted", target.name)
    # Another sampler has a study of its own, or it would only resume the default's trials.
    launches = (views, fixed, setup.sampler) if setup.sampler in BASELINES else (views, fixed)
    return store.StudyKey(kernel, basis, on, repr((bodies, versions)), repr(launches), sizes)


def _report(search: Search, trial: ConfigTrial) -> TrialReport:
    config = {name: trial.config[name] for name in search.space.axes if name in trial.config}
    total = float(search.space.weights @ trial.times)
    return TrialReport(config, total if math.isfinite(total) else None)


def _best(search: Search, trials: Sequence[ConfigTrial]) -> float:
    """The total time, if each launch takes its best config."""
    return float(search.space.weights @ np.min([each.times for each in trials], axis=0))


def _progress_line(search: Search, trial: ConfigTrial, seconds: float, basis: str) -> str:
    report = _report(search, trial)
    settings = " ".join(f"{name}={value}" for name, value in report.config.items())
    head = f"trial {len(search.trials)}, {seconds:.0f} s: {settings}"
    if report.microseconds is None:
        return f"{head}: {trial.failure or 'it does not fit'}"
    dropped = ", dropped" if trial.pruned else ""
    best = digits.microseconds(search.best, basis)
    return f"{head}: {basis} {digits.time(report.microseconds, basis)}{dropped} (best {best})"


def _own_times(originals: Sequence[ConfigTrial], uses: Sequence[Use]) -> list[float]:
    return list(np.min([trial.only_for(uses).times for trial in originals], axis=0).tolist())


def _effort(setup: SearchSetup, space: Space, before: Sequence[float]) -> Effort:
    if setup.only_stored:
        return Effort(starts=0, trials=0)
    if not setup.device:
        may_gain = space.weights @ space.predicted.min(1) * _LEAST_GAIN < space.weights @ before
        return (_BRIEF if setup.is_brief else PREDICTED) if may_gain else _HOPELESS
    return replace(MEASURED, max_trials=_MAX_TRIALS) if setup.budget else MEASURED


def _require_times(
    analyzer: LaunchAnalyzer, uses: Sequence[Use], trials: Sequence[ConfigTrial], what: str
) -> None:
    """Raises `Unmeasured` if some launch has no time from any trial, though it may fit."""
    for position, use in enumerate(uses):
        is_untimed = all(math.isinf(trial.times[position]) for trial in trials)
        if is_untimed and (cause := analyzer.failure(use, (trial.config for trial in trials))):
            raise analyzer.unmeasured(what, cause)


def _require_hope(
    analyzer: LaunchAnalyzer, uses: Sequence[Use], space: Space, own: Sequence[Config], goal: float
) -> None:
    """Raises `Outdone` if no config reaches the goal even by an estimate that compiles nothing."""
    times = [[analyzer.predict(use, config, compiled=False) for config in own] for use in uses]
    estimate = float(space.weights @ np.hstack([space.predicted, times]).min(1))
    if goal < estimate < math.inf:
        raise Outdone(estimate)


def explore(
    analyzer: LaunchAnalyzer,
    uses: Sequence[Use],
    axes: Axes,
    configs: Sequence[Config],
    tiles: TileChecker,
    setup: SearchSetup,
    start: float,
) -> SearchResult:
    """Raises `OutOfTime` if the budget, which runs from `start`, does not cover the original."""
    variant = analyzer.variant
    kernel = uses[0].view.kernel
    seconds = setup.budget or (_MEASURING_SECONDS if setup.device else math.inf)
    bench = Bench(analyzer, uses, setup.device, tiles)
    variant.deadline = start + setup.budget if setup.budget else math.inf
    own = list({config_key(c): c for use in uses for c in analyzer.contenders(use)}.values())
    space = None
    if not setup.device and math.isfinite(setup.to_beat):
        space = ranked(axes, configs, analyzer, uses)
        _require_hope(analyzer, uses, space, own, setup.to_beat)
    bench.prepare(own)
    originals = bench.together(own)
    _require_times(analyzer, uses, originals, f"{kernel} cannot be timed as it is")

    before = _own_times(originals, uses)
    start = start if setup.budget else time.monotonic()
    variant.deadline = time.monotonic() + _RANKING_SHARE * (start + seconds - time.monotonic())
    space = space or ranked(axes, configs, analyzer, uses)
    if not space.configs:
        for use in uses:
            if cause := analyzer.failure(use, configs):
                raise analyzer.unmeasured(f"no config of {kernel} can be ranked", cause)
        return SearchResult(
            originals, [], before, is_cut_short=time.monotonic() >= variant.deadline
        )

    deadline = variant.deadline = start + seconds * (_TRYING_SHARE if setup.device else 1)
    fixed = {name: value for name, value in configs[0].items() if name not in axes}
    key = _study_key(analyzer, uses, setup, fixed)
    pruner = ThresholdPruner(upper=TOO_SLOW) if setup.device else NopPruner()
    with store.opened(setup.studies, key, space) as stored:
        firsts = [*space.completed(setup.known, math.inf), *space.completed(setup.starts)]
        history = (originals, stored.trials(), [*firsts, *stored.hints()])
        effort = _effort(setup, space, before)
        search = Search(space, bench, effort, deadline, *history, setup.sampler, pruner)
        resumed = len(search.trials)
        if resumed and not setup.only_stored:
            setup.progress(f"  {kernel}: resuming after {resumed} stored trials")

        def on_trial(trial: ConfigTrial) -> None:
            stored.add(trial)
            line = _progress_line(search, trial, time.monotonic() - start, key.basis)
            best = search.best
            made = len(search.trials)
            setup.progress(TrialEnded(kernel, made, search.effort.trials, best, key.basis, line))

        search.on_trial = on_trial
        search.to_beat = setup.to_beat
        trials = search.run()
    # Trials that were to be made beforehand had their own time.
    is_cut_short = setup.only_stored or time.monotonic() >= deadline
    if not setup.only_stored:
        failed = [ConfigTrial(config, [math.inf] * len(uses)) for config in search.misfits]
        _require_times(analyzer, uses, [*trials, *failed], f"every trial of {kernel} failed")
    total = float(space.weights @ before)
    made = tuple(_report(search, trial) for trial in trials)
    report = SearchReport(kernel, total if math.isfinite(total) else None, made)
    if search.is_outdone or (not setup.device and search.best > setup.to_beat):
        raise Outdone(search.best, report)

    variant.deadline = start + seconds
    if not (setup.device and trials):
        return SearchResult(originals, trials, before, report, resumed, is_cut_short)
    finalists = shortlist.finalists(trials, space.weights)
    leaders = shortlist.finalists([t.only_for(uses) for t in originals], space.weights, extra=1)
    with contextlib.suppress(OutOfTime):
        again = bench.together([trial.config for trial in (*leaders, *finalists)], final=True)
        originals = again[: len(leaders)]
        finalists = again[len(leaders) :]
        _require_times(analyzer, uses, originals, f"{kernel} cannot be timed as it is")
        _require_times(analyzer, uses, finalists, f"the best trials of {kernel} failed")
    return SearchResult(originals, finalists, _own_times(originals, uses), report, resumed)
