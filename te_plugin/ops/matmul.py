"""The GEMM of two quantized operands."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin.numerics.scaled_tensor import ScaledTensor, free_shape
from te_plugin.ops.dispatch import op


@op("gemm")
def scaled_matmul(
    lhs: ScaledTensor,
    rhs: ScaledTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> jax.Array:
    """Contracts the axes that each operand stores last, then adds `bias` and `addend`.

    Plain JAX always accumulates in full float32, which is what split accumulation approaches.
    """
    del fast_accumulation
    contracted = tuple(tuple(range(len(free_shape(x)), x.data.ndim)) for x in (lhs, rhs))
    # FP8 values fit TF32 exactly, so the GPU's default precision loses nothing.
    product = _opaque_dot(lhs.data, rhs.data, contracted)
    out = product * (lhs.scale_inv * rhs.scale_inv)
    if bias is not None:
        out += lax.broadcast_to_rank(bias.astype(out_dtype).astype(jnp.float32), out.ndim)
    if addend is not None:
        out += addend.astype(jnp.float32)
    return out.astype(out_dtype)


def _opaque_dot(a: jax.Array, b: jax.Array, contracted: Any) -> jax.Array:
    # The barrier stops XLA from turning this into an FP8 GEMM of its own choosing.
    a, b = lax.optimization_barrier((a.astype(jnp.float32), b.astype(jnp.float32)))
    return lax.dot_general(a, b, (contracted, ((), ())), lax.Precision.DEFAULT)


def as_dot_result(y: jax.Array) -> jax.Array:
    """Makes y the result of a dot, so that remat policies such as `dots_saveable` save it.

    It is an outer product with the scalar 1, which XLA removes.
    """
    return lax.dot_general(y, jnp.ones((), y.dtype), (((), ()), ((), ())), lax.Precision.HIGHEST)
