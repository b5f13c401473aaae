"""Findings about what keeps a file from being right on Intel, or on the user's Triton."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Sequence

from xeforge._evidence.examiner import Examiner
from xeforge._records import vendors
from xeforge._records.calls import Operation
from xeforge._records.errors import XeforgeError
from xeforge._records.evidence import Finding
from xeforge._records.target import Target
from xeforge._source import portability
from xeforge._source.index import Module, index

_SOURCE = "the source"


def _error(name: str, line: int, message: str, origin: str = _SOURCE, kernel: str = "") -> Finding:
    return Finding(name, line, message, origin, kernel, severity="error")


def lines_of(module: Module, operation: Operation, file: str) -> set[int]:
    """The lines that an operation may depend on."""
    roots = module.named(operation.kernels)
    roots += [operation.entry.function] * (operation.entry.file == file)
    return portability.lines_of(portability.needed_by(module, roots))


def _spellings(module: Module, target: Target) -> Iterator[Finding]:
    version = target.triton
    for mode in (
        portability.misspelled_grf_modes(module.tree, version) if target.is_intel_gpu else ()
    ):
        wanted = vendors.grf_mode(str(mode.value), version)
        yield _error("grf-spelling", mode.lineno, f"Triton {version} spells this mode {wanted!r}")
    for node in (node for kernel in module.jitted for node in ast.walk(kernel)):
        name = module.builtin(node)
        removed = name == "make_block_ptr" and vendors.release(version) >= (3, 9)
        if removed or (name == "make_tensor_descriptor" and not vendors.has_descriptors(version)):
            assert isinstance(node, ast.Call)
            yield _error("not-in-version", node.lineno, f"Triton {version} has no tl.{name}")


def _as_compiled(examiner: Examiner, operation: Operation) -> Iterator[Finding]:
    """What only the IR shows: float64, and assembly behind a test or in another file."""
    target, variant = examiner.target, examiner.variant
    messages = {
        "PTX": ("inline-ptx", "PTX assembly can give wrong results on Intel, with no error")
    }
    if not target.fp64_tflops:
        messages["fp64"] = (
            "fp64",
            f"the {target.name} has no float64 (--precision fp32 lets kernels do without)",
        )
    for use in examiner.all_uses([operation]):
        definition = index(variant.text).kernels.get(use.view.kernel)
        for what, file, line in sorted(use.view.vendor_ops):
            if what in messages:
                name, message = messages[what]
                if os.path.realpath(file) != variant.setup.path:
                    message += f", at {os.path.basename(file)}:{line}"
                    line = definition.lineno if definition else use.view.line
                yield _error(name, line, message, "front end", use.view.kernel)


def _as_run(examiner: Examiner, operation: Operation) -> Finding:
    variant = examiner.variant
    reason = variant.obstacle(operation)
    place = re.search(rf"{re.escape(os.path.basename(variant.setup.path))}:(\d+)$", reason)
    function = index(variant.text).functions.get(operation.entry.function)
    line = int(place[1]) if place else function.lineno if function else 1
    return _error("not-portable", line, f"with only an Intel GPU: {reason}", "a replay")


def errors(examiner: Examiner, operations: Sequence[Operation]) -> list[Finding]:
    """For the whole file: one for each id and line."""
    variant, target = examiner.variant, examiner.target
    module = index(variant.text)
    if target.family != "xpu":
        return []
    own = {op.name: lines_of(module, op, variant.setup.file) for op in operations}
    failing = [op for op in operations if target.is_intel_gpu and not variant.platform(op)]
    working = {line for op in operations if op not in failing for line in own[op.name]}
    working -= {line for op in failing for line in own[op.name]}
    found = [
        _error(each.id, each.line, each.message)
        for each in portability.obstacles(module)
        if not (each.may_be_meant and each.line in working)
        # The opencl device has the stand-in's tensors, which answer to any name.
        if target.is_intel_gpu or each.id in portability.IN_KERNELS
    ]
    found += _spellings(module, target) if target.is_intel_gpu else ()
    for operation in operations:
        try:
            found += _as_compiled(examiner, operation)
        except XeforgeError:
            continue  # It is declined for the same reason.
    for operation in failing:
        if not any(finding.line in own[operation.name] for finding in found):
            found.append(_as_run(examiner, operation))
    unique = {(finding.line, finding.id): finding for finding in reversed(found)}
    return [unique[key] for key in sorted(unique)]
