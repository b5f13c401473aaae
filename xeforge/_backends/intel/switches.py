"""Writes the code by which a file hides one vendor's launch options from the other's Triton."""

from __future__ import annotations

import ast

from xeforge._analysis.index import Module, bound_by
from xeforge._edit.editor import Editor

NVIDIA_ONLY = "_nvidia_only"
LARGE_GRF = "LARGE_GRF"


def on_intel(editor: Editor) -> str:
    return f"{editor.require('torch.xpu.is_available')}()"


def define_nvidia_only(editor: Editor, before: ast.AST) -> None:
    if NVIDIA_ONLY not in editor.module.functions:
        editor.define(
            f"def {NVIDIA_ONLY}(**options):\n"
            '    """Launch options that Intel\'s Triton refuses."""\n'
            f"    return {{}} if {on_intel(editor)} else options",
            before,
        )


def large_registers(editor: Editor, mode: str, before: ast.stmt) -> str:
    """What to write in a config for Intel's large registers."""
    name = LARGE_GRF
    body = editor.module.tree.body
    while name in bound_by(body):
        if any(
            is_switch(editor.module, s) and name in bound_by([s])
            for s in body
            if s.lineno < before.lineno
        ):
            return f"**{name}"
        name += "_"
    option = f"{{{editor.quote('grf_mode')}: {editor.quote(mode)}}}"
    editor.define(
        "# Twice the registers for each thread. NVIDIA's Triton refuses this option.\n"
        f"{name} = {option} if {on_intel(editor)} else {{}}",
        before,
    )
    return f"**{name}"


def is_switch(module: Module, node: ast.AST) -> bool:
    """Whether a statement is one of the two definitions above."""
    match node:
        case ast.FunctionDef(name):
            return name == NVIDIA_ONLY
        case ast.Assign([ast.Name(name)], ast.IfExp(ast.Call(test))):
            return name.rstrip("_") == LARGE_GRF and module.dotted(test) == "torch.xpu.is_available"
    return False


def switched(keyword: ast.keyword) -> list[ast.keyword]:
    """The options inside `**_nvidia_only(...)`, if the keyword is that."""
    match keyword:
        case ast.keyword(None, ast.Call(ast.Name(name), [], inner)) if name == NVIDIA_ONLY:
            return inner
    return []
