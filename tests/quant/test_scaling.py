import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_plugin.quant import scaling
from te_plugin.quant.formats import Cast, History

import oracle
from helpers import assert_identical


@pytest.mark.parametrize("numerator", [1.0, 448.0, 57344.0])
def test_division_is_correctly_rounded_over_the_whole_range(numerator):
    bits = np.random.default_rng(0).integers(0, 0x7F800000, 200_000, np.int32)
    edges = np.float32(
        [*2.0 ** np.arange(-126, 128), 0, 2.0**-149, 2.0**-127, oracle.FLOAT_MAX, 448, 57344]
    )
    divisors = np.concatenate([bits.view(np.float32), edges])
    with np.errstate(all="ignore"):
        expected = np.minimum(np.float32(numerator) / divisors, oracle.FLOAT_MAX)
    by_hand = jax.jit(scaling.long_divide)(jnp.full_like(divisors, numerator), divisors)
    assert_identical(by_hand, expected)
    # CPUs flush subnormal numbers.
    normal = np.minimum(divisors, expected) >= 2.0**-126
    assert_identical(scaling.divide(numerator, divisors[normal]), expected[normal])


@pytest.mark.parametrize(
    ("amax", "scale"),
    [
        (1, 256),
        (3, 128),
        (448, 1),
        (0.1, 4096),
        (0, 1),
        (np.inf, 1),
        (np.nan, 1),
        (1e-40, 2.0**127),
    ],
)
def test_power_of_two_scales(amax, scale):
    assert scaling.current_scale(jnp.float32(amax), Cast("float8_e4m3fn", True)) == scale


@pytest.mark.parametrize("dtype", [oracle.E4M3, oracle.E5M2])
def test_every_tie_and_its_neighbours_round_to_nearest_even(dtype):
    grid = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    grid = grid[np.isfinite(grid)]
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [465, 1e38]])
    x = np.float32([*x, *-x, np.inf, -np.inf, np.nan])
    assert_identical(
        scaling.encode(jnp.asarray(x), jnp.float32(1), dtype), oracle.cast(x, 1, dtype)
    )


def advance(scale, history, amax, **rule):
    rule = History(**{"length": 3, "margin": 0, "most_recent": False, **rule})
    state = scaling.advance(
        jnp.float32([scale]), jnp.float32([history]), jnp.float32([amax]), 448.0, rule
    )
    return float(state[0][0]), state[1][0].tolist()


def test_margin_and_most_recent():
    assert advance(7, [0, 8, 4], 2) == (56, [0, 4, 2])
    assert advance(7, [0, 8, 4], 2, margin=2) == (14, [0, 4, 2])
    assert advance(7, [0, 8, 4], 2, most_recent=True) == (224, [0, 4, 2])
    assert advance(7, [0], 2, length=1) == (224, [0])


def test_a_non_finite_or_zero_amax_poisons_nothing():
    assert advance(7, [0, 8, 4], np.nan) == (56, [0, 4, 0])
    assert advance(7, [0, 8, 4], np.inf) == (7, [0, 4, 0])
    assert advance(7, [0, 0, 0], 0) == (7, [0, 0, 0])
    assert advance(7, [0, 0, 0], 3e38, margin=32)[0] > 0
