"""The three GEMMs of a projection whose rows come in groups, each with a matrix of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin.ops.dispatch import Device, op
from te_plugin.sharding import meshes
from te_plugin.sharding.wrapper import Layout

# Rows are t, and groups g.
_FORMS = {
    "fprop": ("t k", "g k n", "t n"),
    "dgrad": ("t n", "g k n", "t k"),
    "wgrad": ("t k", "t n", "g k n"),
}


def _layout(*_: Any, which: str, turned: bool, **__: Any) -> Layout:
    lhs, rhs, out = _FORMS[which]
    rhs = "n g k" if turned else rhs
    return Layout({"lhs": lhs, "rhs": rhs, "starts": "g", "ends": "g", "scale": ""}, out, True)


def _local(
    device: Device, lhs: Any, rhs: Any, starts: Any, ends: Any, scale: Any, **options: Any
) -> jax.Array:
    rows = lhs.shape[0]
    if device.axes(["t"]):
        starts, ends = (jnp.clip(x - device.index(["t"]) * rows, 0, rows) for x in (starts, ends))
    out = device.run("grouped_gemm", lhs, rhs, starts, ends, scale, **options)
    return device.sum(out, [name for name in "tgkn" if name not in _FORMS[options["which"]][2]])


@op("grouped_gemm", _layout, _local)
def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    starts: jax.Array,
    ends: jax.Array,
    scale: jax.Array,
    *,
    which: str,
    turned: bool,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> jax.Array:
    """Group g has the rows from starts[g] up to ends[g], and ends where the next one starts.

    Rows in no group are not read, and give zeros. So does the matrix of an empty group. A `turned`
    kernel, which only "fprop" takes, has its last axis first.
    """
    del fast_accumulation
    rhs = jnp.moveaxis(rhs, 0, -1) if turned else rhs
    row = jnp.arange(lhs.shape[0])[:, None]
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else lax.Precision.DEFAULT

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        # The barrier stops XLA from turning this into an FP8 GEMM of its own choosing.
        a, b = lax.optimization_barrier((a.astype(jnp.float32), b.astype(jnp.float32)))
        return (jnp.matmul(a, b, precision=precision) * scale).astype(out_dtype)

    def outer(bounds: Any) -> jax.Array:
        own = (row >= bounds[0]) & (row < bounds[1])
        a, b = (jnp.where(own, x.astype(jnp.float32), 0) for x in (lhs, rhs))
        return jnp.where(bounds[0] < bounds[1], dot(a.T, b), 0)

    def project(out: jax.Array, group: Any) -> tuple[jax.Array, None]:
        matrix, start, end = group
        product = dot(lhs, matrix if which == "fprop" else matrix.T)
        return jnp.where((row >= start) & (row < end), product, out), None

    if which == "wgrad":
        return lax.map(outer, (starts, ends))
    zeros = jnp.zeros((lhs.shape[0], rhs.shape[2 if which == "fprop" else 1]), out_dtype)
    zeros = meshes.vary(zeros, meshes.varying_axes(lhs, rhs, starts, scale))
    return lax.scan(project, zeros, (rhs, starts, ends))[0]
