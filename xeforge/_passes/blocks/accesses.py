"""Gives a load or a store a mask in place of its boundary check."""

from __future__ import annotations

import ast
from collections.abc import Callable

from xeforge._analysis.blocks import forms
from xeforge._analysis.blocks.forms import Checked, ConditionalAxes
from xeforge._analysis.blocks.routines import Program
from xeforge._analysis.blocks.webs import BlockAccess
from xeforge._edit.editor import LINE_WIDTH, Editor, Node
from xeforge._passes.blocks.layout import Companion, Layout
from xeforge._passes.blocks.spelling import Speller, conjunction

_GONE = ("mask", "other", *forms.BLOCK_ONLY)


def _mask(speller: Speller, layout: Layout, access: BlockAccess, axes: tuple[int, ...]) -> str:
    def name(kind: str, *own: int) -> str:
        return speller.names.companion(layout.web, access.pointer.id, Companion(kind, own))

    tests = [name("mask", *still)] if (still := layout.still(axes)) else []
    for axis in (axis for axis in axes if axis in layout.moving):
        index = name("offs", axis)
        size = layout.sizes[axis]
        tests += [f"{index} >= 0"] * layout.may_be_negative(axis)
        tests += [f"{index} < {speller.operand(size, '+') if size else name('size', axis)}"]
    return " & ".join(conjunction(tests))


def _either(speller: Speller, found: Checked, text: Callable[[tuple[int, ...]], str]) -> str:
    if not isinstance(found, ConditionalAxes):
        return text(found) if found else "None"
    body, orelse = (_either(speller, arm, text) for arm in (found.body, found.orelse))
    if body == orelse:
        return body
    body, test = (f"({t})" if " if " in t else t for t in (body, speller.text(found.test)))
    return f"{body} if {test} else {orelse}"


def _padding(program: Program, speller: Speller, option: ast.expr | None) -> str:
    """Triton calls the default padding undefined, but gives zeros, and most code counts on it."""
    word = speller.editor.quote("nan")
    values = forms.origins(program, speller.routine, option) if option else []
    kinds = {each.value == "nan" if isinstance(each, ast.Constant) else None for each in values}
    if option is None or kinds == {False}:
        return "0.0"
    if kinds == {True}:
        return f"float({word})"
    return f"float({word}) if {speller.operand(option)} == {word} else 0.0"


def _open_up(editor: Editor, call: ast.Call) -> None:
    """Gives the arguments of a one-line call a line of their own."""
    start = editor.span(call.func)[1]
    end = editor.span(call)[1]
    if call.lineno == call.end_lineno and editor.module.text[start] == "(":
        outer = editor.newline + editor.indent(call)
        editor.splice(start, start + 1, f"({outer}{editor.unit}")
        editor.splice(end - 1, end, f"{outer})")


def mask_access(program: Program, speller: Speller, layout: Layout, access: BlockAccess) -> None:
    editor = speller.editor
    call = access.form.call
    given = access.form.given
    keywords = {keyword.arg: keyword for keyword in call.keywords}
    items: dict[str, Node] = {name: keywords.get(name, node) for name, node in given.items()}
    doomed = [items[name] for name in _GONE if name in items]
    if any(forms.alternatives(access.checked)):
        mask = _either(speller, access.checked, lambda axes: _mask(speller, layout, access, axes))
        texts = [f"mask={mask}"]
        if access.form.name == "load":
            padding = _padding(program, speller, given.get("padding_option"))
            texts += [f"other={_either(speller, access.checked, lambda _: padding)}"]
        doomed.remove(place := items["boundary_check"])
        start, end = editor.outer_span(place)
        line = editor.module.lines[place.lineno - 1]
        has_own_line = not line[: place.col_offset].strip() and line.rstrip().endswith(",")
        joint = f",{editor.newline}{editor.indent(place)}" if has_own_line else ", "
        editor.splice(start, end, joint.join(texts))
        growth = len(", ".join(texts)) - sum(len(editor.source(n)) for n in (place, *doomed))
        is_inner = any(isinstance(each, ast.Call) for each in access.routine.flow.around(call))
        if growth > 0 and len(line.rstrip()) + growth > LINE_WIDTH and not is_inner:
            _open_up(editor, call)
    editor.remove_items(list(items.values()), doomed)
    # The hints have moved up, or can only be named.
    for name in (n for n in items if n not in (*keywords, *_GONE, "pointer", "value")):
        start = editor.outer_span(items[name])[0]
        editor.splice(start, start, f"{name}=")
