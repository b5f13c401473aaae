"""Gives the tiles around `tl.dot` a second path, through descriptors, for calls that suit it."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence

from xeforge._records import vendors
from xeforge._rewrite.occasion import Occasion
from xeforge._rewrite.rules.descriptor_plans import Plan, Planner, base_of
from xeforge._rewrite.templates import define
from xeforge._source.edits import LINE_WIDTH, Editor
from xeforge._source.flow import Flow
from xeforge._source.polynomials import Atom
from xeforge._source.tile_access import Axis

FLAG = "USE_DESCRIPTORS"
_HELPERS = {"xpu": "_suits_descriptor", "cuda": "_suits_tma"}
_DEFINITIONS = {
    "xpu": '''def _suits_descriptor(tensor, rows, width, pitch, step=1, offsets=()):
    """Whether Intel's 2-D block loads can reach this matrix. Sizes are in elements."""
    size = tensor.element_size() if getattr(tensor, "is_xpu", False) else 0
    return (
        step == 1
        and 0 < rows <= 2**24
        and 64 <= width * size <= pitch * size <= 2**24
        and tensor.data_ptr() % 16 == 0
        and all(n * size % 16 == 0 for n in (width, pitch, *offsets))
    )''',
    "cuda": '''def _suits_tma(tensor, rows, width, pitch, step=1, offsets=()):
    """Whether TMA can reach this matrix. Sizes are in elements."""
    size, device = tensor.element_size(), tensor.device
    # Descriptors need scratch memory, and each thread has an allocator of its own.
    triton.set_allocator(lambda n, align, stream: torch.empty(n, dtype=torch.int8, device=device))
    return (
        tensor.is_cuda
        and torch.cuda.get_device_capability(device)[0] >= 9
        and step == 1
        and 0 < rows < 2**31
        and 64 <= width * size <= pitch * size < 2**31
        and tensor.data_ptr() % 16 == 0
        and all(n * size % 16 == 0 for n in (width, pitch, *offsets))
    )''',
}


class _Writer:
    def __init__(self, editor: Editor, planner: Planner, version: str) -> None:
        self.editor, self.planner = editor, planner
        self.flow = Flow(editor.module, planner.kernel)
        self.has_descriptors = vendors.has_descriptors(version)
        self.made: dict[tuple[ast.stmt, str], str] = {}
        """The name of each descriptor, by its place and the call that makes it."""

    def _tl(self, name: str) -> str:
        return self.editor.require(f"triton.language.{name}")

    def _size(self, axis: Axis) -> str:
        if axis.rounded:
            return f"{self._tl('cdiv')}({axis.size.spelled()}, {axis.tile}) * {axis.tile}"
        return axis.size.spelled() if axis.size else axis.tile

    def _start(self, axis: Axis) -> str:
        wide = any(atom.wide for atom in axis.start.atoms)
        return f"({axis.start.spelled()}).to({self._tl('int32')})" if wide else axis.start.spelled()

    def _base(self, plan: Plan, place: ast.stmt) -> str:
        widen = f"{self._tl('cast')}({{}}, {self._tl('int64')})" if plan.access.wide else ""
        return base_of(plan.access, self.planner.addresses.before[place], widen)

    def _descriptor(self, plan: Plan) -> str:
        rows, columns = plan.rows, plan.columns
        function = self._tl("make_tensor_descriptor")
        given = (
            f"{self._base(plan, plan.place)}, [{self._size(rows)}, {self._size(columns)}], "
            f"[{rows.stride.spelled()}, 1], [{rows.tile}, {columns.tile}]"
        )
        fits = plan.place.col_offset + len(function + given) < LINE_WIDTH - 16
        call = f"{function}({given})" if fits else f"{function}(\n    {given}\n)"
        if (plan.place, call) not in self.made:
            name = self.flow.unused_name(
                f"{plan.access.pointer.text.removesuffix('_ptr').lower()}_desc"
            )
            while name in self.made.values():
                name += "_"
            self.made[plan.place, call] = name
        return self.made[plan.place, call]

    def _block_pointer(self, plan: Plan) -> str:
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
        return (
            f"{self._tl('make_block_ptr')}(\n"
            + "".join(f"        {part},\n" for part in parts)
            + "    )"
        )

    def _stored(self, plan: Plan, value: ast.expr) -> str:
        suffix = f".to({plan.access.pointer.text}.dtype.element_ty)"
        text = self.editor.operand(value)
        return text if text.endswith(suffix) else text + suffix

    def access(self, plan: Plan) -> str:
        stored = plan.access.stored and self._stored(plan, plan.access.stored)
        if not self.has_descriptors:
            items = [
                self._block_pointer(plan),
                *([stored] if stored else []),
                "boundary_check=(0, 1)",
            ]
            items += [] if stored else [f"padding_option={self.editor.quote('zero')}"]
            return (
                f"{self._tl('store' if stored else 'load')}(\n"
                + "".join(f"    {item},\n" for item in items)
                + ")"
            )
        name, at = (
            self._descriptor(plan),
            f"[{self._start(plan.rows)}, {self._start(plan.columns)}]",
        )
        return (
            f"{name}.store({at}, {stored})"
            if stored
            else f"{name}.load({at}){'.T' * plan.transposed}"
        )

    def statement(self, statement: ast.stmt, plans: Sequence[Plan]) -> str:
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


def _runs(editor: Editor, plans: Sequence[Plan]) -> list[list[ast.stmt]]:
    """The statements, with those on neighbouring lines together."""
    runs: list[list[ast.stmt]] = []
    parents = editor.module.parents
    for statement in dict.fromkeys(plan.access.statement for plan in plans):
        last = runs[-1][-1] if runs else None
        beside = (
            last and parents[last] is parents[statement] and last.end_lineno == statement.lineno - 1
        )
        if beside and not any(plan.place is statement for plan in plans):
            runs[-1].append(statement)
        else:
            runs.append([statement])
    return runs


def _guard(editor: Editor, kernel: ast.FunctionDef, plans: Sequence[Plan], family: str) -> None:
    def lookup(atom: Atom) -> str:
        return f"args[{editor.quote(atom.text)}]"

    tests, helper = [], _HELPERS[family]
    for plan in plans:
        rows, width, pitch, step, *offsets = (each.spelled(lookup) for each in plan.conditions)
        given = [lookup(plan.access.pointer), rows, width, pitch, *[step] * (step != "1")]
        given += [f"offsets=[{', '.join(offsets)}]"] * bool(offsets)
        call = f"{helper}({', '.join(given)})"
        tests.append(call if len(call) < 84 else f"{helper}(\n    {', '.join(given)}\n)")
    test = "\nand ".join(dict.fromkeys(tests)).replace("\n", "\n" + " " * 12)
    define(editor, _DEFINITIONS[family], kernel)
    editor.insert_above(
        editor.module.own_decorators(kernel)[0],
        f"@{editor.require('triton.heuristics')}(\n"
        f"    {{\n        {editor.quote(FLAG)}: lambda args: (\n"
        f"            {test}\n        )\n    }}\n)",
    )
    for decorator in kernel.decorator_list:
        if (
            isinstance(decorator, ast.Call)
            and editor.module.decorator_name(decorator) == "triton.autotune"
        ):
            for key in [
                *decorator.args[1:2],
                *(k.value for k in decorator.keywords if k.arg == "key"),
            ]:
                # The two paths need different amounts of local memory, so each is tuned by itself.
                if isinstance(key, ast.List | ast.Tuple) and key.elts:
                    editor.append_item(key.elts, editor.quote(FLAG))
                else:
                    others = f"*{editor.operand(key)}, " * (not isinstance(key, ast.List))
                    editor.replace(
                        key,
                        f"[{others}{editor.quote(FLAG)}]",
                    )
    editor.add_parameters(
        kernel, [f"{FLAG}: {editor.require('triton.language.constexpr')} = False"]
    )


def describe_tiles(editor: Editor, occasion: Occasion) -> None:
    view = occasion.views[0]
    kernel = editor.module.kernels[view.kernel]
    if view.fixed_by or not editor.module.own_decorators(kernel) or FLAG in ast.unparse(kernel):
        return
    # On NVIDIA, block pointers are only another spelling of pointer arithmetic.
    if occasion.target.family == "cuda" and not vendors.has_descriptors(occasion.target.triton):
        return
    planner = Planner(editor, kernel, view)
    plans = list(planner.plans(occasion.lines))
    if all(plan.access.stored for plan in plans):
        return
    writer = _Writer(editor, planner, occasion.target.triton)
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
    _guard(editor, kernel, plans, occasion.target.family)
