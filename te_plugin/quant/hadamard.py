"""The Hadamard transform of runs of 16, which spreads an outlier over its block."""

import jax
import jax.numpy as jnp
import numpy as np

RUN = 16
_SIGNS = np.where(np.isin(np.arange(RUN), [3, 5, 6, 7, 8, 9, 10, 12, 14, 15]), -1, 1)
_FACTORS = (_SIGNS / 4).astype(np.float32)[None, None]


def _butterflies(runs: jax.Array) -> jax.Array:
    """Times Sylvester's matrix, adding in the order that the CUDA kernel does."""
    shape = runs.shape
    for span in (1, 2, 4, 8):
        pairs = runs.reshape(*shape[:2], RUN // (2 * span), 2, span)
        first, second = pairs[..., :1, :], pairs[..., 1:, :]
        runs = jnp.concatenate([first + second, first - second], -2)
    return runs.reshape(shape)


def rotate(x: jax.Array) -> jax.Array:
    """Transforms the rows of a float32 matrix, which are first padded with zeros to whole runs."""
    rows, runs = x.shape[0], -(-x.shape[1] // RUN)
    x = jnp.pad(x, [(0, 0), (0, runs * RUN - x.shape[1])])
    return _butterflies(x.reshape(rows, runs, RUN) * _FACTORS).reshape(x.shape)


def rotate_back(x: jax.Array) -> jax.Array:
    return (_butterflies(x.reshape(x.shape[0], x.shape[1] // RUN, RUN)) * _FACTORS).reshape(x.shape)
