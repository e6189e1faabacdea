"""The LayerNorm and RMSNorm kernels."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_plugin.kernels import ffi
from te_plugin.numerics.sources import Normalized

_MAX_WIDTH = 16384
# Room for a row of partial sums from every team of threads that a GPU runs at once.
_PARTIAL_SUMS = 2**21


def _declines(x: Any, *_: Any) -> str | None:
    width = x.shape[-1]
    if width % 8 or width > _MAX_WIDTH:
        return f"the norm kernels take widths in steps of 8 up to {_MAX_WIDTH}, not {width}"
    return None


@ffi.kernel("norm_forward", _declines)
def norm_forward(
    x: jax.Array,
    gamma: jax.Array | None,
    beta: jax.Array | None,
    *,
    centered: bool,
    epsilon: float,
    dtype: DTypeLike,
    write: bool,
    measure: bool,
) -> tuple[Normalized, jax.Array | None]:
    matrix = ffi.as_matrix(x, x.ndim - 1)
    mean, rstd, y, partial_amax = ffi.call(
        "te_norm_forward",
        [matrix, gamma, beta],
        [
            ffi.result(x.shape[:-1], jnp.float32, centered),
            ffi.result(x.shape[:-1], jnp.float32),
            ffi.result(x.shape, x.dtype, write),
            ffi.result((ffi.AMAX_SLOTS,), jnp.float32, measure),
        ],
        epsilon=np.float32(epsilon),
        round_to=ffi.dtype_code(dtype),
    )
    return Normalized(x, mean, rstd, gamma, beta, partial_amax, dtype), y


@ffi.kernel("norm_backward")
def norm_backward(
    norm: Normalized, dy: jax.Array, residual_grad: jax.Array | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    *tokens, width = norm.x.shape
    partial_rows = min(ffi.round_up(math.prod(tokens), 8), _PARTIAL_SUMS // width)
    dx, dgamma, dbeta, _ = ffi.call(
        "te_norm_backward",
        [dy, ffi.as_matrix(norm.x, len(tokens)), residual_grad, norm.mean, norm.rstd, norm.gamma],
        [
            ffi.result(norm.x.shape, norm.x.dtype),
            ffi.result((width,), jnp.float32, norm.gamma is not None),
            ffi.result((width,), jnp.float32, norm.beta is not None),
            ffi.result((2, partial_rows, width), jnp.float32),
        ],
    )
    return dx, dgamma, dbeta
