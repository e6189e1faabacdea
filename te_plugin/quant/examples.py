"""Vectors along the width, which all tokens share or which each example has its own of.

For rows [*tokens, width], a vector is [*examples, width]. Its `examples` are the first few token
axes, or none. The last of them may be shorter than its token axis, and then each entry serves an
equal run of it: [batch, width] goes with both [batch, length, width] and [batch * length, width].
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

Vectors = Float32[Array, "*examples width"]


def count(vectors: Vectors | None) -> int:
    return 1 if vectors is None else math.prod(vectors.shape[:-1])


def for_rows(vectors: Vectors, shape: Sequence[int]) -> Float32[Array, "*rows width"]:
    """In a form that broadcasts against rows of that shape."""
    last = vectors.ndim - 2
    if last >= 0 and vectors.shape[last] != shape[last]:
        vectors = jnp.repeat(vectors, shape[last] // vectors.shape[last], last)
    return jnp.expand_dims(vectors, range(last + 1, len(shape) - 1))


def summed_like(vectors: Vectors, rows: Float[Array, "*tokens width"]) -> Vectors:
    """Each example's sum over its rows."""
    last = vectors.ndim - 2
    sums = rows.sum(range(last + 1, rows.ndim - 1))
    if sums.shape == vectors.shape:
        return sums
    return sums.reshape(*vectors.shape[:-1], -1, vectors.shape[-1]).sum(-2)
