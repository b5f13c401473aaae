"""Fuses a chain into one new operation, which is verified and timed like any other rewrite."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from xeforge._analysis.index import Module, bound, bound_by, index
from xeforge._core.calls import Operation
from xeforge._core.reports import OperationReport
from xeforge._driver.evaluator import Candidate
from xeforge._driver.optimize import FileOptimizer
from xeforge._driver.plan.agents import chains, inlining
from xeforge._driver.plan.agents.chains import ChainSite, OperationChain
from xeforge._driver.policies import EditPolicy
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.inventory import Node
from xeforge._driver.project.llm_context import describe_surroundings
from xeforge._driver.project.profile import scale_of
from xeforge._driver.project.resume import Memo
from xeforge._driver.project.whole_patch import failure_with
from xeforge._driver.session import Context, Surroundings
from xeforge._edit.definitions import definition, needed
from xeforge._edit.patch import Patch
from xeforge._passes import library
from xeforge._passes.rule import RewriteContext

_STAGES = ("discovery", "dtype", "fusion", "memory")


@dataclass(frozen=True)
class JoinedChain:
    """A chain that became one faster operation."""

    name: str
    added: Sequence[str]
    """The new top-level statements of the producer's file."""
    report: OperationReport
    saved: float
    in_torch: float
    """Microseconds, for all calls: what it gains, and what torch took of the chain."""


class Joiner:
    """Finds and fuses chains. The agents share one, so that no chain is verified twice."""

    def __init__(self, project: Codebase) -> None:
        self._project = project
        self._results = Memo[JoinedChain | None]()
        self.launchers = {(op.entry.file, op.entry.function): op for op in project.launchers}
        ran = {node for op in project.launchers for call in op.calls for node in call.stack}
        self._callers = sorted(node for node in ran if self._is_editable(node))
        self._names: dict[str, list[OperationChain]] = {}
        """The chains that would have each name."""
        settings = project.exact_settings
        self._settings = replace(settings, stages=tuple(s for s in settings.stages if s in _STAGES))
        self._fusions = [p for p in library.patterns(settings.patterns) if p.stage == "fusion"]

    def _is_editable(self, node: Node) -> bool:
        known = node in self._project.inventory.definitions
        return known and bool(node[1]) and node[1] not in self._project.protected(node[0])

    def _module(self, path: str, patch: Patch) -> Module:
        return index(self._project.text(path, patch))

    def sites(self, patch: Patch) -> list[ChainSite]:
        """Every chain in the callers that ran, as they read in `patch`."""
        found: list[ChainSite] = []
        for path, function in self._callers:

            def launcher(name: str, path: str = path) -> tuple[Node, ast.FunctionDef] | None:
                node = self._project.inventory.resolve(path, name)
                if node is None or node not in self.launchers or not self._is_editable(node):
                    return None
                definition = self._module(node[0], patch).functions.get(node[1])
                return (node, definition) if definition and "." not in node[1] else None

            if function in (module := self._module(path, patch)).functions:
                own = chains.sites(path, module, function, launcher)
                found += [site for site in own if chains.can_redirect(module, site)]
        return found

    def name(self, chain: OperationChain, patch: Patch) -> str:
        """An unused name made of the chain's parts, such as `linear_silu`."""
        words = re.findall(r"(\w+)\(|\.(m?T)\b|\s([-+*/])\s", chain.tail)
        signs = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
        parts = [signs.get("".join(word), "".join(word).lower()) for word in words]
        last = [chain.consumer[1].strip("_")] if chain.consumer else parts[:2]
        name = "_".join([chain.producer[1], *(last or ["then"])])
        files = {chain.producer[0], *(path for path, _ in self._callers)}
        taken = set[str]().union(*(bound_by(self._module(f, patch).tree.body) for f in files))
        others = self._names.setdefault(name, [])
        if chain not in others:
            others.append(chain)
        if chain != others[0]:
            name += f"_{others.index(chain) + 1}"
        while {name, f"{name}_kernel"} & taken:
            name += "_fused"
        return name

    def _home(self, site: ChainSite) -> str:
        """The producer's module, if the caller has the producer only by way of another."""
        path = site.chain.producer[0]
        inventory = self._project.inventory
        written = inventory.outlines[site.path].imports
        root, _, rest = ast.unparse(site.callee).partition(".")
        owner = ".".join(filter(None, [written.get(root, root), rest])).rpartition(".")[0]
        if owner.rpartition(".")[2] == os.path.basename(path).removesuffix(".py"):
            return ""
        return self._project.module_name(path)

    def applied(
        self, patch: Patch, made: Mapping[OperationChain, tuple[str, Sequence[str]]]
    ) -> Patch:
        """A patch with the chains replaced. `made` has their names and code, best first."""
        found = patch
        used = set[object]()
        chosen = list[ChainSite]()
        sites = (each for each in self.sites(patch) if each.chain in made)
        for site in sorted(sites, key=lambda each: list(made).index(each.chain)):
            if not site.nodes & used:
                chosen.append(site)
                used |= site.nodes
        names = {chain: name for chain, (name, _) in made.items()}
        for path in {site.path for site in chosen}:
            own = [site for site in chosen if site.path == path]
            homes = {site.chain: self._home(site) for site in own}
            found |= {path: chains.redirected(self._module(path, patch), own, names, homes)}
        for chain in dict.fromkeys(site.chain for site in chosen):
            path, producer = chain.producer
            text = self._project.text(path, found)
            found |= {path: inlining.with_definitions(text, producer, made[chain][1])}
        return found

    def _reference(self, chain: OperationChain, name: str) -> list[str]:
        """The chain as it was, in a function of its own: the reference."""
        lines = [f"def {name}({', '.join(chain.parameters)}):", "    import torch"]
        if chain.consumer and chain.consumer[0] != chain.producer[0]:
            owner = self._project.module_name(chain.consumer[0])
            lines.append(f"    from {owner} import {chain.consumer[1]}")
        return ["\n".join([*lines, f"    return {chain.expression()}"])]

    def _may_fuse(self, text: str, kernel: str) -> bool:
        context = RewriteContext((), self._project.session.target, kernel=kernel)
        return any(each.proposal(text, context).text != text for each in self._fusions)

    def _drafts(
        self, chain: OperationChain, name: str, patch: Patch
    ) -> Iterator[tuple[str, list[str]]]:
        """The drafts that are a change in themselves, or that a rule or an LLM might fuse."""
        path, producer = chain.producer
        home = self._module(path, patch)
        other = self._module(chain.consumer[0], patch) if chain.consumer else home
        inlined = inlining.inline(chain, name, home, other)
        for move, draft in inlining.drafts(inlined) if inlined else ():
            text = inlining.with_definitions(home.text, producer, draft.added())
            # Whether torch's operands can be fused shows only in their recorded shapes.
            is_hopeful = move or chain.operands or self._project.client
            if is_hopeful or self._may_fuse(text, f"{name}_kernel"):
                yield move, draft.added()

    def _improved(
        self, context: Context, plain: Patch, name: str, move: str, text: str
    ) -> JoinedChain | None:
        run = FileOptimizer(context, self._project.client)
        with contextlib.closing(run.workspace) as workspace:
            if not workspace.operations.verifiers:
                return None
            operation = workspace.operations.verifiers[0].operation
            kernel = f"{name}_kernel"
            others = set(index(workspace.text).functions) - {name}
            workspace.operations.protected |= dict.fromkeys(others, "other code uses it")
            draft = workspace.patch(text)
            if not move:
                workspace.evaluator.start_from(draft)
            elif workspace.submit(Candidate("fusion", move, kernel, draft), EditPolicy()).failed:
                return None
            run.improve({kernel: 1.0})
            run.forest().keep_if_harmless(
                lambda text: failure_with(self._project, plain | workspace.patch(text))
            )
            if not workspace.reports[operation.name].changed:
                return None
            baseline = workspace.evaluator.baseline
            if not context.comparator.compare(baseline, workspace.current, [operation]).wins:
                return None
            report = run.report().operations[0]
            time = replace(context.comparator, kernels_only=True).time
            in_kernels = sum(c.count * time(baseline, operation, c) for c in operation.calls)
            result = index(workspace.text)
            known = bound_by(index(context.source.text).tree.body) - {name}
        if not report.before or not report.after:
            return None
        own = (s for s in needed(result, [name]) if not bound(s) <= known)
        before = report.before.microseconds
        scale = scale_of(context.recording.operations[0])
        # These cite lines of a draft that the user never sees.
        report.findings = []
        report.verdict = report.verdict and replace(report.verdict, never_ran=())
        added = [inlining.tidied(definition(result, each)) for each in own]
        saved = scale * (before - report.after.microseconds)
        return JoinedChain(name, added, report, saved, scale * max(0, before - in_kernels))

    def _around(self, chain: OperationChain, operation: Operation) -> Surroundings:
        project = self._project
        aim = f"`{chain}` was put in one launcher, so that its steps can be fused"
        used = project.inventory.used_by(filter(None, [chain.producer, chain.consumer]))
        told = describe_surroundings(project, chain.producer[0], used, operation.calls, aim)
        return Surroundings(llm_context={operation.name: told})

    def _join(self, chain: OperationChain, patch: Patch) -> JoinedChain | None:
        project = self._project
        path = chain.producer[0]
        name = self.name(chain, patch)
        if not (drafts := list(self._drafts(chain, name, patch))):
            return None
        project.session.progress(f"agents: recording {chain}")
        plain = self.applied(patch, {chain: (name, self._reference(chain, name))})
        recording = project.run(plain, watched=[(path, name)])
        recorded = {(op.entry.file, op.entry.function): op for op in reversed(recording.operations)}
        if (operation := recorded.get((path, name))) is None:
            return None
        recording = replace(recording, operations=(replace(operation, is_launcher=True),))
        for move, added in drafts:
            text = self.applied(patch, {chain: (name, added)})[path]
            with project.context(path, recording, plain) as context:
                around = self._around(chain, operation) if project.client else Surroundings()
                own = replace(context, settings=self._settings, around=around)
                if joined := self._improved(own, plain, name, move, text):
                    return joined
        return None

    def join(self, chain: OperationChain, patch: Patch) -> JoinedChain | None:
        def attempt() -> JoinedChain | None:
            with self._project.noting_failure(f"joining {chain}"):
                return self._join(chain, patch)
            return None

        modules = [(self._module(n[0], patch), n[1]) for n in (chain.producer, chain.consumer) if n]
        code = (definition(m, s) for m, name in modules for s in needed(m, [name]))
        return self._results.get((chain, *code), attempt)
