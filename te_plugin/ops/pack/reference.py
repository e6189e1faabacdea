"""Packing in plain JAX. A run of parts with one shape takes one op, which keeps the trace short."""

import itertools
import math
from collections.abc import Sequence

from jax import lax
from jaxtyping import Array, Float32

Part = Float32[Array, "..."]
Packed = Float32[Array, " total"]


def pack(parts: Sequence[Part]) -> Packed:
    runs = itertools.groupby(parts, lambda part: part.shape)
    return lax.concatenate([lax.stack([*run]).ravel() for _, run in runs], 0)


def unpack(whole: Packed, *, shapes: tuple[tuple[int, ...], ...]) -> list[Part]:
    stacked = [(len([*run]), *shape) for shape, run in itertools.groupby(shapes)]
    runs = map(lax.reshape, lax.split(whole, list(map(math.prod, stacked))), stacked)
    return [part for run in runs for part in lax.unstack(run)]
