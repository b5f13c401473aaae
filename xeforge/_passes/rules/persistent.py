"""Launches only as many programs as the GPU holds, and has each loop over the tiles."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.language import number
from xeforge._analysis.syntax import body_of, calls_in
from xeforge._core.verdicts import Probe
from xeforge._edit.editor import Editor
from xeforge._passes.launcher import Launcher
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules.kernel_edits import in_copy
from xeforge._passes.templates import define

_CORES = """def _cores_of(device):
    count = {cores}  # The {name}'s, for where the device cannot be asked.
    if device.type != "cpu" and not torch.compiler.is_compiling():
        facts = getattr(torch, device.type).get_device_properties(device)
        count = getattr(facts, "multi_processor_count", 0) or facts.gpu_subslice_count
    return count
"""
_IDS = ("program_id", "num_programs")


def _asks_in_helper(subject: Subject) -> bool:
    module = subject.module
    reached = module.reachable(module.named({subject.function.name}))
    helpers = [f for f in reached if f in module.jitted and f is not subject.function]
    return any(module.builtin(call) in _IDS for call in calls_in(*helpers))


def _loop_over_tiles(subject: Subject, launcher: Launcher, programs: str, editor: Editor) -> None:
    sizes = [str(launcher.in_kernel(size, editor.tl("cdiv"))) for size in launcher.axes]
    tile = subject.fresh("tile")
    wishes = ["n_tiles"] if len(sizes) == 1 else [f"n_tiles_{i}" for i in range(len(sizes))]
    counts = list(map(subject.fresh, wishes))
    ids = [" // ".join([tile, *counts[:i]]) for i in range(len(counts))]
    ids[:-1] = [f"{index} % {count}" for index, count in zip(ids[:-1], counts, strict=False)]
    # A parameter that the body assigns must be as it was passed for each tile.
    assigned = [name for name in subject.parameters if name in subject.flow.bindings]
    renamed = {name: subject.fresh(f"{name}_now") for name in assigned}
    for node in subject.nodes:
        if isinstance(node, ast.Name) and node.id in renamed:
            editor.replace(node, renamed[node.id])
        elif isinstance(node, ast.Call) and (given := subject.called(node, *_IDS)):
            axis = int(number(given["axis"]) or 0)
            is_id = subject.name_of(node) == "program_id"
            texts = [*ids, "0", "0"] if is_id else [*counts, "1", "1"]
            subject.replace(editor, node, texts[axis])
    head = [f"{count} = {size}" for count, size in zip(counts, sizes, strict=True)]
    first, step = (f"{editor.tl(name)}(0)" for name in _IDS)
    head.append(f"for {tile} in {editor.tl('range')}({first}, {' * '.join(counts)}, {step}):")
    head += [f"    {new} = {old}" for old, new in renamed.items()]
    body = body_of(subject.function)
    editor.nest(body[0], body[-1], "\n".join(head))
    total = " * ".join(editor.as_operand(editor.excerpt(size), "*") for size in launcher.axes)
    launcher.set_grid(editor, [f"min({total}, {programs})"])
    target = subject.context.target
    define(editor, _CORES.format(cores=target.cores, name=target.name), launcher.function)


@rule("make_persistent")
def make_persistent(subject: Subject) -> Iterator[Match]:
    launcher = subject.launcher
    view = subject.context.views[0]
    if launcher is None or not launcher.axes or not subject.has_own_lines:
        return
    tensors = (launcher.arguments.get(name) for name in view.tensors)
    tensor = next((each for each in tensors if isinstance(each, ast.Name)), None)
    axes = (subject.called(node, *_IDS).get("axis", ast.Constant(0)) for node in subject.nodes)
    if (
        tensor is not None
        and subject.can_change_meaning
        and all(launcher.in_kernel(size, "cdiv") for size in launcher.axes)
        and launcher.is_known_to_grid(tensor)
        and all(number(axis) is not None for axis in axes)
        and not any(isinstance(node, ast.Return) for node in subject.nodes)
        and not subject.effects.synchronises
        and not _asks_in_helper(subject)
    ):
        resident = subject.context.findings[0].figures.get("resident", 1)
        programs = f"_cores_of({tensor.id}.device)" + (f" * {resident}" if resident != 1 else "")
        # With so many cores, no input that the interpreter can run gives a program a second tile.
        few = Probe(programs, f"min(3, {programs})")
        edit = partial(_loop_over_tiles, subject, launcher, programs)
        comment = f"{subject.function.name}, with each program taking tile after tile."
        copy = in_copy(subject, "persistent", comment)
        yield Match(launcher.statement, edit, probes=[few], copy=copy)
