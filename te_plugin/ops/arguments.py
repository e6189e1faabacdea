"""Checks the arguments of the public ops."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Int32

from te_plugin.errors import UsageError
from te_plugin.quant.sources import FLOATS


def float_array(x: ArrayLike, role: str) -> Float[Array, "..."]:
    x = jnp.asarray(x)
    if x.dtype not in FLOATS or x.ndim == 0:
        raise UsageError(
            f"{role} has dtype {x.dtype} and shape {x.shape}. "
            "Pass a bfloat16, float16 or float32 array with at least one axis."
        )
    return x


def check_bias(bias: ArrayLike | None, shape: tuple[int, ...]) -> None:
    if bias is not None and jnp.shape(bias) != shape:
        raise UsageError(f"bias has shape {jnp.shape(bias)}. Pass one of shape {shape}.")


def as_index(ids: Int[Array, "*tokens"], size: int, clip: bool = False) -> Int32[Array, "*tokens"]:
    """Integers of any type as int32. One outside range(size) is clipped, or else becomes -1."""
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    inside = jnp.clip(ids, 0, size - 1)
    return jnp.where(clip | (inside == ids), inside.astype(jnp.int32), -1)


def document_starts(
    segment_ids: Int[Array, "batch tokens"], shape: tuple[int, ...]
) -> Bool[Array, "batch tokens"]:
    """The tokens whose id differs from the one before. A row's first token is none of them."""
    if segment_ids.shape != shape or not jnp.issubdtype(segment_ids.dtype, jnp.integer):
        raise UsageError(
            f"segment_ids is {segment_ids.dtype}{list(segment_ids.shape)}. "
            f"Pass integers of shape {shape}, one for each token."
        )
    return segment_ids != jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], 1)
