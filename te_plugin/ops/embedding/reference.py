"""A table's gradient in plain JAX."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

Table = Float[Array, "words width"]
Rows = Float[Array, "*tokens width"]
# One outside the table adds to no row.
Ids = Int32[Array, "*tokens"]


def gradient(rows: Rows, ids: Ids, addend: Table | None, *, words: int, dtype: DTypeLike) -> Table:
    """`addend`, or zeros, plus each of `rows` at its id. The sums are float32."""
    table = jnp.zeros((words, rows.shape[-1]), dtype) if addend is None else addend
    inside = jnp.where(ids < 0, words, ids)
    total = table.astype(jnp.float32).at[inside].add(rows.astype(jnp.float32), mode="drop")
    return total.astype(dtype)
