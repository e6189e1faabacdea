"""What a cast is given beside its source, and what it returns."""

from typing import Any, NamedTuple

import jax

from te_plugin.casts import WHOLE, Cast
from te_plugin.numerics import blocks
from te_plugin.numerics.scaled_tensor import Flipped, Operand, ScaledTensor
from te_plugin.numerics.sources import Source


class Wanted(NamedTuple):
    """Which results of a cast to compute."""

    rowwise: bool = False
    columnwise: bool = False
    column_sum: bool = False


class Given(NamedTuple):
    """A stored `scale` is used unless it is zero. A `key` makes rounding stochastic.

    `amaxes` has what was measured for each layout. With no blocks, its first entry serves both:
    it is an array whose maximum is the amax.
    """

    scale: Any = None
    key: Any = None
    amaxes: tuple[Any, Any] = (None, None)


# An entry for each of a source's values.
Givens = tuple[Given, ...]
Wishes = tuple[Wanted, ...]


class Quantized(NamedTuple):
    """One cast tensor. What was not asked for is None; `amax` comes with a stored scale."""

    rowwise: Any
    columnwise: Any
    amax: Any = None
    column_sum: Any = None

    def operand(self, *, columnwise: bool) -> Operand:
        if not columnwise:
            return self.rowwise
        return self.columnwise or Flipped(self.rowwise)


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
    *tokens, width = source.x.shape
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
