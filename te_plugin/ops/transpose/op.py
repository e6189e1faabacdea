"""The transpose in plain JAX, and who runs it."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from te_plugin.ops import ffi
from te_plugin.ops.dispatch import Op
from te_plugin.ops.transpose import cuda


def last_axis_first(x: Shaped[Array, "*tokens width"]) -> Shaped[Array, " width *tokens"]:
    return jnp.moveaxis(x, -1, 0)


TRANSPOSE = Op("transpose", [ffi.kernel("te_transpose", cuda.last_axis_first)], last_axis_first)
