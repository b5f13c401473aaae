"""Findings about what keeps a file from being right on its target, or on the user's Triton."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from xeforge._analysis import syntax
from xeforge._analysis.blocks import forms
from xeforge._analysis.index import Module, index, own_nodes
from xeforge._backends import backend_for
from xeforge._core.calls import Operation
from xeforge._core.errors import XeforgeError
from xeforge._core.evidence import Finding
from xeforge._core.target import Target
from xeforge._edit.block_survey import Line
from xeforge._perf.launch_analyzer import LaunchAnalyzer

NOT_IN_VERSION = "not-in-version"
_SOURCE = "the source"
_BLOCK_WORDS = re.compile("|".join((forms.MAKE, "advance", *forms.BLOCK_ONLY)))


def _error(name: str, line: int, message: str, origin: str = _SOURCE, kernel: str = "") -> Finding:
    return Finding(name, line, message, origin, kernel, severity="error")


def lines_of(module: Module, operation: Operation, file: str) -> set[int]:
    """The lines that an operation may depend on."""
    roots = [*module.named(operation.kernels), *operation.helpers]
    if operation.entry.file == file:
        roots.append(operation.entry.function)
    return syntax.lines_of(module.needed_by(roots))


def _removed(module: Module, node: ast.AST) -> str:
    """What a call uses of block pointers, if anything."""
    form = forms.form_of(module, node)
    if form is None or not form.needs_block:
        return ""
    return next((f"`{n}`" for n in forms.BLOCK_ONLY if n in form.given), f"tl.{form.name}")


def _block_pointers(module: Module, version: str) -> Iterator[Finding]:
    """One where each is made. A function that only uses them gets one at its first use."""
    for _, function in module.definitions:
        calls = [(node, what) for node in own_nodes(function) if (what := _removed(module, node))]
        made = [pair for pair in calls if pair[1].endswith(forms.MAKE)]
        is_helper = forms.MAKE in module.text and function.name in module.called_by_kernels
        # A helper's block pointers are reported where its caller makes them.
        first_use = calls[:1] if function in module.jitted and not is_helper else []
        for node, what in made or first_use:
            assert isinstance(node, ast.Call)
            yield _error(NOT_IN_VERSION, node.lineno, f"Triton {version} has no {what}")


def surplus_values(module: Module) -> Iterator[tuple[ast.Tuple, list[ast.expr]]]:
    """As in `i, j = a, b, c`, where Triton before 3.9 passed over `c`."""
    for node in (node for kernel in module.jitted for node in own_nodes(kernel)):
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values) as whole):
                is_plain = not any(isinstance(each, ast.Starred) for each in (*names, *values))
                if is_plain and len(values) > len(names):
                    yield whole, values[len(names) :]


def _as_read(module: Module, target: Target, working: Collection[int] = ()) -> list[Finding]:
    """On the `working` lines, which run on the target, a test for CUDA is no error."""
    backend = backend_for(target)
    obstacles = [o for o in backend.obstacles(module) if not (o.may_be_meant and o.line in working)]
    obstacles += backend.misspellings(module)
    found = [_error(each.id, each.line, each.message) for each in obstacles]
    if target.has_block_pointers:
        return found
    if _BLOCK_WORDS.search(module.text):
        found += _block_pointers(module, target.triton)
    message = f"Triton {target.triton} refuses more values than there are names to take them"
    return found + [_error("surplus-values", n.lineno, message) for n, _ in surplus_values(module)]


def _unique(found: Sequence[Finding]) -> list[Finding]:
    first = {(finding.line, finding.id): finding for finding in reversed(found)}
    return [first[key] for key in sorted(first)]


def with_reasons(findings: Iterable[Finding], reasons: Mapping[Line, str]) -> list[Finding]:
    """Adds why each block pointer stays. `reasons` are from a survey of one file, named ""."""
    return [
        replace(f, message=f"{f.message}, and this one cannot be rewritten: {reason}")
        if f.id == NOT_IN_VERSION and (reason := reasons.get(("", f.line)))
        else f
        for f in findings
    ]


def static_errors(module: Module, target: Target) -> list[Finding]:
    """Those that reading alone shows: one for each id and line."""
    return _unique(_as_read(module, target))


def _as_compiled(analyzer: LaunchAnalyzer, operation: Operation) -> Iterator[Finding]:
    """What only the IR shows: float64, and assembly behind a test or in another file."""
    target = analyzer.target
    variant = analyzer.variant
    wrong = f"PTX assembly can give wrong results on {analyzer.backend.vendor}, with no error"
    messages = {"PTX": ("inline-ptx", wrong)}
    if not target.fp64_tflops:
        remedy = "--precision fp32 lets kernels do without"
        messages["fp64"] = "fp64", f"the {target.name} has no float64 ({remedy})"
    for use in analyzer.all_uses([operation]):
        definition = index(variant.text).kernels.get(use.view.kernel)
        for what, file, line in sorted(use.view.vendor_ops):
            if what in messages:
                name, message = messages[what]
                if os.path.realpath(file) != variant.setup.path:
                    message += f", at {os.path.basename(file)}:{line}"
                    line = definition.lineno if definition else use.view.line
                yield _error(name, line, message, "front end", use.view.kernel)


def _as_run(analyzer: LaunchAnalyzer, operation: Operation) -> Finding:
    variant = analyzer.variant
    reason = variant.obstacle(operation)
    place = re.search(rf"{re.escape(os.path.basename(variant.setup.path))}:(\d+)$", reason)
    function = index(variant.text).functions.get(operation.entry.function)
    line = int(place[1]) if place else function.lineno if function else 1
    return _error("not-portable", line, analyzer.backend.fails_alone(reason), "a replay")


def errors(analyzer: LaunchAnalyzer, operations: Sequence[Operation]) -> list[Finding]:
    """For the whole file: one for each id and line."""
    variant = analyzer.variant
    target = analyzer.target
    module = index(variant.text)
    if not analyzer.backend.needs_kernel_port:
        return static_errors(module, target)
    own = {op.name: lines_of(module, op, variant.setup.file) for op in operations}
    needs_port = analyzer.backend.needs_port
    failing = [op for op in operations if needs_port and not variant.platform(op)]
    working = {line for op in operations if op not in failing for line in own[op.name]}
    working -= {line for op in failing for line in own[op.name]}
    found = _as_read(module, target, working)
    for operation in operations:
        try:
            found += _as_compiled(analyzer, operation)
        except XeforgeError:
            continue  # It is declined for the same reason.
    for operation in failing:
        if not any(finding.line in own[operation.name] for finding in found):
            found.append(_as_run(analyzer, operation))
    return _unique(found)


def own_errors(analyzer: LaunchAnalyzer, operations: Sequence[Operation]) -> list[Finding]:
    """Those in the operations' own lines, and not in the statements that call them."""
    module = index(analyzer.variant.text)
    file = analyzer.variant.setup.file
    lines = {line for each in operations for line in lines_of(module, each, file)}
    return [each for each in errors(analyzer, operations) if each.line in lines]
