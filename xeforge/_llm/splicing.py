"""Applies a reply's definitions to a file, and leaves the rest of it byte for byte as it was."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator, Sequence

from xeforge._analysis.index import (
    Module,
    bound,
    bound_by,
    is_main_block,
    loaded,
    loaded_by,
    mentioned,
)
from xeforge._analysis.syntax import first_line
from xeforge._core.errors import Fault
from xeforge._edit import changes, merging
from xeforge._edit.editor import Editor


def _meaning(node: ast.AST) -> str:
    return changes.code_of(node) if isinstance(node, ast.FunctionDef) else ast.dump(node)


class _Splicer:
    """Collects what a reply replaces, adds and imports."""

    def __init__(self, module: Module, editable: Collection[ast.stmt]) -> None:
        self._module = module
        self._editable = editable
        self._replaced: dict[ast.stmt, tuple[Module, ast.stmt]] = {}
        self._added: dict[str, tuple[Module, ast.stmt]] = {}
        self._imports: dict[str, str] = {}
        self.left_out: list[str] = []

    def _counterpart(self, name: str, node: ast.stmt) -> ast.stmt | None:
        """The definition that `node` replaces. A method or inner function may come unnested."""
        module = self._module
        if not isinstance(node, ast.FunctionDef):
            return next((s for s in reversed(module.tree.body) if bound(s) & bound(node)), None)
        alike = [f for _, f in module.definitions if f.name == node.name and f in self._editable]
        return module.functions.get(name) or (alike[0] if len(alike) == 1 else None)

    def _take(self, code: Module, name: str, node: ast.stmt) -> None:
        old = self._counterpart(name, node)
        if old is None and "." in name:
            raise Fault("structure", f"it adds the method {name}: add a plain function instead")
        if old is None:
            self._added[name] = code, node
        elif _meaning(old) == _meaning(node):
            self._replaced.pop(old, None)
        elif old in self._editable and type(old) is type(node):
            self._replaced[old] = code, node
        else:
            self.left_out.append(name)

    def _import(self, node: ast.Import | ast.ImportFrom, code: Module) -> None:
        for alias in node.names:
            (name,) = bound(alias)
            single = copy.copy(node)
            single.names = [alias]
            if name not in bound_by(self._module.tree.body):
                self._imports[name] = ast.unparse(single)
            elif self._module.imports.get(name) != code.imports.get(name):
                raise Fault("structure", f"it imports {name}, a name that the file uses otherwise")

    def read(self, code: Module) -> None:
        """Takes a block's imports and definitions, and ignores its other statements."""
        for node in (each for each in code.tree.body if not is_main_block(each)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node, code)
            elif isinstance(node, ast.ClassDef) and node.name in bound_by(self._module.tree.body):
                for method in (each for each in node.body if isinstance(each, ast.FunctionDef)):
                    self._take(code, f"{node.name}.{method.name}", method)
            elif isinstance(node, ast.FunctionDef | ast.Assign | ast.AnnAssign) and bound(node):
                self._take(code, ", ".join(sorted(bound(node))), node)
            elif isinstance(node, ast.ClassDef):
                self._take(code, node.name, node)

    def _needed(self) -> Iterator[tuple[Module, ast.stmt]]:
        """The new definitions that the changed code uses, directly or not."""
        nodes = [node for _, node in self._replaced.values()]
        for node in nodes:
            found = (new for _, new in self._added.values() if bound(new) & mentioned(node))
            nodes += [new for new in found if new not in nodes]
        return (pair for pair in self._added.values() if pair[1] in nodes)

    def result(self) -> str:
        editor = Editor(self._module)
        needed = list(self._needed())
        if self._added and not self._replaced:
            raise Fault(
                "structure",
                f"it only adds {', '.join(self._added)}, which nothing calls: keep the names of "
                "the functions that you change",
            )
        for old, (code, new) in self._replaced.items():
            text = merging.merged(self._module, old, code, new, editor.unit, editor.newline)
            editor.replace_lines(first_line(old), old.end_lineno or 0, text)
        used = loaded_by(node for _, node in (*self._replaced.values(), *needed))
        for statement in (text for name, text in self._imports.items() if name in used):
            editor.add_import(statement)
        if needed:
            texts = [merging.laid_out(*pair, "", "    ", "\n").rstrip("\n") for pair in needed]
            names = bound_by(node for _, node in needed)
            users = (old for old, (_, new) in self._replaced.items() if loaded(new) & names)
            first = min([*users] or self._replaced, key=lambda node: node.lineno)
            editor.define("\n\n\n".join(texts), first)
        return editor.result()


def splice(module: Module, blocks: Sequence[Module], editable: Collection[ast.stmt]) -> str:
    """The file's new text. Of two definitions of a name, the later wins. Raises `Fault`."""
    splicer = _Splicer(module, editable)
    for code in blocks:
        splicer.read(code)
    text = splicer.result()
    if splicer.left_out and text == module.text:
        names = ", ".join(dict.fromkeys(splicer.left_out))
        raise Fault("structure", f"it changes only {names}, which must stay as it is")
    return text
