"""Shows a launcher's file and the kernels that it imports as one module.

The rules and the search edit one module, in which they need both a kernel and its launches. A
view gives them that, and turns their result back into a patch of the real files.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from xeforge._analysis.index import Module, bound, bound_by, dotted_path, index, loaded, loaded_by
from xeforge._analysis.syntax import first_line
from xeforge._core.errors import XeforgeError
from xeforge._edit.definitions import definition, importing, needed
from xeforge._edit.editor import Editor
from xeforge._edit.patch import Patch

_MARK = "# Kernels of other files:"


@dataclass(frozen=True)
class ImportedKernel:
    """A kernel that is defined in one file and launched from another."""

    path: str
    name: str
    line: int
    """Of its definition, in the file on disk."""
    module_name: str
    spelling: str
    """How the launcher's file refers to it, such as `ops.kernel`."""

    def imports(self, launcher: Module, home: Module) -> dict[str, str] | None:
        """By name, those that it needs in the launcher's file. None if a name is taken there."""
        taken = bound_by(launcher.tree.body)
        found = {}
        for name in sorted(loaded(home.kernels[self.name]) - vars(builtins).keys() - {self.name}):
            meaning = home.imports.get(name, ".")
            is_absolute = not meaning.startswith(".")
            if name not in taken:
                dotted = meaning if is_absolute else f"{self.module_name}.{name}"
                found[name] = importing(name, dotted)
            elif not is_absolute or launcher.imports.get(name) != meaning:
                return None
        return found


def launch_spelling(name: str, launcher: Module, home: Module) -> str | None:
    """How `launcher` spells a kernel of `home`, if both files use it for nothing but launches."""
    sites = [site for site in launcher.sites if site.kernel == name]
    spellings = {ast.unparse(site.target) for site in sites}
    if len(spellings) != 1 or launcher.mentions[name] != len(sites) or home.mentions[name]:
        return None
    if home.kernels.get(name) not in home.tree.body or not all(site.function for site in sites):
        return None
    spelling = spellings.pop()
    return None if spelling != name and name in bound_by(launcher.tree.body) else spelling


def _renamed(text: str, old: str, new: str) -> str:
    editor = Editor(module := index(text))
    for node in module.parents:
        if isinstance(node, ast.Name | ast.Attribute) and ".".join(dotted_path(node)) == old:
            editor.replace(node, new)
    return editor.result()


def _statements(module: Module, nodes: Sequence[ast.stmt]) -> str:
    """Top-level statements as new text, each with the comment that ends its last line."""
    text = ""
    end = 0
    for node in nodes:
        gap = "\n" if first_line(node) == end + 1 else "\n\n\n"
        end = node.end_lineno or 0
        comment = module.lines[end - 1].encode()[node.end_col_offset :].decode().rstrip()
        text += f"{gap}{definition(module, node)}{comment}"
    return text.lstrip("\n")


def _missing_imports(module: Module, names: set[str], into: Module) -> Iterator[str]:
    for name in sorted(names - bound_by(into.tree.body) - vars(builtins).keys()):
        if module.imports.get(name, ".").startswith("."):
            raise XeforgeError(f"a kernel would need `{name}` from its launcher's file")
        yield importing(name, module.imports[name])


@dataclass(frozen=True)
class FileView:
    """The file at `path`, followed by `kernels`, if any. No line of the file itself moves."""

    path: str
    base: Patch
    """The text of that file and of the kernels' files, as the view found them."""
    kernels: Sequence[ImportedKernel] = ()

    @cached_property
    def text(self) -> str:
        text = self.base[self.path]
        if not self.kernels:
            return text
        imports: dict[str, str] = {}
        definitions = []
        for kernel in self.kernels:
            home = index(self.base[kernel.path])
            own = kernel.imports(index(text), home)
            if own is None or any(imports.setdefault(n, line) != line for n, line in own.items()):
                raise XeforgeError(
                    f"a name in {kernel.name} means something else in its launcher's file"
                )
            text = _renamed(text, kernel.spelling, kernel.name)
            definitions.append(definition(home, home.kernels[kernel.name]))
        added = "\n\n\n".join(["\n".join([_MARK, *imports.values(), "pass"]), *definitions])
        editor = Editor(module := index(text))
        editor.splice(len(text.rstrip()), len(text), "")
        editor.insert_at(len(text), f"\n\n\n{added}\n", module.tree.body[0])
        return editor.result()

    def applied(self, patch: Patch, edited: str) -> Patch:
        """`patch`, with each part of an edited copy of `text` in the file that it belongs to."""
        for kernel in self.kernels:
            text = (self.base | patch)[kernel.path]
            patch |= {kernel.path: self._kernel_file(index(edited), kernel, text)}
        return patch | {self.path: self._launcher_file(index(edited)) if self.kernels else edited}

    def shows(self, path: str, name: str) -> bool:
        return path == self.path or any((k.path, k.name) == (path, name) for k in self.kernels)

    def locate(self, line: int) -> tuple[str, int]:
        """The real file and line of a line of `text`."""
        for kernel in self.kernels:
            shown = index(self.text).kernels[kernel.name]
            if first_line(shown) <= line <= (shown.end_lineno or 0):
                return kernel.path, kernel.line + line - shown.lineno
        return self.path, line

    def _kernel_file(self, edited: Module, kernel: ImportedKernel, text: str) -> str:
        """With the edited kernel, and the new helpers and imports that it needs."""
        editor = Editor(home := index(text))
        old = home.kernels[kernel.name]
        new = edited.kernels[kernel.name]
        if definition(home, old) == definition(edited, new):
            return text
        known = bound_by([*index(self.text).tree.body, *home.tree.body]) | edited.imports.keys()
        added = [each for each in needed(edited, [kernel.name]) if not bound(each) & known]
        for statement in _missing_imports(edited, loaded_by([new, *added]) - bound_by(added), home):
            editor.add_import(statement)
        if added:
            editor.define("\n\n\n".join(definition(edited, each) for each in added), old)
        end = editor.span(old)[1]
        editor.splice(sum(map(len, home.lines[: first_line(old) - 1])), end, "")
        editor.insert_at(end, definition(edited, new), old)
        return editor.result()

    def _launcher_file(self, edited: Module) -> str:
        """Without the kernels, but with what was added beside them for the launchers."""
        before = self.base[self.path]
        own = edited.text[: edited.text.rindex(_MARK)].rstrip() + before[len(before.rstrip()) :]
        editor = Editor(launcher := index(own))
        is_new = (bound_by(edited.tree.body) - bound_by(index(self.text).tree.body)).issuperset
        added = [
            each
            for each in edited.tree.body[len(launcher.tree.body) :]
            if isinstance(each, ast.FunctionDef | ast.Assign) and is_new(bound(each))
        ]
        kept: list[ast.stmt] = []
        used = loaded(launcher.tree)
        while more := [each for each in added if each not in kept and bound(each) & used]:
            kept += more
            used = used | loaded_by(more)
        defined = {kernel.name for kernel in self.kernels} | bound_by(kept)
        wanted = (used & bound_by(edited.tree.body)) - defined
        for statement in _missing_imports(edited, wanted, launcher):
            editor.add_import(statement)
        if kept:
            user = next(each for each in launcher.tree.body if loaded(each) & bound_by(kept))
            editor.define(_statements(edited, [each for each in added if each in kept]), user)
        text = editor.result()
        for kernel in self.kernels:
            text = _renamed(text, kernel.name, kernel.spelling)
        return text
