"""Runs a matched attention as flash attention, with the stock code's answers for hidden rows."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_plugin.numerics.visibility import Visibility, by_query
from te_plugin.ops import attending
from te_plugin.resolver import Choice, resolve
from te_plugin.surgery.graph import Value
from te_plugin.surgery.patterns import axes
from te_plugin.surgery.patterns.attention import VALUE_WIDTH, WIDTH, AttentionMatch
from te_plugin.surgery.patterns.axes import Labelled
from te_plugin.surgery.patterns.masks import Band, Given

# Added to a number this many rounding steps in size, ordinary scores are lost.
_SWAMPING_STEPS = 32


@dataclasses.dataclass
class Flash:
    """Groups the labels of a match into batch, heads, queries and keys."""

    match: AttentionMatch
    dtype: Any

    def __post_init__(self) -> None:
        match, keys = self.match, self.match.key_label
        order = [label for label in axes.present(match.query.labels) if label != WIDTH]
        own = [label for label in order if label not in match.key.labels]
        bands = [part.facing(keys) for part in match.condition if isinstance(part, Band)]
        # Any choice is correct. These need no mask for a band, and no transpose for usual layouts.
        banded = [band.ahead for band in bands if band.behind == keys and band.ahead in own]
        self.queries = banded[:1] or sorted(own, key=match.sizes.__getitem__)[-1:]
        shared = [label for label in order if label not in own]
        ahead = order[: order.index(self.queries[0])] if self.queries else order
        self.batch = [label for label in shared if label in ahead]
        if len(self.batch) == len(shared) > 1:
            self.batch.pop()
        self.kv_heads = [label for label in shared if label not in self.batch]
        self.heads = self.kv_heads + [label for label in own if label not in self.queries]

        along = [band for band in bands if [band.ahead] == self.queries and band.behind == keys]
        low = max((band.low for band in along), default=-math.inf)
        high = min((band.high for band in along), default=math.inf)
        self.causal = low == 0 and high >= 0
        self.window = int(high) + 1 if self.causal and high < math.inf else None
        self.masks = [
            part
            for part in match.condition
            if not (self.causal and isinstance(part, Band) and part.facing(keys) in along)
        ]

    @property
    def inputs(self) -> list[Value]:
        match = self.match
        given = [part.array for part in (*self.masks, match.kept) if isinstance(part, Given)]
        biases = [bias.unbroadcast() for bias, _ in match.biases]
        arrays = (match.query, match.key, match.value, *given, *biases, *match.head_factors)
        return list(dict.fromkeys(array.value for array in arrays))

    @property
    def _layouts(self) -> list[tuple[Labelled, list[list[int]]]]:
        match, keys = self.match, [self.match.key_label]
        return [
            (match.query, [self.batch, self.queries, self.heads, [WIDTH]]),
            (match.key, [self.batch, keys, self.kv_heads, [WIDTH]]),
            (match.value, [self.batch, keys, self.kv_heads, [VALUE_WIDTH]]),
        ]

    def choose(self) -> Choice:
        def aval(array: Labelled, groups: list[list[int]]) -> Any:
            shape = tuple(math.prod(self.match.sizes[label] for label in g) for g in groups)
            whole = jax.NamedSharding(array.value.aval.sharding.mesh, jax.P())
            return array.value.aval.update(shape=shape, dtype=self.dtype, sharding=whole)

        avals = (aval(*layout) for layout in self._layouts)
        return resolve("attention", "auto", *avals, biased=bool(self.match.biases))

    def _like_scores(self, x: jax.Array, labels: axes.Labels) -> jax.Array:
        groups = [self.batch, self.heads, self.queries, [self.match.key_label]]
        return axes.arranged(x, labels, groups, self.match.sizes)

    def _mask(self, part: Band | Given, arrays: Mapping[Value, Any]) -> jax.Array:
        if isinstance(part, Given):
            mask = self._like_scores(arrays[part.array.value], part.array.labels)
            return ~mask if part.negated else mask
        ahead, behind = (jnp.arange(self.match.sizes[label]) for label in (part.ahead, part.behind))
        distance = ahead[:, None] - behind[None]
        inside = (distance >= part.low) & (distance <= part.high)
        return self._like_scores(inside, (part.ahead, part.behind))

    def _swamped(self, size: Any) -> Any:
        return size * float(jnp.finfo(self.match.bias_dtype).eps) <= -_SWAMPING_STEPS  # type: ignore[arg-type]

    def run(self, backend: str, arrays: Mapping[Value, Any]) -> jax.Array:
        match = self.match
        query, key, value = (
            axes.arranged(arrays[array.value].astype(self.dtype), array.labels, groups, match.sizes)
            for array, groups in self._layouts
        )
        masks = [self._mask(part, arrays) for part in self.masks]
        mask = functools.reduce(jnp.logical_and, masks) if masks else None
        visible = Visibility(mask, self.causal, self.window)
        compact = [(bias.unbroadcast(), factor) for bias, factor in match.biases]
        biases = [
            self._like_scores(arrays[b.value], b.labels).astype(jnp.float32) * f for b, f in compact
        ]
        bias = functools.reduce(jnp.add, biases) if biases else None
        kept = self._mask(match.kept, arrays) if match.kept else None
        out = self._as_stock(backend, query, key, value, bias, visible, kept)
        out = out * match.kept_scale if match.kept else out
        for factor in match.head_factors:
            out *= by_query(self._like_scores(arrays[factor.value], factor.labels)).astype(
                out.dtype
            )

        labels = (*self.batch, *self.queries, *self.heads, VALUE_WIDTH)
        groups = [[label] for label in axes.present(match.output.labels)]
        out = axes.arranged(out, labels, groups, match.sizes)
        return out.reshape(match.output.value.shape).astype(match.output.value.dtype)

    def _as_stock(
        self,
        backend: str,
        query: Any,
        key: Any,
        value: Any,
        bias: Any,
        visible: Visibility,
        kept: Any,
    ) -> jax.Array:
        """In stock code a row with no visible key is NaN, or weighs every key alike."""
        match, lengths = self.match, (query.shape[1], key.shape[1])
        blind = visible.blind_rows(*lengths)
        # Rows whose scores the stock code's mask or bias has levelled.
        level = None if match.additive and not self._swamped(match.fill) else blind
        swamped, averaged = level if match.additive else None, level if kept is None else None
        if blind is not None and averaged is None:
            # Such a row sees every key, later ones too, so the causal kernel is of no use.
            visible = Visibility(visible.dense(*lengths) | blind)
            bias = None if bias is None else jnp.where(blind, 0.0, bias)
        if bias is not None:
            peak = jnp.where(visible.dense(*lengths), bias, -jnp.inf).max(-1, keepdims=True)
            swamped = self._swamped(peak) & (peak > -jnp.inf)
            level = swamped if level is None else level | swamped

        asking = query if level is None else jnp.where(by_query(level), 0, query)
        out = attending.attend(backend, asking, key, value, bias, visible, kept, scale=match.scale)
        if averaged is not None:
            mean = jnp.repeat(value.mean(1, keepdims=True), query.shape[2] // key.shape[2], 2)
            out = jnp.where(by_query(averaged), mean, out)
        if swamped is not None:
            gradient = _level_row_gradient(query, key, value, match.scale)
            out += jnp.where(by_query(swamped), gradient, 0)
        if blind is not None and match.fill == -math.inf:
            out *= jnp.where(by_query(blind), jnp.nan, 1).astype(out.dtype)
        return out


def _level_row_gradient(
    query: jax.Array, key: jax.Array, value: jax.Array, scale: float
) -> jax.Array:
    """Zero, with the gradient that reaches scores which an added mask has swamped."""
    deviation = lax.stop_gradient(value - value.mean(1, keepdims=True)) * (scale / key.shape[1])
    covariance = jnp.repeat(
        jnp.einsum("bkhd,bkhe->bhde", key, deviation), query.shape[2] // key.shape[2], 1
    )
    first_order = jnp.einsum("bqhd,bhde->bqhe", query, covariance)
    return first_order - lax.stop_gradient(first_order)
