"""Hands a live model to `port` as a codebase with a workload, and takes its edits back.

A trial run of a copy of the model shows which Triton operations it has.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import json
import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from xeforge._analysis import origins
from xeforge._analysis.files import SourceFile, split_lines
from xeforge._analysis.index import index
from xeforge._analysis.syntax import first_line
from xeforge._compat import wrappers
from xeforge._core import private
from xeforge._core.errors import InputError, describe
from xeforge._core.results import Edit, Origin
from xeforge._edit import withheld
from xeforge._execution.fake_device.marks import tensors_in
from xeforge._execution.workload import saved_model
from xeforge._execution.workload.describe import dtype_name, module_name
from xeforge._execution.workload.instrument import is_installed
from xeforge._runtime import decorator, dispatcher, kernel_path, live_source, patching, snapshot
from xeforge._runtime.call_target import CallTarget
from xeforge._runtime.notices import Untunable
from xeforge._runtime.saving import search_path
from xeforge._runtime.snapshot import LIBRARIES, Snapshot, is_importable

_SCRIPT = "xeforge_script"
"""The module that holds a copy of what the script or the notebook defines."""
_DECORATED = (vars(decorator), vars(kernel_path))


@dataclass
class TrialRun:
    """What one run of the model launched."""

    saved: list[Path] = field(default_factory=list)
    """The calls of decorated functions."""
    kernels: dict[int, Any] = field(default_factory=dict)
    """The kernels that were launched outside any decorated function."""
    modules: set[str] = field(default_factory=set)
    """The modules of the code that led to those launches."""

    @property
    def names(self) -> set[str]:
        return {kernel.fn.__name__ for kernel in self.kernels.values()}

    def watch(self, frame: FrameType, event: str, argument: object) -> None:
        """A `sys.setprofile` hook, which sees each call of a kernel's `run`."""
        if event != "call" or frame.f_code.co_name != "run":
            return
        if not wrappers.is_kernel(kernel := frame.f_locals.get("self")):
            return
        spaces = []
        outer = frame.f_back
        while outer is not None and outer.f_globals is not globals():
            spaces.append(outer.f_globals)
            outer = outer.f_back
        if not any(space is own for space in spaces for own in _DECORATED):
            inner = wrappers.layers(kernel)[-1]
            self.kernels[id(inner)] = inner
            self.modules.update(space.get("__name__", "") for space in spaces)


def _copied(model: torch.nn.Module, inputs: Any) -> Any:
    """Copies the model and its inputs. Only the weights' memory is shared with the original."""
    shared: dict[int, Any] = {
        id(each): torch.nn.Parameter(each.detach(), each.requires_grad)
        for each in model.parameters()
        if type(each) is torch.nn.Parameter
    }
    members = [each for part in model.modules() for each in vars(part).values()]
    shared |= {id(each): each for each in members if wrappers.is_kernel(each)}
    for each in (*members, *tensors_in(inputs)):
        if isinstance(each, torch.Tensor) and not each.is_leaf:  # torch refuses to copy these.
            shared[id(each)] = each.detach().clone().requires_grad_()
    return copy.deepcopy((model, inputs), shared)


def trial_run(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: bool,
    folder: Path,
) -> TrialRun:
    """Runs the copy. The calls of decorated functions are saved in `folder`."""
    found = TrialRun()
    profiler = sys.getprofile()
    model, (args, kwargs) = _copied(model, (args, kwargs))
    dispatcher.forget_all()
    # The backward pass must run in this thread to be seen.
    with torch.autograd.set_multithreading_enabled(False):
        dispatcher.collector.saved = found.saved
        dispatcher.collector.folder = folder
        sys.setprofile(found.watch)
        try:
            saved_model.run(model, args, kwargs, backward)
        finally:
            sys.setprofile(profiler)
            dispatcher.collector.saved = None
    return found


def _package(module: str) -> str:
    return module.partition(".")[0]


def _home_of(value: Any) -> str:
    """The module of a function, kernel or class, and nothing for any other value."""
    code = value if isinstance(value, type) else live_source.function_of(value)
    return (code.__module__ or "") if code else ""


def _is_in_script(value: Any) -> bool:
    """Whether a worker cannot get it by an import."""
    home = _home_of(value)
    if home not in sys.modules or _package(home) in LIBRARIES:
        return False
    name = (live_source.function_of(value) or value).__qualname__
    return not is_importable(home) or "<locals>" in name


class ExportedModel:
    """A live model written to a folder: its pickle, and the source of what its script defines."""

    def __init__(self, folder: Path, trial: TrialRun) -> None:
        self._folder = folder
        self._trial = trial
        self._script = Snapshot("", copies=False, keeps_decorator=True)
        self._path = folder / f"{_SCRIPT}.py"

    def _reference(self, value: Any) -> Any:
        """How a worker finds code that pickle cannot name."""
        function = live_source.function_of(value)
        if not isinstance(value, type) and (function is None or hasattr(value, "__self__")):
            return NotImplemented
        name = (function or value).__name__
        if _is_in_script(value):
            value = live_source.undecorated(value)
            while self._script.objects.get(name, value) is not value:
                name += "_"
            self._script.bind(name, value)
            return saved_model.find, (_SCRIPT, name)
        is_kernel = wrappers.is_kernel(value)
        return (saved_model.find, (_home_of(value), name)) if is_kernel else NotImplemented

    def save(self, model: torch.nn.Module, inputs: tuple[Any, Any]) -> None:
        """Pickles the model for this run's workers. The pickle is deleted with the folder."""
        reference = self._reference

        # Only the pickler that is written in Python lets a string be replaced.
        class Pickler(pickle._Pickler):
            def save(self, value: Any, save_persistent_id: bool = True) -> None:
                if type(value) is str and private.is_from_environment(value):
                    self.save_reduce(withheld.restore, (withheld.withhold(value),))  # type: ignore[attr-defined]
                else:
                    super().save(value, save_persistent_id)  # type: ignore[misc]

            def reducer_override(self, value: Any) -> Any:
                return reference(value)

        pickling = SimpleNamespace(Pickler=Pickler, __name__="pickle")
        try:
            torch.save((model, *inputs), self._folder / "model.pt", pickle_module=pickling)
        except (Untunable, pickle.PickleError, TypeError, AttributeError) as error:
            cause = describe(error)
            hint = "Define it in a module that can be imported, or decorate its launchers."
            raise InputError(f"the model cannot be handed to a worker: {cause}", hint) from None
        if self._script.objects:
            self._add_other_users()
            self._path.write_text(self._text(), encoding="utf-8")

    @cached_property
    def _home(self) -> Any:
        """The module that holds most of the script's definitions."""
        homes = Counter(map(_home_of, filter(_is_in_script, self._script.objects.values())))
        return sys.modules[max(homes, key=lambda name: (not is_importable(name), homes[name]))]

    def _add_other_users(self) -> None:
        """A kernel's other launchers limit how it may change, though the model never calls them."""
        names = self._trial.names
        for name, value in list(vars(self._home).items()):
            if name in self._script.objects or not _is_in_script(value):
                continue
            own = live_source.methods_of(value) if isinstance(value, type) else [value]
            codes = [f.__code__ for f in map(live_source.function_of, own) if f]
            codes += [inner for code in codes for inner in live_source.codes_in(code)]
            if any(names.intersection(code.co_names) for code in codes):
                with contextlib.suppress(Untunable):
                    Snapshot("", copies=False, objects=dict(self._script.objects)).bind(name, value)
                    self._script.bind(name, value)

    def _can_find(self, name: str) -> bool:
        """Whether a patch can find a definition again."""
        found = live_source.undecorated(vars(self._home).get(name))
        return found is self._script.objects.get(name) and _home_of(found) == self._home.__name__

    def _text(self) -> str:
        text = withheld.Withholder(self._script.text, dict(self._script.places)).text()
        lines = split_lines(text)
        for node in reversed(index(text).tree.body):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not self._can_find(node.name):
                lines.insert(first_line(node) - 1, "# xeforge: skip\n")
        return "".join(lines)

    def command(self, where: CallTarget, backward: bool) -> list[str]:
        """The command that runs the saved model, as the workload."""
        here = "cpu" if where.index is None else where.device
        is_casting = torch.is_autocast_enabled(here)
        facts = {
            "sys_path": [str(self._folder), *search_path()],
            "family": where.target.family,
            "index": where.index,
            "autocast": dtype_name(torch.get_autocast_dtype(here)) if is_casting else "",
            "backward": backward,
        }
        given = (str(self._folder / "model.pt"), json.dumps(facts))
        return [sys.executable, "-m", saved_model.__name__, *given]

    @cached_property
    def _modules(self) -> dict[str, Any]:
        """By file: the user's own, and all of each package that has a part in a launch."""
        kernels = self._trial.kernels.values()
        wanted = {_package(name) for name in map(_home_of, kernels)}
        found: dict[str, Any] = {}
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            is_used = name in self._trial.modules or _package(name) in wanted
            is_code = file.endswith(".py") and os.path.isfile(file) and is_importable(name)
            is_candidate = is_code and _package(name) not in LIBRARIES
            if is_candidate and (is_used or not is_installed(os.path.realpath(file))):
                found[os.path.realpath(file)] = module
        return found

    @property
    def files(self) -> list[Path]:
        script = [self._path] if self._path.exists() else []
        return [*map(Path, sorted(self._modules)), *script]

    def _relied_on(self) -> Iterator[str]:
        """The files of the kernels, of their helpers and of the code that leads to them."""
        for kernel in self._trial.kernels.values():
            yield from (os.path.realpath(file) for file, _ in snapshot.survey(kernel).places)
        yield from (p for p, m in self._modules.items() if m.__name__ in self._trial.modules)

    def edits(self, texts: Mapping[str, str]) -> tuple[Sequence[Edit], Sequence[Origin]]:
        """The edits of a bundle, from the new text of each file that has changed."""
        paths = sorted({*texts, *self._relied_on()} & self._modules.keys())
        found = [
            Edit(self._modules[p].__name__, {"": origins.digest(p)}, texts.get(p, ""))
            for p in paths
        ]
        places = [(path, "") for path in paths]
        if self._path.exists() and (after := texts.get(str(self._path))):
            before = SourceFile.read(self._path).text
            names = {name.partition(".")[0] for name in index(before).functions}
            findable = filter(self._can_find, sorted(names))
            requires = {name: patching.digest(self._home, name) for name in findable}
            found.append(Edit(module_name(vars(self._home)), requires, after, before))
            places += self._script.places
        return found, origins.of(places)
