"""What the source says of an operation's arguments: their defaults, and the values it names."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module, defaults, mentioned, parameters
from xeforge._analysis.syntax import closure, unpack
from xeforge._core.calls import Operation

BOUNDARIES = re.compile(r"cu_|indptr")
"""The usual names of offsets that cut a dimension into pieces."""
_WRAPPERS = ("int", "float", "bool", "str", "constexpr", "abs")
_METHODS = ("lower", "upper", "strip", "to", "item")
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_INFINITY = ("float('inf')", "math.inf")
_UNKNOWN = object()


def name_of(path: str) -> str:
    """The last name in a path such as `ctx.window[0]`."""
    return str(re.findall(r"[^\W\d]\w*", path)[-1])


def _name(node: ast.AST | None) -> str:
    """The variable, attribute or key that an expression reads and hands on unchanged."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
        case ast.Subscript(value):
            return _name(value)
        case ast.Call(ast.Attribute(_, "get" | "pop"), [ast.Constant(str(name)), *_]):
            return name
        case ast.Call(ast.Attribute(value, method)) if method in _METHODS:
            return _name(value)
        case ast.Call(function, [value]) if _name(function) in _WRAPPERS:
            return _name(value)
    return ""


def _operands(node: ast.AST) -> set[str]:
    """The names whose values go into an expression, other than as a divisor or an address."""
    match node:
        case ast.BinOp(dividend, ast.FloorDiv() | ast.Mod()):
            return _operands(dividend)
        case ast.Call(function, [dividend, _]) if _name(function) == "cdiv":
            return _operands(dividend)
        case ast.Call(function) if _name(function) == "load":
            return set()
    own = {_name(node)} - {""}
    return own.union(*map(_operands, ast.iter_child_nodes(node)))


class SourceFacts:
    """The values that an operation's source names for each argument, and how it uses them.

    Names are followed through assignments and calls, from a launcher into its kernels. Scopes are
    ignored, since a value that is named for no reason costs only one run of the original.
    """

    def __init__(self, module: Module, operation: Operation) -> None:
        self.module = module
        self._top = flow_of(module, module.tree)
        entry = operation.entry
        self._launcher = module.functions.get(entry.function) if entry.site is None else None
        roots = [entry.function, *module.named(operation.kernels), *operation.helpers]
        self.functions = module.reachable(roots)
        self.sees_all = entry.function in module.functions and all(
            module.named([name]) for name in operation.kernels
        )
        """Whether the launcher and the kernels are all in the module."""
        self.words = {word for function in self.functions for word in mentioned(function)}
        self._nodes = [node for function in self.functions for node in ast.walk(function)]
        self._same: dict[str, set[str]] = defaultdict(set)
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._inspected: set[str] = set()
        self._compared: set[str] = set()
        self._divisors: set[str] = set()
        self._tested: set[str] = set()
        self._sources: dict[str, set[str]] = defaultdict(set)
        """The names that each is computed from."""
        self._extents: set[str] = set()
        """The names in grids, and in the bounds of the kernels' loops."""
        self._ordered: set[str] = set()
        """The names on either side of a kernel's `<` and the like."""
        self.marks: list[int] = []
        """The integers that kernels compare with what they load, such as a padding index."""
        for function in self.functions:
            for name, default in defaults(function).items():
                self._values[name] += self._constants(default)
            for node in ast.walk(function):
                self._note_flow(node)
                self._note_values(node)
                self._note_bounds(node, is_jitted=function in module.jitted)
                if function in module.jitted and isinstance(node, ast.Compare):
                    self._note_mark(function, node)

    def constant(self, node: ast.expr | None) -> Any:
        """The value of a literal, of arithmetic on literals, or of a global that is either."""
        match node and self._top.resolve(node):
            case ast.Constant(value):
                return value
            case ast.Call(function, [inner]) if _name(function) == "constexpr":
                return self.constant(inner)
            case ast.UnaryOp(ast.USub(), inner) if type(n := self.constant(inner)) in (int, float):
                return -n
            case ast.BinOp(ast.Constant(int(a)), op, ast.Constant(int(b))) if 0 <= b < 1 << 32:
                if isinstance(op, ast.Mult):
                    return a * b
                if b < 64 and isinstance(op, ast.LShift | ast.Pow):
                    return a << b if isinstance(op, ast.LShift) else a**b
        return _UNKNOWN

    def _constants(self, node: ast.expr) -> list[Any]:
        """Those of a container too, or its keys."""
        resolved = self._top.resolve(node)
        items = getattr(resolved, "elts", None) or getattr(resolved, "keys", None) or [resolved]
        return [value for item in items if (value := self.constant(item)) is not _UNKNOWN]

    def _join(self, first: str, second: str) -> None:
        if first and second:
            self._same[first].add(second)

    def _note_flow(self, node: ast.AST) -> None:
        match node:
            case ast.Assign([target], value):
                for name, source, position in unpack(target, value):
                    self._join(_name(source if position is None else None), name.id)
                self._join(_name(value), _name(target))
            case ast.Call(function, arguments, keywords):
                callee = self.module.named([_name(function)])
                own = parameters(self.module.functions[callee[0]]) if callee else []
                for parameter, argument in zip(own, arguments, strict=False):
                    self._join(_name(argument), parameter.arg)
                for keyword in keywords:
                    self._join(_name(keyword.value), keyword.arg or "")
                if re.search("isinstance|type|pair|triple|tuple", _name(function)) and arguments:
                    self._inspected.add(_name(arguments[0]))

    def _note_values(self, node: ast.AST) -> None:
        match node:
            case ast.Compare(left, operators, rest):
                for op, one, other in zip(operators, [left, *rest], rest, strict=False):
                    self._note_comparison(op, one, other)
                    self._note_comparison(op, other, one)
            case ast.Subscript(ast.Name() as table, key):
                if isinstance(self._top.resolve(table), ast.Dict):
                    self._values[_name(key)] += self._constants(table)
            case ast.Subscript(ast.Dict() as table, key):
                self._values[_name(key)] += self._constants(table)
            case ast.BinOp(_, ast.FloorDiv(), divisor):
                self._divisors.add(_name(divisor))
            case ast.Match(subject, cases):
                for pattern in (inner for case in cases for inner in ast.walk(case.pattern)):
                    if isinstance(pattern, ast.MatchValue):
                        self._values[_name(subject)] += self._constants(pattern.value)
            case ast.BoolOp(_, [tested, *_]) | ast.UnaryOp(ast.Not(), tested):
                self._tested.add(_name(tested))
            case ast.If(tested) | ast.IfExp(tested):
                self._tested.add(_name(tested))
            case ast.arg(name, ast.Subscript(kind, choices)) if _name(kind) == "Literal":
                self._values[name] += self._constants(choices)

    def _note_bounds(self, node: ast.AST, *, is_jitted: bool) -> None:
        match node:
            case ast.Assign([target], value):
                for name, source, _ in unpack(target, value):
                    self._sources[name.id] |= _operands(source or value)
            case ast.FunctionDef(name, body=body) if not is_jitted:
                returned = (each.value for each in body if isinstance(each, ast.Return))
                self._sources[name].update(*map(_operands, filter(None, returned)))
            case ast.Call(ast.Subscript(_, grid)) if not is_jitted:
                self._extents |= _operands(grid)
            case ast.For(_, ast.Call(_, limits)) if is_jitted:
                self._extents.update(*map(_operands, limits[:2]))
            case ast.Compare(left, [operator], [right]) if is_jitted:
                if isinstance(operator, _ORDERS):
                    self._ordered |= _operands(left) | _operands(right)

    def _note_comparison(self, op: ast.cmpop, subject: ast.expr, bound: ast.expr) -> None:
        values = self._constants(bound)
        if isinstance(op, _ORDERS):
            values += [value + step for value in values if type(value) is int for step in (1, -1)]
            values += [value * 1.25 for value in values if type(value) is float]
        self._values[_name(subject)] += values

    def _note_mark(self, kernel: ast.FunctionDef, comparison: ast.Compare) -> None:
        flow = flow_of(self.module, kernel)
        sides = [comparison.left, *comparison.comparators]
        if any(self.module.builtin(node) == "load" for node in flow.behind(comparison)):
            self._compared.update(map(_name, sides))
            bounds = [value for side in sides for value in self._constants(side)]
            below = isinstance(comparison.ops[0], _ORDERS)
            self.marks += [n - 1 if below else n for n in bounds if type(n) is int]

    def names_of(self, path: str) -> list[str]:
        """An argument's own name, and those that it is handed on under."""
        return closure([name_of(path)], lambda name: sorted(self._same[name]))

    def named_values(self, path: str) -> list[Any]:
        """What an argument is compared with, looked up in, or given as a default."""
        names = self.names_of(path)
        falsy = [] if self._tested.isdisjoint(names) else [0]
        return [value for name in names for value in self._values[name]] + falsy

    def looks_for_nan(self) -> bool:
        def does(test: ast.Compare) -> bool:
            left, right = ast.unparse(test.left), ast.unparse(test.comparators[0])
            return left == right or (isinstance(test.ops[0], ast.Lt) and right in _INFINITY)

        tests = (node for node in self._nodes if isinstance(node, ast.Compare))
        is_named = not self.words.isdisjoint(("isnan", "nan_to_num", "isfinite"))
        return is_named or any(map(does, tests))

    def has_spellings(self, path: str) -> bool:
        """Whether the code asks for an argument's type, as it does to take an int or a tuple."""
        return not self._inspected.isdisjoint(self.names_of(path))

    def is_divisor(self, path: str) -> bool:
        return not self._divisors.isdisjoint(self.names_of(path))

    def _reaches(self, path: str, uses: set[str]) -> bool:
        handed: dict[str, set[str]] = defaultdict(set)
        for name, others in self._same.items():
            for other in others:
                handed[other].add(name)
        behind = closure(sorted(uses), lambda name: sorted(self._sources[name] | handed[name]))
        return name_of(path) in behind

    def is_count(self, path: str) -> bool:
        """Whether a grid or a kernel's loop may cover it."""
        return self._reaches(path, self._extents)

    def is_threshold(self, path: str) -> bool:
        """Whether a kernel orders values against it, and it is no count."""
        return self._reaches(path, self._ordered) and not self.is_count(path)

    def is_compared_with_data(self, path: str) -> bool:
        return not self._compared.isdisjoint(self.names_of(path))

    def may_read(self, path: str) -> bool:
        """False for an object's attribute that the code never mentions."""
        attributes = re.findall(r"\.(\w+)", path)
        if "__class__" in attributes:
            return False
        return not attributes or not self.sees_all or attributes[-1] in self.words

    def defaults(self) -> dict[str, Any]:
        """Of the launcher's parameters, where they are constants or tuples of those."""
        given = defaults(self._launcher) if self._launcher else {}
        values = {name: self.constant(node) for name, node in given.items()}
        for name, node in given.items():
            if isinstance(node, ast.Tuple) and len(own := self._constants(node)) == len(node.elts):
                values[name] = tuple(own)
        return {name: value for name, value in values.items() if value is not _UNKNOWN}

    def packs(self) -> tuple[str, str]:
        """The names of the launcher's `*args` and `**kwargs`, where it has them."""
        own = self._launcher.args if self._launcher else None
        return getattr(own and own.vararg, "arg", ""), getattr(own and own.kwarg, "arg", "")

    def keywords(self, tables: Collection[str]) -> dict[str, Any]:
        """By path, what the launcher looks for in these and its `**kwargs`, with its default."""
        found: dict[str, Any] = {}
        for node in ast.walk(self._launcher) if self._launcher else ():
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name(owner), "get" | "pop"), [ast.Constant(key), *rest]
                ):
                    default = self.constant(rest[0]) if rest else None
                case ast.Compare(ast.Constant(key), [ast.In()], [ast.Name(owner)]):
                    default = None
                case _:
                    continue
            if owner in (*tables, self.packs()[1]) and str(key).isidentifier():
                found.setdefault(f"{owner}[{key!r}]", None if default is _UNKNOWN else default)
        return found

    def annotation(self, name: str) -> str:
        own = parameters(self._launcher) if self._launcher else []
        return next((ast.unparse(p.annotation) for p in own if p.arg == name and p.annotation), "")

    def members(self, enum: str) -> list[str]:
        """Of an enum that the file defines."""
        classes = (n for n in ast.walk(self.module.tree) if isinstance(n, ast.ClassDef))
        bodies = (statement for each in classes if each.name == enum for statement in each.body)
        return [_name(each.targets[0]) for each in bodies if isinstance(each, ast.Assign)]

    @cached_property
    def kernel_code(self) -> set[str]:
        """The bodies of the kernels and their helpers, to tell whether an edit has changed any."""
        kernels = (function for function in self.functions if function in self.module.jitted)
        return {"".join(map(ast.dump, kernel.body)) for kernel in kernels}

    def kernel_bounds(self) -> Iterator[int]:
        """The integers in the conditions of the kernels' branches."""
        kernels = (function for function in self.functions if function in self.module.jitted)
        for node in (node for kernel in kernels for node in ast.walk(kernel)):
            if isinstance(node, ast.If | ast.IfExp):
                parts = (part for part in ast.walk(node.test) if isinstance(part, ast.expr))
                yield from (n for part in parts if type(n := self.constant(part)) is int)

    def mentions(self, pattern: str) -> bool:
        """Whether a name in the code matches. Code that is not at hand may have any name."""
        return not self.sees_all or any(re.search(pattern, word) for word in self.words)

    def selects(self) -> bool:
        """Whether it takes a maximum, a minimum or an exponential of data, as masks rely on."""
        # Python's own `min` and `max` work on indices and sizes.
        called = (n.func for n in self._nodes if isinstance(n, ast.Call))
        names = (_name(f) for f in called if getattr(f, "id", "") not in ("min", "max"))
        return not self.sees_all or any(re.search("max|min|exp(?!and)|sort|topk", n) for n in names)

    def has_float_arithmetic(self) -> bool:
        return self.mentions(r"float|half|exp|log|sqrt|sigmoid|dot|tanh|erf|sin|cos|rand") or any(
            isinstance(node, ast.Div)
            or (isinstance(node, ast.Assign) and ast.unparse(node.value) == "0.0")
            or (type(value := getattr(node, "value", 0)) is float and value)
            for node in self._nodes
        )
