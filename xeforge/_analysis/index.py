"""Finds the kernels, launches and functions of a module, without importing it."""

from __future__ import annotations

import ast
import builtins
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import dropwhile, takewhile

from xeforge._analysis.files import parse, split_lines
from xeforge._analysis.syntax import calls_in, closure, covers, first_line, keywords, unpack
from xeforge._core.decoration import DECORATOR

Scope = ast.Module | ast.FunctionDef
_NESTED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OTHER_JITS = ("numba", "jax", "torch", "cupy", "cutlass", "cute", "tilelang")
_PASSED_ON = {"tl": "triton.language", "triton": "triton"}
"""Projects that can do without Triton import these through a module of their own."""


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a scope in source order, with nested definitions but not what is inside them."""
    body = scope.body if isinstance(scope, (ast.Module, *_NESTED)) else None
    for child in body or ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _NESTED):
            yield from own_nodes(child)


def loaded(node: ast.AST) -> set[str]:
    """The names that `node` reads from the scope around it."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        body = node.body if isinstance(node.body, list) else [node.body]
        local = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        shared = {n for s in ast.walk(node) if isinstance(s, ast.Global) for n in s.names}
        inner = loaded_by(body) - ((local | bound_by(body)) - shared)
        return inner | loaded(node.args) | loaded_by(getattr(node, "decorator_list", []))
    names = loaded_by(ast.iter_child_nodes(node))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    return names - bound_by(getattr(node, "generators", []))


def loaded_by(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in loaded(node)}


def bound(node: ast.AST) -> set[str]:
    """The names that `node` binds in the scope around it."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Load) else {node.id}
    if isinstance(node, _NESTED):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Lambda) or hasattr(node, "generators"):
        return set()
    return bound_by(ast.iter_child_nodes(node))


def bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in bound(node)}


def mentioned(node: ast.AST) -> set[str]:
    """The names and attribute names that it reads, since `f` and `self.f` may be one function."""
    return loaded(node) | {n.attr for n in ast.walk(node) if isinstance(n, ast.Attribute)}


def signature(function: ast.FunctionDef) -> list[tuple[str, str]]:
    """Each parameter with its default, for comparing."""
    given = {name: ast.dump(value) for name, value in defaults(function).items()}
    starred = filter(None, (function.args.vararg, function.args.kwarg))
    return [(p.arg, given.get(p.arg, "")) for p in (*parameters(function), *starred)]


def dotted_path(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute) and (owner := dotted_path(node.value)):
        return [*owner, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__name__" in loaded(node.test)


def parameters(function: ast.FunctionDef) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def defaults(function: ast.FunctionDef) -> dict[str, ast.expr]:
    args = function.args
    pairs = [
        *zip(reversed(args.posonlyargs + args.args), reversed(args.defaults), strict=False),
        *zip(args.kwonlyargs, args.kw_defaults, strict=True),
    ]
    return {arg.arg: value for arg, value in pairs if value is not None}


def is_constexpr(node: ast.AST) -> bool:
    """Whether a parameter or an assignment is annotated as a `tl.constexpr`."""
    annotation = getattr(node, "annotation", None)
    return annotation is not None and "constexpr" in ast.unparse(annotation)


def constexprs(kernel: ast.FunctionDef) -> list[str]:
    return [parameter.arg for parameter in parameters(kernel) if is_constexpr(parameter)]


def arguments_of(call: ast.Call, function: ast.FunctionDef) -> dict[str, ast.expr]:
    """What a call passes, by parameter. It is right only if the call has no `*sequence`."""
    names = (parameter.arg for parameter in parameters(function))
    return dict(zip(names, call.args, strict=False)) | keywords(call)


def _unwrapped(target: ast.expr) -> ast.expr:
    return target.args[0] if isinstance(target, ast.Call) and target.args else target


def _assigned(nodes: Iterable[ast.AST]) -> dict[str, list[ast.expr]]:
    """The values that plain assignments give each name."""
    found: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            for name, value, position in unpack(node.targets[0], node.value):
                if value and position is None:
                    found.setdefault(name.id, []).append(value)
    return found


@dataclass(frozen=True)
class Site:
    """An expression of the form `kernel[grid](...)`."""

    function: str
    position: int
    """Among the sites of its function."""
    scope: Scope
    call: ast.Call
    target: ast.expr
    grid: ast.expr
    kernel: str
    """The name of what it launches, under any autotuner that is made apart from the kernel."""

    @property
    def launched(self) -> ast.expr:
        """The target, or the kernel in `wrap_triton(kernel)[grid]`."""
        return _unwrapped(self.target)

    def covers(self, line: int) -> bool:
        return covers(self.call, [line])


class Module:
    """The index of one source file: its functions, imports, kernels and launch sites."""

    def __init__(self, text: str, path: str = "<source>") -> None:
        self.text = text
        self.lines = split_lines(text)
        self.tree = parse(text, path)
        self.functions: dict[str, ast.FunctionDef] = {}
        """By qualified name. Of several with one name, the last."""
        self.definitions: list[tuple[str, ast.FunctionDef]] = []
        self._collect(self.tree, "")
        self._mentioned = cache(mentioned)

    def _collect(self, scope: ast.AST, prefix: str) -> None:
        for node in own_nodes(scope):
            if isinstance(node, ast.FunctionDef):
                self.functions[prefix + node.name] = node
                self.definitions.append((prefix + node.name, node))
                self._collect(node, f"{prefix}{node.name}.<locals>.")
            elif isinstance(node, ast.ClassDef):
                self._collect(node, f"{prefix}{node.name}.")

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def statement(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        return node

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node's ancestors, innermost first."""
        while node in self.parents:
            yield (node := self.parents[node])

    def function_of(self, node: ast.AST) -> ast.FunctionDef | None:
        return next((n for n in self.enclosing(node) if isinstance(n, ast.FunctionDef)), None)

    def top_level(self, node: ast.AST) -> ast.stmt:
        """The module's own statement that holds the node."""
        return self.statement([node, *self.enclosing(node)][-2])

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """The list of statements that holds this one."""
        fields = ast.iter_fields(self.parents[statement])
        return next(each for _, each in fields if isinstance(each, list) and statement in each)

    def first_comment(self, statement: ast.stmt) -> int:
        """The line at which the comments just above it start. Deeper ones end the block before."""
        line = first_line(statement)
        while line > 1 and self.lines[line - 2][: statement.col_offset + 1].lstrip()[:1] == "#":
            line -= 1
        return line

    def is_alone(self, statement: ast.stmt) -> bool:
        """Whether the statement has its first line to itself."""
        line = self.lines[statement.lineno - 1]
        return not line[: statement.col_offset].strip() and ";" not in line

    @cached_property
    def imports(self) -> dict[str, str]:
        """The dotted name behind each imported name, and each alias made of one."""
        names: dict[str, str] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    root = alias.name.partition(".")[0]
                    names[alias.asname or root] = alias.name if alias.asname else root
            elif isinstance(node, ast.ImportFrom):
                prefix = "." * node.level + (f"{node.module}." if node.module else "")
                names |= {
                    alias.asname or alias.name: _PASSED_ON.get(alias.name, prefix + alias.name)
                    for alias in node.names
                }
        for node in self.tree.body:
            match node:
                case ast.Assign([ast.Name(name)], ast.Attribute() as value):
                    root, _, rest = ast.unparse(value).partition(".")
                    if root in names:
                        names[name] = f"{names[root]}.{rest}"
        return names

    def dotted(self, node: ast.AST) -> str:
        """What an expression names, such as `triton.language.dot`, however it was imported."""
        if isinstance(node, ast.Name):
            return self.imports.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and (owner := self.dotted(node.value)):
            return f"{owner}.{node.attr}"
        return ""

    def builtin(self, node: ast.AST) -> str:
        """The short name of the function of Triton's or Python's that `node` calls, if it does."""
        name = self.dotted(node.func) if isinstance(node, ast.Call) else ""
        if name.startswith(("triton.", "math.")) or hasattr(builtins, name):
            return name.rpartition(".")[2]
        return ""

    @cached_property
    def _imported_at_top(self) -> set[str]:
        nodes = own_nodes(self.tree)
        return bound_by(n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom))

    def spell(self, dotted: str) -> str | None:
        """How this module can write a dotted name, if it imports it at its top level."""
        spellings = [
            name + dotted[len(meaning) :]
            for name, meaning in self.imports.items()
            if name in self._imported_at_top and f"{dotted}.".startswith(f"{meaning}.")
        ]
        return min(spellings, key=lambda text: text.count("."), default=None)

    def decorator_name(self, decorator: ast.expr) -> str:
        return self.dotted(decorator.func if isinstance(decorator, ast.Call) else decorator)

    def decorators(self, function: ast.FunctionDef, dotted: str) -> list[ast.Call]:
        """Those of a function's decorators that call `dotted`, such as `triton.autotune`."""
        calls = (each for each in function.decorator_list if isinstance(each, ast.Call))
        return [call for call in calls if self.decorator_name(call) == dotted]

    def own_decorators(self, kernel: ast.FunctionDef) -> list[ast.expr]:
        """The kernel's decorators, without the leading ones that must stay outermost."""
        outer = (DECORATOR, "staticmethod")
        return list(dropwhile(lambda d: self.decorator_name(d) in outer, kernel.decorator_list))

    def is_jit(self, decorator: ast.expr) -> bool:
        name = self.decorator_name(decorator)
        if not name.endswith("jit") or name.startswith(_OTHER_JITS):
            return False
        return "triton" in name or any("triton" in each for each in self.imports.values())

    @cached_property
    def jitted(self) -> list[ast.FunctionDef]:
        """Every function that Triton compiles: the kernels and their helpers."""
        wrapped = {
            ast.unparse(c.args[0]) for c in calls_in(self.tree) if c.args and self.is_jit(c.func)
        }
        return [
            node
            for _, node in self.definitions
            if node.name in wrapped or any(map(self.is_jit, node.decorator_list))
        ]

    @cached_property
    def kernels(self) -> dict[str, ast.FunctionDef]:
        return {node.name: node for node in self.jitted}

    @cached_property
    def mentions(self) -> Counter[str]:
        """How often each name or attribute is written."""
        return Counter(getattr(n, "id", None) or getattr(n, "attr", "") for n in self.parents)

    @cached_property
    def called_by_kernels(self) -> set[str]:
        return {name for function in self.jitted for name in loaded(function)} & set(self.kernels)

    @cached_property
    def _values(self) -> dict[str, list[ast.expr]]:
        return _assigned(self.parents)

    def _is_wrapper(self, node: ast.expr) -> bool:
        """Whether it is what `triton.autotune` or `triton.heuristics` returns."""
        values = self._values.get(node.id, [node]) if isinstance(node, ast.Name) else [node]
        names = {self.decorator_name(v) if isinstance(v, ast.Call) else "" for v in values}
        return names <= {"triton.autotune", "triton.heuristics"}

    def _wrapped(self, node: ast.expr) -> ast.expr:
        """The kernel's name in an expression such as `[tune(kernel.fn) for _ in range(2)]`."""
        match node:
            case ast.Call(wrapper, [inner]) if self._is_wrapper(wrapper):
                return self._wrapped(inner)
            case ast.ListComp(ast.Call() as inner):
                return self._wrapped(inner)
            case ast.Attribute(inner, "fn") if ast.unparse(inner) != "self":
                return self._wrapped(inner)
        return node

    @cached_property
    def wrappers(self) -> dict[str, ast.expr]:
        """Each name that is made from a kernel, as by `tune(kernel)`, with that kernel."""
        only = {name: values[0] for name, values in self._values.items() if len(values) == 1}
        inner = {name: self._wrapped(value) for name, value in only.items()}
        return {n: node for n, node in inner.items() if node is not only[n] and dotted_path(node)}

    def _kernel_of(self, node: ast.expr, local: dict[str, list[ast.expr]]) -> str:
        node = self._wrapped(node)
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) in self.wrappers:
            node = node.value
        if not isinstance(node, ast.Name):
            return str(getattr(node, "attr", ""))
        if node.id in self.wrappers:
            return dotted_path(self.wrappers[node.id])[-1]
        # A launcher may choose between a kernel and its tuned object.
        values = local.get(node.id, [])
        chosen = {self._kernel_of(value, local | {node.id: []}) for value in values}
        is_choice = len(values) > 1 or not loaded_by(values).isdisjoint(self.wrappers)
        return chosen.pop() if is_choice and len(chosen) == 1 and "" not in chosen else node.id

    @cached_property
    def sites(self) -> list[Site]:
        found = []
        scopes: list[tuple[str, Scope]] = [("", self.tree), *self.definitions]
        for name, scope in scopes:
            if scope in self.jitted:
                continue
            calls = [node for node in own_nodes(scope) if isinstance(node, ast.Call)]
            launches = [(call, call.func) for call in calls if isinstance(call.func, ast.Subscript)]
            for position, (call, func) in enumerate(launches):
                kernel = self._kernel_of(_unwrapped(func.value), _assigned(own_nodes(scope)))
                found.append(Site(name, position, scope, call, func.value, func.slice, kernel))
        return found

    def site(self, function: str, position: int | None) -> Site | None:
        own = (site for site in reversed(self.sites) if site.function == function)
        return next((site for site in own if site.position == position), None)

    def site_at(self, line: int) -> Site | None:
        return next((site for site in reversed(self.sites) if site.covers(line)), None)

    def arguments(self, site: Site) -> dict[str, ast.expr]:
        """A launch's arguments by name, as far as the source shows them."""
        kernel = self.kernels.get(site.kernel)
        names = [p.arg for p in parameters(kernel)] if kernel else []
        plain = takewhile(lambda node: not isinstance(node, ast.Starred), site.call.args)
        return dict(zip(names, plain, strict=False)) | keywords(site.call)

    def reaching(self, names: set[str]) -> dict[str, ast.FunctionDef]:
        """The plain functions that launch, or that mention one of `names`, at any remove."""
        plain = {n: node for n, node in self.functions.items() if node not in self.jitted}
        uses = {name: mentioned(node) for name, node in plain.items()}
        found = {site.function for site in self.sites} & set(plain)
        while True:
            # A class stands for its methods, as in `Function.apply`.
            known = names | {part for name in found for part in name.split(".")}
            fresh = {name for name in plain if name not in found and uses[name] & known}
            if not fresh:
                return {name: plain[name] for name in plain if name in found}
            found |= fresh

    def runs_at_top_level(self) -> bool:
        """Whether importing the module would call one of its own launchers."""
        top = ast.Module([s for s in self.tree.body if not is_main_block(s)], [])
        calls = (node for node in own_nodes(top) if isinstance(node, ast.Call))
        called = {getattr(call.func, "id", "") for call in calls}
        return not called.isdisjoint(self.reaching(set(self.kernels)))

    def named(self, names: Collection[str]) -> list[str]:
        """The qualified names of the functions that have one of these short names."""
        return [name for name, node in self.functions.items() if node.name in names]

    def reachable(self, roots: Iterable[str]) -> list[ast.FunctionDef]:
        """The functions that those named in `roots` may call, and those themselves."""
        known = [self.functions[name] for name in roots if name in self.functions]
        return closure(known, self.callees)

    def _behind_wrapper(self, name: str) -> list[str]:
        return dotted_path(self.wrappers[name])[-1:] if name in self.wrappers else []

    def callees(self, node: ast.AST) -> list[ast.FunctionDef]:
        names = set(closure(self._mentioned(node), self._behind_wrapper))
        return [function for _, function in self.definitions if function.name in names]

    def needed_by(self, roots: Iterable[str]) -> list[ast.stmt]:
        """The functions that `roots` may call, and the top-level statements that those need."""
        plain = (s for s in self.tree.body if not isinstance(s, ast.FunctionDef | ast.ClassDef))
        others = [statement for statement in plain if not is_main_block(statement)]

        def needs(node: ast.stmt) -> list[ast.stmt]:
            return [*(s for s in others if bound(s) & self._mentioned(node)), *self.callees(node)]

        return closure(self.reachable(roots), needs)


@lru_cache(maxsize=32)
def index(text: str) -> Module:
    """A shared index, whose tree nobody may change."""
    return Module(text)
