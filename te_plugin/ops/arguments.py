"""Checks the arguments of the public ops."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Int32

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
