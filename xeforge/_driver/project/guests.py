"""Lends a launcher's file the kernels of other files, so that both can be edited as one text.

A guest's definition goes at the end, where it hides its own import and moves no line.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xeforge._analysis.index import Module, bound, bound_by, dotted_path, index, loaded, loaded_by
from xeforge._core.calls import Operation
from xeforge._core.errors import XeforgeError
from xeforge._driver.project.inventory import Node
from xeforge._driver.project.work import Texts, Work
from xeforge._edit.definitions import definition, importing, needed
from xeforge._edit.editor import Editor
from xeforge._edit.merging import first_line

_MARK = "# Kernels of other files:"


@dataclass(frozen=True)
class Guest:
    path: str
    name: str
    spelled: str
    """As the launcher's file writes it."""


def _borrowed(work: Work, host: Module, path: str, name: str) -> dict[str, str] | None:
    """The imports that a kernel needs in the host. None if a name means something else there."""
    home = index(work.text(path))
    taken = bound_by(host.tree.body)
    found = {}
    for each in sorted(loaded(home.kernels[name]) - vars(builtins).keys() - {name}):
        meaning = home.imports.get(each, ".")
        is_absolute = not meaning.startswith(".")
        if each not in taken:
            found[each] = importing(
                each, meaning if is_absolute else f"{work.module_name(path)}.{each}"
            )
        elif not is_absolute or host.imports.get(each) != meaning:
            return None
    return found


def _guest(work: Work, operation: Operation, node: Node) -> Guest | None:
    (path, name) = node
    file = operation.entry.file
    inventory = work.inventory
    if path == file or name in work.left_alone(path) or "." in name:
        return None
    host = index(work.text(file))
    home = index(work.text(path))
    launches = (x for op in work.launchers for call in op.calls for x in call.launches)
    users = {each.file for each in launches if (each.defined_in, each.kernel) == node}
    users |= {user for user, _ in inventory.graph.predecessors(node)}
    sites = [site for site in host.sites if site.kernel == name]
    spellings = {ast.unparse(site.target) for site in sites}
    if users != {file} or len(spellings) != 1 or host.mentions[name] != len(sites):
        return None
    spelled = spellings.pop()
    is_hidden = spelled != name and name in bound_by(host.tree.body)
    if is_hidden or home.kernels.get(name) not in home.tree.body or home.mentions[name]:
        return None
    is_plain = inventory.resolve(file, spelled) == node and all(s.function for s in sites)
    return (
        Guest(path, name, spelled)
        if is_plain and _borrowed(work, host, path, name) is not None
        else None
    )


def of(work: Work, operations: Sequence[Operation]) -> dict[str, list[Guest]]:
    """By launcher's file, the kernels of other files that nothing else uses."""
    found: dict[str, list[Guest]] = {}
    for operation in operations:
        file = operation.entry.file
        is_open = not work.why_closed(file) and operation.entry.function not in work.left_alone(
            file
        )
        for node in sorted(work.kernels_of(operation)) if is_open else ():
            guest = _guest(work, operation, node)
            if guest and guest.name not in {each.name for each in found.get(file, ())}:
                found.setdefault(file, []).append(guest)
    return found


def _respelled(text: str, old: str, new: str) -> str:
    editor = Editor(module := index(text))
    for node in module.parents:
        if isinstance(node, ast.Name | ast.Attribute) and ".".join(dotted_path(node)) == old:
            editor.replace(node, new)
    return editor.result()


def _replace(editor: Editor, node: ast.stmt, text: str) -> None:
    """A top-level statement, with its decorators."""
    start = sum(map(len, editor.module.lines[: first_line(node) - 1]))
    editor.splice(start, editor.span(node)[1], "")
    editor.insert_at(editor.span(node)[1], text, node)


def _together(module: Module, nodes: Sequence[ast.stmt]) -> str:
    """Top-level statements as new text, each with the comment that ends its last line."""
    text = ""
    end = 0
    for node in nodes:
        gap = "\n" if first_line(node) == end + 1 else "\n\n\n"
        end = node.end_lineno or 0
        comment = module.lines[end - 1].encode()[node.end_col_offset :].decode().rstrip()
        text += f"{gap}{definition(module, node)}{comment}"
    return text.lstrip("\n")


def _imports(module: Module, names: set[str], into: Module) -> Iterator[str]:
    for name in sorted(names - bound_by(into.tree.body) - vars(builtins).keys()):
        if module.imports.get(name, ".").startswith("."):
            raise XeforgeError(f"a kernel would need `{name}` from its launcher's file")
        yield importing(name, module.imports[name])


@dataclass(frozen=True)
class Stay:
    host: str
    guests: Sequence[Guest]
    text: str
    """The host's, with the guests."""
    ending: str
    """The white space at the end of its own."""

    @classmethod
    def begin(cls, work: Work, host: str, guests: Sequence[Guest]) -> Stay:
        text = work.text(host)
        imports = dict[str, str]()
        kernels = []
        for guest in guests:
            home = index(work.text(guest.path))
            own = _borrowed(work, index(text), guest.path, guest.name)
            if own is None or any(imports.setdefault(n, line) != line for n, line in own.items()):
                raise XeforgeError(
                    f"a name in {guest.name} means something else in its launcher's file"
                )
            text = _respelled(text, guest.spelled, guest.name)
            kernels.append(definition(home, home.kernels[guest.name]))
        added = "\n\n\n".join(["\n".join([_MARK, *imports.values(), "pass"]), *kernels])
        editor = Editor(module := index(text))
        end = len(text.rstrip())
        editor.splice(end, len(text), "")
        editor.insert_at(len(text), f"\n\n\n{added}\n", module.tree.body[0])
        return cls(host, guests, editor.result(), text[end:])

    def _home(self, result: Module, guest: Guest, text: str) -> str:
        """The guest's own file, with the guest as it now is and with what is new for it."""
        editor = Editor(home := index(text))
        old = home.kernels[guest.name]
        new = result.kernels[guest.name]
        if definition(home, old) == definition(result, new):
            return text
        known = bound_by(index(self.text).tree.body) | bound_by(home.tree.body)
        own = needed(result, [guest.name])
        fresh = [s for s in own if not bound(s) & known and not bound(s) & result.imports.keys()]
        for statement in _imports(result, loaded_by([new, *fresh]) - bound_by(fresh), home):
            editor.add_import(statement)
        if fresh:
            editor.define("\n\n\n".join(definition(result, each) for each in fresh), old)
        _replace(editor, old, definition(result, new))
        return editor.result()

    def _host(self, result: Module) -> str:
        """Without the guests. What the edits added for the launchers stays."""
        own = result.text[: result.text.rindex(_MARK)].rstrip() + self.ending
        editor = Editor(host := index(own))
        names = {guest.name for guest in self.guests}
        is_new = (bound_by(result.tree.body) - bound_by(index(self.text).tree.body)).issuperset
        late = [
            s
            for s in result.tree.body[len(host.tree.body) :]
            if isinstance(s, ast.FunctionDef | ast.Assign)
        ]
        kept = list[ast.stmt]()
        while more := [
            s
            for s in late
            if s not in kept and is_new(bound(s)) and bound(s) & loaded_by([host.tree, *kept])
        ]:
            kept += more
        wanted = loaded_by([host.tree, *kept]) & bound_by(result.tree.body) - names - bound_by(kept)
        for statement in _imports(result, wanted, host):
            editor.add_import(statement)
        if kept:
            user = next(s for s in host.tree.body if loaded(s) & bound_by(kept))
            editor.define(_together(result, [each for each in late if each in kept]), user)
        text = editor.result()
        for guest in self.guests:
            text = _respelled(text, guest.name, guest.spelled)
        return text

    def end(self, work: Work, text: str, texts: Texts) -> dict[str, str]:
        """These texts, with each part of an edited `text` in the file that it belongs to."""
        result = index(text)
        found = dict(texts)
        for guest in self.guests:
            found[guest.path] = self._home(result, guest, work.text(guest.path, found))
        return found | {self.host: self._host(result)}

    def line_at_home(self, work: Work, line: int) -> tuple[str, int]:
        """The file and the line that one of `text`'s stands for."""
        for guest in self.guests:
            there = index(self.text).kernels[guest.name]
            if first_line(there) <= line <= (there.end_lineno or 0):
                here = work.inventory.definitions[guest.path, guest.name]
                return guest.path, here.line + line - there.lineno
        return self.host, line
