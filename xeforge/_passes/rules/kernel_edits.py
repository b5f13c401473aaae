"""Small edits that several rules make to a kernel."""

from __future__ import annotations

import ast

from xeforge._analysis.effects import Access
from xeforge._analysis.syntax import body_of
from xeforge._core.verdicts import Probe
from xeforge._edit.editor import Editor, fit
from xeforge._passes import launch_edits
from xeforge._passes.launch_edits import Copy
from xeforge._passes.rule import Subject


def above_comments(editor: Editor, statement: ast.stmt, text: str) -> None:
    """Inserts lines so that a statement keeps the comment above it."""
    line = statement.lineno
    while editor.module.lines[line - 2].startswith(f"{editor.indent(statement)}#"):
        line -= 1
    editor.insert_above(ast.Pass(lineno=line, col_offset=0), text)


def at_top(subject: Subject, editor: Editor, text: str) -> None:
    above_comments(editor, body_of(subject.function)[0], text)


def both(mask: str, other: str) -> str:
    """`mask & other`, with brackets where they are needed."""
    outer = ast.BinOp(ast.Name("mask"), ast.BitAnd(), ast.Name("other"))
    return f"{fit(mask, outer, outer.left)} & {fit(other, outer, outer.right)}"


def add_mask(editor: Editor, access: Access, name: str) -> None:
    """Adds a mask to an access, whose own arguments stay open to other edits."""
    mask = access.given.get("mask")
    if mask is None:
        editor.append_item([*access.node.args, *access.node.keywords], f"mask={name}")
    elif isinstance(mask, ast.Constant) and mask.value is None:
        editor.replace(mask, name)
    elif both(ast.unparse(mask), name) == f"{ast.unparse(mask)} & {name}":
        editor.wrap(mask, "", f" & {name}")
    else:
        editor.wrap(mask, "(", f") & {name}")


def add_flag(subject: Subject, editor: Editor, name: str, default: str, value: str) -> None:
    """Adds a parameter that the recorded launches set. The default must change nothing."""
    launch_edits.declare(editor, subject.function, {name: default})
    for site in subject.sites:
        launch_edits.pass_at(editor, site, {name: value})


def replace_if_flag(subject: Subject, editor: Editor, flag: str, node: ast.expr, text: str) -> None:
    """Replaces an expression for the launches that pass the flag, and keeps it for all others."""
    if subject.is_private:
        editor.replace(node, text)
        return
    add_flag(subject, editor, flag, "False", "True")
    editor.replace(node, editor.fitted(f"{text} if {flag} else {editor.excerpt(node)}", node))


def flag_off_probe(flag: str) -> Probe:
    """A probe that has the verifier also run the kernel without a flag, as other launches do."""
    return Probe(f"{flag}=True", f"{flag}=False")


def in_copy(subject: Subject, suffix: str, comment: str) -> Copy | None:
    """The copy for an edit that changes what the kernel means. None if it needs no copy."""
    assert subject.launcher is not None
    return None if subject.is_private else Copy(subject.launcher.site, suffix, comment)
