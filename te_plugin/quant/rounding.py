"""Rounding to E2M1, and the bits that make it stochastic. They are a hash, and need no PRNG key."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from te_plugin.quant.scaling import from_bits, to_bits

_LARGEST = 6.0


def _word(x: jax.Array | int) -> jax.Array:
    if isinstance(x, int):
        return jnp.asarray(np.uint32(x))
    return (to_bits(x) if jnp.issubdtype(x.dtype, jnp.floating) else x).astype(jnp.uint32)


def _mix(h: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer."""
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return h ^ h >> 16


def fold(key: jax.Array | int, *parts: jax.Array | int) -> jax.Array:
    """A key that depends on every bit of the parts, which are integers or float32 scalars."""
    key = _word(key)
    for part in parts:
        key = _mix(_mix(key + np.uint32(0x9E3779B9)) ^ _word(part))
    return key


def noise(key: jax.Array, amax: jax.Array, x: jax.Array, columnwise: bool) -> jax.Array:
    """Uniform in [0, 1) for each element of a float32 matrix, from its place and its value."""
    key = _mix(key + np.uint32(columnwise) + _word(amax))
    row, col = (lax.broadcasted_iota(jnp.uint32, x.shape, axis ^ columnwise) for axis in (0, 1))
    place = key + row * np.uint32(0x9E3779B1) + col * np.uint32(0x7FEB352D)
    return (_mix(place ^ _word(x)) >> 9).astype(jnp.float32) * 2.0**-23


def to_e2m1(x: jax.Array, noise: jax.Array | None) -> jax.Array:
    """In float32: the nearest even value, or the one below after adding `noise` steps."""
    magnitude = jnp.minimum(jnp.abs(x), _LARGEST)
    exponent = to_bits(jnp.maximum(magnitude, 1.0)) >> 23
    steps = magnitude * from_bits((255 - exponent) << 23)
    steps = jnp.round(steps) if noise is None else jnp.floor(steps + noise)
    return jnp.copysign(jnp.minimum(steps * from_bits((exponent - 1) << 23), _LARGEST), x)
