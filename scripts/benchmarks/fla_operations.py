"""Runs operations of the `fla` on the path with Triton alone. It imports nothing of xeforge's.

`run OUT NAME...` saves their results and launches, and needs `TRITON_INTERPRET=1`.
`compile OUT KERNEL...` puts those launches through Triton's front end.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import sys
import warnings

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

LENGTH, HEADS, KEYS, VALUES = 83, 2, 24, 40
SEQUENCES = (0, 13, LENGTH)
OPERATIONS = {
    "chunk_gla": ("gla", "q k v gk", "state ragged"),
    "chunk_simple_gla": ("simple_gla", "q k v g", "state ragged"),
    "fused_chunk_simple_gla": ("simple_gla", "q k v g", "state ragged"),
    "parallel_simple_gla": ("simple_gla", "q k v g", "ragged"),
    "chunk_retention": ("retention", "q k v", "state"),
    "chunk_delta_rule": ("delta_rule", "q k v beta", "state ragged half"),
    "chunk_gated_delta_rule": ("gated_delta_rule", "q k v g beta", "state ragged half"),
    "chunk_comba": ("comba", "q k v k g beta", "state half"),
    "chunk_dplr_delta_rule": ("generalized_delta_rule", "q k v k k gk", "state half"),
    "chunk_rwkv6": ("rwkv6", "q k v gk u", "state"),
    "chunk_gsa": ("gsa", "q k v s gs", ""),
    "chunk_hgrn": ("hgrn", "x gx", ""),
    "parallel_attn": ("attn", "q k v", "ragged"),
    "parallel_forgetting_attn": ("forgetting_attn", "q k v g", ""),
    "parallel_based": ("based", "f f v", ""),
    "fused_chunk_based": ("based", "f f v", ""),
    "parallel_rebased": ("rebased", "f f v", ""),
    "chunk_gated_delta_product": ("gated_delta_product", "q k v g beta 1", "state half"),
    "chunk_mesa_net": ("mesa_net", "k k q g beta lamb", "final half"),
    "parallel_path_attn": ("path_attn", "h h h h beta g", "half"),
    "chunk_ttt_linear": ("ttt", "k k q u u eta", ""),
    "fused_chunk_ttt_linear": ("ttt", "k k q u u eta", ""),
    "mean_pooling": ("utils.pooling", "v 16", "ragged"),
}
"""The module under `fla.ops`, the arguments, and what else it is given."""
CASES = [
    name + suffix
    for name, (_, _, traits) in OPERATIONS.items()
    for suffix in ("", ":ragged")[: 1 + ("ragged" in traits)]
]


def _argument(kind: str, dtype: torch.dtype) -> torch.Tensor | int:
    if kind.isdigit():
        return int(kind)
    last = {"q": KEYS, "k": KEYS, "gk": KEYS, "v": VALUES, "s": 20, "gs": 20, "f": 12}
    last |= {"h": 16, "eta": 1}
    shapes = dict.fromkeys(("u", "lamb"), (HEADS, KEYS)) | {
        "x": (2, LENGTH, VALUES),
        "gx": (2, LENGTH, VALUES),
    }
    shapes |= {name: (1, LENGTH, HEADS, size) for name, size in last.items()}
    value = torch.randn(shapes.get(kind, (1, LENGTH, HEADS)))
    if kind.startswith("g"):
        return (torch.nn.functional.logsigmoid(value) / 8).requires_grad_()
    value = value.sigmoid() if kind in ("beta", "lamb", "eta") else value
    value = torch.nn.functional.normalize(value, dim=-1) if kind in ("k", "f", "h") else value
    return value.to(dtype).requires_grad_()


def _results(case: str) -> dict[str, torch.Tensor]:
    name, _, ragged = case.partition(":")
    module, kinds, traits = OPERATIONS[name]
    torch.manual_seed(0)
    dtype = torch.float16 if "half" in traits else torch.float32
    arguments = [_argument(kind, dtype) for kind in kinds.split()]
    options = {"cu_seqlens": torch.tensor(SEQUENCES)} if ragged else {}
    if "state" in traits:
        state = torch.randn(len(SEQUENCES) - 1 if ragged else 1, HEADS, KEYS, VALUES)
        options["initial_state"] = state.requires_grad_()
    if "state" in traits or "final" in traits:
        options["output_final_state"] = True
    result = getattr(importlib.import_module(f"fla.ops.{module}"), name)(*arguments, **options)
    outputs = [t for t in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(t)]
    inputs = [t for t in (*arguments, *options.values()) if getattr(t, "requires_grad", False)]
    sum((t.float() * torch.randn(t.shape)).sum() for t in outputs).backward()
    found = {f"output {n}": t.detach() for n, t in enumerate(outputs)}
    return found | {f"gradient {n}": t.grad for n, t in enumerate(inputs) if t.grad is not None}


def _import_fla() -> None:
    """With no GPU, and with the first of each kernel's configs."""
    torch.cpu.device = lambda index: contextlib.nullcontext()
    torch.compile = lambda function=None, **options: function or (lambda function: function)
    tune = triton.autotune
    triton.autotune = lambda configs, *rest, **options: tune(configs[:1], *rest, **options)
    importlib.import_module("fla.utils").get_multiprocessor_count = lambda index=0: 2
    for module, _, _ in OPERATIONS.values():
        importlib.import_module(f"fla.ops.{module}")


def _note_launches(launches: dict) -> None:
    launch = interpreter.InterpretedFunction.run

    def noting(kernel, *args, grid, warmup, **kwargs):
        signature = inspect.signature(kernel.fn)
        given = signature.bind(*args, **{n: v for n, v in kwargs.items() if n in kernel.arg_names})
        given.apply_defaults()
        constants = {
            name: value
            for name, value in given.arguments.items()
            if value is None or "constexpr" in str(signature.parameters[name].annotation)
        }
        types = {
            n: "constexpr" if n in constants else mangle_type(v) for n, v in given.arguments.items()
        }
        found = (kernel.fn.__module__, kernel.fn.__name__, types, constants)
        launches[repr(found)] = found
        return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    interpreter.InterpretedFunction.run = noting


def _late(owner, name, *args, **kwargs):
    return getattr(owner, name)(*args, **kwargs)


def _mend_interpreter() -> None:
    """Where it differs from its own Triton's compiler. This follows the import of fla."""
    # An alias made at import would miss the interpreter's patches.
    builtins = {id(getattr(owner, n)): (owner, n) for owner in (tl.math, tl) for n in dir(owner)}
    for module in [each for name, each in sys.modules.items() if name.startswith("fla.")]:
        for name, value in vars(module).items():
            if tl.core.is_builtin(value) and id(value) in builtins:
                setattr(module, name, functools.partial(_late, *builtins[id(value)]))
    splat = interpreter.InterpreterBuilder.create_splat
    assign = interpreter.ASTTransformer.visit_Assign

    def typed_splat(builder, kind, value):
        # A scalar comparison would turn into integers, which 3.9 refuses for a mask.
        is_test = value.data.dtype == bool
        return splat(
            builder, kind, interpreter.TensorHandle(value.data, tl.int1) if is_test else value
        )

    def lenient_assign(transformer, node):
        # The compiler of 3.8 takes `i, j = a, b, c`.
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
            del node.value.elts[len(node.targets[0].elts) :]
        return assign(transformer, node)

    interpreter.InterpreterBuilder.create_splat = typed_splat
    if triton.__version__.startswith("3.8."):
        interpreter.ASTTransformer.visit_Assign = lenient_assign


def run(path: str, cases: list[str]) -> None:
    launches: dict = {}
    _note_launches(launches)
    _import_fla()
    _mend_interpreter()
    results = {}
    for case in cases:
        try:
            results[case] = _results(case)
        except Exception as error:
            results[case] = repr(error)[:300]
    torch.save(
        {"results": results, "launches": [*launches.values()], "triton": triton.__version__}, path
    )


def compile_launches(path: str, only: list[str]) -> None:
    from triton._C.libtriton import ir

    _import_fla()
    saved, target = torch.load(path, weights_only=False), GPUTarget("cuda", 90, 32)
    backend, saved["refused"] = make_backend(target), []
    options = backend.parse_options({})
    for module, name, types, constants in saved["launches"]:
        if only and name not in only:
            continue
        kernel = getattr(importlib.import_module(module), name)
        while not isinstance(kernel, JITFunction):
            kernel = kernel.fn
        context, functions = ir.context(), backend.get_codegen_implementation(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        try:
            source = ASTSource(kernel, types, constants)
            if not source.make_ir(
                target, options, functions, backend.get_module_map(), context
            ).verify():
                raise ValueError("its IR is invalid")
        except Exception as error:
            saved["refused"].append((name, str(error).splitlines()[-1]))
    torch.save(saved, path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "run":
        # Memory that a kernel leaves unwritten is then the same on both sides.
        torch.empty, torch.empty_like, torch.Tensor.new_empty = (
            torch.zeros,
            torch.zeros_like,
            torch.Tensor.new_zeros,
        )
        run(sys.argv[2], sys.argv[3:] or CASES)
    else:
        compile_launches(sys.argv[2], sys.argv[3:])
