"""Applies a reply's definitions to a file, and leaves the rest of it byte for byte as it was."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xeforge._analysis.index import (
    Module,
    bound,
    bound_by,
    is_main_block,
    loaded,
    own_nodes,
)
from xeforge._analysis.syntax import closure, code_of, first_line
from xeforge._edit import merging, names
from xeforge._edit.editor import Editor
from xeforge._llm import elisions
from xeforge._llm.references import filled, members_used, read_at_once, reads, renamed

_Import = ast.Import | ast.ImportFrom
_LIBRARIES = ("torch", "triton", "math")
_USUAL_IMPORTS = {
    "math": "import math",
    "torch": "import torch",
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "libdevice": "from triton.language.extra import libdevice",
    **{name: f"from typing import {name}" for name in ("List", "Optional", "Tuple", "Union")},
}
"""A reply that forgets one of these can mean nothing else."""


@dataclass(frozen=True)
class Spliced:
    """The new text, and what of the reply is not in it."""

    text: str
    fixed: tuple[str, ...] = ()
    """The file's definitions that the reply changes, and that are no part of the operation."""
    unused: tuple[str, ...] = ()
    """Its new definitions that nothing uses."""
    unused_launchers: tuple[str, ...] = ()
    """Those of them that launch a kernel."""


@dataclass(frozen=True)
class _Part:
    """A statement, with the block that it is from."""

    code: Module
    node: ast.stmt

    @cached_property
    def reads(self) -> set[str]:
        return reads([self.node])

    @cached_property
    def meaning(self) -> str:
        node = self.node
        return code_of(node) if isinstance(node, ast.FunctionDef) else ast.dump(node)

    def laid_out(self, indent: str = "", unit: str = "    ", newline: str = "\n") -> str:
        above = merging.comments_above(self.code, self.node)
        comments = "".join(f"{indent}{line.strip()}{newline}" for line in above)
        return comments + merging.laid_out(self.code, self.node, indent, unit, newline)


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _imports(nodes: Sequence[ast.AST]) -> Iterator[tuple[str, str, _Import]]:
    """Each imported name, with its meaning and a statement that imports it alone."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy.copy(node)
                single.names = [copy.copy(alias)]
                for name, meaning in Module(ast.unparse(single)).imports.items():
                    yield name, meaning, single


class _Definitions:
    """What some blocks define, laid over a file. Of two definitions of a name, the later wins."""

    def __init__(self, module: Module, editable: Collection[ast.stmt]) -> None:
        self._module = module
        self._editable = editable
        self._classes = {
            n.name for n in map(module.top_level, editable) if isinstance(n, ast.ClassDef)
        }
        """Those with an editable member. Their members are taken one by one."""
        self._imported = [each[:2] for each in _imports(list(own_nodes(module.tree)))]
        self.parts: dict[str, list[_Part]] = {}
        """By qualified name: the statement that defines it, and any that go on to build it."""
        self.imports: dict[str, tuple[str, _Import]] = {}
        """Those that the file lacks, by name, with their meanings."""
        self.submodules: list[str] = []
        """Those imported as `import a.b`."""
        self._read(module)
        self.own = {name: list(parts) for name, parts in self.parts.items()}
        """The file's."""

    def _qualified(self, code: Module, function: ast.FunctionDef) -> str:
        """A method or an inner function may come unnested."""
        module = self._module
        if code is module or function.name in self.parts:
            return function.name
        editable = (n for n, f in module.definitions if f in self._editable)
        alike = [name for name in editable if name.endswith(f".{function.name}")]
        if len(alike) != 1 or alike[0].partition(".<locals>")[0] in code.functions:
            return function.name
        self.own.setdefault(alike[0], [_Part(module, module.functions[alike[0]])])
        return alike[0]

    def _assign(self, part: _Part) -> None:
        node = part.node
        for name in bound(node) | (filled(node) & self.parts.keys()):
            earlier = self.parts.get(name, [])
            goes_on = name in loaded(node) or not isinstance(node, ast.Assign | ast.AnnAssign)
            is_function = earlier and isinstance(earlier[0].node, ast.FunctionDef | ast.ClassDef)
            if not (goes_on and earlier):
                self.parts[name] = [part]
            elif not is_function or earlier[0].node in earlier[0].code.jitted:
                self.parts[name] = [*earlier, part]

    def _statement(self, code: Module, node: ast.stmt) -> None:
        inside = list(own_nodes(ast.Module([node], [])))
        functions = [each for each in inside if isinstance(each, ast.FunctionDef)]
        if isinstance(node, ast.FunctionDef):
            self.parts[self._qualified(code, node)] = [_Part(code, node)]
        elif isinstance(node, ast.ClassDef) and node.name in self._classes:
            for member in node.body:
                self.parts |= {f"{node.name}.{n}": [_Part(code, member)] for n in bound(member)}
        elif isinstance(node, ast.ClassDef):
            self.parts[node.name] = [_Part(code, node)]
        elif any(each.name in self._module.functions for each in functions):
            self.parts |= {each.name: [_Part(code, each)] for each in functions}
        elif not bound_by(filter(_is_import, inside)) & bound_by(self._module.tree.body):
            self._assign(_Part(code, node))

    def _read(self, code: Module) -> None:
        for node in code.tree.body:
            if not (is_main_block(node) or _is_import(node)):
                self._statement(code, node)

    def read(self, code: Module) -> None:
        self._read(code)
        for name, meaning, node in _imports(code.tree.body):
            # An example of use may import what the reply defines.
            is_example = name in self.parts and not meaning.startswith(_LIBRARIES)
            if (name, meaning) not in self._imported and not is_example:
                self.imports[name] = meaning, node
            elif isinstance(node, ast.Import) and "." in node.names[0].name and name == meaning:
                self.submodules.append(node.names[0].name)

    def is_changed(self, name: str) -> bool:
        old = [part.meaning for part in self.own.get(name, ())]
        new = [part.meaning for part in self.parts[name]]
        is_function = isinstance(self.parts[name][-1].node, ast.FunctionDef)
        return new != (old[:1] if is_function else old)

    def replaces(self, name: str) -> ast.stmt | None:
        """The file's statement that may give way to the new definition of a name."""
        new, *rest = (part.node for part in self.parts[name])
        if name not in self.own:
            return None
        old, *others = (part.node for part in self.own[name])
        if old not in self._editable or rest or bound(old) != bound(new):
            return None
        if isinstance(old, ast.FunctionDef) or isinstance(new, ast.FunctionDef | ast.ClassDef):
            return old if type(old) is type(new) else None
        return None if others else old

    def uses(self, name: str) -> set[str]:
        parts = self.parts.get(name, [])
        members = members_used([part.node for part in parts], self._classes)
        return members.union(*(part.reads for part in parts))

    def needed(self) -> list[str]:
        """The names that the editable code uses once it is edited, directly or not."""
        roots = (name for name, parts in self.own.items() if parts[0].node in self._editable)
        return closure(roots, lambda name: sorted(self.uses(name)))

    def clashes(self) -> set[str]:
        """The names whose new meaning is needed, while other code keeps the one that they have."""
        taken = bound_by(self._module.tree.body)
        needed = [name for name in self.needed() if name in taken and name not in self._classes]
        stuck = [name for name in needed if name in self.parts and not self.replaces(name)]
        found = {name for name in needed if name in self.imports}
        found |= {name for name in stuck if self.is_changed(name)}
        while users := {name for name in stuck if self.uses(name) & found} - found:
            found |= users
        return found


def _read(module: Module, blocks: Sequence[Module], editable: Collection[ast.stmt]) -> _Definitions:
    definitions = _Definitions(module, editable)
    for code in blocks:
        definitions.read(code)
    return definitions


def _with_own_classes(module: Module, code: Module, editable: Collection[ast.stmt]) -> Module:
    """Reads a class such as `ModelNew` as the file's `Model`, if both have the same bases."""
    owners = (n for n in map(module.top_level, editable) if isinstance(n, ast.ClassDef))
    new = [n for n in code.tree.body if isinstance(n, ast.ClassDef)]
    found = {
        other.name: own.name
        for own in owners
        for other in new
        if other.name.startswith(own.name)
        and other.name not in bound_by(module.tree.body)
        and [*map(code.dotted, other.bases)] == [*map(module.dotted, own.bases)]
    }
    return renamed(code, found) if found else code


def _fresh_names(clashes: Collection[str], modules: Sequence[Module]) -> dict[str, str]:
    taken = set[str]().union(*map(names.in_module, modules))
    found = {}
    for name in clashes:
        version = 2
        while f"{name}_v{version}" in taken:
            version += 1
        found[name] = f"{name}_v{version}"
    return found


def _in_order(parts: Sequence[_Part]) -> list[_Part]:
    """As they came, but with each after those that must have run before it."""
    found = list[_Part]()
    left = list(parts)
    while left:
        ready = (
            part
            for part in left
            if not (read_at_once(part.node) - bound_by(each.node for each in found))
            & bound_by(each.node for each in left if each is not part)
        )
        found.append(next(ready, left[0]))
        left.remove(found[-1])
    return found


class _Writer:
    """Makes the edits to the file's text."""

    def __init__(self, module: Module, replaced: Mapping[ast.stmt, _Part]) -> None:
        self._module = module
        self._replaced = replaced
        self.editor = editor = Editor(module)
        for old, new in replaced.items():
            text = merging.merged(module, old, new.code, new.node, editor.unit, editor.newline)
            editor.replace_lines(first_line(old), old.end_lineno or 0, text)

    def add_member(self, owner: str, part: _Part) -> None:
        editor = self.editor
        classes = (n for n in reversed(self._module.tree.body) if isinstance(n, ast.ClassDef))
        last = next(node for node in classes if node.name == owner).body[-1]
        text = part.laid_out(editor.indent(last), editor.unit, editor.newline)
        end = last.end_lineno or 0
        is_ended = self._module.lines[end - 1].endswith(("\n", "\r"))
        editor.replace_lines(end + 1, end, editor.newline * (1 if is_ended else 2) + text)

    def _place(self, part: _Part, added: Sequence[_Part]) -> int:
        """Among the file's statements: above the first that uses it, and below what it needs."""
        module = self._module
        body = module.tree.body

        def users(own: _Part) -> list[_Part]:
            defined = bound(own.node) | filled(own.node)
            everyone = (*added, *self._replaced.values())
            return [each for each in everyone if each.reads & defined]

        using = closure([part], users)
        olds = [old for old, new in self._replaced.items() if new in using] or self._replaced
        first_use = min(body.index(module.top_level(old)) for old in olds)
        needs = read_at_once(part.node)
        earlier = [n for n, node in enumerate(body) if bound(node) & needs]
        earlier = [n for n in earlier if not is_main_block(body[n])]
        return max(first_use, earlier[0] + 1 if earlier else 0)

    def add(self, added: Sequence[_Part]) -> None:
        body = self._module.tree.body
        places: dict[_Part, int] = {}
        for part in _in_order(added):
            needs = read_at_once(part.node) | filled(part.node)
            before = [place for each, place in places.items() if bound(each.node) & needs]
            places[part] = max([self._place(part, added), *before])
        for place in sorted(set(places.values())):
            own = [part for part in places if places[part] == place]
            text = ""
            for previous, part in zip([None, *own], own, strict=False):
                is_joined = previous and previous.code is part.code
                if previous:
                    is_next = is_joined and previous.node.end_lineno == first_line(part.node) - 1
                    is_block = isinstance(part.node, ast.FunctionDef | ast.ClassDef)
                    text += "\n" if is_next and not is_block else "\n\n\n"
                text += part.laid_out().rstrip("\n")
            if place < len(body):
                self.editor.define(text, body[place])
            else:
                self.editor.insert_below(body[-1], f"\n\n{text}")


def _new_imports(
    module: Module, definitions: _Definitions, nodes: Sequence[ast.stmt]
) -> Iterator[str]:
    used = reads(nodes)
    have = bound_by(module.tree.body) | definitions.parts.keys()
    code = "\n".join(map(ast.unparse, nodes))
    for dotted in dict.fromkeys(definitions.submodules):
        if f"{dotted}." in code and f"import {dotted}" not in module.text:
            yield f"import {dotted}"
    for name, (_, node) in definitions.imports.items():
        if name in used and name not in have:
            yield ast.unparse(node)
    for name, statement in _USUAL_IMPORTS.items():
        if name in used and name not in have and name not in definitions.imports:
            yield statement


def splice(module: Module, blocks: Sequence[Module], editable: Collection[ast.stmt]) -> Spliced:
    """Takes the definitions that the editable code uses, and no other statement. Raises `Fault`.

    Where the blocks change a definition that is not editable, theirs is added under a new name.
    """
    blocks = [_with_own_classes(module, code, editable) for code in blocks]
    given = definitions = _read(module, blocks, editable)
    if clashes := given.clashes():
        fresh = _fresh_names(clashes, [module, *blocks])
        definitions = _read(module, [renamed(each, fresh) for each in (module, *blocks)], editable)
        for name in clashes & given.imports.keys():
            meaning, node = given.imports[name]
            node.names[0].asname = fresh[name]
            definitions.imports[fresh[name]] = meaning, node
            definitions.parts.pop(fresh[name], None)
    needed = set(definitions.needed())
    changed = [
        name for name in definitions.parts if name in needed and definitions.is_changed(name)
    ]
    replaced = {old: definitions.parts[n][0] for n in changed if (old := definitions.replaces(n))}
    added = {p: n for n in changed if n not in definitions.own for p in definitions.parts[n]}
    for old, part in (*replaced.items(), *((None, part) for part in added)):
        if elided := elisions.find(part.code, part.node, module, old):
            raise elisions.fault(", ".join(sorted(bound(part.node))), elided)

    writer = _Writer(module, replaced)
    if replaced:
        nodes = [part.node for part in (*replaced.values(), *added)]
        for statement in _new_imports(module, definitions, nodes):
            writer.editor.add_import(statement)
        writer.add([part for part, name in added.items() if "." not in name])
        for part, name in added.items():
            if "." in name:
                writer.add_member(name.partition(".")[0], part)
    return _report(writer.editor.result(), given, clashes)


def _report(text: str, given: _Definitions, clashes: Collection[str]) -> Spliced:
    needed = set(given.needed())
    changed = [name for name in given.parts if given.is_changed(name) and name not in clashes]
    fixed = [name for name in changed if name in given.own and not given.replaces(name)]
    unused = [name for name in changed if name not in given.own and name not in needed]
    launchers = []
    for name in unused:
        part = given.parts[name][0]
        if any(part.node in part.code.enclosing(site.call) for site in part.code.sites):
            launchers.append(name)
    return Spliced(text, tuple(fixed), tuple(unused), tuple(launchers))
