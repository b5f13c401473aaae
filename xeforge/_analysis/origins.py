"""Fingerprints of definitions on disk, which tell whether a stored result is out of date."""

from __future__ import annotations

import ast
import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import bound, index, own_nodes
from xeforge._core.errors import InputError
from xeforge._core.results import Origin


def meaning(node: object) -> str:
    """A dump of a tree that is the same for any layout, comments and version of Python."""
    if isinstance(node, ast.AST):
        given = ((k, v) for k, v in ast.iter_fields(node) if v is not None and v != [])
        return f"{type(node).__name__}({','.join(f'{k}={meaning(v)}' for k, v in given)})"
    return f"[{','.join(map(meaning, node))}]" if isinstance(node, list) else repr(node)


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def digest(file: str, name: str = "", text: str = "") -> str:
    """The hash of a definition, or with no name of the whole file. Empty if it is not there."""
    try:
        module = index(text or SourceFile.read(file).text)
    except InputError:
        return ""
    if not name:
        return _short(meaning(module.tree))
    nodes: list[ast.AST] = [node for own, node in module.definitions if own == name]
    simple = (n for n in own_nodes(module.tree) if isinstance(n, ast.stmt))
    kinds = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.ClassDef, ast.ImportFrom)
    nodes += [node for node in simple if isinstance(node, kinds) and name in bound(node)]
    parts = (module.imports[name] if isinstance(n, ast.ImportFrom) else meaning(n) for n in nodes)
    return _short("".join(parts)) if nodes else ""


def of(places: Iterable[tuple[str, str]], texts: Mapping[str, str] = {}) -> tuple[Origin, ...]:
    """The origin of each file and name that is on disk. `texts` has files as they were imported."""
    found = (
        Origin(os.path.realpath(file), name, digest(file, name, texts.get(file, "")))
        for file, name in dict.fromkeys(places)
        if os.path.isfile(file)
    )
    return tuple(dict.fromkeys(each for each in found if each.digest))


def changed(origins: Iterable[Origin]) -> Origin | None:
    return next((each for each in origins if digest(each.file, each.name) != each.digest), None)


def portable(origins: Iterable[Origin]) -> tuple[Origin, ...]:
    """With paths relative to the working folder, so that another checkout can check them."""
    here = Path.cwd().resolve()
    return tuple(
        replace(each, file=os.path.relpath(each.file, here))
        if Path(each.file).is_relative_to(here)
        else each
        for each in origins
    )
