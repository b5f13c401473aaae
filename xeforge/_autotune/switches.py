"""Puts an edit of a kernel behind a constexpr, so that its autotuner can time both versions."""

from __future__ import annotations

import ast
import copy
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xeforge._analysis import tuned_objects
from xeforge._analysis.index import Module, defaults, index, parameters
from xeforge._analysis.syntax import body_of, calls_in, code_of
from xeforge._core.calls import LAUNCH_OPTIONS
from xeforge._edit.editor import Editor
from xeforge._edit.names import in_module, unused, used_in


class _NoSwitch(Exception):
    """No test within the kernel can undo the edit."""


def name_for(edit: str, text: str, kernel: str) -> str:
    """`grouped-order` has the switch `GROUPED_ORDER`."""
    module = index(text)
    word = "".join(letter if letter.isalnum() else "_" for letter in edit.upper())
    wish = word if word.isidentifier() else f"USE_{word}"
    return unused(wish, in_module(module) | used_in(module.kernels[kernel]))


def _new_parameters(old: ast.FunctionDef, new: ast.FunctionDef) -> set[str]:
    had = [each.arg for each in parameters(old)]
    has = [each.arg for each in parameters(new)]
    if has[: len(had)] != had or new.args.kwonlyargs:
        raise _NoSwitch
    return set(has[len(had) :])


def _without_keywords(function: ast.FunctionDef, names: set[str]) -> ast.FunctionDef:
    function = copy.deepcopy(function)
    for call in calls_in(function):
        call.keywords = [each for each in call.keywords if each.arg not in names]
    return function


def _changes_only(before: Module, after: Module, kernel: str) -> bool:
    """Whether the other functions are as they were, but for passing the kernel's new parameters."""
    added = _new_parameters(before.kernels[kernel], after.kernels[kernel])
    return all(
        name in after.functions
        and code_of(function) == code_of(_without_keywords(after.functions[name], added))
        for name, function in before.functions.items()
        if function is not before.kernels[kernel]
    )


@dataclass
class _Writer:
    """Aligns a kernel's statements before and after an edit, and keeps both where they differ."""

    old: Editor
    new: Editor
    switch: str
    flags: set[str]
    """The new parameters that turn a new path on."""

    def _is_flag(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.flags

    def _unflagged(self, block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
        """The statements that run with the flags off, which the switch then keeps off."""
        for statement in block:
            if isinstance(statement, ast.If) and self._is_flag(statement.test):
                self.new.wrap(statement.test, "", f" and {self.switch}")
                yield from self._unflagged(statement.orelse)
            else:
                yield statement

    @staticmethod
    def _key(statement: ast.stmt) -> str:
        """Loops and branches are matched by their first lines."""
        match statement:
            case ast.For(target, steps):
                return f"for {ast.dump(target)} in {ast.dump(steps)}"
            case ast.If(test) | ast.While(test):
                return f"{type(statement).__name__} {ast.dump(test)}"
        return ast.dump(statement)

    def _keep_both(self, old: Sequence[ast.stmt], new: Sequence[ast.stmt]) -> None:
        module = self.new.module
        block = module.block_of(new[0])
        start = block.index(new[0])
        if block[start : start + len(new)] != list(new) or not all(map(module.is_alone, new)):
            raise _NoSwitch
        self.new.nest(new[0], new[-1], f"if {self.switch}:")
        if old:
            self.new.insert_below(new[-1], f"else:{self._indented(old)}")

    def _indented(self, statements: Sequence[ast.stmt]) -> str:
        lines = (line for each in statements for line in self.old.excerpt(each).split("\n"))
        return "".join(f"\n    {line}" for line in lines)

    def _restore(self, removed: Sequence[ast.stmt], new: Sequence[ast.stmt], at: int) -> None:
        if not (new and all(map(self.new.module.is_alone, new))):
            raise _NoSwitch
        text = f"if not {self.switch}:{self._indented(removed)}"
        if at < len(new):
            self.new.insert_above(new[at], text)
        else:
            self.new.insert_below(new[-1], text)

    def align(self, before: Sequence[ast.stmt], after: Sequence[ast.stmt]) -> None:
        new = list(self._unflagged(after))
        old_keys, new_keys = (list(map(self._key, side)) for side in (before, new))
        matcher = difflib.SequenceMatcher(None, old_keys, new_keys, autojunk=False)
        for tag, a, b, c, d in matcher.get_opcodes():
            if tag == "equal":
                for one, other in zip(before[a:b], new[c:d], strict=True):
                    for part in ("body", "orelse"):
                        self.align(getattr(one, part, ()), getattr(other, part, ()))
            elif tag != "delete":
                self._keep_both(before[a:b], new[c:d])
            else:
                self._restore(before[a:b], new, c)


def _turn_off_in_list(editor: Editor, kernel: str, switch: str) -> None:
    """Every config names the switch, since `torch.compile` gives a kernel no defaults."""
    off = f"{editor.quote(switch)}: False"
    for tuned in (each for each in tuned_objects.find(editor.module) if each.kernel == kernel):
        listed = tuned_objects.arguments(tuned.autotune)["configs"]
        for entry in listed.elts if isinstance(listed, ast.List) else ():
            table = next((n for n in ast.walk(entry) if isinstance(n, ast.Dict)), None)
            if table is None and isinstance(entry, ast.Starred):
                options = "".join(f", {name}=c.{name}" for name in (*LAUNCH_OPTIONS, "pre_hook"))
                made = f"{editor.require('triton.Config')}({{**c.kwargs, {off}}}{options})"
                theirs = editor.source(entry.value)
                editor.replace(entry, f"*(\n    {made}\n    for c in {theirs}\n)")
            elif table is not None and switch not in tuned_objects.names(table):
                end = editor.span(table)[1] - 1
                editor.splice(end, end, f", {off}" if table.keys else off)


def _turn_off_behind_guard(editor: Editor, kernel: str, switch: str) -> None:
    """So does the launch that a guard keeps from the list, where its settings are its own."""
    module = editor.module
    tuned = {each.name for each in tuned_objects.find(module) if each.kernel == kernel}
    for guard in (node for node in module.parents if isinstance(node, ast.If)):
        block = module.block_of(guard)
        match block[: block.index(guard)][-1:], guard.body:
            case (
                [ast.Assign(value=ast.Tuple([_, settings]))],
                [ast.Assign(value=ast.Tuple([ast.Subscript(ast.Name(name)), ast.Dict([])]))],
            ) if name in tuned:
                if isinstance(settings, ast.Call):
                    editor.append_item(settings.keywords, f"{switch}=False")
                else:
                    editor.replace(settings, f"dict({switch}=False)")


def switched(before: str, after: str, kernel: str, switch: str) -> str:
    """`after`, with its kernel as in `before` unless `switch` is on. Empty if it cannot be had."""
    old, new = Editor(index(before)), Editor(index(after))
    was, now = old.module.kernels[kernel], new.module.kernels[kernel]
    try:
        added = _new_parameters(was, now)
        flags = {n for n, value in defaults(now).items() if ast.unparse(value) == "False"} & added
        _Writer(old, new, switch, flags).align(body_of(was), body_of(now))
    except _NoSwitch:
        return ""
    new.add_parameters(now, [f"{switch}: {new.tl('constexpr')} = False"])
    _turn_off_in_list(new, kernel, switch)
    _turn_off_behind_guard(new, kernel, switch)
    return new.result()


def added_lines(before: str, after: str, kernel: str) -> int | None:
    """What an edit costs with a switch, at a line a statement. None if it cannot have one."""
    old, new = index(before), index(after)
    try:
        if kernel not in old.kernels or not _changes_only(old, new, kernel):
            return None
    except _NoSwitch:
        return None
    text = switched(before, after, kernel, name_for("switch", after, kernel))
    if not text:
        return None
    return ast.unparse(index(text).tree).count("\n") - ast.unparse(old.tree).count("\n")
