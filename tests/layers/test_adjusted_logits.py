"""Heads whose logits are sliced, masked, scaled or adapted before the loss, or also logged."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import te_plugin as te
from te_plugin.ops.cross_entropy import chunks
from te_plugin.runtime.probes import posing_as

from helpers import CURRENT, assert_close, cuda_calls, each_slow, layers_of, normal
from losses import by_index, entropy, smoothed
from machines import H100

TOKENS, WIDTH, RANK, WORDS, REAL = 150, 32, 4, 90, 83
PARAMS = {
    "head": normal(0, WIDTH, WORDS, scale=0.3),
    "down": normal(1, WIDTH, RANK, scale=0.3),
    "up": normal(2, RANK, WORDS, scale=0.3),
    "bias": normal(3, WORDS),
    "scale": 1 + jnp.abs(normal(6, WORDS)),
    "heat": jnp.float32(0.7),
}
X = normal(4, 2, TOKENS, WIDTH)
LABELS = np.random.default_rng(0).integers(0, REAL, (2, TOKENS), np.int32)
ARGS = PARAMS, X, LABELS


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEW_LOGITS", 1)


def nll(logits, labels):
    return by_index(logits.astype(jnp.float32), labels).mean()


def adapter(p, x):
    return x @ p["down"] @ p["up"]


def masked(logits, fill):
    return jnp.where(jnp.arange(logits.shape[-1]) < REAL, logits, fill)


def everything(p, x, y):
    logits = (x @ p["head"] + p["heat"] * adapter(p, x) + p["bias"])[:, :-1, :-3] / p["heat"]
    logits = masked(jnp.tanh(logits / 5 / p["scale"][:-3]) * 5, -1e9).astype(jnp.float32)
    return nll(logits, y[:, 1:]), lax.stop_gradient(entropy(logits).mean())


MODELS = {
    "everything": everything,
    "sliced": lambda p, x, y: nll((x @ p["head"] + p["bias"])[..., :REAL], y),
    "masked by an array": lambda p, x, y: nll(jnp.where(p["bias"] > -1, x @ p["head"], -9), y),
    "adapter": lambda p, x, y: nll(x @ p["head"] + 2 * adapter(p, x), y),
    "adapter first": lambda p, x, y: nll(adapter(p, x) + (x @ p["head"] + p["bias"]), y),
    "adapter on a frozen head": lambda p, x, y: nll(
        x @ lax.stop_gradient(p["head"]) + adapter(p, x), y
    ),
    "two adapters": lambda p, x, y: nll(x @ p["head"] + adapter(p, x) - adapter(p, x**2), y),
    "adapter, each token": lambda p, x, y: by_index(x @ p["head"] + adapter(p, x), y),
    "learned temperature": lambda p, x, y: nll(x @ p["head"] * jnp.exp(p["heat"]), y),
    "only the temperature": lambda p, x, y: nll(lax.stop_gradient(x @ p["head"]) / p["heat"], y),
    "a divisor for each word": lambda p, x, y: nll(x @ p["head"] / p["scale"], y),
    "entropy": lambda p, x, y: (
        nll(z := (x @ p["head"]).astype(jnp.float32), y),
        entropy(lax.stop_gradient(z)).mean(),
    ),
}
KINDS = ["sliced", "masked by an array", "adapter", "learned temperature", "entropy"]


def step_of(model):
    def first(*args):
        loss, *logged = jax.tree.leaves(model(*args))
        return jnp.square(loss).mean(), logged

    return jax.value_and_grad(first, (0, 1), has_aux=True)


def both(model, args=ARGS, recipe="BF16", around=lambda fn: fn):
    swapped = te.swap_function(model, recipe)
    assert layers_of(swapped, *args)["head/loss"].backend != "stock"
    with jax.default_matmul_precision("highest"):
        return [jax.jit(step_of(around(fn)))(*args) for fn in (swapped, model)]


def assert_as_stock(model, args=ARGS, **options):
    for a, b in zip(*map(jax.tree.leaves, both(model, args, **options)), strict=True):
        largest = np.abs(np.nan_to_num(b, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(a, b, 1e-3, 1e-4 * largest)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_each_gives_what_stock_gives(flash, name):
    assert_as_stock(MODELS[name])


@pytest.mark.parametrize("recipe", [CURRENT, *each_slow("Float8BlockScaling", "BF16")])
def test_in_bfloat16_and_under_fp8(flash, recipe):
    def model(p, x, y):
        return everything(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), (p, x)), y)

    # In bfloat16, stock's own sum for the temperature's gradient is no yardstick.
    actual, expected = both(model, recipe=recipe)[0], jax.jit(step_of(everything))(*ARGS)
    assert_close(actual, expected, 0.03 if recipe == "BF16" else 0.15)


@pytest.mark.parametrize("heat", [0.0, -0.7, *each_slow(np.inf, np.nan, 0.05)])
def test_any_temperature(flash, heat):
    args = PARAMS | {"heat": jnp.float32(heat)}, X, LABELS
    assert_as_stock(lambda p, x, y: nll(x @ p["head"] / p["heat"], y), args)


@pytest.mark.parametrize("fill", [-np.inf, np.nan, np.inf, float(jnp.finfo(jnp.float32).min)])
@pytest.mark.parametrize("loss", [by_index, smoothed])
@pytest.mark.sampled
def test_any_fill_and_a_label_that_is_masked(flash, fill, loss):
    def model(p, x, y):
        logits = masked(x @ p["head"], fill)
        return loss(logits, y), lax.stop_gradient(entropy(logits))

    args = PARAMS, X, np.where(np.arange(TOKENS) == 3, REAL, LABELS)
    swapped = te.swap_function(model, "BF16")
    assert layers_of(swapped, *args)["head/loss"].fused_with
    with jax.default_matmul_precision("highest"):
        for a, b in zip(jax.jit(swapped)(*args), jax.jit(model)(*args), strict=True):
            np.testing.assert_allclose(a, b, 1e-4)


def test_a_mask_hides_products_that_are_not_finite(flash):
    args = PARAMS | {"bias": PARAMS["bias"].at[-2:].set(jnp.array([np.nan, np.inf]))}, X, LABELS
    assert_as_stock(lambda p, x, y: nll(masked(x @ p["head"] + p["bias"], -np.inf), y), args)


@pytest.mark.parametrize(
    "around",
    [
        jax.checkpoint,
        lambda f: lambda p, x, y: lax.map(lambda row: f(p, *row), (x[:, None], y[:, None])),
        lambda f: lambda p, x, y: jax.vmap(f, (None, 0, 0))(p, x[:, None], y[:, None]),
        lambda f: lambda p, *rest: jax.vmap(lambda t: f(p | {"heat": t}, *rest))(p["bias"][:2]),
    ],
    ids=["remat", "scan", "vmap", "vmap of the temperature"],
)
@pytest.mark.sampled
def test_under_transformations(around):
    assert_as_stock(everything, around=around)


@pytest.mark.parametrize("name", KINDS)
def test_the_logits_are_computed_once_and_are_never_whole(name):
    tokens, words = 2**12, 2**14
    like = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    params = {k: like([words if n == WORDS else n for n in v.shape]) for k, v in PARAMS.items()}
    args = params, like((2, tokens, WIDTH)), like((2, tokens), dtype=jnp.int32)
    step = step_of(te.swap_function(MODELS[name], CURRENT))
    with posing_as(H100):
        calls = cuda_calls(step, *args)
    # A sweep has its kernels in its loop, and once more for the last chunk.
    assert calls.count("te_logit_statistics") == 2
    program = jax.jit(step_of(te.swap_function(MODELS[name], "BF16"))).lower(*args).as_text()
    assert not re.search(f"({tokens}|{2 * tokens})x{words}x", program)


def test_an_entropy_that_the_caller_drops_is_not_computed():
    def exponentials(model):
        step = jax.jit(jax.grad(lambda *args: te.swap_function(model, "BF16")(*args)[0]))
        return step.lower(*ARGS).compile().as_text().count(" exponential(")

    plain = exponentials(lambda p, x, y: (nll(x @ p["head"], y),))
    assert exponentials(MODELS["entropy"]) == plain > 0


def test_the_adapter_keeps_its_precision_and_its_entries_in_the_scale_state():
    def logits(p, x):
        return x @ p["head"] + adapter(p, x)

    def scales(loss):
        return jax.tree.structure(te.init_scales(jax.grad(loss), *ARGS))

    fused = te.swap_function(lambda p, x, y: nll(logits(p, x), y), "DelayedScaling")
    alone, layers = te.swap_function(logits, "DelayedScaling"), layers_of(fused, *ARGS)
    assert layers["head/loss"].fused_with == ("head", "up")
    assert (layers["head"].recipe, layers["up"].recipe) == ("DelayedScaling", "none")
    assert scales(fused) == scales(lambda p, x, y: nll(alone(p, x), y))


def test_a_second_head_is_no_adapter():
    def model(p, x, y):
        return nll(x @ p["head"] + jnp.sin(x) @ p["other"], y)

    args = PARAMS | {"other": normal(5, WIDTH, WORDS)}, X, LABELS
    layers = te.explain(te.swap_function(model, CURRENT), *args).layers
    assert [layer.recipe for layer in layers] == [CURRENT, CURRENT, "none"]
    assert "no adapter" in layers[-1].reason


@pytest.mark.slow
def test_the_monitor_sees_the_gradient_of_the_products():
    step = jax.grad(lambda *args: te.swap_function(everything, CURRENT)(*args)[0])
    (head,) = (layer for layer in te.monitor(step, *ARGS).layers if layer.path == "head")
    assert 15 < head.operands["grad"].snr_db < 60
