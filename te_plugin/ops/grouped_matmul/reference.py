"""The grouped GEMM in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from te_plugin.ops.grouped_matmul.types import Groups, Operand, RowBias
from te_plugin.ops.segment_sum.reference import rows_at
from te_plugin.quant import guesses
from te_plugin.quant.formats import Gemm
from te_plugin.sharding import meshes


def _values(operand: Operand, which: Gemm) -> Float32[Array, "..."]:
    if (by_row := operand.row_scales) is not None:
        data, common = operand.data, guesses.common_scale(by_row)
        if which == "wgrad":
            data, by_row = guesses.rescaled(data, by_row, common), jnp.full_like(by_row, common)
        operand = Operand(operand.index, data, by_row[:, None], block=(1, data.shape[1]))
    # On a GPU, XLA would drop a rounding to bfloat16 that is widened again at once.
    values = lax.optimization_barrier(operand.data).astype(jnp.float32)
    values = jnp.moveaxis(values, 0, -1) if operand.turned else values
    if (scales := operand.block_scales) is not None:
        for axis, length in zip((-2, -1), operand.block, strict=True):
            scales = jnp.repeat(scales, length, axis)
        values *= scales[..., : values.shape[-2], : values.shape[-1]]
    return values if operand.index is None else rows_at(values, operand.index)


def grouped_matmul(
    lhs: Sequence[Operand],
    rhs: Sequence[Operand],
    scales: Float32[Array, " products"],
    groups: Groups,
    bias: RowBias | None,
    *,
    which: Gemm,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> Float[Array, "..."]:
    """The sum of one or two like products, each times its scale.

    "fprop" is [rows, k] by [groups, k, n], and "dgrad" is [rows, n] by the same. "wgrad" is
    [rows, k] by [rows, n], for each group. Rows in no group are not read, and give zeros. So does
    the matrix of an empty group. Each group ends where the next one starts.
    """
    del fast_accumulation
    row = jnp.arange(lhs[0].shape[0], dtype=jnp.int32)[:, None]
    wide = lhs[0].data.dtype == jnp.float32 or lhs[0].block_scales is not None
    precision = lax.Precision.HIGHEST if wide else lax.Precision.DEFAULT
    left, right = ([_values(each, which) for each in side] for side in (lhs, rhs))
    added = 0.0 if bias is None else rows_at(*bias)

    def total(left: Sequence[Array], right: Sequence[Array]) -> Array:
        # The barrier stops XLA from turning this into an FP8 GEMM of its own choosing.
        pairs = lax.optimization_barrier(list(zip(left, right, strict=True)))
        products = (jnp.matmul(*ab, precision=precision) * scales[i] for i, ab in enumerate(pairs))
        return jnp.asarray(sum(products, added), out_dtype)

    def outer(bounds: Groups) -> Array:
        own = (row >= bounds.starts) & (row < bounds.ends)
        a, b = ([jnp.where(own, x, 0) for x in side] for side in (left, right))
        return jnp.where(bounds.starts < bounds.ends, total([x.T for x in a], b), 0)

    def project(out: Array, group: tuple[list[Array], Groups]) -> tuple[Array, None]:
        matrices, (start, end) = group
        product = total(left, [m if which == "fprop" else m.T for m in matrices])
        return jnp.where((row >= start) & (row < end), product, out), None

    if which == "wgrad":
        return lax.map(outer, groups)
    zeros = jnp.zeros((row.size, rhs[0].shape[2 if which == "fprop" else 1]), out_dtype)
    axes = meshes.varying_axes(*jax.tree.leaves((left, right, scales, groups, bias)))
    return lax.scan(project, meshes.vary(zeros, axes), (right, groups))[0]
