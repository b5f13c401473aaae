"""What the inventory keeps of one file. It holds no tree, so a large codebase stays small."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import Module, bound, dotted_path, own_nodes
from xeforge._core.decoration import DECORATOR
from xeforge._core.errors import InputError, describe
from xeforge._core.evidence import Finding
from xeforge._core.target import Target
from xeforge._edit import skips
from xeforge._edit.merging import first_line
from xeforge._perf import porting


@dataclass(frozen=True, slots=True)
class OutlineEntry:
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
        yield OutlineEntry(
            name,
            "jit" if node in jitted else "function",
            node.lineno,
            range(first_line(node), (node.end_lineno or 0) + 1),
            _uses([node], name.rpartition(".")[0]),
            frozenset(launched.get(node, ())),
            DECORATOR in map(module.decorator_name, node.decorator_list),
        )
    for each in own_nodes(module.tree):
        if isinstance(each, ast.ClassDef):
            methods = {n for n in module.functions if n.rpartition(".")[0] == each.name}
            yield _defined(each.name, "class", each, _uses(each.bases) | methods)
        elif isinstance(each, ast.Assign | ast.AnnAssign) and each.value is not None:
            yield from (_defined(n, "data", each, _uses([each.value])) for n in bound(each))
    if module.tree in launched:
        top = frozenset(launched[module.tree])
        yield OutlineEntry("", "function", 1, range(0), top, top)


def read(path: str, target: Target) -> Outline:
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
