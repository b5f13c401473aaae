"""Tunes one kernel: from its free settings to the source with its configs written in."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from xeforge._analysis.index import index
from xeforge._autotune import guards, shortlist, space, writeback
from xeforge._autotune.bench import TileChecker
from xeforge._autotune.exploration import SearchResult, SearchSetup, explore
from xeforge._autotune.output import ConfigWriter
from xeforge._autotune.space import Axes, ConfigTrial
from xeforge._autotune.tunables import Tunables, analyse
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
    """What tuning one kernel gave: the new source, or the reason why there is none."""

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
    """For fixed choices: edits that make small inputs take each one, so that it is verified."""
    replaces_autotuner: bool = False
    """Whether fixed choices were asked for in place of one, so that they need not be faster."""
    progress: SearchReport | None = None
    out_of_time: bool = False
    """Whether the budget ended before any trial, so that nothing is known of any config."""
    failed: bool = False
    """Whether it ended because nothing could be timed."""


@dataclass
class Tuner:
    """Searches one kernel's parameters, and writes the best configs into its source."""

    current: LaunchAnalyzer
    kernel: str
    verifiers: Sequence[Verifier]
    """One for each operation that launches the kernel."""
    autotune: bool
    setup: SearchSetup
    only: Sequence[str] = ()
    """The settings that may change, with `tiles` for all of those. By default, any."""
    is_captured: bool = False
    """Whether the workload launches it in a graph capture, where an autotuner can time nothing."""

    _sites: set[tuple[str, int]] | None = None
    """The function and position of each launch that is tuned, once those are known."""

    @property
    def _margin(self) -> float:
        return MEASURED_MARGIN if self.setup.device else _PREDICTED_MARGIN

    def _is_tuned(self, analyzer: LaunchAnalyzer, use: Use) -> bool:
        if use.view.kernel != self.kernel or use.view.file != analyzer.variant.setup.path:
            return False
        if self._sites is None:
            return True
        site = index(analyzer.variant.text).site_at(use.view.line)
        return site is not None and (site.function, site.position) in self._sites

    def _uses(self, analyzer: LaunchAnalyzer) -> list[Use]:
        every = analyzer.all_uses(verifier.operation for verifier in self.verifiers)
        return [use for use in every if self._is_tuned(analyzer, use)]

    def _odd_use(self, analyzer: LaunchAnalyzer) -> Use | None:
        """A launch whose sizes all differ, which shows what argument is which dimension."""
        for verifier in self.verifiers:
            for trial in verifier.reference.trials():
                if trial.case.label == ODD_SIZES:
                    for use in analyzer.uses(verifier.operation, trial.case.call):
                        if self._is_tuned(analyzer, use):
                            return use
        return None

    def _check(self, analyzer: LaunchAnalyzer, config: Config, thorough: bool) -> str:
        for verifier in self.verifiers:
            if problem := verifier.screen(analyzer.variant, self.kernel, config, thorough):
                return problem
        return ""

    def _fitting(
        self, analyzer: LaunchAnalyzer, trials: list[ConfigTrial], fixed: bool
    ) -> list[ConfigTrial]:
        """The trials that also fit for other calls that would pass the same guard or key."""
        odd = self._odd_use(analyzer)
        recorded = self._uses(analyzer)[0].view.constants
        flags = [name for name, value in recorded.items() if isinstance(value, bool)]
        if fixed and odd and any(odd.view.constants.get(n) != recorded[n] for n in flags):
            # A flag takes another path at other sizes.
            facts = analyzer.each(lambda trial: analyzer.facts(odd, trial.config), trials)
            trials = [trial for trial, f in zip(trials, facts, strict=True) if f is None or f.fits]
        for use in self._uses(analyzer):
            if any(size % _ALIGNMENT for size in guards.sizes(use.view).values()):
                # Aligned loads are fetched ahead, into more shared memory, as the estimate assumes.
                times = [analyzer.predict(use, trial.config, compiled=False) for trial in trials]
                trials = [t for t, time in zip(trials, times, strict=True) if math.isfinite(time)]
        return trials

    def _shared_bytes(self, analyzer: LaunchAnalyzer, trials: Sequence[ConfigTrial]) -> float:
        """The most that any of them needs. With no compiler to ask, a dot may need all there is."""

        def needed(use: Use, config: Config) -> float:
            if facts := analyzer.facts(use, config):
                return facts.shared_bytes
            profile = analyzer.profile(use, config)
            return math.inf if profile and profile.dots else 0

        return max(needed(use, trial.config) for use in self._uses(analyzer) for trial in trials)

    def _pick(
        self,
        writer: ConfigWriter,
        fresh: list[ConfigTrial],
        before: list[float],
        tiles: TileChecker,
    ) -> list[ConfigTrial]:
        """The trials that are worth writing, each of which passes the thorough check."""
        weights = [use.weight for use in self._uses(self.current)]
        while True:
            chosen = shortlist.pick(fresh, before, weights, writer.groups, self._margin, False)
            if not self.setup.device and not writer.is_fixed:
                # A config that is only there in case the prediction is wrong is not worth a guard.
                needed = [trial.config for trial in chosen]
                plain = [trial for trial in fresh if not writer.adds_guard(needed, trial.config)]
                chosen = shortlist.pick(plain, before, weights, writer.groups, self._margin, True)
            if not (wrong := [t for t in chosen if not tiles.passes_thoroughly(t.config)]):
                return chosen
            fresh = [trial for trial in fresh if trial not in wrong]

    def _why_none_wins(self, result: SearchResult) -> str:
        if not result.finalists or not result.report:
            if result.is_cut_short:
                return "no other config could be tried within the budget"
            return "no other config both fits the target and is right at other sizes"
        timed = sum(trial.microseconds is not None for trial in result.report.trials)
        basis = "measured" if self.setup.device else "predicted"
        reason = f"none of {timed} configs is {basis} to beat the original by {self._margin:.0%}"
        untimed = len(result.report.trials) - timed
        return f"{reason}, and {untimed} more failed or did not fit" if untimed else reason

    def _search(
        self, tunables: Tunables, analyzer: LaunchAnalyzer, writer: ConfigWriter, start: float
    ) -> Tuning:
        if not (axes := self._choices(tunables, analyzer, writer)):
            return Tuning("none of its settings is free", tunables.pinned)
        uses = self._uses(analyzer)
        tiles = TileChecker(tunables, partial(self._check, analyzer))
        configs = space.all_configs(tunables, axes)
        try:
            result = explore(analyzer, uses, axes, configs, tiles, self.setup, start)
        except OutOfTime:
            reason = "the budget ran out before the original was timed"
            return Tuning(reason, tunables.pinned, out_of_time=True)
        analyzer.variant.deadline = math.inf
        tuning = Tuning(resumed=result.resumed, progress=result.report)
        tuning.trials = len(result.report.trials) if result.report else 0
        tuning.seconds = time.monotonic() - start

        before = [min(times) for times in zip(*(t.times for t in result.originals), strict=True)]
        fresh = [trial for trial in result.finalists if trial.config not in uses[0].view.declared]
        chosen = self._pick(writer, self._fitting(analyzer, fresh, writer.is_fixed), before, tiles)
        tuning.pinned = tunables.pinned | tiles.reasons()
        best = map(min, zip(before, *(trial.times for trial in chosen), strict=True))
        tuning.time = sum(use.weight * each for use, each in zip(uses, best, strict=True))
        # A rewrite may have moved work to torch, which no config changes.
        calls = {id(use.call): use for use in uses}.values()
        tuning.time += sum(u.call.count * analyzer.torch_time(u.operation, u.call) for u in calls)
        if not chosen and not writer.replaces_autotuner:
            tuning.reason = self._why_none_wins(result)
            tuning.out_of_time = result.is_cut_short and not result.finalists
        elif writer.is_fixed:
            written = [*chosen, *result.originals] if tunables.autotune else chosen
            shared_bytes = self._shared_bytes(analyzer, written)
            tuning.text, tuning.probes = writer.fixed([*result.originals, *chosen], shared_bytes)
            tuning.replaces_autotuner = writer.replaces_autotuner
            if not tuning.text:
                tuning.reason = "no test at its launch can tell the calls that a faster config fits"
        else:
            tuning.text = writer.autotuned([trial.config for trial in chosen])
        return tuning

    def _choices(self, tunables: Tunables, analyzer: LaunchAnalyzer, writer: ConfigWriter) -> Axes:
        """The values to search, or nothing if no parameter has more than one."""
        choices = space.choices(tunables, analyzer, self._uses(analyzer)[0])
        for name in writer.unshrinkable:
            choices[name] = [size for size in choices[name] if size >= writer.floor[name]]
        for name in choices:
            if self.only and ("tiles" if name in tunables.tiles else name) not in self.only:
                choices[name] = [tunables.original.get(name)]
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
        tunables = analyse(module, self.kernel, uses, self.current.target, fixed, untried)
        if tunables.blocked:
            return Tuning(tunables.blocked, tunables.pinned)
        self._sites = {(each.site.function, each.site.position) for each in tunables.sites}
        with variant.with_text(writeback.opened(tunables)) as searched:
            analyzer = LaunchAnalyzer(searched)
            odd = self._odd_use(analyzer)
            odd_view = odd.view if odd else None
            uses = self._uses(self.current)
            in_half = any(e.sums_in_half for v in self.verifiers for e in v.reference.explorers)
            writer = ConfigWriter(
                tunables, self.current, uses, odd_view, self.autotune, self.is_captured, in_half
            )
            return self._search(tunables, analyzer, writer, start)
