"""Makes of a draft a text that may be written, and verifies that. Its speed is judged later."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from xeforge._analysis.index import bound_by, index
from xeforge._core.calls import Operation
from xeforge._core.errors import Fault
from xeforge._core.modules import is_plain_model
from xeforge._core.outcomes import RECORDED
from xeforge._driver.evaluator import Candidate, Evaluation
from xeforge._driver.modules.guarding import size_test, with_original_behind, with_wide_offsets
from xeforge._driver.policies import Check, EditPolicy, Score, Versions
from xeforge._driver.tree import guarding, unseen
from xeforge._driver.tree.guarding import GuardSearch
from xeforge._driver.workspace import Workspace
from xeforge._llm import argument_checks, other_callers, specializing, structure
from xeforge._verify.comparer import CheckFailed
from xeforge._verify.verifier import Verifier

_guards: WeakKeyDictionary[Verifier, dict[str, guarding.Tests]] = WeakKeyDictionary()
"""Those that were found, by the text that lacked one. A finalist is admitted a second time."""


def _unpriced(versions: Versions) -> set[str]:
    """The new ops that may do far more than pass over their tensors once."""
    calls = [(operation, call) for operation in versions.operations for call in operation.calls]
    old, new = (
        {op.name for each in calls for op in side.torch_work(*each) if not op.is_priced}
        for side in (versions.current, versions.candidate)
    )
    return new - old


@dataclass(frozen=True)
class _RightPolicy(EditPolicy):
    """Asks only that a candidate is right."""

    verifies_first: bool = True

    allows_torch: bool = False

    def score(self, versions: Versions) -> Score:
        if self.allows_torch and not versions.comparator.device and (ops := _unpriced(versions)):
            why = f"the cost model cannot price torch's {min(ops)}, so only the GPU can judge it"
            return Score(Check.STRUCTURE, why)
        return Score(None, "verified")


def writable(
    workspace: Workspace,
    candidate: Candidate,
    launchers: Collection[str],
    guarded: Collection[str] = (),
) -> Candidate:
    """With the copies that other callers need. Only `launchers` change in place. Raises `Fault`."""
    context = workspace.context
    original = index(context.source.text)
    public = {*bound_by(original.tree.body), *original.kernels}
    versions = index(workspace.text), index(candidate.patch[workspace.path])
    text = other_callers.checked(*versions, public, launchers, context.target, guarded)
    return replace(candidate, patch=workspace.patch(text))


def refusal(workspace: Workspace, candidate: Candidate, fault: Fault) -> Evaluation:
    diff = workspace.evaluator.diff(candidate.patch)
    return Evaluation(candidate, Check(fault.check), fault.reason, diff=diff, is_malformed=True)


class _Admission:
    """One draft on its way in. It is tried as it is, and then behind the guards that it needs."""

    def __init__(self, root: Workspace, operations: Collection[Operation], draft: Candidate):
        self._root = root
        self._draft = draft
        self._before = index(root.text)
        self._after = index(draft.patch[root.path])
        # A `forward` that is edited with its launchers gets copies of them.
        is_outer = any(each.is_outer for each in operations)
        reached = [*operations, *(() if is_outer else root.reached_by(self._after.text))]
        # A decorated kernel is verified as it is launched.
        self._verifiers = {
            entry.function: verifier
            for verifier in (
                () if root.context.around.keeps_launches else root.operations.verifiers
            )
            if verifier.operation.name in {each.name for each in reached}
            if (entry := verifier.operation.entry).site is None and entry.file == root.path
        }
        self._guardable = [
            name
            for name, verifier in self._verifiers.items()
            if verifier.operation.kernels and name in self._after.functions
        ]

    def _changed_checks(self, launcher: str) -> tuple[set[str], set[str]]:
        """Those that it drops, and those that it adds."""
        sides = (self._before, self._after)
        old, new = (
            {each.text for each in argument_checks.demands(side, launcher, self._verifiers)}
            for side in sides
        )
        return old - new, new - old

    def _takes_other_calls(self, launcher: str) -> bool:
        """No verdict would show it, since only calls that the original handles are compared."""
        old, new = (side.functions[launcher] for side in (self._before, self._after))
        operation = self._verifiers[launcher].operation
        if guarding.fused_layers(operation, self._before, self._after, launcher):
            return True
        return any(self._changed_checks(launcher)) or not structure.keeps_signature(old, new)

    def _evaluate(self, candidate: Candidate) -> Evaluation:
        root = self._root
        after = index(candidate.patch[root.path])
        given = (self._before, after, root.operations.launchers, root.path)
        problem = root.operations.prohibition(root.text, after.text)
        if problem := problem or next(unseen.problems(*given), ""):
            raise Fault(Check.STRUCTURE, problem)
        settings = root.context.settings
        # A search may yet find settings at which it fits the target.
        must_fit = "tune" not in settings.stages
        is_lossy = settings.tolerance.allows_loss
        allows_torch = settings.allow_torch or any(map(is_plain_model, root.operations.launchers))
        policy = _RightPolicy(must_fit=must_fit, is_lossy=is_lossy, allows_torch=allows_torch)
        return root.evaluate(candidate, policy)

    def _rejection(self, launcher: str, text: str, failure: CheckFailed) -> Evaluation:
        name = self._verifiers[launcher].operation.name
        verdict = failure.verdict_type(
            name, failure.status, failure.reason, str(failure.case or "")
        )
        evaluator = self._root.evaluator
        patch = self._root.patch(text)
        never_starts = failure.raised and failure.case and failure.case.label == RECORDED
        check = Check.COMPILE if never_starts else Check.VERIFY
        found = Evaluation(replace(self._draft, patch=patch), check, str(verdict))
        analyzer = evaluator.open(patch)
        return replace(found, verdicts=[verdict], analyzer=analyzer, diff=evaluator.diff(patch))

    def _behind_guards(self, guarded: Sequence[str]) -> Evaluation:
        root = self._root
        text = writable(root, self._draft, self._verifiers, guarded).patch[root.path]
        guards = []
        for name in guarded:
            verifier = self._verifiers[name]
            both, helper = specializing.side_by_side(
                self._before, index(text), name, self._verifiers
            )
            given = (verifier, root.current.variant, both, helper, self._changed_checks(name)[0])
            with GuardSearch(*given) as search, root.evaluator.verifying():
                if both.text not in (known := _guards.setdefault(verifier, {})):
                    root.context.progress(f"  looking for a guard for {name}")
                    try:
                        known[both.text] = search.guard()
                    except CheckFailed as failure:
                        return self._rejection(name, search.unguarded_text, failure)
                text = search.text(tests := known[both.text])
            if tests:
                guard = specializing.joined(tests)
                guards.append(f"{name}: {guard}" if len(guarded) > 1 else guard)
        found = self._evaluate(replace(self._draft, patch=root.patch(text)))
        return replace(found, guard="; ".join(guards))

    def _doubted(self, found: Evaluation) -> list[str]:
        """The launchers that a guard may make right."""
        doubted = []
        verdicts = {each.operation: each for each in found.verdicts}
        for name in self._guardable:
            verifier = self._verifiers[name]
            if not (verdict := verdicts.get(verifier.operation.name)) or not found.analyzer:
                continue
            if verdict.accepted:
                versions = self._root.current.variant, found.analyzer.variant
                doubted += [name] if guarding.built_in(verifier, *versions) else []
            elif verdict.input and not verdict.input.startswith(f"{RECORDED} ("):
                doubted.append(name)
            elif not verdict.input and (verdict.never_ran or verifier.unreached):
                doubted.append(name)  # A guard may shut off the edited branch that never ran.
        return doubted

    def result(self) -> Evaluation:
        """Raises `Fault`."""
        guarded = [name for name in self._guardable if self._takes_other_calls(name)]
        if guarded:
            found = self._behind_guards(guarded)
        else:
            found = self._evaluate(writable(self._root, self._draft, self._verifiers))
        while more := [name for name in self._doubted(found) if name not in guarded]:
            guarded += more
            try:
                again = self._behind_guards(guarded)
            except Fault:
                if not found.failed:
                    raise
                break
            if found.failed and again.failed and set(self._doubted(again)) <= set(guarded):
                return _with_cause(found, again)
            found = again
        return found


def _with_cause(plain: Evaluation, guarded: Evaluation) -> Evaluation:
    """The first difference, whose lines are the draft's, and any other that no guard removes."""
    first, last = (each.verdicts[-1].input if each.verdicts else "" for each in (plain, guarded))
    if first == last or last.startswith(RECORDED):
        return plain
    return replace(plain, detail=f"{plain.detail}. No guard makes it right: {guarded.detail}")


def _admitted(
    root: Workspace, operations: Collection[Operation], candidate: Candidate, sizes: Sequence[str]
) -> Evaluation:
    try:
        text, guard = with_original_behind(root, operations, candidate.patch[root.path], sizes)
        found = _Admission(root, operations, replace(candidate, patch=root.patch(text))).result()
        return replace(found, guard=found.guard or guard)
    except Fault as fault:
        return refusal(root, candidate, fault)


def admit(root: Workspace, operations: Collection[Operation], candidate: Candidate) -> Evaluation:
    """Of a candidate whose patch is a draft of these operations. Nothing is committed."""
    sizes: list[str] = []
    found = _admitted(root, operations, candidate, sizes)
    while found.failed and any(map(is_plain_model, operations)):
        draft = candidate.patch[root.path]
        if (wide := with_wide_offsets(draft, found.verdicts)) != draft:
            candidate = replace(candidate, patch=root.patch(wide))
        elif (test := size_test(root, found.verdicts, sizes)) not in ("", *sizes):
            sizes.append(test)
        else:
            break
        found = _admitted(root, operations, candidate, sizes)
    return found
