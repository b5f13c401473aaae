"""The call path of a decorated launcher. A warm call is one generated key and a lookup."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from xeforge._analysis.index import dotted_path
from xeforge._core.errors import describe
from xeforge._runtime import guards, keys, live_source
from xeforge._runtime.dispatcher import Dispatch, Dispatcher, generate, is_plain, type_of
from xeforge._runtime.keys import ArgumentOutline, Lookup
from xeforge._runtime.live_source import Decorated
from xeforge._runtime.notices import Untunable

_TEMPLATE = """
def generated{signature}:
{guards}
    return None if {rebinding} else ({key}, _xf_grad(), _xf_casts() and _xf_modes(), {version})
"""


def _attributes(decorated: Decorated) -> dict[str, set[tuple[str, ...]]]:
    """By name, the chains of attributes that the function reads. An empty one is the object."""
    found: dict[str, set[tuple[str, ...]]] = {}
    with contextlib.suppress(Untunable):
        tree = ast.parse(live_source.of_function(decorated.original, decorated.file_lines))
        inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        for node in (node for node in ast.walk(tree) if node not in inner):
            if path := dotted_path(node):
                found.setdefault(path[0], set()).add(tuple(path[1:]))
    return found


class _Source(str):
    """Text that a printed signature shows without quotes."""

    __repr__ = str.__str__


class LauncherPath(Dispatcher):
    """Dispatches calls of a launcher, by a key function that is generated from `_TEMPLATE`."""

    def __init__(self, decorated: Decorated) -> None:
        super().__init__(decorated)
        self._signature = inspect.signature(self.original)
        self._paths = _attributes(decorated)
        self._version = 0
        self.key: Callable[..., Any] = lambda *args, **kwargs: None
        if any(("saved_tensors",) in paths for paths in self._paths.values()):
            # Checkpointing lets them be unpacked only once.
            self._paths = {}
            self.give_up("it reads `saved_tensors`: decorate the function that it hands them to")

    def _key_of(self, name: str) -> str:
        """The expression for an argument's part of the exact key."""
        kind = self._types[name]
        if kind is torch.Tensor:
            layout = f"{name}.is_contiguous() or {name}.stride()"
            return f"{self.dtype_key(name)}, {name}.shape, {layout}, {name}.requires_grad"
        if kind is float or (kind is int and keys.VARYING.search(name)):
            return f"{name}.__class__"
        if kind in (int, bool, str, type(None)):
            return name
        return f"_xf_exactly(_xf_parts({name}, _xf_paths.get({name!r}, ())), _xf_storages)"

    def _regenerate(self) -> None:
        rebinding, names = self.rebinding_test()
        keyed = [n for n, t in self._types.items() if t is torch.Tensor or self._key_of(n) == n]
        statements, outcomes = guards.inlined(self.guards, keyed)
        key = keys.exact_key(self._types, [*map(self._key_of, self._types), *outcomes])
        state = key, statements, rebinding, list(map(id, names.values()))
        if state == self._generated_from:
            return
        own = self._signature.parameters
        bare = [
            p.replace(
                annotation=p.empty,
                default=p.empty if p.default is p.empty else _Source(f"_xf_own[{name!r}].default"),
            )
            for name, p in own.items()
        ]
        self._version += 1
        self._generated_from = state
        source = _TEMPLATE.format(
            signature=inspect.Signature(bare),
            guards=statements,
            rebinding=rebinding,
            key=key,
            version=self._version,
        )
        names |= {"_xf_own": own, "_xf_paths": self._paths, "_xf_modes": keys.modes}
        names |= {"_xf_parts": keys.view_of, **keys.NAMES, **guards.NAMES}
        names |= {"_xf_grad": torch.is_grad_enabled, "_xf_casts": torch._C._is_any_autocast_enabled}
        self.key = generate(source, names)

    def _recover(self, dispatch: Dispatch, error: Exception, args: Any, kwargs: Any) -> Any:
        if not (dispatch.result and dispatch.result.only_reads):
            self.give_up(f"its tuned version failed: {describe(error)}")
            raise error  # It may have changed an argument, so it cannot be run again.
        # If this raises too, the fault is the caller's.
        value = dispatch.running(self.original)(*args, **kwargs)
        self.give_up(f"its tuned version fails: {describe(error)}")
        return value

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """What to call, and unless that is the original, what to do if it raises."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:
            return self.original, None
        bound.apply_defaults()
        given = {n: keys.view_of(v, self._paths.get(n, ())) for n, v in bound.arguments.items()}
        if not is_plain(given):
            return self.original, None
        outline = ArgumentOutline(given)
        # With no tensor that needs one, it does not matter whether gradients are on.
        needs_grad = any(tensor.requires_grad for tensor in outline.tensors)
        extra = keys.modes() if needs_grad else keys.modes().removesuffix("grad").strip()
        lookup = Lookup(outline, extra, lambda _: True, lambda _: (given, None), bound.arguments)
        dispatch = self.dispatch(lookup)
        recover = partial(self._recover, dispatch) if dispatch.result else None
        run = dispatch.running(dispatch.function), recover
        with self.lock:
            for name, value in bound.arguments.items():
                kind = type_of(value)
                self._types[name] = kind if self._types.get(name, kind) is kind else None
            self._regenerate()
            if dispatch.is_cacheable and (key := self.key(*args, **kwargs)) is not None:
                self.remember(key, run)
        return run
