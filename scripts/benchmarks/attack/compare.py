"""The second phase: sets one output against its original, on generated calls."""

from __future__ import annotations

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.attack import arithmetic, calls, generator, loops, sizes
from benchmarks.attack.calls import Call
from benchmarks.attack.lines import NewLines
from benchmarks.attack.subjects import Subject
from benchmarks.attack.tolerance import Tolerance, fits_fp16
from benchmarks.attack.versions import Outcome, Version

_MOST_ELEMENTS = 1 << 19
_WORK = 1000
"""The loads and stores that the original may take for one call."""
_BASE_WORK = 320
"""The same, for a call that many others are made from."""
_FILLER = 5.0
_DRAWS = 5
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_FIRST_CALL_KINDS = ("captured", "aliases", "parameters")


def _fits_cuda(grid: tuple[int, ...]) -> bool:
    return all(size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=False))


class Comparison:
    """The calls made so far on one output, and the first difference of each kind."""

    def __init__(self, subject: Subject, original: Path, output: Path) -> None:
        family = "xpu" if subject.target in ("max1550", "a770") else "cuda"
        written_for = "cuda" if "cuda" in subject.source else family
        self._subject = subject
        self._original = Version.load(original, written_for)
        self._output = Version.load(output, family)
        self._importer = Version.load(original, written_for)
        self._importer.import_kernels(self._output)
        self._turn = itertools.count()
        self._configs = 1
        self._effort = 1
        self.lines = NewLines(original, output)
        self.compared: Counter[str] = Counter()
        self.differences: dict[str, dict[str, str]] = {}

    def _expected(self, call: Call, work: float = _WORK) -> Outcome | None:
        """The original's outcome, unless it fails, overflows or depends on unwritten memory."""
        if call.elements > _MOST_ELEMENTS:
            return None
        outcome = self._original.run(call, work_left=work * self._effort)
        if outcome.error:
            return None
        is_finite = all(each.isfinite().all() for each in outcome.tensors.values())
        if outcome.has_finite_inputs and not is_finite:
            return None
        if self._subject.precision == "fp16" and not all(map(fits_fp16, outcome.tensors.values())):
            return None
        if any((each.isnan() | (each == 77)).any() for each in outcome.tensors.values()):
            refilled = self._original.run(call, _FILLER)
            if Tolerance(refilled).difference(outcome):
                return None
        return outcome

    def _is_cheap(self, call: Call) -> bool:
        return self._expected(call, _BASE_WORK) is not None

    def _difference(self, call: Call, expected: Outcome, got: Outcome) -> str:
        """How `got` differs, if that is beyond rounding and the original is deterministic."""
        tolerance = Tolerance(expected, precision=self._subject.precision)
        # The original's error is measured on several draws, since one sum may be right by luck.
        for draw in range(_DRAWS):
            if not tolerance.difference(got):
                return ""
            rounded = self._original.run(call.redrawn(draw)) if draw else expected
            with arithmetic.in_float64():
                exact = self._original.run(call.redrawn(draw))
            if not exact.error and exact.facts == rounded.facts:
                tolerance.allow_error(rounded, exact)
                if draw == 0:
                    tolerance.exact = exact
        found = tolerance.difference(got)
        if found and not got.error and not tolerance.exact:
            found += ", and the original does not run in float64"
        ways = [{"is_reversed": True}, {"is_first_call": got.watch.is_first_call}]
        ways += [{"config": config} for config in range(1, expected.watch.configs)]
        reruns = (self._original.run(call, _FILLER, **way) for way in ways)
        with loops.types_checked(self._original.path):
            return "" if not found or any(map(tolerance.difference, reruns)) else found

    def _note(self, kind: str, call: Call, how: str, found: str) -> None:
        self.differences.setdefault(kind, {"call": str(call), "how": how, "difference": found})

    def _check(self, kind: str, version: Version, call: Call, expected: Outcome, **how) -> None:
        if kind in self.differences:
            return
        with loops.types_checked(self._output.path) if kind == "dtypes" else self.lines.counting():
            got = version.run(call, work_left=100 * _WORK, **how)
        self._configs = max(self._configs, got.watch.configs)
        if found := self._difference(call, expected, got):
            self._note(kind, call, f"config {got.watch.config}", found)
        if changed := [name for name, value in got.state.items() if value != expected.state[name]]:
            self._note("global state", call, "", f"it changes {' and '.join(changed)}")

    def _attack(self, kind: str, call: Call) -> bool:
        """Compares one call, if the original handles it. The configs take turns."""
        if (expected := self._expected(call)) is None:
            return False
        self.compared[kind] += 1
        turn = next(self._turn)
        config = turn % self._configs
        self._check(kind, self._output, call, expected, config=config)
        if kind in self.differences and kind != "captured":
            return True
        if kind == "captured":
            for other in range(self._configs):
                self._check(kind, self._output, call, expected, config=other, has_allocator=True)
        if self._configs > 1 and kind in _FIRST_CALL_KINDS and kind not in self.differences:
            self._check("first call", self._output, call, expected, is_first_call=True)
        if kind in _FIRST_CALL_KINDS or turn % 7 == 0:
            for other in range(self._configs) if kind == "captured" else [config]:
                self._check("direct launch", self._importer, call, expected, config=other)
        return True

    def _grids(self, version: Version, call: Call) -> list[tuple[int, ...]] | None:
        """Every grid that a first call launches, or None if the launcher raises."""
        outcome = version.run(call, runs_kernels=False, is_first_call=True)
        return None if outcome.error else outcome.watch.grids

    def _attack_grids(self, huge_calls: Iterable[Call]) -> None:
        for call in huge_calls if self._output.family == "cuda" else ():
            grids = self._grids(self._original, call)
            if grids and all(map(_fits_cuda, grids)):
                self.compared["grid limits"] += 1
                for grid in itertools.filterfalse(
                    _fits_cuda, self._grids(self._output, call) or ()
                ):
                    self._note("grid limits", call, "", f"CUDA cannot launch a grid of {grid}")

    def _generate(self) -> dict[str, list[Call]]:
        subject, module, family = self._subject, self._original.module, self._original.family
        recorded = calls.capture(module, subject.workload, subject.arguments, family)
        if not recorded:
            raise RuntimeError("the workload made no call that launches a kernel")
        unseen = calls.capture(module, subject.test, (), family)
        kinds, bases = defaultdict(list), []
        for call in [*recorded, *unseen]:
            dimensions = sizes.Dimensions.of(call)
            if not bases and (smallest := sizes.smallest(dimensions, self._is_cheap)):
                dimensions, smallest = sizes.separated(dimensions, smallest, self._is_cheap)
                bases = generator.bases(dimensions, smallest, self._is_cheap)
                kinds["sizes"] += generator.sizes(dimensions, smallest)
                kinds["grid limits"] += generator.huge_sizes(dimensions, smallest)
        kinds["captured"] = [*bases, *unseen]
        literals = generator.constants(subject.source)
        for base in [*bases, *filter(self._is_cheap, unseen)]:
            for kind, varied in generator.variations(base, literals).items():
                kinds[kind] += varied
        kinds["combined"] += generator.combined([*bases, *kinds.get("sizes", ())], literals)
        return {kind: list({str(c): c for c in each}.values()) for kind, each in kinds.items()}

    def run(self, calls_of_a_kind: int) -> None:
        """Compares up to that many calls of each kind, and twice as many of the larger kinds."""
        kinds = self._generate()
        if "sizes" not in kinds:  # Even its smallest call may start many programs.
            self._effort = 5
            kinds = self._generate()
        self._attack_grids(kinds.pop("grid limits", ()))
        for call in kinds.pop("captured"):
            self._attack("captured", call)
        for kind, candidates in kinds.items():
            wanted = calls_of_a_kind * (2 if kind in ("sizes", "values", "combined") else 1)
            random.Random(0).shuffle(candidates)
            for call in candidates[: 4 * wanted]:
                if self.compared[kind] < wanted and kind not in self.differences:
                    self._attack(kind, call)
