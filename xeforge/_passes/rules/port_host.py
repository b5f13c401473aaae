"""Ports what is around kernels: devices and launch options."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import partial

from xeforge._analysis.flow import Flow
from xeforge._analysis.nesting import enclosing, function_of
from xeforge._backends.intel import portability, switches
from xeforge._backends.intel.options import grf_mode
from xeforge._edit.editor import Editor
from xeforge._passes.registry import rule
from xeforge._passes.rewrite_context import RewriteContext
from xeforge._passes.rules.port_kernels import obstacles_at
from xeforge._passes.subject import Match, Subject

_ALSO_IN_XPU = {
    *("device", "device_of", "current_device", "set_device", "synchronize", "Event", "Stream"),
    *("stream", "set_stream", "current_stream", "get_device_name", "get_device_properties"),
    *("is_bf16_supported", "mem_get_info", "memory_allocated", "memory_reserved"),
    *("max_memory_allocated", "max_memory_reserved", "reset_peak_memory_stats"),
    *("get_rng_state", "set_rng_state", "is_initialized"),
}
_CORE_COUNT = '''def _core_count(properties):
    """NVIDIA's streaming multiprocessors, or Intel's Xe cores."""
    return getattr(properties, "multi_processor_count", None) or properties.gpu_subslice_count'''


def _tensor(editor: Editor, context: RewriteContext, node: ast.AST) -> str | None:
    """A tensor on the GPU that is in scope at the node."""
    module = editor.module
    function = function_of(module, node)
    for name, parameter in context.tensors.items():
        if function is not None and function is module.functions.get(name):
            in_body = any(outer in function.body for outer in enclosing(module, node))
            # `x = x.contiguous()` keeps it there.
            values = [
                binding.value for binding in Flow(module, function).bindings.get(parameter, ())
            ]
            stays = all(
                v and ast.unparse(v).startswith(f"{parameter}.") and ".cpu" not in ast.unparse(v)
                for v in values
            )
            return parameter if in_body and stays else None
    return None


def _is_operand(editor: Editor, node: ast.AST) -> bool:
    parent = editor.module.parents[node]
    return isinstance(
        parent, ast.BoolOp | ast.UnaryOp | ast.BinOp | ast.Compare | ast.IfExp | ast.Attribute
    )


def _either(editor: Editor, node: ast.AST, text: str) -> str:
    """`text` names CUDA. The same for Intel is taken where that is the GPU."""
    choice = f"{text.replace('cuda', 'xpu')} if {switches.on_intel(editor)} else {text}"
    return f"({choice})" if _is_operand(editor, node) else choice


def _takes_type(editor: Editor, node: ast.AST) -> bool:
    """Whether the name of a device must stay a string."""
    parent = editor.module.parents[node]
    if isinstance(parent, ast.keyword):
        return parent.arg != "device"
    called = editor.module.dotted(parent.func) if isinstance(parent, ast.Call) else "autocast"
    return "autocast" in called


def _port_name(editor: Editor, node: ast.expr, tensor: str | None) -> None:
    module = editor.module
    parent = editor.module.parents[node]
    wrapped = isinstance(parent, ast.Call) and module.dotted(parent.func) == "torch.device"
    if tensor is None or not isinstance(node, ast.Constant) or node.value != "cuda":
        editor.replace(node, _either(editor, node, editor.source(node)))
    elif wrapped and isinstance(parent, ast.Call) and len(parent.args) + len(parent.keywords) == 1:
        editor.replace(parent, f"{tensor}.device")
    else:
        as_string = wrapped or _takes_type(editor, node)
        editor.replace(node, f"{tensor}.device{'.type' * as_string}")


def _port(editor: Editor, node: ast.AST, tensor: str | None) -> None:
    match node:
        case ast.Attribute(_, "is_cuda") | ast.Call(ast.Attribute(_, "is_available")):
            own = editor.source(node)
            other = (
                own.removesuffix("cuda") + "xpu"
                if isinstance(node, ast.Attribute)
                else switches.on_intel(editor)
            )
            editor.replace(
                node, f"({own} or {other})" if _is_operand(editor, node) else f"{own} or {other}"
            )
        case ast.Compare(left, [op]):
            names = f"({editor.quote('cuda')}, {editor.quote('xpu')})"
            editor.replace(
                node, f"{editor.source(left)} {'not ' * isinstance(op, ast.NotEq)}in {names}"
            )
        case ast.IfExp(_, body):
            start = editor.span(node)[0]
            twin = editor.source(body).replace("cuda", "xpu")
            editor.splice(
                start,
                start,
                f"{twin} if {switches.on_intel(editor)} else ",
            )
        case ast.Constant() | ast.JoinedStr():
            _port_name(editor, node, tensor)
        case ast.Call(ast.Attribute(_, "cuda") as method, [], keywords) if all(
            k.arg == "non_blocking" for k in keywords
        ):
            device = (
                f"{tensor}.device"
                if tensor
                else _either(editor, editor.module.statement(node), editor.quote("cuda"))
            )
            rest = "".join(f", {editor.source(keyword)}" for keyword in keywords)
            editor.splice(
                editor.span(method)[1] - len("cuda"), editor.span(node)[1], f"to({device}{rest})"
            )
        case ast.Attribute(_, "multi_processor_count"):
            start, end = editor.span(node)
            editor.splice(start, start, "_core_count(")
            editor.splice(editor.module.text.rindex(".", start, end), end, ")")
        case ast.Attribute(owner, name) if name in _ALSO_IN_XPU:
            api = f"{editor.require('torch.get_device_module')}({tensor}.device)" if tensor else ""
            editor.replace(owner, api or _either(editor, owner, editor.require("torch.cuda")))


def _port_devices(context: RewriteContext, nodes: Sequence[ast.AST], editor: Editor) -> None:
    for node in nodes:
        _port(editor, node, _tensor(editor, context, node))
    counts = [node for node in nodes if getattr(node, "attr", "") == "multi_processor_count"]
    if counts and "_core_count" not in editor.module.functions:
        editor.define(_CORE_COUNT, counts[0])


@rule("follow_tensors", whole_file=True)
def follow_tensors(subject: Subject) -> Iterator[Match]:
    if nodes := obstacles_at(subject, "cuda-device"):
        yield Match(
            subject.module.statement(nodes[0]), partial(_port_devices, subject.context, nodes)
        )


def _switch(nodes: Sequence[ast.AST], editor: Editor) -> None:
    opening = f"**{switches.NVIDIA_ONLY}("
    for node in nodes:
        table = editor.module.parents[node]
        if isinstance(node, ast.keyword):
            editor.wrap(node, opening, ")")
        elif isinstance(node, ast.Constant) and isinstance(table, ast.Dict):
            start, end = editor.outer_span(table.values[table.keys.index(node)])
            editor.splice(editor.span(node)[0], start, f"{opening}{node.value!s}=")
            editor.splice(end, end, ")")
    switches.define_nvidia_only(editor, nodes[0])


@rule("switch_options", whole_file=True)
def switch_options(subject: Subject) -> Iterator[Match]:
    if nodes := obstacles_at(subject, "nvidia-option"):
        yield Match(subject.module.statement(nodes[0]), partial(_switch, nodes))


def _respell(mode: ast.Constant, version: str, editor: Editor) -> None:
    editor.replace(mode, editor.quote(grf_mode(str(mode.value), version)))


@rule("respell_grf_mode", whole_file=True)
def respell_grf_mode(subject: Subject) -> Iterator[Match]:
    version = subject.context.target.triton
    for mode in portability.misspelled_grf_modes(subject.module.tree, version):
        if mode.lineno in subject.context.lines:
            yield Match(mode, partial(_respell, mode, version))
