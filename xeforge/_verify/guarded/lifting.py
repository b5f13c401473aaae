"""Writes a condition of a helper or a kernel in terms of the launcher's own arguments."""

from __future__ import annotations

import ast
import contextlib
import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from xeforge._analysis.flow import Flow, Value, flow_of
from xeforge._analysis.index import (
    Module,
    Scope,
    Site,
    bound,
    bound_by,
    defaults,
    loaded,
    own_nodes,
    parameters,
)
from xeforge._analysis.language import allocation
from xeforge._analysis.syntax import expression, has_starred, keywords, unpack
from xeforge._verify.guarded import conditions
from xeforge._verify.guarded.attributes import KEPT_BY_A_COPY, item, made_like, respelled
from xeforge._verify.guarded.guarantee import Guarantee

_DEEPEST = 40
_BLANK = ast.Starred(ast.Constant(...), ast.Load())
"""Stands for a part of a test that may be either true or false."""


class _Opaque(Exception):
    """The arguments alone do not plainly give the value."""


def _without_copies(test: ast.expr) -> ast.expr:
    """A tensor is its own `contiguous()`, if it is contiguous."""
    needed: list[ast.expr] = []

    class Uncopier(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            match self.generic_visit(node):
                case ast.Call(ast.Attribute(tensor, "contiguous"), [], []):
                    needed.append(ast.Call(ast.Attribute(tensor, "is_contiguous"), [], []))
                    return tensor
            return node

    plain = Uncopier().visit(copy.deepcopy(test))
    return ast.BoolOp(ast.And(), [*needed, plain]) if needed else test


def _unpacked(target: ast.expr, value: ast.expr) -> dict[str, ast.expr]:
    """The names that get a whole expression, and not one item of it."""
    return {name.id: own for name, own, at in unpack(target, value) if own and at is None}


def sufficient(test: ast.expr) -> ast.expr:
    """A test that implies a lifted one, and has none of its blanks if that can be."""
    if not isinstance(test, ast.BoolOp):
        return _without_copies(test)
    parts = [sufficient(each) for each in test.values]
    if isinstance(test.op, ast.Or):
        parts = [each for each in parts if _BLANK not in ast.walk(each)] or parts
    return ast.BoolOp(test.op, parts) if len(parts) > 1 else parts[0]


def _whole_pack(name: str, function: ast.FunctionDef, call: ast.Call) -> ast.expr:
    """What fills `*args` or `**kwargs`, if the call hands on a tuple or a dictionary as it is."""
    count = len(function.args.posonlyargs) + len(function.args.args)
    if len(call.args) < count or has_starred(call.args[:count]):
        raise _Opaque
    match getattr(function.args.vararg, "arg", "") == name, call.args[count:], call.keywords:
        case (True, [ast.Starred(pack)], _) | (False, _, [ast.keyword(None, pack)]):
            return pack
    raise _Opaque


@dataclass
class Lifter:
    """Follows names back to the launcher's parameters, through the calls in `functions`."""

    module: Module
    launcher: ast.FunctionDef
    functions: Collection[ast.AST]
    known: Guarantee
    _items: dict[ast.AST, ast.expr] = field(default_factory=dict)
    """While a `for x in (a, b)` is unrolled: what each use of `x` stands for."""

    def lifted(self, node: ast.expr) -> ast.expr | None:
        """None if it depends on anything else. Parts that do are kept, as `...`, in a `BoolOp`."""
        scope = self.module.function_of(node)
        try:
            return self._lift(node, scope, 0) if scope else None
        except _Opaque:
            return None

    def _lift(self, node: ast.expr, scope: Scope, depth: int) -> ast.expr:
        def lift(part: ast.expr) -> ast.expr:
            return self._lift(part, scope, depth + 1)

        if depth > _DEEPEST or isinstance(node, ast.Lambda) or hasattr(node, "generators"):
            raise _Opaque
        match node := self._items.get(node, node):
            case ast.Attribute(tensor, name) if name in KEPT_BY_A_COPY:
                return respelled(ast.Attribute(self._source(tensor, name, scope, depth), name))
            case ast.Call(ast.Attribute(tensor, "is_contiguous"), [], []):
                return self._is_contiguous(tensor, scope, depth + 1)
            case ast.Call(
                ast.Name("all"), [ast.GeneratorExp(test, [loop]) | ast.ListComp(test, [loop])]
            ):
                return self._unrolled(test, loop, scope, depth)
            case ast.Name():
                flow = flow_of(self.module, scope)
                return self._value(flow.of.get(node), flow, depth + 1)
            case ast.IfExp(test, body, orelse):
                truth = self.known.truth(test := lift(test))
                if truth is None:
                    return ast.IfExp(test, lift(body), lift(orelse))
                return lift(body if truth else orelse)
            case ast.BoolOp(op, values):
                return ast.BoolOp(op, [self._or_blank(each, scope, depth) for each in values])
            case ast.Call(function, [inner]) if self.module.dotted(function).endswith("constexpr"):
                return lift(inner)
            case ast.Call(ast.Attribute(table, "get"), [ast.Constant(str(key)), *others], []):
                if self.known.has_keys(table := lift(table)):
                    if key in self.known.example.value(ast.unparse(table)):
                        return item(table, key)
                    return lift(others[0]) if others else ast.Constant(None)
        found = copy.copy(node)
        for name, part in ast.iter_fields(node):
            if isinstance(part, ast.expr):
                setattr(found, name, lift(part))
            elif isinstance(part, list):
                setattr(found, name, [lift(p) if isinstance(p, ast.expr) else p for p in part])
        return respelled(found)

    def _source(self, tensor: ast.expr, name: str, scope: Scope, depth: int) -> ast.expr:
        """Lifts a tensor of which only the attribute `name` matters."""
        if depth > _DEEPEST:
            raise _Opaque
        tensor = self._items.get(tensor, tensor)
        if earlier := made_like(self.module, tensor, name):
            return self._source(earlier, name, scope, depth + 1)
        flow = flow_of(self.module, scope)
        if isinstance(tensor, ast.Name) and tensor in flow.of:
            return self._source_of(flow.of[tensor], name, flow, depth + 1)
        return self._lift(tensor, scope, depth + 1)

    def _is_contiguous(self, tensor: ast.expr, scope: Scope, depth: int) -> ast.expr:
        """A reshape, or a new tensor like another, is if its source is, and perhaps otherwise."""
        tensor = self._items.get(tensor, tensor)
        value = flow_of(self.module, scope).of.get(tensor) if isinstance(tensor, ast.Name) else None
        if depth > _DEEPEST:
            raise _Opaque
        if value and value.expression is not None:
            return self._is_contiguous(value.expression, scope, depth + 1)
        kind = allocation(self.module, tensor)
        match tensor:
            case ast.Call(ast.Attribute(_, "contiguous"), [], []):
                return ast.Constant(True)
            case ast.Call() if "memory_format" in keywords(tensor) or kind == "empty_strided":
                raise _Opaque
            case ast.Call(_, [source, *_]) if kind.endswith("_like"):
                pass
            case ast.Call() if kind:
                return ast.Constant(True)
            case ast.Call(ast.Attribute(source, "reshape" | "view" | "flatten")):
                pass
            case _:
                lifted = self._lift(tensor, scope, depth)
                return ast.Call(ast.Attribute(lifted, "is_contiguous"), [], [])
        return ast.BoolOp(ast.Or(), [self._is_contiguous(source, scope, depth + 1), _BLANK])

    def _source_of(self, value: Value, name: str, flow: Flow, depth: int) -> ast.expr:
        if value.expression is not None:
            return self._source(value.expression, name, flow.scope, depth)
        if isinstance(value.statement, ast.If) and value.merged:
            with contextlib.suppress(_Opaque):
                arms = [self._source_of(each, name, flow, depth + 1) for each in value.merged]
                if len(set(map(ast.unparse, arms))) == 1:
                    return arms[0]
        return self._value(value, flow, depth)

    def _unrolled(
        self, test: ast.expr, loop: ast.comprehension, scope: Scope, depth: int
    ) -> ast.expr:
        match loop:
            case ast.comprehension(ast.Name(name), ast.Tuple(items) | ast.List(items), []) if items:
                uses = [node for node in ast.walk(test) if getattr(node, "id", "") == name]
                parts = []
                for each in items:
                    self._items.update(dict.fromkeys(uses, each))
                    parts.append(self._lift(test, scope, depth + 1))
                return ast.BoolOp(ast.And(), parts) if len(parts) > 1 else parts[0]
        raise _Opaque

    def in_each_pass(self, node: ast.AST) -> list[Lifter]:
        """One for each pass of a loop over a literal tuple that holds the node, or else this."""
        for loop in self.module.enclosing(node):
            match loop:
                case ast.For(target, ast.Tuple(items) | ast.List(items), body, []) if items:
                    if has_starred(items) or bound_by(body) & bound(target):
                        break
                    names = [n for each in body for n in ast.walk(each) if isinstance(n, ast.Name)]
                    return [
                        replace(self, _items={n: given[n.id] for n in names if n.id in given})
                        for given in (_unpacked(target, each) for each in items)
                    ]
        return [self]

    def _or_blank(self, node: ast.expr, scope: Scope, depth: int) -> ast.expr:
        try:
            return self._lift(node, scope, depth + 1)
        except _Opaque:
            return _BLANK

    def _value(self, value: Value | None, flow: Flow, depth: int) -> ast.expr:
        if value is None or depth > _DEEPEST:
            raise _Opaque
        if value.expression is not None:
            return self._lift(value.expression, flow.scope, depth)
        if isinstance(value.statement, ast.If) and value.merged:
            if len(value.merged) == 1:
                return self._value(value.merged[0], flow, depth + 1)
            test = self._lift(value.statement.test, flow.scope, depth)
            if (truth := self.known.truth(test)) is None:
                raise _Opaque
            return self._value(value.merged[0 if truth else 1], flow, depth + 1)
        if value.statement is None:
            return self._outer(value.name, flow.scope, depth)
        binding = None if value.merged else flow.binding_of(value)
        if not binding or binding.source is None or binding.position is None:
            raise _Opaque
        if any(isinstance(node, ast.Starred) for node in ast.walk(binding.statement)):
            raise _Opaque
        return item(self._lift(binding.source, flow.scope, depth), binding.position)

    def _outer(self, name: str, scope: Scope, depth: int) -> ast.expr:
        """A parameter, or a global."""
        module = self.module
        if isinstance(scope, ast.FunctionDef):
            if name in {each.arg for each in ast.walk(scope.args) if isinstance(each, ast.arg)}:
                is_own = scope is self.launcher
                return expression(name) if is_own else self._passed(name, scope, depth)
            if module.function_of(scope):
                raise _Opaque
        top = flow_of(module, module.tree)
        if module.imports.get(name, "").partition(".")[0] in ("torch", "triton"):
            return expression(module.imports[name])
        if name in conditions.BUILTINS and name not in top.bindings:
            return expression(name)
        is_shared = any(name in n.names for n in module.parents if isinstance(n, ast.Global))
        binding = top.only(name)
        if is_shared or not binding or binding.value is None:
            raise _Opaque
        return self._lift(binding.value, module.tree, depth + 1)

    def uses(self, function: ast.FunctionDef) -> Iterator[ast.AST]:
        """Each mention of a function, or of a tuned object that is made of it."""
        wrappers = self.module.wrappers.items()
        names = {function.name, *(n for n, k in wrappers if ast.unparse(k) == function.name)}
        for node in (node for each in self.functions for node in ast.walk(each)):
            if getattr(node, "id", getattr(node, "attr", "")) in names:
                yield node

    def _passed(self, name: str, function: ast.FunctionDef, depth: int) -> ast.expr:
        """What a parameter is given, if all its callers give it the same."""
        module = self.module
        found = []
        sites = [s for s in module.sites if s.kernel == function.name and s.scope in self.functions]
        for site in sites:
            found.append(self._launched_with(name, function, site, depth))
        for use in () if sites else self.uses(function):
            call, caller = module.parents[use], module.function_of(use)
            is_called = isinstance(use, ast.Name) and getattr(call, "func", None) is use
            if not (is_called and caller and isinstance(call, ast.Call)):
                raise _Opaque
            found.append(self._argument(name, function, call, caller, depth))
        if len(set(map(ast.unparse, found))) != 1:
            raise _Opaque
        return found[0]

    def _launched_with(
        self, name: str, kernel: ast.FunctionDef, site: Site, depth: int
    ) -> ast.expr:
        if kernel.name in self.module.called_by_kernels:
            raise _Opaque
        for call in self.module.decorators(kernel, "triton.heuristics"):
            for table in (node for node in own_nodes(call) if isinstance(node, ast.Dict)):
                for key, rule in zip(table.keys, table.values, strict=True):
                    if getattr(key, "value", None) == name:
                        return self._heuristic(rule, kernel, site, depth)
        is_tuned = len(kernel.decorator_list) > 1 or ast.unparse(site.launched) != kernel.name
        if is_tuned and name not in self.module.arguments(site):
            raise _Opaque
        return self._argument(name, kernel, site.call, site.scope, depth)

    def _heuristic(
        self, rule: ast.expr, kernel: ast.FunctionDef, site: Site, depth: int
    ) -> ast.expr:
        """Of `lambda args: args["bias"] is not None`, and the like."""
        match rule:
            case ast.Lambda(_, ast.Compare(ast.Subscript(_, key), ops, [ast.Constant() as other])):
                if isinstance(name := getattr(key, "value", None), str) and depth < _DEEPEST:
                    given = self._launched_with(name, kernel, site, depth + 1)
                    return ast.Compare(given, ops, [other])
        raise _Opaque

    def bound(self, function: ast.FunctionDef, call: ast.Call) -> dict[str, ast.expr]:
        """By parameter, what a call in the launcher gives a function, as far as that is plain."""
        found = {}
        for name in (each.arg for each in parameters(function)):
            try:
                found[name] = self._argument(name, function, call, self.launcher, 0)
            except _Opaque:
                continue
        return found

    def _argument(
        self, name: str, function: ast.FunctionDef, call: ast.Call, caller: Scope, depth: int
    ) -> ast.expr:
        def lift(node: ast.expr) -> ast.expr:
            return self._lift(node, caller, depth + 1)

        if name in keywords(call):
            return lift(keywords(call)[name])
        names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        if name not in {each.arg for each in parameters(function)}:
            return lift(_whole_pack(name, function, call))
        position = names.index(name) if name in names else None
        for node in call.args if position is not None else ():
            assert position is not None
            if not isinstance(node, ast.Starred):
                if position == 0:
                    return lift(node)
                position -= 1
            elif (count := self.known.count(pack := lift(node.value))) is None:
                raise _Opaque
            elif position < count:
                return item(pack, position)
            else:
                position -= count
        for table in (lift(each.value) for each in call.keywords if each.arg is None):
            if not self.known.has_keys(table):
                raise _Opaque
            if name in self.known.example.value(ast.unparse(table)):
                return item(table, name)
        if name not in defaults(function):
            raise _Opaque
        if not conditions.is_plain(default := defaults(function)[name]) or loaded(default):
            raise _Opaque
        return default

    def way_to(self, node: ast.AST) -> Iterator[ast.expr | None]:
        """What holds wherever the node runs, within its function. None stands for anything."""
        function = self.module.function_of(node)
        outer = list(self.module.enclosing(node))
        for child, parent in zip([node, *outer], outer, strict=False):
            if parent is function:
                return
            if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
                body = parent.body if isinstance(parent.body, list) else [parent.body]
                test = self.lifted(parent.test)
                yield test and (test if child in body else conditions.negated(test))

    def never_runs(self, node: ast.AST, depth: int = 0) -> bool:
        """Whether no call that passes the guard can reach the node."""
        if any(test and self.known.truth(test) is False for test in self.way_to(node)):
            return True
        function = self.module.function_of(node)
        if function is None or function is self.launcher or depth > _DEEPEST:
            return False
        uses = list(self.uses(function))
        return bool(uses) and all(self.never_runs(use, depth + 1) for use in uses)
