"""The workers' side of an agent's commands: judges edits, gathers evidence, builds the result."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xeforge._analysis.index import index
from xeforge._core.calls import Operation
from xeforge._core.errors import Fault, InputError
from xeforge._core.progress import Progress
from xeforge._core.reports import Report
from xeforge._core.settings import ModelSettings
from xeforge._core.tries import Survey
from xeforge._core.versions import ROOT, Tree, Version
from xeforge._driver import specs
from xeforge._driver.agent import candidates
from xeforge._driver.agent.recording import UNLIKE, Assignment, RecordingKeeper
from xeforge._driver.evaluator import Candidate, Evaluation, ProposerKind
from xeforge._driver.optimize import FileOptimizer
from xeforge._driver.policies import Check
from xeforge._driver.session import Context, Project, Recorder, open_context
from xeforge._driver.tree import drafts, feedback
from xeforge._driver.tree.forest import Forest
from xeforge._driver.tree.questions import QuestionBuilder
from xeforge._driver.tree.tree import RewriteTree, sharing, stored_tree, with_trees
from xeforge._llm import prompt, structure
from xeforge._store import recordings
from xeforge._worker.env_filter import redacted

_STAGE = "discovery"
_NAME = "agent"
_LIKE_TIMES = {"predicted": 0.03, "measured": 0.2}
"""How far the original's time on made-up values may be from that on the recorded ones."""
_NO_LOG = "Secrets cannot be blanked out of this log with a kept recording: run with --refresh.\n"


@contextlib.contextmanager
def _opened(
    assignment: Assignment, progress: Progress, record: Recorder = Project.record
) -> Iterator[tuple[Context, specs.SpecRun | None]]:
    source = assignment.source
    with specs.opened(assignment.spec, assignment.variants, source, assignment.command) as run:
        command = run.command if run else assignment.command
        given = (source, command, assignment.settings, progress)
        with open_context(*given, may_port=True, record=record) as context:
            yield context, run


def _survey(forest: Forest) -> Survey:
    root = forest.root
    context = root.context
    comparator = context.comparator
    operations = with_trees(root)
    reports = [forest.workspace.reports[each.name] for each in root.operations.declined]
    return Survey(
        root=root.text,
        on=comparator.device or context.target.name,
        margin=comparator.margin,
        trees={each.name: stored_tree(root, each).path.stem for each in operations},
        times={each.name: comparator.total(root.current, [each]) for each in operations},
        declined={each.name: redacted(each.reason) for each in reports},
    )


def _is_like(found: Survey, kept: Survey, basis: str) -> bool:
    if (found.root, found.trees) != (kept.root, kept.trees):
        return False
    pairs = ((time, kept.times[name]) for name, time in found.times.items())
    return all(math.isclose(*pair, rel_tol=_LIKE_TIMES[basis]) for pair in pairs)


class Workbench:
    """One file, recorded and checked, with its workers."""

    def __init__(self, keeper: RecordingKeeper, progress: Progress) -> None:
        self._keeper = keeper
        self._stack = contextlib.ExitStack()
        self._open(progress)
        if keeper.is_reused and not self._stands_for_the_workload():
            self.close()
            keeper.give_up(UNLIKE)
            self._open(progress)

    def _open(self, progress: Progress) -> None:
        keeper = self._keeper
        with contextlib.ExitStack() as stack:
            last = stack.enter_context(contextlib.ExitStack())
            context, _ = stack.enter_context(_opened(keeper.assignment, progress, keeper.record))
            assert keeper.header is not None
            if keeper.is_reused:
                last.callback(self._empty_log, context)
            self._context = replace(context, recording_id=keeper.header.id)
            optimizer = FileOptimizer(self._context)
            stack.callback(optimizer.workspace.close)
            optimizer.port()
            self._forest = optimizer.forest()
            self.survey = _survey(self._forest)
            self.rest()
            if not keeper.is_reused:
                keeper.keep(self.survey)
            self._stack = stack.pop_all()

    @staticmethod
    def _empty_log(context: Context) -> None:
        """Only a run of the workload shows which of its strings are private."""
        if (log := context.logs / "workers.log").exists():
            log.write_text(_NO_LOG)

    def _stands_for_the_workload(self) -> bool:
        """A kept recording's values are made up, which a kernel that follows indices may notice."""
        kept = self._keeper.header and self._keeper.header.survey
        return bool(kept and _is_like(self.survey, kept, self._context.comparator.basis))

    def close(self, error: BaseException | None = None) -> None:
        """After an error, the logs that it points to are kept."""
        if error is None:
            self._stack.close()
        else:
            self._stack.__exit__(type(error), error, error.__traceback__)

    def rest(self) -> None:
        """Leaves the GPU free between commands. Raises if something could not be timed."""
        self._context.fleet.vacate()
        if failure := self._context.failure():
            raise failure.error()

    def _operations(self, names: Sequence[str]) -> list[Operation]:
        return [each for each in with_trees(self._forest.root) if each.name in names]

    def _tree(self, operation: Operation) -> RewriteTree:
        """The rules and the search run once, in whichever command comes first."""
        with recordings.locked(self.survey.trees[operation.name], self._context.progress):
            return self._forest.tree(operation, is_tuned=False)

    def evidence(self, names: Sequence[str], version: str) -> dict[str, str]:
        declined = self.survey.declined
        found = {n: f"No edit of it can be verified: {declined[n]}" for n in names if n in declined}
        for operation in self._operations(names):
            tree = self._tree(operation)
            if not tree[version].is_right and version != ROOT:
                hint = f"Ask about {tree[version].parent}, its parent."
                raise InputError(f"{version} is not right: {tree[version].reason}", hint)
            with contextlib.closing(tree.at(tree[version])) as branch:
                builder = QuestionBuilder(branch, operation, (), Tree(tree.versions, version))
                question = builder.question([_STAGE], True)
            text, _ = prompt.build(question, ModelSettings.prompt_tokens)
            found[operation.name] = redacted(text)
        return found

    def _edited(self, text: str, names: Sequence[str]) -> list[Operation]:
        root = self._forest.root
        module = index(root.text)

        def is_edited(operation: Operation) -> bool:
            own = structure.needed(module, sharing(root, operation), root.path)
            if operation.is_outer:  # An edit of a launcher alone belongs to that one's tree.
                owner = module.top_level(module.functions[operation.entry.function])
                own = [each for _, each in module.definitions if module.top_level(each) is owner]
            return candidates.edits(text, module, own)

        operations = self._operations(names)
        if found := list(filter(is_edited, operations)):
            return [each for each in found if each.is_outer] or found
        for operation in root.operations.declined:
            if operation.name in names and (is_edited(operation) or not operations):
                reason = self.survey.declined[operation.name]
                raise InputError(f"no edit of {operation.name} can be verified: {reason}")
        # Its draft shows whether there is anything to say of the rest of the file.
        return operations[:1]

    def _add(
        self, operation: Operation, text: str, summary: str, parent: str | None, notes: list[str]
    ) -> Version | None:
        """None if the text leaves the operation as the root has it."""
        root = self._forest.root
        stored = Tree(stored_tree(root, operation).versions())
        base = root.text if parent in (None, ROOT) else stored[parent or ROOT].draft
        kernels = ", ".join(root.kernels_of(operation)) or operation.name
        candidate = Candidate(
            _STAGE, _NAME, kernels, root.patch(text), proposer=ProposerKind.AGENT, summary=summary
        )
        try:
            edit = drafts.drafter(root, sharing(root, operation), root.text, base).from_file(text)
        except Fault as fault:
            reason = redacted(fault.reason)
            refusal = Evaluation(candidate, Check(fault.check), reason, is_malformed=True)
            told = redacted(feedback.of_rejection(refusal, text).text)
            return Version("", "", text, failed=fault.check, reason=reason, feedback=told)
        notes += edit.notes
        if drafts.meaning(edit.text) == drafts.meaning(root.text):
            return None
        tree = self._tree(operation)
        if parent is None:
            parent = candidates.nearest([v for v in tree.versions if v.is_right], edit.text)
        self._context.progress(f"judging the edit of {operation.name}, as a child of {parent}")
        is_new = tree.find(edit.text) is None
        candidate = replace(candidate, patch=root.patch(edit.text))
        version = tree.add(candidate, candidates.right_ancestor(Tree(tree.versions), parent))
        if is_new and version.failed:  # One that wins is recorded if it is written.
            root.history.record(tree.evaluation(version))
        return version

    def try_edit(
        self, text: str, summary: str, parent: str | None, names: Sequence[str]
    ) -> tuple[dict[str, Version], list[str]]:
        """By operation, the version that the text makes of it. Also gives notes."""
        source = self._keeper.assignment.source
        if self.survey.root != source.text:
            text = candidates.without_unported(text, source.text, self.survey.root)
        edited = self._edited(text, names)
        notes = {operation.name: list[str]() for operation in edited}
        found = {
            operation.name: version
            for operation in edited
            if (version := self._add(operation, text, summary, parent, notes[operation.name]))
        }
        if not found:
            raise InputError(f"the candidate has the same code as {source.shown}")
        # What one operation's draft leaves out, another's may take.
        first, *others = notes.values()
        return found, [note for note in first if all(note in own for own in others)]


def best_result(assignment: Assignment, progress: Progress) -> Report:
    """What `optimize` gives, with each tree's best version if that wins.

    It trusts nothing that is stored: the workload is recorded, and the version is verified again.
    """
    header = RecordingKeeper(assignment).header
    with _opened(assignment, progress) as (context, run):
        if run:
            run.check_original(context)
        optimizer = FileOptimizer(replace(context, recording_id=header.id if header else ""))
        optimizer.port()
        root = optimizer.forest().root
        tried = (op for op in with_trees(root) if len(stored_tree(root, op).versions()) > 1)
        optimizer.from_trees = list(tried)
        if not optimizer.from_trees:
            raise InputError(
                f"no edit has been tried on {assignment.source.shown} as it is now, with these "
                "calls and this target",
                "Nothing was written. `xeforge optimize` gives what the rules reach alone.",
            )
        report = optimizer.optimize(run.check_result if run else None)
    if run:
        report.notes = [*run.notes, *run.rate(report), *report.notes]
    return report
