"""Liger-Kernel operations, forward and backward, in fp32 and bf16, checked against torch."""

import sys

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.dyt import LigerDyTFunction
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.kl_div import LigerKLDivLossFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.poly_norm import LigerPolyNormFunction
from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

ROWS, WIDTH = 96, 1000
MATRIX, VECTOR = (ROWS, WIDTH), (WIDTH,)
DEVICE = "cuda" if torch.cuda.is_available() else "xpu"
labels = torch.randint(WIDTH, (ROWS,), device=DEVICE)
labels[::5] = -100
tokens = torch.randperm(ROWS, device=DEVICE)[:64]
truth = torch.randn(MATRIX, device=DEVICE).softmax(-1)


def poly_norm(x, w, b):
    return sum(w[i] * F.rms_norm(x ** (3 - i), VECTOR, eps=1e-6) for i in range(3)) + b


OPERATIONS = {
    "rms_norm": (
        lambda x, w: LigerRMSNormFunction.apply(x, w, 1e-6),
        lambda x, w: F.rms_norm(x, VECTOR, w, 1e-6),
        (MATRIX, VECTOR),
    ),
    "layer_norm": (
        lambda x, w, b: LigerLayerNormFunction.apply(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, VECTOR, w, b, 1e-5),
        (MATRIX, VECTOR, VECTOR),
    ),
    "swiglu": (LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, (MATRIX, MATRIX)),
    "geglu": (
        LigerGELUMulFunction.apply,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        (MATRIX, MATRIX),
    ),
    "softmax": (LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), (MATRIX,)),
    "cross_entropy": (
        lambda x: LigerCrossEntropyFunction.apply(x, labels, None)[0],
        lambda x: F.cross_entropy(x, labels),
        (MATRIX,),
    ),
    "relu_squared": (LigerReLUSquaredFunction.apply, lambda x: x.relu() ** 2, (MATRIX,)),
    "dyt": (
        LigerDyTFunction.apply,
        lambda x, alpha, w, b: torch.tanh(alpha * x) * w + b,
        (MATRIX, (1,), VECTOR, VECTOR),
    ),
    "fused_add_rms_norm": (
        lambda x, r, w: torch.add(*LigerFusedAddRMSNormFunction.apply(x, r, w, 1e-6)),
        lambda x, r, w: F.rms_norm(x + r, VECTOR, w, 1e-6) + x + r,
        (MATRIX, MATRIX, VECTOR),
    ),
    "group_norm": (
        lambda x, w, b: LigerGroupNormFunction.apply(x, w, b, 8, 4, 1e-5),
        lambda x, w, b: F.group_norm(x, 4, w, b, 1e-5),
        ((4, 8, 256), (8,), (8,)),
    ),
    "poly_norm": (LigerPolyNormFunction.apply, poly_norm, (MATRIX, (3,), ())),
    "kl_div": (
        lambda x: LigerKLDivLossFunction.apply(x, truth),
        lambda x: F.kl_div(x, truth, reduction="batchmean"),
        (MATRIX,),
    ),
    "embedding": (
        lambda table: LigerEmbeddingFunction.apply(table, tokens),
        lambda table: F.embedding(tokens, table),
        (MATRIX,),
    ),
}


def forward_and_backward(function, inputs, dtype):
    leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
    output = function(*(x.clone() for x in leaves))
    torch.manual_seed(1)
    upstream = torch.randn(output.shape, device=DEVICE).bfloat16().to(output.dtype)
    result = output.detach().clone()
    output.backward(upstream)
    return [tensor.float() for tensor in (result, *(x.grad for x in leaves))]


for name in sys.argv[1:] or OPERATIONS:
    liger, reference, shapes = OPERATIONS[name]
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2)):
        inputs = [torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes]
        actual = forward_and_backward(liger, inputs, dtype)
        expected = forward_and_backward(reference, inputs, torch.float32)
        for got, want in zip(actual, expected, strict=True):
            scale = want.square().mean().sqrt().item()
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale)
    print(name, "matches torch")
