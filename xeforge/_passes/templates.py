"""Local rewrites as data: an expression with holes, conditions on them, and what replaces it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.index import Module, bound_by
from xeforge._analysis.syntax import first_line
from xeforge._core.errors import InputError
from xeforge._edit.editor import Editor, fit
from xeforge._passes.matching import HOLE, Holes, check, holds, hole_of, matches
from xeforge._passes.rule import Match, Subject

_LIBRARIES = {
    "tl": "triton.language",
    "triton": "triton",
    "torch": "torch",
    "functools": "functools",
    "contextlib": "contextlib",
    "contextvars": "contextvars",
}


def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(re.sub(r"\$(?=\w)", HOLE, text.strip()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise InputError(f"{text!r} is not one Python expression") from None


def _holes(node: ast.AST) -> set[str]:
    return set(filter(None, map(hole_of, ast.walk(node))))


def _rests(node: ast.AST) -> set[str]:
    keywords = (each for each in ast.walk(node) if isinstance(each, ast.keyword))
    return {hole_of(keyword.value) for keyword in keywords if keyword.arg is None}


def spelled(editor: Editor, text: str) -> str:
    """The text with Triton's and torch's names as the edited module writes them."""
    return re.sub(
        rf"(?<![\w.\"'])({'|'.join(_LIBRARIES)})\.(\w+)",
        lambda found: editor.require(f"{_LIBRARIES[found[1]]}.{found[2]}"),
        text,
    )


def define(editor: Editor, definitions: str, before: ast.AST) -> None:
    """Adds those of the definitions that the module lacks."""
    new = Module(definitions)
    have = bound_by(editor.module.tree.body)
    for node in new.tree.body:
        if not bound_by([node]) & have:
            text = "".join(new.lines[first_line(node) - 1 : node.end_lineno]).rstrip("\n")
            editor.define(spelled(editor, text), before)


class Template:
    """One parsed form of a pattern. Its `find` is a rule like any other."""

    def __init__(self, match: str, when: tuple[str, ...], replace: str, definitions: str) -> None:
        self.pattern = _parse(match)
        self.conditions = tuple(map(_parse, when))
        self.replacement = replace.strip()
        """Empty for advice."""
        self.definitions = definitions
        if hole_of(self.pattern):
            raise InputError(f"{match!r} would match everything")
        rests = _rests(self.pattern)
        for test in self.conditions:
            check(test, rests)
        written = _parse(replace or "0")
        if odd := sorted(_rests(written) ^ (rests & _holes(written))):
            problem = "must have `**` in both `match` and `replace`, or in neither"
            raise InputError(f"${odd[0]} {problem}")
        used = _holes(ast.Tuple([*self.conditions, written]))
        if unknown := sorted(used - _holes(self.pattern) - {"it", "_"}):
            raise InputError(f"${unknown[0]} is not a hole of {match!r}")
        if {"_", "it"} & _holes(written):
            raise InputError(f"$_ and $it are for conditions, so they cannot be in {replace!r}")

    def _filled(self, subject: Subject, editor: Editor, holes: Holes) -> str:
        def own(node: ast.expr) -> str:
            return ast.unparse(node) if node in subject.flow.updates else editor.excerpt(node)

        text = re.sub(r"\$(?=\w)", HOLE, spelled(editor, self.replacement))
        module = Module(f"({text})" if "\n" in text else text)
        inner = Editor(module)
        changes = dict[ast.AST, str]()
        for node in ast.walk(module.tree):
            if isinstance(node, ast.keyword) and node.arg is None and hole_of(node.value):
                rest = holes[hole_of(node.value)]
                assert isinstance(rest, dict)
                changes[node] = ", ".join(f"{name}={own(value)}" for name, value in rest.items())
            elif isinstance(found := holes.get(hole_of(node)), ast.expr):
                changes[node] = fit(own(found), module.parents[node], node)
        empty = [node for node, text in changes.items() if not text]
        text = inner.excerpt(module.tree.body[0], changes | dict.fromkeys(empty, "\0"))
        return re.sub(r",\s*\0|\0", "", text)

    def _edit(self, subject: Subject, node: ast.expr, holes: Holes, editor: Editor) -> None:
        subject.replace(editor, node, self._filled(subject, editor, holes))
        if self.definitions:
            define(editor, self.definitions, subject.module.jitted[0])

    def _keeps_effects(self, subject: Subject, holes: Holes) -> bool:
        """Whether whatever writes to memory would run as often as it did."""
        for name, node in holes.items():
            is_once = len(re.findall(rf"\${name}\b", self.replacement)) == 1
            parts = node.values() if isinstance(node, dict) else [node]
            accesses = (each for part in parts for each in subject.effects.within(part))
            if self.replacement and not is_once and any(each.writes for each in accesses):
                return False
        return True

    def find(self, subject: Subject) -> Iterator[Match]:
        for node in subject.nodes:
            if not isinstance(node, ast.expr) or isinstance(node, ast.Name):
                continue
            for holes in matches(subject, self.pattern, node):
                if not self._keeps_effects(subject, holes):
                    continue
                holes = holes | {"it": node}
                if all(holds(subject, test, holes) for test in self.conditions):
                    edit = partial(self._edit, subject, node, holes) if self.replacement else None
                    words = {n: ast.unparse(v) for n, v in holes.items() if isinstance(v, ast.expr)}
                    yield Match(node, edit, words)
                    break
