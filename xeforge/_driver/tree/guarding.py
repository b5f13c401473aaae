"""Finds the guard behind which an edit of one launcher is right, by verifying it behind each."""

from __future__ import annotations

import ast
import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from xeforge._analysis.flow import Flow, flow_of
from xeforge._analysis.index import Module, index
from xeforge._analysis.syntax import and_operands, expression
from xeforge._core import modules
from xeforge._core.calls import LaunchRecord, Operation, constexprs_of
from xeforge._core.errors import Fault
from xeforge._core.outcomes import Case, Run
from xeforge._core.verdicts import Status
from xeforge._driver.tree.evidence import Evidence
from xeforge._driver.tree.pins import Pin, Vocabulary, covering
from xeforge._execution.workload.resize import SCALAR, places
from xeforge._execution.workload.variant import Variant
from xeforge._llm import argument_checks, specializing, structure
from xeforge._llm.argument_checks import Demand
from xeforge._passes.offload.chains import Untranslatable
from xeforge._passes.offload.guards import spelled
from xeforge._passes.offload.model_guards import layers_as_recorded
from xeforge._verify.branches import Branch
from xeforge._verify.comparer import CheckFailed
from xeforge._verify.domain import huge_tensors, summary
from xeforge._verify.guarded import conditions
from xeforge._verify.guarded.conditions import Arguments
from xeforge._verify.guarded.fast_path import ALWAYS, FastPath, reads_only
from xeforge._verify.guarded.lifting import Lifter, sufficient
from xeforge._verify.verifier import Verifier

Tests = tuple[str, ...]
_ROUNDS = 6
_LARGEST_TILE = 1 << 16
_MOST_TILES = 6
_BRIEF = Run(seconds=0.05)


def _launches(verifier: Verifier, version: Variant) -> list[LaunchRecord]:
    """Those of the recorded calls, with each config."""
    found: list[LaunchRecord] = []
    entry = verifier.operation.entry
    for case in (Case.recorded(call) for call in verifier.operation.calls):
        first = version.probe(entry, case, _BRIEF)
        others = (Run(dry="meta", counts_only=True, config=n) for n in range(1, first.configs))
        found += [
            *first.launches,
            *(x for run in others for x in version.run(entry, case, run).launches),
        ]
    return found


def _reads(module: Module, launches: Iterable[LaunchRecord], value: object) -> int:
    """How often kernels read a parameter that was given this value."""
    given = {
        (x.kernel, n)
        for x in launches
        for n, v in {**x.integers, **x.constants}.items()
        if type(v) is type(value) and v == value
    }
    kernels = module.kernels
    return sum(len(flow_of(module, kernels[k]).uses(name)) for k, name in given if k in kernels)


def unvaried(verifier: Verifier) -> dict[str, object]:
    """The sizes and scalars for which verification knows no other value than the recorded one."""
    found: dict[str, object] = {}
    explorers = verifier.reference.explorers
    for explorer in explorers:
        found |= {spelled(p): explorer.arguments[p] for p in summary.untried([explorer])}
        learned = explorer.original.learned
        grown = places(learned.at([3 * size for size in learned.recorded], sampled=True))
        handled = [places(trial.case.call) for trial in explorer.sized]
        for (path, axis), size in places(learned.call).items():
            is_stuck = all(each.get((path, axis), size) == size for each in handled)
            if axis != SCALAR and size > 1 and (size == grown[path, axis] or is_stuck):
                found[f"{spelled(path)}.shape[{axis}]"] = size
    return {text: value for text, value in found.items() if type(value) in (int, bool)}


def built_in(verifier: Verifier, before: Variant, edit: Variant) -> list[str]:
    """Those of them that the edited kernels read less often, or that the edit spells out."""
    if not (found := unvaried(verifier)):
        return []
    sides = [(index(each.text), _launches(verifier, each)) for each in (before, edit)]

    def literals(module: Module, value: object) -> int:
        functions = module.reachable([verifier.operation.entry.function])
        nodes = (n for f in functions for n in ast.walk(f) if isinstance(n, ast.Constant))
        return sum(node.value == value for node in nodes) if value not in (0, 1) else 0

    return [
        text
        for text, value in found.items()
        if _reads(*sides[1], value) < _reads(*sides[0], value)
        or literals(sides[1][0], value) > literals(sides[0][0], value)
    ]


def fused_layers(operation: Operation, before: Module, after: Module, edit: str) -> list[str]:
    """Tests of the layers that the function `edit` calls less often than a module's `forward` did.

    Verification varies neither their classes nor their settings. Raises `Fault`.
    """
    if not modules.is_forward(operation):
        return []

    def callees(module: Module, start: str) -> Counter[str]:
        nodes = (node for function in module.reachable([start]) for node in ast.walk(function))
        return Counter(ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))

    dropped = callees(before, operation.entry.function) - callees(after, edit)
    try:
        return list(layers_as_recorded(operation.calls[0], dropped))
    except Untranslatable as error:
        raise Fault("structure", error.message) from None


def _tiles(module: Module, path: FastPath, launches: Iterable[LaunchRecord]) -> list[int]:
    values = [v for launch in launches for v in constexprs_of(launch.constants).values()]
    ranges = (n for f in path.functions for n in ast.walk(f) if module.builtin(n) == "arange")
    values += [
        getattr(n.args[-1], "value", 0) for n in ranges if isinstance(n, ast.Call) and n.args
    ]
    found = {value for value in values if type(value) is int and 1 < value <= _LARGEST_TILE}
    return sorted(found)[-_MOST_TILES:]


def _is_size(flow: Flow, node: ast.expr) -> bool:
    """Whether it is the shape of some tensor, or a part of that."""
    node = flow.expand(node)
    if isinstance(node, ast.Name):
        binding = flow.reaching(node)
        return bool(binding and binding.source and _is_size(flow, binding.source))
    if isinstance(node, ast.Subscript):
        return _is_size(flow, node.value)
    return getattr(getattr(node, "func", node), "attr", "") in ("shape", "size")


def _compares_shapes(module: Module, demand: Demand) -> bool:
    """Whether it only says that two tensors' sizes fit together, and so names no value."""
    node = demand.node
    holder = node if isinstance(node, ast.Assert) else module.parents[node]
    function = module.function_of(node)
    if not (function and isinstance(holder, ast.Assert | ast.If)):
        return False
    test, is_same = conditions.positive(holder.test)
    is_wanted = holder is node or node not in getattr(holder, "body", ())
    match test:
        case ast.Compare(left, [ast.Eq()], [right]) if is_same == is_wanted:
            return all(_is_size(flow_of(module, function), side) for side in (left, right))
    return False


class GuardSearch(contextlib.AbstractContextManager["GuardSearch"]):
    """`both` has the launcher as it was, and its edit as the function `helper`."""

    def __init__(
        self,
        verifier: Verifier,
        root: Variant,
        both: Module,
        helper: str,
        dropped: Collection[str],
    ) -> None:
        """`dropped` has the text of the checks that the edit lacks."""
        self._verifier = verifier
        self._root = root
        self._both = both
        self._helper = helper
        self._name = verifier.operation.entry.function
        own = argument_checks.demands(both, self._name, ())
        self._dropped = [each for each in own if each.text in dropped]
        self._known_checks = {each.text for each in own}
        self._leading = argument_checks.leading(both, both.functions[self._name], self._dropped)
        self._edit = root.with_text(self.text([ALWAYS]))
        path = verifier.fast_path(self._edit)
        if path is None:
            raise Fault("structure", f"{self._name} cannot be given a guard")
        self._path = path

    def __exit__(self, *error: object) -> None:
        self._edit.close()

    @property
    def unguarded_text(self) -> str:
        """What the lines in a failure refer to."""
        return self._edit.text

    def text(self, tests: Sequence[str]) -> str:
        given = (self._both, self._name, self._helper)
        return specializing.with_guard(*given, tests, self._leading or ((), ()))

    @cached_property
    def _words(self) -> Vocabulary:
        both = self._both
        reference = self._verifier.reference
        recorded = [self._path.arguments(call) for call in self._verifier.operation.calls]
        tiles = _tiles(self._path.module, self._path, _launches(self._verifier, self._edit))
        facts = reference.facts(reference.original)
        return Vocabulary(both, both.functions[self._name], facts, recorded, tiles)

    def _under(self, tests: Iterable[str]) -> FastPath:
        """As it is found in the text that has these tests, so that both have one verifier."""
        guard = expression(conditions.all_of(tuple(tests)))
        return replace(self._path, guard=ast.unparse(guard))

    def _usable(self, test: ast.expr | None) -> list[str]:
        """The parts of a lifted test, if a guard can hold them all."""
        if test is None or not reads_only(test := sufficient(test), self._path.launcher):
            return []
        parts = [ast.unparse(each) for each in and_operands(test)]
        parts = [each for each in parts if each != ALWAYS]
        return parts if all(map(self._words.holds, self._words.guard(parts))) else []

    def _passing(self, lifter: Lifter, demand: Demand) -> list[str] | None:
        """Tests under which a call does not fail a check. None if there are none to write."""
        found = [self._passing_once(each, demand.node) for each in lifter.in_each_pass(demand.node)]
        return None if None in found else [test for tests in found for test in tests or ()]

    def _passing_once(self, lifter: Lifter, node: ast.Assert | ast.Raise) -> list[str] | None:
        if lifter.never_runs(node):
            return []
        ways = [each and conditions.negated(each) for each in lifter.way_to(node)]
        if isinstance(node, ast.Assert):
            ways.insert(0, test := lifter.lifted(node.test))
            if test and lifter.known.truth(test):
                return []
        return next(filter(None, map(self._usable, ways)), None)

    def _stated(self) -> tuple[Tests, list[str]]:
        """What the edit says that it needs, and dropped checks that cannot precede the guard.

        Also describes the changed checks that no test can stand for.
        """
        lost = []
        words = self._words
        is_alike = structure.keeps_signature(self._path.launcher, self._path.function)
        tests = [] if is_alike else list(words.of_packs())
        if not all(map(words.holds, tests)):
            raise Fault("structure", f"the calls of {self._name} fill its parameters in many ways")
        for demand in () if self._leading else self._dropped:
            lifter = self._under(tests).lifter_in(self._both)
            more = self._passing(lifter, demand)
            # A launcher's check of what another has made goes with that intermediate.
            is_inner = self._both.function_of(demand.node) is not self._both.functions[self._name]
            if more is None and not (is_inner and self._verifier.operation.is_outer):
                lost.append(_changed(self._name, "drop", demand))
            tests += words.guard(more or ())
        module = self._path.module
        for demand in argument_checks.demands(module, self._helper, [self._name]):
            if demand.text not in self._known_checks:
                more = self._passing(self._under(tests).lifter, demand)
                # Verification varies every size, and so meets any call that fails such a check.
                if more is None and not _compares_shapes(module, demand):
                    lost.append(_changed(self._name, "add", demand))
                tests += words.guard(more or ())
        layers = fused_layers(self._verifier.operation, self._both, module, self._helper)
        if unlike := [test for test in layers if not words.holds(test)]:
            lost.append(f"it does a layer's work itself, but no guard can demand `{unlike[0]}`")
        tests += [] if unlike else layers
        fixed = built_in(self._verifier, self._root, self._edit)
        return words.guard([*tests, *filter(None, map(words.as_recorded, fixed))]), lost

    def _against(self, branch: Branch, tests: Tests, old: Module | None) -> list[str] | None:
        """Tests that keep calls out of a branch of the edit, or of the original `old`."""
        path = self._under(tests)
        lifter = path.lifter_in(old) if old else path.lifter
        if lifter.never_runs(branch.node):
            return []
        ways = (each and conditions.negated(each) for each in lifter.way_to(branch.node))
        return next(filter(None, map(self._usable, ways)), None)

    def _shutting_off(self, tests: Tests, unreached: Sequence[Branch]) -> Iterator[str]:
        """Tests that keep calls out of the code that has not run, on either side."""
        old = index(self._verifier.reference.original.text)
        ours = [each for each in unreached if self._path.is_on_fast_side(each.node)]
        theirs = self._verifier.unreached
        shared = {(b.condition, b.code) for b in ours} & {(b.condition, b.code) for b in theirs}
        packs = tuple(filter(self._words.holds, self._words.of_packs()))
        for branch in (*ours, *theirs):
            if branch.is_unreachable or branch.is_dead or (branch.condition, branch.code) in shared:
                continue
            side = None if branch in ours else old
            # A condition on what `*args` holds can be written only once the guard fixes that.
            for first in ((), packs):
                more = self._against(branch, self._words.guard([*tests, *first]), side)
                if more is not None:
                    tests = self._words.guard([*tests, *first, *more])
                    yield from (*first, *more)
                    break

    def _unshown(self, tests: Tests, passed: Sequence[Arguments]) -> Iterator[str]:
        """Pins all that was varied over the whole domain, but never inside the guard.

        A size that only ever changed together with one in the guard may be the one that matters.
        """
        words = self._words
        known = self._verifier.reference.known_trials()
        others = [self._path.arguments(trial.case.call) for trial in known]
        unvaried = [
            pin.tests[0]
            for pin in words.exact
            if all(map(pin.holds, passed)) and not all(map(pin.holds, others))
        ]
        for test in (*unvaried, *words.ties_of(tests, [*others, *passed])):
            if not self._under(tests).lifter.known.truth(expression(test)):
                tests = words.guard([*tests, test])
                yield test

    def _covering(self, evidence: Evidence, stated: Tests) -> Tests:
        """Raises the first failure that no test shuts out."""
        words = self._words
        arguments = self._path.arguments
        tests = list(stated)
        is_narrow = any(f.case and f.case.label == huge_tensors.LABEL for f in evidence.failed)
        if is_narrow and all(map(words.holds, words.under_two_billion.tests)):
            tests += words.under_two_billion.tests
        path = self._under(words.guard(tests))
        inside = [each for each in evidence.failed if each.case and path.admits(each.case.call)]
        causes = [each for each in inside if not evidence.is_of_values(each)]
        failed = [arguments(each.case.call) for each in causes if each.case]
        passed = [arguments(case.call) for case in evidence.passed if path.admits(case.call)]
        usable = [p for p in words.pins if all(map(words.holds, words.guard(p.tests)))]
        chosen: list[Pin] = covering(usable, failed, passed)[0]
        found = words.guard([*tests, *(test for pin in chosen for test in pin.tests)])
        path = self._under(found)
        for failure in evidence.failed:
            if failure.case is None or path.admits(failure.case.call):
                raise failure
        return found

    def _inside(self, tests: Tests) -> Verifier:
        return self._verifier.within(self._under(tests))

    def guard(self) -> Tests:
        """Raises `CheckFailed` for a fault that no guard removes, and `Fault`."""
        stated, lost = self._stated()
        evidence = Evidence(self._edit, self._words.tiles)
        first = self._inside(stated)
        if failure := evidence.wrong_as_recorded(first):
            raise failure
        if lost:
            raise Fault("structure", lost[0])
        surveyed: dict[Tests, list[Branch]] = {}
        for _ in range(_ROUNDS):
            evidence.narrow_down(first)
            if (tests := self._covering(evidence, stated)) in surveyed:
                break
            surveyed[tests] = evidence.survey(self._inside(tests))
        else:
            raise evidence.failed[-1]
        path = self._under(tests)
        passed = [path.arguments(case.call) for case in evidence.passed if path.admits(case.call)]
        pinned = tests and self._words.guard([*tests, *self._unshown(tests, passed)])
        pinned = self._words.guard([*pinned, *self._shutting_off(pinned, surveyed[tests])])
        if not all(map(self._words.holds, pinned)):
            raise CheckFailed(Status.UNKNOWN, "its recorded calls are too unlike for one guard")
        return pinned


def _changed(launcher: str, verb: str, demand: Demand) -> str:
    return (
        f"{launcher} must accept and refuse what it did, so do not {verb} `{demand.text[:80]}`. "
        "A guard can stand for a check only if that reads just the arguments' sizes, strides, "
        "dtypes and scalars"
    )
