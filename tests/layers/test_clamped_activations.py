"""A dense chain takes the clamps before its activation, as in gpt-oss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from helpers import CURRENT, assert_close, cuda_equations, layers_of, normal, pulled_back
from machines import H100

LIMIT = 7.0
# FP8 holds these exactly, so the projections' results lie on both sides of the clamps, and on them.
X = jnp.bfloat16([-28, -14, -7, -3.5, 0, 3.5, 7, 14, 28])[jnp.argsort(normal(3, 64, 16)) % 9]
PARAMS = {"gate": jnp.eye(16), "up": jnp.roll(jnp.eye(16), 1, 0), "down": normal(2, 16, 16)}
CONFIG = te.recipe.Float8CurrentScaling(fp8_format="E4M3")


def glu(gate, up):
    return gate * jax.nn.sigmoid(1.702 * gate) * up


def low(x):
    return jnp.maximum(x, -LIMIT)


def high(x):
    return jnp.minimum(x, LIMIT)


def in_float32(gate, up):
    return glu(high(jnp.float32(gate)), low(high(jnp.float32(up))) + 1).astype(gate.dtype)


SPELLINGS = {
    "clip": lambda g, u: glu(jnp.clip(g, max=LIMIT), jnp.clip(u, -LIMIT, LIMIT) + 1),
    "numbers first": lambda g, u: glu(jnp.minimum(LIMIT, g), 1 + jnp.maximum(-LIMIT, high(u))),
    "in float32": in_float32,
    "named": lambda g, u: glu(high(checkpoint_name(g, "gate")), high(low(u)) - 2),
    "only the gate": lambda g, u: jax.nn.silu(high(g)) * u,
    "only the factor": lambda g, u: jax.nn.relu(g) * low(u),
}
LOOK_ALIKES = {
    "lax.clamp": lambda g, u: glu(g, lax.clamp(jnp.bfloat16(-LIMIT), u, jnp.bfloat16(LIMIT))),
    "a whole slope at the end": lambda g, u: glu(jnp.where(g > LIMIT, LIMIT, g), u),
    "hides NaN": lambda g, u: glu(jnp.fmin(g, LIMIT), u),
    "the gate from below": lambda g, u: glu(jnp.clip(g, -LIMIT, LIMIT), u),
    "the gate below zero": lambda g, u: glu(jnp.minimum(g, -1), u),
    "shifted first": lambda g, u: glu(g, high(u + 1)),
    "taken from one": lambda g, u: glu(g, 1 - high(u)),
    "twice": lambda g, u: glu(high(high(g)), u),
    "crossed": lambda g, u: glu(g, jnp.minimum(jnp.maximum(u, LIMIT), 3.5)),
    "rounded": lambda g, u: glu(g, jnp.bfloat16(high(jnp.float16(u)))),
    "read twice": lambda g, u: glu(h := high(g), u) + h,
}


def mlp(activation):
    def model(p, x):
        gate, up = (x @ p[name].astype(x.dtype) for name in ("gate", "up"))
        return activation(gate, up) @ p["down"].astype(x.dtype)

    return model


def checked(activation, backend):
    """Compares it with stock, and gives what the gate's projection is fused with."""
    model = mlp(activation)
    swapped = te.swap_function(model, {"recipe": CONFIG, "backend": backend})
    actual, expected = (jax.jit(pulled_back(f))(PARAMS, X) for f in (swapped, model))
    assert_close(actual, expected, 0.08)
    return layers_of(swapped, PARAMS, X)["gate"].fused_with


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sampled
def test_each_spelling_is_one_chain(name, backend):
    assert "down" in checked(SPELLINGS[name], backend)


@pytest.mark.parametrize("recipe", [CONFIG, "Float8BlockScaling"], ids=["current", "block"])
def test_biases_before_the_clamps_get_their_gradients(recipe, backend):
    def model(p, x):
        gate, up = (
            x @ p[n].astype(x.dtype) + p[f"{n}_bias"].astype(x.dtype) for n in ("gate", "up")
        )
        return SPELLINGS["clip"](gate, up) @ p["down"].astype(x.dtype)

    params = PARAMS | {"gate_bias": jnp.full(16, 0.5), "up_bias": jnp.full(16, -0.5)}
    swapped = te.swap_function(model, {"recipe": recipe, "backend": backend})
    assert_close(*(jax.jit(pulled_back(f))(params, X) for f in (swapped, model)), 0.08)
    assert "down" in layers_of(swapped, params, X)["gate"].fused_with


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_not(name):
    swapped = te.swap_function(mlp(LOOK_ALIKES[name]), CURRENT)
    assert "down" not in layers_of(swapped, PARAMS, X)["gate"].fused_with


# Crossed clamps give a constant, and so no gradient to compare.
@pytest.mark.parametrize("name", [name for name in LOOK_ALIKES if name != "crossed"])
@pytest.mark.slow
def test_a_look_alike_keeps_its_values(name, backend):
    checked(LOOK_ALIKES[name], backend)


def test_the_slopes_at_the_ends_and_special_values_are_stocks(backend):
    def model(p, gate, up):
        return SPELLINGS["clip"](gate, up) @ p["down"].astype(gate.dtype)

    points = [-np.inf, -9, -LIMIT, 1, LIMIT, 9, np.inf, np.nan]
    gate, up = (jnp.bfloat16(np.tile(y.reshape(-1, 1), 16)) for y in np.meshgrid(points, points))
    params = {"down": jnp.eye(16)}
    swapped = te.swap_function(model, {"recipe": CURRENT, "backend": backend})

    def run(fn):
        y, pull_back = jax.vjp(fn, params, gate, up)
        return jnp.isfinite(y), *pull_back(jnp.ones_like(y))[1:]

    for ours, theirs in zip(
        *(jax.jit(run, static_argnums=0)(f) for f in (swapped, model)), strict=True
    ):
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=0.03, atol=0.01)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_kernels_are_given_clamps_only_in_bfloat16(dtype):
    swapped, x = te.swap_function(mlp(SPELLINGS["clip"]), CURRENT), X.astype(dtype)
    with posing_as(H100):
        calls = cuda_equations(pulled_back(swapped), PARAMS, x)
        down = layers_of(swapped, PARAMS, x)["down"]
    clamped = [eqn for eqn in calls if "-7." in str(dict(eqn.params["attributes"]).get("clamps"))]
    assert len(clamped) == 2 * (dtype == jnp.bfloat16) and "gated quick_gelu" in down.fused_with
    assert ("clamp only bfloat16" in down.reason) == (dtype != jnp.bfloat16)
