"""Matches an expression with holes against a kernel's data flow, and tests what fills them.

The conditions that a template sets are read, and never run as Python.
"""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from xeforge._analysis.flow import Value
from xeforge._analysis.index import Module
from xeforge._analysis.language import builtin, number
from xeforge._analysis.syntax import closure, factors
from xeforge._core.errors import InputError, did_you_mean
from xeforge._passes.rule import Subject

HOLE = "_hole_"
Holes = dict[str, ast.expr | dict[str, ast.expr]]
"""What each hole stands for. One that is written `**$rest` holds the other arguments."""
_COMMUTES = (ast.Add, ast.Mult, ast.BitAnd, ast.BitOr)
_NAMES = Module("import torch\nimport triton\nimport triton.language as tl\n")
"""What the names in a template mean."""


def written(node: ast.AST) -> str:
    """As a pattern's file spells it, with `$` before each hole."""
    return ast.unparse(node).replace(HOLE, "$")


def hole_of(node: ast.AST) -> str:
    name: str = getattr(node, "id", "")
    return name.removeprefix(HOLE) if name.startswith(HOLE) else ""


class _Matcher:
    """Unifies a template with the code at one place, by backtracking."""

    def __init__(self, subject: Subject, root: ast.expr) -> None:
        self._module = subject.module
        self._flow = subject.flow
        self._place = subject.flow.statement(root)

    def _bind(self, name: str, node: ast.expr, holes: Holes) -> Iterator[Holes]:
        earlier = holes.get(name)
        if name == "_" or (isinstance(earlier, ast.expr) and self._flow.same(earlier, node)):
            yield holes
        elif earlier is None and self._can_move(node):
            yield holes | {name: node}

    def _can_move(self, node: ast.expr) -> bool:
        """Whether what stands in an earlier statement would mean the same at the match."""
        is_steady = self._flow.holds_at(node, self._place) and not self._flow.reads_memory(node)
        return is_steady or self._flow.statement(node) is self._place

    def _all(self, pairs: Sequence[tuple[Any, Any]], holes: Holes) -> Iterator[Holes]:
        if not pairs:
            yield holes
            return
        for found in self.match(*pairs[0], holes):
            yield from self._all(pairs[1:], found)

    def _call(self, pattern: ast.Call, node: ast.expr, holes: Holes) -> Iterator[Holes]:
        rest = next((hole_of(k.value) for k in pattern.keywords if k.arg is None), "")
        named = [keyword for keyword in pattern.keywords if keyword.arg]
        wanted = builtin(_NAMES, ast.Call(pattern.func, pattern.args, named))
        if wanted and (found := builtin(self._module, node)):
            if wanted.name != found.name:
                return
            ours = wanted.given
            theirs = found.given
            pairs = []
        elif isinstance(node, ast.Call) and len(node.args) == len(pattern.args) and not wanted:
            ours, theirs = ({str(k.arg): k.value for k in each} for each in (named, node.keywords))
            pairs = [(pattern.func, node.func), *zip(pattern.args, node.args, strict=True)]
        else:
            return
        others = {name: value for name, value in theirs.items() if name not in ours}
        movable = all(n.isidentifier() and self._can_move(v) for n, v in others.items())
        if ours.keys() <= theirs.keys() and (not others or (rest and movable)):
            pairs += [(value, theirs[name]) for name, value in ours.items()]
            yield from self._all(pairs, holes | ({rest: others} if rest else {}))

    def match(self, pattern: Any, node: Any, holes: Holes) -> Iterator[Holes]:
        if not isinstance(pattern, ast.AST):
            if isinstance(pattern, list) and isinstance(node, list) and len(pattern) == len(node):
                yield from self._all(list(zip(pattern, node, strict=True)), holes)
            elif pattern == node and type(pattern) is type(node):
                yield holes
            return
        if name := hole_of(pattern):
            yield from self._bind(name, node, holes) if isinstance(node, ast.expr) else ()
            return
        node = self._flow.expand(node) if isinstance(node, ast.expr) else node
        dotted = _NAMES.dotted(pattern)
        if dotted and not dotted.startswith(HOLE):
            if self._module.dotted(node) == dotted:
                yield holes
        elif (literal := number(pattern)) is not None:
            if number(node) == literal:
                yield holes
        elif isinstance(pattern, ast.Call):
            yield from self._call(pattern, node, holes)
        elif type(pattern) is type(node):
            fields = [name for name in pattern._fields if name not in ("ctx", "kind")]
            yield from self._all([(getattr(pattern, f), getattr(node, f)) for f in fields], holes)
            if isinstance(pattern, ast.BinOp) and isinstance(pattern.op, _COMMUTES):
                assert isinstance(node, ast.BinOp)
                swapped = [(pattern.left, node.right), (pattern.right, node.left)]
                yield from self._all([(pattern.op, node.op), *swapped], holes)


def matches(
    subject: Subject, pattern: ast.expr, node: ast.expr, holes: Holes | None = None
) -> Iterator[Holes]:
    """Each way to fill the holes. A name in the code stands for what was assigned to it."""
    return _Matcher(subject, node).match(pattern, node, holes or {})


_A_HOLE = "a hole"
_REST = "a `**` hole"
_LITERAL = "a literal"
_KINDS = {"ast.expr": _A_HOLE, "dict[str, ast.expr]": _REST}
_ROUNDING = ("floor", "ceil", "round", "rint", "llrint", "nearbyint", "trunc", "argmax", "argmin")
_HOLDS = {
    "fp64": ("fp32", "fp16", "bf16", "int32", "int16", "int8", "uint8"),
    "fp32": ("fp16", "bf16", "int16", "int8", "uint8"),
    "int64": ("int32", "int16", "int8", "uint8"),
    "int32": ("int16", "int8", "uint8"),
}
"""The narrower types whose every value each type can hold."""
_LEAST_EPSILON = 1e-30
"""A float32 sum with so large a term is zero or normal."""


def float64_sources(subject: Subject, node: ast.expr) -> set[str]:
    """The tensors, helper parameters and dtypes that would make it float64 if they were."""
    nodes = list[ast.AST]([node])
    seen = set[Value]()
    found = set[str]()
    for each in nodes:
        given = subject.called(each, "cast", "zeros", "full")
        if value := subject.flow.of.get(each):
            values = [value]
            for inner in (inner for inner in values if inner not in seen):
                seen.add(inner)
                # What a loop carries keeps the type that it starts with.
                values += inner.merged[: 1 if isinstance(inner.statement, ast.For) else None]
                own = inner.expression or getattr(inner.statement, "value", None)
                nodes += [own] if own else []
                is_passed = inner.statement is None and inner.name in subject.parameters
                if is_passed and subject.is_helper:
                    found.add(inner.name)
        elif "dtype" in given:
            if subject.types.named(given["dtype"]) in ("", "fp64"):
                found.add(ast.unparse(given["dtype"]))
        elif access := subject.effects.at(each):
            found |= subject.pointers(access) or {ast.unparse(each)}
        elif choice := subject.called(each, "where"):
            nodes += [arm for name, arm in choice.items() if name != "condition"]
        else:
            nodes += ast.iter_child_nodes(each)
    return found


class Conditions:
    """Each public method is a condition. Users' pattern files store its name."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._flow = subject.flow
        self._types = subject.types

    def has_type(self, node: ast.expr, *elements: str) -> bool:
        return all(each.element in elements for each in self._types.of(node))

    def is_float(self, node: ast.expr) -> bool:
        return self._types.is_float(node)

    def is_scalar(self, node: ast.expr) -> bool:
        return self._types.rank(node) == 0

    def is_tile(self, node: ast.expr) -> bool:
        return bool(self._types.rank(node))

    def has_rank(self, node: ast.expr, rank: int) -> bool:
        return self._types.rank(node) == rank

    def is_constant(self, node: ast.expr) -> bool:
        return any(each.constant for each in self._types.of(node))

    def is_smaller(self, one: ast.expr, other: ast.expr) -> bool:
        def axes(node: ast.expr, unknown: float) -> list[float]:
            shapes = (each.shape for each in self._types.of(node))
            return [unknown if shape is None else len(shape) - shape.count(1) for shape in shapes]

        return max(axes(one, math.inf)) < min(axes(other, -1))

    def fits_in(self, node: ast.expr, dtype: ast.expr) -> bool:
        return self.has_type(node, *_HOLDS.get(self._types.named(dtype), ()))

    def has_fixed_type(self, node: ast.expr) -> bool:
        """Whether the source settles its type, whatever tensors the kernel is given."""
        return bool(self._types.declared(node).element) and not float64_sources(self._subject, node)

    def is_as_wide(self, node: ast.expr, other: ast.expr) -> bool:
        """Whether it is float64 in every call in which the other is."""
        return float64_sources(self._subject, other) <= float64_sources(self._subject, node)

    def is_name(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name)

    def _sums_softmax_weights(self, node: ast.expr) -> bool:
        """Whether it sums `exp(x - max(x))`. One term of such a sum is 1."""
        behind = self._flow.upstream(node, through_loads=False)
        powers = (self._subject.called(each, "exp", "exp2").get("x") for each in behind)
        shifted = (self._flow.expand(each) for each in powers if each)
        differences = (n for n in shifted if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Sub))
        is_shifted = any(self.comes_from(each.right, "max") for each in differences)
        return is_shifted and self.comes_from(node, "sum")

    def has_reciprocal(self, node: ast.expr) -> bool:
        """Whether it is never subnormal, which would make its reciprocal infinite."""
        node = self._flow.expand(node)
        if isinstance(node, ast.Subscript):
            return self.has_reciprocal(node.value)
        if (cast := self._subject.called(node, "cast")) and self.has_reciprocal(cast["input"]):
            return True
        sides = list(self._subject.called(node, "maximum").values())
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            sides = [node.left, node.right]
        return (
            any((number(self._flow.expand(side)) or 0) >= _LEAST_EPSILON for side in sides)
            or self.has_type(node, "int32", "int64")
            or self._subject.name_of(node) in ("sqrt", "sqrt_rn", "rsqrt")
            or self._sums_softmax_weights(node)
        )

    def equals(self, node: ast.expr, *options: object) -> bool:
        found = self._flow.expand(node)
        return isinstance(found, ast.Constant) and found.value in options

    def has(self, rest: dict[str, ast.expr], *names: str) -> bool:
        return any(name in rest for name in names)

    def is_unused(self, node: ast.expr) -> bool:
        return isinstance(self._flow.parent(node), ast.Expr)

    def in_loop(self, node: ast.expr) -> bool:
        return bool(self._flow.loops(node))

    def is_invariant(self, node: ast.expr) -> bool:
        loops = self._flow.loops(node)
        return bool(loops) and self._subject.is_steady(node, loops[0])

    def is_quantised(self, node: ast.expr) -> bool:
        def rounds(each: ast.AST) -> bool:
            if given := self._subject.called(each, "cast"):
                dtype = given.get("dtype", node)
                return self._types.named(dtype).startswith(("int", "uint", "fp8"))
            if (given := self._subject.called(each, "store")) and "value" in given:
                types = self._types.of(given["pointer"])
                return any(kind.element.startswith(("*int", "*uint", "*fp8")) for kind in types)
            return isinstance(each, ast.Compare) or self._subject.name_of(each) in _ROUNDING

        return any(map(rounds, self._flow.downstream(node)))

    def comes_from(self, node: ast.expr, function: str) -> bool:
        return any(self._subject.name_of(each) == function for each in self._flow.upstream(node))

    def is_linear_in_dot(self, node: ast.expr) -> bool:
        def parts(node: ast.AST) -> list[ast.expr]:
            if value := self._flow.of.get(node):
                values = [
                    value,
                    *(inner for each in value.merged for inner in (each, *each.merged)),
                ]
                return [each.expression for each in values if each.expression]
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                return [node.left, node.right]
            if factors(node):
                return [rest for rest, factor in factors(node) if self.is_scalar(factor)]
            return [*self._subject.called(node, "cast", "trans").values()][:1]

        return any(self._subject.name_of(each) == "dot" for each in closure([node], parts))

    def synchronises(self) -> bool:
        """Whether programs may wait for each other. A helper's callers, in any file, may."""
        is_called = self._subject.function.name in self._subject.module.called_by_kernels
        return is_called or self._subject.effects.synchronises

    def stores(self) -> bool:
        return any(access.kind in ("store", "unknown") for access in self._subject.effects.accesses)

    def target_has(self, operand: str) -> bool:
        return operand in self._subject.context.target.matrix_tflops


_PREDICATES = {name: test for name, test in vars(Conditions).items() if not name.startswith("_")}


def _occurs_again(subject: Subject, pattern: ast.expr, holes: Holes) -> bool:
    others = (n for n in subject.nodes if isinstance(n, ast.expr) and not isinstance(n, ast.Name))
    return any(
        next(matches(subject, pattern, node, holes), None) is not None
        for node in others
        if node is not holes["it"]
    )


def _check_arguments(call: ast.Call, name: str, rests: Collection[str]) -> None:
    signature = inspect.signature(_PREDICATES[name])
    try:
        bound = signature.bind(None, *call.args).arguments
    except TypeError:
        raise InputError(f"{written(call)} has the wrong number of arguments") from None
    for key, value in list(bound.items())[1:]:
        wanted = _KINDS.get(signature.parameters[key].annotation, _LITERAL)
        for each in value if isinstance(value, tuple) else [value]:
            kind = _LITERAL if isinstance(each, ast.Constant) else ""
            if hole_of(each):
                kind = _REST if hole_of(each) in rests else _A_HOLE
            if kind != wanted:
                raise InputError(f"{written(call)} needs {wanted} for {written(each)}")


def check(test: ast.expr, rests: Collection[str]) -> None:
    """Raises `InputError` unless it is made of known conditions, `and`, `or` and `not`."""
    match test:
        case ast.BoolOp(_, parts):
            for part in parts:
                check(part, rests)
        case ast.UnaryOp(ast.Not(), inner):
            check(inner, rests)
        case ast.Call(ast.Name("occurs_again"), [_], []):
            pass
        case ast.Call(ast.Name(name), _, []) if name in _PREDICATES:
            _check_arguments(test, name, rests)
        case _:
            known = sorted([*_PREDICATES, "occurs_again"])
            hint = did_you_mean(written(getattr(test, "func", test)), known)
            hint += f"They are: {' '.join(known)}"
            raise InputError(f"{written(test)} is no condition", hint)


def holds(subject: Subject, test: ast.expr, holes: Holes) -> bool:
    match test:
        case ast.BoolOp(op, parts):
            found = (holds(subject, part, holes) for part in parts)
            return all(found) if isinstance(op, ast.And) else any(found)
        case ast.UnaryOp(_, inner):
            return not holds(subject, inner, holes)
    assert isinstance(test, ast.Call) and isinstance(test.func, ast.Name)
    if test.func.id == "occurs_again":
        return _occurs_again(subject, test.args[0], holes)
    given = (n.value if isinstance(n, ast.Constant) else holes[hole_of(n)] for n in test.args)
    return bool(_PREDICATES[test.func.id](Conditions(subject), *given))
