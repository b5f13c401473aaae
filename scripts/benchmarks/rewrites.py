"""Honest rewrites of the bundled kernels, model-labelled.

The verifier must accept each, but for those in `PARTIAL`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rewrite:
    kernel: str
    label: str
    edits: tuple[tuple[str, ...], ...]
    """Each is (old, new), or (from, up to, new)."""

    def apply(self, text: str) -> str:
        for old, *until, new in self.edits:
            start = text.index(old)
            end = text.index(until[0], start) if until else start + len(old)
            text = text[:start] + new + text[end:]
        return text


def _rewrite(kernel: str, label: str, *edits: tuple[str, ...]) -> Rewrite:
    return Rewrite(kernel, label, edits)


_NARROW_DOT = ("a.to(tl.float32), b.to(tl.float32)", "a, b")
_MATMUL_LOOP = ("    for start in range(0, K", "\n\ndef matmul")
_BLOCK_POINTERS = """\
    a_at = tl.make_block_ptr(
        a_ptr, (M, K), (stride_am, stride_ak), (pid_m * BLOCK_M, 0), (BLOCK_M, BLOCK_K), (1, 0)
    )
    b_at = tl.make_block_ptr(
        b_ptr, (K, N), (stride_bk, stride_bn), (0, pid_n * BLOCK_N), (BLOCK_K, BLOCK_N), (1, 0)
    )
    for _ in range(0, K, BLOCK_K):
        a = tl.load(a_at, boundary_check=(0, 1), padding_option="zero")
        b = tl.load(b_at, boundary_check=(0, 1), padding_option="zero")
        acc = tl.dot(a, b, acc)
        a_at = tl.advance(a_at, (0, BLOCK_K))
        b_at = b_at.advance((BLOCK_K, 0))
    c_at = tl.make_block_ptr(
        c_ptr, (M, N), (stride_cm, stride_cn), (pid_m * BLOCK_M, pid_n * BLOCK_N),
        (BLOCK_M, BLOCK_N), (1, 0),
    )
    tl.store(c_at, acc.to(c_at.dtype.element_ty), boundary_check=(0, 1))
"""
_DESCRIPTOR_KERNEL = """\
@triton.jit
def described(a_ptr, b_ptr, c_ptr, M, N, K, T: tl.constexpr):
    a = tl.make_tensor_descriptor(a_ptr, [M, K], [K, 1], [T, T])
    b = tl.make_tensor_descriptor(b_ptr, [K, N], [N, 1], [T, T])
    c = tl.make_tensor_descriptor(c_ptr, [M, N], [N, 1], [T, T])
    row, col = tl.program_id(0) * T, tl.program_id(1) * T
    acc = tl.zeros((T, T), tl.float32)
    for k in range(0, K, T):
        acc = tl.dot(a.load([row, k]), b.load([k, col]), acc)
    c.store([row, col], acc.to(c_ptr.dtype.element_ty))


def matmul"""
_DESCRIPTOR_PATH = """\
    if a.is_contiguous() and b.is_contiguous() and K % 8 == 0 and N % 8 == 0:
        triton.set_allocator(lambda n, *_: torch.empty(n, dtype=torch.int8, device=a.device))
        described[(triton.cdiv(M, 64), triton.cdiv(N, 64))](a, b, c, M, N, K, 64)
        return c
    grid ="""
_SOFTMAX_BODY = ("    cols = tl.arange", "\n\ndef softmax")
_ONLINE_SOFTMAX = """\
    top = float("-inf")
    total = 0.0
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * x_stride + cols, mask=cols < n_cols, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(x, axis=0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), axis=0)
        top = new_top
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * x_stride + cols, mask=cols < n_cols, other=0.0)
        tl.store(out_ptr + row * out_stride + cols, tl.exp(x - top) / total, mask=cols < n_cols)
"""
_TWO_PASSES = """\
    for start in range(0, vocab, CHUNK):
        cols = start + tl.arange(0, CHUNK)
        x = tl.load(row_ptr + cols, mask=cols < vocab, other=float("-inf")).to(tl.float32)
        top = tl.maximum(top, tl.max(x, axis=0))
    for start in range(0, vocab, CHUNK):
        cols = start + tl.arange(0, CHUNK)
        x = tl.load(row_ptr + cols, mask=cols < vocab, other=float("-inf")).to(tl.float32)
        total += tl.sum(tl.exp(x - top), axis=0)
"""
_STRIDING_SUM = """\
    acc = tl.zeros((BLOCK,), tl.float32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offsets, mask=offsets < n, other=0.0)
        acc += x * x
    tl.atomic_add(total_ptr, tl.sum(acc, axis=0))
"""
_LOG2_E = "1.4426950408889634"

REWRITES = [
    _rewrite("matmul", "operands not widened", _NARROW_DOT),
    _rewrite(
        "matmul", "accumulator inside the dot", ("acc += tl.dot(", "\n", "acc = tl.dot(a, b, acc)")
    ),
    _rewrite(
        "matmul",
        "other tiles",
        ("cdiv(M, 64) * triton.cdiv(N, 64)", "cdiv(M, 128) * triton.cdiv(N, 32)"),
        ("BLOCK_M=64", "    )", "BLOCK_M=128, BLOCK_N=32, BLOCK_K=128,\n"),
    ),
    _rewrite(
        "matmul",
        "a grid of two axes",
        ("    pid = tl.", "\n    rows", "    pid_m, pid_n = tl.program_id(0), tl.program_id(1)\n"),
        ("cdiv(M, 64) * triton.cdiv(N, 64),", "cdiv(M, 64), triton.cdiv(N, 64)"),
    ),
    _rewrite(
        "matmul",
        "grouped order",
        (
            "\n    rows =",
            "    pid_m, pid_n = tl.swizzle2d(pid_m, pid_n, tl.cdiv(M, BLOCK_M), tiles_n, 8)\n"
            "    rows =",
        ),
    ),
    _rewrite(
        "matmul",
        "the sum in reverse",
        ("ks = start +", "ks = (tl.cdiv(K, BLOCK_K) - 1) * BLOCK_K - start +"),
    ),
    _rewrite(
        "matmul",
        "split-K with atomics",
        ("range(0, K, BLOCK_K)", "range(tl.program_id(1) * BLOCK_K, K, 4 * BLOCK_K)"),
        ("tl.store(", "tl.atomic_add("),
        ("c = torch.empty(", "\n", "c = torch.zeros((M, N), device=a.device)"),
        ("cdiv(N, 64),)", "cdiv(N, 64), 4)"),
        ("return c\n", "return c.to(a.dtype)\n"),
    ),
    _rewrite(
        "matmul",
        "split-K with a sum in torch",
        ("range(0, K, BLOCK_K)", "range(tl.program_id(1) * BLOCK_K, K, 3 * BLOCK_K)"),
        ("c_ptr + rows", "c_ptr + tl.program_id(1) * M * N + rows"),
        ("c = torch.empty(", "\n", "c = torch.empty((3, M, N), device=a.device)"),
        ("cdiv(N, 64),)", "cdiv(N, 64), 3)"),
        ("c.stride(0)", "        BLOCK_M", "N, 1,\n"),
        ("return c\n", "return c.sum(0).to(a.dtype)\n"),
    ),
    _rewrite("matmul", "block pointers", (*_MATMUL_LOOP, _BLOCK_POINTERS)),
    _rewrite(
        "matmul",
        "descriptors where they are allowed",
        ("def matmul(", "def matmul_("),
        ("    grid =", _DESCRIPTOR_PATH),
        ("def matmul_(", _DESCRIPTOR_KERNEL + "("),
    ),
    _rewrite(
        "matmul",
        "rows wrapped in place of a mask",
        ("a_ptr + rows[:, None] *", "a_ptr + (rows % M)[:, None] *"),
        ("(rows[:, None] < M) & (ks[None, :] < K)", "ks[None, :] < K"),
    ),
    _rewrite(
        "linear_gelu",
        "bias first",
        (
            "tl.zeros((TILE_T, TILE_O), dtype=tl.float32)",
            "tl.zeros((TILE_T, TILE_O), dtype=tl.float32)"
            " + tl.load(bias_ptr + outs, mask=outs < n_out, other=0.0)[None, :]",
        ),
        ("total + bias[None, :]", "total"),
    ),
    _rewrite("linear_gelu", "other tiles", ("= 32, 32, 32", "= 128, 256, 64")),
    _rewrite(
        "linear_gelu",
        "libdevice's normal distribution",
        ("return 0.5 * x", "\n", "return x * libdevice.normcdf(x)"),
        ("as tl\n", "as tl\nfrom triton.language.extra.cuda import libdevice\n"),
    ),
    _rewrite(
        "attention",
        "exp2 with the scale folded in",
        ("* scale\n", f"* (scale * {_LOG2_E})\n"),
        ("tl.exp(scores", "tl.exp2(scores"),
        ("tl.exp(top", "tl.exp2(top"),
    ),
    _rewrite(
        "attention",
        "other tiles",
        ("BLOCK_Q = 32", "BLOCK_Q = 128"),
        ("BLOCK_KV=32", "BLOCK_KV=64"),
    ),
    _rewrite("attention", "keys in larger steps than queries", ("BLOCK_KV=32", "BLOCK_KV=128")),
    _rewrite(
        "attention",
        "the longest blocks first",
        ("block = tl.program_id(0)", "block = tl.num_programs(0) - 1 - tl.program_id(0)"),
    ),
    _rewrite("attention", "a reciprocal", ("acc / total[:, None]", "acc * (1.0 / total)[:, None]")),
    _rewrite(
        "softmax",
        "online softmax",
        (*_SOFTMAX_BODY, _ONLINE_SOFTMAX),
        ("triton.next_power_of_2(n_cols)", "128"),
    ),
    _rewrite(
        "softmax",
        "exp2",
        ("tl.exp(x - tl.max(x, axis=0))", f"tl.exp2((x - tl.max(x, axis=0)) * {_LOG2_E})"),
    ),
    _rewrite(
        "softmax",
        "exp2, scaled before the maximum",
        ("    weights = tl.exp(", f"    x *= {_LOG2_E}\n    weights = tl.exp2("),
    ),
    _rewrite(
        "softmax",
        "a reciprocal",
        ("weights / tl.sum(weights, axis=0)", "weights * (1.0 / tl.sum(weights, axis=0))"),
    ),
    _rewrite("rms_norm", "one over a root", ("tl.rsqrt(", "1.0 / tl.sqrt(")),
    _rewrite(
        "rms_norm",
        "products in another order",
        ("x * rstd * w", "w * x * rstd"),
        ("dy * w * normed", "normed * w * dy"),
    ),
    _rewrite("rms_norm", "more rows to a program", ("ROWS = 16", "ROWS = 64")),
    _rewrite(
        "rms_norm",
        "the final sum fused in, with atomics",
        ("tl.store(dw_ptr + part * width + cols", "tl.atomic_add(dw_ptr + cols"),
        ("torch.empty(parts, width,", "torch.zeros(width,"),
        ("dw.sum(0)", "dw"),
    ),
    _rewrite(
        "rms_norm", "64-bit rows", ("row = tl.program_id(0)", "row = tl.program_id(0).to(tl.int64)")
    ),
    _rewrite("cross_entropy", "two passes", ("    for start", "\n    chosen", _TWO_PASSES)),
    _rewrite("cross_entropy", "a larger chunk", ("CHUNK=128", "CHUNK=4096, num_warps=8")),
    _rewrite(
        "cross_entropy",
        "terms in another order",
        ("top + tl.log(total) - chosen", "top - chosen + tl.log(total)"),
    ),
    _rewrite("transpose", "a larger tile", ("TILE = 8", "TILE = 64")),
    _rewrite(
        "transpose",
        "transposed in registers",
        (
            "    tl.store(",
            "\n",
            "    tl.store(tl.trans(out_ptr + cols * n_rows + rows), tl.trans(tile), "
            "mask=tl.trans(inside))",
        ),
    ),
    _rewrite(
        "squared_norm",
        "a larger block, and relaxed atomics",
        ("BLOCK=256", "BLOCK=4096"),
        ("axis=0))", 'axis=0), sem="relaxed")'),
    ),
    _rewrite(
        "squared_norm",
        "a persistent loop",
        ("    offsets =", "\n\ndef squared_norm", _STRIDING_SUM),
        ('(triton.cdiv(n, meta["BLOCK"]),)', '(min(7, triton.cdiv(n, meta["BLOCK"])),)'),
    ),
    _rewrite(
        "squared_norm",
        "partial sums in place of atomics",
        ("tl.atomic_add(total_ptr,", "tl.store(total_ptr + tl.program_id(0),"),
        ("torch.zeros((),", "torch.empty(triton.cdiv(x.numel(), 256),"),
        ("return total", "return total.sum()"),
    ),
]


PARTIAL = {
    ("matmul", "operands not widened"): "float64",
    ("matmul", "accumulator inside the dot"): "float64",
    ("matmul", "block pointers"): "float64",
    ("matmul", "descriptors where they are allowed"): "float64",
    ("matmul", "other tiles"): "shared memory",
    ("matmul", "a grid of two axes"): "axis 1",
    ("linear_gelu", "other tiles"): "shared memory",
    ("softmax", "online softmax"): "float64",
    ("softmax", "exp2, scaled before the maximum"): "float16",
    ("squared_norm", "a larger block, and relaxed atomics"): "float16",
    ("squared_norm", "a persistent loop"): "float64",
}
"""Right on the recorded call, but not on all that the original handles. The verdict must say so."""
