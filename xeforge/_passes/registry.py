"""The registry of structural rules, which pattern files refer to by name.

A rule is a generator in any module of `_passes/rules/`, with `@rule("its_name")` above it.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from xeforge._edit.editor import Editor
from xeforge._passes.rewrite_context import RewriteContext
from xeforge._passes.subject import Match, Subject

Matcher = Callable[[Subject], Iterator[Match]]
"""Yields the cases of a pattern, and leaves out any that it cannot show to be safe."""


@dataclass(frozen=True)
class Rule:
    """A registered rule. Its subject is one function at a time, or else the whole file."""

    find: Matcher
    whole_file: bool

    def apply(self, editor: Editor, context: RewriteContext) -> None:
        """Makes all the edits of a whole-file rule."""
        for match in self.find(Subject(editor.module, editor.module.tree, context)):
            if match.edit:
                match.edit(editor)


_RULES: dict[str, Rule] = {}


def rule(name: str, *, whole_file: bool = False) -> Callable[[Matcher], Matcher]:
    """Registers a rule. Users' pattern files store `name`, so it must never change."""

    def register(find: Matcher) -> Matcher:
        if name in _RULES:
            raise ValueError(f"two rules are named {name!r}")
        _RULES[name] = Rule(find, whole_file)
        return find

    return register


@cache
def rules() -> Mapping[str, Rule]:
    """Every rule by name, after importing the modules that define them."""
    package = importlib.import_module("xeforge._passes.rules")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _RULES
