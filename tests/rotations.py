"""Rotary positions as models spell them, and code that only looks like them.

Each takes x of [..., width], and angles of [..., width / 2] that broadcast to its pairs.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax


def _tables(angles, dtype=jnp.float32):
    return jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)


def split_halves(x, angles):
    (a, b), (cos, sin) = jnp.split(x, 2, -1), _tables(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def widened(x, angles):
    return split_halves(x.astype(jnp.float32), angles).astype(x.dtype)


def narrow_tables(x, angles):
    half, (cos, sin) = x.shape[-1] // 2, _tables(angles, x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([cos * a - sin * b, sin * a + cos * b], -1)


def rotate_half(x, angles):
    half, (cos, sin) = x.shape[-1] // 2, _tables(jnp.concatenate([angles, angles], -1))
    return (x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin).astype(x.dtype)


def unequal_sides(x, angles):
    """No rotation, but the same sums: the halves of the tables differ."""
    half, (cos, sin) = x.shape[-1] // 2, _tables(jnp.concatenate([angles, 2 * angles + 1], -1))
    return (x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin).astype(x.dtype)


def backwards(x, angles):
    (a, b), (cos, sin) = jnp.split(x, 2, -1), _tables(angles)
    return (jnp.concatenate([a * cos + b * sin, b * cos - a * sin], -1) * 0.7).astype(x.dtype)


def reflected(x, angles):
    (a, b), (cos, sin) = jnp.split(x, 2, -1), _tables(angles)
    return jnp.concatenate([a * cos + b * sin, a * sin - b * cos], -1).astype(x.dtype)


def rolled(x, angles):
    cos, sin = _tables(angles)
    cos, sin = jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)
    return (x * cos + jnp.roll(x, x.shape[-1] // 2, -1) * sin).astype(x.dtype)


def stacked_halves(x, angles):
    (a, b), (cos, sin) = jnp.unstack(x.reshape(*x.shape[:-1], 2, -1), axis=-2), _tables(angles)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -2).astype(x.dtype).reshape(x.shape)


def strided(x, angles):
    a, b, (cos, sin) = x[..., ::2], x[..., 1::2], _tables(angles)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)


def every_two(x, angles):
    cos, sin = (jnp.repeat(table, 2, -1) for table in _tables(angles))
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return (x * cos + turned * sin).astype(x.dtype)


def flipped_pairs(x, angles):
    pairs, (cos, sin) = x.reshape(*x.shape[:-1], -1, 2), _tables(angles[..., None])
    turned = pairs * cos + pairs[..., ::-1] * sin * np.float32([-1, 1])
    return turned.reshape(x.shape).astype(x.dtype)


def matrices(x, angles):
    cos, sin = _tables(angles)
    matrix = jnp.stack([cos, -sin, sin, cos], -1).reshape(*angles.shape, 2, 2)
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, 1, 2)
    turned = matrix[..., 0] * pairs[..., 0] + matrix[..., 1] * pairs[..., 1]
    return turned.reshape(x.shape).astype(x.dtype)


def _selected(x, angles, choose):
    cos, sin = _tables(jnp.repeat(angles, 2, -1))
    partners = choose(jnp.roll(x, 1, -1), jnp.roll(x, -1, -1))
    signs = jnp.tile(jnp.array([-1, 1]), x.shape[-1] // 2)
    return (x * cos + partners * sin * signs).astype(x.dtype)


def selected(x, angles):
    odd = jnp.arange(x.shape[-1]) % 2
    return _selected(x, angles, lambda *sides: jnp.where(odd.astype(bool), *sides))


def selected_by_tile(x, angles):
    odd = jnp.tile(jnp.arange(x.shape[-1]) % 2, (*x.shape[:-1], 1))
    return _selected(x, angles, lambda *sides: lax.select(odd, *sides))


def leading_part(x, angles, turn=rotate_half):
    half = x.shape[-1] // 2
    return jnp.concatenate([turn(x[..., :half], angles[..., : half // 2]), x[..., half:]], -1)


def trailing_part(x, angles):
    kept, turned = jnp.split(x, [x.shape[-1] * 3 // 4], -1)
    return jnp.concatenate([kept, strided(turned, angles[..., : x.shape[-1] // 8])], -1)


def _phases(angles):
    return lax.complex(*_tables(angles))


def _by_complex_numbers(x, product):
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, 2)
    turned = product(pairs[..., 0], pairs[..., 1])
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape).astype(x.dtype)


def complex_pairs(x, angles):
    return _by_complex_numbers(x, lambda a, b: lax.complex(a, b) * _phases(angles))


def imaginary_unit(x, angles):
    return _by_complex_numbers(x, lambda a, b: jnp.exp(1j * angles) * (a + 1j * b))


def conjugated(x, angles):
    return _by_complex_numbers(x, lambda a, b: jnp.conj((a - b * 1j) * _phases(angles)))


def complex_halves(x, angles):
    (a, b), (cos, sin) = jnp.split(x, 2, -1), _tables(angles)
    turned = (a + 1j * b) * (cos + 1j * sin)
    return jnp.concatenate([turned.real, turned.imag], -1).astype(x.dtype)


def viewed_as_complex(x, angles):
    turned = x.astype(jnp.float32).view(jnp.complex64) * _phases(angles)
    return turned.view(jnp.float32).astype(x.dtype)


def _set(x, angles, first, second, onto):
    a, b, (cos, sin) = x[..., first], x[..., second], _tables(angles)
    onto = onto.at[..., first].set((a * cos - b * sin).astype(x.dtype))
    return onto.at[..., second].set((b * cos + a * sin).astype(x.dtype))


def set_strided(x, angles):
    return _set(x, angles, np.s_[::2], np.s_[1::2], jnp.zeros_like(x))


def set_halves(x, angles):
    return _set(x, angles, np.s_[: x.shape[-1] // 2], np.s_[x.shape[-1] // 2 :], x)


def set_by_indices(x, angles):
    even = np.arange(0, x.shape[-1], 2)
    return _set(x, angles, even, jnp.arange(1, x.shape[-1], 2), jnp.empty_like(x))


def set_in_pairs(x, angles):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return _set(pairs, angles, 0, 1, pairs).reshape(x.shape)


def set_part(x, angles):
    half = x.shape[-1] // 2
    return x.at[..., :half].set(split_halves(x[..., :half], angles[..., : half // 2]))


def updated_part(x, angles):
    half = x.shape[-1] // 2
    turned = strided(lax.dynamic_slice_in_dim(x, half, half, -1), angles[..., : half // 2])
    return lax.dynamic_update_slice_in_dim(x, turned, half, -1)


def _by_name(*functions):
    return {function.__name__.replace("_", " "): function for function in functions}


ROTATIONS = _by_name(
    *(split_halves, widened, narrow_tables, rotate_half, unequal_sides, backwards, reflected),
    *(rolled, stacked_halves, strided, every_two, flipped_pairs, matrices, selected),
    *(selected_by_tile, leading_part, trailing_part),
    *(complex_pairs, imaginary_unit, conjugated, complex_halves, viewed_as_complex),
    *(set_strided, set_halves, set_by_indices, set_in_pairs, set_part, updated_part),
)


def _joined(x, angles, sides):
    (a, b), (cos, sin) = jnp.split(x, 2, -1), _tables(angles)
    return jnp.concatenate(sides(a, b, cos, sin), -1).astype(x.dtype)


def _look_alike(sides):
    return lambda x, angles: _joined(x, angles, sides)


def unpaired(x, angles):
    """It reads interleaved pairs, and writes halves."""
    a, b, (cos, sin) = x[..., ::2], x[..., 1::2], _tables(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def rolled_too_little(x, angles):
    cos, sin = _tables(jnp.concatenate([angles, angles], -1))
    return (x * cos + jnp.roll(x, x.shape[-1] // 2 - 1, -1) * sin).astype(x.dtype)


def selected_wrongly(x, angles):
    even = np.arange(x.shape[-1]) % 2 == 0
    return _selected(x, angles, lambda *sides: jnp.where(even, *sides))


def selected_by_row(x, angles):
    odd = (jnp.arange(x.shape[-1]) + jnp.arange(x.shape[-2])[:, None]) % 2 == 1
    return _selected(x, angles, lambda *sides: jnp.where(odd, *sides))


def selected_by_data(x, angles):
    odd = (jnp.arange(x.shape[-1]) % 2 == 1) & (angles[..., :1] > 1)
    return _selected(x, angles, lambda *sides: jnp.where(odd, *sides))


def scaled_rest(x, angles):
    half = x.shape[-1] // 2
    turned = split_halves(x[..., :half], angles[..., : half // 2])
    return jnp.concatenate([turned, 2 * x[..., half:]], -1)


def swapped_parts(x, angles):
    half = x.shape[-1] // 2
    return jnp.concatenate([x[..., half:], strided(x[..., :half], angles[..., : half // 2])], -1)


def set_too_soon(x, angles):
    """The second sum reads what the first has written."""
    cos, sin = _tables(angles)
    x = x.at[..., ::2].set(x[..., ::2] * cos - x[..., 1::2] * sin)
    return x.at[..., 1::2].set(x[..., 1::2] * cos + x[..., ::2] * sin)


def set_onto_zeros(x, angles):
    half = x.shape[-1] // 2
    return jnp.zeros_like(x).at[..., :half].set(strided(x[..., :half], angles[..., : half // 2]))


def set_out_of_bounds(x, angles):
    return _set(x, angles, np.s_[::2], np.arange(3, x.shape[-1] + 2, 2), x)


def set_by_data(x, angles):
    odd = jnp.arange(1, x.shape[-1], 2) - (angles.sum() > 1e6)
    return _set(x, angles, np.s_[::2], odd, x)


def _complex_look_alike(product):
    return lambda x, angles: _by_complex_numbers(x, lambda a, b: product(a, b, _phases(angles)))


def _other_rows(x):
    return x.swapaxes(1, 2).reshape(x.shape)


NO_ROTATIONS = {
    **_by_name(unpaired, rolled_too_little, selected_wrongly, selected_by_row, selected_by_data),
    **_by_name(scaled_rest, swapped_parts),
    **_by_name(set_too_soon, set_onto_zeros, set_out_of_bounds, set_by_data),
    "complex, shifted": _complex_look_alike(lambda a, b, t: lax.complex(a, b) * t + 1j),
    "complex, squared": _complex_look_alike(lambda a, b, t: (a + 1j * b) * (a + 1j * b) * t),
    "complex, no unit": _complex_look_alike(lambda a, b, t: (a + (0.5 + 1j) * b) * t),
    "complex, one column": _complex_look_alike(lambda a, b, t: (a + 1j * a + 0j * b) * t),
    "shifted": _look_alike(lambda a, b, c, s: [a * c - b * s + 0.5, b * c + a * s]),
    "three terms": _look_alike(lambda a, b, c, s: [a * c - b * s + a, b * c + a * s]),
    "one column twice": _look_alike(lambda a, b, c, s: [a * c - a * s, b * c + a * s]),
    "squared": _look_alike(lambda a, b, c, s: [a * c - b * b * s, b * c + a * s]),
    "clamped": _look_alike(lambda a, b, c, s: [a * c - jnp.minimum(b, 1) * s, b * c + a * s]),
    "stopped": _look_alike(lambda a, b, c, s: [a * c - lax.stop_gradient(b) * s, b * c + a * s]),
    "mirrored": _look_alike(lambda a, b, c, s: [a * c - b[..., ::-1] * s, b * c + a * s]),
    "other tokens": _look_alike(lambda a, b, c, s: [a * c - b[:, ::-1] * s, b * c + a * s]),
    "other rows": _look_alike(lambda a, b, c, s: [a * c - _other_rows(b) * s, b * c + a * s]),
}
