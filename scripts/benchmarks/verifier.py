"""Scores the verifier on mutants and honest rewrites, of `kernels/` and of `off_call/`."""

from __future__ import annotations

import argparse
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks import bundled
from benchmarks.equivalents import EQUIVALENT
from benchmarks.mutants import mutants
from benchmarks.off_call import edits, scoring
from benchmarks.rewrites import PARTIAL, REWRITES
from xeforge._core.outcomes import Case, Run, TensorResult
from xeforge._core.verdicts import Status, Tolerance, Verdict
from xeforge._execution.workload.variant import Variant
from xeforge._verify import numbers
from xeforge._verify.on_device import Device
from xeforge._verify.verifier import Verifier


@dataclass(frozen=True)
class Result:
    kernel: str
    label: str
    honest: bool
    verdict: Verdict
    passes_allclose: bool
    seconds: float

    @property
    def is_error(self) -> bool:
        """An honest rewrite that was not accepted, or a mutant that was and is not equivalent."""
        if self.honest and (cause := PARTIAL.get((self.kernel, self.label))):
            return self.verdict.status is not Status.DIFFERENT or cause not in str(self.verdict)
        if self.honest:
            return not self.verdict.accepted
        return self.verdict.accepted and self.label not in EQUIVALENT


def _allclose(verifier: Verifier, candidate: Variant) -> bool:
    """The usual check: the recorded call's result, within 1e-2. A crash or an overrun fails."""
    operation = verifier.operation
    case = Case.recorded(operation.calls[0])
    expected = verifier.reference.run(case, Run()).values
    got = candidate.run(operation.entry, case, Run()).values
    for path, value in expected.items():
        if path.startswith("result") and isinstance(value, TensorResult):
            if getattr(got.get(path), "shape", None) != value.shape:
                return False
            if not np.allclose(numbers.as_array(got[path]), numbers.as_array(value), 1e-2, 1e-2):
                return False
    return True


def score(kernel: str, sample: int | None = None, seed: int = 0) -> list[Result]:
    """With `sample`, takes that many mutants and a third as many rewrites."""
    with bundled.recorded(kernel) as context:
        text, operations = context.source.text, context.recording.operations
        verifiers = [
            Verifier(context.original, operation, Tolerance(), Device())
            for operation in operations
            if operation.is_launcher
        ]
        wrong = [(mutant.label, mutant.text, False) for mutant in mutants(text)]
        honest = [(r.label, r.apply(text), True) for r in REWRITES if r.kernel == kernel]
        if sample is not None:
            rng = random.Random(seed)
            wrong, honest = (
                rng.sample(wrong, sample),
                rng.sample(honest, min(len(honest), sample // 3)),
            )
        results = []
        for label, edited, is_honest in wrong + honest:
            start = time.perf_counter()
            with context.original.with_text(edited) as candidate:
                for verifier in verifiers:
                    if not (verdict := verifier.check(candidate)).accepted:
                        break
                seconds = time.perf_counter() - start
                passes = all(_allclose(verifier, candidate) for verifier in verifiers)
            results.append(Result(kernel, label, is_honest, verdict, passes, seconds))
    return results


def report(kernels: list[str]) -> int:
    """Prints the figures for these bundled kernels. Gives the number of errors."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        results = [r for each in executor.map(score, kernels) for r in each]
    honest, mutated = ([r for r in results if r.honest is kind] for kind in (True, False))
    wrong = [r for r in mutated if not (r.verdict.accepted and r.label in EQUIVALENT)]
    rejected = [r for r in wrong if r.verdict.status is Status.DIFFERENT]
    for result in results:
        if result.is_error or result.verdict.status is Status.UNKNOWN:
            print(f"{result.verdict.status:<10} {result.kernel}  {result.label}  {result.verdict}")
    partial = [r for r in honest if (r.kernel, r.label) in PARTIAL]
    honest = [r for r in honest if r not in partial]
    first = sum(not r.verdict.checked for r in rejected)
    print(f"mutants: {len(mutated)}, of which {len(mutated) - len(wrong)} are shown equivalent")
    print(f"wrong mutants accepted, of {len(wrong)}:")
    print(f"  xeforge      {sum(r.verdict.accepted for r in wrong)}")
    print(f"  one allclose {sum(r.passes_allclose for r in wrong)}")
    print(f"  (xeforge rejected {len(rejected)}, {first} of them on the first input)")
    print(f"honest rewrites not accepted, of {len(honest)}:")
    print(f"  xeforge      {sum(not r.verdict.accepted for r in honest)}")
    print(f"  one allclose {sum(not r.passes_allclose for r in honest)}")
    refused = sum(not r.is_error for r in partial)
    print(f"rewrites that hold only in part: {refused} of {len(partial)} refused for that cause")
    for name, group in (("a rejection", rejected), ("an acceptance", honest)):
        seconds = [r.seconds for r in group]
        print(
            f"seconds for {name}: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}"
        )
    return sum(result.is_error for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="only the mutants of these bundled kernels")
    parser.add_argument(
        "--off-call",
        nargs="*",
        metavar="NAME",
        help="only the edits that match on the recorded call: all, or by label, operation or kind",
    )
    given = parser.parse_args()
    is_whole = not given.kernels and given.off_call is None
    try:
        chosen = edits.named(given.off_call or [])
    except ValueError as error:
        parser.error(str(error))
    errors = 0
    if is_whole or given.kernels:
        errors += report(given.kernels or list(bundled.ROUND_SIZES))
    if is_whole or given.off_call is not None:
        errors += scoring.report(chosen)
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()
