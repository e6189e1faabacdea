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
from jaxtyping import Array, PyTree

from te_plugin.ops.attention import bits, reference
from te_plugin.ops.attention.blocks import Block, over_blocks
from te_plugin.ops.attention.joined import attend_joined
from te_plugin.ops.attention.op import attend
from te_plugin.ops.attention.spec import AttentionSpec, Bias, Joined, Keys, Queries, Sinks
from te_plugin.ops.attention.visibility import Mask, RowFlags, Visibility, by_query
from te_plugin.quant.pytrees import static
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding import meshes

# A score this low has a weight of exactly zero beside any ordinary one.
HIDING = -5e3
# Added to a number this many rounding steps in size, ordinary scores are lost.
_SWAMPING_STEPS = 32
_QUERIES_AT_ONCE = 256

Lengths = tuple[int, int]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreOp:
    """One thing that a model does to its scores, in `dtype`.

    It multiplies them by `factor`, takes their `tanh`, adds `bias`, and outside `visible` writes
    `fill`, or adds it.
    """

    dtype: DTypeLike = static()
    factor: float = static(default=1.0)
    tanh: bool = static(default=False)
    bias: Bias | None = None
    visible: Visibility | None = None
    fill: float = static(default=0.0)
    adds_fill: bool = static(default=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Written:
    """A model's attention. At most one op takes a tanh, and none before it hides or biases.

    With `logsumexp_dtype`, the weights are exp(scores - logsumexp(scores)), rounded to that.
    `limit` is the mask of a kernel that the model calls, which hides keys even from a blind row.
    """

    ops: Sequence[ScoreOp]
    sinks: Sinks | None = None
    kept: Mask | None = None
    limit: Visibility | None = None
    logsumexp_dtype: DTypeLike | None = static(default=None)

    def spec(self, keys: int) -> AttentionSpec:
        """What it means in an ordinary row."""
        scale, soft_cap, biases, visible = 1.0, None, list[Bias](), self.limit or Visibility()
        for op in reversed(self.ops):
            visible = visible & op.visible if op.visible else visible
            if op.bias is not None:
                biases.append(op.bias.astype(jnp.float32) * scale)
            soft_cap, scale = scale if op.tanh else soft_cap, scale * op.factor
        bias = functools.reduce(jnp.add, biases) if biases else None
        kept = None if self.kept is None else bits.packed(self.kept, keys)
        return AttentionSpec(scale, soft_cap, visible, bias, self.sinks, kept)


class _Fills(NamedTuple):
    """What hidden scores become, as the softmax sees them."""

    numbers: set[float]
    added: bool
    # Whether the hidden scores of a row all get one offset.
    alike: bool
    # The size from which an offset swamps the scores.
    swamping: float


def _fills(ops: Sequence[ScoreOp]) -> _Fills:
    scale, numbers, biased, biased_fill = 1.0, list[float](), False, False
    rounding, coarsest = 0.0, float(jnp.finfo(jnp.float32).eps)
    for op in reversed(ops):
        rounding = max(rounding, float(jnp.finfo(op.dtype).eps))
        if op.bias is not None or op.adds_fill:
            coarsest = max(coarsest, rounding)
        if op.visible is not None:
            biased_fill = biased_fill or biased
            numbers.append(op.fill * scale)
        biased, scale = biased or op.bias is not None, scale * op.factor
    added = any(op.adds_fill for op in ops)
    alike = len(numbers) == 1 and not biased if added else len(set(numbers)) < 2 and not biased_fill
    return _Fills(set(numbers), added, alike, _SWAMPING_STEPS / coarsest)


def _applied(scores: Array, ops: Sequence[ScoreOp], lengths: Lengths) -> Array:
    for op in ops:
        scores = scores.astype(op.dtype) * op.factor
        if op.tanh:
            scores = jnp.tanh(scores)
        if op.bias is not None:
            scores += op.bias.astype(op.dtype)
        if op.visible is not None:
            hidden = scores + op.fill if op.adds_fill else op.fill
            scores = jnp.where(op.visible.dense(*lengths), scores, hidden)
    return scores.astype(jnp.float32)


def _written_out(query: Queries, key: Keys, value: Keys, written: Written) -> Queries:
    """As the model computes it, a few queries at a time."""
    queries, keys = query.shape[1], key.shape[1]
    written = jax.tree.map(
        lambda x: x.unbanded(queries, keys) if isinstance(x, Visibility) else x,
        written,
        is_leaf=lambda x: isinstance(x, Visibility),
    )

    def rows(block: Block) -> Queries:
        own = block.of(written, 2)
        scores = _applied(reference.dots(block.of(query, 1), key), own.ops, (block.size, keys))
        if own.sinks is not None:
            sinks = jnp.broadcast_to(own.sinks, (*scores.shape[:3], 1))
            scores = jnp.concatenate([scores, sinks], -1, dtype=jnp.float32)
        if own.logsumexp_dtype is None:
            weights = jax.nn.softmax(scores)[..., :keys]
        else:
            scores = scores.astype(own.logsumexp_dtype)
            weights = jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True))[..., :keys]
        weights = weights if own.kept is None else jnp.where(own.kept, weights, 0.0)
        return reference.weighted(weights, value)

    def each(block: Block) -> tuple[Queries, None]:
        return jax.checkpoint(lambda: rows(block))(), None

    return over_blocks(each, queries, _QUERIES_AT_ONCE)[0]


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
    `unmasked` rows see every key. `irregular` rows have no closed form, and `lost` ones are NaN.
    """

    filled: RowFlags | None = None
    swamped: RowFlags | None = None
    unmasked: RowFlags | None = None
    irregular: RowFlags | None = None
    lost: RowFlags | None = None


def _rows(written: Written, spec: AttentionSpec, lengths: Lengths) -> _Rows:
    blind, fills = spec.visible.blind_rows(*lengths), _fills(written.ops)
    plain = spec.kept is None and spec.soft_cap is None and written.logsumexp_dtype is None
    if spec.sinks is not None or not fills.numbers:
        # The sink takes all of a blind row's weight, as it does in a kernel.
        rows = _Rows()
    elif fills.numbers == {-math.inf}:
        rows = _Rows(lost=blind)
    elif not fills.alike or written.logsumexp_dtype is not None:
        rows = _Rows(irregular=blind)
    elif not fills.added:
        rows = _Rows(filled=blind)
    elif -min(fills.numbers) < fills.swamping:
        rows = _Rows(unmasked=blind)
    else:
        rows = _Rows(swamped=blind) if plain else _Rows(irregular=blind)
    if spec.bias is None:
        return rows
    offsets = lax.stop_gradient(_applied(jnp.zeros((1, 1, 1, 1)), written.ops, lengths))
    visible = spec.visible.dense(*lengths)
    peak = jnp.where(visible, offsets, -jnp.inf).max(-1, keepdims=True)
    rival = jnp.where(visible, -jnp.inf, offsets).max(-1, keepdims=True)
    unusual = ~((jnp.abs(peak) < fills.swamping) & (rival < peak + HIDING / 2))
    if spec.sinks is not None:
        return _Rows(irregular=unusual & ~(jnp.maximum(peak, rival) < HIDING / 2))
    unusual = unusual if blind is None else unusual & ~blind
    if not plain:
        return rows._replace(irregular=_any(rows.irregular, unusual))
    level = unusual & (visible & (offsets == peak)).all(-1, keepdims=True) & jnp.isfinite(peak)
    return rows._replace(swamped=level, irregular=_any(rows.irregular, unusual & ~level))


def _plan(written: Written, lengths: Lengths) -> tuple[AttentionSpec, _Rows, RowFlags | None]:
    """What the kernel computes, the unusual rows, and those that get the mean of the values."""
    spec = written.spec(lengths[1])
    rows, visible, bias = _rows(written, spec, lengths), spec.visible, spec.bias
    # Where a filled row does not weigh every value, the kernel has to add them up.
    by_kernel = spec.kept is not None or written.limit is not None
    if (opened := _any(rows.unmasked, rows.filled if by_kernel else None)) is not None:
        masks = dataclasses.replace(written, limit=None).spec(lengths[1]).visible
        visible = masks.opened(opened, *lengths) & (written.limit or Visibility())
    if bias is not None and (unbiased := _any(rows.filled, rows.irregular)) is not None:
        bias = jnp.where(unbiased, 0.0, bias)
    averaged = _any(None if by_kernel else rows.filled, rows.swamped if bias is None else None)
    return dataclasses.replace(spec, visible=visible, bias=bias), rows, averaged


@functools.partial(jax.jit, static_argnums=1)
def specs_of(written: Written, lengths: Lengths) -> tuple[AttentionSpec, AttentionSpec]:
    """What the model asks for, and what the kernel is given."""
    return written.spec(lengths[1]), _plan(written, lengths)[0]


# Equal layers share one trace.
@functools.partial(jax.jit, static_argnums=0)
def attend_as_written(
    backend: Backend, query: Queries, key: Keys, value: Keys, written: Written
) -> Queries:
    # The backward pass must not add over devices inside a branch that only some of them take.
    arrays: PyTree = query, key, value, written
    axes = meshes.varying_axes(*jax.tree.leaves(arrays))
    query, key, value, written = jax.tree.map(lambda x: meshes.vary(x, axes), arrays)
    spec, rows, averaged = _plan(written, (query.shape[1], key.shape[1]))

    # A row that is still blind gives its query no gradient by itself.
    level = _any(
        rows.filled if averaged is None else None, None if spec.bias is None else rows.swamped
    )
    asking = query if level is None else jnp.where(by_query(level), 0, query)
    out = attend(backend, asking, key, value, spec)
    if averaged is not None:
        mean = reference.for_each_head(value.mean(1, keepdims=True), query.shape[2])
        out = jnp.where(by_query(averaged), mean, out)
    if rows.swamped is not None:
        gradient = _level_row_gradient(query, key, value, spec.scale)
        out += jnp.where(by_query(rows.swamped), gradient, 0)
    if rows.lost is not None:
        out *= jnp.where(by_query(rows.lost), jnp.nan, 1).astype(out.dtype)
    if (irregular := rows.irregular) is None:
        return out

    def mended(out: Queries) -> Queries:
        return jnp.where(by_query(irregular), _written_out(query, key, value, written), out)

    # Otherwise every step would save zeros in place of what the rare branch needs.
    return jax.checkpoint(lambda out: lax.cond(irregular.any(), mended, lambda out: out, out))(out)


@functools.partial(jax.jit, static_argnums=0)
def attend_joined_as_written(backend: Backend, joined: Joined, written: Written) -> Queries:
    """For masks under which every row is ordinary."""
    spec, rows, _ = _plan(written, (joined.shape[1],) * 2)
    assert all(flags is None for flags in rows)
    return attend_joined(backend, joined, spec)
