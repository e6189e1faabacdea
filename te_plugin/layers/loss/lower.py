"""Replaces a head, and all that is computed from its logits, by one node that runs the sweep."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from te_plugin.fused.head import Head, expected_cotangents
from te_plugin.ir import layouts
from te_plugin.ir.graph import Graph, Steps, Value
from te_plugin.ir.layouts import arranged, by_dim, relaid, size_of
from te_plugin.ir.linear import DEPTH, FEATURES, Linear
from te_plugin.ir.matches import in_types_of, install
from te_plugin.ir.views import View
from te_plugin.layers.loss import tail as tails
from te_plugin.layers.loss.atoms import Values, all_atoms, is_affine, uses
from te_plugin.layers.loss.region import Region, Result
from te_plugin.ops.arguments import as_index
from te_plugin.ops.cross_entropy.types import PICKS_THE_PEAK, HeadArrays, Statistics
from te_plugin.sharding import meshes

Arrays = dict[Value, Array]


def _zeros_like(value: Value) -> Array:
    zeros, aval = jnp.zeros(value.shape, value.dtype), value.aval
    if aval.sharding.mesh.explicit_axes:
        zeros = jax.sharding.reshard(zeros, aval.sharding)
    return meshes.vary(zeros, aval.manual_axis_type.varying)


@dataclasses.dataclass(frozen=True)
class FusedLoss:
    """`marked` is applied to the log-sum-exp."""

    head: Head
    linear: Linear
    bias: View | None
    region: Region
    marked: Callable[[Array], Array]

    @functools.cached_property
    def _others(self) -> list[View]:
        used = {each for result in self.region.results for each in all_atoms(result.formula)}
        return [view for view in self.region.reader.others if view in used]

    @functools.cached_property
    def _picks_the_peak(self) -> bool:
        return any(uses(each.formula, "peak", stopped=False) for each in self.region.results)

    @functools.cached_property
    def operands(self) -> list[Value]:
        labels = self.region.reader.labels
        views = [self.linear.x, self.bias, labels and labels.view, *self._others]
        return list(dict.fromkeys(view.value for view in views if view))

    def _head_arrays(self, arrays: Arrays, kernel: Array) -> HeadArrays[Array | None]:
        linear, bias = self.linear, self.bias
        rows = (*linear.contraction.tokens, linear.contraction.k)
        x = relaid(arrays[linear.x.value], linear.x.layout, linear.frame(DEPTH), rows)
        kernel = arranged(kernel, linear.kernel.layout, linear.kernel_dims)
        kernel = kernel if linear.kernel.factor == 1 else kernel * linear.kernel.factor
        words = linear.axis(FEATURES)
        vector = relaid(arrays[bias.value], bias.layout, words, [size_of(words)]) if bias else None
        return HeadArrays(x, kernel, vector)

    def _labels(self, arrays: Arrays) -> tuple[Array, Array]:
        """Those of all the head's tokens, and which of their own frame's are in the vocabulary."""
        assert self.region.reader.labels
        view, frame, clipped = self.region.reader.labels
        given, words = frame.laid_out(arrays[view.value], view.layout), self.head.spec.words
        index = as_index(given, words, clipped)
        index = jnp.where(index < 0, PICKS_THE_PEAK, index) if self._picks_the_peak else index
        return frame.padded(index, -1), as_index(given, words) >= 0

    def _value(self, result: Result, found: Statistics, labelled: Array, arrays: Arrays) -> Array:
        (view, frame, formula), reader = result, self.region.reader
        assert reader.logits
        if reader.unguarded:
            lost = jnp.where(jnp.isfinite(found.peak), 0.0, jnp.nan)
            found = found._replace(logsumexp=found.logsumexp + lost)
        found, used = jax.tree.map(frame.kept, found), set(all_atoms(formula))
        others = {v: frame.laid_out(arrays[v.value], v.layout) for v in self._others if v in used}
        values = Values(found, reader.logits.factor, labelled, others, self._picks_the_peak)
        y = found.argmax if uses(formula, "argmax") else values.of(formula)
        if summed := layouts.without(frame.layout, view.layout):
            # Each dimension is summed as it is, so that it keeps its sharding.
            axes = layouts.split_like(frame.layout, summed, *by_dim(frame.layout, frame.shape))
            gone = [i for i, axis in enumerate(axes) if not layouts.without((axis,), summed)]
            y = y.reshape([axis.size for axis in axes]).sum(gone)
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
        labels, labelled = self._labels(arrays)
        labels = meshes.vary(labels, meshes.varying_axes(*operands, kernel, *cotangents))

        def values(results: Sequence[Result], found: Statistics) -> list[Array]:
            return [self._value(result, found, labelled, arrays) for result in results]

        def total(found: Statistics) -> Array:
            pairs = zip(values(fed, found), cotangents, strict=True)
            return sum((y * ct).sum(dtype=jnp.float32) for y, ct in pairs)  # type: ignore[return-value]

        expected = expected_cotangents(total, labels) if fed else None
        layer = self.linear.weight.layer(steps)
        found, carrier = self.head(self._head_arrays(arrays, kernel), labels, layer, expected)
        found = found._replace(logsumexp=self.marked(found.logsumexp))
        return [
            *values(self.region.results, found),
            *values(fed, lax.stop_gradient(found)),
            carrier,
        ]

    def _tail(self, graph: Graph) -> tails.Tail | None:
        results = {each.view.value: each for each in self.region.results}
        affine = {
            value: is_affine(each.formula) and not uses(each.formula, "argmax")
            for value, each in results.items()
        }
        differentiated = {
            value
            for value, each in results.items()
            if set(all_atoms(each.formula, stopped=False)) and not uses(each.formula, "argmax")
        }
        tail = tails.find(graph, affine, differentiated) if self.head.can_expect else None
        if not tail or not tail.results:
            return None
        same = tail.total.aval.manual_axis_type == tail.results[0].aval.manual_axis_type
        return tail if same else None

    def install(self, graph: Graph) -> None:
        tail, results = self._tail(graph), [each.view.value for each in self.region.results]
        by_value = dict(zip(results, self.region.results, strict=True))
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
