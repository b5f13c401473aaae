"""Applies a bundle's patch to the modules of a running process. No file changes.

Functions and kernels are changed in place, so whoever holds a reference gets the new version.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from xeforge._analysis import origins
from xeforge._analysis.files import SourceFile
from xeforge._analysis.index import Module, bound, bound_by, index, loaded
from xeforge._analysis.syntax import code_of, first_line
from xeforge._compat import wrappers
from xeforge._core.errors import describe
from xeforge._core.results import Edit, ModelPatch
from xeforge._edit import withheld
from xeforge._runtime import call_target, live_source, options, snapshot
from xeforge._runtime.notices import Untunable, warn_once

Step = Callable[[], object]
_FORMAT_1 = (
    "it is of format 1, whose edits may be wrong for calls unlike the example's. "
    "Make it again with `optimize_module`"
)
_applied: list[ModelPatch] = []


def digest(module: ModuleType, name: str) -> str:
    """The digest of one of a module's definitions, or with no name, of its file."""
    if not name:
        return origins.digest(getattr(module, "__file__", None) or "")
    return snapshot.survey(vars(module)[name]).digest if name in vars(module) else ""


def _module_for(edit: Edit) -> ModuleType:
    """The module that an edit fits. A script is never imported, and may have a new name."""
    found = [importlib.import_module(edit.module)] if "" in edit.requires else []
    found = found or [sys.modules[n] for n in (edit.module, "__main__") if n in sys.modules]
    stale = [[n for n, own in edit.requires.items() if digest(m, n) != own] for m in found]
    if all(stale):
        raise Untunable(f"it is stale: {stale[0][0] or edit.module} has changed since")
    return found[stale.index([])]


def _outline(module: Module, statement: ast.stmt) -> ast.stmt:
    """The statement without the bodies of plain functions, which running it does not run."""
    jitted = {each.lineno for each in module.jitted}
    frame = copy.deepcopy(statement)
    for node in ast.walk(frame):
        if isinstance(node, ast.FunctionDef) and node.lineno not in jitted:
            node.body = []
    return frame


def _reads(statement: ast.stmt) -> set[str]:
    """The names that running it reads."""
    frame = copy.deepcopy(statement)
    for node in ast.walk(frame):
        if isinstance(node, ast.FunctionDef):
            node.body = []
    return loaded(frame) | {each.name for each in ast.walk(frame) if isinstance(each, ast.alias)}


def _named(space: Mapping[str, Any], name: str) -> FunctionType | None:
    found = None
    for part in name.split("."):
        found = space.get(part)
        space = getattr(found, "__dict__", {})
    return live_source.function_of(getattr(found, "__func__", getattr(found, "fget", found)))


def _replace_kernel(old: Any, new: Any) -> None:
    """Changes the kernel in place, and rebinds its names, since `torch.compile` looks into it."""
    wrappers.become(old, new)
    for space in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
        for name in [name for name, value in list(space.items()) if value is old]:
            space[name] = new


class _ModulePatch:
    """One module's edit. Statements that changed are run again, and functions get new code."""

    def __init__(self, edit: Edit) -> None:
        self.module = _module_for(edit)
        self.is_file = "" in edit.requires
        self.space = vars(self.module)
        self.original = dict(vars(self.module))
        before = SourceFile.read(self.space["__file__"]).text if self.is_file else edit.before
        self.old = index(before)
        self.new = index(edit.after or before)
        self.file = live_source.register(self.new.text)
        tree = withheld.restoring(ast.parse(self.new.text))
        self.code = compile(tree, self.file, "exec", dont_inherit=True)
        old = self._statements(self.old)
        known = {(owner, origins.meaning(_outline(self.old, each))) for owner, each in old}
        self.statements = list(self._statements(self.new))
        self.due = {
            statement
            for owner, statement in self.statements
            if (owner, origins.meaning(_outline(self.new, statement))) not in known
            # A script's copy has imports that the script itself does without.
            or (isinstance(statement, ast.Import) and not bound(statement) <= self.original.keys())
        }

    def _statements(self, module: Module) -> Iterator[tuple[str, ast.stmt]]:
        """Each statement with its class, if that exists already: a class is patched in place."""
        for statement in module.tree.body:
            if isinstance(statement, ast.ClassDef) and statement.name in self.original:
                yield from ((statement.name, each) for each in statement.body)
            else:
                yield "", statement

    def _renewed(self, renewed: set[str]) -> set[str]:
        """The names that get new values, so that what was built from them must be rebuilt."""
        found = {n for n, meaning in self.old.imports.items() if self.new.imports.get(n) != meaning}
        for owner, statement in self.statements:
            if isinstance(statement, ast.ImportFrom):
                found |= bound_by(each for each in statement.names if each.name in renewed)
            elif statement in self.due and not owner and not isinstance(statement, ast.Import):
                kernels = [each for each in self.new.jitted if each.decorator_list]
                if statement not in kernels:
                    found |= bound(statement)
        return found & self.original.keys()

    def propagate(self, renewed: set[str]) -> bool:
        """Adds to `renewed`, and marks what reads those names as due. True if either has grown."""
        size = len(renewed) + len(self.due)
        renewed |= self._renewed(renewed)
        plain = [(o, s) for o, s in self.statements if not isinstance(s, ast.Import)]
        rebound = {(o, name) for o, s in plain if s in self.due for name in bound(s)}
        for owner, statement in plain if renewed or self.due else ():
            binds = {(owner, name) for name in bound(statement)}
            if binds & rebound or _reads(statement) & renewed:
                self.due.add(statement)
        return len(renewed) + len(self.due) > size

    def run(self) -> list[Step]:
        """Runs the statements that are due, and returns the steps that cannot be undone."""
        steps: list[Step] = []
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        for owner, statement in self.statements:
            if statement in self.due:
                if owner and "super" in loaded(statement):
                    raise Untunable(f"a method of {owner} that calls `super` cannot be replaced")
                if withheld.lacks_values(statement):
                    raise Untunable("it needs a string that this program does not have")
                tree = withheld.restoring(ast.Module([copy.deepcopy(statement)], []))
                members: dict[str, Any] = {}
                code = compile(tree, self.file, "exec", flags, dont_inherit=True)
                exec(code, self.space, members if owner else self.space)
                steps += [partial(setattr, self.original[owner], n, v) for n, v in members.items()]
        own = bound_by(self.old.tree.body)
        for name, old in self.original.items():
            if (new := self.space[name]) is old or name.startswith("__"):
                continue
            if name not in own:
                raise Untunable(f"it needs the name {name}, which {self.module.__name__} uses")
            if all(wrappers.is_kernel(k) and live_source.undecorated(k) is k for k in (old, new)):
                steps.append(partial(_replace_kernel, old, new))
        return steps

    def _live_functions(self, name: str, node: ast.FunctionDef, others: Sequence[Any]) -> list[Any]:
        """The functions that a `def` has made. Wrappers and closures hide some from their name."""
        found = [*filter(None, [_named(self.original, name)]), *(others if self.is_file else ())]
        return [
            each
            for each in found
            if each.__globals__ is self.space and each.__code__.co_qualname == name
            if not self.is_file or each.__code__.co_firstlineno == first_line(node)
        ]

    def _swap(self, function: FunctionType, code: CodeType) -> None:
        function.__code__ = code
        fresh = _named(self.space, code.co_qualname)
        if fresh and fresh.__code__ == code:  # Its `def` has run again.
            function.__defaults__ = fresh.__defaults__
            function.__kwdefaults__ = fresh.__kwdefaults__

    def swaps(self, functions: Sequence[FunctionType]) -> Iterator[Step]:
        """The steps that give existing functions their new code."""
        codes = {(c.co_qualname, c.co_firstlineno): c for c in live_source.codes_in(self.code)}
        for name in self.old.functions.keys() & self.new.functions.keys():
            both = ([n for own, n in m.definitions if own == name] for m in (self.old, self.new))
            for old, new in zip(*both, strict=False):
                is_global_kernel = new in self.new.jitted and "<locals>" not in name
                if is_global_kernel or code_of(old) == code_of(new):
                    continue
                for function in self._live_functions(name, old, functions):
                    code = codes[name, first_line(new)]
                    is_alike = code.co_freevars == function.__code__.co_freevars
                    if new in self.new.jitted or not is_alike:
                        raise Untunable(f"{name} was made before the bundle was applied")
                    yield partial(self._swap, function, code)

    def undo(self) -> None:
        for name in self.space.keys() - self.original.keys():
            del self.space[name]
        self.space.update(self.original)

    def kernels(self) -> Iterator[Any]:
        owners = [self.module, *filter(inspect.isclass, self.space.values())]
        members = (each for owner in owners for each in vars(owner).values())
        return (each for each in members if wrappers.is_kernel(each))


def _run_in_order(targets: Sequence[_ModulePatch]) -> list[Step]:
    """Runs the patches in an order that works, since one may import a name new in another."""
    for first in targets[:-1]:
        try:
            steps = first.run()
        except ImportError:
            first.undo()
            continue
        return steps + _run_in_order([each for each in targets if each is not first])
    return (targets[-1].run() + _run_in_order(targets[:-1])) if targets else []


def _apply(patch: ModelPatch) -> None:
    targets = [_ModulePatch(edit) for edit in patch.edits]
    renewed: set[str] = set()
    is_growing = True
    while is_growing:
        is_growing = any(each.propagate(renewed) for each in targets)
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    with contextlib.ExitStack() as on_failure:
        for each in targets:
            on_failure.callback(each.undo)
        swaps = [step for each in targets for step in each.swaps(functions)]
        steps = _run_in_order(targets) + swaps
        on_failure.pop_all()
    for step in steps:
        step()
    for kernel in (kernel for each in targets for kernel in each.kernels()):
        wrappers.forget_compiled(kernel)


def _fitting(patches: Sequence[ModelPatch], where: call_target.CallTarget) -> ModelPatch:
    """The last of a model's patches that is for this target and this Triton."""
    here = where.target.name
    fitting = [
        patch
        for target in (*where.aliases, here)
        for patch in patches
        if (patch.target, patch.triton) == (target, wrappers.VERSION)
    ]
    if current := [patch for patch in fitting if not patch.is_format_1]:
        return current[-1]
    if fitting:
        raise Untunable(_FORMAT_1)
    targets = sorted({each.target for each in patches})
    problem = f"it is for {', '.join(targets)}, and this is {here}"
    if versions := sorted({each.triton for each in patches if each.target == here}):
        problem = f"it is for Triton {', '.join(versions)}, and this is {wrappers.VERSION}"
    if where.index is not None and call_target.has_unlike_gpus(where.device):
        problem += " (it goes by the current GPU, so make the model's current first)"
    raise Untunable(problem)


def apply(patches: Sequence[ModelPatch]) -> None:
    """Applies the patches for this machine. One that does not fit warns, and changes nothing."""
    try:
        # With no GPU, this also gives the model's kernels somewhere to run.
        where = call_target.of((), options.gathered({}), [each.target for each in patches])
    except Untunable as error:
        warn_once(error.args, f"the bundle is not used, since {error}")
        return
    for name in dict.fromkeys(each.name for each in patches):
        try:
            patch = _fitting([each for each in patches if each.name == name], where)
            if all(each.edits != patch.edits for each in _applied):
                _apply(patch)
                _applied.append(patch)
        except Exception as error:
            cause = describe(error)
            message = f"{name} runs as it was, and not as its bundle has it: {cause}"
            warn_once((name, cause), message)
