import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_plugin.ops.rotary.reference import RotarySpec
from te_plugin.ops.rotary.rotate import rotate

from helpers import DTYPES, assert_close, assert_identical, normal, on, with_gradients

TOLERANCE = {"bfloat16": 3e-3, "float16": 4e-4, "float32": 1e-5}
HALVES, INTERLEAVED = RotarySpec(epsilon=0.01), RotarySpec(True, epsilon=0.01)


def by_hand(spec, x, cos, sin, gain=None):
    """With each column's partner and entries listed, and the gradients left to JAX."""
    wide, pairs = x.astype(jnp.float32), cos.shape[-1]
    if spec.epsilon is not None:
        wide /= jnp.sqrt((wide**2).mean(-1, keepdims=True) + spec.epsilon)
    wide = wide if gain is None else wide * gain
    place = np.arange(2 * pairs)
    pair, side = divmod(place, 2) if spec.interleaved else divmod(place, pairs)[::-1]
    partner = place ^ 1 if spec.interleaved else (place + pairs) % (2 * pairs)
    own = np.minimum(side, cos.shape[-2] - 1)
    turned = wide[..., spec.start + place] * cos[..., own, pair]
    turned += wide[..., spec.start + partner] * sin[..., own, pair] * (2 * side - 1)
    return wide.at[..., spec.start : spec.start + 2 * pairs].set(turned).astype(x.dtype)


def operands(shape, table, dtype=jnp.bfloat16, gain=True):
    gains = [normal(3, shape[-1])] * gain
    return normal(0, *shape, dtype=dtype) + 0.5, normal(1, *table), normal(2, *table), *gains


def check(backend, spec, *arrays):
    ours, expected = functools.partial(rotate, on(backend), spec), functools.partial(by_hand, spec)
    tolerance = TOLERANCE[arrays[0].dtype.name]
    assert_close(with_gradients(ours, *arrays), with_gradients(expected, *arrays), tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("spec", "sides"), [(HALVES, 1), (INTERLEAVED, 2)])
def test_values_and_gradients(backend, spec, sides, dtype):
    check(backend, spec, *operands((2, 37, 5, 128), (2, 37, 1, sides, 64), dtype))


@pytest.mark.parametrize("epsilon", [None, 0.0])
@pytest.mark.parametrize(("interleaved", "sides"), [(False, 2), (True, 1)])
def test_no_norm_and_no_gain(backend, interleaved, sides, epsilon):
    arrays = operands((3, 11, 7, 64), (1, 11, 1, sides, 32), gain=False)
    check(backend, RotarySpec(interleaved, 0, epsilon), *arrays)


@pytest.mark.parametrize(
    ("width", "start", "pairs", "interleaved"),
    [
        (8, 0, 4, True),
        (72, 0, 36, True),
        (80, 0, 16, False),
        (96, 0, 48, False),
        (192, 128, 32, True),
        (256, 8, 120, False),
    ],
)
def test_widths_and_parts(backend, width, start, pairs, interleaved):
    spec = RotarySpec(interleaved, start, 0.0)
    check(backend, spec, *operands((19, 3, width), (19, 1, 2, pairs)))


@pytest.mark.parametrize(
    ("rows", "shared"),
    [
        ((2, 6, 9), (2, 1, 9)),
        ((2, 6, 9), (1, 1, 9)),
        ((2, 6, 9), (2, 6, 9)),
        ((2, 3, 4, 5, 6), (2, 1, 4, 1, 6)),
        ((2, 3, 4, 5), (1, 3, 1, 1)),
        ((3, 2111, 9), (3, 2111, 1)),
    ],
)
def test_rows_that_share_the_tables(backend, rows, shared):
    check(backend, HALVES, *operands((*rows, 64), (*shared, 1, 32)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("epsilon", [None, 0.01])
def test_a_non_finite_value_stays_visible_and_spreads_no_further(backend, epsilon, bad):
    spec = RotarySpec(epsilon=epsilon)
    x, *tables = operands((9, 5, 64), (9, 1, 1, 16), gain=False)
    x = x.at[4, 2, 3].set(bad).at[7, 0, 50].set(bad)
    ours, expected = rotate(on(backend), spec, x, *tables), by_hand(spec, x, *tables)
    assert not jnp.isfinite(ours[4, 2, 3]) and not jnp.isfinite(ours[7, 0, 50])
    assert_identical(jnp.isfinite(ours), jnp.isfinite(expected))


@pytest.mark.gpu
def test_the_gradients_repeat_bit_for_bit():
    arrays = operands((4, 2048, 8, 128), (4, 2048, 1, 1, 64))
    run = functools.partial(rotate, on("cuda"), HALVES)
    step = jax.jit(lambda dy, *arrays: jax.vjp(run, *arrays)[1](dy)[::3])
    assert_identical(step(arrays[0], *arrays), step(arrays[0], *arrays))
