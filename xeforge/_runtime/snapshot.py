"""Writes a function out as a module of its own, with all that it uses and nothing else.

A worker loads that module, and so never runs the user's script or notebook.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import hashlib
import logging
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

import triton
import triton.language as tl

from xeforge._analysis.files import split_lines
from xeforge._analysis.index import dotted_path, loaded, loaded_by
from xeforge._analysis.origins import meaning
from xeforge._compat import wrappers
from xeforge._edit import withheld
from xeforge._runtime import live_source
from xeforge._runtime.live_source import FileLines
from xeforge._runtime.notices import Untunable

LIBRARIES = {"torch", "triton", "numpy", "xeforge", *sys.stdlib_module_names} - {"__main__"}
_READS = ("get", "items", "keys", "values", "index", "copy")


def is_importable(module: str) -> bool:
    """Whether a worker may import it: not the script, nor a module that is still importing."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    is_main = module in ("__main__", "__mp_main__")
    return not is_main and spec is not None and not getattr(spec, "_initializing", False)


def _is_installed(module: str) -> bool:
    return "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")


def _is_changed_in(tree: ast.AST, name: str) -> bool:
    return any(
        dotted_path(node.value) == [name]
        and not (isinstance(node.ctx, ast.Load) and getattr(node, "attr", "get") in _READS)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Subscript)
    )


def _bound_in(container: Any, name: str) -> Any:
    return container.get(name, object()) if isinstance(container, dict) else container.cell_contents


@dataclass
class Snapshot:
    """The source of a self-contained module, built up by binding names to live objects."""

    home: str
    """The module that defines the function."""
    file_lines: FileLines = field(default_factory=dict)
    outer: Mapping[str, Any] = field(default_factory=dict)
    """The local names around its definition."""
    copies: bool = True
    """Whether to copy what other modules of the user's define, so that it can be rewritten."""
    is_lenient: bool = False
    """Whether only the digest is needed."""
    keeps_decorator: bool = False
    objects: dict[str, Any] = field(default_factory=dict)
    live: dict[str, Any] = field(default_factory=dict)
    """The objects that a copy must share with the original."""
    bindings: list[tuple[Any, str, Any]] = field(default_factory=list)
    """Each is a namespace or a cell, a name, and the object that it must go on holding."""
    places: list[tuple[str, str]] = field(default_factory=list)
    """The file and the name of each definition that it depends on."""
    _imports: list[str] = field(default_factory=list)
    _statements: list[str] = field(default_factory=list)
    _digest_parts: list[str] = field(default_factory=list)
    _seen: set[int] = field(default_factory=set)

    @property
    def text(self) -> str:
        imports = sorted(set(self._imports), key=lambda line: ("__future__" not in line, line))
        return "\n\n".join(["".join(f"{line}\n" for line in imports), *self._statements])

    @property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(sorted(set(self._digest_parts))).encode()).hexdigest()[:24]

    def is_stale(self) -> bool:
        """Whether a global or a closure's variable that it uses has been bound anew."""
        return any(_bound_in(each, name) is not value for each, name, value in self.bindings)

    def _import(self, statement: str, own: str, name: str) -> None:
        self._imports.append(statement if name == own else f"{statement} as {name}")
        self._digest_parts.append(f"{name}:{own}")

    def to_source(self, value: Any) -> str:
        """The source of a plain value. Raises `Untunable` for any other."""
        kind = type(value)
        torch = sys.modules.get("torch")
        if kind is float and not math.isfinite(value):
            return f'float("{value}")'
        if kind in (str, bytes):
            withheld.remember(value)
        if value is None or kind in (bool, int, float, str, bytes):
            return repr(value)
        if kind is dict:
            pairs = (f"{self.to_source(k)}: {self.to_source(v)}" for k, v in value.items())
            return "{" + ", ".join(pairs) + "}"
        if kind in (tuple, list):
            items = "".join(f"{self.to_source(each)}, " for each in value)
            return f"({items.rstrip()})" if kind is tuple else f"[{items.rstrip(', ')}]"
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(sorted(map(self.to_source, value)))}])"
        if torch and kind in (torch.dtype, torch.device):
            self.bind("torch", torch)
            return str(value) if kind is torch.dtype else f'torch.device("{value.type}")'
        if kind is logging.Logger:
            self.bind("logging", logging)
            return f"logging.getLogger({value.name!r})"
        if kind in (tl.constexpr, tl.dtype):
            self.bind("triton", triton)
            inner = self.to_source(value.value if kind is tl.constexpr else value.name)
            return f"triton.language.{kind.__name__}({inner})"
        if kind is triton.Config and value.pre_hook is None:
            self.bind("triton", triton)
            given = {k: v for k, v in value.all_kwargs().items() if k not in value.kwargs}
            options = "".join(f", {name}={each!r}" for name, each in given.items())
            return f"triton.Config({self.to_source(value.kwargs)}{options})"
        raise Untunable(f"a {kind.__name__} cannot be handed to another process")

    def _is_library(self, module: str, value: Any) -> bool:
        package = module.partition(".")[0]
        is_other = package != self.home.partition(".")[0] and _is_installed(module)
        return package in LIBRARIES or (is_other and not wrappers.is_kernel(value))

    def _add_to_digest(self, label: str, value: Any) -> None:
        """Makes the digest depend on something that is imported, and not copied."""
        value = live_source.undecorated(value)
        function = live_source.function_of(value)
        if function is None:
            with contextlib.suppress(Untunable):
                self._digest_parts.append(f"{label}={Snapshot('').to_source(value)}")
        elif id(value) not in self._seen and not self._is_library(function.__module__, value):
            self._seen.add(id(value))
            other = Snapshot(function.__module__, copies=False, is_lenient=True, _seen=self._seen)
            with contextlib.suppress(Untunable):
                other.bind(function.__name__, value)
            self._digest_parts += other._digest_parts
            self.places += other.places
            self.bindings += other.bindings

    def _follow_attributes(self, path: list[str], value: Any) -> None:
        """Tracks what the code reaches through `package.module.name`."""
        for name in path[1:]:
            if not isinstance(value, ModuleType) or self._is_library(value.__name__, None):
                return
            owner = value
            value = getattr(value, name, None)
            if isinstance(value, ModuleType):
                if path[0] in sys.modules:
                    self._imports.append(f"import {value.__name__}")
            elif name in vars(owner):
                self._add_to_digest(".".join(path), value)
                self.bindings.append((vars(owner), name, value))
                self.places.append((getattr(owner, "__file__", None) or "", name))

    def _without_decorators(self, text: str, value: Any, scope: Mapping[str, Any]) -> str:
        """The definition with only those decorators that made this very object."""
        node = ast.parse(text).body[0]
        lines = split_lines(text)
        if not isinstance(node, ast.FunctionDef):
            raise Untunable("its source is not one `def`")

        def is_ours(decorator: ast.expr) -> bool:
            root, *rest = dotted_path(getattr(decorator, "func", decorator)) or [""]
            found = reduce(lambda each, name: getattr(each, name, None), rest, scope.get(root))
            return getattr(found, live_source.DECORATOR_MARK, None) is True

        ours = [n for n, each in enumerate(node.decorator_list) if is_ours(each)]
        kept = node.decorator_list[ours[-1] + 1 :] if ours else node.decorator_list
        if wrappers.is_kernel(value):
            count = len(wrappers.layers(value))
            if not kept and count == 1:
                self.bind("triton", triton)
                return "@triton.jit\n" + "".join(lines[node.lineno - 1 :])
            if len(kept) < count:
                raise Untunable(f"the tuner of {node.name} is not written as its decorator")
            kept = kept[-count:]
        elif value is live_source.function_of(value):
            kept = []
        if ours and self.keeps_decorator:
            kept = node.decorator_list[ours[0] :]
        return "".join(lines[(kept[0] if kept else node).lineno - 1 :])

    def _scope(self, functions: list[FunctionType], module: str) -> Iterator[tuple[Any, Any]]:
        """Namespaces, each with the container that holds its names. Later ones win."""
        space = functions[0].__globals__ if functions else vars(sys.modules[module])
        yield space, space
        if functions and "<locals>" in functions[0].__qualname__:
            yield self.outer, None
        for function in functions:
            names = function.__code__.co_freevars
            for name, cell in zip(names, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    yield {name: cell.cell_contents}, cell

    def _copy(self, name: str, value: Any, function: FunctionType | None) -> None:
        """Adds the source of a function or a class, and binds all that it uses."""
        functions = [function] if function else live_source.methods_of(value)
        spaces = list(self._scope(functions, (function or value).__module__))
        scope = {key: each for space, _ in spaces for key, each in space.items()}
        if function:
            text = live_source.of_function(value, self.file_lines)
            text = self._without_decorators(text, value, scope)
        else:
            text = live_source.of_class(value)
        text = re.sub(r"^(def|class)\s+\w+", rf"\1 {name}", text, count=1, flags=re.MULTILINE)
        node: Any = ast.parse(text).body[0]
        shares = any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(node))
        if not self.is_lenient and (shares or (function and "__class__" in scope)):
            raise Untunable(f"{name} uses `global`, `nonlocal` or `super`")
        file = functions[0].__code__.co_filename if functions else ""
        if functions and functions[0].__code__.co_flags & __future__.annotations.compiler_flag:
            self._imports.append("from __future__ import annotations")
        self.places.append((file, (function or value).__qualname__))
        self._digest_parts.append(meaning(node))
        if wrappers.is_kernel(value):
            self._digest_parts.append(f"{name}:{wrappers.configs_of(value)}")
        in_body = loaded_by(node.body)
        for used in sorted(loaded(node) | loaded_by(filter(None, [getattr(node, "returns", 0)]))):
            if used in scope and used not in ("__class__", "__name__"):
                container = next(each for space, each in reversed(spaces) if used in space)
                owner = scope.get("__name__", "") if container is spaces[0][1] else ""
                self.bind(used, scope[used], owner, _is_changed_in(node, used))
                if owner:
                    self.places.append((file, used))
                if used in in_body and container and not isinstance(scope[used], ModuleType):
                    self.bindings.append((container, used, scope[used]))
        for path in filter(None, map(dotted_path, ast.walk(node))):
            self._follow_attributes(path, scope.get(path[0]))
        self._statements.append(text)

    def _bind_code(self, name: str, value: Any, function: FunctionType | None) -> None:
        module = (function or value).__module__
        own = (function or value).__name__
        found = live_source.undecorated(getattr(sys.modules.get(module), own, None))
        is_found = found is value and is_importable(module)
        bases = [base.__qualname__ for base in getattr(value, "__mro__", ())]
        holds_code = function is not None or "_SingleLevelFunction" in bases
        is_wanted = holds_code and (self.copies or module == self.home)
        if is_found and (self._is_library(module, value) or not is_wanted):
            self._import(f"from {module} import {own}", own, name)
            self._add_to_digest(name, value)
        elif module.partition(".")[0] in LIBRARIES:
            raise Untunable(f"{own} cannot be imported")
        else:
            self._copy(name, value, function)
            if not holds_code:
                self.live[name] = value

    def _bind_value(self, name: str, value: Any, owner: str, is_changed: bool) -> None:
        is_shared = True
        try:
            text = self.to_source(type(value)() if is_changed and not value else value)
            self._statements.append(f"{name} = {text}\n")
            if not is_changed:
                self._digest_parts.append(f"{name}={text}")
            is_shared = isinstance(value, list | dict | set) or "torch.device" in text
        except (Untunable, TypeError, RuntimeError) as error:
            if is_changed and type(value) in (list, dict, set):
                self._statements.append(f"{name} = {type(value).__name__}()\n")
            elif is_importable(owner):
                self._imports.append(f"from {owner} import {name}")
            elif not self.is_lenient:
                raise Untunable(f"it reads the global `{name}`, and {error}") from None
        if is_shared:
            self.live[name] = value

    def bind(self, name: str, value: Any, owner: str = "", is_changed: bool = False) -> None:
        """Makes the module define `name` as `value`. `owner` is the module whose global it is."""
        value = live_source.undecorated(value)
        if name in self.objects:
            old = self.objects[name]
            is_equal = type(old) is type(value) in (int, float, str, tl.constexpr) and old == value
            if old is not value and not is_equal and not self.is_lenient:
                raise Untunable(f"`{name}` stands for two things in the code that it uses")
            return
        self.objects[name] = value
        function = live_source.function_of(value)
        if isinstance(value, ModuleType):
            if not is_importable(own := value.__name__) and own.partition(".")[0] not in LIBRARIES:
                raise Untunable(f"it uses the module {own}, which a worker must not run")
            self._import(f"import {own}", own, name)
        elif function or isinstance(value, type) or type(value) is type(len):
            self._bind_code(name, value, function)
        else:
            self._bind_value(name, value, owner, is_changed)


def take(
    value: Any, name: str, file_lines: FileLines, outer: Mapping[str, Any], *, copies: bool = True
) -> Snapshot:
    """A function's snapshot. It copies other modules' kernels and launchers too, if it can."""
    function = live_source.function_of(value)
    assert function is not None
    found = Snapshot(function.__module__, file_lines, outer, copies, objects={name: value})
    try:
        found._copy(name, value, function)
    except Untunable:
        if not copies:
            raise
        return take(value, name, file_lines, outer, copies=False)
    return found


def survey(value: Any) -> Snapshot:
    """A snapshot of a function, kernel or class, of which only the digest and places count."""
    value = live_source.undecorated(value)
    own = live_source.function_of(value) or value
    found = Snapshot(own.__module__ or "", copies=False, is_lenient=True)
    found._digest_parts.append(own.__qualname__)
    with contextlib.suppress(Untunable):
        found.bind(own.__name__ if own.__name__.isidentifier() else "unnamed", value)
    return found
