"""Lays a recognised attention out as the attention op takes it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from te_plugin.ops.attention import hopper
from te_plugin.ops.attention.as_written import (
    Specs,
    attend_as_written,
    attend_joined_as_written,
    specs_of,
)
from te_plugin.ops.attention.differences import Difference
from te_plugin.ops.attention.joined import JOINED_FORWARD
from te_plugin.ops.attention.op import BACKWARD, FORWARD
from te_plugin.ops.attention.spec import call_of
from te_plugin.ops.attention.visibility import Visibility, by_query
from te_plugin.ops.attention.written import ScoreOp, Written, Zeroing
from te_plugin.recipe import BF16
from te_plugin.rewrite import conditions, thirds
from te_plugin.rewrite.conditions import Arrays, Condition, MaskArray, Operand, ScoreAxes
from te_plugin.rewrite.graph import Steps, Value
from te_plugin.rewrite.layouts import Layout, arranged, joined, relaid, size_of, split_like, without
from te_plugin.rewrite.matches import Context, Decision, Replacement, leave
from te_plugin.rewrite.views import View
from te_plugin.rewrite.weighting import Weighting
from te_plugin.runtime.registry import Call
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding import meshes

# The axes of a head's width, in the queries and keys and in the values.
WIDTH, VALUE_WIDTH = "width", "value width"


class ScoreStep(NamedTuple):
    """A ScoreOp, with views where that has arrays."""

    dtype: DTypeLike
    factor: float = 1.0
    tanh: bool = False
    bias: View | None = None
    condition: Condition | None = None
    fill: float = 0.0
    adds_fill: bool = False
    waits: bool = False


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
        weighting: Weighting,
    ) -> None:
        # Flax scales the query, and some models widen it, or repeat the keys for each head.
        self._query, self._key = query.compact(factors=True), key.compact(factors=True)
        self._value, self.output, self._weighting = value.compact(), output, weighting
        scale = ScoreStep(jnp.float32, self._query.factor * self._key.factor)
        self._steps = [scale, *(s._replace(bias=s.bias and s.bias.compact()) for s in steps)]
        self._widths = _named(query.layout, WIDTH), _named(value.layout, VALUE_WIDTH)
        self._parts = [*(weighting.limit or ()), *(p for s in steps for p in s.condition or ())]
        self._zeroing = [part for each in weighting.zeroings for part in each.kept or ()]
        compared = [
            conditions.axes_of(term)
            for part in self._parts
            if not isinstance(part, MaskArray)
            for term in part.terms
        ]
        masked = [part.operand.axes for part in self._parts if isinstance(part, MaskArray)]

        others = key.layout, value.layout, self._key.layout, self._value.layout
        rows = without(query.layout, self._widths[0])
        order = split_like(rows, *others, query.layout, *compared, *masked)
        own = tuple(axis for axis in order if without((axis,), *others[:2]))
        # Any choice is correct. These need no dense mask, and no transpose for usual layouts.
        told_apart = (without(axes, without(axes, own)) for axes in compared)
        largest = tuple(sorted(joined(own), key=lambda axis: axis.size)[-1:])
        queries = next(filter(None, told_apart), largest)
        rest = [axis for axis in order if without((axis,), queries)]
        shared = [axis for axis in rest if not without((axis,), *others[2:])]
        first_query = next((i for i, axis in enumerate(order) if axis not in rest), len(order))
        # Ids and padding may differ from one example to the next, but not between heads.
        padded = [axes for axes in masked if without(queries, axes) or without(keys, axes)]
        marked = [axis for axis in shared if not without((axis,), *compared, *padded)]
        batch = [axis for axis in shared if axis in order[:first_query] or axis in marked]
        if len(batch) == len(shared) > 1 and batch[-1] not in marked:
            batch.pop()
        self._kv_heads = joined(axis for axis in shared if axis not in batch)
        heads = joined(self._kv_heads, (axis for axis in rest if axis not in shared))
        self._dims = ScoreAxes(joined(batch), heads, queries, keys)
        self._whole = thirds.whole_of(self._operands)
        # Each raises now if it cuts across the axes, and not when the program runs.
        for view in self._views:
            split_like(view.layout, *self._dims, *self._widths)
        zeroed = (conditions.axes_of(term) for part in self._zeroing for term in part.terms)
        for layout in (*compared, *masked, *zeroed, output.layout):
            split_like(layout, *self._dims)
            split_like(joined(*self._dims), layout)

    def _dtype(self, context: Context) -> jnp.dtype:
        dtypes = {view.value.dtype for view in (self._query, self._key, self._value)}
        narrow = context.settings.attention_dtype
        if len(dtypes) == 1 and not (narrow and dtypes == {jnp.dtype(jnp.float32)}):
            return dtypes.pop()
        return jnp.dtype(narrow or jnp.float32)

    @property
    def _lengths(self) -> tuple[int, int]:
        return size_of(self._dims.queries), size_of(self._dims.keys)

    @property
    def _operands(self) -> list[tuple[View, list[Layout]]]:
        batch, heads, queries, keys = self._dims
        return [
            (self._query, [batch, queries, heads, self._widths[0]]),
            (self._key, [batch, keys, self._kv_heads, self._widths[0]]),
            (self._value, [batch, keys, self._kv_heads, self._widths[1]]),
        ]

    @property
    def _views(self) -> list[View]:
        sinks = self._weighting.sinks
        terms = (term for part in (*self._zeroing, *self._parts) for term in part.terms)
        return [
            *(view for view, _ in self._operands),
            *(term.view for term in terms if isinstance(term, Operand)),
            *(step.bias for step in self._steps if step.bias),
            *([sinks] if isinstance(sinks, View) else []),
            *self._weighting.row_factors,
        ]

    def _written(self, arrays: Arrays) -> Written:
        def laid_out(view: View) -> Array:
            x = arranged(arrays[view.value], view.layout, self._dims)
            return x if view.factor == 1 else x * view.factor

        def op(s: ScoreStep) -> ScoreOp:
            visible, differences = None, tuple[Difference, ...]()
            if s.condition is not None:
                visible, differences = conditions.with_differences(s.condition, arrays, self._dims)
            bias = laid_out(s.bias) if s.bias else None
            fill = s.fill, s.adds_fill, s.waits
            return ScoreOp(s.dtype, s.factor, s.tanh, bias, visible, differences, *fill)

        def visible(condition: Condition) -> Visibility:
            return conditions.visibility(condition, arrays, self._dims)

        weighting, sinks = self._weighting, None
        if isinstance(weighting.sinks, View):
            sinks = laid_out(weighting.sinks)
        elif weighting.sinks is not None:
            sinks = jnp.full((1, 1, 1, 1), weighting.sinks, jnp.float32)
        zeroings = [
            Zeroing(visible(z.kept).dense(*self._lengths) if z.kept else None, z.selects, z.early)
            for z in weighting.zeroings
        ]
        limit = None if weighting.limit is None else visible(weighting.limit)
        ops = list(map(op, self._steps))
        return Written(ops, sinks, zeroings, limit, weighting.form, weighting.clears_nan)

    @functools.cached_property
    def _specs(self) -> Specs:
        """In shapes."""
        values = list(dict.fromkeys(view.value for view in self._views))

        def specs(*arrays: Array) -> Specs:
            return specs_of(self._written(dict(zip(values, arrays, strict=True))), self._lengths)

        with jax.sharding.use_abstract_mesh(meshes.NO_MESH):
            return jax.eval_shape(specs, *(jax.ShapeDtypeStruct(v.shape, v.dtype) for v in values))

    def _call(self, dtype: DTypeLike) -> Call:
        def aval(view: View, dims: list[Layout]) -> jax.core.ShapedArray:
            whole = jax.NamedSharding(view.value.aval.sharding.mesh, jax.P())
            return view.value.aval.update(
                shape=tuple(map(size_of, dims)), dtype=dtype, sharding=whole
            )

        query, key, value = (aval(*operand) for operand in self._operands)
        return call_of(query, key, value, self._specs.given)  # type: ignore[arg-type]

    def _joined(self, dtype: DTypeLike) -> Value | None:
        """The array that its operands were cut from, if the kernel will read them there."""
        if not self._whole or self._whole.dtype != dtype or self._specs.mending:
            return None
        call = dataclasses.replace(
            self._call(dtype), features=self._specs.asked.features(*self._lengths)
        )
        return None if JOINED_FORWARD.choose("auto", call).is_reference else self._whole

    def _gathering(self) -> str | None:
        tokens = joined(self._dims.queries, self._dims.keys)
        for view, _ in self._operands:
            sharding = view.value.aval.sharding
            split = meshes.axes_by_dim(sharding.spec, len(view.value.shape))
            # Of several axes in one dimension, it is the first that a mesh splits.
            for dim, axes in zip(view.dims if any(split) else (), split, strict=False):
                if (
                    dim
                    and not without(dim[:1], tokens)
                    and any(sharding.mesh.shape[a] > 1 for a in axes)
                ):
                    return "its sequence is split over the mesh, and is gathered"
        mesh = meshes.mesh_of(*(view.value.aval for view, _ in self._operands))
        if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return "if the mesh splits its sequence, that is gathered"
        return None

    def decide(self, context: Context) -> Decision:
        call = self._call(dtype := self._dtype(context))
        choice = FORWARD.choose("auto", call)
        if choice.is_reference:
            narrowing = "it is float32; te.attention_dtype=bfloat16 would narrow it"
            return leave(narrowing if dtype == jnp.float32 else choice.refusal or "")
        spec, kernel = self._specs.asked, FORWARD.pick(choice.backend, call).name
        sized = {"window": f"window of {(spec.visible.max_behind or 0) + 1}"}
        features = [sized.get(name, name) for name in spec.features(*self._lengths)]
        if self._joined(dtype):
            kernel = JOINED_FORWARD.pick(choice.backend, call).name
            features.append("q, k and v read in place")
        notes = [", ".join([f"{kernel} flash attention", *features]), self._gathering()]
        if kernel != hopper.NAME and BACKWARD.pick(choice.backend, call).name == hopper.NAME:
            notes.insert(1, f"{hopper.NAME}'s backward pass")
        return Decision(BF16(), choice.backend, "; ".join(filter(None, notes)))

    def replacement(self, backend: Backend, context: Context) -> Replacement:
        inputs, weighting = list(dict.fromkeys(view.value for view in self._views)), self._weighting
        dtype = self._dtype(context)
        if whole := self._joined(dtype):
            inputs = list(dict.fromkeys([whole, *(view.value for view in self._views[3:])]))

        def attended(arrays: Arrays) -> Array:
            if whole:
                batch, tokens, *head = map(size_of, self._operands[0][1])
                parts = arrays[whole].reshape(batch, tokens, 3, *head)
                return attend_joined_as_written(backend, parts, self._written(arrays))
            query, key, value = (
                jnp.broadcast_to(
                    arranged(arrays[v.value].astype(dtype), v.layout, dims), [*map(size_of, dims)]
                )
                for v, dims in self._operands
            )
            return attend_as_written(backend, query, key, value, self._written(arrays))

        def compute(given: Sequence[Array], _: Steps) -> list[Array]:
            out = attended(arrays := dict(zip(inputs, given, strict=True)))
            if weighting.factor != 1 or weighting.row_factors:
                # The model's factors need not fit the kernel's type.
                out = out.astype(jnp.float32) * weighting.factor
            for view in weighting.row_factors:
                factor = arranged(arrays[view.value], view.layout, self._dims)
                out *= by_query(factor).astype(jnp.float32)
            dims, result = self._dims, self.output
            layout = joined(dims.batch, dims.queries, dims.heads, self._widths[1])
            return [
                relaid(out, layout, result.layout, result.value.shape).astype(result.value.dtype)
            ]

        return Replacement(inputs, [self.output.value], compute)
