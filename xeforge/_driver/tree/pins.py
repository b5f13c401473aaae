"""The tests that a guard can be made of, and the choice of a few that shut out the failures.

Each holds on every recorded call, and names a plain set: a value, the multiples of a tile, or a
range up to one. None is fitted to a failure, as `n != 37` would be.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module, parameters
from xeforge._analysis.syntax import and_operands, expression
from xeforge._core.calls import Named, TensorSpec
from xeforge._core.results import GRID_LIMITS
from xeforge._execution.workload.resize import SCALAR, places
from xeforge._passes.offload.guards import spelled
from xeforge._verify.branches import only_raises
from xeforge._verify.domain.changes import FLOATS
from xeforge._verify.domain.source_facts import SourceFacts
from xeforge._verify.guarded.conditions import UNKNOWN, Arguments, Tensor

_MOST_VALUES = 4
_BY_AXIS = ("shape", "stride", "mT")


@dataclass(frozen=True)
class Pin:
    tests: tuple[str, ...]

    def holds(self, call: Arguments) -> bool:
        return all(map(call.meets, self.tests))


def _literal(value: Any) -> str:
    return f"torch.{value.qualname}" if isinstance(value, Named) else repr(value)


def _owner(size: str) -> str:
    return size.partition(".shape")[0].removesuffix(".numel()")


def _always_run(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement that any call runs, unless it is refused."""
    yield node
    match node:
        case ast.Assert(test):
            parts = and_operands(test)
        case ast.If(ast.BoolOp(ast.Or(), tests), body) if only_raises(body):
            parts = tests
        case ast.If(first) | ast.IfExp(first) | ast.BoolOp(_, [first, *_]):
            parts = [first]
        case _:
            is_plain = not (hasattr(node, "body") or hasattr(node, "generators"))
            parts = [p for p in ast.iter_child_nodes(node) if is_plain and isinstance(p, ast.expr)]
    for part in parts:
        yield from _always_run(part)


@dataclass
class Vocabulary:
    """What can be said of one launcher's recorded calls."""

    module: Module
    launcher: ast.FunctionDef
    facts: SourceFacts
    recorded: Sequence[Arguments]
    tiles: Collection[int]
    """The edit's own, of which a size may have to be a multiple, or at most one."""

    @cached_property
    def _strings(self) -> set[str]:
        """No other string may be written, since it may be a secret."""
        nodes = (n for n in self.module.parents if isinstance(n, ast.Constant))
        return {node.value for node in nodes if isinstance(node.value, str)}

    @cached_property
    def _leaves(self) -> dict[str, Any]:
        """The arguments that the code may read, by the expression that reads each."""
        first = self.recorded[0]
        found = {each.arg: first.value(each.arg) for each in parameters(self.launcher)}
        found = {n: v for n, v in found.items() if v is None or type(v) in (bool, int, float, str)}
        keywords = f"{self.facts.packs()[1]}["
        for path, leaf in first.call.leaves():
            text = spelled(path)
            is_public = set(re.findall(r"\['(.*?)'\]", text)) <= self._strings
            is_readable = first.value(text) is not UNKNOWN and self.facts.may_read(text)
            if is_readable and (is_public or text.startswith(keywords)):
                found[text] = leaf
        return found

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        specs = {text: leaf for text, leaf in self._leaves.items() if isinstance(leaf, TensorSpec)}
        return {text: spec for text, spec in specs.items() if self.holds(f"{text}.ndim >= 0")}

    def holds(self, test: str) -> bool:
        return all(call.meets(test) for call in self.recorded)

    def as_recorded(self, text: str) -> str:
        """A test that an expression has a recorded value. Empty if there is none."""
        values = [call.value(text) for call in self.recorded]
        plain = (type(None), bool, int, float, str, tuple, Named)
        if not all(isinstance(value, plain) for value in values):
            return ""
        if any(isinstance(value, str) and value not in self._strings for value in values):
            return ""
        first, *others = dict.fromkeys(map(_literal, values))
        test = f"{text} {'is' if first in ('None', 'True', 'False') else '=='} {first}"
        if others:
            test = f"{text} in ({', '.join([first, *others])})"
        return test if len(others) < _MOST_VALUES and self.holds(test) else ""

    @cached_property
    def _sizes(self) -> list[str]:
        """Integer arguments that repeat a size come first, since kernels go by those."""
        own = (spelled(path) for path, axis in places(self.recorded[0].call) if axis == SCALAR)
        counts = {spec.numel for spec in self.tensors.values()} - {1}
        found = [
            *own,
            *(t for t, leaf in self._leaves.items() if type(leaf) is int and leaf in counts),
        ]
        for text, spec in self.tensors.items():
            found += [f"{text}.shape[{axis}]" for axis in range(len(spec.shape))]
        return [text for text in dict.fromkeys(found) if self.holds(f"{text} >= 0")]

    def _of_size(self, text: str, *, is_exact: bool = True) -> Iterator[str]:
        """The narrowest come first, and so win a tie."""
        largest = max(call.value(text) for call in self.recorded)
        tiles = sorted({*self.tiles, 2, 16})
        yield self.as_recorded(text) if is_exact else ""
        yield from (f"{text} % {tile} == 0" for tile in reversed(tiles))
        yield f"{text} & ({text} - 1) == 0"
        yield from (f"{text} <= {most}" for most in sorted({largest, *tiles, GRID_LIMITS[1]}))
        yield from (f"{text} >= {tile}" for tile in reversed(tiles) if tile > 2)
        yield from (f"{text} > 1", f"{text} > 0")

    def _dtypes(self) -> Iterator[Pin]:
        """All floats go together, since few mixtures of them are tried."""
        floats = {text: spec for text, spec in self.tensors.items() if spec.dtype in FLOATS}
        if not floats:
            return
        main = max(floats, key=lambda text: len(floats[text].shape))
        alike = [f"{t}.dtype" for t in floats if self.holds(f"{t}.dtype == {main}.dtype")]
        others = [self.as_recorded(f"{t}.dtype") for t in floats if f"{t}.dtype" not in alike]
        same = [" == ".join(alike)] if len(alike) > 1 else []
        yield Pin((" == ".join([*alike, f"torch.{floats[main].dtype}"]), *others))
        for count in range(2, len(FLOATS)):
            for dtypes in itertools.combinations(FLOATS, count):
                listed = ", ".join(f"torch.{each}" for each in dtypes)
                yield Pin((f"{main}.dtype in ({listed})", *same, *others))
        yield Pin((*same, *others))

    def layout(self, text: str) -> str:
        """The plainest test of a tensor's strides that holds."""
        tests = (f"{text}.is_contiguous()", f"{text}.mT.is_contiguous()")
        return next(filter(self.holds, tests), self.as_recorded(f"{text}.stride()"))

    @property
    def under_two_billion(self) -> Pin:
        """For an edit whose offsets have 32 bits."""
        tests = ((self.layout(text), f"{text}.numel() < 2**31") for text in self.tensors)
        return Pin(tuple(itertools.chain.from_iterable(tests)))

    def _ties(self) -> Iterator[str]:
        counts = [f"{text}.numel()" for text in self.tensors]
        for one, other in itertools.product(self._sizes, [*self._sizes, *counts]):
            if other in counts and "." not in one:
                yield f"{one} == {other}"
            elif other not in counts and self._sizes.index(one) < self._sizes.index(other):
                yield f"{one} == {other}" if self.holds(f"{one} > 1") else ""

    def ties_of(self, tests: Sequence[str], calls: Sequence[Arguments]) -> Iterator[str]:
        """That the sizes in these tests equal those that they equalled on all of these calls."""
        named = {ast.unparse(node) for test in tests for node in ast.walk(expression(test))}
        counts = [f"{text}.numel()" for text in self.tensors]
        texts = [*self._sizes, *counts]
        values = {text: [call.value(text) for call in calls] for text in texts}
        done: set[str] = set()
        for text in (each for each in texts if each in named and len(set(values[each])) > 1):
            owners = {_owner(text)}
            for other in (*counts, *self._sizes) if text in counts else texts:
                pairs = zip(values[text], values[other], strict=True)
                is_tied = all(one == two for one, two in pairs if UNKNOWN not in (one, two))
                # A vector's length is its count too.
                is_repeat = _owner(other) in owners and (text in counts or other in counts)
                if is_tied and not is_repeat and other not in (text, *done):
                    owners.add(_owner(other))
                    done |= {text, other}
                    tie = f"{other} == {text}"
                    if f"{text} == {other}" not in tests and self.holds(tie):
                        yield tie

    def _valid(self, pins: Iterable[Pin]) -> list[Pin]:
        found = (pin for pin in pins if pin.tests and all(pin.tests))
        return [pin for pin in dict.fromkeys(found) if all(map(self.holds, pin.tests))]

    @cached_property
    def exact(self) -> list[Pin]:
        """For each thing that a call can vary, that it is as recorded."""
        tests = [
            self.as_recorded(t) for t in self._leaves if t not in (*self.tensors, *self._sizes)
        ]
        for text in self.tensors:
            tests += [f"torch.is_tensor({text})", self.as_recorded(f"{text}.ndim")]
            tests += [self.layout(text), self.as_recorded(f"{text}.dtype")]
        sizes = [Pin((self.as_recorded(text),)) for text in self._sizes]
        return self._valid([*(Pin((test,)) for test in (*tests, *self._ties())), *sizes])

    @cached_property
    def pins(self) -> list[Pin]:
        floats = [text for text, spec in self.tensors.items() if spec.dtype in FLOATS]
        apart = {self.as_recorded(f"{text}.dtype") for text in floats}
        found = [*self._dtypes()]
        is_counted = "numel" in self.facts.words
        scalars = [text for text in self._sizes if ".shape" not in text]
        counts = [f"{text}.numel()" for text in self.tensors if is_counted]
        for text in dict.fromkeys([*scalars, *counts, *self._sizes]):
            own = self._of_size(text, is_exact=text not in counts)
            found += [Pin((test,)) for test in own]
        found += [pin for pin in self.exact if pin.tests[0] not in apart]
        for name, value in self.recorded[0].call.arguments.items():
            if type(value) in (list, tuple) and name not in self.facts.packs():
                is_list, has_length = self.shape_of(name)
                found += [Pin((is_list, has_length)), Pin((is_list, f"len({name}) > 0"))]
        # A larger rank has orders of axes that are never tried.
        tests = [f"{t}.stride(1) == 1" for t, spec in self.tensors.items() if len(spec.shape) == 2]
        for text, leaf in self._leaves.items():
            if type(leaf) in (int, float) and text not in self._sizes:
                tests += [f"{text} > 0", f"isinstance({text}, {type(leaf).__name__})"]
                tests.append(f"{text} is not None")
        if floats:
            learns = " or ".join(f"{text}.requires_grad" for text in floats)
            learns = f"({learns})" if len(floats) > 1 else learns
            tests.append(f"not (torch.is_grad_enabled() and {learns})")
            tests.append(f"not torch.is_autocast_enabled({floats[0]}.device.type)")
        return self._valid([*found, *(Pin((test,)) for test in tests)])

    @cached_property
    def _certain_tensors(self) -> set[str]:
        """The parameters whose attributes the original reads on every call."""
        flow = flow_of(self.module, self.launcher)
        found = set()
        for statement in self.launcher.body:
            owners = (n.value for n in _always_run(statement) if isinstance(n, ast.Attribute))
            values = (flow.of[owner] for owner in owners if owner in flow.of)
            found |= {value.name for value in values if value.statement is None}
            if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                break
        return found

    def shape_of(self, text: str) -> Iterator[str]:
        """Tests that a container has the recorded items, and no other."""
        value = self.recorded[0].value(text)
        is_pack = text in self.facts.packs()
        if isinstance(value, dict) and is_pack:
            keys = ", ".join(map(repr, value))
            yield f"set({text}) == {{{keys}}}" if value else f"set({text}) == set()"
        elif isinstance(value, tuple | list | dict):
            if not is_pack:
                kinds = "dict" if isinstance(value, dict) else "(tuple, list)"
                yield f"isinstance({text}, {kinds})"
            yield f"len({text}) == {len(value)}"

    def of_packs(self) -> Iterator[str]:
        """Tests that `*args` and `**kwargs` are filled as recorded."""
        for pack in filter(None, self.facts.packs()):
            yield from self.shape_of(pack)
            yield from (f"torch.is_tensor({t})" for t in self.tensors if t.startswith(f"{pack}["))

    def _before(self, node: ast.AST, parent: ast.AST) -> Iterator[str]:
        """What must hold for one part of a test not to raise."""
        for child in ast.iter_child_nodes(node):
            yield from self._before(child, node)
        text = ast.unparse(node) if isinstance(node, ast.expr) else ""
        value = self.recorded[0].value(text) if text in self._leaves or text.isidentifier() else 0
        match parent:
            case ast.Attribute(_, name) if isinstance(value, Tensor):
                if text not in self._certain_tensors:
                    yield f"torch.is_tensor({text})"
                if name in _BY_AXIS:
                    yield self.as_recorded(f"{text}.ndim")
            case ast.Attribute() if value is None:
                yield f"{text} is None"
            case ast.Subscript(owner, ast.Constant(key)) if owner is node and text:
                if not isinstance(node, ast.Attribute) or node.attr != "shape":
                    yield from self.shape_of(text)
                    if isinstance(key, str) and text not in self.facts.packs():
                        yield f"{key!r} in {text}"
            case ast.BinOp() | ast.Compare() if text in self._leaves and type(value) in (
                int,
                float,
            ):
                is_equality = isinstance(
                    getattr(parent, "ops", [0])[0], ast.Eq | ast.Is | ast.IsNot
                )
                is_safe = is_equality and not self.facts.has_spellings(text)
                if not is_safe and self.facts.annotation(text) != type(value).__name__:
                    yield f"isinstance({text}, {type(value).__name__})"

    def guard(self, tests: Iterable[str]) -> tuple[str, ...]:
        """The tests, each after what keeps it from raising. That may fail on a recorded call."""
        found: list[str] = []
        for test in tests:
            node = expression(test)
            found += [*self._before(node, node), test]
        return tuple(dict.fromkeys(found))


def covering(
    pins: Sequence[Pin], failed: Sequence[Arguments], passed: Sequence[Arguments]
) -> tuple[list[Pin], list[int]]:
    """Few pins that shut out the failures and few of the passes. Also the failures that are left.

    If a call of the same shapes has passed, a pin must tell the two apart.
    """

    def shapes(call: Arguments) -> dict[str, tuple[int, ...]]:
        return {path: spec.shape for path, spec in call.call.tensors().items()}

    twins = [[n for n, p in enumerate(passed) if shapes(p) == shapes(each)] for each in failed]
    shut: dict[Pin, set[int]] = {}
    lost: dict[Pin, set[int]] = {}
    for pin in pins:
        if own := [n for n, each in enumerate(failed) if not pin.holds(each)]:
            lost[pin] = {n for n, each in enumerate(passed) if not pin.holds(each)}
            shut[pin] = {n for n in own if not twins[n] or not lost[pin].issuperset(twins[n])}
    chosen: list[Pin] = []
    left = set(range(len(failed)))
    gone: set[int] = set()

    def merit(pin: Pin) -> float:
        count = len(shut[pin] & left)
        return count and count**2 / (count + len(lost[pin] - gone))

    while (best := max(shut, key=merit, default=None)) and merit(best):
        chosen.append(best)
        left -= shut[best]
        gone |= lost[best]
    for pin in list(chosen):
        if shut[pin] <= set().union(*(shut[other] for other in chosen if other is not pin)):
            chosen.remove(pin)
    return sorted(chosen, key=pins.index), sorted(left)
