"""Ports what is inside kernels: libdevice, PTX and float64."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import partial

from xeforge._analysis import ptx
from xeforge._analysis.flow import Flow
from xeforge._analysis.index import covers
from xeforge._analysis.nesting import function_of
from xeforge._backends.intel import portability
from xeforge._backends.intel.portability import (
    LIBDEVICE,
    NOT_IN_INTEL_LIBDEVICE,
    NVIDIA_EXTRAS,
    NVIDIA_LIBDEVICE,
)
from xeforge._edit.editor import Editor
from xeforge._edit.names import unused, used_in
from xeforge._passes.registry import rule
from xeforge._passes.subject import Match, Subject

_IN_TRITON = ("exp2", "log2", "rsqrt", "sqrt", "sin", "cos")
_ASSEMBLY_PARAMETERS = ("asm", "constraints", "args", "dtype")


def obstacles_at(subject: Subject, kind: str) -> list[ast.expr | ast.stmt | ast.keyword]:
    """The CUDA-only code of one kind that the findings point at."""
    found = portability.obstacles(subject.module)
    return [each.node for each in found if each.id == kind and each.line in subject.context.lines]


def libdevice(editor: Editor, function: str) -> str:
    """Triton swaps in the GPU's own libdevice only for a global name, so it must be imported."""
    module = editor.module
    for name, meaning in module.imports.items():
        if meaning in (LIBDEVICE, NVIDIA_LIBDEVICE) and module.spell(meaning) == name:
            return f"{name}.{function}"
    name = unused("libdevice", used_in(module.tree))
    renamed = f" as {name}" * (name != "libdevice")
    editor.add_import(f"from triton.language.extra import libdevice{renamed}")
    return f"{name}.{function}"


def _port_import(node: ast.Import | ast.ImportFrom, editor: Editor) -> None:
    if isinstance(node, ast.Import) and not all(alias.asname for alias in node.names):
        return  # It binds only `triton`. The calls through it are findings of their own.
    if getattr(node, "module", "") == NVIDIA_EXTRAS and len(node.names) > 1:
        others = [alias for alias in node.names if alias.name != "libdevice"]
        own = [alias for alias in node.names if alias.name == "libdevice"]
        statements = (
            ast.ImportFrom("triton.language.extra", own, 0),
            ast.ImportFrom(NVIDIA_EXTRAS, others, 0),
        )
        editor.replace(node, "\n".join(map(ast.unparse, statements)))
    else:
        editor.splice(*editor.span(node), re.sub(r"\bextra\.cuda\b", "extra", editor.source(node)))


def _port_function(node: ast.expr, editor: Editor) -> None:
    name = editor.module.dotted(node).rpartition(".")[2]
    if portable := NOT_IN_INTEL_LIBDEVICE.get(name, name):
        editor.replace(node, libdevice(editor, portable))


@rule("use_portable_libdevice", whole_file=True)
def use_portable_libdevice(subject: Subject) -> Iterator[Match]:
    for node in obstacles_at(subject, "cuda-libdevice"):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield Match(node, partial(_port_import, node))
        elif isinstance(node, ast.expr):
            yield Match(node, partial(_port_function, node))


def _around(editor: Editor, name: str, is_operand: bool) -> tuple[str, str] | None:
    """What goes before and after the instruction's operand."""
    if name == "rcp":
        return ("1.0 / (", ")") if is_operand else ("1.0 / ", "")
    if name == "tanh":
        return f"{libdevice(editor, name)}(", ")"
    return (f"{editor.require(f'triton.language.{name}')}(", ")") if name in _IN_TRITON else None


def _replace_call(call: ast.Call, editor: Editor) -> None:
    module = editor.module
    flow = Flow(module, function_of(module, call) or module.tree)
    given = dict(zip(_ASSEMBLY_PARAMETERS, call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if not all(name in given for name in _ASSEMBLY_PARAMETERS):
        return
    text = Flow(module, module.tree).resolve(flow.resolve(given["asm"]))
    text = (
        text.args[0] if isinstance(text, ast.Call) and module.builtin(text) == "constexpr" else text
    )
    found = ptx.instruction(str(text.value)) if isinstance(text, ast.Constant) else None
    operands = getattr(given["args"], "elts", [])
    if found is None or found.operands != (0,) or len(operands) != 1:
        return
    (operand,) = operands
    dtype = given["dtype"]
    is_compound = editor.operand(operand) != editor.source(operand)
    narrow = found.element != "f32"
    around = _around(editor, found.name, is_compound and not narrow)
    if around is None or isinstance(dtype, ast.Tuple | ast.List):
        return
    before, after = around
    if found.name == "rcp" and (
        narrow or isinstance(module.parents[call], ast.BinOp | ast.Attribute | ast.Subscript)
    ):
        before = f"({before}"
        after = f"{after})"
    if narrow:
        # Triton's functions take float32 at the least.
        float32 = editor.tl("float32")
        before += "(" * is_compound
        after = f"{')' * is_compound}.to({float32}){after}.to({editor.source(dtype)})"
    # The operand stays in place, since it may hold assembly of its own.
    (start, end) = editor.span(call)
    (inner_start, inner_end) = editor.span(operand)
    editor.splice(start, inner_start, before)
    editor.splice(inner_end, end, after)


@rule("replace_ptx", whole_file=True)
def replace_ptx(subject: Subject) -> Iterator[Match]:
    for node in obstacles_at(subject, "inline-ptx"):
        if isinstance(node, ast.Call):
            yield Match(node, partial(_replace_call, node))


def _to_float32(node: ast.expr, editor: Editor) -> None:
    editor.replace(node, editor.tl("float32"))


@rule("narrow_fp64", whole_file=True)
def narrow_fp64(subject: Subject) -> Iterator[Match]:
    module = subject.module
    for node in (node for kernel in module.jitted for node in ast.walk(kernel)):
        is_wide = module.dotted(node) == "triton.language.float64"
        if is_wide and covers(module.statement(node), subject.context.lines):
            assert isinstance(node, ast.expr)
            yield Match(node, partial(_to_float32, node))
