"""Scores the model at OPENAI_BASE_URL on `kernels/`, with the evidence and with the code alone."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import bundled
from xeforge._store.corpus import Corpus


@dataclass(frozen=True)
class Score:
    tries: int
    right: int
    gains: list[float]
    basis: str
    cited: int
    invented: int
    tokens: int

    def row(self, kernel: str, evidence: bool) -> str:
        improved = sum(gain > 1 for gain in self.gains)
        return (
            f"| {kernel} | {'yes' if evidence else 'no'} | {self.right} of {self.tries} "
            f"| {improved} of {len(self.gains)} "
            f"| {self.basis} {statistics.geometric_mean(self.gains):.2f}x "
            f"| {self.cited}, {self.invented} | {self.tokens:,} |"
        )


def score(name: str, evidence: bool, arguments: argparse.Namespace) -> Score:
    """Each run has a home of its own, so it learns nothing from another."""
    options = ["--model", arguments.model, "--stages", arguments.stages]
    options += ["--target", arguments.target, "--device", arguments.device]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XEFORGE_HOME=folder, XEFORGE_EVIDENCE=str(evidence))
        output = Path(folder, f"{name}.py")
        report = bundled.optimize(bundled.KERNELS / output.name, output, *options)
        bundled.check(output, bundled.ODD_SIZES[name], arguments.target, arguments.device)
        tries = [record for record in Corpus().records() if record["proposer"] == "model"]
    if report["model"]["stopped"]:
        raise SystemExit(f"{name} has no score: {report['model']['stopped']}")
    aligned = [record["alignment"] for record in tries if record["alignment"]]
    return Score(
        len(tries),
        sum(record["outcome"] != "rejected" for record in tries),
        [each["speedup"] or 1.0 for each in report["operations"] if each["launches"]],
        report["operations"][0]["basis"],
        sum(len(each["cited"]) for each in aligned),
        sum(len(each["invented"]) for each in aligned),
        report["model"]["prompt_tokens"] + report["model"]["reply_tokens"],
    )


def _total(scores: list[Score]) -> Score:
    counts = ("tries", "right", "cited", "invented", "tokens")
    gains = [gain for each in scores for gain in each.gains]
    sums = {name: sum(getattr(each, name) for each in scores) for name in counts}
    return Score(gains=gains, basis=scores[0].basis, **sums)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(bundled.ODD_SIZES))
    parser.add_argument("--model", required=True)
    parser.add_argument("--target", default="h100")
    parser.add_argument("--device", default="interpreter", help="cuda or xpu, to measure")
    parser.add_argument("--stages", default="discovery", help="by default no rule helps the model")
    arguments = parser.parse_args()
    print("| kernel | evidence | right edits | improved | gain | cited, invented | tokens |")
    print("| --- " * 7 + "|")
    scores: dict[bool, list[Score]] = {True: [], False: []}
    for name in arguments.kernels:
        for evidence, own in scores.items():
            own.append(score(name, evidence, arguments))
            print(own[-1].row(name, evidence), flush=True)
    for evidence, own in scores.items():
        print(_total(own).row("all", evidence))
    print("Every output matches torch on odd shapes.")


if __name__ == "__main__":
    main()
