"""Packing in plain JAX."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

Part = Float32[Array, "..."]
Packed = Float32[Array, " total"]


def pack(parts: Sequence[Part]) -> Packed:
    return jnp.concatenate([lax.reshape(part, (part.size,)) for part in parts])


def unpack(whole: Packed, *, shapes: tuple[tuple[int, ...], ...]) -> list[Part]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    parts = jnp.split(whole, ends[:-1])
    return [lax.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
