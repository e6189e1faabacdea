"""The ops that swapped models are made of. Plain JAX defines each, and kernels speed it up."""

from te_plugin.numerics.scaled_tensor import ScaledTensor
from te_plugin.ops.activations import activation
from te_plugin.ops.casting import quantize
from te_plugin.ops.linear import dense, gemm
from te_plugin.ops.norms import layernorm, rmsnorm

__all__ = ["ScaledTensor", "activation", "dense", "gemm", "layernorm", "quantize", "rmsnorm"]
