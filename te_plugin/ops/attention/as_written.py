"""Attention that treats hidden and swamped scores exactly as a model's own code does.

Kernels hide a key altogether. Models write a huge negative number instead, which is the same until
a row has nothing better: then its hidden keys get weight, and its scores are lost to rounding.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PyTree

from te_plugin.ops.attention.op import attend
from te_plugin.ops.attention.reference import Bias, Keys, Mask, Queries
from te_plugin.ops.attention.visibility import Visibility, by_query
from te_plugin.quant.pytrees import static
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding import meshes

# A score this low has a weight of exactly zero beside any ordinary one.
HIDING = -5e3
# Added to a number this many rounding steps in size, ordinary scores are lost.
_SWAMPING_STEPS = 32
_QUERIES_AT_ONCE = 256

RowFlags = Bool[Array, "#batch #heads #queries 1"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreOp:
    """One thing that a model does to its scores, in `dtype`.

    It multiplies them by `factor`, adds `bias`, and outside `visible` writes `fill`, or adds it.
    """

    dtype: DTypeLike = static()
    factor: float = static(default=1.0)
    bias: Bias | None = None
    visible: Visibility | None = None
    fill: float = static(default=0.0)
    adds_fill: bool = static(default=False)


class _Summary(NamedTuple):
    """All the ops as one. `fills` are as the softmax sees them."""

    scale: float
    bias: Bias | None
    visible: Visibility
    fills: set[float]
    adds_fill: bool
    # Whether a bias reaches the hidden scores.
    biased_fill: bool
    # The size from which an offset swamps the scores.
    swamping: float


def _summary(ops: Sequence[ScoreOp]) -> _Summary:
    scale, biases, visible, fills = 1.0, list[Bias](), Visibility(), set[float]()
    biased_fill, rounding, coarsest = False, 0.0, float(jnp.finfo(jnp.float32).eps)
    for op in reversed(ops):
        rounding = max(rounding, float(jnp.finfo(op.dtype).eps))
        if op.bias is not None or op.adds_fill:
            coarsest = max(coarsest, rounding)
        if op.visible is not None:
            visible, biased_fill = visible & op.visible, biased_fill or bool(biases)
            fills.add(op.fill * scale)
        if op.bias is not None:
            biases.append(op.bias.astype(jnp.float32) * scale)
        scale *= op.factor
    bias = functools.reduce(jnp.add, biases) if biases else None
    adds_fill = any(op.adds_fill for op in ops)
    return _Summary(scale, bias, visible, fills, adds_fill, biased_fill, _SWAMPING_STEPS / coarsest)


def _applied(scores: Array, ops: Sequence[ScoreOp], lengths: tuple[int, int]) -> Array:
    for op in ops:
        scores = scores.astype(op.dtype) * op.factor
        if op.bias is not None:
            scores += op.bias.astype(op.dtype)
        if op.visible is not None:
            hidden = scores + op.fill if op.adds_fill else op.fill
            scores = jnp.where(op.visible.dense(*lengths), scores, hidden)
    return scores.astype(jnp.float32)


def _written_out(
    query: Queries, key: Keys, value: Keys, ops: Sequence[ScoreOp], kept: Mask | None
) -> Queries:
    """As the model computes it, a few queries at a time."""
    group, lengths = query.shape[2] // key.shape[2], (query.shape[1], key.shape[1])
    key, value = (jnp.repeat(x, group, axis=2) for x in (key, value))
    ops = [
        dataclasses.replace(op, visible=op.visible and Visibility(op.visible.dense(*lengths)))
        for op in ops
    ]

    @jax.checkpoint
    def row(index: Array) -> Array:
        def own(x: Array, axis: int = 2) -> Array:
            return lax.dynamic_slice_in_dim(x, index, 1, axis) if x.shape[axis] > 1 else x

        scores = jnp.einsum(
            "bqhd,bkhd->bhqk", own(query, 1), key, preferred_element_type=jnp.float32
        )
        weights = jax.nn.softmax(_applied(scores, jax.tree.map(own, ops), (1, lengths[1])))
        weights = weights if kept is None else jnp.where(own(kept), weights, 0.0)
        return jnp.einsum("bhqk,bkhd->bhd", weights.astype(value.dtype), value)

    return lax.map(
        row, jnp.arange(lengths[0]), batch_size=min(_QUERIES_AT_ONCE, lengths[0])
    ).swapaxes(0, 1)


def _level_row_gradient(query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
    """Zero, with the gradient that reaches scores which an added mask has swamped."""
    deviation = lax.stop_gradient(value - value.mean(1, keepdims=True)) * (scale / key.shape[1])
    covariance = jnp.einsum("bkhd,bkhe->bhde", key, deviation)
    covariance = jnp.repeat(covariance, query.shape[2] // key.shape[2], 1)
    first_order = jnp.einsum("bqhd,bhde->bqhe", query, covariance)
    return first_order - lax.stop_gradient(first_order)


def _any(*flags: RowFlags | None) -> RowFlags | None:
    present = [each for each in flags if each is not None]
    return functools.reduce(jnp.logical_or, present) if present else None


class _Rows(NamedTuple):
    """The rows that are not ordinary. None stands for none.

    `filled` and `swamped` rows weigh all keys alike. The first give their scores no gradient.
    `unmasked` rows see every key. `irregular` rows have no closed form.
    """

    filled: RowFlags | None = None
    swamped: RowFlags | None = None
    unmasked: RowFlags | None = None
    irregular: RowFlags | None = None


def _rows(
    ops: Sequence[ScoreOp], all_ops: _Summary, lengths: tuple[int, int], dropout: bool
) -> _Rows:
    blind, rows = all_ops.visible.blind_rows(*lengths), _Rows()
    if len(all_ops.fills) > 1 or all_ops.biased_fill:
        rows = _Rows(irregular=blind)
    elif not all_ops.adds_fill:
        rows = _Rows(filled=blind)
    elif -min(all_ops.fills) < all_ops.swamping:
        rows = _Rows(unmasked=blind)
    else:
        rows = _Rows(irregular=blind) if dropout else _Rows(swamped=blind)
    if all_ops.bias is None:
        return rows
    offsets = lax.stop_gradient(_applied(jnp.zeros((1, 1, 1, 1)), ops, lengths))
    visible = all_ops.visible.dense(*lengths)
    peak = jnp.where(visible, offsets, -jnp.inf).max(-1, keepdims=True)
    rival = jnp.where(visible, -jnp.inf, offsets).max(-1, keepdims=True)
    unusual = ~((jnp.abs(peak) < all_ops.swamping) & (rival < peak + HIDING / 2))
    unusual = unusual if blind is None else unusual & ~blind
    level = unusual & (visible & (offsets == peak)).all(-1, keepdims=True) & jnp.isfinite(peak)
    if dropout:
        return rows._replace(irregular=_any(rows.irregular, unusual))
    return rows._replace(swamped=level, irregular=_any(rows.irregular, unusual & ~level))


# Equal layers share one trace.
@functools.partial(jax.jit, static_argnums=0)
def attend_as_written(
    backend: Backend,
    query: Queries,
    key: Keys,
    value: Keys,
    ops: Sequence[ScoreOp],
    kept: Mask | None,
) -> Queries:
    """softmax(query . key, after `ops`) . value, without the weights that are not `kept`.

    An op that adds its fill must be the only one that hides or biases.
    """
    # The backward pass must not add over devices inside a branch that only some of them take.
    arrays: PyTree = query, key, value, ops, kept
    axes = meshes.varying_axes(*jax.tree.leaves(arrays))
    query, key, value, ops, kept = jax.tree.map(lambda x: meshes.vary(x, axes), arrays)
    all_ops, lengths = _summary(ops), (query.shape[1], key.shape[1])
    rows = _rows(ops, all_ops, lengths, kept is not None)
    visible, bias = all_ops.visible, all_ops.bias
    averaged = rows.filled if kept is None else None
    if (opened := _any(rows.unmasked, None if kept is None else rows.filled)) is not None:
        # Such a row sees later keys too, so the causal kernel is of no use.
        visible = Visibility(visible.dense(*lengths) | opened)
    if bias is not None and (unbiased := _any(rows.filled, rows.irregular)) is not None:
        bias = jnp.where(unbiased, 0.0, bias)
    if bias is None:
        averaged = _any(averaged, rows.swamped)

    level = _any(rows.filled, rows.swamped)
    asking = query if level is None else jnp.where(by_query(level), 0, query)
    out = attend(backend, asking, key, value, bias, visible, kept, scale=all_ops.scale)
    if averaged is not None:
        mean = jnp.repeat(value.mean(1, keepdims=True), query.shape[2] // key.shape[2], 2)
        out = jnp.where(by_query(averaged), mean, out)
    if rows.swamped is not None:
        gradient = _level_row_gradient(query, key, value, all_ops.scale)
        out += jnp.where(by_query(rows.swamped), gradient, 0)
    if (blind := all_ops.visible.blind_rows(*lengths)) is not None and all_ops.fills == {-math.inf}:
        out *= jnp.where(by_query(blind), jnp.nan, 1).astype(out.dtype)
    if (irregular := rows.irregular) is None:
        return out

    def mended(out: Queries) -> Queries:
        return jnp.where(by_query(irregular), _written_out(query, key, value, ops, kept), out)

    return lax.cond(irregular.any(), mended, lambda out: out, out)
