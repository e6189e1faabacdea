"""The transpose in plain JAX, and who runs it."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from te_plugin.ops import ffi
from te_plugin.ops.dispatch import Op
from te_plugin.ops.transpose import cuda
from te_plugin.quant import guesses


def last_axis_first(
    x: Shaped[Array, "*tokens width"],
    scale_inv: Array | None = None,
    common: Array | None = None,
    *,
    padded: bool = False,
) -> Shaped[Array, " width *tokens"]:
    """Tokens that have a `scale_inv` each get the `common` one.

    If `padded`, a kernel may flatten the tokens and leave zeros after them, as its GEMM wants.
    """
    del padded
    if scale_inv is not None and common is not None:
        x = guesses.rescaled(x, scale_inv.reshape(x.shape[:-1]), common)
    return jnp.moveaxis(x, -1, 0)


TRANSPOSE = Op("transpose", [ffi.kernel("te_transpose", cuda.last_axis_first)], last_axis_first)
