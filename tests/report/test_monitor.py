import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from flax import linen as nn

import te_plugin as te

import oracle
from helpers import BLOCKED, CURRENT, assert_identical, error, nnx_or_skip, normal

X, DY = normal(0, 32, 32), normal(1, 32, 32)
PARAMS = {name: normal(2 + i, 32, 32, scale=0.2) for i, name in enumerate(["a", "b.1", "c", "d"])}


def stack(params, x):
    for kernel in params.values():
        x = jnp.tanh(x @ kernel)
    return x


def gradient_of(apply):
    return jax.grad(lambda params, x: jnp.vdot(apply(params, x), DY), (0, 1))


def one_layer(config):
    return te.swap_function(lambda params, x: x @ params["w"], config)


def test_planted_outliers_come_first_and_their_rule_lowers_the_gradient_error(backend):
    # They saturate one tanh, so stock hardly feels them, but they flush the other weights.
    params = {**PARAMS, "b.1": PARAMS["b.1"].at[3, 5].set(1e5)}
    config = {"recipe": CURRENT, "backend": backend}

    def gradient_error(config):
        actual, exact = (
            jax.jit(gradient_of(f))(params, X) for f in (te.swap_function(stack, config), stack)
        )
        return max(map(error, jax.tree.leaves(actual), jax.tree.leaves(exact)))

    found = te.monitor(gradient_of(te.swap_function(stack, config)), params, X)
    assert found.layers[0].path == "b.1"
    assert found.layers[0].operands["kernel"].amax == 1e5
    printed = yaml.safe_load("te:" + str(found).partition("\nte:")[2])["te"]["rules"]
    assert printed == found.rules
    assert gradient_error(config | {"rules": printed[:1]}) < gradient_error(config) / 3
    assert gradient_error(config | {"rules": printed[1:2]}) > gradient_error(config) / 2


def test_the_figures_are_those_of_the_definition(backend):
    x = np.asarray(X) * np.logspace(-7, 0, 32, dtype=np.float32) * (np.arange(32) % 4 > 0)
    x, params = x.astype(np.float32), {"w": PARAMS["a"]}
    step = gradient_of(one_layer({"recipe": CURRENT, "backend": backend}))
    (layer,) = te.monitor(step, params, x).layers
    casts = {"input": (x, oracle.E4M3), "kernel": (params["w"], oracle.E4M3)}
    for operand, (values, dtype) in (casts | {"grad": (DY, oracle.E5M2)}).items():
        kept, got = oracle.fake_quantized(values, dtype), layer.operands[operand]
        assert got.amax == np.abs(values).max()
        assert got.underflow == pytest.approx(np.mean(kept[np.asarray(values) != 0] == 0))
        assert got.snr_db == pytest.approx(-20 * math.log10(error(kept, values)), abs=0.01)
        assert got.saturation == 0
    assert layer.operands["input"].underflow > 0.1


@pytest.mark.parametrize("checked", [True, False])
def test_a_stale_scale_shows_as_saturation_unless_it_is_checked(checked):
    recipe = te.recipe.DelayedScaling(checked=checked)
    params, step = {"w": PARAMS["a"]}, gradient_of(one_layer(recipe))
    _, scales = jax.jit(te.with_scales(step))(te.init_scales(step, params, X), params, X)
    (layer,) = te.monitor(te.with_scales(step), scales, params, 4 * X).layers
    beyond = np.abs(4 * X) > np.abs(X).max() * 464 / 448
    assert layer.operands["input"].saturation == (0 if checked else pytest.approx(beyond.mean()))
    assert layer.operands["kernel"].saturation == 0


def test_a_block_whose_scale_is_flushed_underflows_and_does_not_saturate():
    x = np.array(X)
    x[len(x) // 2 :] *= 1e-8
    (layer,) = te.monitor(one_layer(BLOCKED[3]), {"w": PARAMS["a"]}, x).layers
    assert layer.operands["input"].underflow > 0.5
    assert layer.operands["input"].saturation < 0.01


@pytest.mark.parametrize(("recipe", "snr"), [(BLOCKED[1], 31.5), (BLOCKED[3], 20.5)])
def test_block_recipes_on_normal_values(recipe, snr):
    (layer,) = te.monitor(gradient_of(one_layer(recipe)), {"w": PARAMS["a"]}, X).layers
    assert layer.operands["input"].snr_db == pytest.approx(snr, abs=1)


def test_the_worst_layer_of_a_scan_and_a_non_finite_one():
    def scanned(params, x):
        body = jax.checkpoint(lambda x, kernel: (jnp.tanh(x @ kernel), None))
        return jax.lax.scan(body, x, params["stack"])[0] @ params["last"]

    kernels = jnp.stack([PARAMS["a"], PARAMS["c"].at[0, 0].set(1e7), PARAMS["d"]])
    swapped, params = te.swap_function(scanned, CURRENT), {"stack": kernels, "last": PARAMS["a"]}
    first = te.monitor(gradient_of(swapped), params, X).layers[0]
    assert first.path == "stack" and first.operands["kernel"].underflow > 0.99
    params["last"] = params["last"].at[0, 0].set(jnp.inf)
    assert [layer.path for layer in te.monitor(swapped, params, X).layers] == ["last", "stack"]


def test_a_named_linen_model():
    linen = te.swap(nn.Sequential([nn.LayerNorm(), nn.Dense(8)]), CURRENT, name="student")
    (layer,) = te.monitor(linen.apply, jax.jit(linen.init)(jax.random.key(0), X), X).layers
    assert (layer.name, layer.path, [*layer.operands]) == (
        "student",
        "layers_1",
        ["input", "kernel"],
    )


def test_an_nnx_step_is_watched_and_changes_nothing():
    nnx = nnx_or_skip()

    @nnx.jit(donate_argnums=0)
    def train(model, x):
        grads = nnx.grad(lambda model: jnp.vdot(model(x), DY))(model)
        nnx.update(model, grads)

    model = te.swap(nnx.Linear(32, 32, rngs=nnx.Rngs(0)), CURRENT)
    before = jax.tree.map(np.array, nnx.state(model))
    assert "grad" in te.monitor(train, model, X).layers[0].operands
    assert_identical(nnx.state(model), before)


def test_it_costs_nothing_when_off_and_no_cached_trace_hides_from_it():
    step = jax.jit(gradient_of(te.swap_function(stack, CURRENT)))
    before = step.lower(PARAMS, X).as_text()
    assert len(te.monitor(step, PARAMS, X).layers) == 4
    assert step.lower(PARAMS, X).as_text() == before and "callback" not in before
    assert "Nothing was quantized" in str(te.monitor(te.swap_function(stack, "BF16"), PARAMS, X))
