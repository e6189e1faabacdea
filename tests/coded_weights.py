"""Small weights as codes and steps, and an input for them."""

import jax.numpy as jnp
import numpy as np

from helpers import (
    normal,
)

K, BF16, FP8 = 32, jnp.bfloat16, jnp.float8_e4m3fn
X = normal(0, 2, 8, K)


def integers(dtype, *shape, low=-127, high=128):
    return jnp.asarray(np.random.default_rng(1).integers(low, high, shape).astype(dtype))


def steps(*shape, size=1e-3):
    return size * (1 + jnp.abs(normal(2, *shape)))


BASE = normal(3, K, K) / 6
INT8 = {"base": integers(np.int8, K, K), "step": steps(K)}
