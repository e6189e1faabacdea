"""The ops that swapped models are made of. Plain JAX defines each, and kernels speed it up."""

from te_plugin.numerics.scaled_tensor import ScaledTensor
from te_plugin.ops.activations import activation
from te_plugin.ops.attending import attention
from te_plugin.ops.experts import grouped_dense
from te_plugin.ops.linear import dense
from te_plugin.ops.norms import layernorm, rmsnorm
from te_plugin.ops.products import gemm, grouped_gemm
from te_plugin.ops.quantizing import quantize
from te_plugin.ops.softmaxes import SoftmaxType, is_softmax_kernel_available, softmax

__all__ = [
    "ScaledTensor",
    "SoftmaxType",
    "activation",
    "attention",
    "dense",
    "gemm",
    "grouped_dense",
    "grouped_gemm",
    "is_softmax_kernel_available",
    "layernorm",
    "quantize",
    "rmsnorm",
    "softmax",
]
