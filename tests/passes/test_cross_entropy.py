"""The rule that fuses a head with its loss."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.ops.cross_entropy import chunks
from te_plugin.runtime.probes import posing_as

from helpers import CURRENT, assert_close, cuda_calls, each_slow, layers_of, normal, random_like
from losses import FUSED, LEFT, LOOK_ALIKES, by_index, mean
from machines import H100

BATCH, TOKENS, WIDTH, WORDS = 3, 50, 32, 83
PARAMS = {"head": normal(0, WIDTH, WORDS, scale=0.3), "bias": normal(1, WORDS)}
X, WEIGHTS = normal(2, BATCH, TOKENS, WIDTH), jnp.abs(normal(3, BATCH, TOKENS))
LABELS = np.random.default_rng(0).integers(0, WORDS, (BATCH, TOKENS), np.int32)
ARGS = PARAMS, X, LABELS, WEIGHTS


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEW_LOGITS", 1)


def model(loss, dtype=jnp.float32):
    def run(params, x, labels, weights):
        logits = x.astype(dtype) @ params["head"].astype(dtype) + params["bias"].astype(dtype)
        return loss(logits.astype(jnp.float32), labels, weights)

    return run


def results(fn, params, x, labels, weights, only_first=False):
    """Every output, and the gradients that a random cotangent for each, or the first, gives."""

    def run(params, x, weights):
        def outputs(*floats):
            leaves = jax.tree.leaves(fn(*floats[:2], labels, floats[2]))
            return leaves[:1] if only_first else leaves, leaves

        y, pull_back, leaves = jax.vjp(outputs, params, x, weights, has_aux=True)
        return leaves, pull_back(random_like(5, y))

    with jax.default_matmul_precision("highest"):
        return jax.jit(run)(params, x, weights)


def assert_like_stock(stock, *args, **options):
    actual, expected = (
        results(f, *args, **options) for f in (te.swap_function(stock, "BF16"), stock)
    )
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        largest = np.abs(np.nan_to_num(b, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(a, b, 1e-4, 2e-5 * largest)


def sweeps(fn):
    def first(params, *rest):
        return jax.tree.leaves(te.swap_function(fn, CURRENT)(params, *rest))[0].sum()

    with posing_as(H100):
        calls = cuda_calls(jax.value_and_grad(first), *ARGS)
    # A sweep has the kernel in its loop, and once more for the last chunk.
    return calls.count("te_logit_statistics") / 2


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.sampled
def test_each_spelling_is_fused_and_gives_what_stock_gives(flash, name):
    stock = model(FUSED[name][0])
    entry = layers_of(te.swap_function(stock, "BF16"), *ARGS)["head/loss"]
    assert (entry.kind, entry.backend, entry.fused_with) == ("cross_entropy", "cuda", ("head",))
    assert_like_stock(stock, *ARGS)


@pytest.mark.parametrize("name", FUSED)
def test_the_logits_are_computed_once_if_the_loss_is_a_weighted_sum(name):
    loss, known = FUSED[name]
    assert sweeps(model(loss)) == (1 if known else 2)


# What follows the tokens' weighted losses, and whether it is linear in them.
TAILS = {
    "a dot": (lambda each, y, w: jnp.vdot(each, w), True),
    "cuts": (lambda each, y, w: each[:, 1:].sum() + each[0, y[0, 0] % TOKENS], True),
    "no tokens": (lambda each, y, w: (each[:, :0] * w[:, :0]).sum() + each.sum(), True),
    "three cases": (lambda each, y, w: jax.lax.select_n(y % 3, each, w, each * w).sum(), True),
    "a quotient": (lambda each, y, w: (each / (1 + w) - each).sum(), True),
    "a constant part": (lambda each, y, w: (2 * each - jax.lax.stop_gradient(each)).sum(), True),
    "a constant factor": (lambda each, y, w: (each * jax.lax.stop_gradient(each)).sum(), False),
    "a dot with itself": (lambda each, y, w: jnp.vdot(each, each), False),
    "a divisor": (lambda each, y, w: (w / (1 + each)).sum(), False),
    "a threshold": (lambda each, y, w: jnp.where(each > 3, each, 0).sum(), False),
    "a pole that is not picked": (lambda each, y, w: jnp.where(False, 1 / each, each).sum(), False),
}


@pytest.mark.parametrize("name", TAILS)
@pytest.mark.sampled
def test_only_a_linear_tail_has_its_cotangents_known(name):
    tail, known = TAILS[name]
    stock = model(lambda z, y, w: tail(by_index(z, y) * (1 + w), y, w))
    assert sweeps(stock) == (1 if known else 2)
    assert_like_stock(stock, *ARGS)


def test_losses_that_are_added_up_by_a_parameter():
    def stock(params, *rest):
        return jnp.vdot(model(FUSED["each token"][0])(params, *rest), params["weights"])

    args = PARAMS | {"weights": WEIGHTS}, *ARGS[1:]
    layers = layers_of(swapped := te.swap_function(stock, CURRENT), *args)
    assert (layers["head"].recipe, layers["weights"].recipe) == (CURRENT, "none")
    assert_close(*(jax.jit(jax.grad(fn))(*args) for fn in (swapped, stock)), 0.1)


@pytest.mark.parametrize("name", LEFT)
def test_what_cannot_be_proved_is_left_with_its_reason(name):
    loss, reason = LEFT[name]
    entry = layers_of(te.swap_function(model(loss), "BF16"), *ARGS)["head/loss"]
    assert entry.backend == "stock" and reason in entry.reason
    assert_like_stock(model(loss), *ARGS)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay_as_they_are(name):
    layers = te.explain(te.swap_function(model(LOOK_ALIKES[name]), "BF16"), *ARGS).layers
    assert {layer.backend for layer in layers} == {"stock"}


BY_EACH_MEANS = ["integer labels", "one-hot", "safe", "gather", "rows", "mapped", "own rule"]


@pytest.mark.parametrize("name", [*BY_EACH_MEANS, "smoothed", "shifted", "selected"])
@pytest.mark.parametrize("label", [WORDS, *each_slow(-1, -100, 2**31 - 1)])
def test_labels_out_of_range_give_what_stock_gives(name, label):
    labels = np.where(np.arange(TOKENS) % 9 == 4, label, LABELS).astype(np.int32)
    assert_like_stock(model(FUSED[name][0]), PARAMS, X, labels, WEIGHTS, only_first=True)


@pytest.mark.parametrize("name", [*BY_EACH_MEANS, "smoothed", "selected"])
@pytest.mark.parametrize("number", [-np.inf, *each_slow(np.inf, np.nan, -1e30)])
@pytest.mark.sampled
def test_logits_that_are_not_finite_give_what_stock_gives(flash, name, number):
    """The word is first no token's label, and then every token's."""
    stock, params = model(FUSED[name][0]), PARAMS | {"bias": PARAMS["bias"].at[7].set(number)}
    for labels in np.where(LABELS == 7, 8, LABELS), np.full_like(LABELS, 7):
        actual, expected = (
            results(fn, params, X, labels, WEIGHTS, only_first=True)
            for fn in (te.swap_function(stock, "BF16"), stock)
        )
        np.testing.assert_allclose(actual[0][0], expected[0][0], 1e-4)
        np.testing.assert_allclose(actual[1][1], expected[1][1], 1e-3, 1e-5)


@pytest.mark.parametrize("recipe", ["BF16", CURRENT, "Float8BlockScaling"])
@pytest.mark.sampled
def test_logits_that_are_returned_stay_right_and_cost_nothing_unless_used(recipe):
    stock = model(lambda z, y, w: (mean(by_index(z, y), w), z))
    swapped = te.swap_function(stock, recipe)
    assert "also returned" in layers_of(swapped, *ARGS)["head/loss"].reason
    assert_close(results(swapped, *ARGS), results(stock, *ARGS), 1e-5 if recipe == "BF16" else 0.1)
    step = jax.jit(jax.grad(lambda *args: swapped(*args)[0]))
    assert f"{BATCH}x{TOKENS}x{WORDS}x" not in step.lower(*ARGS).as_text()


@pytest.mark.parametrize(
    "around",
    [
        jax.checkpoint,
        functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
        lambda f: lambda p, *rest: jax.lax.map(lambda row: f(p, *row), rest).mean(),
        lambda f: lambda p, *rest: jax.vmap(f, (None, 0, 0, 0))(p, *rest).mean(),
        lambda f: lambda p, *rest: jax.lax.cond(rest[2].sum() > 0, f, lambda *_: 0.0, p, *rest),
    ],
    ids=["remat", "dots saved", "scan", "vmap", "cond"],
)
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.sampled
def test_under_transformations(around, inside):
    stock = model(FUSED["integer labels"][0])
    swapped = (
        te.swap_function(around(stock), "BF16")
        if inside
        else around(te.swap_function(stock, "BF16"))
    )
    assert layers_of(swapped, *ARGS)["head/loss"].backend == "reference"
    assert_close(results(swapped, *ARGS), results(around(stock), *ARGS), 1e-5)


def test_a_frozen_head_has_no_gradient_computed():
    def frozen(params, *rest):
        return model(FUSED["integer labels"][0])(jax.lax.stop_gradient(params), *rest)

    with posing_as(H100):
        calls = cuda_calls(jax.grad(te.swap_function(frozen, CURRENT), 1), *ARGS)
    assert calls.count("te_gemm") == 2 * 2


def language_model(params, tokens):
    x = params["embedding"].astype(jnp.bfloat16)[tokens]
    x += jnp.tanh(x @ params["mix"].astype(x.dtype))
    return (x @ params["embedding"].astype(x.dtype).T).astype(jnp.float32)


def language_loss(params, tokens):
    return by_index(language_model(params, tokens)[:, :-1], tokens[:, 1:]).mean()


TIED = {"embedding": PARAMS["head"].T, "mix": normal(4, WIDTH, WIDTH, scale=0.2)}
WITH_HEAD = {"recipe": "DelayedScaling", "rules": [{"match": "embed", "recipe": "DelayedScaling"}]}


def test_the_scale_state_is_that_of_the_model_swapped_alone():
    model = te.swap_function(language_model, WITH_HEAD)
    apart = jax.grad(lambda p, t: by_index(model(p, t)[:, :-1], t[:, 1:]).mean())
    fused = jax.grad(te.swap_function(language_loss, WITH_HEAD))
    expected, scales = jax.jit(te.with_scales(apart))(
        te.init_scales(apart, TIED, LABELS), TIED, LABELS
    )
    assert jax.tree.structure(te.init_scales(fused, TIED, LABELS)) == jax.tree.structure(scales)
    assert_close(jax.jit(te.with_scales(fused))(scales, TIED, LABELS)[0], expected, 0.1)


def test_the_monitor_sees_all_three_operands_of_a_fused_head():
    step = jax.grad(te.swap_function(model(FUSED["integer labels"][0]), CURRENT))
    (head,) = te.monitor(step, *ARGS).layers
    assert list(head.operands) == ["input", "kernel", "grad"]
    assert all(15 < each.snr_db < 60 for each in head.operands.values())


def test_the_report_lists_the_head_the_loss_and_the_table():
    report = te.explain(te.swap_function(language_loss, CURRENT), TIED, LABELS)
    assert [(x.path, x.kind, x.recipe, x.fused_with) for x in report.layers] == [
        ("embedding", "embedding", "BF16", ()),
        ("mix", "dense", CURRENT, ()),
        ("embedding", "dense", "none", ("embedding/loss",)),
        ("embedding/loss", "cross_entropy", "BF16", ("embedding",)),
    ]


@pytest.mark.parametrize("config", ["none", {"rules": [{"match": "embed", "recipe": "none"}]}])
def test_the_recipe_none_keeps_the_stock_loss(config):
    layers = te.explain(te.swap_function(language_loss, config), TIED, LABELS).layers
    assert {x.backend for x in layers if x.path.startswith("embedding")} == {"stock"}


def test_the_report_says_what_swapping_the_loss_would_save():
    swapped = te.swap_function(language_model, "BF16")
    advice = "the logits take 48.6 KiB in float32.*te.swap_function"
    (head,) = (x for x in te.explain(swapped, TIED, LABELS).layers if "logits" in x.reason)
    assert (head.path, head.kind) == ("embedding", "dense") and re.search(advice, head.reason)
    step = jax.value_and_grad(lambda p, t: by_index(swapped(p, t), t).mean())
    loss = te.explain(step, TIED, LABELS).layers[-1]
    assert loss.kind == "cross_entropy" and re.search(advice, loss.reason)


@pytest.mark.parametrize("name", ["integer labels", "one-hot", "own rule", "shifted", "metrics"])
def test_the_logits_are_never_whole(name):
    tokens, words = 2**12, 2**14
    like = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    params = {"head": like((WIDTH, words)), "bias": like((words,))}
    args = params, like((2, tokens, WIDTH)), like((2, tokens), dtype=jnp.int32), like((2, tokens))
    swapped = te.swap_function(model(FUSED[name][0], jnp.bfloat16), "auto")
    step = jax.jit(jax.grad(lambda *args: jax.tree.leaves(swapped(*args))[0], (0, 1)))
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < tokens * words


@pytest.mark.parametrize("mapped", range(4))
@pytest.mark.parametrize("name", ["integer labels", "focal"])
@pytest.mark.sampled
def test_what_a_vmap_shares_gets_its_gradient_once(name, mapped):
    args = [*ARGS]
    args[mapped] = jax.tree.map(lambda x: jnp.stack([x, jnp.flip(x)]), args[mapped])
    stock, axes = model(FUSED[name][0]), [0 if i == mapped else None for i in range(4)]
    actual, expected = (jax.vmap(fn, axes) for fn in (te.swap_function(stock, "BF16"), stock))
    assert_close(results(actual, *args), results(expected, *args), 1e-5)


def test_a_head_of_two_dtypes_under_strict_promotion():
    def stock(params, x, labels, _):
        logits = jax.lax.dot_general(
            x[0].astype(jnp.bfloat16), params["head"], (((1,), (0,)), ((), ()))
        )
        return by_index(logits, labels[0]).mean()

    with jax.numpy_dtype_promotion("strict"):
        assert layers_of(te.swap_function(stock, "BF16"), *ARGS)["head/loss"].backend != "stock"
        assert_like_stock(stock, *ARGS)
