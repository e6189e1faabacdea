"""The stock models inside fixtures/pickles_format_*. Those files name this module."""

import jax.numpy as jnp
from flax import linen as nn

CONFIG = {
    "recipe": "DelayedScaling",
    "name": "student",
    "DelayedScaling": {"margin": 1, "amax_history_len": 4},
    "Float8CurrentScaling": {"fp8_format": "E4M3"},
    "rules": [{"match": "down", "recipe": "Float8CurrentScaling"}],
}


class LinenMlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16, name="down")(nn.gelu(nn.Dense(32, name="up")(x)))


def plain_mlp(params, x):
    return jnp.tanh(x @ params["up"]) @ params["down"]


def nnx_class():
    from flax import nnx

    class NnxLinear(nnx.Module):
        def __init__(self, *shape):
            self.kernel = nnx.Param(jnp.sin(jnp.arange(512.0)).reshape(shape))

        def __call__(self, x):
            return x @ self.kernel[...]

    class NnxMlp(nnx.Module):
        def __init__(self):
            self.up, self.down = NnxLinear(16, 32), NnxLinear(32, 16)

        def __call__(self, x):
            return self.down(nnx.gelu(self.up(x)))

    for cls in (NnxLinear, NnxMlp):
        cls.__qualname__ = cls.__name__
        globals()[cls.__name__] = cls
    return NnxMlp
