"""Sets accepted files against their original on Triton's own interpreter, with nothing of xeforge.

    TRITON_INTERPRET=1 python -P outside.py FILE...

It runs TritonBench's test and the recorded call, both from the current folder, and prints a line
for each file.
"""

import contextlib
import io
import re
import runpy
import signal
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import TensorHandle

SECONDS = 60
"""Of CPU, after which a script is too long for that interpreter."""
# Both sides get the same changes.
REPLACEMENTS = {
    r"\bis_cuda\b": "is_cpu",
    r"""(["'])cuda(:\d)?\1""": '"cpu"',
    r"\.cuda\(\)": "",
    r"guards\._empty_strided_cuda": "guards._empty_strided_cpu",
    # That interpreter computes bf16 wrongly, and does not read quoted annotations.
    "bfloat16": "float16",
    r"""(["'])tl.constexpr\1""": "tl.constexpr",
}
LIBDEVICE = {
    "llrint": (np.rint, tl.int64),
    "rint": (np.rint, None),
    "rsqrt": (lambda x: x**-0.5, None),
    "pow": (np.power, None),
    "tanh": (np.tanh, None),
}
"""What these operators use of a library that the interpreter lacks."""
UNWRITTEN = 113
"""What a new tensor holds. Where the original leaves that, an edit may give anything."""


class TooLong(BaseException):
    pass


def stop(*_):
    raise TooLong


def marking(allocate):
    def allocate_marked(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        tensor.detach().fill_(UNWRITTEN)
        return tensor

    return allocate_marked


def by_numpy(function, dtype):
    def call(x, *others):
        data = function(
            x.handle.data, *(o.handle.data if hasattr(o, "handle") else o for o in others)
        )
        own = dtype or x.dtype
        handle = TensorHandle(data.astype(np.int64 if dtype else x.handle.data.dtype), own)
        return tl.tensor(handle, tl.block_type(own, x.shape) if x.shape else own)

    return call


def pretend():
    """There is no GPU to ask, or to time configs on."""
    for name, (function, dtype) in LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            setattr(module, name, by_numpy(function, dtype))
    autotune = triton.autotune
    triton.autotune = lambda configs, *args, **kwargs: autotune(configs[:1], *args, **kwargs)
    torch.cuda.device = torch.cuda._DeviceGuard = lambda *_: contextlib.nullcontext()
    torch.cuda.synchronize = torch.cuda.set_device = lambda *_: None
    torch._C._cuda_getCurrentRawStream = lambda *_: 0
    torch.cuda.get_device_capability = lambda *_: (8, 0)
    properties = types.SimpleNamespace(multi_processor_count=108, major=8, minor=0)
    torch.cuda.get_device_properties = lambda *_: properties
    for name in ("empty", "empty_like", "empty_strided"):
        setattr(torch, name, marking(getattr(torch, name)))
    torch.Tensor.new_empty = marking(torch.Tensor.new_empty)
    signal.signal(signal.SIGPROF, stop)


def on_cpu(path):
    text = Path(path).read_text()
    for old, new in REPLACEMENTS.items():
        text = re.sub(old, new, text)
    return text


def by_test(path, folder):
    (folder / "tested.py").write_text(on_cpu(path) + "\n" + on_cpu("test.py"))
    found = runpy.run_path(str(folder / "tested.py"))
    return [value for name, value in found.items() if name.startswith("result")]


def by_workload(path, folder):
    """The arguments as the call leaves them are results too."""
    (folder / "subject.py").write_text(on_cpu(path))
    (folder / "called.py").write_text(on_cpu("workload.py"))
    sys.modules["subject"] = subject = types.ModuleType("subject")
    vars(subject).update(runpy.run_path(str(folder / "subject.py")))
    sys.argv[1:] = ["0"]
    operator, arguments = runpy.run_path(str(folder / "called.py"))["one_call"]()
    return operator(arguments), arguments


def leaves(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value] if isinstance(value, torch.Tensor | int | float) else []


def result(script, path):
    """A list of values, or else why there is none."""
    torch.manual_seed(0)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            return leaves(script(path, Path(folder))) or "it gives no values"
    except TooLong:
        return "it takes too long"
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()[-150:]!r}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def difference(got, expected):
    if len(got) != len(expected):
        return "another number of results"
    for own, wanted in zip(got, expected, strict=True):
        is_half = getattr(wanted, "dtype", None) == torch.float16
        tolerance = 1e-2 if is_half else 1e-4
        is_float = isinstance(wanted, torch.Tensor) and wanted.is_floating_point()
        if is_float and getattr(own, "shape", None) == wanted.shape:
            own = own.detach().masked_fill(wanted == UNWRITTEN, UNWRITTEN)
        try:
            torch.testing.assert_close(own, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            return " ".join(str(error).split())[:200]
    return ""


def verdict(path, expected):
    agreed = []
    obstacles = []
    for script, wanted in expected.items():
        name = script.__name__.removeprefix("by_")
        got = wanted if isinstance(wanted, str) else result(script, path)
        if isinstance(got, str):
            side = "original" if got is wanted else "edit"
            obstacles.append(f"the {name} of the {side}: {got}")
        elif found := difference(got, wanted):
            return f"differs: in the {name}: {found}"
        else:
            agreed.append(name)
    said = f"same: {' and '.join(agreed)}" if agreed else "not run: neither"
    return "; ".join([said, *obstacles])


def main(*paths):
    pretend()
    # Where Triton has removed what the original uses, only its port can run.
    original = "root.py" if "make_block_ptr" in on_cpu("subject.py") else "subject.py"
    expected = {script: result(script, original) for script in (by_test, by_workload)}
    for path in paths:
        print(verdict(path, expected), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
