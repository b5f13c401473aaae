"""Every kernel, launcher, caller and helper of a codebase, in a graph. Nothing is imported."""

from __future__ import annotations

import ast
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import networkx as nx

from xeforge._analysis.files import SourceFile, import_root
from xeforge._analysis.index import Module, bound, dotted_path, own_nodes
from xeforge._analysis.syntax import first_line
from xeforge._core.decoration import DECORATOR
from xeforge._core.errors import InputError, describe
from xeforge._core.evidence import Finding
from xeforge._core.target import Target
from xeforge._edit import skips
from xeforge._perf import porting

Node = tuple[str, str]
"""A file, and a qualified name in it."""
_MANY_FILES = 100
_MOST_PROCESSES = 8
_MOST_HOPS = 20


@dataclass(frozen=True, slots=True)
class OutlineEntry:
    """One definition in a file."""

    name: str
    kind: str
    """`jit`, `function`, `class` or `data`."""
    line: int
    lines: range
    uses: frozenset[str]
    """Dotted names, as they are written."""
    launches: frozenset[str] = frozenset()
    is_decorated: bool = False
    """With `@xeforge.optimize`."""


@dataclass(frozen=True)
class Outline:
    """What is kept of one file. It holds no syntax tree, so a large codebase stays small."""

    problem: str = ""
    """Why it could not be read."""
    size: int = 0
    definitions: Sequence[OutlineEntry] = ()
    imports: Mapping[str, str] = field(default_factory=dict)
    stars: Sequence[str] = ()
    skipped: frozenset[str] = frozenset()
    is_skipped: bool = False
    errors: Sequence[Finding] = ()
    """What keeps it from being right on the target, as far as reading shows."""


def _uses(nodes: Iterable[ast.AST], owner: str = "") -> frozenset[str]:
    """In a method, `self.f` is written as `Owner.f`."""
    read = set()
    local = set()
    left = list(nodes)
    for node in left:
        if isinstance(node, ast.arg):
            local.add(node.arg)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            local.add(node.id)
        elif name := ".".join(dotted_path(node)):
            read.add(name)
        else:
            left += ast.iter_child_nodes(node)
    parts = [name.partition(".") for name in read]
    own = {
        f"{owner}.{rest}" for root, _, rest in parts if owner and rest and root in ("self", "cls")
    }
    return frozenset(own | {"".join(each) for each in parts if each[0] not in local})


def _defined(name: str, kind: str, node: ast.stmt, uses: frozenset[str]) -> OutlineEntry:
    lines = range(first_line(node), (node.end_lineno or 0) + 1)
    return OutlineEntry(name, kind, node.lineno, lines, uses)


def _definitions(module: Module) -> Iterable[OutlineEntry]:
    jitted = set(module.jitted)
    launched = dict[ast.AST, set[str]]()
    for site in module.sites:
        path = dotted_path(site.launched)
        if path[-1:] != [site.kernel]:  # It goes through a tuned object.
            spellings = map(dotted_path, module.wrappers.values())
            path = next((each for each in spellings if each[-1] == site.kernel), [site.kernel])
        launched.setdefault(site.scope, set()).add(".".join(path))
    for name, node in module.definitions:
        kind = "jit" if node in jitted else "function"
        entry = _defined(name, kind, node, _uses([node], name.rpartition(".")[0]))
        is_decorated = DECORATOR in map(module.decorator_name, node.decorator_list)
        yield replace(entry, launches=frozenset(launched.get(node, ())), is_decorated=is_decorated)
    for each in own_nodes(module.tree):
        if isinstance(each, ast.ClassDef):
            methods = {n for n in module.functions if n.rpartition(".")[0] == each.name}
            yield _defined(each.name, "class", each, _uses(each.bases) | methods)
        elif isinstance(each, ast.Assign | ast.AnnAssign) and each.value is not None:
            yield from (_defined(n, "data", each, _uses([each.value])) for n in bound(each))
    if module.tree in launched:
        top = frozenset(launched[module.tree])
        yield OutlineEntry("", "function", 1, range(0), top, top)


def _read_outline(path: str, target: Target) -> Outline:
    try:
        module = Module(SourceFile.read(path).text)
        marks = skips.skips(module)
        stars = [
            "." * node.level + (node.module or "")
            for node in module.tree.body
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
        ]
        return Outline(
            "",
            len(module.lines),
            list(_definitions(module)),
            module.imports,
            stars,
            marks.functions,
            marks.whole_file,
            porting.static_errors(module, target),
        )
    except InputError as error:
        return Outline(error.message.replace(f"{path}:", "line ").replace(path, "it"))
    except RecursionError:
        return Outline("it is nested too deeply")
    except Exception as error:
        return Outline(f"a bug in xeforge keeps it from being read: {describe(error)}")


def _outlines(files: Sequence[str], target: Target) -> Iterable[Outline]:
    read = partial(_read_outline, target=target)
    if len(files) < _MANY_FILES:
        return map(read, files)
    count = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as processes:
        return list(processes.map(read, files, chunksize=8))


class Inventory:
    """The definitions of a codebase's files, and the graph of which uses which."""

    def __init__(self, folder: Path, files: Sequence[Path], target: Target) -> None:
        paths = list(map(str, files))
        self.outlines = dict(zip(paths, _outlines(paths, target), strict=True))
        self.unread = {path: own.problem for path, own in self.outlines.items() if own.problem}
        self.definitions: dict[Node, OutlineEntry] = {
            (path, each.name): each
            for path, own in self.outlines.items()
            for each in sorted(own.definitions, key=lambda each: each.kind == "jit")
        }
        """Of several with one name, a kernel, or else the last."""
        self._modules: dict[str, list[str]] = defaultdict(list)
        for file in files:
            root, name = import_root(file)
            self._modules[name].append(str(file))
            # A folder with no `__init__.py` may be a package all the same.
            while root.is_relative_to(folder) and root.name:
                root, name = root.parent, f"{root.name}.{name}"
                self._modules[name].append(str(file))
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        """An edge goes from a definition to one that it uses."""
        self.graph.add_nodes_from(self.definitions)
        self.launched: dict[Node, set[Node]] = {}
        """By launcher."""
        for path, own in self.outlines.items():
            for each in own.definitions:
                used = self._resolve_all(path, each, each.uses)
                self.graph.add_edges_from(((path, each.name), node) for node in used)
                if kernels := self._kernels_behind(self._resolve_all(path, each, each.launches)):
                    self.launched[path, each.name] = kernels

    def _resolve_all(self, path: str, user: OutlineEntry, names: Iterable[str]) -> set[Node]:
        scopes = [f"{user.name}.<locals>.", "".join(user.name.rpartition("<locals>.")[:2])]
        found = set()
        for name in names:
            inner = [(path, s + name) for s in scopes if s and (path, s + name) in self.definitions]
            found.add(inner[0] if inner else self.resolve(path, name))
        return {node for node in found if node}

    def _kernels_behind(self, nodes: set[Node]) -> set[Node]:
        """A name such as `fast = triton.autotune(...)(kernel)` stands for its kernel."""
        data = [(n[0], self.definitions[n]) for n in nodes if self.definitions[n].kind == "data"]
        nodes = nodes.union(*(self._resolve_all(path, each, each.uses) for path, each in data))
        return {node for node in nodes if self.definitions[node].kind == "jit"}

    def _module(self, path: str, name: str) -> str | None:
        if not name.startswith("."):
            found = self._modules.get(name, ())
            return max(found, key=lambda each: len(os.path.commonpath([each, path])), default=None)
        base = path
        for _ in range(len(name) - len(name.lstrip("."))):
            base = os.path.dirname(base)
        base = os.path.join(base, *filter(None, name.split(".")))
        files = (f"{base}.py", os.path.join(base, "__init__.py"))
        return next((each for each in files if each in self.outlines), None)

    def _imported(self, path: str, dotted: str, hops: int) -> Node | None:
        dots = dotted[: len(dotted) - len(dotted.lstrip("."))]
        parts = dotted.lstrip(".").split(".")
        for count in range(len(parts) - 1, -1 if dots else 0, -1):
            if (file := self._module(path, dots + ".".join(parts[:count]))) is not None:
                return self.resolve(file, ".".join(parts[count:]), hops + 1)
        return None

    def resolve(self, path: str, dotted: str, hops: int = 0) -> Node | None:
        """The definition that a name stands for in a file, through any imports."""
        own = self.outlines[path]
        parts = dotted.split(".")
        if hops > _MOST_HOPS or not dotted:
            return None
        if parts[0] in own.imports:
            whole = ".".join([own.imports[parts[0]], *parts[1:]])
            if found := self._imported(path, whole, hops):
                return found
        for count in range(len(parts), 0, -1):
            if (node := (path, ".".join(parts[:count]))) in self.definitions:
                return node
        starred = (f"{star.removesuffix('.')}.{dotted}" for star in own.stars)
        return next(filter(None, (self._imported(path, each, hops + 4) for each in starred)), None)

    def _closure(self, nodes: Iterable[Node], *, upwards: bool) -> set[Node]:
        graph = self.graph.reverse(copy=False) if upwards else self.graph
        known = [node for node in nodes if node in self.definitions]
        return {node for layer in nx.bfs_layers(graph, known) for node in layer}

    def used_by(self, nodes: Iterable[Node]) -> set[Node]:
        """At any remove, and with those themselves."""
        return self._closure(nodes, upwards=False)

    def users_of(self, nodes: Iterable[Node]) -> set[Node]:
        return self._closure(nodes, upwards=True)

    @cached_property
    def roles(self) -> dict[Node, str]:
        """`kernel`, `helper`, `launcher` or `caller`, for each function that is one of those."""
        launched = set[Node]().union(*self.launched.values())
        found = dict[Node, str]()
        for node in self.users_of(self.launched):
            if self.definitions[node].kind == "function":
                found[node] = "launcher" if node in self.launched else "caller"
        for node in (node for node, each in self.definitions.items() if each.kind == "jit"):
            callers = (self.definitions[each].kind for each in self.graph.predecessors(node))
            found[node] = "helper" if node not in launched and "jit" in callers else "kernel"
        return found

    def jitted(self) -> Iterator[tuple[str, OutlineEntry]]:
        for path, own in self.outlines.items():
            yield from ((path, each) for each in own.definitions if each.kind == "jit")

    def kernel(self, path: str, name: str) -> list[Node]:
        """By its short name, which is all that a launch knows."""
        own = self.outlines.get(path, Outline()).definitions
        return [
            (path, d.name) for d in own if d.kind == "jit" and d.name.rpartition(".")[2] == name
        ]
