"""Scale arithmetic, and the cast. The CUDA kernels give the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from te_plugin.quant.formats import Cast, History

_FLOAT_MAX_BITS = 0x7F7FFFFF
_EXPONENT_BITS = 0x7F800000
_NAN_BYTE = 0x7F


def to_bits(x: ArrayLike) -> jax.Array:
    wide = x if isinstance(x, jax.Array) and x.dtype == jnp.float32 else jnp.asarray(x, jnp.float32)
    return lax.bitcast_convert_type(wide, jnp.int32)


def from_bits(bits: ArrayLike) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def largest(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).max)


@jax.jit
def divide(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """min(a / b, FLT_MAX) for a normal a and b from 0, correctly rounded.

    XLA's float division is approximate on GPUs. CPUs flush a subnormal quotient to zero.
    """

    def exact(a: jax.Array, b: jax.Array) -> jax.Array:
        # Going through bits keeps XLA from merging this with a neighbouring division.
        return from_bits(jnp.minimum(to_bits(a / b) & 0x7FFFFFFF, _FLOAT_MAX_BITS))

    a, b = jnp.broadcast_arrays(jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32))
    return lax.platform_dependent(a, b, cpu=exact, default=long_divide)


def long_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """`divide`, by long division on the mantissas."""
    a_bits, b_bits = to_bits(a), to_bits(b)
    # A subnormal b is shifted up until it has its leading bit, and its exponent goes below 1.
    shift = jnp.maximum(lax.clz(b_bits) - 8, 0)
    b_bits = jnp.where(shift > 0, (b_bits << shift) - (shift << 23), b_bits)
    top, bottom = ((bits & 0x7FFFFF | 0x800000).astype(jnp.uint32) for bits in (a_bits, b_bits))
    borrow = top < bottom
    exponent = (a_bits >> 23) - (b_bits >> 23) + 127 - borrow.astype(jnp.int32)
    remainder = jnp.where(borrow, top << 1, top) - bottom
    quotient = jnp.ones_like(remainder)
    for _ in range(3):
        quotient = quotient << 8 | lax.div(remainder << 8, bottom)
        remainder = lax.rem(remainder << 8, bottom)
    # The quotient has one bit too many, or more if it is subnormal. No tie can occur.
    excess = jnp.clip(2 - exponent, 1, 26)
    mantissa = ((quotient.astype(jnp.int32) >> (excess - 1)) + 1) >> 1
    bits = (jnp.clip(exponent - 1, 0, 253) << 23) + mantissa
    overflows = (exponent > 254) | (to_bits(b) == 0)
    return from_bits(jnp.where(overflows, _FLOAT_MAX_BITS, jnp.minimum(bits, _FLOAT_MAX_BITS)))


def amax(x: jax.Array, axis: int | tuple[int, ...] | None = None) -> jax.Array:
    """max |x| in float32. Comparing bits keeps NaN and subnormals on every platform."""
    return from_bits(jnp.max(to_bits(x) & 0x7FFFFFFF, axis, initial=0))


def finite_amax(x: jax.Array, axis: int | tuple[int, ...] | None = None) -> jax.Array:
    """The amax of the finite elements. Under its scale, a NaN or an infinity spoils no other."""
    bits = to_bits(x) & 0x7FFFFFFF
    return from_bits(jnp.max(jnp.where(bits <= _FLOAT_MAX_BITS, bits, 0), axis, initial=0))


def _finite_and_positive(magnitude: jax.Array) -> jax.Array:
    return (to_bits(magnitude) > 0) & (to_bits(magnitude) <= _FLOAT_MAX_BITS)


def scale_to(limit: float, magnitude: jax.Array) -> jax.Array:
    return jnp.where(_finite_and_positive(magnitude), divide(limit, magnitude), 1.0)


def power_below(x: jax.Array) -> jax.Array:
    return from_bits(to_bits(x) & _EXPONENT_BITS)


def current_scale(magnitude: jax.Array, rule: Cast) -> jax.Array:
    scale = scale_to(largest(rule.dtype), magnitude)
    return power_below(scale) if rule.power_of_two else scale


def encode(x: jax.Array, scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Scales, saturates and rounds to nearest even. A non-finite element becomes NaN."""
    x, limit = x.astype(jnp.float32), largest(dtype)
    rounded = jnp.clip(x * scale, -limit, limit).astype(dtype)
    # Going through bytes also stops XLA from cancelling this conversion against a later one.
    data = jnp.where(
        jnp.isfinite(x) & ~jnp.isnan(scale),
        lax.bitcast_convert_type(rounded, jnp.uint8),
        np.uint8(_NAN_BYTE),
    )
    return lax.bitcast_convert_type(data, dtype)


def advance(
    scale: jax.Array, amax_history: jax.Array, newest: jax.Array, limit: ArrayLike, rule: History
) -> tuple[jax.Array, jax.Array]:
    """One step of delayed scaling for [n] scales and [n, length] histories."""
    earlier = amax_history[:, 1:]
    peak = newest
    if not rule.most_recent:
        peak = jnp.fmax(newest, jnp.max(earlier, axis=1, initial=0.0))
    # Fused into its consumers, the reduction would run on one thread for each history.
    peak = lax.optimization_barrier(peak)
    fresh = divide(limit, peak) * 2.0**-rule.margin
    # A scale of zero would mean that no amax has been recorded.
    fresh = jnp.maximum(fresh, jnp.finfo(jnp.float32).tiny)
    stored = jnp.where(jnp.isfinite(newest), newest, 0.0)
    rotated = jnp.concatenate([earlier, stored[:, None]], axis=1)
    return (
        jnp.where(_finite_and_positive(peak), fresh, scale),
        jnp.where(jnp.arange(rule.length) == 0, 0.0, rotated),
    )
