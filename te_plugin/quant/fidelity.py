"""How much of a tensor a cast has kept."""

import math

import jax
import jax.numpy as jnp

from te_plugin.quant import blocks, scaling
from te_plugin.quant.formats import Cast
from te_plugin.quant.scaled_tensor import (
    ScaledTensor,
    block_values,
    stored_matrix,
    tensor_scale,
)


def _overflow_ratio(dtype: str) -> float:
    """Beyond this multiple of the format's maximum, rounding alone would give a larger number."""
    significand = 2 * math.frexp(scaling.largest(dtype))[0]
    return 1 + 2.0 ** -jnp.finfo(dtype).nmant / 2 / significand


def measure(values: jax.Array, tensor: ScaledTensor, rule: Cast) -> jax.Array:
    """The amax; the numbers of nonzero, underflowed and saturated elements; signal and noise.

    The last two are sums of squares, in units of the amax so that they stay in float32's range.
    """
    matrix = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
    x, amax = blocks.oriented(matrix, rule, tensor.columnwise), scaling.amax(values)
    kept = block_values(tensor) * tensor_scale(tensor)
    at_limit = jnp.abs(stored_matrix(tensor).astype(jnp.float32)) == scaling.largest(rule.dtype)
    # A block whose scale is flushed to zero stores the limit, but has underflowed.
    saturated = at_limit & (kept != 0) & (jnp.abs(x) > jnp.abs(kept) * _overflow_ratio(rule.dtype))
    counts = (
        jnp.sum(chosen, dtype=jnp.float32) for chosen in (x != 0, (x != 0) & (kept == 0), saturated)
    )
    unit = jnp.where(amax == 0, 1, amax)
    return jnp.stack([amax, *counts, *(jnp.square(y / unit).sum() for y in (x, x - kept))])
