"""Several calls in a row, for an edit that keeps something from one call to the next."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from xeforge._analysis.index import bound_by, defaults
from xeforge._analysis.syntax import code_of
from xeforge._verify.domain.original import OriginalRunner
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.sizes import with_size
from xeforge._verify.trials import Trial, alike

_EARLIER_CALLS = (4, 1)
"""The first goes round a small pool of buffers."""
_ADDING = ("setdefault", "append", "add", "update", "insert", "extend", "register_buffer")


def _owner(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")


def _keeps_anything(function: ast.FunctionDef) -> bool:
    """Whether something that it makes may outlast its call."""
    own = bound_by(function.body) | {"ctx"}

    def stores(node: ast.AST) -> bool:
        match node:
            case ast.Subscript(owner, _, ast.Store()) | ast.Attribute(owner, _, ast.Store()):
                return _owner(owner) not in own
            case ast.Call(ast.Attribute(owner, method)) if method in _ADDING:
                return _owner(owner) not in own
        return isinstance(node, ast.Global)

    is_cached = any("cache" in ast.unparse(each) for each in function.decorator_list)
    has_container = any(isinstance(n, ast.Dict | ast.List) for n in defaults(function).values())
    return is_cached or has_container or any(map(stores, ast.walk(function)))


def keepers(facts: SourceFacts) -> set[str]:
    """The code of the functions that keep anything. A key may change where the store does not."""
    hosts = (each for each in facts.functions if each not in facts.module.jitted)
    return {code_of(function) for function in hosts if _keeps_anything(function)}


def _after_earlier_calls(original: OriginalRunner, trial: Trial) -> Iterator[Trial]:
    """A cached `.float()` or `.contiguous()` is a copy, and goes stale, only on some inputs."""
    case = replace(trial.case, label=f"a later call on new values, with {trial.case.label}")
    for count in _EARLIER_CALLS:
        run = replace(trial.run, earlier_calls=count)
        outcome = original.run(case, run)
        if not outcome.trouble and alike(outcome, trial.outcome):
            yield replace(trial, case=case, outcome=outcome, run=run, every_config=False)
            return


def _after_other_calls(
    original: OriginalRunner, base: Trial, varied: Sequence[Trial]
) -> Iterator[Trial | None]:
    """A cache's key may lack a size or an argument, so each differs in turn in an earlier call."""
    calls = [(trial.case.label, trial.case.call) for trial in varied]
    for position, dim in enumerate(original.learned.dims if base.sizes else ()):
        assert base.sizes is not None
        for size in (base.sizes[position] // 2, 2 * base.sizes[position]):
            call = original.learned.at(with_size(base.sizes, position, dim.valid(max(1, size))))
            calls.append(("another size", call))
    for words, call in calls:
        case = replace(base.case, earlier=call, label=f"a later call, after one with {words}")
        yield original.attempt(case, base)


def trials(
    original: OriginalRunner, base: Trial, varied: Sequence[Trial], strided: Sequence[Trial]
) -> Iterator[Trial]:
    """The others are `base` with other arguments or dtypes, and with other strides."""
    for trial in (base, *varied, *strided):
        yield from original.once(("later", trial), partial(_after_earlier_calls, original, trial))
    yield from original.once("after others", partial(_after_other_calls, original, base, varied))
