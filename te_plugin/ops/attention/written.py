"""A model's own attention, op by op, and the slow way to compute just that."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from te_plugin.ops.attention import bits, reference
from te_plugin.ops.attention.blocks import Block, over_blocks
from te_plugin.ops.attention.differences import Difference
from te_plugin.ops.attention.spec import AttentionSpec, Bias, Keys, Queries, Sinks
from te_plugin.ops.attention.visibility import Mask, RowFlags, Visibility, by_query
from te_plugin.quant.pytrees import static

# A score this low has a weight of exactly zero beside any ordinary one.
HIDING = -5e3
QUERIES_AT_ONCE = 256

Lengths = tuple[int, int]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreOp:
    """One thing that a model does to its scores, in `dtype`.

    It multiplies them by `factor`, takes their `tanh`, adds `bias`, and where `visible` or one of
    the `differences` hides a key, writes `fill` or adds it. If it `waits`, its fill is added to
    the next op's in `dtype`, and the scores meet only the sum. A `given_fill` is written in place
    of `fill`, and may have any value. It also multiplies by `row_factor`, unless it follows a tanh.
    """

    dtype: DTypeLike = static()
    factor: float = static(default=1.0)
    tanh: bool = static(default=False)
    bias: Bias | None = None
    visible: Visibility | None = None
    differences: tuple[Difference, ...] = ()
    fill: float = static(default=0.0)
    adds_fill: bool = static(default=False)
    waits: bool = static(default=False)
    given_fill: Array | None = None
    row_factor: Array | None = None

    def shown(self, lengths: Lengths) -> Mask:
        parts = [(self.visible or Visibility()).dense(*lengths)]
        return functools.reduce(jnp.logical_and, [*parts, *(d.dense() for d in self.differences)])


@dataclasses.dataclass(frozen=True)
class SoftmaxForm:
    """How a softmax is spelled. All spellings agree in an ordinary row.

    If it is `shifted`, each row's peak is subtracted. That is at least `floor`, may count the
    sinks, and with `finite_peak` is zero where it would not be finite. With `guards_total`, a sum
    of zero divides nothing. With `logsumexp_dtype`, the weights are exp(scores - logsumexp(scores))
    in that type.
    """

    shifted: bool = True
    floor: float = -math.inf
    counts_sinks: bool = True
    finite_peak: bool = False
    guards_total: bool = False
    logsumexp_dtype: DTypeLike | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Zeroing:
    """Weights that are not `kept` become zero. None keeps those of the visible keys.

    One that `selects` clears a NaN too, which a product does not. An `early` one comes before the
    exponentials are summed.
    """

    kept: Mask | None
    selects: bool = static()
    early: bool = static(default=False)

    @property
    def is_by_row(self) -> bool:
        return self.kept is not None and self.kept.shape[3] == 1

    def applied(self, x: Array, kept: Array) -> Array:
        return jnp.where(kept, x, 0) if self.selects else x * kept.astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Written:
    """A model's attention. At most one op takes a tanh, and none before it hides or biases.

    `limit` is the mask of a kernel that the model calls, which hides keys even from a blind row.
    With `clears_nan`, weights that are NaN become zero.
    """

    ops: Sequence[ScoreOp]
    sinks: Sinks | None = None
    zeroings: Sequence[Zeroing] = ()
    limit: Visibility | None = None
    form: SoftmaxForm = static(default=SoftmaxForm())
    clears_nan: bool = static(default=False)

    def spec(self, keys: int) -> AttentionSpec:
        """What it means in an ordinary row, but for the queries' factors and zeroed rows."""
        scale, soft_cap, biases, visible = 1.0, None, list[Bias](), self.limit or Visibility()
        by_row = list[Array]()
        for op in reversed(self.ops):
            visible = visible & op.visible if op.visible else visible
            for difference in op.differences:
                visible &= difference.as_orders()[0]
            if op.bias is not None:
                biases.append(math.prod(by_row, start=op.bias.astype(jnp.float32) * scale))
            by_row += [] if op.row_factor is None else [op.row_factor]
            soft_cap, scale = scale if op.tanh else soft_cap, scale * op.factor
        bias = functools.reduce(jnp.add, biases) if biases else None
        masks = [z.kept for z in self.zeroings if z.kept is not None and not z.is_by_row]
        kept = bits.packed(functools.reduce(jnp.logical_and, masks), keys) if masks else None
        return AttentionSpec(scale, soft_cap, visible, bias, self.sinks, kept)


def applied(scores: Array, ops: Sequence[ScoreOp], lengths: Lengths) -> Array:
    waiting: Array | None = None
    for op in ops:
        if op.adds_fill:
            offsets = jnp.where(op.shown(lengths), 0, op.fill).astype(op.dtype)
            offsets = offsets if waiting is None else offsets + waiting.astype(op.dtype)
            waiting = offsets if op.waits else None
            scores = scores if op.waits else scores.astype(op.dtype) + offsets
            continue
        scores = scores.astype(op.dtype) * op.factor
        if op.row_factor is not None:
            scores = (scores.astype(jnp.float32) * op.row_factor).astype(op.dtype)
        if op.tanh:
            scores = jnp.tanh(scores)
        if op.bias is not None:
            scores += op.bias.astype(op.dtype)
        if op.visible is not None:
            fill = op.fill if op.given_fill is None else op.given_fill.astype(op.dtype)
            scores = jnp.where(op.shown(lengths), scores, fill)
    return scores.astype(jnp.float32)


def _weights(scores: Array, written: Written) -> Array:
    form, (queries, keys) = written.form, scores.shape[2:]
    masks = (op.shown((queries, keys)) for op in written.ops)
    visible = functools.reduce(jnp.logical_and, masks)

    def zeroed(x: Array, early: bool) -> Array:
        for each in written.zeroings:
            if each.early == early:
                x = each.applied(x, visible if each.kept is None else each.kept)
        return x

    if written.limit is not None:
        scores = jnp.where(written.limit.dense(queries, keys), scores, -jnp.inf)
    joint = scores
    if written.sinks is not None:
        sinks = jnp.broadcast_to(written.sinks.astype(jnp.float32), (*scores.shape[:3], 1))
        joint = jnp.concatenate([scores, sinks], -1)
    if form.logsumexp_dtype is not None:
        joint = joint.astype(form.logsumexp_dtype)
        weights = jnp.exp(joint - jax.nn.logsumexp(joint, -1, keepdims=True))[..., :keys]
    else:
        if form.shifted:
            peak = (joint if form.counts_sinks else scores).max(-1, keepdims=True)
            peak = lax.stop_gradient(jnp.maximum(peak, form.floor))
            joint -= jnp.where(jnp.isfinite(peak), peak, 0) if form.finite_peak else peak
        weights, rest = jnp.split(jnp.exp(joint), [keys], -1)
        weights = zeroed(weights, early=True)
        total = weights.sum(-1, keepdims=True) + rest.sum(-1, keepdims=True)
        weights /= jnp.where(total == 0, 1, total) if form.guards_total else total
    weights = jnp.where(jnp.isnan(weights), 0, weights) if written.clears_nan else weights
    return zeroed(weights, early=False)


def written_out(
    rows: RowFlags, out: Queries, query: Queries, key: Keys, value: Keys, written: Written
) -> Queries:
    """`out`, with those rows as the model computes them, a few queries at a time."""
    queries, keys = query.shape[1], key.shape[1]
    written = jax.tree.map(
        lambda x: x.unbanded(queries, keys) if isinstance(x, Visibility) else x,
        written,
        is_leaf=lambda x: isinstance(x, Visibility),
    )

    def mended(block: Block, out: Queries) -> Queries:
        own = block.of(written, 2)
        scores = applied(reference.dots(block.of(query, 1), key), own.ops, (block.size, keys))
        exact = reference.weighted(_weights(scores, own), value)
        return jnp.where(by_query(block.of(rows, 2)), exact, out)

    def each(block: Block) -> tuple[Queries, None]:
        def run(out: Queries) -> Queries:
            mend = functools.partial(mended, block)
            return lax.cond(block.of(rows, 2).any(), mend, lambda out: out, out)

        return jax.checkpoint(run)(block.of(out, 1)), None

    return over_blocks(each, queries, QUERIES_AT_ONCE)[0]
