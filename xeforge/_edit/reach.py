"""Which code of a file an edit can change the behaviour of, beyond the functions that it edits."""

import ast
from collections.abc import Collection, Iterator

from xeforge._analysis.index import Module, bound, parameters
from xeforge._analysis.syntax import closure
from xeforge._edit import changes


def edits_behind(
    module: Module, function: str, edited: Collection[str], checked: Collection[str]
) -> list[str]:
    """The edited functions that one may run, itself included, other than through `checked` ones."""
    names = {node: name for name, node in module.functions.items()}

    def callees(name: str) -> list[str]:
        found = (names.get(node, "") for node in module.callees(module.functions[name]))
        return [each for each in found if each and each not in checked]

    return [name for name in closure([function], callees) if name in edited]


def public_launchers(module: Module) -> list[str]:
    """The functions through which a caller can launch a kernel. A script's own steps are none."""
    launching = module.reaching(set(module.kernels))
    taking = (name for name, node in launching.items() if parameters(node) or node.args.vararg)
    return [name for name in taking if not name.startswith(("test_", "bench"))]


def edited_state(
    before: Module, after: Module, edited: Collection[str], launchers: Collection[str]
) -> Iterator[str]:
    """The edited constructors and globals that hold a launcher's arguments, which no replay runs.

    A replay is given an object as it was recorded, and calls a launcher by its own name.
    """
    classes = {name.rpartition(".")[0] for name in launchers}
    for name in sorted(edited):
        owner, _, method = name.rpartition(".")
        if owner and owner in classes and method in ("__init__", "__post_init__"):
            yield name
    old = [node for node in before.tree.body if isinstance(node, ast.Assign)]
    known = set(map(ast.dump, old))
    names = {name for node in old for name in bound(node)}
    for node in after.tree.body:
        if isinstance(node, ast.Assign) and ast.dump(node) not in known:
            called = {each.func for each in ast.walk(node) if isinstance(each, ast.Call)}
            held = (each for each in ast.walk(node.value) if each not in called)
            if any(isinstance(each, ast.Name) and each.id in launchers for each in held):
                yield from sorted(bound(node) & names)


def _saved(function: ast.FunctionDef) -> set[str]:
    """What an autograd function's `forward` keeps for its `backward`."""
    found = set()
    for node in ast.walk(function):
        match node:
            case ast.Attribute(ast.Name("ctx"), name, ast.Store()):
                found.add(name)
            case ast.Call(ast.Attribute(_, "save_for_backward")):
                found.add(ast.unparse(node))
    return found


def saves_otherwise(before: Module, after: Module, function: str) -> bool:
    """Whether this is a `forward` or `backward` of which both were edited to pass other things."""
    owner, _, method = function.rpartition(".")
    if method not in ("forward", "backward"):
        return False
    forward = f"{owner}.forward"
    edited = changes.edited_functions(before, after) & before.functions.keys()
    if not {forward, f"{owner}.backward"} <= edited:
        return False
    return _saved(before.functions[forward]) != _saved(after.functions[forward])
