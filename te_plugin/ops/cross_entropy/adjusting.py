"""The plain JAX between a chunk's GEMM and the kernels, for logits that those cannot make."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from te_plugin.ops.cross_entropy.reference import Products
from te_plugin.ops.cross_entropy.types import ChunkInputs, Extras, HeadSpec
from te_plugin.quant.sources import LogitsGradient, Plain

PullBack = Callable[[LogitsGradient], tuple[LogitsGradient | Plain, Extras[Array]]]


def adjusted(
    spec: HeadSpec, products: Products, extras: Extras[Array], words: Int32[Array, ""]
) -> tuple[Products, PullBack]:
    """What the kernels read, and the way from its gradient to those of the two arguments."""
    if not (adjust := spec.adjust):
        return products, lambda source: (source, jax.tree.map(jnp.zeros_like, extras))
    result, vjp = jax.vjp(lambda y, more: adjust(ChunkInputs(y, more, words)), products, extras)

    def pull_back(source: LogitsGradient) -> tuple[Plain, Extras[Array]]:
        by_products, by_extras = vjp(source.values()[0])
        return Plain(by_products), by_extras

    return result, pull_back
