"""One kernel's search within its budget: rank, resume, try, and time the finalists again."""

from __future__ import annotations

import ast
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from optuna.pruners import NopPruner, ThresholdPruner

from xeforge._analysis.index import index
from xeforge._autotune import shortlist, space, store
from xeforge._autotune.bench import TOO_SLOW, Bench
from xeforge._autotune.sampler import BASELINES, Effort
from xeforge._autotune.screen import Screen
from xeforge._autotune.study import ConfigTrial, Search
from xeforge._core.calls import Config
from xeforge._core.errors import OutOfTime
from xeforge._core.reports import SearchReport, TrialReport
from xeforge._core.settings import Settings
from xeforge._core.version import __version__
from xeforge._perf.constants import FITTED
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use, config_key

PREDICTED = Effort(starts=10, trials=12)
MEASURED = Effort(starts=4, trials=20, compile_penalty=0.3)
_SHORT = Effort(starts=4, trials=4)
_DEFAULT_SECONDS = 120.0
_MOST_TRIALS = 200
_RANKING_SHARE = 0.4
_TRYING_SHARE = 0.85
"""The shares of the budget after which each part stops."""


@dataclass(frozen=True)
class SearchSetup:
    """What every search of a run shares."""

    device: str | None
    """Where to measure, if the target is attached."""
    studies: Path
    progress: Callable[[str], None]
    budget: float | None = None
    """Seconds for this search. Without it, it ends after its trials."""
    only_stored: bool = False
    """Whether the trials were all made beforehand."""
    short: bool = False
    """Whether to try only the model's first few, to see if a full search is worth its time."""
    sampler: str = Settings.sampler


@dataclass(frozen=True)
class Explored:
    originals: list[ConfigTrial]
    finalists: list[ConfigTrial]
    trials: int
    resumed: int
    progress: SearchReport | None = None
    is_cut_short: bool = False
    """Whether its time ran out."""

    @property
    def untimed(self) -> int:
        made = self.progress.trials if self.progress else ()
        return sum(trial.microseconds is None for trial in made)


def _subject(
    examiner: LaunchAnalyzer, uses: Sequence[Use], device: str | None, fixed: Config
) -> store.StudyKey:
    target = examiner.target
    variant = examiner.variant
    kernel = uses[0].view.kernel
    module = index(variant.text)
    roots = module.named({kernel})
    bodies = [
        ast.dump(part) for f in module.reachable(roots) if f in module.jitted for part in f.body
    ]
    versions: list[object] = [variant.setup.process.triton_version]
    if device is None:
        versions += [__version__, FITTED, examiner.backend.compiler_version()]
    views = [
        (u.view.tensors, u.view.scalars, u.view.constants, u.weight, str(u.call)) for u in uses
    ]
    heaviest = max(
        uses, key=lambda u: u.weight * sum(math.prod(t[0]) for t in u.view.tensors.values())
    )
    sizes = [n for shape, _, element in heaviest.view.tensors.values() for n in (*shape, element)]
    basis, on = ("measured", target.product) if device else ("predicted", target.name)
    return store.StudyKey(kernel, basis, on, repr((bodies, versions)), repr((views, fixed)), sizes)


def _line(trial: ConfigTrial, search: Search, seconds: float, basis: str) -> str:
    weights = search.space.weights
    axes = search.space.axes
    best = np.min([each.times for each in (*search.originals, *search.trials)], axis=0)
    settings = " ".join(f"{name}={trial.config[name]}" for name in axes if name in trial.config)
    head = f"trial {len(search.trials)}, {seconds:.0f} s: {settings}"
    if math.isinf(total := weights @ trial.times):
        return f"{head}: {trial.failure or 'it does not fit'}"
    dropped = ", dropped" if trial.pruned else ""
    return f"{head}: {basis} {total:,.1f} us{dropped} (best {weights @ best:,.1f})"


def _progress(kernel: str, search: Search) -> SearchReport:
    def total(times: Any) -> float | None:
        found = float(search.space.weights @ times)
        return found if math.isfinite(found) else None

    axes = search.space.axes
    trials = (
        TrialReport({name: t.config[name] for name in axes if name in t.config}, total(t.times))
        for t in search.trials
    )
    original = np.min([each.times for each in search.originals], axis=0)
    return SearchReport(kernel, total(original), tuple(trials))


def _require_times(
    examiner: LaunchAnalyzer, uses: Sequence[Use], trials: Sequence[ConfigTrial], what: str
) -> None:
    """Raises `Unmeasured` if some launch has no time from any trial, though it may fit."""
    for position, use in enumerate(uses):
        is_untimed = all(math.isinf(trial.times[position]) for trial in trials)
        if is_untimed and (cause := examiner.failure(use, (trial.config for trial in trials))):
            raise examiner.unmeasured(what, cause)


def _originals(examiner: LaunchAnalyzer, uses: Sequence[Use], bench: Bench) -> list[ConfigTrial]:
    configs = list({config_key(c): c for use in uses for c in examiner.contenders(use)}.values())
    bench.prepare(configs)
    trials = bench.together(configs)
    _require_times(examiner, uses, trials, f"{uses[0].view.kernel} cannot be timed as it is")
    return trials


def explore(
    examiner: LaunchAnalyzer,
    uses: Sequence[Use],
    axes: dict[str, list[Any]],
    configs: Sequence[Config],
    screen: Screen,
    plan: SearchSetup,
    start: float,
) -> Explored:
    """Raises `OutOfTime` if the budget, which runs from `start`, does not cover the original."""
    variant = examiner.variant
    seconds = plan.budget or _DEFAULT_SECONDS
    bench = Bench(examiner, uses, plan.device, screen)
    variant.deadline = start + plan.budget if plan.budget else math.inf
    originals = _originals(examiner, uses, bench)
    start = start if plan.budget else time.monotonic()
    variant.deadline = time.monotonic() + _RANKING_SHARE * (start + seconds - time.monotonic())
    ranked = space.ranked(axes, configs, examiner, uses)
    if not ranked.configs:
        for use in uses:
            if cause := examiner.failure(use, configs):
                raise examiner.unmeasured(f"no config of {use.view.kernel} can be ranked", cause)
        return Explored(originals, [], 0, 0, None, time.monotonic() >= variant.deadline)
    effort = MEASURED if plan.device else PREDICTED
    if plan.only_stored:
        effort = Effort(0, 0)
    elif plan.short:
        effort = _SHORT
    elif plan.budget and plan.device:
        effort = replace(effort, max_trials=_MOST_TRIALS)
    variant.deadline = start + seconds * (_TRYING_SHARE if plan.device else 1)
    fixed = {name: value for name, value in configs[0].items() if name not in axes}
    subject = _subject(examiner, uses, plan.device, fixed)
    if plan.sampler in BASELINES:
        # It has a study of its own, or it would only resume another sampler's.
        subject = replace(subject, launches=f"{subject.launches} {plan.sampler}")
    pruner = ThresholdPruner(upper=TOO_SLOW) if plan.device else NopPruner()
    with store.opened(plan.studies, subject, ranked) as stored:
        search = Search(
            ranked,
            bench,
            effort,
            variant.deadline,
            originals,
            stored.trials(),
            stored.hints(),
            plan.sampler,
            pruner,
        )
        resumed = len(search.trials)
        kernel = uses[0].view.kernel
        if resumed and not plan.only_stored:
            plan.progress(f"  {kernel}: resuming after {resumed} stored trials")

        def on_trial(trial: ConfigTrial) -> None:
            stored.add(trial)
            line = _line(trial, search, time.monotonic() - start, subject.basis)
            plan.progress(f"  {kernel} {line}")

        search.on_trial = on_trial
        trials = search.run()
    # Trials that were to be made beforehand had their own time.
    is_cut_short = plan.only_stored or time.monotonic() >= variant.deadline
    if not plan.only_stored:
        failed = [ConfigTrial(config, [math.inf] * len(uses)) for config in search.misfits]
        _require_times(examiner, uses, [*trials, *failed], f"every trial of {kernel} failed")
    variant.deadline = start + seconds
    progress = _progress(kernel, search)
    if plan.device and trials:
        finalists = shortlist.finalists(trials, ranked.weights)
        leaders = shortlist.finalists(originals, ranked.weights, extra=1)
        with contextlib.suppress(OutOfTime):
            again = bench.together([trial.config for trial in (*leaders, *finalists)], final=True)
            originals = again[: len(leaders)]
            finalists = again[len(leaders) :]
            _require_times(examiner, uses, originals, f"{kernel} cannot be timed as it is")
            _require_times(examiner, uses, finalists, f"the best trials of {kernel} failed")
        return Explored(originals, finalists, len(trials), resumed, progress)
    return Explored(originals, trials, len(trials), resumed, progress, is_cut_short)
