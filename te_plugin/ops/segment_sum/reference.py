"""A segment sum in plain JAX."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from te_plugin.quant.sources import rounded

Table = Float[Array, "segments width"]
Rows = Float[Array, "*tokens width"]
# One outside the table adds to no row.
Ids = Int32[Array, "*tokens"]
Factors = Float32[Array, "*tokens"]


def segment_sum(
    rows: Rows,
    ids: Ids,
    addend: Table | None,
    factors: Factors | None = None,
    *,
    segments: int,
    dtype: DTypeLike,
    long: bool = False,
) -> Table:
    """`addend`, or zeros, plus each of `rows`, times its factor, at its id. The sums are float32.

    `long` says that an id may have thousands of rows. Such a call takes no factors.
    """
    del long
    table = jnp.zeros((segments, rows.shape[-1]), dtype) if addend is None else addend
    rows = rows.astype(jnp.float32) * (1.0 if factors is None else factors[..., None])
    total = table.astype(jnp.float32).at[jnp.where(ids < 0, segments, ids)].add(rows, mode="drop")
    return rounded(total, dtype).astype(dtype)
