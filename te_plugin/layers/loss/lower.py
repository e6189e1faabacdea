"""Replaces a head, and all that is computed from its logits, by one node that runs the sweep."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from te_plugin.fused.head import Head, expected_cotangents
from te_plugin.ir import layouts
from te_plugin.ir.graph import Graph, Steps, Value
from te_plugin.ir.layouts import arranged, by_dim, relaid, size_of
from te_plugin.ir.linear import DEPTH, FEATURES, Linear
from te_plugin.ir.matches import in_types_of, install
from te_plugin.ir.views import View
from te_plugin.layers.loss import tail as tails
from te_plugin.layers.loss.chunks import ChunkWork, value_of
from te_plugin.layers.loss.frames import Frame
from te_plugin.layers.loss.gradients import Polynomials
from te_plugin.layers.loss.region import Region, Result
from te_plugin.layers.loss.statistics import (
    PEAK,
    PICKED,
    Loss,
    has_label,
    is_trained,
)
from te_plugin.ops.arguments import as_index
from te_plugin.ops.cross_entropy.types import PICKS_THE_PEAK, HeadArrays, Statistics
from te_plugin.quant.sources import FLOATS
from te_plugin.runtime.markers import with_gradient_of
from te_plugin.sharding import meshes
from te_plugin.symbolic.evaluate import in_jax
from te_plugin.symbolic.expressions import Expr
from te_plugin.symbolic.simplify import apply, substituted

Arrays = dict[Value, Array]


def _zeros_like(value: Value) -> Array:
    zeros, aval = jnp.zeros(value.shape, value.dtype), value.aval
    if aval.sharding.mesh.explicit_axes:
        zeros = jax.sharding.reshard(zeros, aval.sharding)
    return meshes.vary(zeros, aval.manual_axis_type.varying)


def _for_each_token(
    expr: Expr, frame: Frame, arrays: Arrays, found: Statistics | None = None
) -> Array:
    given = {}
    for leaf in (part for part in expr.parts() if part in expr.leaves):
        if leaf.op == "symbol":
            given[leaf] = frame.kept(leaf.detail.name.of(found))
        else:
            given[leaf] = frame.laid_out(value_of(leaf, arrays), leaf.axes)
    dims = by_dim(frame.layout, frame.shape)
    return jnp.broadcast_to(in_jax(expr, dims, {}, given), frame.shape)


@dataclasses.dataclass(frozen=True)
class FusedLoss:
    """`marked` is applied to what gets the gradient: the log-sum-exp, or the carrier."""

    head: Head
    linear: Linear
    bias: View | None
    region: Region
    loss: Loss
    results: list[Result]
    work: ChunkWork
    marked: Callable[[Array], Array]

    @functools.cached_property
    def _picking_the_peak(self) -> list[Result]:
        picks = Polynomials(self.loss).picks_the_peak
        return [each for each in self.results if not each.has_own_rule and picks(each.expr)]

    @functools.cached_property
    def operands(self) -> list[Value]:
        extras = (each.leaf for each in (*self.work.by_token, *self.work.by_word))
        exprs = (self.loss.hot, *extras, *(each.expr for each in self.results))
        leaves = (part.view for expr in exprs if expr for part in expr.parts())
        return list(dict.fromkeys(v.value for v in (self.linear.x, self.bias, *leaves) if v))

    def _head_arrays(self, arrays: Arrays, kernel: Array) -> HeadArrays[PyTree]:
        linear, bias = self.linear, self.bias
        rows = (*linear.contraction.tokens, linear.contraction.k)
        x = relaid(arrays[linear.x.value], linear.x.layout, linear.frame(DEPTH), rows)
        kernel = arranged(kernel, linear.kernel.layout, linear.kernel_dims)
        kernel = kernel if linear.kernel.factor == 1 else kernel * linear.kernel.factor
        words = linear.axis(FEATURES)
        vector = relaid(arrays[bias.value], bias.layout, words, [size_of(words)]) if bias else None
        if first := self.region.first_word:
            kernel = kernel[first:] if linear.transposed else kernel[:, first:]
            vector = None if vector is None else vector[first:]
        return HeadArrays(x, kernel, vector, self.work.extras(arrays))

    def _labels(self, arrays: Arrays) -> Array:
        """Those of all the head's tokens."""
        assert self.loss.hot
        label = self.loss.hot.args[1]
        frame = self.region.tokens.of(label.axes)
        index = as_index(_for_each_token(label, frame, arrays), self.head.spec.words)
        index = jnp.where(index < 0, PICKS_THE_PEAK, index) if self._picking_the_peak else index
        return frame.padded(index, -1)

    def _value(self, result: Result, found: Statistics, arrays: Arrays) -> Array:
        view, frame, expr, has_own_rule, maxima = result
        if self.loss.hot and result in self._picking_the_peak:
            peak = apply("select_n", has_label(self.loss.hot), PICKED, PEAK)
            expr = substituted(expr, {PEAK: peak})
        y = _for_each_token(expr, frame, arrays, found)
        if has_own_rule:
            y = with_gradient_of(
                _for_each_token(self.loss.with_label(expr), frame, arrays, found), y
            )
        if summed := result.summed:
            # Each dimension is summed as it is, so that it keeps its sharding.
            axes = layouts.split_like(frame.layout, summed, *by_dim(frame.layout, frame.shape))
            gone = [i for i, axis in enumerate(axes) if not layouts.without((axis,), summed)]
            y = (jnp.max if maxima else jnp.sum)(y.reshape([axis.size for axis in axes]), gone)
        kept = layouts.without(frame.layout, summed)
        return relaid(y, kept, view.layout, view.value.shape).astype(view.value.dtype)

    def _compute(
        self,
        fed: Sequence[Result],
        steps: Steps,
        operands: Sequence[Array],
        kernel: Array,
        cotangents: Sequence[Array],
    ) -> list[Array]:
        """The results. With their `cotangents`, also those `fed` to a tail, and the carrier."""
        arrays = dict(zip(self.operands, operands, strict=True))
        labels = self._labels(arrays)
        labels = meshes.vary(labels, meshes.varying_axes(*operands, kernel, *cotangents))

        def values(results: Sequence[Result], found: Statistics) -> list[Array]:
            return [self._value(result, found, arrays) for result in results]

        def total(found: Statistics) -> Array:
            # What is logged has no gradient, and changes none.
            fields = (field for field, _ in self.loss.logged)
            logged = tuple(found.argmax if field == "argmax" else found.peak for field in fields)
            pairs = zip(values(fed, found._replace(logged=logged)), cotangents, strict=True)
            return sum((y * ct).sum(dtype=jnp.float32) for y, ct in pairs)  # type: ignore[return-value]

        expected = expected_cotangents(total, labels) if fed else None
        layer = self.linear.weight.layer(steps)
        found, carrier = self.head(self._head_arrays(arrays, kernel), labels, layer, expected)
        found = found._replace(logsumexp=self.marked(found.logsumexp))
        return [
            *values(self.results, found),
            *values(fed, lax.stop_gradient(found)),
            self.marked(carrier),
        ]

    def _tail(self, graph: Graph) -> tails.Tail | None:
        is_affine = Polynomials(self.loss).is_affine
        affine = {
            each.view.value: each.expr.dtype in FLOATS and not each.maxima and is_affine(each.expr)
            for each in self.results
        }
        trained = {each.view.value for each in self.results if is_trained(each.expr)}
        tail = tails.find(graph, affine, trained) if self.head.can_expect else None
        if not tail or not tail.results:
            return None
        same = tail.total.aval.manual_axis_type == tail.results[0].aval.manual_axis_type
        return tail if same else None

    def install(self, graph: Graph) -> None:
        tail, results = self._tail(graph), [each.view.value for each in self.results]
        by_value = dict(zip(results, self.results, strict=True))
        # A total that is a result itself has only to change its gradient.
        outputs = list(dict.fromkeys([*results, *([tail.total] if tail else [])]))

        def run(args: Sequence[Array], steps: Steps) -> list[Array]:
            stored, *rest = args
            operands, inputs = rest[: len(self.operands)], rest[len(self.operands) :]
            # A scan would keep the kernel's gradient of every step.
            early = tail if tail and not any(node.name == "scan" for node in steps) else None
            fed, cotangents = early.results if early else [], []
            if early:
                fixed = lax.stop_gradient(inputs)
                zeros = list(map(_zeros_like, fed))
                cotangents = jax.grad(lambda ys: early.run(ys, fixed, steps).sum())(zeros)

            def compute(indices: Sequence[Array | None], *arrays: Array) -> list[Array]:
                own = dict(zip(steps, indices, strict=True))
                return self._compute([by_value[value] for value in fed], own, *arrays)  # type: ignore[arg-type]

            like = [*results, *fed]
            *found, carrier = meshes.with_auto_axes(
                compute,
                [list(steps.values()), operands, self.linear.kernel.read(stored), cotangents],
                lambda: [*(value.aval.sharding.spec for value in like), jax.P()],
            )
            found = in_types_of(found, like)
            known = dict(zip(results, found, strict=False))
            if early:
                total = early.run(found[len(results) :], inputs, steps)
                known[early.total] = total + carrier.astype(total.dtype)
            elif tail:
                known[tail.total] = tail.run([known[v] for v in tail.results], inputs, steps)
            return [known[value] for value in outputs]

        inputs = [self.linear.kernel.value, *self.operands, *(tail.inputs if tail else ())]
        install(graph, self.linear.anchor, inputs, outputs, run)
