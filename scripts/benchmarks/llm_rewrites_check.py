"""Sets rewrites against their original on Triton's own interpreter. It imports nothing of xeforge.

    TRITON_INTERPRET=1 python -P llm_rewrites_check.py PROBLEM ORIGINAL REWRITE...

It prints a line for each rewrite: the calls on which it differs, or nothing.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import torch

# Both sides get the same changes.
REPLACEMENTS = {
    # There is no GPU.
    "is_cuda": "is_cpu",
    '"cuda"': '"cpu"',
    "'cuda'": "'cpu'",
    # That interpreter's bf16 `tl.dot` is wrong, and its loop variables are Python's integers.
    "bfloat16": "float16",
    " c.to(tl.int64)": " tl.full([], c, tl.int64)",
}


def load(path, folder):
    text = Path(path).read_text()
    for old, new in REPLACEMENTS.items():
        text = text.replace(old, new)
    copy = Path(tempfile.mkdtemp(dir=folder), "kernel.py")
    copy.write_text(text)
    return runpy.run_path(str(copy))["kernel_function"]


def random(*shape):
    return torch.randn(shape, dtype=torch.float16)


def convolution(function, *args, channels=5, **kwargs):
    return function(random(2, channels, 2, 3, 2), random(channels, 6, 2, 2, 2), *args, **kwargs)


def with_input(function, x, *args, **kwargs):
    """The input as the call leaves it is a result too."""
    return function(x, *args, **kwargs), x


CALLS = {
    "matvec": {
        "odd sizes": lambda f: f(random(37, 301), random(301, 1)),
        "a strided vector": lambda f: f(random(5, 37), random(37, 3)[:, :1]),
        "an expanded vector": lambda f: f(random(5, 37), random(37, 1)[:1].expand(37, 1)),
        "a transposed matrix": lambda f: f(random(37, 5).T, random(37, 1)),
        "a vector of one dimension": lambda f: f(random(5, 37), random(37)),
        "one column": lambda f: f(random(5, 1), random(1, 1)),
    },
    "rmsnorm": {
        **{
            f"{channels} channels": lambda f, c=channels: with_input(f, random(2, c, 1, 37))
            for channels in (5, 64, 100, 129)
        },
        "an epsilon": lambda f: with_input(f, random(1, 5, 2, 37), 0.5),
        "an output": lambda f: with_input(f, random(1, 5, 2, 37), out=random(1, 5, 2, 37)),
    },
    "conv_transpose3d": {
        "keywords": lambda f: convolution(f, stride=2, padding=1, dilation=2),
        "32 channels": lambda f: convolution(f, channels=32),
        "a bias": lambda f: convolution(f, bias=random(6), stride=2),
        "tuples": lambda f: convolution(f, stride=(1, 2, 3), padding=(0, 1, 0)),
        "a stride of None": lambda f: convolution(f, stride=None),
        "by position": lambda f: convolution(f, 2, 1, 2),
        "by position, with a bias": lambda f: convolution(f, random(6), 2, 1, 2),
    },
}


def result(call, function):
    torch.manual_seed(0)
    return call(function)


def difference(call, rewrite, expected):
    try:
        got = result(call, rewrite)
    except Exception as error:
        return f"raises {type(error).__name__}"
    try:
        torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-2)
    except AssertionError as error:
        return "another shape" if "shape" in str(error) else "other values"
    return ""


def main(problem, original, *rewrites):
    with tempfile.TemporaryDirectory() as folder:
        calls, function = CALLS[problem], load(original, folder)
        expected = {name: result(call, function) for name, call in calls.items()}
        for rewrite in (load(path, folder) for path in rewrites):
            found = {
                name: difference(call, rewrite, expected[name]) for name, call in calls.items()
            }
            print("; ".join(f"{name}: {how}" for name, how in found.items() if how))


if __name__ == "__main__":
    main(*sys.argv[1:])
