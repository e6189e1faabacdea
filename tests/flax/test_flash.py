"""The layers on cuDNN's attention in bfloat16, against themselves in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te

from helpers import assert_close, error, init, normal, with_gradients

pytestmark = pytest.mark.gpu

X = normal(0, 2, 128, 256, dtype=jnp.bfloat16)


def in_float32(fn, variables, *inputs):
    with jax.default_matmul_precision("highest"):
        return with_gradients(fn, variables, *(x.astype(jnp.float32) for x in inputs))


def test_a_learnable_sink_gets_its_gradient():
    layer = te.flax.DotProductAttention(64, 4, softmax_type="learnable")
    arrays = [normal(i, 2, 128, 4, 64, dtype=jnp.bfloat16) for i in range(3)]
    variables = init(layer, *arrays)
    actual = with_gradients(layer.apply, variables, *arrays)
    assert_close(actual, in_float32(layer.apply, variables, *arrays), 0.01)


@pytest.mark.parametrize(("recipe", "tolerance"), [("BF16", 0.02), ("DelayedScaling", 0.2)])
def test_the_default_layer_with_its_dropout_and_relative_bias(recipe, tolerance):
    layer = te.flax.TransformerLayer(256, 512, 4)

    def apply(variables, x):
        return layer.apply(variables, x, rngs={"dropout": jax.random.key(1)})

    with te.autocast(True, recipe):
        variables = jax.jit(layer.init)(jax.random.key(0), X)
        y, (grads, dx) = with_gradients(apply, variables, X)
    exact = in_float32(apply, {"params": variables["params"]}, X)
    assert_close((y, ({"params": grads["params"]}, dx)), exact, tolerance)


def test_a_prompt_and_then_single_tokens():
    layer = te.flax.TransformerLayer(256, 512, 4, 2, enable_rotary_pos_emb=True)
    variables = jax.jit(lambda: layer.init(jax.random.key(0), X, decode=True))()
    whole = jax.jit(lambda v: layer.apply(v, X, deterministic=True))(variables)
    step = jax.jit(lambda v, x: layer.apply(v, x, deterministic=True, decode=True, mutable="cache"))
    for at in (slice(0, 33), slice(33, 34), slice(34, 35)):
        y, changed = step(variables, X[:, at])
        variables |= changed
        assert error(y, np.asarray(whole)[:, at]) < 0.01
