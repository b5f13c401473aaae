"""Decides whether a Python expression depends on a made-up value.

Tensors carry a mark, but numbers and arrays cannot. So each place where a value leaves a tensor is
noted, for every call on the stack. When a check fails, the assignments that lead to it are
followed back through the source, to see whether one of those places is among them.
"""

from __future__ import annotations

import ast
import itertools
import sys
import threading
import traceback
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from xeforge._execution.fake_device import assignments
from xeforge._execution.fake_device.assignments import Function, Source, Span, source_of, span_of

_LIBRARIES = ("xeforge.", "torch.", "numpy.", "triton.")


@dataclass(eq=False)
class _Call:
    """One run of a function or a module. A read is True or False, or the call that it was in."""

    code: CodeType
    caller: tuple[_Call, int] | None
    latest: dict[int, _Call | bool] = field(default_factory=dict)
    """By the offset of the instruction."""
    last_made_up: dict[int, _Call | bool] = field(default_factory=dict)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: dict[FrameType, _Call] = {}


_stack = _Stack()
_involved: dict[CodeType, _Call] = {}
"""Each function's last call in which a made-up value was read. It may have stored that."""


def _calls(frame: FrameType) -> list[tuple[_Call, int]]:
    """The user's calls on the stack, from the outermost on, each with where it now is."""
    found: list[tuple[_Call, int]] = []
    running = {}
    for each, _ in reversed(list(traceback.walk_stack(frame))):
        if f"{each.f_globals.get('__name__')}.".startswith(_LIBRARIES):
            continue
        running[each] = _stack.calls.get(each) or _Call(each.f_code, found[-1] if found else None)
        found.append((running[each], each.f_lasti))
    _stack.calls = running
    return found


def note_read(*, is_made_up: bool) -> None:
    """Notes that the running code is being handed a value that can carry no mark."""
    read: _Call | bool = is_made_up
    for call, offset in reversed(_calls(sys._getframe())):
        call.latest[offset] = read
        if is_made_up:
            call.last_made_up[offset] = read
            _involved[call.code] = call
        read = call


def _span_at(code: CodeType, offset: int) -> Span:
    line, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return (line or 0, column or 0), (last or 0, end or 0)


class _Search:
    """One walk back from an expression, to see whether it depends on a made-up value."""

    def __init__(self) -> None:
        self._seen: set[tuple[Any, ...]] = set()

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def depends(self, call: _Call, node: ast.AST, *, accumulates: bool = False) -> bool:
        """Whether it does. With `accumulates`, any run of it counts, and not only the last."""
        source = source_of(call.code)
        if source is None or not self._is_new(call, node, accumulates):
            return False
        names, attributes = assignments.read_by(node)
        return (
            self._reads(call, span_of(node), accumulates)
            or any(self._variable(call, source, name, node) for name in names)
            or any(self._stored(f".{name}") for name in attributes)
        )

    def _reads(self, call: _Call, span: Span, accumulates: bool) -> bool:
        reads = call.last_made_up if accumulates else call.latest
        placed = ((_span_at(call.code, at), read) for at, read in list(reads.items()))
        own = (read for where, read in placed if assignments.is_inside(where, span))
        return any(map(self._gives, own))

    def _gives(self, read: _Call | bool) -> bool:
        """Whether a read yields a made-up value. A function that only prints one does not."""
        if isinstance(read, bool) or not read.last_made_up:
            return read is True
        source = source_of(read.code)
        if source is None or not isinstance(source.scope, Function):
            return True
        return any(self._statement(read, source, each) for each in source.results)

    def _statement(self, call: _Call, source: Source, statement: ast.stmt, name: str = "") -> bool:
        if not self._is_new(call, statement, name):
            return False
        parts = source.inputs(statement, name)
        accumulates = not source.replaces(statement)
        return any(self.depends(call, part, accumulates=accumulates) for part in parts) or any(
            self._branches_on_read(call, outer) or self.depends(call, test, accumulates=True)
            for outer, test in source.conditions(statement)
        )

    def _branches_on_read(self, call: _Call, branch: ast.stmt) -> bool:
        """In `if tensor:`, Python places the read at the whole statement."""
        starts = (_span_at(call.code, at)[0] for at in list(call.last_made_up))
        return span_of(branch)[0] in starts

    def _variable(self, call: _Call, source: Source, name: str, use: ast.AST) -> bool:
        writers, is_replaced = source.writers(name, use)
        if any(self._statement(call, source, each, name) for each in writers):
            return True
        if source.takes(name):
            return not is_replaced and self._argument(call, source, name)
        is_local = name in call.code.co_varnames + call.code.co_cellvars
        return not is_local and self._stored(name, call)

    def _argument(self, call: _Call, source: Source, name: str) -> bool:
        if call.caller is None or (theirs := source_of(call.caller[0].code)) is None:
            return False
        caller, offset = call.caller
        site = theirs.call_at(_span_at(caller.code, offset))
        return site is not None and any(
            self.depends(caller, each) for each in source.arguments(site, name)
        )

    def _stored(self, name: str, reader: _Call | None = None) -> bool:
        """Whether other code has put one in a variable of the reader's file, or in an attribute."""
        for call in list(_involved.values()):
            source = source_of(call.code)
            if source is None or call is reader:
                continue
            if reader and not (
                call.code.co_filename == reader.code.co_filename
                and _shares(call.code, name, reader.code)
            ):
                continue
            writers = (each for each in source.statements if name in assignments.written_by(each))
            if any(self._statement(call, source, each, name) for each in writers):
                return True
        return False


def _shares(code: CodeType, name: str, reader: CodeType) -> bool:
    """Whether a name means the same variable in both."""
    if name in reader.co_freevars:
        return name in code.co_cellvars + code.co_freevars
    return name not in code.co_varnames + code.co_cellvars + code.co_freevars


def is_made_up(frame: FrameType, span: Span) -> bool:
    """Whether the expression at this place, which the frame has just evaluated, depends on one."""
    source = source_of(frame.f_code) if _involved else None
    if source is None or not (calls := _calls(frame)):
        return False
    node = source.expression_at(span)
    return node is not None and _Search().depends(calls[-1][0], node)


def is_given_made_up() -> bool:
    """Whether the user's code has passed a made-up value to the library function now running."""
    if not _involved or not (calls := _calls(sys._getframe())):
        return False
    call, offset = calls[-1]
    source = source_of(call.code)
    site = source.call_at(_span_at(call.code, offset)) if source else None
    call.latest.pop(offset, None)  # That is from the last time that it was called here.
    return site is not None and _Search().depends(call, site)
