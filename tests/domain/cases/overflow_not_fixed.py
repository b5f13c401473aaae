"""Its 32-bit offsets overflow on the recorded call, which `wide-offsets` must mend."""

import torch
import triton
import triton.language as tl


@triton.jit
def bias_kernel(x_ptr, b_ptr, stride, n, BLOCK: tl.constexpr):
    row = x_ptr + tl.program_id(0) * stride
    at = tl.arange(0, BLOCK)
    tl.store(
        row + at, tl.load(row + at, mask=at < n) + tl.load(b_ptr + at, mask=at < n), mask=at < n
    )


def bias_(x, b):
    bias_kernel[(len(x),)](x, b, x.stride(0), x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))


if __name__ == "__main__":
    x = torch.empty(270000, 8192, device="cuda", dtype=torch.int8)  # 2.2e9 elements
    bias_(x, torch.ones(8192, device="cuda", dtype=torch.int8))
