"""Tells which conditions a guard settles."""

from __future__ import annotations

import ast

from xeforge._verify.guarded import conditions
from xeforge._verify.guarded.conditions import UNKNOWN, Arguments, Tensor


class Guarantee:
    """What is known of every call that passes a guard. `example` is one of them."""

    def __init__(self, test: ast.expr, example: Arguments) -> None:
        self.example = example
        self._facts: dict[str, bool] = {}
        self._fixed: set[str] = set()
        self._typed: set[str] = set()
        """The arguments whose type is as in the example."""
        for fact, truth in conditions.implied(test, True):
            self._facts[ast.unparse(fact)] = truth
            if truth:
                self._learn(fact)

    def _learn(self, fact: ast.expr) -> None:
        match fact:
            case ast.Compare(left, operators, rest):
                sides = [left, *rest]
                is_equality = all(isinstance(each, ast.Eq | ast.Is) for each in operators)
                if is_equality and any(map(self._is_fixed, sides)):
                    self._fixed.update(map(ast.unparse, sides))
                if isinstance(operators[0], ast.Is) and self._is_fixed(rest[0]):
                    self._typed.add(ast.unparse(left))
            case ast.Call(ast.Attribute(_, "is_tensor"), [subject]):
                self._typed.add(ast.unparse(subject))
            case ast.Call(ast.Name("isinstance"), [subject, ast.Name("int" | "float")]):
                self._typed.add(ast.unparse(subject))
        if not any(isinstance(node, ast.BoolOp | ast.IfExp) for node in ast.walk(fact)):
            owners = (ast.unparse(n.value) for n in ast.walk(fact) if isinstance(n, ast.Attribute))
            self._typed.update(e for e in owners if isinstance(self.example.value(e), Tensor))

    def has_keys(self, table: ast.expr) -> bool:
        """Whether a dictionary has just the keys that it has in the example."""
        return f"set({ast.unparse(table)})" in self._fixed

    def _is_typed(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Constant) or ast.unparse(node) in self._typed

    def _is_fixed(self, node: ast.expr) -> bool:
        """Whether it has one value on all the calls."""
        if ast.unparse(node) in self._fixed:
            return True
        match node:
            case ast.Constant() | ast.Attribute(ast.Name("torch")):
                return True
            case ast.Compare(subject, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return self._is_typed(subject) or self._is_fixed(subject)
            case ast.Call(ast.Name("isinstance") | ast.Attribute(_, "is_tensor"), [subject, *_]):
                return self._is_typed(subject)
            case ast.Compare(ast.Constant(), [ast.In() | ast.NotIn()], [ast.Name() as table]):
                return self.has_keys(table)
            case ast.Call(ast.Name() | ast.Attribute(ast.Name("triton")), given):
                return all(map(self._is_fixed, given))
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Tuple() | ast.List() | ast.Set():
                parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
                return all(map(self._is_fixed, parts))
        return False

    def truth(self, test: ast.expr) -> bool | None:
        """None if it may be either."""
        test, same = conditions.positive(test)
        truth = self._facts.get(text := ast.unparse(test))
        if truth is None and isinstance(test, ast.BoolOp):
            decisive = isinstance(test.op, ast.Or)
            truths = set(map(self.truth, test.values))
            if decisive in truths or None not in truths:
                truth = decisive if decisive in truths else not decisive
        elif truth is None and self._is_fixed(test):
            value = self.example.value(text)
            truth = None if value is UNKNOWN else bool(value)
        return None if truth is None else truth == same

    def count(self, pack: ast.expr) -> int | None:
        """How many items a tuple has."""
        length = f"len({ast.unparse(pack)})"
        return self.example.value(length) if length in self._fixed else None
