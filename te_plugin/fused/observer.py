"""Lets a tool look at every cast of a step. With no observer, nothing is added to the program."""

from typing import NamedTuple

import jax

from te_plugin.fused.scale_marks import LayerIndex, WeightPath
from te_plugin.quant.formats import Cast, Role
from te_plugin.quant.scaled_tensor import ScaledTensor


class CastRecord(NamedTuple):
    """`values` were cast to `tensors`, for the layer with that index in its scanned stack.

    A kernel that is `transposed` is [out, in].
    """

    weight: WeightPath
    layer: LayerIndex
    operand: Role
    rule: Cast
    values: jax.Array
    tensors: tuple[ScaledTensor, ...]
    transposed: bool = False
