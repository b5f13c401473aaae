"""Checks that an LLM's code uses only torch, Triton, math, and what the original already used.

It stops mistakes and plain mischief before anything runs. It is no sandbox.
"""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Iterator

from xeforge._analysis.index import Module, bound_by, is_main_block, loaded, loaded_by
from xeforge._backends import FAMILIES
from xeforge._core.errors import Fault

_FREE = ("torch", "triton", "math")
_PURE = ("functools", "itertools", "numpy", "enum", "dataclasses", "collections", "typing")
"""If the original imports one of these, all of it may be used. Of others, only the same names."""
_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "frozenset"),
    *("int", "isinstance", "len", "list", "map", "max", "min", "next", "pow", "range", "reversed"),
    *("round", "set", "slice", "sorted", "staticmethod", "str", "sum", "super", "tuple", "zip"),
    *("classmethod", "property", "hasattr", "__name__", "__doc__"),
    *(name for name in dir(builtins) if name.endswith("Error")),
}
_GPUS = "|".join(FAMILIES)
_PARTS = re.compile(
    r"triton(\.(language(\..+)?|jit|autotune|heuristics|Config|cdiv|next_power_of_2|set_allocator"
    r"|tools(\.tensor_descriptor(\..+)?)?|runtime\.driver\.active\.(get_\w+|utils\.get_\w+)))?"
    r"|torch(\.\w+|\.nn\.(functional\.\w+|Module|Parameter|functional)|\.autograd\.Function"
    rf"|\.({_GPUS})\.(is_available|current_device|device|get_device_\w+)|\.(amp|linalg|special)\.\w+)?"
    r"|math(\.\w+)?"
)
"""Their other parts build, load or run code, reach the network, or change global settings."""
_BARRED = re.compile(
    r"torch\.(compile|set_\w+|use_\w+|\w*seed|load|save|hub|utils|ops|classes|jit|distributed"
    rf"|serialization|package|export|onnx|library|backends|{_GPUS}|fx|profiler|testing)$"
)
_HARMLESS = ("math", "random", "select", "copy", "trace", "signal", "array", "types", "numbers")
_ATTRIBUTES = (set(sys.stdlib_module_names) - set(_HARMLESS)) | {
    *("tofile", "fromfile", "from_file", "dump", "memmap", "ctypeslib", "get_type_hints"),
    *("fn", "src", "gi_frame", "cr_frame", "tb_frame", "f_globals", "f_builtins", "f_back"),
}


def _imported(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        prefix = "." * node.level + (f"{node.module}." if node.module else "")
        yield from (prefix + alias.name for alias in node.names)


def _uses(module: Module, node: ast.AST, imports: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The imports, globals, attributes and imported names that a node uses, as (kind, name)."""
    parent = module.parents.get(node)
    yield from (("import", name) for name in _imported(node))
    if isinstance(node, ast.Global | ast.Nonlocal):
        yield from (("global", name) for name in node.names)
    if isinstance(node, ast.Attribute):
        yield "attribute", node.attr
    if isinstance(node, ast.Name | ast.Attribute) and not isinstance(parent, ast.Attribute):
        root, dot, rest = ast.unparse(node).partition(".")
        if root in imports and re.fullmatch(r"[\w.]*", rest):
            kind = "use" if isinstance(node.ctx, ast.Load) else "assign"
            yield kind, imports[root] + dot + rest


def _is_allowed(kind: str, name: str, roots: set[str]) -> bool:
    if kind == "attribute":
        return name not in _ATTRIBUTES and (not name.startswith("_") or name == "__init__")
    if kind not in ("use", "import") or (kind == "use" and name in (*_FREE, *_PURE)):
        return False  # A module under another name could no longer be followed.
    root = name.partition(".")[0]
    last = name.rpartition(".")[2]
    if root in _PURE:
        return root in roots and not re.fullmatch(r"load\w*|save\w*|genfromtxt|\*", last)
    is_plain = last == name or _is_allowed("attribute", last, roots)
    return is_plain and bool(_PARTS.fullmatch(name)) and not _BARRED.match(name)


def check(original: Module, code: Module) -> None:
    """Raises `Fault`. A `__main__` block is never taken from a reply, so it is not looked at."""
    known = {use for n in ast.walk(original.tree) for use in _uses(original, n, original.imports)}
    roots = {name.partition(".")[0] for name in original.imports.values()}
    imports = original.imports | code.imports
    problems = []
    statements = [each for each in code.tree.body if not is_main_block(each)]
    verbs = {"import": "imports", "assign": "assigns to", "global": "declares the global"}
    for node in (node for statement in statements for node in ast.walk(statement)):
        for kind, name in _uses(code, node, imports):
            if (kind, name) not in known and not _is_allowed(kind, name, roots):
                shown = f".{name}" if kind == "attribute" else name
                problems.append(f"{verbs.get(kind, 'uses')} {shown}")
    used = loaded_by(statements) & {*dir(builtins), "__builtins__", "__file__"}
    given = loaded(original.tree) | bound_by(original.tree.body)
    problems += [f"uses {name}" for name in sorted(used - _BUILTINS - given)]
    if problems:
        raise Fault(
            "structure",
            f"it {', '.join(list(dict.fromkeys(problems))[:6])}: new code may use only the tensor "
            "and kernel APIs of torch and Triton, math, and what the original already uses",
        )
