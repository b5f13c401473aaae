"""The source of functions, kernels and classes as they are in memory, in a notebook too."""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from xeforge._analysis.files import split_lines
from xeforge._analysis.syntax import first_line
from xeforge._compat import wrappers
from xeforge._edit import withheld
from xeforge._runtime.notices import Untunable

FileLines = Mapping[str, list[str]]
MARK = "_xeforge_original"
"""The attribute under which a decorated function keeps its original."""
DECORATOR_MARK = "_xeforge_is_decorator"
"""The attribute by which `xeforge.optimize` itself is known, under whatever name."""
_numbers = itertools.count()


def undecorated(value: Any) -> Any:
    """What `@xeforge.optimize` was given, if it made this."""
    space = vars(value) if isinstance(value, FunctionType) else vars(type(value))
    return space[MARK][0] if MARK in space else value


def function_of(value: Any) -> FunctionType | None:
    """The plain function inside a kernel or a wrapper."""
    if wrappers.is_kernel(value):
        value = wrappers.layers(value)[-1].fn
    elif callable(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        while "__wrapped__" in getattr(value, "__dict__", ()):
            value = value.__wrapped__
    return value if isinstance(value, FunctionType) else None


def lines_of(function: FunctionType) -> list[str]:
    linecache.checkcache(function.__code__.co_filename)
    return linecache.getlines(function.__code__.co_filename, function.__globals__)


class Decorated:
    """A function or kernel under `@xeforge.optimize`, as it was when it was defined."""

    entry: Callable[..., Any]
    """Where its calls go. The launch path replaces this as it learns about them."""

    def __init__(self, original: Any, options: Mapping[str, Any], frame: FrameType) -> None:
        function = function_of(original)
        if function is None:
            kind = type(original).__name__
            raise TypeError(f"xeforge.optimize takes a Triton kernel or a function, not a {kind}")
        self.original = original
        self.function = function
        self.options = options
        # A method's name includes its class's.
        self.name = "_".join(function.__qualname__.rpartition("<locals>.")[2].split(".")[-2:])
        # The file may be edited while the program runs.
        self.file_lines = {function.__code__.co_filename: lines_of(function)}
        self.outer = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield inner
        yield from codes_in(inner)


def _dedented(lines: list[str]) -> str:
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip(" \t"))]
    return "".join(line.removeprefix(indent) for line in lines).rstrip() + "\n"


@lru_cache(maxsize=16)
def _codes_of(text: str, file: str) -> list[CodeType]:
    try:
        return list(codes_in(compile(text, file, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _is_current(function: FunctionType, lines: list[str]) -> bool:
    """Whether a module's file still has the code that was imported from it."""
    code = function.__code__
    is_of_file = function.__globals__.get("__file__") == code.co_filename
    return not is_of_file or code in _codes_of("".join(lines), code.co_filename)


def of_function(value: Any, file_lines: FileLines) -> str:
    """The source of a function or kernel. `file_lines` has files as they were when imported."""
    function = function_of(value)
    assert function is not None
    if wrappers.is_kernel(value) and (text := wrappers.source_of(value)):
        return _dedented(split_lines(text))
    code = function.__code__
    lines = file_lines.get(code.co_filename) or lines_of(function)
    if len(lines) < code.co_firstlineno or function.__name__ == "<lambda>":
        raise Untunable(f"the source of {function.__qualname__} cannot be found")
    if code.co_filename not in file_lines and not _is_current(function, lines):
        raise Untunable(f"{code.co_filename} has changed since it was imported")
    return _dedented(inspect.getblock(lines[code.co_firstlineno - 1 :]))


def methods_of(cls: type) -> list[FunctionType]:
    members = (getattr(v, "__func__", getattr(v, "fget", v)) for v in vars(cls).values())
    own = (function_of(each) for each in members)
    return [f for f in own if f and f.__module__ == cls.__module__ and "<" not in f.__name__]


def of_class(cls: type) -> str:
    methods = [each for each in methods_of(cls) if lines_of(each)]
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    lines = lines_of(methods[0]) if methods else linecache.getlines(file)
    found = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
        if not methods or node.lineno < methods[0].__code__.co_firstlineno <= (node.end_lineno or 0)
    ]
    if not found:
        raise Untunable(f"the source of {cls.__qualname__} cannot be found")
    return _dedented(lines[first_line(found[-1]) - 1 : found[-1].end_lineno])


def register(text: str) -> str:
    """A file name under which Triton and tracebacks find source that is in no file."""
    name = f"<xeforge-{next(_numbers)}>"
    lines = [line.rstrip("\r\n") + "\n" for line in split_lines(text)]
    linecache.cache[name] = (len(text), None, lines, name)
    return name


def load(text: str, live: Mapping[str, Any]) -> dict[str, Any]:
    """Runs a module's source, and then gives these names the user's own objects."""
    namespace: dict[str, Any] = {"__name__": "xeforge_tuned"}
    tree = ast.parse(text)
    for statement in tree.body:
        is_live = isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in live
        if not is_live and withheld.lacks_values(statement):
            raise Untunable("its stored source needs a string that this program does not have")
    exec(compile(withheld.restoring(tree), register(text), "exec", dont_inherit=True), namespace)
    namespace.update(live)
    return namespace
