import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from te_plugin.ops.matmul import scale_modes
from te_plugin.quant import blocks, hadamard, rounding
from te_plugin.quant.formats import E4M3, Blocks

import oracle
from helpers import assert_close, assert_identical, normal


def test_exponent_scales_round_up():
    amax = np.float32([0, 1, 1.75, 448, 449, np.inf, np.nan, 2e-36, 3e-36, 3e38])
    multiplier, byte = jax.jit(blocks.exponent_scale, static_argnums=1)(amax, E4M3)
    assert byte.tolist() == [0, 119, 119, 127, 128, 254, 255, 0, 1, 247]
    assert multiplier[:5].tolist() == [2.0**127, 256, 256, 1, 0.5]


def test_byte_zero_decodes_although_it_is_subnormal():
    data, scales = jnp.full((2, 1), 448, E4M3), jnp.uint8([0, 255])
    values = blocks.decode(data, scales, Blocks(32, scale_dtype="float8_e8m0fnu"))
    np.testing.assert_array_equal(values.ravel(), np.float32([448 * 2.0**-127, np.nan]))


def test_a_two_level_scale_multiplies_in_the_stated_order():
    _, stored = jax.jit(blocks.two_level_scale)(jnp.float32(0.0014877319), jnp.float32(1.015625))
    assert float(stored) == 0.6875


def test_e2m1_ties_go_to_even():
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert rounding.to_e2m1(jnp.asarray(ties), None).tolist() == [0, 1, 1, 2, 2, 4, 4]
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 9), oracle.E2M1_GRID, [7]])
    x = np.float32([*x, *-x])
    assert_identical(rounding.to_e2m1(jnp.asarray(x), None), oracle.e2m1(x))


def test_the_hadamard_transform_and_its_inverse():
    x = normal(0, 5, 40)
    turned = jax.jit(hadamard.rotate)(x)
    assert_close(turned, oracle.rotated(x), 1e-6)
    assert_close(jax.jit(hadamard.rotate_back)(turned)[:, :40], x, 1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (300, 9)])
def test_the_swizzle_follows_its_formula(shape):
    scales = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    rows, cols = -(-shape[0] // 128) * 128, -(-shape[1] // 4) * 4
    i, j = np.indices(shape)
    expected = np.zeros(rows * cols, np.uint8)
    tile = i // 128 * (cols // 4) + j // 4
    expected[512 * tile + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4] = scales
    assert_identical(jax.jit(scale_modes.swizzle)(scales), expected)


def test_e2m1_is_packed_with_the_first_value_in_the_low_half():
    codes = np.random.default_rng(0).permutation(np.arange(256, dtype=np.uint8))
    halves = np.stack([codes & 15, codes >> 4], -1).reshape(8, 64)
    values = halves.view(ml_dtypes.float4_e2m1fn).astype(np.float32).astype(oracle.E4M3)
    assert_identical(jax.jit(scale_modes.packed_e2m1)(values), codes.reshape(8, 32))
