import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te

from helpers import assert_close, normal, with_gradients

STOCK = {
    "gelu": jax.nn.gelu,
    "gelu_erf": lambda x: jax.nn.gelu(x, approximate=False),
    "quick_gelu": lambda x: x / (1 + jnp.exp(-1.702 * x)),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jax.nn.relu(x) ** 2,
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 3e-3), (jnp.float32, 1e-5)])
@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("name", STOCK)
def test_values_and_gradients(backend, name, inputs, dtype, tolerance):
    def ours(x, linear=None):
        return te.ops.activation(x, name, linear=linear, backend=backend)

    def stock(x, linear=1.0):
        return (STOCK[name](jnp.float32(x)) * jnp.float32(linear)).astype(dtype)

    arrays = [normal(seed, 3, 11, 101, dtype=dtype, scale=2) for seed in range(inputs)]
    assert_close(with_gradients(ours, *arrays), with_gradients(stock, *arrays), tolerance)


@pytest.mark.parametrize("name", ["gelu", "gelu_erf", "quick_gelu", "silu", "relu"])
def test_huge_inputs_give_no_nan_and_nan_stays(backend, name):
    x = jnp.float32([-1e37, 1e37, 0, np.nan])
    y, pull_back = jax.vjp(lambda x: te.ops.activation(x, name, backend=backend), x)
    np.testing.assert_allclose(y, [0, 1e37, 0, np.nan], rtol=1e-6)
    np.testing.assert_allclose(pull_back(jnp.ones(4))[0][:2], [0, 1], rtol=1e-6)


def test_bad_arguments():
    with pytest.raises(ValueError, match="Did you mean 'silu'"):
        te.ops.activation(jnp.ones(4), "selu")
    with pytest.raises(ValueError, match="same shape and dtype"):
        te.ops.activation(jnp.ones(4), linear=jnp.ones(3))
