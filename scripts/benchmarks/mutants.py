"""Single edits to a file's kernels and launchers, of the kinds that people and models get wrong."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from xeforge._analysis.index import Module, own_nodes, parameters
from xeforge._edit.editor import Editor

_OPERATORS = {
    ast.Add: "-",
    ast.Sub: "+",
    ast.Mult: "+",
    ast.Div: "*",
    ast.FloorDiv: "%",
    ast.Mod: "//",
    ast.BitAnd: "|",
    ast.Lt: "<=",
    ast.LtE: "<",
    ast.Eq: "!=",
}
_SWAPS = {
    "tl.max": "tl.min",
    "tl.sum": "tl.max",
    "tl.maximum": "tl.minimum",
    "tl.minimum": "tl.maximum",
    "tl.exp": "tl.exp2",
    "tl.log": "tl.log2",
    "tl.rsqrt": "tl.sqrt",
    "tl.atomic_add": "tl.store",
    "tl.float32": "tl.float16",
    "tl.int64": "tl.int32",
    "torch.zeros": "torch.empty",
    "torch.float32": "torch.float16",
}


@dataclass(frozen=True)
class Mutant:
    label: str
    """The function, and the edit. It does not change when lines move."""
    text: str


def _call_edits(editor: Editor, node: ast.Call) -> Iterator[str]:
    source, name = editor.source, ast.unparse(node.func)

    def without(*dropped: str) -> str:
        kept = [*node.args, *(k for k in node.keywords if k.arg not in dropped)]
        return f"{name}({', '.join(map(source, kept))})"

    keywords = {keyword.arg for keyword in node.keywords}
    if "mask" in keywords:
        yield without("mask", "other")
    if "other" in keywords:
        yield without("other")
    if name.endswith("cdiv"):
        yield f"({editor.operand(node.args[0])} // {source(node.args[1])})"
    if name.endswith("next_power_of_2"):
        yield "256"
    if name.endswith(".contiguous"):
        yield source(node.func.value)
    if name in ("tl.exp", "tl.sum", "tl.dot", "tl.rsqrt"):
        yield f"{source(node)}.to(tl.float16).to(tl.float32)"
    if name == "tl.max":
        yield f"0 * {source(node)}"
    if name == "float":
        yield "0.0"


def _edits(editor: Editor, node: ast.AST, siblings: list[str]) -> Iterator[str]:
    match node:
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            yield f"({editor.operand(left)} {_OPERATORS[type(op)]} {editor.operand(right)})"
            if isinstance(op, ast.BitAnd):
                yield from map(editor.operand, (left, right))
        case ast.Constant(float(value)):
            yield repr(value * 1.25 if value else 1.0)
        case ast.Constant(int(value)) if value < 2:
            yield str(value + 1)
        case ast.Attribute() if ast.unparse(node) in _SWAPS:
            yield _SWAPS[ast.unparse(node)]
        case ast.Name(name, ast.Load()) if name in siblings:
            yield "1" if "stride" in name else siblings[siblings.index(name) - 1]
        case ast.Call():
            yield from _call_edits(editor, node)
        case ast.AugAssign() | ast.Expr(ast.Call()) | ast.Return(None):
            yield "pass"


def mutants(text: str) -> list[Mutant]:
    module, found, seen = Module(text), [], {}
    launchers = [site.scope for site in module.sites]
    for function in [*module.jitted, *launchers]:
        sizes = [p.arg for p in parameters(function) if not p.annotation and "ptr" not in p.arg]
        siblings = sizes if function in module.jitted and len(sizes) > 1 else []
        for node in own_nodes(function):
            if isinstance(module.statement(node), ast.Assert):
                continue
            for replacement in _edits(Editor(module), node, siblings):
                editor = Editor(module)
                editor.splice(*editor.span(node), replacement)
                shown = ast.unparse(ast.parse(replacement))
                label = f"{function.name}: {ast.unparse(node)} -> {shown}"
                seen[label] = seen.get(label, 0) + 1
                found.append(
                    Mutant(label + f" #{seen[label]}" * (seen[label] > 1), editor.result())
                )
    return found
