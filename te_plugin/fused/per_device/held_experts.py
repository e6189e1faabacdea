"""The experts that one device holds, as one device runs them on the rows that it has."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32, PyTree

from te_plugin.fused.dense_gemms import CastRows, Rows
from te_plugin.fused.grouped_gemms import GroupedGemms, Grouping, Lookup
from te_plugin.fused.per_device.expert_plan import (
    Slots,
    sorted_by,
)
from te_plugin.fused.per_device.shares import Stages
from te_plugin.fused.prologues import ActivationPrologue
from te_plugin.fused.stage import GradsNeeded, Residuals, Weights
from te_plugin.ops.cast.types import CastRequest, layout_of
from te_plugin.quant.scaled_tensor import ScaledTensor
from te_plugin.quant.sources import Activated

# Each `cast` is a row-wise stack of kernels. Only the first stage has biases.
Kernels = tuple[tuple[Weights[PyTree], ...], ...]


class Hidden(NamedTuple):
    """The activation's inputs, and its cast result, for each sorted row."""

    inputs: tuple[Array, ...]
    data: Array | None
    scale_inv: Array | None


class Gradients(NamedTuple):
    x: Rows | None
    factor: Float32[Array, "*rows"] | None
    weights: Kernels


@dataclasses.dataclass(frozen=True)
class HeldExperts:
    """`order` sorts the slots by expert."""

    stages: Stages
    joint: ActivationPrologue
    kernels: Kernels
    order: Int32[Array, " rows"]
    groupings: tuple[Grouping, Grouping]
    factor: Array | None

    @classmethod
    def of(
        cls, stages: Stages, joint: ActivationPrologue, kernels: Kernels, slots: Slots, tokens: int
    ) -> "HeldExperts":
        order, groups = sorted_by(slots.expert, len(kernels[0][0].cast.data))  # type: ignore[union-attr]
        own, held = jax.tree.map(lambda x: x[order], slots), groups.holds(len(order))

        def lookup(index: Array, count: int, wanted: Array | bool = True) -> Lookup:
            return Lookup(jnp.where(held & wanted, index, -1), count)

        token = order // (len(order) // tokens)
        read, returned, summed = (lookup(token, tokens, flag) for flag in own[3:])
        pairs = zip(own.biases, kernels[0], strict=True)
        biases = tuple(None if w.bias is None else lookup(i, len(w.bias)) for i, w in pairs)
        groupings = (
            Grouping(groups, read, returned, None, biases),
            Grouping(groups, None, None, summed, (None,)),
        )
        factor = None if own.factor is None else jnp.where(held, own.factor, 0)
        return cls(stages, joint, kernels, order, groupings, factor)

    def _gemms(self, s: int) -> GroupedGemms:
        stage = self.stages[s]
        dtype = stage.projections[0].out_dtype
        return GroupedGemms(stage.quantizer, dtype, stage.width, self.groupings[s])

    def _source(self, inputs: Sequence[Array]) -> Activated:
        return self.joint.source(inputs, self.stages[1].dtype, self.factor)

    def hidden(self, x: ScaledTensor) -> Hidden:
        def product(p: int) -> Rows:
            w: PyTree = self.kernels[0][p]
            dtype = self.stages[0].projections[p].out_dtype
            return self._gemms(0).fprop(
                x, w.cast, self.groupings[0].bias_of(p, w.bias), None, dtype
            )

        inputs = tuple(map(product, self.joint.reads))
        request = CastRequest(True), self.stages[1].layer_refs([None])
        (rows,) = self._gemms(1).cast_rows(self._source(inputs), "input", [request])
        assert isinstance(rows.by_width, ScaledTensor)
        return Hidden(inputs, rows.by_width.data, rows.by_width.scale_inv.ravel())

    def _cast(self, hidden: Hidden) -> ScaledTensor:
        assert hidden.data is not None and hidden.scale_inv is not None
        like, rule = self._source(hidden.inputs), self.stages[1].quantizer.rule("input")
        return layout_of(like, rule, False, hidden.data, hidden.scale_inv)

    def result(self, hidden: Hidden) -> Rows:
        kernel, dtype = self.kernels[1][0].cast, self.stages[1].projections[0].out_dtype
        return self._gemms(1).fprop(self._cast(hidden), kernel, None, None, dtype)  # type: ignore[arg-type]

    def gradients(
        self,
        x: ScaledTensor,
        hidden: Hidden,
        dy: ScaledTensor,
        needs: tuple[GradsNeeded, ...],
        dtype: DTypeLike,
    ) -> Gradients:
        def saved(s: int, rows: ScaledTensor | None) -> Residuals:
            kept = tuple(w.cast if needs[s].input else None for w in self.kernels[s])
            trained = any(w.kernel for w in needs[s].weights)
            return Residuals(
                rows if trained else None, kept, (None,) * len(kept), None, self.groupings[s]
            )

        first, last = self.stages
        source, trained = self._source(hidden.inputs), needs[1].weights[0].kernel
        given: PyTree = [([CastRows(dy, dy if trained else None)], (0,))]
        own = saved(1, self._cast(hidden) if trained else None)
        dhidden, later, _ = last.backward(own, needs[1], given, None, source.x.dtype)
        pending = None if dhidden is None else source.backward(dhidden)  # type: ignore[arg-type]
        given = [(pending, self.joint.reads)] if pending else []
        dx, earlier, dfactor = first.backward(saved(0, x), needs[0], given, None, dtype)
        if pending and dfactor is None:
            dfactor = pending.factor_gradient()
        if dfactor is not None:
            dfactor = jnp.where(self.groupings[0].groups.holds(len(dfactor)), dfactor, 0)
            dfactor = jnp.zeros_like(dfactor).at[self.order].set(dfactor, unique_indices=True)
        weights = first.weight_gradients(earlier), last.weight_gradients(later)
        return Gradients(dx, dfactor, weights)  # type: ignore[arg-type]
