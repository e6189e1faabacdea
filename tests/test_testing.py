import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import te_plugin as te
from te_plugin.errors import UsageError

from helpers import assert_close, nnx_or_skip, normal

TYPES = [jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16, jnp.float32]


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("dtype", TYPES)
def test_rounding_passes_and_a_mistake_does_not_at_any_size(dtype, size):
    x = normal(0, 1000)
    exact, rounded = np.float64(x) * size, np.asarray(x.astype(dtype)).astype(np.float64) * size
    te.testing.assert_allclose({"a": rounded}, {"a": exact}, dtype=dtype)
    for wrong in (exact * (1 + 4 * float(jnp.finfo(dtype).eps) ** (2 / 3)), exact * 0):
        with pytest.raises(AssertionError, match="'a'"):
            te.testing.assert_allclose({"a": wrong}, {"a": exact}, dtype=dtype)


def test_defaults_and_overrides():
    x = normal(0, 100)
    te.testing.assert_allclose(x.astype(jnp.bfloat16), x)
    te.testing.assert_allclose(x + 0.5, x, atol=0.6)
    for actual, desired in [
        (x * 1.001, x),
        (x[None], x),
        (x * np.nan, x * np.nan),
        (10**6, 10**6 + 1),
    ]:
        with pytest.raises(AssertionError):
            te.testing.assert_allclose(actual, desired)


X, DY, KEY = normal(0, 4, 16), normal(1, 4, 16), jax.random.key(0)
PARAMS = {"params": {"kernel": normal(2, 16, 16)}}


def test_the_train_step():
    def apply(variables, x, *, factor, rngs):
        return factor * x @ variables["params"]["kernel"] + jax.random.key_data(rngs["dropout"])[1]

    step = te.testing.create_train_step_fn(apply, {}, {"factor": 2})
    x, dy, kernel = map(np.asarray, (X, DY, PARAMS["params"]["kernel"]))
    grads = {"params": {"kernel": 2 * x.T @ dy}}, 2 * dy @ kernel.T
    assert_close(
        step(PARAMS, X, DY, jax.random.key(3)), (np.vdot(2 * x @ kernel + 3, dy), grads), 2e-3
    )
    with pytest.raises(UsageError, match="output_grad has the shapes"):
        step(PARAMS, X, dy.T, KEY)
    with pytest.raises(UsageError, match="Did you mean 'recipe'"):
        te.testing.create_train_step_fn(apply, {"fp8_recipe": None})


@pytest.mark.parametrize("swapped", [False, True])
def test_the_speedometer_carries_the_scales(swapped, capsys):
    """A first step ignores the margin. Later, one of 32 rounds every input to zero."""
    recipe = te.recipe.DelayedScaling(margin=32)
    layer = (
        te.swap(nn.Dense(16, False), recipe)
        if swapped
        else te.flax.DenseGeneral(16, None, (), False)
    )
    options = {} if swapped else {"autocast_kwargs": {"enabled": True, "recipe": recipe}}
    timing = te.testing.speedometer(layer.apply, PARAMS, X, DY, KEY, layer.init, **options)
    assert timing.loss == 0
    printed = re.fullmatch(r"Mean time: (\S+) ms\n", capsys.readouterr().out)
    assert float(printed[1]) == pytest.approx(timing.mean_ms, abs=1e-4)


def test_the_speedometer_waits_and_gives_each_step_its_own_key():
    keys = []

    def slow(key):
        keys.append(tuple(np.asarray(key).tolist()))
        time.sleep(0.02)
        return np.float32(1)

    def apply(variables, tokens, rngs):
        one = jax.pure_callback(slow, jax.typeof(1.0), jax.random.key_data(rngs["dropout"]))
        return variables["params"]["kernel"][tokens] * one

    timing = te.testing.speedometer(
        apply, PARAMS, np.arange(4), DY, KEY, timing_iters=3, warmup_iters=2
    )
    assert timing.mean_ms >= 20 and len(set(keys[-5:])) == 5
    assert timing.loss == pytest.approx(
        np.vdot(np.asarray(PARAMS["params"]["kernel"])[:4], DY), 1e-5
    )


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_sufficient_sharding(capsys, library):
    devices = np.array(jax.devices("cpu"))
    mesh = jax.sharding.Mesh(devices[:4].reshape(2, 2), ("data", "model"))
    smaller = jax.sharding.Mesh(devices[:2].reshape(2, 1), ("data", "model"))

    def placed(*spec, on=mesh):
        return jax.device_put(np.ones((8, 8), "f"), jax.NamedSharding(on, jax.P(*spec)))

    check = te.testing.assert_params_sufficiently_sharded
    check({"a": placed(("data", "model")), "whole": placed(), "host": np.ones(3)}, mesh, 0, True)
    assert capsys.readouterr().out.startswith("a: one device holds 16 of 64 elements, 0.0% over")
    if library == "nnx":
        box = nnx_or_skip().Param
        halves = [box(placed("data"), out_sharding=("data", "model"), eager_sharding=False)]
    else:
        halves = [
            placed("data", "model", on=smaller),
            nn.Partitioned(placed("data"), ("data", "model")),
            nn.LogicallyPartitioned(placed("data"), ("embed", "mlp")),
        ]
    with nn.logical_axis_rules([("embed", "data"), ("mlp", "model")]):
        for half in halves:
            check({"layer": {"kernel": half}}, mesh, tolerance=1.0)
            with pytest.raises(AssertionError, match="layer/kernel: .* 100.0% over"):
                check({"layer": {"kernel": half}}, mesh, tolerance=0.99)
