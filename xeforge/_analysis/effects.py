"""What a kernel's statements do to memory, and through which of its arguments."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from xeforge._analysis.index import Module, parameters
from xeforge._analysis.language import HINTS, builtin
from xeforge._analysis.values import Value, Values

_FENCES = ("debug_barrier", "atomic_cas", "atomic_xchg", "inline_asm_elementwise", "gdc_wait")


@dataclass(frozen=True)
class Access:
    node: ast.Call
    kind: str
    """`load`, `store`, an atomic's name, or `unknown` for a call that may do anything."""
    given: dict[str, ast.expr]
    roots: frozenset[str]
    """The parameters among which is the pointer that it starts from. Empty if that is unknown."""

    @property
    def writes(self) -> bool:
        return self.kind != "load"

    @property
    def is_plain(self) -> bool:
        return not {"volatile", "boundary_check"} & self.given.keys()


def is_pure(module: Module, function: ast.FunctionDef, depth: int = 0) -> bool:
    """Whether a helper only computes."""
    for node in (n for s in function.body for n in ast.walk(s) if isinstance(n, ast.Call)):
        if found := builtin(module, node):
            if found.name.startswith(("load", "store", "atomic_", *_FENCES)):
                return False
        elif not _calls_pure(module, node, depth + 1):
            return False
    return True


def _calls_pure(module: Module, call: ast.Call, depth: int = 0) -> bool:
    helper = module.kernels.get(ast.unparse(call.func))
    return helper is not None and depth < 8 and is_pure(module, helper, depth)


def terms(node: ast.expr) -> list[ast.expr]:
    """The parts of a sum."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*terms(node.left), *terms(node.right)]
    return [node]


class Effects:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._module = values.module
        self._parameters = {p.arg for p in parameters(values.function)}
        calls = (n for s in values.function.body for n in ast.walk(s) if isinstance(n, ast.Call))
        found = (self._access(call) for call in calls)
        self.accesses = sorted(
            filter(None, found), key=lambda a: (a.node.end_lineno, a.node.end_col_offset)
        )
        """In the order in which they run."""

    def _roots(self, node: ast.AST, seen: set[Value]) -> Iterator[str]:
        """An empty name stands for a pointer that came from somewhere else."""
        if value := self._values.of.get(node):
            values = [value]
            for each in (each for each in values if each not in seen):
                seen.add(each)
                values += each.merged
                if each.expression:
                    yield from self._roots(each.expression, seen)
                elif each.statement is None and each.name in self._parameters:
                    yield each.name
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            yield from self._roots(node.left, seen)
            yield from self._roots(node.right, seen) if isinstance(node.op, ast.Add) else ()
        elif isinstance(node, ast.Subscript):
            yield from self._roots(node.value, seen)
        elif isinstance(node, ast.IfExp):
            yield from (root for arm in (node.body, node.orelse) for root in self._roots(arm, seen))
        elif found := builtin(self._module, node):
            if found.name in ("make_block_ptr", "advance", *HINTS) and found.given:
                yield from self._roots(found.first, seen)
            elif found.name == "where":
                yield from (r for arm in found.given.values() for r in self._roots(arm, seen))
            elif found.name == "cast" and "pointer_type" in ast.unparse(node):
                yield ""

    def _access(self, call: ast.Call) -> Access | None:
        found = builtin(self._module, call)
        if found is None or (found.name in _FENCES and "pointer" not in found.given):
            is_harmless = found is None and _calls_pure(self._module, call)
            return None if is_harmless else Access(call, "unknown", {}, frozenset())
        if not found.name.startswith(("load", "store", "atomic_")):
            return None
        pointer = found.given.get("pointer")
        roots = frozenset(self._roots(pointer, set()) if pointer else ())
        kind = found.name if pointer else "unknown"
        return Access(call, kind, found.given, frozenset() if "" in roots else roots)

    def within(self, node: ast.AST) -> list[Access]:
        inside = set(ast.walk(node))
        return [access for access in self.accesses if access.node in inside]

    def at(self, node: ast.AST) -> Access | None:
        return next((access for access in self.accesses if access.node is node), None)

    @property
    def synchronises(self) -> bool:
        """Whether its programs may wait for, or hand data to, one another."""
        for access in self.accesses:
            is_read = not isinstance(self._module.parents[access.node], ast.Expr)
            if access.kind == "unknown" or "volatile" in access.given:
                return True
            if access.kind in _FENCES or (access.kind.startswith("atomic_") and is_read):
                return True
        return False
