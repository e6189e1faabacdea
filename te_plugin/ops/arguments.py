"""Checks the arguments of the public ops."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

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
