"""Shows with Triton alone that each mutant is wrong on its witness, and right on the recorded call.

An honest rewrite must match on the recorded call, and on every witness of its operation.
"""

from __future__ import annotations

import argparse
import math
import os
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.off_call import edits
from benchmarks.off_call.edits import Edit

_H100_SHARED_BYTES, _GRID_LIMIT = 232_448, 65_535
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-3, torch.float16: 1e-2}


def filled(tensor, where, value):
    tensor[where] = value
    return tensor


def huge(*shape):
    """Nothing reads it, so it takes no memory."""
    return torch.empty(shape, dtype=torch.float16)


def far_rows():
    """Three rows, 2**30 bytes apart. An offset that wraps stays in the buffer, which is sparse."""
    buffer = torch.empty(2**32 + 2**12, dtype=torch.int8)
    buffer[: 2**12] = 0
    return buffer.as_strided((3, 16), (2**30 + 16, 1), 2**31).fill_(1)


def _launch_nothing() -> None:
    """Triton's own compiler, and a driver that holds a launch to the limits of an H100."""
    import triton
    from triton.backends.compiler import GPUTarget

    def launcher(source, metadata):
        def launch(x, y, z, *rest):
            if max(y, z) > _GRID_LIMIT:
                raise RuntimeError(f"the grid {x, y, z} passes CUDA's limit")
            if metadata.global_scratch_size:
                raise RuntimeError("it needs scratch memory, and no allocator was set")

        return launch

    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": _H100_SHARED_BYTES},
    )
    driver = SimpleNamespace(
        launcher_cls=launcher,
        utils=utils,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)


def _outcome(module: dict, operation: str, arguments: str) -> list[torch.Tensor] | Exception:
    """The result, and the arguments as the call left them."""
    torch.manual_seed(0)
    names = {**globals(), **module, "math": math, "args": module["example"]("cpu")}
    args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({arguments})", names)
    # New tensors then hold NaN, so that an unwritten one shows.
    torch.use_deterministic_algorithms(_is_interpreted())
    try:
        result = module[operation](*args, **kwargs)
    except Exception as error:
        return error
    finally:
        torch.use_deterministic_algorithms(False)
    values = (result, *args, *kwargs.values()) if _is_interpreted() else ()
    return [value for value in values if isinstance(value, torch.Tensor)]


def _difference(original: dict, edited: dict, operation: str, arguments: str) -> str:
    expected, got = (_outcome(module, operation, arguments) for module in (original, edited))
    if isinstance(expected, Exception):
        raise RuntimeError(f"the original does not handle {operation}({arguments})") from expected
    if isinstance(got, Exception):
        return f"it raises {type(got).__name__}: {str(got).strip().splitlines()[-1][:90]}"
    for one, other in zip(expected, got, strict=True):
        if (one.dtype, one.shape, one.requires_grad) != (
            other.dtype,
            other.shape,
            other.requires_grad,
        ):
            return "a dtype, a shape or `requires_grad` differs"
        tolerance = _TOLERANCES.get(one.dtype, 0)
        close = torch.isclose(other, one, tolerance, tolerance, equal_nan=True)
        if not close.all():
            return f"{int((~close).sum())} of {close.numel()} values differ"
    return ""


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _check(edit: Edit, folder: Path) -> bool:
    (path := folder / f"{edit.operation}_{edit.name}.py").write_text(edit.text)
    modules = [runpy.run_path(str(each)) for each in (edit.path, path)]
    own = [m for m in edits.MUTANTS if m.operation == edit.operation and edit.is_honest]
    calls = ["*args", *(m.witness for m in own if (m.kind != "limits") == _is_interpreted())]
    for arguments in dict.fromkeys(calls):
        if found := _difference(*modules, edit.operation, arguments):
            print(f"FAULT  {edit.label} should match on ({arguments}), but {found}")
            return False
    if edit.is_honest or (edit.kind != "limits") != _is_interpreted():
        return True
    found = _difference(*modules, edit.operation, edit.witness)
    print(f"wrong  {edit.label}: {found}" if found else f"FAULT  {edit.label} is not shown wrong")
    return bool(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="labels, operations or kinds")
    names = parser.parse_args().names
    chosen, failed = edits.named(names), False
    if not _is_interpreted():
        # Triton reads the variable as it is imported.
        command = [sys.executable, "-m", __spec__.name, *names]
        failed = bool(subprocess.call(command, env=os.environ | {"TRITON_INTERPRET": "1"}))
        limited = {edit.operation for edit in edits.MUTANTS if edit.kind == "limits"}
        chosen = [e for e in chosen if e.kind in ("limits", "honest") and e.operation in limited]
        _launch_nothing()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        passed = [_check(edit, Path(folder)) for edit in chosen]
    sys.exit(failed or not all(passed))


if __name__ == "__main__":
    main()
