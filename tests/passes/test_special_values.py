"""A rewrite keeps stock's result for NaN, infinity, empty arrays and extreme numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import te_plugin as te

from helpers import CURRENT, assert_close, layers_of, normal, pulled_back
from losses import by_index, picked

FP8_NOISE = 0.15
MLP = {"up": normal(0, 32, 32, scale=0.2), "down": normal(1, 32, 32, scale=0.2)}
X = normal(2, 16, 32)
LABELS = jnp.asarray(np.random.default_rng(0).integers(0, 28, 16), jnp.int32)


def assert_as_stock(fn, params, *rest, recipe=CURRENT, tolerance=FP8_NOISE, gradient=True):
    """The results are finite in the same places, and the gradients wherever stock's are."""

    def run(fn):
        def of_params(params, *rest):
            own = lambda params: fn(params, *rest)  # noqa: E731
            return pulled_back(own)(params) if gradient else (own(params), ())

        return jax.jit(of_params)(params, *rest)

    actual, expected = run(te.swap_function(fn, recipe)), run(fn)
    np.testing.assert_array_equal(jnp.isfinite(actual[0]), jnp.isfinite(expected[0]))
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = (np.asarray(x, np.float64)[np.isfinite(np.float32(b))] for x in (a, b))
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)
    return expected


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


GUARDS = {
    "isnan": lambda y: jnp.where(jnp.isnan(y), 0, y),
    "equal": lambda y: jnp.where(y == y, y, 0),
    "ordered": lambda y: jnp.where(y + 1 > y, y, 0),
    "nan_to_num": jnp.nan_to_num,
    "isfinite": lambda y: jnp.where(jnp.isfinite(y), y, 0),
    "a difference": lambda y: jnp.where(y - y == 0, y, 0),
    "a product": lambda y: jnp.where(y * 0 == 0, y, 0),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize(
    "layer", [standardized, lambda x: jax.nn.silu(x / x)], ids=["norm", "silu"]
)
@pytest.mark.sampled
def test_a_guard_after_a_layer_is_kept(layer, guard):
    y, (grads,) = assert_as_stock(
        lambda p, x: GUARDS[guard](layer(x)) @ p["up"], MLP, X.at[5].set(0)
    )
    assert jnp.isfinite(y).all() and jnp.isfinite(grads["up"]).all()


@pytest.mark.parametrize("vanishing", [lambda a: 0 * a, lambda a: a - a], ids=["product", "sum"])
def test_a_term_that_is_zero_for_real_numbers_still_passes_nan_on(vanishing):
    def model(p, x, other):
        return (standardized(x) + vanishing(other)) @ p["up"]

    y, _ = assert_as_stock(model, MLP, X, jnp.zeros(32).at[3].set(jnp.inf), gradient=False)
    assert jnp.isnan(y).all()


KINKS = {
    "relu": (lambda x, _: jax.nn.relu(x), True),
    "maximum": (lambda x, _: jnp.maximum(x, 0), True),
    "not positive": (lambda x, _: jnp.where(x <= 0, 0, x), True),
    "gated": (lambda x, linear: jax.nn.relu(x) * linear, True),
    "positive": (lambda x, _: jnp.where(x > 0, x, 0), False),
    "masked": (lambda x, _: x * (x > 0), False),
    "gated inside": (lambda x, linear: jnp.where(x <= 0, 0, x * linear), False),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_kink_is_fused_only_if_it_treats_special_values_as_the_kernel_does(name, backend):
    activation, fused = KINKS[name]

    def model(p, x, linear):
        return activation(x, linear) @ p["up"]

    special = jnp.array([jnp.nan, jnp.inf, -jnp.inf])
    x, linear = X.at[:3, 0].set(special).at[3:6, 0].set(-1), (X + 1).at[3:6, 0].set(special)
    config = {"recipe": CURRENT, "backend": backend}
    assert_as_stock(model, MLP, x, linear, recipe=config, gradient=False)
    layer = layers_of(te.swap_function(model, config), MLP, x, linear)["up"]
    assert bool(layer.fused_with) == fused and ("NaN" in layer.reason) != fused


def headed(loss):
    return lambda p, x, *rest: loss(x @ p["up"], *rest)


def assert_fused(model, *args):
    assert layers_of(te.swap_function(model, "BF16"), *args)["up/loss"].backend != "stock"


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.sampled
def test_a_guard_on_the_tokens_losses_is_kept(guard, flash):
    model = headed(lambda z, y: -GUARDS[guard](picked(jax.nn.log_softmax(z), y)).sum())
    args = MLP, X, LABELS.at[:3].set(-100)
    assert jnp.isfinite(assert_as_stock(model, *args, recipe="BF16", tolerance=2e-3)[0])
    assert_fused(model, *args)


def test_a_token_with_no_label_gives_the_maximum_its_gradient(flash):
    def loss(z, y):
        z -= z.max(-1, keepdims=True)
        return (jnp.log(jnp.exp(z).sum(-1)) - picked(z, y)).mean()

    args = MLP, X, LABELS.at[:9].set(99)
    _, (grads,) = assert_as_stock(headed(loss), *args, recipe="BF16", tolerance=2e-3)
    assert jnp.isfinite(grads["up"]).all()
    assert_fused(headed(loss), *args)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_masked_words_do_not_overflow_a_smoothed_loss(smoothing, flash):
    def loss(z, y, smoothing):
        z += jnp.where(jnp.arange(32) < 28, 0, jnp.finfo(jnp.float32).min)
        targets = optax.smooth_labels(jax.nn.one_hot(y, 32), smoothing)
        return optax.softmax_cross_entropy(z, targets)

    args = MLP, X, LABELS, smoothing
    y, _ = assert_as_stock(headed(loss), *args, recipe="BF16", tolerance=2e-3)
    assert jnp.isfinite(y).all()
    assert_fused(headed(loss), *args)


def test_a_small_loss_of_large_logits_can_be_squared():
    model = headed(lambda z, y: jnp.square(by_index(z + jnp.full(32, 3000.0), y)))
    assert_as_stock(model, MLP, X, LABELS, recipe="BF16", tolerance=2e-3)
    assert_fused(model, MLP, X, LABELS)


@pytest.mark.parametrize("capped", [True, False])
def test_an_argmax_where_the_soft_cap_saturates(capped, flash):
    def loss(z, y):
        logits = jnp.tanh(z)
        return by_index(logits, y).mean(), (logits if capped else z).argmax(-1)

    x = jnp.zeros((16, 32)).at[:, 3].set(40).at[:, 20].set(80)
    args, model = ({"up": jnp.eye(32)}, x, LABELS), headed(loss)
    assert (jax.jit(te.swap_function(model, "BF16"))(*args)[1] == (3 if capped else 20)).all()
    if capped:
        assert_fused(model, *args)


EXPERTS = {
    "router": normal(0, 32, 4, scale=0.3),
    "up": normal(1, 4, 32, 32, scale=0.2, dtype=jnp.bfloat16),
    "bias": normal(2, 4, 32, dtype=jnp.bfloat16),
    "down": normal(3, 4, 32, 32, scale=0.2, dtype=jnp.bfloat16),
}


def experts(p, x, real, *, place):
    """Padding goes to the expert after the last, whose bias `take` fills with NaN."""
    weights, picks = lax.top_k(jax.nn.softmax(jnp.nan_to_num(x) @ p["router"]), 2)
    picks = picks.ravel() if place == "masked" else jnp.where(real[:, None], picks, 4).ravel()
    order, sizes = jnp.argsort(picks), jnp.bincount(picks, length=4)
    bias = jnp.take(p["bias"], picks[order], axis=0)
    if place == "up":
        hidden = jax.nn.silu(lax.ragged_dot(x[order // 2], p["up"], sizes) + bias)
    else:
        hidden = jax.nn.silu(lax.ragged_dot(x[order // 2], p["up"], sizes))
    hidden = jnp.where(real[order // 2, None], hidden, 0) if place == "masked" else hidden
    rows = lax.ragged_dot(hidden, p["down"], sizes)
    rows = rows + bias if place == "down" else rows
    return (rows[jnp.argsort(order)].reshape(-1, 2, 32) * weights[..., None].astype(x.dtype)).sum(1)


@pytest.mark.parametrize("place", ["up", "down", "masked"])
def test_padding_rows_of_experts(place, flash):
    def model(p, x, real):
        return experts(p, x, real, place=place)

    real = jnp.arange(16) < 11
    x = jnp.where(real[:, None] | (place != "masked"), X, jnp.nan).astype(jnp.bfloat16)
    assert_as_stock(model, EXPERTS, x, real, recipe="BF16", tolerance=0.03)
    assert (
        "combine" in layers_of(te.swap_function(model, "BF16"), EXPERTS, x, real)["up"].fused_with
    )


def whole_model(p, ids):
    x = p["table"][ids]
    x = x + jax.nn.gelu(standardized(x) @ p["up"]) * jax.nn.relu(x @ p["up"]) @ p["down"]
    a, b = jnp.split(x, 2, -1)
    x = jnp.concatenate([a * p["turn"] - b * p["turn"], b * p["turn"] + a * p["turn"]], -1)
    return by_index(x @ p["table"].T, ids).sum() + x.sum()


WHOLE = MLP | {"table": normal(3, 28, 32), "turn": normal(4, 16)}


@pytest.mark.parametrize("recipe", ["none", "auto", CURRENT])
@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_a_batch_with_no_tokens(recipe, shape, flash):
    step = jax.value_and_grad(te.swap_function(whole_model, recipe))
    assert not any(x.any() for x in jax.tree.leaves(step(WHOLE, jnp.zeros(shape, int))))


@pytest.mark.parametrize("shape", ["rows, 4", "4, rows", "rows, columns"])
def test_symbolic_shapes_stay_stock(shape):
    ids = LABELS.reshape(4, 4)
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), ids.dtype)
    step = jax.jit(jax.grad(te.swap_function(whole_model, CURRENT)))
    actual = jax.export.export(step)(WHOLE, like).call(WHOLE, ids)
    assert_close(actual, jax.jit(jax.grad(whole_model))(WHOLE, ids), 1e-4)


@pytest.mark.parametrize("place", ["input", "weight", "hidden", "logits"])
@pytest.mark.parametrize(
    "factors", [[1.001] * 1200, [0.5] * 100 + [2.0] * 100], ids=["many", "far"]
)
@pytest.mark.sampled
def test_a_long_run_of_factors(place, factors):
    def scaled(x, here):
        for factor in factors if here == place else ():
            x = lax.mul(x, np.float32(factor))
        return x

    def model(p, x, labels):
        hidden = jax.nn.silu(scaled(standardized(x), "input") @ scaled(p["up"], "weight"))
        logits = scaled(scaled(hidden, "hidden") @ p["down"], "logits")
        return by_index(logits, labels).mean() + (logits.argmax(-1) == labels).mean()

    swapped = te.swap_function(model, CURRENT)
    assert_close(jax.jit(swapped)(MLP, X, LABELS), jax.jit(model)(MLP, X, LABELS), FP8_NOISE)
