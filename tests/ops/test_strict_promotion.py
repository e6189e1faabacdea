"""No op promotes implicitly: backward rules and shards are traced under the user's own flags."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest

import te_plugin as te
from te_plugin.runtime.probes import posing_as

import op_catalog
from helpers import assert_identical, normal
from machines import B200, H100

each_backend = pytest.mark.parametrize("name", ["reference", "cuda"])
each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])


@contextlib.contextmanager
def strictly(machine=H100):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), posing_as(machine):
        yield


def assert_traces_with_gradients(fn, args):
    def step(*args):
        y, pull_back = jax.vjp(fn, *args)
        return pull_back(y)

    gradients = jax.eval_shape(step, *args)
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in args]


@pytest.mark.sampled
@each_dtype
@each_backend
@pytest.mark.parametrize("recipe", op_catalog.RECIPES)
def test_ops_with_a_recipe(recipe, name, dtype):
    with strictly():
        for op, (fn, args) in op_catalog.with_a_recipe(recipe, 40, dtype, name).items():
            if op == "dense" or name == "reference" or dtype == jnp.bfloat16:
                assert_traces_with_gradients(fn, args)


@each_dtype
@each_backend
def test_ops_with_no_recipe(name, dtype):
    with strictly():
        for op, (fn, args) in op_catalog.with_no_recipe(40, dtype, name).items():
            only_16_bits = "softmax" in op or op == "grouped_gemm"
            if not (only_16_bits and name == "cuda" and dtype == jnp.float32):
                assert_traces_with_gradients(fn, args)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "machine"), [("reference", H100), ("cuda", H100), ("auto", B200)])
@pytest.mark.parametrize("recipe", [op_catalog.CURRENT, *op_catalog.BLOCKED])
def test_scaled_tensors(recipe, name, machine):
    x, kernel = normal(0, 40, 64, dtype=jnp.bfloat16), normal(1, 64, 64)
    products = functools.partial(op_catalog.quantized_products, recipe, backend=name)
    with strictly(machine):
        assert jax.eval_shape(products, x, kernel)["fprop"].dtype == jnp.bfloat16


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", op_catalog.RECIPES[1:])
def test_a_sharded_step_gives_the_same_bits(recipe):
    def loss(params, x):
        unit = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
        return jnp.square(jax.nn.gelu(unit @ params["up"]) @ params["down"]).mean()

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    params = {"up": normal(0, 32, 128), "down": normal(1, 128, 32)}
    args = jax.device_put((params, normal(2, 256, 32)), jax.NamedSharding(mesh, jax.P("data")))

    def run():
        step = jax.grad(te.swap_function(loss, {"recipe": recipe, "backend": "reference"}))
        return jax.jit(te.with_scales(step))(te.init_scales(step, *args), *args)

    with jax.set_mesh(mesh):
        with strictly():
            strict = run()
        assert_identical(strict, run())
