"""Packing in plain JAX."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float32

Part = Float32[Array, "..."]
Packed = Float32[Array, " total"]


def pack(parts: Sequence[Part]) -> Packed:
    return jnp.concatenate([part.ravel() for part in parts])


def unpack(whole: Packed, *, shapes: tuple[tuple[int, ...], ...]) -> list[Part]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    parts = jnp.split(whole, ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
