"""Small edits that several rules make to a kernel."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from xeforge._rewrite.subject import Subject
from xeforge._source.edits import Editor, fit
from xeforge._source.effects import Access
from xeforge._source.index import defaults


def tl(editor: Editor, name: str) -> str:
    return editor.require(f"triton.language.{name}")


def statements(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def has_own_lines(subject: Subject) -> bool:
    """Lines can be added and removed only where each statement starts one."""
    starts = (n for n in subject.nodes if isinstance(n, ast.stmt))
    return all(not subject.module.lines[n.lineno - 1][: n.col_offset].strip() for n in starts)


def above_comments(editor: Editor, statement: ast.stmt, text: str) -> None:
    """Inserts lines so that a statement keeps the comment above it."""
    line, lines = statement.lineno, editor.module.lines
    while lines[line - 2].startswith(f"{editor.indent(statement)}#"):
        line -= 1
    editor.insert_above(ast.Pass(lineno=line, col_offset=0), text)


def at_top(subject: Subject, editor: Editor, text: str) -> None:
    above_comments(editor, statements(subject.function)[0], text)


def both(editor: Editor, mask: str, other: str) -> str:
    outer = ast.parse("a & b", mode="eval").body
    assert isinstance(outer, ast.BinOp)
    return f"{fit(mask, outer, outer.left)} & {fit(other, outer, outer.right)}"


def add_mask(editor: Editor, access: Access, name: str) -> None:
    """Leaves the access's own arguments open to other edits."""
    mask = access.given.get("mask")
    if mask is None:
        editor.append_item([*access.node.args, *access.node.keywords], f"mask={name}")
    elif isinstance(mask, ast.Constant) and mask.value is None:
        editor.replace(mask, name)
    else:
        is_loose = both(editor, ast.unparse(mask), name) != f"{ast.unparse(mask)} & {name}"
        editor.wrap(mask, "(" * is_loose, f"{')' * is_loose} & {name}")


def takes_heuristics(subject: Subject) -> bool:
    function, views = subject.function, subject.occasion.views
    is_decorated = bool(function.decorator_list) and subject.module.is_jit(
        function.decorator_list[-1]
    )
    is_open = function.args.vararg is None and not any(view.fixed_by for view in views)
    return is_decorated and is_open and not subject.is_helper and has_own_lines(subject)


def is_passed(subject: Subject, name: str) -> bool:
    """Whether a heuristic is sure to find the parameter among its arguments."""
    return name in subject.parameters and name not in defaults(subject.function)


def add_heuristics(subject: Subject, editor: Editor, flags: Mapping[str, tuple[str, str]]) -> None:
    """Each flag has an expression of `args`, and a default that is right for any call."""
    items = [f"{editor.quote(name)}: lambda args: {test}" for name, (test, _) in flags.items()]
    table = f"{{{items[0]}}}"
    if len(items) > 1 or len(table) > 78:
        table = "\n    {\n" + "".join(f"        {item},\n" for item in items) + "    }\n"
    decorator = f"@{editor.require('triton.heuristics')}({table})"
    editor.insert_above(subject.function.decorator_list[-1], decorator)
    declared = [f"{n}: {tl(editor, 'constexpr')} = {default}" for n, (_, default) in flags.items()]
    editor.add_parameters(subject.function, declared)
