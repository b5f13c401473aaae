"""Lets a matmul also take a weight that its user has quantised to int8, once and explicitly."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from xeforge._analysis.syntax import body_of
from xeforge._analysis.tile_access import Axis, TileReader
from xeforge._core.calls import TensorSpec
from xeforge._core.verdicts import Probe
from xeforge._edit.editor import Editor
from xeforge._passes.launcher import Launcher
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules import loops
from xeforge._passes.templates import define

_STEP = '''def {step}(weight):
    """Call this once for a frozen weight, and pass the result to `{launcher}` as `{name}`."""
    weight = weight.detach().float()
    sizes = torch.nn.functional.pad(weight.abs(), {padding})  # An empty axis has no maximum.
    scale = sizes.amax(dim={summed}, keepdim=True).clamp(min=1e-30) / 127
    return (weight / scale).round().to(torch.int8), scale.flatten()
'''


@dataclass(frozen=True)
class _Weight:
    """A frozen weight that a matmul's loop loads, and the edit that lets it be int8."""

    subject: Subject
    launcher: Launcher
    name: str
    """The launcher's parameter."""
    loop: ast.For
    total: str
    operands: dict[str, ast.expr]
    channels: Axis
    summed: int
    """The weight's dimension that the dot sums over."""

    @property
    def step(self) -> str:
        return self.launcher.fresh(f"quantize_{self.launcher.function.name.strip('_')}_{self.name}")

    @property
    def unpacking(self) -> str:
        return f"{self.name}, {self.launcher.fresh(f'{self.name}_scale')} = {self.name} if"

    def edit(self, editor: Editor) -> None:
        subject = self.subject
        launcher = self.launcher
        name = self.name
        axis = self.channels
        text = _STEP.format(
            step=self.step,
            launcher=launcher.function.name,
            name=name,
            summed=self.summed,
            padding=(0, 1) if self.summed else (0, 0, 0, 1),
        )
        define(editor, text, launcher.function)
        line = f"{self.unpacking} isinstance({name}, tuple) else ({name}, None)"
        editor.insert_above(body_of(launcher.function)[0], line)
        scales = subject.fresh("scale_ptr")
        channels = subject.fresh("channels")
        launcher.add_arguments(editor, [(scales, "=None", launcher.fresh(f"{name}_scale"))])
        own = self.operands["other"]
        other = subject.text(editor, self.operands["input"])
        if not subject.called(subject.flow.expand(own), "cast"):
            editor.replace(own, f"{subject.text(editor, own)}.to({other}.dtype)")
        start = f"{axis.start.spelled()} + " if axis.start else ""
        mask = f", mask={channels} < {axis.size.spelled()}, other=0.0" if axis.size else ""
        editor.insert_below(
            self.loop,
            f"if {scales} is not None:\n"
            f"    {channels} = {start}{editor.tl('arange')}(0, {axis.tile})\n"
            f"    {self.total} *= {editor.tl('load')}({scales} + {channels}{mask})[None, :]",
        )


def _frozen(subject: Subject, launcher: Launcher, pointer: str) -> str:
    """The launcher's parameter behind a pointer, if it is a float matrix that gets no gradient."""
    node = launcher.flow.expand(launcher.arguments.get(pointer, ast.Constant(None)))
    match node:
        case ast.Call(ast.Attribute(inner, "contiguous")):
            node = launcher.flow.expand(inner)
    value = launcher.flow.of.get(node)
    calls = subject.context.calls.get(launcher.site.function, ())
    if value is None or value.statement is not None or not calls:
        return ""
    for call in calls:
        spec = call.arguments.get(value.name)
        if not isinstance(spec, TensorSpec) or len(spec.shape) != 2 or not spec.is_float:
            return ""
        # Inside an autograd function, gradients are off even while the weight is being trained.
        if spec.requires_grad or spec.dtype.startswith("float8"):
            return ""
    return value.name


def _weight(subject: Subject, launcher: Launcher, loop: ast.For) -> _Weight | None:
    if (found := loops.dot_total(subject, loop)) is None:
        return None
    total, operands = found
    view = subject.context.views[0]
    node = loops.only_use(subject, operands["other"])
    is_transposed = False
    while given := subject.called(node, "trans", "cast"):
        is_transposed ^= subject.name_of(node) == "trans"
        node = loops.only_use(subject, given["input"])
    reader = TileReader(subject.addresses, view.tensors, view.scalars)
    is_load = subject.name_of(node) == "load"
    tile = reader.read(node) if is_load and isinstance(node, ast.Call) else None
    if tile is None or tile.offset or not (name := _frozen(subject, launcher, tile.pointer.text)):
        return None
    channels = tile.axes[0 if is_transposed else 1]
    strides = view.tensors[tile.pointer.text][1]
    uses = [a for a in subject.effects.accesses if not a.roots or tile.pointer.text in a.roots]
    stride = channels.stride.at(view.scalars)
    versions = subject.addresses.before[loop].versions
    is_steady = all(atom.holds_at(versions) for atom in (channels.start + channels.size).atoms)
    if len(uses) != 1 or strides.count(stride) != 1 or not is_steady:
        return None
    summed = 1 - strides.index(stride)
    return _Weight(subject, launcher, name, loop, total.name, operands, channels, summed)


@rule("take_int8_weight")
def take_int8_weight(subject: Subject) -> Iterator[Match]:
    launcher = subject.launcher
    if launcher is None or not subject.context.views or not subject.has_own_lines:
        return
    for loop, _ in loops.counted(subject):
        weight = _weight(subject, launcher, loop)
        if weight and f"isinstance({weight.name}, tuple)" not in subject.module.text:
            prepared = f"{weight.name} = {weight.step}({weight.name}); {weight.unpacking}"
            words = {"weight": weight.name, "step": weight.step}
            probe = Probe(weight.unpacking, prepared, weight.step)
            yield Match(weight.operands["other"], weight.edit, words, [probe])
            return
