"""Shares a matmul's loop among several programs, whose partial sums torch then adds up."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from xeforge._analysis.flow import Value
from xeforge._analysis.index import constexprs
from xeforge._analysis.language import allocation, number
from xeforge._core.verdicts import Probe
from xeforge._edit.editor import Editor
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules import loops
from xeforge._passes.rules.kernel_edits import above_comments, at_top
from xeforge._passes.rules.outputs import StoredOutput, outputs

_MOST_SPLITS = 16
_SHORTEST = 256
_ELEMENTS_A_CORE = 8192


@dataclass(frozen=True)
class _Split:
    """A matmul whose loop can be split, and the edit that splits it."""

    output: StoredOutput
    loop: ast.For
    bounds: loops.Range
    total: Value
    steps: dict[str, ast.expr]
    """What each trip adds to each of the other carried names."""
    length: ast.expr
    """The launcher's expression for the summed size."""

    @property
    def count(self) -> str:
        return self.output.launcher.fresh("splits")

    @property
    def own_type(self) -> str:
        return f"{self.output.parameter}.dtype.element_ty"

    def _edit_kernel(self, editor: Editor, splits: str, stride: str) -> None:
        subject = self.output.subject
        bounds = self.bounds
        split = subject.fresh("split")
        axis = len(self.output.launcher.axes)
        at_top(
            subject,
            editor,
            f"# Each of {splits} programs takes a share of the loop, and has its own output.\n"
            f"{split} = {editor.tl('program_id')}({axis}) % {splits}\n"
            f"{self.output.parameter} += {split} * {stride}",
        )
        step = f" * {subject.text(editor, bounds.step)}" if bounds.step else ""
        start = f"{split}{step}"
        if bounds.start and number(bounds.start) != 0:
            start = f"{editor.excerpt(bounds.start)} + {start}"
        first = editor.span(bounds.start or bounds.stop)[0]
        last = editor.span(bounds.step or bounds.stop)[1]
        editor.splice(first, last, f"{start}, {editor.source(bounds.stop)}, {splits}{step}")
        for name, node in self.steps.items():
            text = editor.as_operand(editor.excerpt(node), "*")
            above_comments(editor, self.loop, f"{name} += {text} * {split}")
            editor.replace(node, f"{text} * {splits}")
        value = self.output.stores[0].given["value"]
        if all(each == self.own_type for each in _casts(self.output)[0]):
            editor.replace(value, self.total.name)
        else:
            editor.wrap(value, f"{self.total.name} if {splits} > 1 else ", "")

    def edit(self, editor: Editor) -> None:
        launcher = self.output.launcher
        subject = self.output.subject
        splits = subject.fresh("SPLITS")
        stride = subject.fresh("split_stride")
        self._edit_kernel(editor, splits, stride)
        count = self.count
        parts = launcher.fresh("parts")
        name = self.output.name
        room = 1 << (subject.context.target.cores * _ELEMENTS_A_CORE).bit_length() - 1
        length = editor.as_operand(editor.excerpt(self.length))
        wide = editor.require("torch.float32")
        editor.insert_above(
            launcher.outer,
            "# A small result has too few tiles for the GPU, so its long sum is split.\n"
            f"{count} = 1\n"
            f"if not {editor.require('torch.compiler.is_compiling')}():\n"
            f"    {count} = max(1, min({_MOST_SPLITS}, {length} // {_SHORTEST}, "
            f"{room} // max(1, {name}.numel())))\n"
            f"{parts} = {name}.new_empty(({count}, *{name}.shape), dtype={wide}) "
            f"if {count} > 1 else {name}",
        )
        editor.replace(launcher.arguments[self.output.parameter], parts)
        sizes = [*map(editor.excerpt, launcher.axes), f"{launcher.meta}[{editor.quote(splits)}]"]
        launcher.set_grid(editor, sizes, launcher.meta)
        constant = f": {editor.tl('constexpr')} = 1"
        added = [(stride, "=0", f"{name}.numel()"), (splits, constant, count)]
        launcher.add_arguments(editor, added)
        editor.insert_below(launcher.outer, f"if {count} > 1:\n    {name}.copy_({parts}.sum(0))")


def _casts(output: StoredOutput) -> tuple[list[str], ast.expr]:
    """The types that the stored value is converted to, and what it is before that."""
    node = output.stores[0].given["value"]
    types = []
    while given := output.subject.called(node := loops.only_use(output.subject, node), "cast"):
        types.append(ast.unparse(output.subject.flow.expand(given.get("dtype", node))))
        node = given["input"]
    return types, node


def _is_stored_as_it_is(output: StoredOutput, total: Value) -> bool:
    subject = output.subject
    types, node = _casts(output)
    if not all(each.endswith(("element_ty", "float16", "float32")) for each in types):
        return False
    after = loops.afterwards(total)
    statement = subject.flow.statement(output.stores[0].node)
    return subject.flow.readers(after) == [node] and subject.flow.at(statement, total.name) is after


def _steps(subject: Subject, loop: ast.For, total: Value) -> dict[str, ast.expr] | None:
    found = {}
    for value in (each for each in loops.carried(subject, loop) if each is not total):
        following = value.merged[-1]
        match following.expression:
            case ast.BinOp(own, ast.Add(), step) if subject.flow.of.get(own) is value:
                if following.statement in loop.body and not subject.flow.varies(step, loop):
                    found[value.name] = step
                    continue
        return None
    return found


def _length(output: StoredOutput, bounds: loops.Range) -> ast.expr | None:
    scalars = output.subject.context.views[0].scalars
    passed = scalars.keys() & output.launcher.arguments.keys()
    names = sorted(output.subject.parameters_behind(bounds.stop) & passed)
    sizes = [name for name in names if name not in constexprs(output.subject.function)] or names
    return output.launcher.arguments[max(sizes, key=scalars.__getitem__)] if sizes else None


@rule("split_sum")
def split_sum(subject: Subject) -> Iterator[Match]:
    writes = [access for access in subject.effects.accesses if access.writes]
    ids = (subject.called(node, "program_id", "num_programs") for node in subject.nodes)
    axes = {number(given["axis"]) for given in ids if given}
    for output in outputs(subject) if len(writes) == 1 else ():
        if axes - set(range(len(output.launcher.axes))):
            return
        is_dense = allocation(subject.module, output.made.value) == "empty"
        if not is_dense or len(output.launcher.axes) not in (1, 2):
            continue
        for loop, bounds in loops.counted(subject):
            found = loops.dot_total(subject, loop) if loop in subject.function.body else None
            if found is None or not _is_stored_as_it_is(output, found[0]):
                continue
            steps = _steps(subject, loop, found[0])
            length = _length(output, bounds)
            if steps is not None and length is not None:
                split = _Split(output, loop, bounds, found[0], steps, length)
                chosen = f"{split.count} = max(1, min({_MOST_SPLITS},"
                probes = [Probe(chosen, f"{split.count} = max({n}, min(1,") for n in (1, 3)]
                yield Match(loop, split.edit, probes=probes)
