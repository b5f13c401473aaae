"""The pair of autotuners that the search writes below a kernel, which itself stays as it was.

tune_relu_kernel = triton.autotune(configs=[...], key=[...])
relu_kernel_tuned = [tune_relu_kernel(relu_kernel) for _ in range(2)]
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from xeforge._source.edits import Editor
from xeforge._source.flow import Flow
from xeforge._source.index import Module, Site, index
from xeforge._source.nesting import block_of

_PARAMETERS = ("configs", "key", "prune_configs_by", "reset_to_zero", "restore_value")
"""The first of `triton.autotune`'s."""


@dataclass(frozen=True)
class TunedObject:
    name: str
    kernel: str
    autotune: ast.Call
    element: ast.expr
    """The expression that makes each of the pair."""


def arguments(autotune: ast.Call) -> dict[str, ast.expr]:
    named = {keyword.arg: keyword.value for keyword in autotune.keywords if keyword.arg}
    return dict(zip(_PARAMETERS, autotune.args, strict=False)) | named


def names(node: ast.AST | None) -> list[str]:
    """The strings in an expression, such as an autotuner's key."""
    constants = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant)) if node else ()
    return [value for value in constants if isinstance(value, str)]


def flags(decorator: ast.expr, tuned: Collection[str]) -> list[str]:
    """What a decorator's heuristics set, if they plainly need none of the `tuned` settings."""
    table = next((n for n in ast.walk(decorator) if isinstance(n, ast.Dict)), None)
    if table is None or not all(isinstance(value, ast.Lambda) for value in table.values):
        return []
    is_apart = set(names(table)).isdisjoint(tuned)
    return [name for key in table.keys for name in names(key)] if is_apart else []


def find(module: Module) -> Iterator[TunedObject]:
    for node in module.parents:
        match node:
            case ast.Assign([ast.Name(name)], ast.ListComp(element)) if name in module.wrappers:
                block = block_of(module, node)
                match block[: block.index(node)]:
                    case [*_, ast.Assign([ast.Name()], ast.Call() as call)] if (
                        module.decorator_name(call) == "triton.autotune"
                        and isinstance(arguments(call).get("configs"), ast.List)
                    ):
                        yield TunedObject(name, ast.unparse(module.wrappers[name]), call, element)


def launched_at(module: Module, site: Site) -> TunedObject | None:
    """The tuned object that a site launches, for some calls at least."""
    behind = Flow(module, site.scope).names_behind(site.launched)
    return next((each for each in find(module) if each.name in behind), None)


def _lift_heuristics(editor: Editor, tuned: TunedObject, new: list[str]) -> None:
    kernel, given = tuned.kernel, arguments(tuned.autotune)
    for node in (*ast.walk(given["configs"]), *ast.walk(tuned.element)):
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) == kernel:
            editor.replace(node, f"{kernel}.fn")
    editor.wrap(tuned.element, f"{editor.require('triton.heuristics')}({kernel}.values)(", ")")
    key = [*names(given["key"]), *new]
    if isinstance(given["key"], ast.List) and given["key"].elts:
        editor.append_items(given["key"].elts, [editor.quote(name) for name in new])
    else:
        editor.replace(given["key"], f"[{', '.join(map(editor.quote, key))}]")


def realigned(before: str, after: str) -> str:
    """`after`, with any heuristics that an edit put on top of a kernel above its tuned object too.

    The paths that a new flag chooses need different amounts of shared memory, so it joins the key.
    """
    old, module = index(before), index(after)
    editor = Editor(module)
    for tuned in find(module):
        name = tuned.kernel.rpartition(".")[2]
        if name not in old.kernels.keys() & module.kernels.keys():
            continue
        was, now = (side.own_decorators(side.kernels[name]) for side in (old, module))
        settings = {n for each in (tuned.autotune, *was) for n in _settings(module, each)}
        new = flags(now[0], settings)
        if len(now) > len(was) and new and ast.dump(now[0]) != ast.dump(was[0]):
            _lift_heuristics(editor, tuned, new)
    return editor.result()


def _settings(module: Module, decorator: ast.expr) -> list[str]:
    """The constexprs in an autotuner's configs."""
    if isinstance(decorator, ast.Call) and module.decorator_name(decorator) == "triton.autotune":
        return names(arguments(decorator).get("configs"))
    return []
