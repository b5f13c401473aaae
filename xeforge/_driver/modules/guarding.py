"""Makes a plain model's new `forward` a fast path, with a guard and the original behind it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence

from xeforge._analysis.classes import edits_construction
from xeforge._analysis.index import Module, index, mentioned, own_nodes, parameters
from xeforge._analysis.syntax import code_of, first_line
from xeforge._core import modules
from xeforge._core.calls import Call, Operation
from xeforge._core.errors import Fault, WorkerError
from xeforge._core.verdicts import Verdict
from xeforge._driver.workspace import Workspace
from xeforge._edit import names
from xeforge._edit.definitions import source_lines
from xeforge._edit.editor import Editor
from xeforge._execution.workload import selection
from xeforge._execution.workload.resize import SCALAR, places
from xeforge._passes.offload import patch
from xeforge._passes.offload.chains import Untranslatable
from xeforge._passes.offload.model_guards import ModelGuard, layer_path
from xeforge._passes.offload.patch import FastPath, Region
from xeforge._verify.domain import huge_tensors
from xeforge._verify.sizes import Dim

_JOB = "xeforge._driver.modules.jobs.steady_layouts"
_ROOM = 4
_LEAST_BOUND = 1024
_USUAL_BOUND = 16384


def _assignments(function: ast.FunctionDef) -> Iterator[tuple[str, ast.AST]]:
    """The attributes that it gives a value, each with its target."""
    for node in own_nodes(function):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node), node


def _with_dropped_attributes(root: Module, draft: Module, constructor: str) -> Module:
    """A draft has no use for the layers that it has fused, but the original behind it has."""
    old, new = (each.functions.get(constructor) for each in (root, draft))
    if old is None or new is None:
        return draft
    kept = {name for name, _ in _assignments(new)}
    dropped = [root.statement(node) for name, node in _assignments(old) if name not in kept]
    editor = Editor(draft)
    for statement in dict.fromkeys(each for each in dropped if each in old.body):
        editor.insert_below(new.body[-1], Editor(root).excerpt(statement))
    return index(editor.result())


def _reached(module: Module, function: str) -> list[ast.FunctionDef]:
    return [each for each in module.reachable([function]) if each not in module.jitted]


def _only_called(module: Module, functions: Collection[ast.FunctionDef]) -> set[str]:
    """The attributes, such as `self.conv`, of which every use is a call."""
    called: set[str] = set()
    others: set[str] = set()
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            is_called = getattr(module.parents[node], "func", None) is node
            (called if is_called else others).add(ast.unparse(node))
    return called - others


def _guard(root: Workspace, operation: Operation, draft: Module, call: Call) -> ModelGuard:
    forward = operation.entry.function
    before = index(root.text)
    verifier = next(each for each in root.operations.verifiers if each.operation is operation)
    dims = verifier.reference.learn(call).dims
    varied = {site for dim in dims for site in (*dim.places, *dim.scaled, *dim.shifted)}
    with root.current.variant.with_text(draft.text) as version:
        try:
            layouts = version.ask(_JOB, operation.entry, call)
        except WorkerError as error:
            raise Fault("compile", f"it cannot be constructed: {error.message}") from None
    model = modules.model_of(call)
    kinds = {layer.cls.qualname for _, layer in modules.layers(*model) if layer.cls}
    old = [f for kind in kinds for f in _reached(before, kind + modules.FORWARD)]
    new = _reached(draft, forward)
    read = [set[str]().union(*map(mentioned, side)) for side in (old, new)]
    together = [dim.places for dim in dims]
    called = _only_called(draft, new)
    return ModelGuard(call, read[0], read[1], called, layouts, together, varied, before)


def _as_function(module: Module, method: ast.FunctionDef, name: str) -> str:
    if "super" in mentioned(method):
        raise Fault("structure", "the new forward cannot be given a guard, since it uses super()")
    return Editor(module).excerpt(method).replace(f"def {method.name}", f"def {name}", 1)


def _check_signature(old: ast.FunctionDef, new: ast.FunctionDef) -> None:
    if old.args.vararg or old.args.kwarg:
        raise Fault("structure", "a forward that takes *args or **kwargs cannot be given a guard")
    if len(parameters(old)) != len(parameters(new)):
        raise Fault("structure", f"forward must keep its parameters: ({ast.unparse(old.args)})")


def _upper_bound(call: Call, dims: Sequence[Dim]) -> str:
    """For the one size that is far larger. It leaves room for all on which results are compared."""
    sizes = places(call)
    far = [dim for dim in dims if sizes.get(dim.places[0], 0) > _ROOM * dim.recorded]
    for path, axis in far[0].places if len(far) == 1 else ():
        least = max(_ROOM * far[0].recorded, _LEAST_BOUND)
        wanted = max(_USUAL_BOUND, 1 << (least - 1).bit_length())
        bound = min(wanted, 1 << (sizes[path, axis] - 1).bit_length() - 1)
        if axis != SCALAR and bound >= least:
            return f"{layer_path(path)}.shape[{axis}] <= {bound}"
    return ""


def size_test(root: Workspace, failed: Sequence[Verdict], tests: Sequence[str]) -> str:
    """One more test, to shut out the size at which a plain model's draft raised or did not launch.

    Only one size gets an upper bound, since no call would have two at theirs.
    """
    inputs = {verdict.input for verdict in failed}
    for verifier in root.operations.verifiers:
        case = verifier.refused
        if case and str(case) in inputs:
            if empty := [path for path, spec in case.call.tensors().items() if not spec.numel]:
                return f"{layer_path(empty[0])}.numel() > 0"
            if not any("<=" in test for test in tests):
                call = max(verifier.operation.calls, key=selection.weight)
                return _upper_bound(case.call, verifier.reference.learn(call).dims)
    return ""


def with_wide_offsets(text: str, failed: Sequence[Verdict]) -> str:
    """A draft whose offsets overflow, with program ids of 64 bits. No guard bounds its tensors."""
    if not any(verdict.input.startswith(huge_tensors.LABEL) for verdict in failed):
        return text
    module = index(text)
    editor = Editor(module)
    for node in (node for kernel in module.jitted for node in ast.walk(kernel)):
        is_cast = getattr(module.parents.get(node), "attr", "") == "to"
        if isinstance(node, ast.Call) and module.builtin(node) == "program_id" and not is_cast:
            editor.wrap(node, "", f".to({editor.tl('int64')})")
    return editor.result()


def with_original_behind(
    root: Workspace, operations: Collection[Operation], text: str, sizes: Sequence[str] = ()
) -> tuple[str, str]:
    """A draft as it may be written, and its guard in words. Raises `Fault`.

    Any draft but a plain model's stays as it is. `sizes` are more tests for the guard.
    """
    operation = next(filter(modules.is_plain_model, operations), None)
    if operation is None:
        return text, ""
    forward = operation.entry.function
    before = index(root.text)
    constructor = forward.removesuffix(modules.FORWARD) + ".__init__"
    draft = _with_dropped_attributes(before, index(text), constructor)
    old, new = before.functions[forward], draft.functions[forward]
    if code_of(old) == code_of(new) and edits_construction(before, draft):
        return draft.text, ""
    _check_signature(old, new)
    call = max(operation.calls, key=selection.weight)
    editor = Editor(draft)
    restored = source_lines(before, old) + editor.newline
    editor.replace_lines(first_line(new), new.end_lineno or 0, restored)
    both = index(editor.result())
    taken = {name.removesuffix("_on_gpu") for name in names.in_module(draft) if "_on_gpu" in name}
    stem = names.claim("_forward", taken, numbered=True)
    region = Region(root.path, both, forward, forward, stem)
    try:
        guard = _guard(root, operation, draft, call)
        launcher = _as_function(draft, new, region.launcher)
        conditions = [*guard.conditions(), *sizes]
        fast = FastPath(conditions, guard.main, f"{guard.main}.numel()", (), [launcher])
        written = patch.patched({region: fast}, needs_triton=True)
    except Untranslatable as error:
        raise Fault("structure", error.message) from None
    words = "no gradient is needed, and dtypes, layouts and the layers' settings are as recorded"
    return written, ", ".join([*sizes, words])
