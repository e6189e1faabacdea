"""Heads, routers, angles and weights are known by their use, wherever they stand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import te_plugin as te
from te_plugin.ir import primitives

from helpers import CURRENT, assert_close, layers_of, normal

WIDE = {
    name: jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    for name, shape in {
        "body": (2048, 2048),
        "head": (2048, 4096),
        "a": (2048, 16),
        "b": (16, 4096),
        "back": (4096, 2048),
    }.items()
}
ROWS = jax.ShapeDtypeStruct((2, 4096, 2048), jnp.bfloat16)
RARITY = np.linspace(0, -7, 4096, dtype=np.float32)


def entropy(z):
    logp = jax.nn.log_softmax(z)
    return (jnp.exp(logp) * logp).sum()


def looped(p, x):
    def step(carry, rows):
        return (carry[0] + entropy(rows @ p["head"]), jnp.tanh(carry[1] @ p["body"])), None

    (total, hidden), _ = lax.scan(step, (jnp.bfloat16(0), x[0]), x)
    return total + (hidden @ p["back"].T).sum()


HEADS = {
    "mapped": lambda p, x: lax.map(lambda rows: entropy(rows @ p["head"]), x),
    "mapped and returned": lambda p, x: lax.map(lambda rows: rows @ p["head"], x),
    "in a loop with a layer": looped,
    "counted loop": lambda p, x: lax.fori_loop(
        0, 2, lambda i, total: total + entropy(x[i] @ p["head"]), jnp.bfloat16(0)
    ),
    "constant bias": lambda p, x: x @ p["head"] + RARITY,
    "adapter": lambda p, x: x @ p["head"] + 2 * (x @ p["a"] @ p["b"]),
    "masked by data": lambda p, x: entropy(x @ p["head"] + jnp.tile(x, 2)),
    "fed back": lambda p, x: jax.nn.softmax(x @ p["head"]) @ p["back"],
    "softmax in remat": lambda p, x: jax.checkpoint(jax.nn.softmax)(x @ p["head"]) @ p["back"],
}


@pytest.mark.parametrize("name", HEADS)
def test_auto_leaves_a_head_alone_and_takes_the_layers_before_it(name):
    def model(p, x):
        return HEADS[name](p, lax.scan(lambda x, _: (x @ p["body"], None), x, length=2)[0])

    with te.preview("h100"):
        layers = te.explain(te.swap_function(model, "auto"), WIDE, ROWS).layers
    assert all("output head" in x.reason for x in layers if x.path == "head")
    assert {x.recipe for x in layers if x.path == "body"} == {CURRENT}


PARAMS = {"proj": normal(0, 32, 8, scale=0.2)}
X, LABELS = normal(1, 64, 32), jnp.arange(64) % 8
PICKS = {
    "numpy range": lambda i, x, _: (i[:, None] == np.arange(8)) * x[:, :8],
    "one expert": lambda i, x, y: jnp.where((i == y[0])[:, None], x, -x),
    "each expert": lambda i, x, _: lax.map(lambda e: (i == e)[:, None] * x, np.arange(8)),
    "compared inside remat": lambda i, x, y: jax.checkpoint(jnp.equal)(i, y[0])[:, None] * x,
}


def recipe_of(model, *args):
    return layers_of(te.swap_function(model, CURRENT), PARAMS, *args)["proj"].recipe


@pytest.mark.parametrize("name", PICKS)
def test_a_projection_whose_picks_choose_something_is_a_router(name):
    assert (
        recipe_of(lambda p, x, y: PICKS[name]((x @ p["proj"]).argmax(-1), x, y), X, LABELS)
        == "none"
    )


def test_scores_that_a_loop_carries_are_a_routers():
    def model(p, x):
        def step(scores, _):
            return x @ p["proj"], x[scores.argmax(-1)]

        return lax.scan(step, x[:, :8], length=2)[1]

    assert recipe_of(model, X) == "none"


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint])
def test_an_accuracy_makes_no_router(around):
    def model(p, x, y):
        z = x @ p["proj"]
        return z.sum(), ((z.argmax(-1) == y) * (y > 0)).mean()

    assert recipe_of(around(model), X, LABELS) == CURRENT


@pytest.mark.parametrize(
    ("features", "recipe"),
    [
        (lambda a: jnp.concatenate([jnp.sin(6 * a), jnp.cos(6 * a)], -1), "none"),
        (lambda a: jnp.exp(lax.complex(0 * a, a)).real, "none"),
        (jnp.sin, CURRENT),
    ],
)
def test_a_projection_that_gives_angles_is_exempt(features, recipe):
    assert recipe_of(lambda p, x: features(x @ p["proj"]), X) == recipe


TABLES = {
    "angles of data": lambda table, x: jnp.cos(jnp.abs(x[:, :2]) @ table),
    "an outer product": lambda table, x: jnp.tanh(jnp.abs(x[:, :1]) @ table[:1]),
    "of positions": lambda table, x: jnp.tanh(jnp.arange(128.0).reshape(64, 2) / 99 @ table),
}


@pytest.mark.parametrize("name", TABLES)
def test_the_launcher_takes_no_table_for_a_frozen_weight(name):
    table = normal(2, 2, 32, scale=9)

    def step():
        return jax.jit(jax.grad(lambda gain: (TABLES[name](table, X) * gain * X).sum()))(X[0])

    expected = step()
    with te.install(CURRENT):
        assert_close(step(), expected, 1e-5)


@pytest.mark.parametrize("through", [jax.device_put, lax.optimization_barrier])
def test_weights_that_are_passed_on_together_keep_their_paths(through):
    def model(p, x):
        x, p = through((x, p))
        return jnp.tanh(x @ p["up"]) @ p["down"]

    params = {"up": normal(0, 32, 16), "down": normal(1, 16, 32)}
    layers = layers_of(te.swap_function(model, CURRENT), params, X)
    assert {path: x.recipe for path, x in layers.items()} == dict.fromkeys(params, CURRENT)


Preset = lax.DotAlgorithmPreset


@pytest.mark.parametrize(
    ("precision", "recipe"),
    [
        *((each, "none") for each in ("F32_F32_F32", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3")),
        (lax.DotAlgorithm(np.float32, np.float32, np.float32), "none"),
        *((each, CURRENT) for each in (Preset.DEFAULT, "BF16_BF16_F32", "TF32_TF32_F32", "high")),
    ],
)
def test_an_algorithm_of_high_precision_is_exempt(precision, recipe):
    assert recipe_of(lambda p, x: jnp.dot(x, p["proj"], precision=precision), X) == recipe


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: jnp.dot(x, p["proj"], precision="F32_F32_F32"),
        lambda p, x: jnp.sin(a := x @ p["proj"]) + jnp.cos(a),
    ],
)
def test_a_stored_scale_state_keeps_its_tree_when_its_layer_is_exempt(model):
    def tree(fn):
        step = jax.grad(lambda p: te.swap_function(fn, "DelayedScaling")(p, X).sum())
        return jax.tree.structure(te.init_scales(step, PARAMS))

    assert tree(model) == tree(lambda p, x: x @ p["proj"])


def test_an_activation_with_an_accuracy_of_its_own_is_not_fused():
    def model(p, x):
        return x * lax.logistic(x, accuracy=lax.AccuracyMode.HIGHEST) @ p["proj"]

    layers = layers_of(te.swap_function(model, CURRENT), PARAMS, X)
    assert layers["proj"].fused_with == () and "accuracy" in layers["logistic"].reason


@pytest.mark.parametrize(
    ("primitive", "parameter"), [("dot_general", "precision"), ("scan", "unroll")]
)
def test_a_parameter_that_no_rule_knows_leaves_the_layer_alone(primitive, parameter, monkeypatch):
    def model(p, x):
        return lax.map(lambda row: jnp.dot(row, p["proj"], precision="high"), x)

    known = primitives._UNDERSTOOD[primitive]
    monkeypatch.setitem(primitives._UNDERSTOOD, primitive, known - {parameter})
    layer = layers_of(te.swap_function(model, CURRENT), PARAMS, X)["proj"]
    assert (layer.kind, layer.backend) == ("dense", "stock") and parameter in layer.reason
    assert_close(te.swap_function(model, CURRENT)(PARAMS, X), model(PARAMS, X), 1e-6)
