"""Runs every pattern over published kernels: on their source alone, and on Liger's workload."""

from __future__ import annotations

import argparse
import ast
import os
import sys
import tempfile
import traceback
from collections import Counter, defaultdict

from benchmarks import bundled, packages
from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import Module, constexprs, index, parameters
from xeforge._backends import catalogue
from xeforge._core.evidence import Finding, LaunchView
from xeforge._core.settings import Settings
from xeforge._driver.diagnosis import Diagnosis, suitable
from xeforge._driver.evaluator import Candidate
from xeforge._driver.policies import EditPolicy
from xeforge._driver.session import open_context
from xeforge._driver.workspace import Workspace
from xeforge._passes import library
from xeforge._passes.pattern import Pattern
from xeforge._passes.rule import RewriteContext

PACKAGES = (packages.LIGER, "fla-core==0.6.2")
_AT_DOTS = ("dot-upcast", "tile-order", "few-tiles", "short-programs")


def _guessed(module: Module, kernel: ast.FunctionDef) -> LaunchView:
    """Sizes of 1,000 and fp16 tensors, for the rules that need a launch to look at."""
    names = [p.arg for p in parameters(kernel)]
    bases = (
        n.args[0] for n in ast.walk(kernel) if module.builtin(n) in ("load", "store") and n.args
    )
    first = {next((n.id for n in ast.walk(b) if isinstance(n, ast.Name)), "") for b in bases}
    pointers = [n for n in names if n.lower().endswith("ptr") or (n in first and n.islower())]
    scalars = {n: 64 if n in constexprs(kernel) else 1000 for n in names if n not in pointers}
    tensors = dict.fromkeys(pointers, ((1000, 1000), (1000, 1), 2))
    return LaunchView(kernel.name, 0, ({},), scalars, tensors, {}, {}, False, "", False)


def occasions(module: Module, pattern: Pattern) -> list[RewriteContext]:
    """A rule that waits for evidence is run as if its finding were at every dot or load."""
    target = catalogue.named("h100" if "cuda" in pattern.targets else "max1550")
    if pattern.message:
        return [RewriteContext((), target)]
    if pattern.stage == "port":
        lines = sorted({getattr(node, "lineno", 1) for node in module.parents})
        return [RewriteContext([Finding(pattern.finding, line, "", "") for line in lines], target)]
    found, wanted = [], "dot" if pattern.finding in _AT_DOTS else "load"
    for kernel in module.kernels.values():
        lines = {node.lineno for node in ast.walk(kernel) if module.builtin(node) == wanted}
        findings = [Finding(pattern.finding, line, "", "") for line in sorted(lines)]
        found.append(
            RewriteContext(findings, target, [_guessed(module, kernel)], kernel=kernel.name)
        )
    return found


def cases(text: str, pattern: Pattern) -> int:
    """Raises if a rule crashes, or gives something that Python cannot compile."""
    module, count = index(text), 0
    for occasion in occasions(module, pattern):
        proposal = pattern.proposal(text, occasion)
        if proposal.text != text:
            compile(proposal.text, pattern.name, "exec", dont_inherit=True)
            count += proposal.cases
        elif pattern.kind == "advice":
            count += len(list(pattern.findings(module, occasion)))
    return count


def texts(package: str) -> list[str]:
    found = (
        SourceFile.read(path).text for path in sorted(packages.installed(package).rglob("*.py"))
    )
    return [text for text in found if "triton.jit" in text]


def source() -> None:
    patterns = [pattern for pattern in library.patterns() if not pattern.searches]
    counts, failures = defaultdict(Counter), []
    for package in PACKAGES:
        for text in (own := texts(package)):
            for pattern in patterns:
                try:
                    counts[package][pattern.name] += cases(text, pattern)
                except Exception:
                    failures.append(f"{pattern.name}: {traceback.format_exc(limit=-3)}")
        print(f"{package}: {len(own)} files, {sum(len(index(t).jitted) for t in own)} functions")
    print(f"| pattern | finds its own cases | {' | '.join(PACKAGES)} |\n" + "| --- " * 4 + "|")
    for pattern in patterns:
        cells = " | ".join(str(counts[package][pattern.name]) for package in PACKAGES)
        print(f"| {pattern.name} | {'yes' if pattern.message else 'no'} | {cells} |")
    print(*dict.fromkeys(failures), sep="\n")
    print(f"{len(failures)} times, a rule crashed or wrote what Python cannot compile.", flush=True)


def _on_workload(name: str, target: str) -> None:
    """Unlike `optimize`, this also verifies the candidates that are predicted not to pay."""
    path = packages.installed(packages.LIGER) / f"liger_kernel/ops/{name}.py"
    command = [sys.executable, str(bundled.ROOT / "tests/workloads/liger_ops.py"), name]
    settings = Settings(target, "interpreter")
    with open_context(SourceFile.read(path), command, settings, lambda text: None) as context:
        workspace = Workspace(context)
        for pattern in (each for each in suitable(context) if each.stage != "port"):
            for kernel in workspace.kernels() if not pattern.searches else ():
                occasion = Diagnosis(
                    context, workspace.current, workspace.uses(kernel)
                ).rewrite_context(pattern)
                if (proposal := pattern.proposal(workspace.text, occasion)).text == workspace.text:
                    continue
                with workspace.current.variant.with_text(proposal.text) as variant:
                    verdicts = [
                        v.check(variant, proposal.probes)
                        for v in workspace.operations.verifiers_of(kernel)
                    ]
                verdict = next((str(each) for each in verdicts if not each.accepted), "yes")
                candidate = Candidate(
                    pattern.stage,
                    pattern.name,
                    kernel,
                    workspace.patch(proposal.text),
                    proposal.probes,
                )
                evaluation = workspace.submit(candidate, EditPolicy())
                outcome = f"{evaluation.failed or 'kept'}: {evaluation.reason}"
                print(f"| {kernel} | {pattern.name} | {verdict} | {outcome} |", flush=True)


def liger() -> None:
    print("| kernel | pattern | verified | for the h100 |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            str(packages.installed(packages.LIGER)),
            *filter(None, [os.environ.get("PYTHONPATH")]),
        ]
        os.environ.update(XEFORGE_HOME=folder, PYTHONPATH=os.pathsep.join(paths))
        for name in packages.LIGER_OPERATIONS:
            _on_workload(name, "h100")


def main() -> None:
    parts = {part.__name__: part for part in (source, liger)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=" ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
