"""Which edits reach a module's `forward`, and when one that calls launchers is an operation.

Such an outer one is for an LLM or an agent. It is verified only once its class has been edited.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from xeforge._analysis import classes
from xeforge._analysis.classes import edits_class, edits_construction, relying_on_construction
from xeforge._analysis.index import Module, index
from xeforge._analysis.syntax import body_of
from xeforge._core import modules
from xeforge._core.calls import Named, Operation
from xeforge._driver.session import Context


def _has_own_work(context: Context, forward: Operation) -> bool:
    """Whether an edit of it could do what none of a single launcher can."""
    function = index(context.source.text).functions[forward.entry.function]
    has_weights = any(path.endswith("']") for call in forward.calls for path in call.tensors())
    return has_weights or len(forward.kernels) > 1 or len(body_of(function)) > 1


def outer(context: Context, chosen: Sequence[Operation]) -> list[Operation]:
    """The nearest `forward` around each of the chosen launchers."""
    settings = context.settings
    if not ((settings.model or settings.has_agent) and context.workload.source):
        return []
    path = str(context.source.path)
    own = (op for op in context.recording.operations if op.entry.file == path)
    by_name = {op.entry.function: op for op in own if modules.is_forward(op)}
    around = (reversed(call.callers) for op in chosen if op.is_launcher for call in op.calls)
    nearest = {next((name for name in callers if name in by_name), "") for callers in around}
    return [
        replace(operation, is_launcher=True, is_outer=True, stand_ins=())
        for name, operation in by_name.items()
        if name in nearest and all(operation is not each for each in chosen)
        if settings.has_agent or _has_own_work(context, operation)
    ]


def is_edited(operation: Operation, before: Module, after: Module) -> bool:
    """Whether its module's class differs between the two. No other operation has one."""
    return modules.is_forward(operation) and edits_class(before, after, operation.entry.function)


def _dropped_setting(operation: Operation, before: Module, after: Module) -> str:
    """An attribute that is never varied, and that only the original's `forward` reads."""
    forward = operation.entry.function
    members = classes.members(before, forward.removesuffix(modules.FORWARD))
    fixed = {name for name, node in members.items() if not isinstance(node, ast.FunctionDef)}
    for _, module in map(modules.model_of, operation.calls):
        fixed |= {name for name, value in module.state.items() if isinstance(value, Named)}
    old, new = (
        {
            n.attr
            for f in side.reachable([forward])
            for n in ast.walk(f)
            if isinstance(n, ast.Attribute)
        }
        for side in (before, after)
    )
    return min(fixed & old - new, default="")


def unverifiable(operation: Operation, before: Module, after: Module) -> str:
    """Why an edit of its module's class cannot be verified, if it cannot."""
    if not modules.is_forward(operation):
        return ""
    if name := _dropped_setting(operation, before, after):
        return f"it no longer reads self.{name}, whose other values cannot be tried"
    if not edits_construction(before, after):
        return ""
    owner = operation.entry.function.removesuffix(modules.FORWARD)
    if lost := classes.lost_construction(before, after, owner):
        return f"__init__ is tried only with the recorded arguments, so it must keep `{lost}`"
    if wrong := classes.overreach(before, after, owner):
        return f"__init__ is tried only with the recorded arguments, so it {wrong}"
    if not modules.can_construct(operation):
        return f"it changes an __init__, but the arguments of {owner}'s could not be recorded"
    if methods := relying_on_construction(before, after, owner):
        return f"it changes what __init__ makes for {methods[0]}, which is not verified with it"
    return ""
