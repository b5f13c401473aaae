"""Times the start of a process that runs on XEFORGE_BUNDLE, up to a launch that does nothing."""

import json
import sys
import time
import warnings

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


def main() -> None:
    triton.runtime.driver.set_active(object())
    triton.runtime.JITFunction.run = lambda *args, **kwargs: None
    x, y, out = (torch.empty(1 << 18) for _ in range(3))
    start = time.thread_time()
    import xeforge

    imported = time.thread_time()
    kernel = xeforge.optimize(add_kernel)
    decorated = time.thread_time()
    import xeforge._execution.gpu  # A GPU is asked for its name through this.

    warnings.simplefilter("error", xeforge.TuningWarning)
    kernel[lambda meta: (-(-len(x) // meta["BLOCK"]),)](x, y, out, len(x), BLOCK=32)
    ends = {
        "`import xeforge`": imported,
        "and one decorator": decorated,
        "and its first launch, from a bundle": time.thread_time(),
    }
    heavy = sorted({"optuna", "openai", "libcst", "pydantic", "scipy"} & sys.modules.keys())
    print(json.dumps({"ms": {n: 1e3 * (end - start) for n, end in ends.items()}, "heavy": heavy}))


if __name__ == "__main__":
    main()
