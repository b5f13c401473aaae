"""Puts an edited launcher beside the original, which hands it the calls that pass a guard."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Sequence

from xeforge._analysis.index import Module, index, mentioned, parameters
from xeforge._analysis.syntax import body_of, expression, first_line
from xeforge._core.errors import Fault
from xeforge._edit import changes, names
from xeforge._edit.definitions import source_lines
from xeforge._edit.editor import LINE_WIDTH, Editor, one_to_a_line


def _handed(old: ast.FunctionDef, new: ast.FunctionDef) -> list[str]:
    """The original's parameters, as the arguments of the edited function."""
    positional = [each.arg for each in (*old.args.posonlyargs, *old.args.args)]
    theirs = [each.arg for each in parameters(new)]
    moved = (n for n, name in enumerate(positional) if name in theirs and theirs.index(name) != n)
    count = len(positional) if old.args.vararg else min(moved, default=len(positional))
    keywords = [*positional[count:], *(each.arg for each in old.args.kwonlyargs)]
    return [
        *positional[:count],
        *([f"*{old.args.vararg.arg}"] if old.args.vararg else []),
        *(f"{name}={name}" for name in keywords),
        *([f"**{old.args.kwarg.arg}"] if old.args.kwarg else []),
    ]


def _as_helper(module: Module, function: ast.FunctionDef, name: str, launcher: str) -> str:
    """At the top level, with no decorator, and with a docstring that says what it is."""
    editor = Editor(module)
    start = module.text.index(function.name, editor.span(function)[0] + len("def"))
    editor.splice(start, start + len(function.name), name)
    docstring = f'"""Only for the calls that `{launcher}` hands to it."""'
    if ast.get_docstring(function) is None:
        line = module.first_comment(function.body[0])
        editor.replace_lines(line, line - 1, _line(editor, function, docstring))
    else:
        editor.replace(function.body[0], docstring)
    renamed = index(editor.result())
    found = next(f for _, f in renamed.definitions if f.name == name)
    return Editor(renamed).excerpt(found)


def _line(editor: Editor, function: ast.FunctionDef, text: str) -> str:
    indent = editor.indent(function.body[0])
    lines = (line.replace("    ", editor.unit) for line in text.split("\n"))
    return "".join((indent + line if line else "") + editor.newline for line in lines)


def helper_name(launcher: str) -> str:
    """For the function that its edit becomes. A number follows if the name is taken."""
    return f"_{launcher.replace('.', '_').strip('_').lower()}_fast"


def side_by_side(
    before: Module, after: Module, launcher: str, launchers: Collection[str]
) -> tuple[Module, str]:
    """`after` with the launcher as it was before, and the name that its edit now has.

    Raises `Fault` unless all that the original runs is still as it was.
    """
    old, new = before.functions[launcher], after.functions[launcher]
    is_mangled = any(n.startswith("__") and not n.endswith("__") for n in mentioned(new))
    is_compact = not all(m.is_alone(f.body[0]) for m, f in ((before, old), (after, new)))
    if "<locals>" in launcher or "super" in mentioned(new) or is_mangled or is_compact:
        raise Fault("structure", f"the edit of {launcher} cannot be moved into a function")
    name = names.unused(helper_name(launcher), names.in_module(after), numbered=True)
    editor = Editor(after)
    editor.define(_as_helper(after, new, name, launcher), new)
    restored = source_lines(before, old) + editor.newline
    editor.replace_lines(first_line(new), new.end_lineno or 0, restored)
    both = index(editor.result())
    others = {before.functions.get(each) for each in launchers if each != launcher}
    needed = [f for f in before.reachable([launcher]) if f not in others]
    edited = changes.edited_functions(before, both, by_imports=False)
    if lost := [
        n for n, function in before.functions.items() if function in needed and n in edited
    ]:
        raise Fault("structure", f"the original needs {lost[0]} as it was")
    return both, name


def joined(tests: Sequence[str], separator: str = " and ") -> str:
    loose = (ast.BoolOp, ast.IfExp) if len(tests) > 1 else ()
    return separator.join(f"({t})" if isinstance(expression(t), loose) else t for t in tests)


def _spelled(test: str, editor: Editor) -> str:
    """With the file's own quotes, and its names for torch and Triton."""
    test = re.sub(r"(?<![\w.])(torch|triton)\.\w+", lambda name: editor.require(name[0]), test)
    return test if '"' in test else test.replace("'", editor.quote("")[0])


def _condition(tests: Sequence[str], room: int, editor: Editor) -> str:
    tests = [_spelled(test, editor) for test in tests]
    if len(joined(tests)) <= room:
        return joined(tests)
    return "(\n    " + joined(tests, "\n    and ") + "\n)"


def with_guard(
    both: Module,
    launcher: str,
    helper: str,
    tests: Sequence[str],
    leading: tuple[Sequence[ast.stmt], Sequence[ast.stmt]],
) -> str:
    """The first `leading` statements stay above the guard, and the others go below it.

    With no test, every call is handed on, and the rest of the launcher goes.
    """
    function = both.functions[launcher]
    first, later = leading
    editor = Editor(both)
    room = LINE_WIDTH - len(editor.indent(function.body[0]))
    handed = _handed(function, both.functions[helper])
    text = f"return {helper}({', '.join(handed)})"
    if len(text) + len(editor.unit) > room:
        text = one_to_a_line(f"return {helper}(", handed, ")")
    if tests:
        condition = _condition(tests, room - len("if :"), editor)
        text = f"if {condition}:\n    " + text.replace("\n", "\n    ")
    text = _line(editor, function, text)
    for statement in later:
        start = both.first_comment(statement)
        text += "".join(both.lines[start - 1 : statement.end_lineno]) if tests else ""
        editor.replace_lines(start, statement.end_lineno or 0, "")
    line = (first[-1].end_lineno or 0) + 1 if first else both.first_comment(body_of(function)[0])
    editor.replace_lines(line, line - 1 if tests else function.end_lineno or 0, text)
    return editor.result()
