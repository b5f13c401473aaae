"""The conditions that a template may set on its holes. They are read, and never run as Python."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Collection

from xeforge._analysis.flow import Value
from xeforge._analysis.language import number
from xeforge._analysis.syntax import factors
from xeforge._core.errors import InputError, did_you_mean
from xeforge._passes.matching import Holes, hole_of, matches, written
from xeforge._passes.rule import Subject

_PREDICATES: dict[str, Callable[..., bool]] = {}
_HOLE = "a hole"
_REST = "a `**` hole"
_LITERAL = "a literal"
_KINDS = {"ast.expr": _HOLE, "dict[str, ast.expr]": _REST}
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


def _predicate(function: Callable[..., bool]) -> Callable[..., bool]:
    _PREDICATES[function.__name__] = function
    return function


@_predicate
def has_type(subject: Subject, node: ast.expr, *elements: str) -> bool:
    return all(each.element in elements for each in subject.types.of(node))


@_predicate
def is_float(subject: Subject, node: ast.expr) -> bool:
    return subject.types.is_float(node)


@_predicate
def is_scalar(subject: Subject, node: ast.expr) -> bool:
    return subject.types.rank(node) == 0


@_predicate
def is_tile(subject: Subject, node: ast.expr) -> bool:
    return bool(subject.types.rank(node))


@_predicate
def has_rank(subject: Subject, node: ast.expr, rank: int) -> bool:
    return subject.types.rank(node) == rank


@_predicate
def is_constant(subject: Subject, node: ast.expr) -> bool:
    return any(each.constant for each in subject.types.of(node))


@_predicate
def is_smaller(subject: Subject, one: ast.expr, other: ast.expr) -> bool:
    def axes(node: ast.expr, unknown: float) -> list[float]:
        shapes = (each.shape for each in subject.types.of(node))
        return [unknown if shape is None else len(shape) - shape.count(1) for shape in shapes]

    return max(axes(one, math.inf)) < min(axes(other, -1))


@_predicate
def fits_in(subject: Subject, node: ast.expr, dtype: ast.expr) -> bool:
    return has_type(subject, node, *_HOLDS.get(subject.types.named(dtype), ()))


@_predicate
def has_fixed_type(subject: Subject, node: ast.expr) -> bool:
    """Whether the source settles its type, whatever tensors the kernel is given."""
    return bool(subject.types.declared(node).element) and not float64_sources(subject, node)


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


@_predicate
def is_as_wide(subject: Subject, node: ast.expr, other: ast.expr) -> bool:
    """Whether it is float64 in every call in which the other is."""
    return float64_sources(subject, other) <= float64_sources(subject, node)


@_predicate
def is_name(subject: Subject, node: ast.expr) -> bool:
    return isinstance(node, ast.Name)


def _sums_softmax_weights(subject: Subject, node: ast.expr) -> bool:
    """Whether it sums `exp(x - max(x))`. One term of such a sum is 1."""
    behind = subject.flow.upstream(node, through_loads=False)
    powers = (subject.called(each, "exp", "exp2").get("x") for each in behind)
    shifted = (subject.flow.expand(each) for each in powers if each)
    differences = (n for n in shifted if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Sub))
    is_shifted = any(comes_from(subject, each.right, "max") for each in differences)
    return is_shifted and comes_from(subject, node, "sum")


@_predicate
def has_reciprocal(subject: Subject, node: ast.expr) -> bool:
    """Whether it is never subnormal, which would make its reciprocal infinite."""
    node = subject.flow.expand(node)
    if isinstance(node, ast.Subscript):
        return has_reciprocal(subject, node.value)
    if (cast := subject.called(node, "cast")) and has_reciprocal(subject, cast["input"]):
        return True
    sides = list(subject.called(node, "maximum").values())
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        sides = [node.left, node.right]
    return (
        any((number(subject.flow.expand(side)) or 0) >= _LEAST_EPSILON for side in sides)
        or has_type(subject, node, "int32", "int64")
        or subject.name_of(node) in ("sqrt", "sqrt_rn", "rsqrt")
        or _sums_softmax_weights(subject, node)
    )


@_predicate
def equals(subject: Subject, node: ast.expr, *options: object) -> bool:
    found = subject.flow.expand(node)
    return isinstance(found, ast.Constant) and found.value in options


@_predicate
def has(subject: Subject, rest: dict[str, ast.expr], *names: str) -> bool:
    return any(name in rest for name in names)


@_predicate
def is_unused(subject: Subject, node: ast.expr) -> bool:
    return isinstance(subject.flow.parent(node), ast.Expr)


@_predicate
def in_loop(subject: Subject, node: ast.expr) -> bool:
    return bool(subject.flow.loops(node))


@_predicate
def is_invariant(subject: Subject, node: ast.expr) -> bool:
    loops = subject.flow.loops(node)
    return bool(loops) and subject.is_steady(node, loops[0])


@_predicate
def is_quantised(subject: Subject, node: ast.expr) -> bool:
    def rounds(each: ast.AST) -> bool:
        if given := subject.called(each, "cast"):
            dtype = given.get("dtype", node)
            return subject.types.named(dtype).startswith(("int", "uint", "fp8"))
        if (given := subject.called(each, "store")) and "value" in given:
            types = subject.types.of(given["pointer"])
            return any(kind.element.startswith(("*int", "*uint", "*fp8")) for kind in types)
        return isinstance(each, ast.Compare) or subject.name_of(each) in _ROUNDING

    return any(map(rounds, subject.flow.downstream(node)))


@_predicate
def comes_from(subject: Subject, node: ast.expr, function: str) -> bool:
    return any(subject.name_of(each) == function for each in subject.flow.upstream(node))


@_predicate
def is_linear_in_dot(subject: Subject, node: ast.expr) -> bool:
    def parts(node: ast.AST) -> list[ast.expr]:
        if value := subject.flow.of.get(node):
            values = [value, *(inner for each in value.merged for inner in (each, *each.merged))]
            return [each.expression for each in values if each.expression]
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            return [node.left, node.right]
        if factors(node):
            return [rest for rest, factor in factors(node) if is_scalar(subject, factor)]
        return [*subject.called(node, "cast", "trans").values()][:1]

    nodes: list[ast.AST] = [node]
    for each in nodes:
        nodes += [part for part in parts(each) if part not in nodes]
    return any(subject.name_of(each) == "dot" for each in nodes)


@_predicate
def synchronises(subject: Subject) -> bool:
    """Whether programs may wait for each other. A helper's callers, in any file, may."""
    is_called = subject.function.name in subject.module.called_by_kernels
    return is_called or subject.effects.synchronises


@_predicate
def stores(subject: Subject) -> bool:
    return any(access.kind in ("store", "unknown") for access in subject.effects.accesses)


@_predicate
def target_has(subject: Subject, operand: str) -> bool:
    return operand in subject.context.target.matrix_tflops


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
                kind = _REST if hole_of(each) in rests else _HOLE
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
    return _PREDICATES[test.func.id](subject, *given)
