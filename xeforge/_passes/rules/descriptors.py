"""Gives the tiles around `tl.dot` a second path, through descriptors, for calls that suit it."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from xeforge._analysis import tuned_objects
from xeforge._analysis.files import split_lines
from xeforge._analysis.index import Module, Site, index
from xeforge._analysis.polynomials import Atom
from xeforge._analysis.tile_access import Axis
from xeforge._backends import backend_for
from xeforge._core import triton_versions
from xeforge._edit.editor import LINE_WIDTH, Editor
from xeforge._edit.names import claim, unused, used_in
from xeforge._passes import launch_edits
from xeforge._passes.rule import Match, RewriteContext, Subject, rule
from xeforge._passes.rules.descriptor_plans import DescriptorPlan, DescriptorPlanner, base_of
from xeforge._passes.templates import define

FLAG = "USE_DESCRIPTORS"
_Plans = Sequence[DescriptorPlan]


def _spread(function: str, arguments: Sequence[str]) -> str:
    """A call with each argument on a line of its own."""
    return f"{function}(\n" + "".join(f"    {each},\n" for each in arguments) + ")"


class _Writer:
    """Writes the new path, with descriptors, or with block pointers on a Triton that has none."""

    def __init__(self, editor: Editor, planner: DescriptorPlanner, version: str) -> None:
        self.editor = editor
        self.planner = planner
        self._taken = used_in(planner.kernel)
        self.has_descriptors = triton_versions.has_descriptors(version)
        self.made: dict[tuple[ast.stmt, str], str] = {}
        """The name of each descriptor, by its place and the call that makes it."""

    def _size(self, axis: Axis) -> str:
        if axis.rounded:
            return f"{self.editor.tl('cdiv')}({axis.size.spelled()}, {axis.tile}) * {axis.tile}"
        return axis.size.spelled() if axis.size else axis.tile

    def _start(self, axis: Axis) -> str:
        wide = any(atom.wide for atom in axis.start.atoms)
        return (
            f"({axis.start.spelled()}).to({self.editor.tl('int32')})"
            if wide
            else axis.start.spelled()
        )

    def _base(self, plan: DescriptorPlan, place: ast.stmt) -> str:
        widen = (
            f"{self.editor.tl('cast')}({{}}, {self.editor.tl('int64')})" if plan.access.wide else ""
        )
        return base_of(plan.access, self.planner.addresses.before[place], widen)

    def _descriptor(self, plan: DescriptorPlan) -> str:
        rows = plan.rows
        columns = plan.columns
        function = self.editor.tl("make_tensor_descriptor")
        given = (
            f"{self._base(plan, plan.place)}, [{self._size(rows)}, {self._size(columns)}], "
            f"[{rows.stride.spelled()}, 1], [{rows.tile}, {columns.tile}]"
        )
        fits = plan.place.col_offset + len(function + given) < LINE_WIDTH - 16
        call = f"{function}({given})" if fits else f"{function}(\n    {given}\n)"
        if (plan.place, call) not in self.made:
            stem = plan.access.pointer.text.removesuffix("_ptr").lower()
            self.made[plan.place, call] = claim(f"{stem}_desc", self._taken)
        return self.made[plan.place, call]

    def _block_pointer(self, plan: DescriptorPlan) -> str:
        def both(texts: Iterator[str]) -> str:
            return f"({', '.join(texts)})"

        axes = plan.access.axes
        parts = (
            self._base(plan, plan.access.statement),
            both(map(self._size, axes)),
            both("1" if axis is plan.columns else axis.stride.spelled() for axis in axes),
            both(map(self._start, axes)),
            both(axis.tile for axis in axes),
            "(0, 1)" if plan.transposed else "(1, 0)",
        )
        return _spread(self.editor.tl("make_block_ptr"), parts).replace("\n", "\n    ")

    def _stored(self, plan: DescriptorPlan, value: ast.expr) -> str:
        suffix = f".to({plan.access.pointer.text}.dtype.element_ty)"
        text = self.editor.operand(value)
        return text if text.endswith(suffix) else text + suffix

    def access(self, plan: DescriptorPlan) -> str:
        stored = plan.access.stored and self._stored(plan, plan.access.stored)
        if not self.has_descriptors:
            items = [self._block_pointer(plan), "boundary_check=(0, 1)"]
            if stored:
                return _spread(self.editor.tl("store"), [items[0], stored, items[1]])
            padding = f"padding_option={self.editor.quote('zero')}"
            return _spread(self.editor.tl("load"), [*items, padding])
        name = self._descriptor(plan)
        at = f"[{self._start(plan.rows)}, {self._start(plan.columns)}]"
        if stored:
            return f"{name}.store({at}, {stored})"
        return f"{name}.load({at}).T" if plan.transposed else f"{name}.load({at})"

    def statement(self, statement: ast.stmt, plans: _Plans) -> str:
        start = self.editor.span(statement)[0]
        text = self.editor.source(statement)
        for plan in reversed(plans):
            first, last = (offset - start for offset in self.editor.span(plan.access.call))
            text = f"{text[:first]}\0{text[last:]}"
        lines = (line.removeprefix(self.editor.indent(statement)) for line in text.splitlines())
        text = "\n".join(lines)
        for plan in plans:
            text = text.replace("\0", self.access(plan), 1)
        return text


def _under_flag(texts: Sequence[str]) -> str:
    return f"if {FLAG}:" + "".join(f"\n    {line}" for text in texts for line in text.split("\n"))


def _runs(editor: Editor, plans: _Plans) -> list[list[ast.stmt]]:
    """The statements, with those on neighbouring lines together."""
    runs: list[list[ast.stmt]] = []
    parents = editor.module.parents
    for statement in dict.fromkeys(plan.access.statement for plan in plans):
        last = runs[-1][-1] if runs else None
        is_next = last and last.end_lineno == statement.lineno - 1
        beside = last and is_next and parents[last] is parents[statement]
        if beside and not any(plan.place is statement for plan in plans):
            runs[-1].append(statement)
        else:
            runs.append([statement])
    return runs


def _tests(
    editor: Editor, plans: _Plans, given: Mapping[str, str], context: RewriteContext
) -> list[str]:
    """The tests of one launch's arguments. There are none if an argument is out of sight."""

    def lookup(atom: Atom) -> str:
        return editor.as_operand(given[atom.text], "*")

    tests = []
    tensors = context.views[0].tensors
    for plan in plans:
        pointer = plan.access.pointer.text
        if not {pointer, *(a.text for each in plan.conditions for a in each.atoms)} <= set(given):
            return []
        rows, width, pitch, step, *offsets = (each.spelled(lookup) for each in plan.conditions)
        arguments = [given[pointer], rows, width, pitch]
        if step != "1":
            arguments.append(step)
        if offsets:
            arguments.append(f"offsets=[{', '.join(offsets)}]")
        # Tiles of wider elements may not fit in shared memory, where the old path's did.
        arguments.append(f"size={tensors[pointer][2]}")
        tests.append(f"{backend_for(context.target).descriptor_test}({', '.join(arguments)})")
    return list(dict.fromkeys(tests))


def _all_of(tests: Sequence[str]) -> str:
    return tests[0] if len(tests) == 1 else "(\n    " + "\n    and ".join(tests) + "\n)"


def _launch_with_scratch(editor: Editor, site: Site, tests: Sequence[str], tensor: str) -> None:
    """Puts the launch under a `with`, so that the allocator is set for nothing else."""
    module = editor.module
    statement = editor.module.statement(site.call)
    flag = unused("use_tma", used_in(site.scope))
    launch_edits.pass_at(passing := Editor(module), site, {FLAG: flag})
    nesting = Editor(passed := index(passing.result()))
    moved = passed.site(site.function, site.position)
    assert moved is not None
    scratch = f"_tma_scratch({editor.as_operand(tensor)}.device)"
    nothing = f"{editor.require('contextlib.nullcontext')}()"
    head = f"{flag} = {_all_of(tests)}\nwith {scratch} if {flag} else {nothing}:"
    nesting.nest(passed.statement(moved.call), passed.statement(moved.call), head)
    lines = split_lines(nesting.result())
    last = statement.end_lineno or 0
    own = lines[statement.lineno - 1 : last + len(lines) - len(module.lines)]
    editor.replace_lines(statement.lineno, last, "".join(own))


def _can_nest(module: Module, site: Site, context: RewriteContext) -> bool:
    statement = module.statement(site.call)
    is_launch = isinstance(statement, ast.Expr | ast.Assign) and statement.value is site.call
    return module.is_alone(statement) and is_launch and site.function in context.calls


def _tune_apart(editor: Editor, kernel: ast.FunctionDef) -> None:
    """Adds the flag to the autotuner's key, as the two paths differ in shared memory."""
    module = editor.module
    calls = (each for each in kernel.decorator_list if isinstance(each, ast.Call))
    tuners = [each for each in calls if module.decorator_name(each) == "triton.autotune"]
    tuners += [each.autotune for each in tuned_objects.find(module) if each.kernel == kernel.name]
    flag = editor.quote(FLAG)
    for key in (tuned_objects.arguments(tuner).get("key") for tuner in tuners):
        match key:
            case ast.List([]) | ast.Tuple([]):
                editor.replace(key, f"[{flag}]")
            case ast.List(items) | ast.Tuple(items):
                editor.append_item(items, flag)
            case ast.expr():
                editor.replace(key, f"[*{editor.operand(key)}, {flag}]")


def _guard(editor: Editor, kernel: ast.FunctionDef, plans: _Plans, context: RewriteContext) -> bool:
    """Has the recorded launches ask for the new path. False if none of them can."""
    module = editor.module
    backend = backend_for(context.target)
    views = context.views
    guarded = []
    for site in launch_edits.recorded_sites(module, kernel.name, views):
        given = launch_edits.passed(site, kernel, views)
        if not (tests := _tests(editor, plans, given, context)):
            continue
        if not backend.descriptors_need_scratch:
            launch_edits.pass_at(editor, site, {FLAG: _all_of(tests)})
        elif _can_nest(module, site, context):
            _launch_with_scratch(editor, site, tests, given[plans[0].access.pointer.text])
        else:
            continue
        guarded.append(site)
    if guarded:
        define(editor, backend.descriptor_helpers, min(guarded, key=lambda s: s.call.lineno).call)
        launch_edits.declare(editor, kernel, {FLAG: "False"})
        _tune_apart(editor, kernel)
    return bool(guarded)


@rule("describe_tiles", whole_file=True)
def describe_tiles(subject: Subject) -> Iterator[Match]:
    context = subject.context
    view = context.views[0]
    kernel = subject.module.kernels[view.kernel]
    if view.fixed_by or FLAG in ast.unparse(kernel):
        return
    # On NVIDIA, block pointers are only another spelling of pointer arithmetic. And before 3.5,
    # the allocator is a plain global, which cannot be put back.
    needs_scratch = backend_for(context.target).descriptors_need_scratch
    if needs_scratch and triton_versions.release(context.target.triton) < (3, 5):
        return
    planner = DescriptorPlanner(subject.module, kernel, view)
    plans = list(planner.plans(context.lines))
    if not all(plan.access.stored for plan in plans):
        yield Match(kernel, partial(_describe, planner, plans, context))


def _describe(
    planner: DescriptorPlanner, plans: _Plans, context: RewriteContext, editor: Editor
) -> None:
    if not _guard(editor, planner.kernel, plans, context):
        return
    writer = _Writer(editor, planner, context.target.triton)
    texts = {
        statement: writer.statement(statement, list(own))
        for statement, own in itertools.groupby(plans, lambda plan: plan.access.statement)
    }
    made: dict[ast.stmt, list[str]] = {}
    for (place, call), name in writer.made.items():
        made.setdefault(place, []).append(f"{name} = {call}")
    for run in _runs(editor, plans):
        own = [*made.pop(run[0], ()), *(texts[statement] for statement in run)]
        editor.nest(run[0], run[-1], f"{_under_flag(own)}\nelse:")
    for place, statements in made.items():
        editor.insert_above(place, _under_flag(statements))
