"""Several calls in a row, for an edit that keeps something from one call to the next."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from xeforge._analysis.index import bound_by, defaults
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.trials import Trial, alike

_EARLIER_CALLS = (4, 1)
"""The first goes round a small pool of buffers."""
_ADDING = ("setdefault", "append", "add", "update", "insert", "extend")


def _stores(function: ast.FunctionDef) -> Iterator[ast.AST]:
    """What in a function may outlast its call."""
    own = bound_by(function.body) | {"self", "ctx"}
    yield from (each for each in function.decorator_list if "cache" in ast.unparse(each))
    yield from (
        each for each in defaults(function).values() if isinstance(each, ast.Dict | ast.List)
    )
    for node in ast.walk(function):
        match node:
            case ast.Global():
                yield node
            case ast.Subscript(ast.Name(name), _, ast.Store()) if name not in own:
                yield node
            case ast.Attribute(ast.Name(name), _, ast.Store()) if name not in own:
                yield node
            case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _ADDING:
                yield from [node] if name not in own else ()


def are_added(original: SourceFacts, edit: SourceFacts) -> bool:
    def outline(facts: SourceFacts) -> set[str]:
        hosts = (each for each in facts.functions if each not in facts.module.jitted)
        return {ast.unparse(node) for function in hosts for node in _stores(function)}

    return bool(outline(edit) - outline(original))


def after_earlier_calls(original: OriginalRunner, trial: Trial) -> Iterator[Trial]:
    """A cached `.float()` or `.contiguous()` is a copy, and goes stale, only on some inputs."""
    case = replace(trial.case, label=f"a later call on new values, with {trial.case.label}")
    for count in _EARLIER_CALLS:
        run = replace(trial.run, earlier_calls=count)
        outcome = original.run(case, run)
        if not outcome.trouble and alike(outcome, trial.outcome):
            yield replace(trial, case=case, outcome=outcome, run=run, every_config=False)
            return
