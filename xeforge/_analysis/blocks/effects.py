"""Whether an expression may be moved, or written more than once."""

from __future__ import annotations

import ast

from xeforge._analysis.blocks.forms import form_of
from xeforge._analysis.blocks.routines import Program, Routine
from xeforge._analysis.index import Module
from xeforge._analysis.language import HINTS

_PURE = {
    *("program_id", "num_programs", "cdiv", "min", "max", "minimum", "maximum", "where", "abs"),
    *("cast", "to", "constexpr", "int", "len", "pointer_type", "next_power_of_2", *HINTS),
}


def _calls(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call)]


def _name(module: Module, call: ast.Call) -> str:
    """That of Triton's function or a tensor's method. Any other function has none."""
    if isinstance(call.func, ast.Attribute) and not module.builtin(call):
        is_imported = ast.unparse(call.func.value).partition(".")[0] in module.imports
        return "" if is_imported and module.dotted(call.func) else call.func.attr
    return module.builtin(call)


def is_pure(module: Module, node: ast.AST) -> bool:
    """Whether its value depends on its names alone."""
    return all(_name(module, call) in _PURE for call in _calls(node))


def can_be_copied(module: Module, node: ast.AST) -> bool:
    """Whether its text may be written twice or not at all, and needs no edit of its own."""
    forms = (form_of(module, call) for call in _calls(node))
    return all(_name(module, call) in (*_PURE, "load") for call in _calls(node)) and not any(
        form and (form.needs_block or form.is_method) for form in forms
    )


def accesses(
    program: Program, routine: Routine, node: ast.AST, seen: tuple[Routine, ...] = ()
) -> set[str]:
    """Which of `reads` and `writes` it may do to memory, through helpers too."""
    found = set()
    for call in _calls(node):
        name = _name(routine.module, call)
        invocation = program.invocations.get(call)
        if invocation and (callee := invocation.callee) not in seen:
            for statement in callee.function.body:
                found |= accesses(program, callee, statement, (*seen, callee))
        elif name in ("load", "gather"):
            found.add("reads")
        elif not name or name.startswith(("atomic", "store", "scatter", "inline_asm", "debug")):
            found.add("writes")
    return found
