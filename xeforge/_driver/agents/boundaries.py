"""Ways for a producer and what follows it to agree on a dtype or a layout."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from xeforge._driver.agents.chains import HOLE
from xeforge._driver.agents.inlining import Inlined

_METHODS = {"half": "torch.float16", "bfloat16": "torch.bfloat16", "float": "torch.float32"}
_CAST = re.compile(rf"{HOLE}\.(?:(half|bfloat16|float)\(\)|to\((?:dtype=)?(torch\.b?float\d+)\))")
_TRANSPOSED = re.compile(
    rf"{HOLE}\.(t\(\)|m?T|transpose\((0, 1|1, 0|-1, -2|-2, -1)\)|permute\(1, 0\))\.contiguous\(\)"
)
_VIEW = re.compile(r"(\w+)(\.(?:view|reshape)\(.*\))")


def _allocation(draft: Inlined) -> tuple[int, str, ast.Call] | None:
    """The statement that makes the producer's result: its position, its name and its call."""
    name = view[1] if (view := _VIEW.fullmatch(draft.produced)) else draft.produced
    for number, line in enumerate(draft.producer):
        match ast.parse(line).body:
            case [ast.Assign([ast.Name(made)], ast.Call(ast.Attribute(_, how)) as call)]:
                if made == name and how in ("empty", "empty_like", "new_empty"):
                    return number, name, call
    return None


def _allocating(draft: Inlined, number: int, line: str) -> Inlined:
    return replace(draft, producer=[*draft.producer[:number], line, *draft.producer[number + 1 :]])


def _casts(draft: Inlined) -> Iterator[tuple[str, Inlined]]:
    if not (cast := _CAST.search(draft.tail)):
        return
    dtype = cast[2] or _METHODS[cast[1]]
    uncast = replace(draft, tail=_CAST.sub(HOLE, draft.tail))
    # A narrowing is never dropped, since its rounding may be meant.
    if dtype == "torch.float32" and draft.consumer:
        yield "drops the cast", uncast
    if found := _allocation(draft):
        number, name, call = found
        call.keywords = [each for each in call.keywords if each.arg != "dtype"]
        call.keywords.append(ast.keyword("dtype", ast.Name(dtype)))
        line = f"{name} = {ast.unparse(call)}"
        yield "stores the wanted dtype", _allocating(uncast, number, line)


def _layouts(draft: Inlined) -> Iterator[tuple[str, Inlined]]:
    if draft.consumer and draft.tail.endswith(".contiguous()"):
        yield "reads through strides", replace(draft, tail=draft.tail.removesuffix(".contiguous()"))
    if _TRANSPOSED.search(draft.tail) and (found := _allocation(draft)):
        number, name, call = found
        sizes = getattr(call.args[0], "elts", call.args) if call.args else []
        if len(sizes) == 2:
            sizes.reverse()
            line = f"{name} = {ast.unparse(call)}.t()"
            yield "stores the wanted layout", _allocating(draft, number, line)


def _unviewed(draft: Inlined) -> Inlined:
    """A consumer that maps elements can take the producer's tensor before it is reshaped."""
    view = _VIEW.fullmatch(draft.produced)
    if not view or draft.tail != HOLE or not draft.returned.isidentifier():
        return draft
    return replace(draft, produced=view[1], returned=draft.returned + view[2])


def drafts(draft: Inlined) -> list[tuple[str, Inlined]]:
    """Each with the move that it makes, if any. None is known to be right until it is verified."""
    if draft.tail == HOLE:
        copy = f"{draft.received} = {draft.received}.contiguous()"
        draft = replace(draft, consumer=[line for line in draft.consumer if line != copy])
    plain = [_unviewed(draft)] * (_unviewed(draft) != draft) + [draft]
    return [*_casts(draft), *_layouts(draft), *(("", each) for each in plain)]
