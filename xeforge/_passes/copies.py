"""Moves an edit that changes what a kernel means into a copy, since other files may launch it."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from xeforge._analysis.index import Module, Site, index
from xeforge._edit.editor import Editor
from xeforge._edit.merging import first_line
from xeforge._edit.names import in_module, unused


@dataclass(frozen=True)
class Copy:
    site: Site
    """The launch that is to use the copy."""
    suffix: str
    comment: str

    def name(self, module: Module) -> str:
        return unused(f"{self.site.kernel}_{self.suffix}", in_module(module))


def can_copy(module: Module, kernel: ast.FunctionDef, site: Site) -> bool:
    is_alone = sum(each.name == kernel.name for each in module.jitted) == 1
    is_bare = isinstance(site.target, ast.Name) and site.target.id == kernel.name
    return is_alone and is_bare and kernel in module.tree.body and bool(kernel.decorator_list)


def _lines(module: Module, kernel: ast.FunctionDef) -> str:
    return "".join(module.lines[first_line(kernel) - 1 : kernel.end_lineno]).rstrip("\r\n")


def moved(before: Module, edited: str, copy: Copy) -> str:
    """The edited source with the kernel as it was before, and the edited one below it."""
    editor = Editor(after := index(edited))
    old = copy.site.kernel
    name = copy.name(before)
    newline = editor.newline
    kernel = after.kernels[old]
    renamed = re.sub(rf"\bdef\s+{old}\b", f"def {name}", _lines(after, kernel), count=1)
    parts = [_lines(before, before.kernels[old]), "", "", f"# {copy.comment}", renamed, ""]
    editor.replace_lines(first_line(kernel), kernel.end_lineno or 0, newline.join(parts))
    site = after.site(copy.site.function, copy.site.position)
    assert site is not None
    editor.replace(site.target, name)
    return editor.result()
