"""Rotary positions in plain JAX, in float32 inside.

Each pair (a, b) of a head's columns becomes (a * cos - b * sin, b * cos + a * sin). Nothing here
needs the tables to be cosines and sines, and with two `sides` each result has entries of its own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

Heads = Float[Array, "*rows width"]
Table = Float32[Array, "*#rows sides pairs"]
Gain = Float32[Array, " width"]
Halves = tuple[Float32[Array, "*rows pairs"], Float32[Array, "*rows pairs"]]


class RotarySpec(NamedTuple):
    """The pairs begin at the column `start`. With an `epsilon`, an RMSNorm comes first."""

    interleaved: bool = False
    start: int = 0
    epsilon: float | None = None


def _sides(x: Heads, pairs: int, spec: RotarySpec) -> Halves:
    """The first and the second of each pair."""
    turned = x[..., spec.start : spec.start + 2 * pairs]
    if spec.interleaved:
        return turned[..., ::2], turned[..., 1::2]
    return turned[..., :pairs], turned[..., pairs:]


def _rotated(x: Heads, cos: Table, sin: Table, spec: RotarySpec) -> Heads:
    pairs = cos.shape[-1]
    a, b = _sides(x, pairs, spec)
    sides = a * cos[..., 0, :] - b * sin[..., 0, :], b * cos[..., -1, :] + a * sin[..., -1, :]
    turned = jnp.stack(sides, -1 if spec.interleaved else -2).reshape(*x.shape[:-1], 2 * pairs)
    return jnp.concatenate([x[..., : spec.start], turned, x[..., spec.start + 2 * pairs :]], -1)


def _standardized(x: Heads, epsilon: float) -> tuple[Heads, Float32[Array, "*rows 1"]]:
    wide = x.astype(jnp.float32)
    rstd = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return wide * rstd, rstd


def _times(x: Heads, gain: Gain | None) -> Heads:
    return x if gain is None else x * lax.broadcast_to_rank(gain, x.ndim)


def _normalized(x: Heads, gain: Gain | None, spec: RotarySpec) -> Heads:
    if spec.epsilon is None:
        return x.astype(jnp.float32)
    return _times(_standardized(x, spec.epsilon)[0], gain)


def forward(x: Heads, cos: Table, sin: Table, gain: Gain | None, *, spec: RotarySpec) -> Heads:
    return _rotated(_normalized(x, gain, spec), cos, sin, spec).astype(x.dtype)


def backward(
    dy: Heads, x: Heads | None, cos: Table, sin: Table, gain: Gain | None, *, spec: RotarySpec
) -> tuple[Heads, Gain | None]:
    """The gradients of x and of the gain. Only a norm needs x."""
    dnorm = _rotated(dy.astype(jnp.float32), cos, -jnp.flip(sin, -2), spec)
    if x is None or spec.epsilon is None:
        return dnorm.astype(dy.dtype), None
    (unit, rstd), dunit = _standardized(x, spec.epsilon), _times(dnorm, gain)
    dx = (dunit - unit * (dunit * unit).mean(-1, keepdims=True)) * rstd
    dgain = None if gain is None else (dnorm * unit).sum(range(dy.ndim - 1))
    return dx.astype(dy.dtype), dgain


def table_gradients(
    dy: Heads, x: Heads, like: Table, gain: Gain | None, spec: RotarySpec
) -> tuple[Table, Table]:
    a, b = _sides(_normalized(x, gain, spec), like.shape[-1], spec)
    da, db = _sides(dy.astype(jnp.float32), like.shape[-1], spec)
    shared = [dim for dim, size in enumerate(like.shape) if size == 1]
    dcos, dsin = jnp.stack([da * a, db * b], -2), jnp.stack([-da * b, db * a], -2)
    return dcos.sum(shared, keepdims=True), dsin.sum(shared, keepdims=True)
