"""Tunes one kernel: from its free settings to the source with its configs written in."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from xeforge._analysis.index import index
from xeforge._autotune import keys, shortlist, space, writeback
from xeforge._autotune import tunables as freedoms
from xeforge._autotune.exploration import Explored, SearchSetup, explore
from xeforge._autotune.output import Output
from xeforge._autotune.screen import Screen
from xeforge._autotune.study import ConfigTrial
from xeforge._autotune.tunables import Freedom
from xeforge._core.calls import Config
from xeforge._core.errors import OutOfTime
from xeforge._core.reports import SearchReport
from xeforge._core.verdicts import Probe
from xeforge._perf.launch_analyzer import LaunchAnalyzer, Use
from xeforge._perf.speed import MEASURED_MARGIN
from xeforge._verify.variations import ODD_SIZES
from xeforge._verify.verifier import Verifier

_PREDICTED_MARGIN = 0.05
_ALIGNMENT = 16


@dataclass
class Tuning:
    reason: str = ""
    """Why nothing is proposed."""
    pinned: dict[str, str] = field(default_factory=dict)
    text: str = ""
    trials: int = 0
    resumed: int = 0
    """How many of the trials an earlier run made."""
    seconds: float | None = None
    """How long the search took, before its choices were checked."""
    time: float = math.inf
    """For all recorded launches, each with the best config that was tried, and their torch ops."""
    probes: list[Probe] = field(default_factory=list)
    """For fixed choices: what takes each of them at any size, to be verified."""
    replaces_autotuner: bool = False
    """Whether fixed choices were asked for in place of one, so that they need not be faster."""
    progress: SearchReport | None = None
    out_of_time: bool = False
    """Whether the budget ended before any trial, which is no finding about any config."""
    failed: bool = False
    """Whether it ended for want of times, which is none either."""


@dataclass
class Tuner:
    current: LaunchAnalyzer
    kernel: str
    verifiers: Sequence[Verifier]
    """One for each operation that launches the kernel."""
    autotune: bool
    plan: SearchSetup
    only: Sequence[str] = ()
    """The settings that may change, with `tiles` for all of those. By default, any."""
    is_captured: bool = False
    """Whether the workload launches it in a graph capture, where an autotuner can time nothing."""

    _sites: set[tuple[str, int]] | None = None
    """The function and position of each launch that is tuned, once those are known."""

    def _is_tuned(self, examiner: LaunchAnalyzer, use: Use) -> bool:
        if use.view.kernel != self.kernel or use.view.file != examiner.variant.setup.path:
            return False
        site = index(examiner.variant.text).site_at(use.view.line)
        return self._sites is None or (
            site is not None and (site.function, site.position) in self._sites
        )

    def _uses(self, examiner: LaunchAnalyzer) -> list[Use]:
        every = examiner.all_uses(verifier.operation for verifier in self.verifiers)
        return [use for use in every if self._is_tuned(examiner, use)]

    def _odd_use(self, examiner: LaunchAnalyzer) -> Use | None:
        for verifier in self.verifiers:
            for trial in verifier.reference.trials():
                if trial.case.label == ODD_SIZES:
                    for use in examiner.uses(verifier.operation, trial.case.call):
                        if self._is_tuned(examiner, use):
                            return use
        return None

    def _check(self, examiner: LaunchAnalyzer, config: Config, thorough: bool) -> str:
        problems = (
            each.screen(examiner.variant, self.kernel, config, thorough) for each in self.verifiers
        )
        return next(filter(None, problems), "")

    def _fitting(
        self, examiner: LaunchAnalyzer, trials: list[ConfigTrial], fixed: bool
    ) -> list[ConfigTrial]:
        """Those that also fit where a later call with the same guard or key compiles otherwise."""
        odd = self._odd_use(examiner)
        recorded = self._uses(examiner)[0].view.constants
        flags = [name for name, value in recorded.items() if isinstance(value, bool)]
        if fixed and odd and any(odd.view.constants.get(n) != recorded[n] for n in flags):
            # A flag takes another path at other sizes.
            facts = examiner.each(lambda trial: examiner.facts(odd, trial.config), trials)
            trials = [trial for trial, f in zip(trials, facts, strict=True) if f is None or f.fits]
        for use in self._uses(examiner):
            if any(size % _ALIGNMENT for size in keys.sizes(use.view).values()):
                # Aligned loads are fetched ahead, into more shared memory, as the estimate assumes.
                times = [examiner.predict(use, trial.config, compiled=False) for trial in trials]
                trials = [t for t, time in zip(trials, times, strict=True) if math.isfinite(time)]
        return trials

    def _shared_bytes(self, examiner: LaunchAnalyzer, trials: Sequence[ConfigTrial]) -> float:
        """The most that any of them needs. With no compiler to ask, a dot may need all there is."""

        def needed(use: Use, config: Config) -> float:
            if facts := examiner.facts(use, config):
                return facts.shared_bytes
            profile = examiner.profile(use, config)
            return math.inf if profile and profile.dots else 0

        return max(needed(use, trial.config) for use in self._uses(examiner) for trial in trials)

    def _pick(
        self, output: Output, fresh: list[ConfigTrial], before: list[float], screen: Screen
    ) -> list[ConfigTrial]:
        margin = MEASURED_MARGIN if self.plan.device else _PREDICTED_MARGIN
        weights = [use.weight for use in self._uses(self.current)]
        while True:
            chosen = shortlist.pick(fresh, before, weights, output.groups, margin, False)
            if not self.plan.device and not output.is_fixed:
                # A config that is only there in case the prediction is wrong is not worth a guard.
                needed = [trial.config for trial in chosen]
                plain = [trial for trial in fresh if not output.adds_guard(needed, trial.config)]
                chosen = shortlist.pick(plain, before, weights, output.groups, margin, True)
            if not (wrong := [trial for trial in chosen if not screen(trial.config)]):
                return chosen
            fresh = [trial for trial in fresh if trial not in wrong]

    def _choose(
        self,
        freedom: Freedom,
        examiner: LaunchAnalyzer,
        output: Output,
        explored: Explored,
        screen: Screen,
        tuning: Tuning,
    ) -> None:
        uses = self._uses(examiner)
        originals = explored.originals
        trials = explored.finalists
        margin, basis = (
            (MEASURED_MARGIN, "measured") if self.plan.device else (_PREDICTED_MARGIN, "predicted")
        )
        before = [min(times) for times in zip(*(trial.times for trial in originals), strict=True)]
        fresh = [trial for trial in trials if trial.config not in uses[0].view.declared]
        chosen = self._pick(output, self._fitting(examiner, fresh, output.is_fixed), before, screen)
        weights = [use.weight for use in uses]
        best = map(min, zip(before, *(trial.times for trial in chosen), strict=True))
        tuning.time = sum(weight * each for weight, each in zip(weights, best, strict=True))
        # A rewrite may have moved work to torch, which no config changes.
        calls = {id(use.call): use for use in uses}.values()
        tuning.time += sum(u.call.count * examiner.torch_time(u.operation, u.call) for u in calls)
        if not trials and not output.replaces_autotuner:
            tuning.out_of_time = explored.is_cut_short
            tuning.reason = (
                "no other config could be tried within the budget"
                if explored.is_cut_short
                else "no other config both fits the target and is right at other sizes"
            )
        elif not chosen and not output.replaces_autotuner:
            timed = explored.trials - explored.untimed
            tuning.reason = (
                f"none of {timed} configs is {basis} to beat the original by {margin:.0%}"
            )
            if explored.untimed:
                tuning.reason += f", and {explored.untimed} more failed or did not fit"
        elif output.is_fixed:
            written = [*chosen, *originals] if freedom.autotune else chosen
            shared_bytes = self._shared_bytes(examiner, written)
            tuning.text, tuning.probes = output.fixed([*originals, *chosen], shared_bytes)
            tuning.replaces_autotuner = output.replaces_autotuner
            if not tuning.text:
                tuning.reason = "no test at its launch can tell the calls that a faster config fits"
        else:
            tuning.text = output.autotuned([trial.config for trial in chosen])

    def _search(
        self,
        freedom: Freedom,
        examiner: LaunchAnalyzer,
        output: Output,
        axes: dict[str, list[Any]],
        tuning: Tuning,
        start: float,
    ) -> None:
        screen = Screen(freedom, partial(self._check, examiner))
        configs = space.all_configs(freedom, axes)
        try:
            explored = explore(
                examiner, self._uses(examiner), axes, configs, screen, self.plan, start
            )
        except OutOfTime:
            tuning.reason = "the budget ran out before the original was timed"
            tuning.out_of_time = True
            return
        examiner.variant.deadline = math.inf
        tuning.trials = explored.trials
        tuning.resumed = explored.resumed
        tuning.seconds = time.monotonic() - start
        tuning.progress = explored.progress
        self._choose(freedom, examiner, output, explored, screen, tuning)
        tuning.pinned |= screen.reasons()

    def _choices(
        self, freedom: Freedom, examiner: LaunchAnalyzer, output: Output
    ) -> dict[str, list[Any]]:
        choices = space.choices(freedom, examiner, self._uses(examiner)[0])
        for name in output.unshrinkable:
            choices[name] = [size for size in choices[name] if size >= output.floor[name]]
        for name in choices if self.only else ():
            if ("tiles" if name in freedom.tiles else name) not in self.only:
                choices[name] = [freedom.original.get(name)]
        return choices if any(len(values) > 1 for values in choices.values()) else {}

    def run(self) -> Tuning:
        variant = self.current.variant
        start = time.monotonic()
        module = index(variant.text)
        uses = self._uses(self.current)
        if not uses:
            operations = (verifier.operation for verifier in self.verifiers)
            files = (use.view.file for use in self.current.uses_of(self.kernel, operations))
            other = os.path.basename(min(files, default="")) or "another file"
            return Tuning(f"only {other} launches it, and cannot be edited")
        fixed = not self.autotune or self.is_captured
        untried = {n: line for each in self.verifiers for n, line in each.untried_in(self.kernel)}
        freedom = freedoms.analyse(module, self.kernel, uses, self.current.target, fixed, untried)
        tuning = Tuning(freedom.blocked, freedom.pinned)
        if freedom.blocked:
            return tuning
        self._sites = {(each.site.function, each.site.position) for each in freedom.sites}
        with variant.with_text(writeback.opened(module, freedom)) as searched:
            examiner = LaunchAnalyzer(searched)
            odd = self._odd_use(examiner)
            output = Output(
                freedom,
                self.current,
                self._uses(self.current),
                odd.view if odd else None,
                self.autotune,
                self.is_captured,
                any(e.sums_in_half for each in self.verifiers for e in each.reference.explorers),
            )
            if choices := self._choices(freedom, examiner, output):
                self._search(freedom, examiner, output, choices, tuning, start)
            else:
                tuning.reason = "none of its settings is free"
        return tuning
