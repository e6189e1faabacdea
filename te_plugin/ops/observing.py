"""Lets a tool look at every cast of a step. With no observer, nothing is added to the program."""

from typing import Any, NamedTuple

import jax

from te_plugin.casts import Cast
from te_plugin.numerics.scaled_tensor import ScaledTensor
from te_plugin.ops.delayed import Place


class Sighting(NamedTuple):
    """`values` were cast to `tensors`, for the layer with that index in its scanned stack."""

    place: Place
    layer: Any
    operand: str
    rule: Cast
    values: jax.Array
    tensors: tuple[ScaledTensor, ...]


# A function of a Sighting. JAX keys its caches by it, so no trace is served without it in error.
observer = jax.make_user_context(default_value=None)
