"""Block scaling, on matrices whose last axis is contracted. The CUDA kernels give the same bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from te_plugin.quant import hadamard, rounding, scaling
from te_plugin.quant.formats import E2M1, E4M3, E8M0, WHOLE, Blocks, Cast
from te_plugin.quant.scaling import from_bits, largest, to_bits

_TWO_LEVEL_RANGE = largest(E4M3) * largest(E2M1)


def _by_block(x: jax.Array, blocks: Blocks) -> jax.Array:
    """[rows of blocks, width, blocks in a row, length], padded with zeros."""
    width, length = blocks.width, blocks.length or max(x.shape[1], 1)
    down, along = -(-x.shape[0] // width), -(-x.shape[1] // length) if blocks.length else 1
    x = jnp.pad(x, [(0, down * width - x.shape[0]), (0, along * length - x.shape[1])])
    return x.reshape(down, width, along, length)


def _as_matrix(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    down, width, along, length = x.shape
    return x.reshape(down * width, along * length)[: shape[0], : shape[1]]


def oriented(x: jax.Array, rule: Cast, columnwise: bool) -> jax.Array:
    x = x.astype(jnp.float32)
    if not columnwise:
        return x
    return hadamard.rotate(x.T) if rule.hadamard else x.T


def _amax(x: jax.Array, blocks: Blocks, axis: int | tuple[int, ...] | None) -> jax.Array:
    """Float32 scales ignore a non-finite element. The others are defined to show it."""
    return (scaling.finite_amax if blocks.scale_dtype == "float32" else scaling.amax)(x, axis)


def measure(x: jax.Array, rule: Cast, columnwise: bool) -> jax.Array:
    """The amax that a layout needs first: of each vector, or else of the whole matrix."""
    assert rule.blocks
    axis = 1 if rule.blocks.length == WHOLE else None
    return _amax(oriented(x, rule, columnwise), rule.blocks, axis)


@functools.cache
def _smallest_amax_with_byte_one(limit: float) -> int:
    """As bits. The ratio that decides it is subnormal, which XLA flushes on CPUs."""
    bits = np.float32(limit * 2.0**-127).view(np.int32) + np.arange(-8, 8, dtype=np.int32)
    return int(bits[bits.view(np.float32) * np.float32(1 / limit) > 2.0**-127][0])


def exponent_scale(amax: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    """The multiplier and the E8M0 byte: amax over the format's maximum, rounded up."""
    limit = largest(dtype)
    byte = jnp.clip((to_bits(amax * np.float32(1 / limit)) + 0x7FFFFF) >> 23, 1, 254)
    byte = jnp.where(to_bits(amax) < _smallest_amax_with_byte_one(limit), 0, byte)
    multiplier = from_bits(jnp.where(byte == 254, 0x400000, (254 - byte) << 23))
    failed = jnp.isnan(amax)
    return jnp.where(failed, jnp.nan, multiplier), jnp.where(failed, 255, byte).astype(jnp.uint8)


def two_level_scale(amax: jax.Array, tensor_amax: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The multiplier and the E4M3 block scale."""
    tensor_scale = scaling.scale_to(_TWO_LEVEL_RANGE, tensor_amax)
    # The barrier keeps XLA from moving the constant to the other factor.
    factor = lax.optimization_barrier(tensor_scale * np.float32(1 / largest(E2M1)))
    stored = scaling.encode(amax, factor, E4M3)
    return scaling.divide(1, stored.astype(jnp.float32) * scaling.divide(1, tensor_scale)), stored


def tensor_scale_inv(tensor_amax: jax.Array) -> jax.Array:
    """E2M1 has no NaN, so this is where a non-finite element shows."""
    return jnp.where(
        jnp.isfinite(tensor_amax), tensor_amax * np.float32(1 / _TWO_LEVEL_RANGE), jnp.nan
    )


def encode(
    x: jax.Array, rule: Cast, columnwise: bool, amax: jax.Array | None, key: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """One layout of a matrix: its elements, and its [vectors, blocks] scales.

    `amax` is from `measure`, if the rule needs it. A `key` makes the rounding stochastic.
    """
    blocks, x = rule.blocks, oriented(x, rule, columnwise)
    assert blocks
    if blocks.two_level:
        assert amax is not None
        x = jnp.where(jnp.isfinite(amax), x, 0.0)
    parts = _by_block(x, blocks)
    peaks = (
        amax.reshape(-1, 1)
        if amax is not None and not blocks.length
        else _amax(parts, blocks, (1, 3))
    )
    if blocks.two_level:
        assert amax is not None
        multiplier, stored = two_level_scale(peaks, amax)
        noise = None if key is None else rounding.noise(key, amax, x, columnwise)
        scaled = _as_matrix(parts * multiplier[:, None, :, None], x.shape)
        return rounding.to_e2m1(scaled, noise).astype(rule.storage), stored
    if blocks.scale_dtype == E8M0:
        multiplier, stored = exponent_scale(peaks, rule.dtype)
    else:
        multiplier = scaling.current_scale(peaks, rule)
        stored = scaling.divide(1, multiplier)
    data = scaling.encode(parts, multiplier[:, None, :, None], rule.dtype)
    return _as_matrix(data, x.shape), stored


def decode(data: jax.Array, scales: jax.Array, blocks: Blocks) -> jax.Array:
    """Each element of a matrix times its block's scale, in float32."""
    parts = _by_block(data.astype(jnp.float32), blocks)
    scales = scales.reshape(parts.shape[0], 1, parts.shape[2], 1)
    if blocks.scale_dtype == E8M0:
        # Byte 0 is subnormal, so it is applied in two steps.
        parts = jnp.where(scales == 0, parts * 0.5, parts)
        powers = from_bits(jnp.maximum(scales, 1).astype(jnp.int32) << 23)
        scales = jnp.where(scales == 255, jnp.nan, powers)
    return _as_matrix(parts * scales.astype(jnp.float32), data.shape)
