"""What a cast is given beside its source, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float32, PyTree, UInt32

from te_plugin.quant import blocks
from te_plugin.quant.formats import BY_TOKEN, WHOLE, Cast
from te_plugin.quant.scaled_tensor import LazyTranspose, Operand, ScaledTensor
from te_plugin.quant.sources import Source

# The amax of the row-wise and of the column-wise layout: a number, or one for each vector. With no
# blocks, the first serves both, and is an array whose maximum is the amax.
Amaxes = tuple[Float32[Array, "..."] | None, Float32[Array, "..."] | None]
# Gives the maxima of some amaxes over the shards of a tensor.
Pool = Callable[[PyTree[Array]], PyTree[Array]]


class CastRequest(NamedTuple):
    """Which results of a cast to compute. Only a source's first value has the `factor_grad`."""

    rowwise: bool = False
    columnwise: bool = False
    column_sum: bool = False
    factor_grad: bool = False


class ScaleInputs(NamedTuple):
    """A stored `scale` of zero is never used. A `key` makes rounding stochastic."""

    scale: Float32[Array, ""] | None = None
    key: UInt32[Array, ""] | None = None
    amaxes: Amaxes = (None, None)


class CastResult(NamedTuple):
    """One cast tensor. What was not asked for is None; `amax` comes with a stored scale.

    Only that amax counts non-finite elements, so that a history can drop a step that overflowed.
    `gate_grad` comes with a GateGradient that has its branch.
    """

    rowwise: ScaledTensor | None
    columnwise: ScaledTensor | None
    amax: Float32[Array, ""] | None = None
    column_sum: Float32[Array, " width"] | None = None
    factor_grad: Float32[Array, "*tokens"] | None = None
    gate_grad: Float32[Array, "*examples width"] | None = None

    def operand(self, *, columnwise: bool) -> Operand:
        if columnwise and self.columnwise:
            return self.columnwise
        assert self.rowwise is not None
        return LazyTranspose(self.rowwise) if columnwise else self.rowwise


# An entry for each of a source's values.
Requests = tuple[CastRequest, ...]
Scales = tuple[ScaleInputs, ...]
Results = tuple[CastResult, ...]


def layout_of(
    source: Source,
    rule: Cast,
    columnwise: bool,
    matrix: jax.Array,
    scales: jax.Array,
    amax: jax.Array | None = None,
) -> ScaledTensor:
    """A cast matrix and its scales with the source's axes again, so that they can be sharded.

    Blocks that run along the tokens need a source whose last token axis they divide, or a matrix.
    """
    *tokens, width = source.shape
    rule = BY_TOKEN if rule.per_token else rule
    if columnwise and len(tokens) == 1:
        tokens = [matrix.shape[1]]
    free, contracted = ([width], tokens) if columnwise else (tokens, [width])
    data = matrix.reshape(*free, *contracted)
    if not rule.blocks:
        return ScaledTensor(data, scales, source.dtype, len(tokens), columnwise)

    def counts(sizes: list[int], block: int) -> list[int]:
        return [*sizes[:-1], *(-(-size // block) for size in sizes[-1:])]

    length = rule.blocks.length
    along = [1] * len(contracted) if length == WHOLE else counts(contracted, length)
    scales = scales.reshape(*counts(free, rule.blocks.width), *along)
    whole = blocks.tensor_scale_inv(amax) if amax is not None and rule.blocks.two_level else None
    return ScaledTensor(data, scales, source.dtype, len(tokens), columnwise, whole, rule)
