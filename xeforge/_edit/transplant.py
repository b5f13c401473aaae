"""Carries the edits of some functions from one version of a module over to another."""

from __future__ import annotations

import ast
from collections.abc import Collection

from xeforge._analysis.index import Module, bound, bound_by, index, loaded
from xeforge._analysis.syntax import closure, first_line
from xeforge._edit.definitions import importing, source_lines
from xeforge._edit.editor import Editor


def _definitions(module: Module) -> dict[str, ast.stmt]:
    """Its variables, functions and methods, but not the functions inside those."""
    variables = (s for s in module.tree.body if isinstance(s, ast.Assign | ast.AnnAssign))
    found: dict[str, ast.stmt] = {name: node for node in variables for name in bound(node)}
    return found | {name: node for name, node in module.functions.items() if "<locals>" not in name}


def _with_comments(module: Module, node: ast.stmt) -> str:
    comments = module.lines[module.first_comment(node) - 1 : first_line(node) - 1]
    return "".join(comments) + source_lines(module, node)


def transplanted(base: str, donor: str, host: str, except_for: Collection[str]) -> str:
    """`host`, with the edits that `donor` has made to `base`.

    Those in the functions `except_for` stay behind, as do those in all that they use.
    """
    source = index(donor)
    target = index(host)
    old = _definitions(index(base))
    new = _definitions(source)
    present = _definitions(target)
    left = {*source.needed_by(except_for), *target.needed_by(except_for)}
    edited = [
        name
        for name in old.keys() & new.keys() & present.keys()
        if ast.dump(old[name]) != ast.dump(new[name])
        and left.isdisjoint((new[name], present[name]))
    ]
    missing = bound_by(source.tree.body) - bound_by(target.tree.body)

    def needs(name: str) -> set[str]:
        return loaded(new[name]) & missing if name in new else set()

    editor = Editor(target)
    done = set[ast.stmt]()
    for name in sorted(edited, key=lambda name: present[name].lineno):
        if new[name] in done:
            continue
        names = closure(needs(name), needs)
        for each in sorted(source.imports.keys() & names):
            editor.add_import(importing(each, source.imports[each]))
        added = sorted({new[n] for n in names if n in new}, key=lambda node: node.lineno)
        if added:
            texts = (_with_comments(source, node).replace("\r\n", "\n") for node in added)
            editor.define("\n\n\n".join(texts), present[name])
        text = source_lines(source, new[name]) + editor.newline
        editor.replace_lines(first_line(present[name]), present[name].end_lineno or 0, text)
        missing.difference_update(names)
        done.add(new[name])
    return editor.result()
