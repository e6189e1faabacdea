"""The statistics of a chunk of logits, in plain JAX."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from te_plugin.ops.cross_entropy.types import SUM_UNIT, Labels, PartialStatistics, shift_of
from te_plugin.quant.sources import Squash

Products = Float[Array, "tokens columns"]


def statistics(
    products: Products, labels: Labels, words: Int32[Array, ""], *, squash: Squash
) -> PartialStatistics:
    """Only the first `words` columns count."""
    column = jnp.arange(products.shape[1], dtype=jnp.int32)[None]
    logits, real = squash.logits(products), column < words
    ranked = jnp.where(real, logits, -jnp.inf)
    peak = ranked.max(1)
    return PartialStatistics(
        peak,
        jnp.exp(ranked - shift_of(peak)[:, None]).sum(1),
        jnp.where(real & (column == labels[:, None]), logits, 0).sum(1),
        jnp.where(real, logits * SUM_UNIT, 0).sum(1),
        ranked.argmax(1).astype(jnp.int32),
    )
