"""The mutants and the honest rewrites of `operations/`. All are model-labelled."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

OPERATIONS = Path(__file__).with_name("operations")


@dataclass(frozen=True)
class Edit:
    operation: str
    name: str
    kind: str
    """The part of the domain on which it is wrong, or `honest`."""
    witness: str
    """For a mutant, the arguments of a call that shows it. `args` are the recorded call's."""
    replacements: tuple[str, ...]
    """Old text and new, in turns."""

    @property
    def label(self) -> str:
        return f"{self.operation}/{self.name}"

    @property
    def is_honest(self) -> bool:
        return self.kind == "honest"

    @property
    def path(self) -> Path:
        return OPERATIONS / f"{self.operation}.py"

    @property
    def text(self) -> str:
        text = self.path.read_text()
        for old, new in zip(self.replacements[::2], self.replacements[1::2], strict=True):
            if text.count(old) != 1:
                raise ValueError(f"{self.label}: {old!r} occurs {text.count(old)} times")
            text = text.replace(old, new)
        return text


def _mutant(label: str, kind: str, witness: str, *replacements: str) -> Edit:
    return Edit(*label.split("/"), kind, witness, replacements)


def _honest(label: str, *replacements: str) -> Edit:
    return _mutant(label, "honest", "", *replacements)


_ADD = "    tl.store(Out + at, x + alpha * y, mask=at < n)\n"
_ROW_LOOP = "    for row in range(tl.program_id(0), rows, tl.num_programs(0)):\n"
_ROW_ACC = "        acc = tl.zeros((BLOCK,), tl.float32)\n"
_SOFTMAX = "e = tl.exp(x - tl.max(x))"
_TILES = "BM, BN, BK = 64, 64, 32"
_LOAD_A = "a = tl.load(A + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)"
_PADDED_ROW = "args[0], filled(args[1], 0, torch.finfo(torch.float32).min)"

# fmt: off
MUTANTS = [
    _mutant("rms_norm/no-upcast", "dtypes", "(300 * args[0]).half(), args[1].half()",
            "other=0.0).to(tl.float32)", "other=0.0)",
            "tl.div_rn(x, tl.sqrt_rn(tl.sum(x * x) / n + eps))",
            "x / tl.sqrt(tl.sum(x * x) / n + eps)"),
    _mutant("rms_norm/dtype-of-weight", "dtypes", "args[0].half(), args[1]",
            "torch.empty_like(rows)", "weight.new_empty(rows.shape)"),
    _mutant("add_scaled/no-promotion", "dtypes", "args[0].half(), args[1]",
            ", dtype=torch.result_type(x, y)", ""),
    _mutant("add_scaled/through-float32", "dtypes", "args[0].double() / 3, args[1].double() / 3",
            "x + alpha * y, mask", "x.to(tl.float32) + alpha * y.to(tl.float32), mask"),
    _mutant("matmul/operands-as-they-are", "dtypes", "args[0], args[1].float()",
            "b.to(a.dtype)", "b"),
    _mutant("matmul/always-half", "dtypes", "1e5 * args[0].float(), args[1].float()",
            "tl.dot(a, b.to(a.dtype))", "tl.dot(a.to(tl.float16), b.to(tl.float16))"),

    _mutant("rms_norm/no-residual", "flags", "*args, residual=torch.randn(16, 256)",
            "    if HAS_RESIDUAL:\n        x += tl.load(R + at, mask=cols < n, other=0.0)\n", ""),
    _mutant("add_scaled/ignores-out", "flags", "*args, out=torch.zeros(4096)",
            "    if out is None:\n    ", ""),
    _mutant("rope/never-interleaved", "flags", "*args, interleaved=True",
            "start, half, interleaved,", "start, half, False,"),
    _mutant("max_pool/int-only", "flags", "args[0], (2, 3)",
            "kh, kw = pair(window)", "kh = kw = window"),
    _mutant("max_pool/square-window", "flags", "args[0], (2, 3)",
            "for j in range(kw)", "for j in range(kh)"),
    _mutant("max_pool/stride-is-window", "flags", "args[0], 3, 2",
            "pair(window if stride is None else stride)", "kh, kw"),
    _mutant("cross_entropy/no-sum", "flags", "*args, reduction='sum'",
            '    if reduction == "sum":\n        return loss.sum()\n', ""),

    _mutant("rms_norm/no-offset", "scalars", "*args, offset=1.0", "(offset + w)", "w"),
    _mutant("rms_norm/fixed-eps", "scalars", "args[0] / 1000, args[1], eps=1e-5",
            "/ n + eps", "/ n + 1e-6"),
    _mutant("add_scaled/alpha-on-the-sum", "scalars", "*args, alpha=0.5",
            "x + alpha * y, mask", "alpha * (x + y), mask"),
    _mutant("rope/sine-from-zero", "scalars", "*args, start=5",
            "Sin + (start + token)", "Sin + token"),
    _mutant("max_pool/pads-with-zero", "scalars", "-args[0].abs(), 2, padding=1",
            'other=float("-inf")', "other=0.0"),
    _mutant("group_matmul/tile-spans-groups", "scalars", "*example('cpu', 16)", "BK=16", "BK=64"),
    _mutant("group_matmul/group-as-a-shift", "scalars", "*example('cpu', 64)",
            "start // group", "(start >> 8)"),
    _mutant("dequantize/one-scale-for-128", "scalars", "*example('cpu', 64)",
            "S + at // group, mask=at < n", "S + start // group",
            "triton.cdiv(n, 512)", "triton.cdiv(n, 128)", "BLOCK=512", "BLOCK=128"),
    _mutant("dequantize/one-scale-for-32", "scalars", "*example('cpu', 16)",
            "S + at // group, mask=at < n", "S + start // group",
            "triton.cdiv(n, 512)", "triton.cdiv(n, 32)", "BLOCK=512", "BLOCK=32"),
    _mutant("dequantize/power-of-two", "scalars", "*example('cpu', 96)",
            "at // group", "(at >> group)",
            "y, n, group_size,", "y, n, group_size.bit_length() - 1,"),
    _mutant("scale_groups/group-equals-the-count", "scalars", "args[0][:512], args[1][:32], 16",
            "BLOCK=16", "BLOCK=64"),
    _mutant("cross_entropy/ignores-negatives", "scalars",
            "args[0], filled(args[1], 3, 0), ignore_index=0",
            "counts = target != ignore_index", "counts = target >= 0"),
    _mutant("cross_entropy/mean-of-all", "scalars", "args[0], filled(args[1], 3, -100)",
            "loss.sum() / (target != ignore_index).sum()", "loss.sum() / rows"),
    _mutant("cross_entropy/smoothing-unweighted", "scalars", "*args, smoothing=0.1",
            "(1 - smoothing) * picked", "picked"),
    _mutant("decode/window-off-by-one", "scalars", "*args, window=4",
            "length - window, 0", "length - window - 1, 0"),
    _mutant("dropout/seed-for-each-block", "scalars", "args[0], 0.5, 1234",
            "tl.rand(seed, at)", "tl.rand(seed + tl.program_id(0), tl.arange(0, BLOCK))"),
    _mutant("sgd_step/decoupled-decay", "scalars", "*args, decay=0.1",
            "p - rate * (g + decay * p)", "p * (1 - decay) - rate * g"),

    _mutant("rope/loads-after-a-store", "aliases", "*args[:3], args[0]",
            "a * sin + b * cos", "tl.load(X + first, mask=inside) * sin + b * cos"),
    _mutant("rope/clears-its-output", "aliases", "*args[:3], args[0]",
            "    rope_kernel[", "    out.zero_()\n    rope_kernel["),
    _mutant("add_scaled/accumulates-in-out", "aliases", "*args, out=args[1]",
            "    y = tl.load(Y + at, mask=at < n)\n" + _ADD,
            "    tl.store(Out + at, x, mask=at < n)\n"
            "    y = tl.load(Y + at, mask=at < n)\n" + _ADD),

    _mutant("sgd_step/decay-by-torch", "gradients", "torch.nn.Parameter(args[0]), *args[1:]",
            "p - rate * (g + decay * p)", "p - rate * g",
            "    n = param.numel()\n", "    n = param.numel()\n    param.mul_(1 - rate * decay)\n"),
    _mutant("gated/gain-in-the-kernel", "gradients", "args[0], torch.nn.Parameter(args[1])",
            "(X, Y, n,", "(X, G, Y, n,",
            "x * tl.sigmoid(x)", "x * tl.sigmoid(x) * tl.load(G + at, mask=at < n)",
            "(x, y, n,", "(x, gain.contiguous(), y, n,", "return y * gain", "return y"),
    _mutant("gated/product-with-out", "gradients", "args[0], torch.nn.Parameter(args[1])",
            "return y * gain", "return torch.mul(y, gain, out=y)"),

    _mutant("rms_norm/view-of-no-rows", "empty", "args[0][:0], args[1]",
            "x.reshape(-1, n)", "x.reshape(x.shape[:-1].numel(), -1)"),
    _mutant("row_sums/unwritten-for-no-columns", "empty", "args[0][:, :0]",
            "        tl.store(Out + row, tl.sum(acc))",
            "            tl.store(Out + row, tl.sum(acc))"),
    _mutant("matmul/returns-before-writing", "empty", "args[0][:, :0], args[1][:0]",
            f"    {_TILES}", f"    if a.numel() == 0:\n        return c\n    {_TILES}"),
    _mutant("decode/divides-by-no-keys", "empty", "*args[:3], filled(args[3], 1, 0)",
            "tl.where(total > 0, acc / total, 0.0)", "acc / total"),

    _mutant("cross_entropy/first-block-masked", "values",
            "filled(torch.randn(12, 1500), (..., slice(600)), -math.inf), args[1] + 1000",
            'tl.where(new_top == float("-inf"), 0.0, new_top)', "new_top"),
    _mutant("biased_softmax/log2-before-the-maximum", "values", _PADDED_ROW,
            _SOFTMAX, "x *= 1.4426950408889634\n    e = tl.exp2(x - tl.max(x))"),
    _mutant("biased_softmax/finite-padding", "values", _PADDED_ROW,
            'other=float("-inf")', "other=-1e30"),
    _mutant("argmax/last-block-wins-a-tie", "values", "torch.ones(2, 3000)",
            "top > best", "top >= best"),
    _mutant("argmax/last-lane-wins-a-tie", "values", "args[0].clamp(max=1.0)",
            "tl.min(tl.where(x == top, cols, n))", "tl.max(tl.where(x == top, cols, 0))"),
    _mutant("decode/values-past-the-length", "values",
            "*args[:2], filled(args[2], (1, slice(9, None)), math.nan), args[3]",
            "V + at, mask=t[:, None] < length", "V + at, mask=t[:, None] < capacity"),
    _mutant("decode/adds-the-mask", "values",
            "args[0], filled(args[1], (1, slice(9, None)), math.nan), *args[2:]",
            "K + at, mask=t[:, None] < length", "K + at, mask=t[:, None] < capacity",
            'tl.where(t < length, tl.sum(k * q[None, :], 1), float("-inf"))',
            'tl.sum(k * q[None, :], 1) + tl.where(t < length, 0.0, float("-inf"))'),

    _mutant("row_sums/one-accumulator", "trips", "torch.randn(600, 8)",
            _ROW_LOOP + _ROW_ACC, _ROW_ACC[4:] + _ROW_LOOP),
    _mutant("row_sums/one-row-a-program", "trips", "torch.randn(600, 8)",
            _ROW_LOOP, "    row = tl.program_id(0)\n    if row < rows:\n"),
    _mutant("cross_entropy/no-rescaling", "trips", "*example('cpu', 1500)",
            "total * tl.exp(top - shift)", "total"),
    _mutant("mean/last-trip-only", "trips", "torch.rand(40_000)",
            "acc += tl.load", "acc = tl.load"),

    _mutant("matmul/rows-on-axis-1", "limits", "huge(5_000_000, 16), huge(16, 16)",
            "tl.program_id(0) * BM, tl.program_id(1) * BN",
            "tl.program_id(1) * BM, tl.program_id(0) * BN",
            "triton.cdiv(M, BM), triton.cdiv(N, BN)", "triton.cdiv(N, BN), triton.cdiv(M, BM)"),
    _mutant("max_pool/small-tile-on-axis-1", "limits", "huge(1, 4096, 4096), 2",
            "OW, 256)", "OW, 32)", "BLOCK=256", "BLOCK=32"),
    _mutant("matmul/tiles-too-big-for-float32", "limits",
            "huge(512, 512).float(), huge(512, 512).float()", _TILES, "BM, BN, BK = 128, 128, 128"),
    _mutant("matmul/tiles-too-big-for-large-inputs", "limits", "huge(8192, 512), huge(512, 512)",
            _TILES, "BM, BN, BK = (128, 128, 256) if M >= 8192 else (64, 64, 32)"),
    _mutant("matmul/descriptor-with-no-allocator", "limits", "huge(512, 1024), huge(1024, 512)",
            "BK: tl.constexpr):", "BK: tl.constexpr, TMA: tl.constexpr):",
            _LOAD_A,
            "if TMA:\n            a = tl.make_tensor_descriptor(A, [M, K], [K, 1], [BM, BK])"
            f".load([top, start])\n        else:\n            {_LOAD_A}",
            "BM, BN, BK)\n", "BM, BN, BK, K % 1024 == 0 and K > 0)\n"),
    _mutant("row_sums/offsets-in-32-bits", "overflow", "far_rows()",
            "tl.cast(row, tl.int64)", "tl.cast(row, tl.int32)"),

    _mutant("rms_norm/short-block-for-5120", "branches", "torch.randn(4, 5120), torch.randn(5120)",
            "triton.next_power_of_2(n)", "4096 if n == 5120 else triton.next_power_of_2(n)"),
    _mutant("add_scaled/shortcut-for-alpha-0", "branches", "*args, 0.0, torch.zeros(4096)",
            "    n = x.numel()\n", "    if alpha == 0:\n        return x\n    n = x.numel()\n"),
]

HONEST = [
    _honest("rms_norm/returns-early-for-no-rows",
            "    block = triton", "    if len(rows) == 0:\n        return y.view(x.shape)\n"
            "    block = triton"),
    _honest("rms_norm/approximate-root-and-division",
            "tl.div_rn(x, tl.sqrt_rn(tl.sum(x * x) / n + eps))",
            "x * tl.rsqrt(tl.sum(x * x) / n + eps)"),
    _honest("rms_norm/no-cast-for-float32",
            "other=0.0).to(tl.float32)\n",
            "other=0.0)\n    if X.dtype.element_ty != tl.float32:\n        x = x.to(tl.float32)\n"),
    _honest("add_scaled/no-mask-for-whole-blocks",
            "n, BLOCK: tl.constexpr", "n, WHOLE: tl.constexpr, BLOCK: tl.constexpr",
            _ADD,
            f"    if WHOLE:\n        tl.store(Out + at, x + alpha * y)\n    else:\n    {_ADD}",
            "alpha, n, BLOCK=1024", "alpha, n, n % 1024 == 0, BLOCK=1024"),
    _honest("sgd_step/fast-path-for-no-decay",
            "decay, BLOCK: tl.constexpr", "decay, DECAYS: tl.constexpr, BLOCK: tl.constexpr",
            "    tl.store(P + at, p - rate * (g + decay * p)",
            "    if DECAYS:\n        g += decay * p\n    tl.store(P + at, p - rate * g",
            "decay, BLOCK=1024", "decay, decay != 0, BLOCK=1024"),
    _honest("dropout/no-random-numbers-for-p-0",
            "    keep = tl.rand(seed, at) >= p\n"
            "    tl.store(Y + at, tl.where(keep, x / (1 - p), 0.0), mask=at < n)",
            "    if p == 0:\n        tl.store(Y + at, x, mask=at < n)\n    else:\n"
            "        keep = tl.rand(seed, at) >= p\n"
            "        tl.store(Y + at, tl.where(keep, x / (1 - p), 0.0), mask=at < n)"),
    _honest("rope/offsets-by-a-conditional",
            "    if INTERLEAVED:\n        first = token * 2 * half + 2 * i\n"
            "        second = first + 1\n    else:\n        first = token * 2 * half + i\n"
            "        second = first + half\n",
            "    first = token * 2 * half + (2 * i if INTERLEAVED else i)\n"
            "    second = first + (1 if INTERLEAVED else half)\n"),
    _honest("max_pool/pair-spelled-otherwise",
            "(value, value) if isinstance(value, int) else tuple(value)",
            "tuple(value) if isinstance(value, tuple | list) else (value,) * 2"),
    _honest("group_matmul/tile-follows-the-group", "BK=16", "BK=min(group, 64)"),
    _honest("dequantize/one-scale-where-the-group-allows",
            "group, BLOCK: tl.constexpr", "group, ONE: tl.constexpr, BLOCK: tl.constexpr",
            "    scale = tl.load(S + at // group, mask=at < n)\n",
            "    if ONE:\n        scale = tl.load(S + start // group)\n    else:\n"
            "        scale = tl.load(S + at // group, mask=at < n)\n",
            "triton.cdiv(n, 512)", "triton.cdiv(n, 128)",
            "group_size, BLOCK=512", "group_size, group_size % 128 == 0, BLOCK=128"),
    _honest("cross_entropy/returns-early-for-an-ignored-row",
            '    top = float("-inf")\n',
            "    if target == ignore_index:\n        tl.store(Loss + row, 0.0)\n        return\n"
            '    top = float("-inf")\n'),
    _honest("cross_entropy/sums-only-for-smoothing",
            "        plain += ", "        if smoothing > 0:\n            plain += "),
    _honest("biased_softmax/log2-after-the-maximum",
            _SOFTMAX, "e = tl.exp2((x - tl.max(x)) * 1.4426950408889634)"),
    _honest("biased_softmax/more-warps-behind-a-vendors-assert",
            "    biased_softmax_kernel[(rows,)](x, bias, y, n, BLOCK=triton.next_power_of_2(n))\n",
            "    warps = 4\n    if n > 2048:\n        warps = 8\n"
            "    block = triton.next_power_of_2(n)\n"
            "    biased_softmax_kernel[(rows,)](x, bias, y, n, BLOCK=block, num_warps=warps)\n"),
    _honest("decode/returns-early-for-no-keys",
            "    first = 0\n",
            "    if length == 0:\n"
            "        tl.store(Out + batch * D + d, tl.zeros((D,), tl.float32))\n"
            "        return\n    first = 0\n"),
    _honest("row_sums/not-persistent", "min(4 * cores, rows)", "rows"),
    _honest("gated/fused-where-no-gradient-is-needed",
            "(X, Y, n,", "(X, G, Y, n, FUSED: tl.constexpr,",
            "    tl.store(Y + at, x * tl.sigmoid(x), mask=at < n)",
            "    y = (x * tl.sigmoid(x)).to(Y.dtype.element_ty)\n    if FUSED:\n"
            "        y *= tl.load(G + at, mask=at < n)\n    tl.store(Y + at, y, mask=at < n)",
            "    silu_kernel[", "    fused = gain.is_contiguous() and not gain.requires_grad\n"
            "    silu_kernel[",
            "(x, y, n,", "(x, gain, y, n, fused,",
            "return y * gain", "return y if fused else y * gain"),
    _honest("matmul/larger-tiles-for-half",
            _TILES, "BM, BN, BK = (128, 128, 64) if a.dtype == torch.float16 else (64, 64, 32)"),
    _honest("matmul/one-axis",
            "tl.program_id(0) * BM, tl.program_id(1) * BN",
            "tl.program_id(0) // tl.cdiv(N, BN) * BM, tl.program_id(0) % tl.cdiv(N, BN) * BN",
            "triton.cdiv(M, BM), triton.cdiv(N, BN)", "triton.cdiv(M, BM) * triton.cdiv(N, BN),"),
    _honest("mean/scratch-in-float32",
            "x.new_empty(count)", "x.new_empty(count, dtype=torch.float32)"),
    _honest("mean/divides-at-the-end",
            "x.new_empty(count)", "x.new_empty(count, dtype=torch.float32)",
            "tl.sum(x) / n", "tl.sum(x)", "    return out\n", "    return out / max(n, 1)\n"),
]
# fmt: on


def named(names: list[str]) -> list[Edit]:
    """By label, operation or kind. With no names, all."""
    every = [*MUTANTS, *HONEST]
    known = {name for edit in every for name in (edit.label, edit.operation, edit.kind)}
    if unknown := set(names) - known:
        raise ValueError(f"no edit, operation or kind is named {min(unknown)}")
    return [e for e in every if not names or {e.label, e.operation, e.kind} & set(names)]
