"""Every recipe in a whole model, under the transformations that models are wrapped in."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import te_plugin as te
from te_plugin.quant.formats import E4M3, Blocks, Cast, Casts

from helpers import BLOCKED, CURRENT, assert_close, each_slow, error, layers_of, normal, pulled_back

# The first has float32 scales and square tiles, and the other has everything else.
RECIPES = [BLOCKED[1], BLOCKED[3], *each_slow(BLOCKED[0], BLOCKED[2])]
NEAREST = {"NVFP4BlockScaling": {"disable_stochastic_rounding": True}}
X = normal(0, 2, 20, 48)
LAYER = {"norm": normal(1, 2, 48), "up": normal(2, 2, 48, 80) / 7, "down": normal(3, 2, 80, 48) / 9}
PARAMS = {"layers": LAYER, "head": normal(4, 48, 24) / 7}


def layer(params, x):
    h = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * params["norm"]
    return x + jax.nn.silu(h @ params["up"]) @ params["down"]


def model(params, x, wrap=jax.checkpoint):
    body = wrap(lambda x, params: (layer(params, x), None))
    return lax.scan(body, x, params["layers"])[0] @ params["head"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_with_a_rule_fusion_scan_and_remat(backend, recipe):
    rules = [{"match": "head", "recipe": "BF16"}]
    swapped = te.swap_function(
        model, {"recipe": recipe, "backend": backend, "rules": rules, **NEAREST}
    )
    layers = layers_of(swapped, PARAMS, X)
    assert (layers["head"].recipe, layers["layers/down"].recipe) == ("BF16", recipe)
    assert layers["layers/down"].fused_with == ("layers/norm", "layers/up", "silu")
    chosen = te.recipe.from_name(recipe)
    chosen = dataclasses.replace(chosen, **NEAREST.get(recipe, {}))

    def unfused(params, x):
        def body(x, own):
            h = te.ops.rmsnorm(x, own["norm"], backend="reference")
            h = jax.nn.silu(te.ops.dense(h, own["up"], recipe=chosen, backend="reference"))
            return x + te.ops.dense(h, own["down"], recipe=chosen, backend="reference"), None

        return lax.scan(body, x, params["layers"])[0] @ params["head"]

    actual, by_ops, stock = (jax.jit(pulled_back(f))(PARAMS, X) for f in (swapped, unfused, model))
    noise = 0.4 if "FP4" in recipe else 0.1
    assert_close(actual, stock, noise)
    assert_close(actual, by_ops, noise / 2)
    assert error(actual[0], stock[0]) > noise / 20


@pytest.mark.parametrize("recipe", RECIPES)
def test_vmap_equals_a_loop(backend, recipe):
    swapped = te.swap_function(layer, {"recipe": recipe, "backend": backend})
    params, step = jax.tree.map(lambda x: x[0], LAYER), pulled_back(swapped)
    looped = jax.jit(lambda x: lax.map(lambda x: step(params, x), x))(X)
    assert_close(jax.jit(jax.vmap(step, (None, 0)))(params, X), looped, 1e-3)


def test_a_new_recipe_is_one_class(registries, backend):
    @te.register_recipe
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Sixteens(te.recipe.Float8CurrentScaling):
        @property
        def casts(self):
            return Casts(*[Cast(E4M3, power_of_two=True, blocks=Blocks(16))] * 3)

    params = jax.tree.map(lambda x: x[0], LAYER)
    # Per-tensor scaling would flush this row.
    x = X.at[0, 0].multiply(1e-8)

    def project(params, x):
        return x @ params["up"]

    for recipe, kept in (("Sixteens", True), (CURRENT, False)):
        y = jax.jit(te.swap_function(project, {"recipe": recipe, "backend": backend}))(params, x)
        assert (error(y[0, 0], jnp.dot(x[0, 0], params["up"], precision="highest")) < 0.1) == kept


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("recipe", [CURRENT, *BLOCKED[:2]])
def test_the_kernels_on_a_mesh_of_one_device(recipe, kind):
    swapped = te.swap_function(layer, {"recipe": recipe, "backend": "cuda"})
    step = jax.jit(jax.grad(lambda *args: jnp.square(swapped(*args)).sum(), (0, 1)))
    params = jax.tree.map(lambda x: x[0], LAYER)
    expected = step(params, X)
    with jax.set_mesh(jax.make_mesh((1,), ("data",), (kind,))):
        args = jax.device_put(params, jax.P()), jax.device_put(X, jax.P("data"))
        assert "te_gemm" in step.lower(*args).compile().as_text()
        assert_close(step(*args), expected, 1e-3)
