"""FP8 GEMMs on cuBLASLt."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_plugin import probes
from te_plugin.kernels import ffi
from te_plugin.numerics.scaled_tensor import ScaledTensor, free_shape

_ALIGNMENT = 16


def _workspace_bytes() -> int:
    """The sizes that cuBLAS recommends."""
    hopper_or_later = max(probes.capabilities().compute_capabilities, default=()) >= (9, 0)
    return (32 if hopper_or_later else 4) * 2**20


@ffi.kernel("gemm", compute_capability=(8, 9), cublaslt=(13, 0))
def gemm(
    lhs: ScaledTensor,
    rhs: ScaledTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> jax.Array:
    rows, cols = free_shape(lhs), free_shape(rhs)
    a = ffi.as_matrix(lhs.data, len(rows), (1, _ALIGNMENT))
    b = ffi.as_matrix(rhs.data, len(cols), (_ALIGNMENT, _ALIGNMENT))
    # The epilogue takes only a 16-bit bias.
    late_bias = bias if out_dtype == jnp.float32 else None
    epilogue_bias = None
    if bias is not None and late_bias is None:
        epilogue_bias = ffi.as_matrix(bias.astype(out_dtype), 0, (1, _ALIGNMENT))
    if addend is not None:
        addend = ffi.as_matrix(addend, len(rows), (1, _ALIGNMENT))
    out, _ = ffi.call(
        "te_gemm",
        [a, b, lhs.scale_inv, rhs.scale_inv, epilogue_bias, addend],
        [
            ffi.result((a.shape[0], b.shape[0]), out_dtype),
            ffi.result((_workspace_bytes(),), jnp.uint8),
        ],
        fast_accumulation=fast_accumulation,
    )
    out = out[:, : math.prod(cols)]
    if late_bias is not None:
        out += late_bias.astype(out_dtype).reshape(1, -1)
    return out.reshape(*rows, *cols)
