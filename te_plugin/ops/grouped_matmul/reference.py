"""The grouped GEMM in plain JAX."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32, Shaped

from te_plugin.quant.formats import Gemm
from te_plugin.sharding import meshes

Rows = Shaped[Array, "rows _"]
Matrices = Shaped[Array, "groups k n"]
Bounds = Int32[Array, " groups"]


def grouped_matmul(
    lhs: Rows,
    rhs: Rows | Matrices,
    starts: Bounds,
    ends: Bounds,
    scale: Float32[Array, ""],
    *,
    which: Gemm,
    turned: bool,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> Rows | Matrices:
    """Group g has the rows from starts[g] up to ends[g], and ends where the next one starts.

    Rows in no group are not read, and give zeros. So does the matrix of an empty group. A `turned`
    kernel, which only "fprop" takes, has its last axis first.
    """
    del fast_accumulation
    rhs = jnp.moveaxis(rhs, 0, -1) if turned else rhs
    row = jnp.arange(lhs.shape[0])[:, None]
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else lax.Precision.DEFAULT

    def dot(a: Array, b: Array) -> Array:
        # The barrier stops XLA from turning this into an FP8 GEMM of its own choosing.
        a, b = lax.optimization_barrier((a.astype(jnp.float32), b.astype(jnp.float32)))
        return (jnp.matmul(a, b, precision=precision) * scale).astype(out_dtype)

    def outer(bounds: tuple[Array, Array]) -> Array:
        own = (row >= bounds[0]) & (row < bounds[1])
        a, b = (jnp.where(own, x.astype(jnp.float32), 0) for x in (lhs, rhs))
        return jnp.where(bounds[0] < bounds[1], dot(a.T, b), 0)

    def project(out: Array, group: tuple[Array, Array, Array]) -> tuple[Array, None]:
        matrix, start, end = group
        product = dot(lhs, matrix if which == "fprop" else matrix.T)
        return jnp.where((row >= start) & (row < end), product, out), None

    if which == "wgrad":
        return lax.map(outer, (starts, ends))
    zeros = jnp.zeros((lhs.shape[0], rhs.shape[2 if which == "fprop" else 1]), out_dtype)
    zeros = meshes.vary(zeros, meshes.varying_axes(lhs, rhs, starts, scale))
    return lax.scan(project, zeros, (rhs, starts, ends))[0]
