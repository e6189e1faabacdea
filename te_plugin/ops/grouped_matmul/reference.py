"""The grouped GEMM in plain JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from te_plugin.ops.grouped_matmul.types import Groups, Operand, RowBias
from te_plugin.ops.stand_ins import Blank
from te_plugin.quant import guesses
from te_plugin.quant.formats import Gemm
from te_plugin.quant.sources import rows_at
from te_plugin.sharding import meshes

_TILE_ROWS = 64


def values_of(operand: Operand, which: Gemm) -> Float32[Array, "..."]:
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


class _Tile(NamedTuple):
    """Consecutive rows from `top` on, of which it computes its `own`. Those are in one group."""

    group: Int[Array, ""]
    top: Int[Array, ""]
    own: Bool[Array, "height 1"]


def _tiles(groups: Groups, rows: int) -> tuple[int, _Tile]:
    """Their height, and enough of them for any sizes of the groups.

    Each group wastes less than one. So with half an average group in each, all that is multiplied
    is about 1.5 times the rows, in three steps for each group.
    """
    count = groups.starts.size
    height = min(rows, _TILE_ROWS * max(rows // (2 * count * _TILE_ROWS), 1))
    step = max(height, 1)
    starts, ends = (jnp.clip(x, 0, rows).astype(jnp.int32) for x in groups)
    needed = -((starts - ends).clip(max=0) // step)
    number = jnp.arange(min(rows // step + count, count * -(-rows // step)), dtype=jnp.int32)
    after = needed.cumsum(dtype=jnp.int32)
    # Tiles to spare lie past the end of the last group.
    group = (number[:, None] >= after[None, :-1]).sum(1, dtype=jnp.int32)
    first = starts[group] + (number - (after - needed)[group]) * height
    top = jnp.minimum(first, rows - height)
    row = top[:, None] + jnp.arange(height, dtype=jnp.int32)[None]
    own = (row >= first[:, None]) & (row < ends[group][:, None])
    return height, _Tile(group, top, own[..., None])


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
    rows = lhs[0].shape[0]
    height, tiles = _tiles(groups, rows)
    wide = lhs[0].data.dtype == jnp.float32 or lhs[0].block_scales is not None
    precision = lax.Precision.HIGHEST if wide else lax.Precision.DEFAULT
    left, right = ([values_of(each, which) for each in side] for side in (lhs, rhs))

    def total(left: Sequence[Array], right: Sequence[Array], added: Array | float) -> Array:
        # The barrier stops XLA from turning this into an FP8 GEMM of its own choosing.
        pairs = lax.optimization_barrier(list(zip(left, right, strict=True)))
        products = (jnp.matmul(*ab, precision=precision) * scales[i] for i, ab in enumerate(pairs))
        return jnp.asarray(sum(products, added))

    def rows_of(x: Array, tile: _Tile) -> Array:
        return lax.dynamic_slice_in_dim(x, tile.top, height)

    def of_group(x: Array, tile: _Tile) -> Array:
        return lax.dynamic_index_in_dim(x, tile.group, keepdims=False)

    def outer(out: Array, tile: _Tile) -> tuple[Array, None]:
        a, b = ([jnp.where(tile.own, rows_of(x, tile), 0) for x in side] for side in (left, right))
        before = of_group(out, tile)
        after = jnp.where(tile.own.any(), total([x.T for x in a], b, before), before)
        return lax.dynamic_update_index_in_dim(out, after, tile.group, 0), None

    def project(out: Array, tile: _Tile) -> tuple[Array, None]:
        matrices = [of_group(x, tile) if which == "fprop" else of_group(x, tile).T for x in right]
        added = 0.0 if bias is None else rows_at(bias.table, rows_of(bias.picks, tile))
        product = total([rows_of(x, tile) for x in left], matrices, added).astype(out_dtype)
        product = jnp.where(tile.own, product, rows_of(out, tile))
        return lax.dynamic_update_slice_in_dim(out, product, tile.top, 0), None

    if which == "wgrad":
        shape: tuple[int, ...] = groups.starts.size, left[0].shape[1], right[0].shape[1]
        step, zeros = outer, jnp.zeros(shape, jnp.float32)
    else:
        shape = rows, rhs[0].shape[2 if which == "fprop" else 1]
        step, zeros = project, jnp.zeros(shape, out_dtype)
    axes = meshes.varying_axes(*jax.tree.leaves((left, right, scales, groups, bias)))
    return lax.scan(step, meshes.vary(zeros, axes), tiles)[0].astype(out_dtype)


def product_type(
    lhs: Sequence[Operand],
    rhs: Sequence[Operand],
    _: Array,
    groups: Groups,
    *__: object,
    which: Gemm,
    out_dtype: DTypeLike,
    **___: object,
) -> Blank:
    if which == "wgrad":
        return Blank((groups.starts.size, lhs[0].shape[1], rhs[0].shape[1]), out_dtype)
    return Blank((lhs[0].shape[0], rhs[0].shape[2 if which == "fprop" else 1]), out_dtype)
