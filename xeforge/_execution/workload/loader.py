"""Makes Python compile the user's files from edited text and trees, with no change on disk."""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import importlib.util
import linecache
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from xeforge._analysis.files import split_lines
from xeforge._edit import withheld

Transform = Callable[[str, Callable[[], str]], ast.Module | None]
"""From a file's real path and a way to get its text, the tree to run, or None to leave it be."""


def install(overlay: Mapping[str, str], transform: Transform) -> None:
    """Hooks into imports. `overlay` replaces files' text, also for Triton, which reads source."""
    get_code = SourceFileLoader.get_code
    update_cache = linecache.updatecache

    def code_for(path: str) -> CodeType | None:
        real = os.path.realpath(path)

        def text() -> str:
            if real in overlay:
                return overlay[real]
            with open(real, "rb") as file:
                return importlib.util.decode_source(file.read())

        tree = transform(real, text)
        if tree is None:
            return None
        if withheld.MARKER.search(text()):
            withheld.restoring(tree)
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)

    def compile_script(source: Any, path: str, mode: str) -> Any:
        return code_for(path) or compile(source, path, mode, dont_inherit=True)

    def lines_for(path: str, module_globals: Any = None) -> list[str]:
        text = overlay.get(os.path.realpath(path))
        if text is None:
            return update_cache(path, module_globals)
        lines = [line.rstrip("\r\n") + "\n" for line in split_lines(text)]
        linecache.cache[path] = (len(text), None, lines, path)
        return lines

    source_loader: Any = SourceFileLoader
    source_loader.get_code = lambda self, name: code_for(self.path) or get_code(self, name)
    vars(linecache)["updatecache"] = lines_for
    vars(runpy)["compile"] = compile_script


def expose(hooks: object) -> None:
    """Makes `hooks` what `hook_call` calls into."""
    vars(builtins)["__xeforge__"] = hooks


def hook_call(at: ast.AST, method: str, *values: Any) -> ast.Call:
    """A call of one of the hooks' methods, for instrumented code."""
    function = ast.Attribute(ast.Name("__xeforge__", ast.Load()), method, ast.Load())
    args = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in values]
    return ast.copy_location(ast.Call(function, args, []), at)


def find(module: ModuleType, qualname: str) -> Any:
    """What a dotted name means in a module. An empty one means the module."""
    return functools.reduce(getattr, filter(None, qualname.split(".")), module)


def load(name: str, path: str) -> ModuleType:
    """The module in a file: by an ordinary import if that finds it, else directly."""
    package = name.rpartition(".")[0]
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        spec = None
    if spec is not None and spec.origin and os.path.realpath(spec.origin) == path:
        return importlib.import_module(name)
    if spec is not None and not package:
        name = f"_xeforge_{abs(hash(path))}"  # Another module has the name, as with `random.py`.
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == path:
        return sys.modules[name]
    source = SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=source)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        source.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
