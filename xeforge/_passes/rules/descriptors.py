"""Gives the tiles around `tl.dot` a second path, through descriptors, for calls that suit it."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xeforge._analysis import tuned_objects
from xeforge._analysis.addresses import ONE, Atom, Point, Polynomial
from xeforge._analysis.files import split_lines
from xeforge._analysis.index import Site, defaults, index
from xeforge._analysis.syntax import covers, keywords
from xeforge._analysis.tile_access import Axis, TileAccess, TileReader
from xeforge._backends import backend_for
from xeforge._core import triton_versions
from xeforge._edit.editor import LINE_WIDTH, Editor
from xeforge._edit.names import claim, unused, used_in
from xeforge._passes import launch_edits
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.templates import define


@dataclass(frozen=True)
class DescriptorPlan:
    """How one tile access goes through a descriptor, and what a launch must test first."""

    access: TileAccess
    rows: Axis
    columns: Axis
    """The axis along which elements are neighbours."""
    conditions: tuple[Polynomial, ...]
    """The helper's rows, width, pitch and step, then its offsets."""
    place: ast.stmt
    """The descriptor is made above this statement."""

    @property
    def transposed(self) -> bool:
        return self.rows is self.access.axes[1]


class DescriptorPlanner:
    """Decides which of a kernel's tile accesses can go through a descriptor."""

    def __init__(self, subject: Subject) -> None:
        kernel = subject.function
        self.subject = subject
        self.module = subject.module
        self.addresses = subject.addresses
        self.view = view = subject.context.views[0]
        nodes = (node for each in kernel.decorator_list for node in ast.walk(each))
        keys = (key for node in nodes if isinstance(node, ast.Dict) for key in node.keys)
        later = {key.value for key in keys if isinstance(key, ast.Constant)}
        later.update(defaults(kernel), *view.declared)
        self.reader = TileReader(self.addresses, view.tensors, set(view.scalars) - later)

    def _whole_tiles(self, number: Polynomial, tile: str) -> bool:
        """Whether every term is a multiple of the tile, and so of 16 bytes."""
        size = self.reader.size_of(tile)
        for term in number.terms:
            loops = [self.addresses.loops[atom] for atom in term[0] if atom in self.addresses.loops]
            steps = any(all(n.over(size) is not None for n in (x.start, x.step)) for x in loops)
            if not steps and Polynomial((term,)).over(size) is None:
                return False
        return True

    def _conditions(self, access: TileAccess, rows: Axis, columns: Axis) -> tuple[Polynomial, ...]:
        offsets = []
        for product, factor in (access.offset + columns.start).terms:
            term = Polynomial(((product, factor),))
            if term.over(rows.stride) is None and not self._whole_tiles(term, columns.tile):
                known = [atom for atom in product if atom in self.reader.known]
                offsets.append(Polynomial.of([(known, factor)]))
        width = columns.size or rows.stride
        return (rows.size or ONE, width, rows.stride, columns.stride, *dict.fromkeys(offsets))

    def _place(self, access: TileAccess, rows: Axis, columns: Axis) -> ast.stmt | None:
        """Where to make the descriptor: outside as many loops as can be, but inside any branch."""
        atoms = rows.size.atoms | rows.stride.atoms | columns.size.atoms
        places = [access.statement]
        while isinstance(outer := self.module.parents[places[-1]], ast.For | ast.While):
            places.append(outer)
        for place in reversed(places):
            point = self.addresses.before[place]
            if base_of(access, point) and all(atom.holds_at(point.versions) for atom in atoms):
                return place
        return None

    def plan(self, access: TileAccess) -> DescriptorPlan | None:
        point = self.addresses.before[access.statement]
        element = self.view.tensors[access.pointer.text][2]
        for rows, columns in (access.axes, access.axes[::-1]):
            conditions = self._conditions(access, rows, columns)
            _, width, pitch, step, *offsets = (each.at(self.view.scalars) for each in conditions)
            aligned = all(n * element % 16 == 0 for n in (width, pitch, *offsets))
            if step != 1 or not aligned or not 64 <= width * element <= pitch * element:
                continue
            starts = all(a.holds_at(point.versions) for a in (rows.start + columns.start).atoms)
            if starts and (place := self._place(access, rows, columns)):
                return DescriptorPlan(access, rows, columns, conditions, place)
        return None

    def _is_cut_off(self, axis: Axis, stores: Sequence[ast.Call]) -> bool:
        """Whether every store leaves out what was computed from the indices that wrap round."""
        wanted = axis.start - axis.size
        for store in stores:
            nodes = (*store.args[2:], *keywords(store).values())
            masks = (self.addresses.at(node, self.module.statement(store)) for node in nodes)
            bounds = (bound for mask in masks if mask and mask.is_mask for bound in mask.bounds)
            if not any(bound.without_indices == wanted for bound in bounds):
                return False
        return bool(stores)

    def plans(self) -> Iterator[DescriptorPlan]:
        builtin = self.module.builtin
        calls = self.subject.calls
        writes = [call for call in calls if builtin(call).startswith(("store", "atomic_"))]
        for call in calls:
            is_found = builtin(call) == "load" and covers(call, self.subject.context.lines)
            access = self.reader.read(call) if is_found or builtin(call) == "store" else None
            if access is None:
                continue
            if access.stored is not None:
                # A store in a branch may be one that no recorded call reaches.
                in_branch = any(isinstance(n, ast.If) for n in self.module.enclosing(call))
                from_dot = any(builtin(n) == "dot" for n in self.subject.flow.behind(access.stored))
                if in_branch or not from_dot or any(axis.wraps for axis in access.axes):
                    continue
            simple = isinstance(access.statement, ast.Assign | ast.AugAssign | ast.Expr)
            safe = all(self._is_cut_off(axis, writes) for axis in access.axes if axis.wraps)
            plan = simple and safe and self.module.is_alone(access.statement) and self.plan(access)
            if plan and not (access.stored and plan.transposed):
                yield plan


def base_of(access: TileAccess, point: Point, widen: str = "") -> str:
    """The matrix's first address, in the author's own names where those hold parts of it."""
    rest = Polynomial.single(access.pointer) + access.offset
    names: list[str] = []
    known = ((name, value) for name, value in point.values.items() if value)
    scalars = [(n, v) for n, v in known if v.is_scalar and v.number and not v.is_mask]
    scalars.sort(key=lambda pair: (-len(pair[1].number.terms), not pair[1].wide))
    for name, value in scalars:
        is_pointer = access.pointer in value.number.atoms
        if value.number in rest and (is_pointer or value.wide or not access.wide):
            rest -= value.number
            names.insert(0 if is_pointer else len(names), name)
    if access.pointer in rest.atoms or not all(a.holds_at(point.versions) for a in rest.atoms):
        return ""
    for product, factor in rest.terms:
        if access.wide and product and not any(atom.wide for atom in product):
            product = (Atom(widen.format(product[0].text), wide=True), *product[1:])
        names.append(Polynomial.of([(product, factor)]).spelled())
    return " + ".join(names)


FLAG = "USE_DESCRIPTORS"
_Plans = Sequence[DescriptorPlan]


def _spread(function: str, arguments: Sequence[str]) -> str:
    """A call with each argument on a line of its own."""
    return f"{function}(\n" + "".join(f"    {each},\n" for each in arguments) + ")"


class _Writer:
    """Writes the new path, with descriptors, or with block pointers on a Triton that has none."""

    def __init__(self, editor: Editor, subject: Subject, plans: _Plans) -> None:
        self.editor = editor
        self.module = subject.module
        self.addresses = subject.addresses
        self.kernel = subject.function
        self.context = subject.context
        self.plans = plans
        self.backend = backend_for(self.context.target)
        self._taken = used_in(self.kernel)
        self._made: dict[tuple[ast.stmt, str], str] = {}
        """The name of each descriptor, by its place and the call that makes it."""

    def _size(self, axis: Axis) -> str:
        if axis.rounded:
            return f"{self.editor.tl('cdiv')}({axis.size.spelled()}, {axis.tile}) * {axis.tile}"
        return axis.size.spelled() if axis.size else axis.tile

    def _start(self, axis: Axis) -> str:
        text = axis.start.spelled()
        is_wide = any(atom.wide for atom in axis.start.atoms)
        return f"({text}).to({self.editor.tl('int32')})" if is_wide else text

    def _base(self, plan: DescriptorPlan, place: ast.stmt) -> str:
        tl = self.editor.tl
        widen = f"{tl('cast')}({{}}, {tl('int64')})" if plan.access.wide else ""
        return base_of(plan.access, self.addresses.before[place], widen)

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
        if (plan.place, call) not in self._made:
            stem = plan.access.pointer.text.removesuffix("_ptr").lower()
            self._made[plan.place, call] = claim(f"{stem}_desc", self._taken)
        return self._made[plan.place, call]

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

    def _access(self, plan: DescriptorPlan) -> str:
        stored = plan.access.stored and self._stored(plan, plan.access.stored)
        if not triton_versions.has_descriptors(self.context.target.triton):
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

    def _statement(self, statement: ast.stmt, plans: _Plans) -> str:
        start = self.editor.span(statement)[0]
        text = self.editor.source(statement)
        for plan in reversed(plans):
            first, last = (offset - start for offset in self.editor.span(plan.access.call))
            text = f"{text[:first]}\0{text[last:]}"
        lines = (line.removeprefix(self.editor.indent(statement)) for line in text.splitlines())
        text = "\n".join(lines)
        for plan in plans:
            text = text.replace("\0", self._access(plan), 1)
        return text

    def _runs(self) -> list[list[ast.stmt]]:
        """The statements, with those on neighbouring lines together."""
        runs: list[list[ast.stmt]] = []
        parents = self.module.parents
        for statement in dict.fromkeys(plan.access.statement for plan in self.plans):
            last = runs[-1][-1] if runs else None
            is_next = last and last.end_lineno == statement.lineno - 1
            beside = last and is_next and parents[last] is parents[statement]
            if beside and not any(plan.place is statement for plan in self.plans):
                runs[-1].append(statement)
            else:
                runs.append([statement])
        return runs

    def _tests(self, given: Mapping[str, str]) -> list[str]:
        """The tests of one launch's arguments. There are none if an argument is out of sight."""

        def lookup(atom: Atom) -> str:
            return self.editor.as_operand(given[atom.text], "*")

        tests = []
        tensors = self.context.views[0].tensors
        for plan in self.plans:
            pointer = plan.access.pointer.text
            atoms = (atom for each in plan.conditions for atom in each.atoms)
            if not {pointer, *(atom.text for atom in atoms)} <= set(given):
                return []
            rows, width, pitch, step, *offsets = (each.spelled(lookup) for each in plan.conditions)
            arguments = [given[pointer], rows, width, pitch]
            if step != "1":
                arguments.append(step)
            if offsets:
                arguments.append(f"offsets=[{', '.join(offsets)}]")
            # Tiles of wider elements may not fit in shared memory, where the old path's did.
            arguments.append(f"size={tensors[pointer][2]}")
            tests.append(f"{self.backend.descriptor_test}({', '.join(arguments)})")
        return list(dict.fromkeys(tests))

    def _launch_with_scratch(self, site: Site, tests: Sequence[str], tensor: str) -> None:
        """Puts the launch under a `with`, so that the allocator is set for nothing else."""
        statement = self.module.statement(site.call)
        flag = unused("use_tma", used_in(site.scope))
        launch_edits.pass_at(passing := Editor(self.module), site, {FLAG: flag})
        nesting = Editor(passed := index(passing.result()))
        moved = passed.site(site.function, site.position)
        assert moved is not None
        scratch = f"_tma_scratch({self.editor.as_operand(tensor)}.device)"
        nothing = f"{self.editor.require('contextlib.nullcontext')}()"
        head = f"{flag} = {_all_of(tests)}\nwith {scratch} if {flag} else {nothing}:"
        nesting.nest(passed.statement(moved.call), passed.statement(moved.call), head)
        lines = split_lines(nesting.result())
        last = statement.end_lineno or 0
        own = lines[statement.lineno - 1 : last + len(lines) - len(self.module.lines)]
        self.editor.replace_lines(statement.lineno, last, "".join(own))

    def _can_nest(self, site: Site) -> bool:
        statement = self.module.statement(site.call)
        is_launch = isinstance(statement, ast.Expr | ast.Assign) and statement.value is site.call
        return self.module.is_alone(statement) and is_launch and site.function in self.context.calls

    def _tune_apart(self) -> None:
        """Adds the flag to the autotuner's key, as the two paths differ in shared memory."""
        calls = (each for each in self.kernel.decorator_list if isinstance(each, ast.Call))
        tuners = [each for each in calls if self.module.decorator_name(each) == "triton.autotune"]
        pairs = tuned_objects.find(self.module)
        tuners += [each.autotune for each in pairs if each.kernel == self.kernel.name]
        flag = self.editor.quote(FLAG)
        for key in (tuned_objects.arguments(tuner).get("key") for tuner in tuners):
            match key:
                case ast.List([]) | ast.Tuple([]):
                    self.editor.replace(key, f"[{flag}]")
                case ast.List(items) | ast.Tuple(items):
                    self.editor.append_item(items, flag)
                case ast.expr():
                    self.editor.replace(key, f"[*{self.editor.operand(key)}, {flag}]")

    def _guard(self) -> bool:
        """Has the recorded launches ask for the new path. False if none of them can."""
        guarded = []
        for site in launch_edits.recorded_sites(self.module, self.kernel.name, self.context.views):
            given = launch_edits.passed(site, self.kernel, self.context.views)
            if not (tests := self._tests(given)):
                continue
            if not self.backend.descriptors_need_scratch:
                launch_edits.pass_at(self.editor, site, {FLAG: _all_of(tests)})
            elif self._can_nest(site):
                self._launch_with_scratch(site, tests, given[self.plans[0].access.pointer.text])
            else:
                continue
            guarded.append(site)
        if guarded:
            first = min(guarded, key=lambda site: site.call.lineno)
            define(self.editor, self.backend.descriptor_helpers, first.call)
            launch_edits.declare(self.editor, self.kernel, {FLAG: "False"})
            self._tune_apart()
        return bool(guarded)

    def write(self) -> None:
        if not self._guard():
            return
        texts = {
            statement: self._statement(statement, list(own))
            for statement, own in itertools.groupby(self.plans, lambda plan: plan.access.statement)
        }
        made: dict[ast.stmt, list[str]] = {}
        for (place, call), name in self._made.items():
            made.setdefault(place, []).append(f"{name} = {call}")
        for run in self._runs():
            own = [*made.pop(run[0], ()), *(texts[statement] for statement in run)]
            self.editor.nest(run[0], run[-1], f"{_under_flag(own)}\nelse:")
        for place, statements in made.items():
            self.editor.insert_above(place, _under_flag(statements))


def _under_flag(texts: Sequence[str]) -> str:
    return f"if {FLAG}:" + "".join(f"\n    {line}" for text in texts for line in text.split("\n"))


def _all_of(tests: Sequence[str]) -> str:
    return tests[0] if len(tests) == 1 else "(\n    " + "\n    and ".join(tests) + "\n)"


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
    launched = Subject(subject.module, kernel, context)
    plans = list(DescriptorPlanner(launched).plans())
    if not all(plan.access.stored for plan in plans):
        yield Match(kernel, lambda editor: _Writer(editor, launched, plans).write())
