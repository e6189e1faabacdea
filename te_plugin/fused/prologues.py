"""What a stage computes before it casts its input: a norm, or an activation."""

import dataclasses
from collections.abc import Sequence

from jax.typing import DTypeLike
from jaxtyping import Array

from te_plugin.fused.dense_gemms import Rows
from te_plugin.fused.operands import Operands
from te_plugin.fused.stage import Stage
from te_plugin.ops.norm.op import NORM_FORWARD
from te_plugin.quant.sources import Activated, Clamps, Normalized


@dataclasses.dataclass(frozen=True)
class NormPrologue:
    """`exported` also gives the normalized tensor as an output, for its other consumers."""

    centered: bool
    epsilon: float
    exported: bool = False


@dataclasses.dataclass(frozen=True)
class ActivationPrologue:
    """`reads` picks its input, and its linear factor if gated, from the stage before."""

    name: str
    reads: tuple[int, ...] = ()
    clamps: Clamps | None = None

    def source(
        self, inputs: Sequence[Rows], dtype: DTypeLike, factor: Array | None = None
    ) -> Activated:
        linear = inputs[1] if inputs[1:] else None
        return Activated(inputs[0], linear, None, self.name, dtype, factor, self.clamps)


Prologue = NormPrologue | ActivationPrologue


def normalized(
    prologue: NormPrologue, stage: Stage, operands: Operands[Array]
) -> tuple[Normalized, Rows | None]:
    (x,), gamma, beta = operands.inputs, operands.gamma, operands.beta
    rules = stage.quantizer.recipe.casts or ()
    source, exported = NORM_FORWARD.on(stage.quantizer.backend)(
        *(operands.summands or x, gamma, beta),
        centered=prologue.centered,
        epsilon=prologue.epsilon,
        dtype=stage.dtype,
        write=prologue.exported,
        measure=not any(rule.history or rule.blocks or rule.per_token for rule in rules),
        cast=stage.quantizer.per_token and operands.group_sizes is None,
    )
    # The op returns copies of these, which a scan would save beside the originals.
    x = source.x if operands.summands else x
    return dataclasses.replace(source, x=x, gamma=gamma, beta=beta), exported
