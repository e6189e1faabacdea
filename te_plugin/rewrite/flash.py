"""Lays a recognised attention out as the attention op takes it."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from te_plugin.ops.attention.as_written import ScoreOp, attend_as_written
from te_plugin.ops.attention.visibility import Visibility, by_query
from te_plugin.rewrite.graph import Steps, Value
from te_plugin.rewrite.layouts import Layout, arranged, joined, relaid, size_of, split_like, without
from te_plugin.rewrite.masks import Band, Condition, MaskArray
from te_plugin.rewrite.matches import Replacement
from te_plugin.rewrite.views import View
from te_plugin.runtime.registry import Call
from te_plugin.runtime.resolver import Backend

# The axes of a head's width, in the queries and keys and in the values.
WIDTH, VALUE_WIDTH = "width", "value width"


class ScoreStep(NamedTuple):
    """A ScoreOp, with views where that has arrays."""

    dtype: DTypeLike
    factor: float = 1.0
    bias: View | None = None
    condition: Condition | None = None
    fill: float = 0.0
    adds_fill: bool = False


@dataclasses.dataclass
class Products:
    """What multiplies the weights: dropout's mask, a number, and arrays with one for each row."""

    kept: MaskArray | None = None
    factor: float = 1.0
    row_factors: list[View] = dataclasses.field(default_factory=list)


def _named(layout: Layout, name: str) -> Layout:
    return tuple(axis for axis in layout if axis.name == name)


class Flash:
    """Groups the axes of the scores into batch, heads, queries and keys."""

    def __init__(
        self,
        query: View,
        key: View,
        value: View,
        output: View,
        keys: Layout,
        steps: Sequence[ScoreStep],
        products: Products,
    ) -> None:
        # Flax scales the query, and some models widen it, or repeat the keys for each head.
        self._query, self._key = query.compact(factors=True), key.compact(factors=True)
        self._value, self._output, self._keys, self._products = (
            value.compact(),
            output,
            keys,
            products,
        )
        scale = ScoreStep(jnp.float32, self._query.factor * self._key.factor)
        self._steps = [scale, *(s._replace(bias=s.bias and s.bias.compact()) for s in steps)]
        self._widths = _named(query.layout, WIDTH), _named(value.layout, VALUE_WIDTH)

        parts = [part for step in steps for part in step.condition or ()]
        bands = [part.facing(keys) for part in parts if isinstance(part, Band)]
        others = key.layout, value.layout, self._key.layout, self._value.layout
        order = split_like(without(query.layout, self._widths[0]), *others, query.layout)
        own = tuple(axis for axis in order if without((axis,), *others[:2]))
        # Any choice is correct. These need no mask for a band, and no transpose for usual layouts.
        banded = [
            band.ahead for band in bands if band.behind == keys and not without(band.ahead, own)
        ]
        self._queries = banded[0] if banded else tuple(sorted(own, key=lambda a: a.size)[-1:])
        order = split_like(order, self._queries)
        rest = [axis for axis in order if without((axis,), self._queries)]
        shared = [axis for axis in rest if not without((axis,), *others[2:])]
        first_query = next((i for i, axis in enumerate(order) if axis not in rest), len(order))
        batch = [axis for axis in shared if axis in order[:first_query]]
        if len(batch) == len(shared) > 1:
            batch.pop()
        self._batch = joined(batch)
        self._kv_heads = joined(axis for axis in shared if axis not in batch)
        self._heads = joined(self._kv_heads, (axis for axis in rest if axis not in shared))
        # Each raises now if it cuts across the axes, and not when the program runs.
        for view in self._views:
            split_like(view.layout, *self._score_dims, *self._widths)
        for layout in (*(band.ahead + band.behind for band in bands), output.layout):
            split_like(layout, *self._score_dims)
            split_like(joined(*self._score_dims), layout)

    @property
    def dtypes(self) -> set[jnp.dtype]:
        return {view.value.dtype for view in (self._query, self._key, self._value)}

    @property
    def _score_dims(self) -> list[Layout]:
        return [self._batch, self._heads, self._queries, self._keys]

    @property
    def _operands(self) -> list[tuple[View, list[Layout]]]:
        return [
            (self._query, [self._batch, self._queries, self._heads, self._widths[0]]),
            (self._key, [self._batch, self._keys, self._kv_heads, self._widths[0]]),
            (self._value, [self._batch, self._keys, self._kv_heads, self._widths[1]]),
        ]

    @property
    def _views(self) -> list[View]:
        parts = [self._products.kept, *(p for step in self._steps for p in step.condition or ())]
        return [
            *(view for view, _ in self._operands),
            *(part.array for part in parts if isinstance(part, MaskArray)),
            *(step.bias for step in self._steps if step.bias),
            *self._products.row_factors,
        ]

    def _structure(self, condition: Condition) -> tuple[Visibility, Condition]:
        """What the kernel's causal mask and window can do, and what is left for a dense mask."""
        facing = {p: p.facing(self._keys) for p in condition if isinstance(p, Band)}
        along = [p for p, b in facing.items() if (b.ahead, b.behind) == (self._queries, self._keys)]
        low = max((facing[part].low for part in along), default=-math.inf)
        high = min((facing[part].high for part in along), default=math.inf)
        if low == 0 and high >= 0:
            window = int(high) + 1 if high < math.inf else None
            return Visibility(None, True, window), tuple(p for p in condition if p not in along)
        return Visibility(), condition

    @property
    def description(self) -> str:
        visible, rest = self._structure(tuple(p for s in self._steps for p in s.condition or ()))
        features = {
            "causal": visible.causal,
            f"window of {visible.window}": visible.window,
            "mask": rest,
            "bias": any(step.bias for step in self._steps),
            "dropout": self._products.kept,
        }
        return ", ".join(
            ["cuDNN flash attention", *(name for name, used in features.items() if used)]
        )

    def call(self, dtype: DTypeLike) -> Call:
        def aval(view: View, dims: list[Layout]) -> jax.core.ShapedArray:
            whole = jax.NamedSharding(view.value.aval.sharding.mesh, jax.P())
            return view.value.aval.update(
                shape=tuple(map(size_of, dims)), dtype=dtype, sharding=whole
            )

        biased = any(step.bias for step in self._steps)
        return Call(tuple(aval(*operand) for operand in self._operands), biased=biased)

    def _mask(self, part: Band | MaskArray, arrays: Mapping[Value, Array]) -> Array:
        if isinstance(part, MaskArray):
            mask = arranged(arrays[part.array.value], part.array.layout, self._score_dims)
            return ~mask if part.negated else mask
        distance = jnp.arange(size_of(part.ahead))[:, None] - jnp.arange(size_of(part.behind))[None]
        inside = (distance >= part.low) & (distance <= part.high)
        return arranged(inside, joined(part.ahead, part.behind), self._score_dims)

    def _score_ops(self, arrays: Mapping[Value, Array]) -> list[ScoreOp]:
        # A window and the causal mask may come from different steps.
        _, dense = self._structure(tuple(p for s in self._steps for p in s.condition or ()))

        def visibility(condition: Condition) -> Visibility:
            parts = [Visibility(self._mask(part, arrays)) for part in condition if part in dense]
            bands = [
                p.facing(self._keys) for p in condition if isinstance(p, Band) and p not in dense
            ]
            parts += [
                Visibility(None, b.low == 0, None if b.high == math.inf else int(b.high) + 1)
                for b in bands
            ]
            return functools.reduce(Visibility.__and__, parts, Visibility())

        return [
            ScoreOp(
                step.dtype,
                step.factor,
                arranged(arrays[step.bias.value], step.bias.layout, self._score_dims)
                if step.bias
                else None,
                None if step.condition is None else visibility(step.condition),
                step.fill,
                step.adds_fill,
            )
            for step in self._steps
        ]

    def replacement(self, backend: Backend, dtype: DTypeLike) -> Replacement:
        inputs, products = list(dict.fromkeys(view.value for view in self._views)), self._products

        def compute(given: Sequence[Array], _: Steps) -> list[Array]:
            arrays = dict(zip(inputs, given, strict=True))
            query, key, value = (
                jnp.broadcast_to(
                    arranged(arrays[v.value].astype(dtype), v.layout, dims), [*map(size_of, dims)]
                )
                for v, dims in self._operands
            )
            kept = self._mask(products.kept, arrays) if products.kept else None
            out = attend_as_written(backend, query, key, value, self._score_ops(arrays), kept)
            out = out if products.factor == 1 else out * products.factor
            for view in products.row_factors:
                out *= by_query(arranged(arrays[view.value], view.layout, self._score_dims)).astype(
                    dtype
                )
            layout, result = (
                joined(self._batch, self._queries, self._heads, self._widths[1]),
                self._output,
            )
            return [
                relaid(out, layout, result.layout, result.value.shape).astype(result.value.dtype)
            ]

        return Replacement(inputs, [self._output.value], compute)
