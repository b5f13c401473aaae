"""Finds the `torch.nn.Module` classes of a file, and what an edit changes in them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from xeforge._analysis.index import Module, bound, bound_by, loaded, signature
from xeforge._analysis.syntax import body_of, code_of
from xeforge._core.modules import FORWARD, MODEL_CLASSES

_NUMBERS = ("int", "float")
_MAY_BE_A_TUPLE = re.compile("kernel_size|stride|padding$|dilation|_shape$|output_size")


def classes(module: Module) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in module.tree.body if isinstance(node, ast.ClassDef)}


def model_class(module: Module) -> str:
    """The name of the file's KernelBench model, if it has one."""
    return next((name for name in MODEL_CLASSES if name in classes(module)), "")


def plain_forward(module: Module) -> str:
    """The `forward` of a KernelBench model that has no kernel, if the file is one."""
    forward = model_class(module) + FORWARD
    return forward if forward in module.functions and not module.kernels else ""


def _code(function: ast.FunctionDef | None) -> str:
    return code_of(function) if function else ""


def edits_construction(before: Module, after: Module) -> bool:
    """Whether a module of the file may be constructed otherwise than it was."""
    owners = [name for name in classes(before) if name + FORWARD in before.functions]
    constructors = [f"{name}.__init__" for name in owners]
    if any(_code(before.functions.get(n)) != _code(after.functions.get(n)) for n in constructors):
        return True
    # What `forward` reaches too, such as a launcher, is verified through that.
    called = after.reachable(name + FORWARD for name in owners)
    own = [each for each in after.reachable(constructors) if each not in called]
    pairs = ((before.functions.get(name), f) for name, f in after.functions.items() if f in own)
    return any(_code(old) != _code(new) for old, new in pairs)


def relying_on_construction(before: Module, after: Module, owner: str) -> list[str]:
    """The methods that `forward` does not call, and that use what `__init__` now does otherwise."""
    old, new = (module.functions.get(f"{owner}.__init__") for module in (before, after))
    known = set(map(ast.dump, old.body)) if old else set()
    fresh = [each for each in (new.body if new else ()) if ast.dump(each) not in known]
    reached = after.reachable([owner + FORWARD, f"{owner}.__init__"])

    def own_attributes(nodes: Iterable[ast.AST]) -> set[str]:
        attributes = (n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Attribute))
        return {each.attr for each in attributes if ast.unparse(each.value) == "self"}

    return [
        name
        for name, method in after.functions.items()
        if name.startswith(f"{owner}.") and name in before.functions and method not in reached
        if own_attributes([method]) & own_attributes(fresh)
    ]


def _stored(node: ast.AST) -> set[str]:
    attributes = (n for n in ast.walk(node) if isinstance(n, ast.Attribute))
    return {ast.unparse(each) for each in attributes if isinstance(each.ctx, ast.Store)}


def _made_of_arguments(statement: ast.stmt, names: set[str]) -> ast.AST | None:
    """The part of a statement of `__init__` that its arguments may change, if there is one."""
    part: ast.AST = statement
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(_, "__init__"), [], [])):
            return None
        case ast.Assign([ast.Attribute()], ast.Call(ast.Attribute(_, "Parameter"), [value], [])):
            part = value
        case ast.Assign([ast.Attribute()], value):
            part = value
    return part if loaded(part) & names else None


def lost_construction(before: Module, after: Module, owner: str) -> str:
    """The code of the original's `__init__` that other arguments need, and that an edit lacks.

    Only the recorded arguments are tried. So an edit may add to what is made of them, and no more.
    """
    old, new = (module.functions.get(f"{owner}.__init__") for module in (before, after))
    if old is None or new is None:
        return ""
    if signature(old) != signature(new):
        return f"def __init__({ast.unparse(old.args)})"
    names = {each.arg for each in ast.walk(old.args) if isinstance(each, ast.arg)}
    names |= bound_by(old.body)
    known = set(map(ast.dump, old.body))
    if rebound := names & bound_by(s for s in new.body if ast.dump(s) not in known):
        return min(rebound)
    for statement in body_of(old):
        if (part := _made_of_arguments(statement, names)) is None:
            continue
        targets = _stored(statement) | bound(statement)
        related = [s for s in new.body if not targets or targets & (_stored(s) | bound(s))]
        holders = [s for s in related if ast.dump(part) in map(ast.dump, ast.walk(s))]
        # A later assignment may lay the value out anew, but must start from it.
        others = (s for s in related if s not in holders and ast.dump(s) not in known)
        reads = ({ast.unparse(n) for n in ast.walk(s) if _is_load(n)} for s in others)
        if not holders or (targets and not all(targets & each for each in reads)):
            return ast.unparse(statement).partition("\n")[0]
    return ""


def _has_options(constructor: ast.FunctionDef) -> bool:
    """Whether other arguments may tie or freeze a parameter."""
    for node in ast.walk(constructor):
        match node:
            case (
                ast.If() | ast.IfExp() | ast.For() | ast.Assign([ast.Attribute()], ast.Attribute())
            ):
                return True
    return "requires_grad" in ast.unparse(constructor)


def _taken_as_numbers(node: ast.AST) -> set[str]:
    operands = (
        part
        for each in ast.walk(node)
        if isinstance(each, ast.BinOp) or getattr(getattr(each, "func", None), "id", "") in _NUMBERS
        for part in ast.iter_child_nodes(each)
    )
    return {each.id for each in operands if isinstance(each, ast.Name)}


def overreach(before: Module, after: Module, owner: str) -> str:
    """What a statement that an edit adds to `__init__` may do wrong with other arguments."""
    old, new = (module.functions.get(f"{owner}.__init__") for module in (before, after))
    if old is None or new is None:
        return ""
    known = set(map(ast.dump, old.body))
    names = {each.arg for each in ast.walk(old.args) if isinstance(each, ast.arg)}
    windows = set(filter(_MAY_BE_A_TUPLE.search, names - _taken_as_numbers(old)))
    for statement in (each for each in new.body if ast.dump(each) not in known):
        if taken := windows & _taken_as_numbers(statement):
            return f"must not take `{min(taken)}` for a number, since torch also takes a tuple"
        match statement:
            case ast.Assign([target], ast.Call(ast.Attribute(_, "Parameter")) as value):
                name = ast.unparse(target)
                if _has_options(old) and name in map(ast.unparse, ast.walk(value)):
                    return f"must not replace `{name}`, which may be tied or frozen: set its .data"
    return ""


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def members(module: Module, owner: str) -> dict[str, ast.stmt]:
    """The methods and attributes that a class has from the file, by name."""
    if (node := classes(module).get(owner)) is None:
        return {}
    found: dict[str, ast.stmt] = {}
    for base in reversed(node.bases):
        found |= members(module, ast.unparse(base)) if ast.unparse(base) != owner else {}
    return found | {name: statement for statement in node.body for name in bound(statement)}


def edits_class(before: Module, after: Module, method: str) -> bool:
    """Whether an edit changes the class that has this method, or how that is constructed."""
    owner = method.rpartition(".")[0] + "."

    def code(module: Module) -> dict[str, str]:
        return {n: code_of(f) for n, f in module.functions.items() if n.startswith(owner)}

    return code(before) != code(after) or edits_construction(before, after)
