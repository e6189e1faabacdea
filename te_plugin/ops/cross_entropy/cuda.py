"""The kernel that takes a chunk's statistics in one read."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from te_plugin.ops import ffi
from te_plugin.ops.cross_entropy.reference import Products
from te_plugin.ops.cross_entropy.types import Labels, PartialStatistics
from te_plugin.quant.sources import Squash


def statistics(
    products: Products, labels: Labels, words: Int32[Array, ""], *, squash: Squash
) -> PartialStatistics:
    results = {
        name: ffi.result(labels.shape, jnp.int32 if name == "argmax" else jnp.float32)
        for name in PartialStatistics._fields
    }
    found = ffi.call(
        "te_logit_statistics",
        {"products": ffi.as_matrix(products, 1, (1, 8)), "labels": labels, "words": words},
        results,
        scale=np.float32(squash.scale),
        cap=np.float32(squash.cap),
    )
    return PartialStatistics(**found)
