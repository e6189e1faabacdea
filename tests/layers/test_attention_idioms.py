"""Fills and temperatures that are arrays, logged scores, repeated exponentials and two products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from helpers import cuda_calls, each_slow, normal, pulled_back
from machines import H100

BATCH, TOKENS, HEADS, WIDTH = 2, 16, 2, 16
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
INF, NAN = float("inf"), float("nan")
PARAMS = {"unused": np.zeros(1, F32)}


def inputs(dtype=BF16, tokens=TOKENS, **given):
    """The second row is padded on the left, so its first queries see no key."""
    q, k, v = (normal(seed, BATCH, tokens, HEADS, WIDTH, dtype=dtype) for seed in range(3))
    real = F32(np.arange(tokens) >= np.array([[0], [5]]))[:, None, None]
    heat = jnp.array([0.7, -1.3]).reshape(HEADS, 1, 1)
    usual = {"q": q, "k": k, "v": v, "real": real, "heat": heat, "fill": F32(-1e30)}
    return usual | {"bias": normal(3, HEADS, tokens, tokens)} | given


def scores(a):
    return jnp.einsum("bqhd,bkhd->bhqk", a["q"], a["k"], preferred_element_type=F32) / 4


def causal(s, fill=-1e30):
    return jnp.where(jnp.tri(s.shape[-1], dtype=bool), s, fill)


def padded(a, s, fill=-1e30):
    return jnp.where(jnp.tri(s.shape[-1], dtype=bool) & (a["real"] > 0), s, fill)


def mix(a, weights):
    return jnp.einsum("bhqk,bkhd->bhqd", weights.astype(a["v"].dtype), a["v"])


def attend(a, s):
    return mix(a, jax.nn.softmax(s))


def swapped(model):
    return functools.partial(te.swap_function(lambda _, a: model(a), "BF16"), PARAMS)


def layers_of(model, arrays):
    return te.explain(te.swap_function(lambda _, a: model(a), "BF16"), PARAMS, arrays).layers


def reason_of(model, arrays):
    (layer,) = (each for each in layers_of(model, arrays) if each.kind == "attention")
    return layer.reason


def assert_as_stock(model, *cases, only=None):
    """Each result is finite just where stock's is, and close to it there."""
    assert "no flash" not in (reason := reason_of(model, cases[0])), reason

    def results(fn, arrays):
        y, pull_back = jax.vjp(fn, arrays)
        # With noise alone for a cotangent, a scalar's gradient is a sum that nearly cancels.
        dy = jax.tree.map(lambda y: jnp.nan_to_num(y) + normal(9, *y.shape, dtype=y.dtype), y)
        return dict(zip(("out", "logged"), jax.tree.leaves(y), strict=False)) | pull_back(dy)[0]

    steps = [jax.jit(functools.partial(results, fn)) for fn in (swapped(model), model)]
    for number, arrays in enumerate(cases):
        actual, expected = (jax.tree.map(np.float32, step(arrays)) for step in steps)
        for name in only or expected:
            ours, theirs = np.ravel(actual[name]), np.ravel(expected[name])
            where = f"{name} of case {number}"
            np.testing.assert_array_equal(np.isfinite(ours), known := np.isfinite(theirs), where)
            gap, size = (
                np.linalg.norm(np.float64(x)) for x in (ours[known] - theirs[known], theirs[known])
            )
            assert gap <= 0.02 * size + 1e-3, f"{where} is off by {gap:.3g} of {size:.3g}"


def with_a_sink(a, s):
    column = jnp.broadcast_to(a["heat"], (*s.shape[:3], 1))
    return mix(a, jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1])


FILLS = {
    "padded": lambda a: attend(a, padded(a, scores(a), a["fill"])),
    "causal": lambda a: attend(a, causal(scores(a), a["fill"])),
    "scaled later": lambda a: attend(a, causal(scores(a), a["fill"]) / 1024),
    "after a bias": lambda a: attend(a, padded(a, scores(a) + a["bias"], a["fill"])),
    "beside a number": lambda a: attend(
        a, jnp.where(a["real"] == 0, a["fill"], causal(scores(a), -1e9))
    ),
    # A fill of +1e30 would make the gradient of `heat` rounding noise times 1e30, also in stock.
    "for each head": lambda a: attend(a, causal(scores(a), a["fill"] * jnp.abs(a["heat"]))),
    "of either sign": lambda a: attend(a, causal(scores(a), a["fill"] * jnp.sign(a["heat"]))),
    "with a sink": lambda a: with_a_sink(a, padded(a, scores(a), a["fill"])),
}


@pytest.mark.parametrize("name", FILLS)
@pytest.mark.sampled
def test_a_fill_that_is_an_array_may_have_any_value(flash, name):
    fills = -1e30, -1e4, -300, -3, 0, 2
    assert_as_stock(FILLS[name], *(inputs(fill=F32(fill)) for fill in fills))
    assert_as_stock(FILLS[name], *(inputs(fill=F32(x)) for x in (-INF, NAN, INF)), only=["out"])


TEMPERATURES = {
    "head": lambda a: attend(a, padded(a, scores(a) * a["heat"])),
    "divided": lambda a: attend(a, causal(scores(a) / a["heat"] + a["bias"])),
    "after a bias": lambda a: attend(a, causal((scores(a) + a["bias"]) * a["heat"])),
    "scalar": lambda a: attend(a, jnp.exp(a["heat"][0, 0, 0]) * scores(a)),
    "query": lambda a: attend(a, causal(scores(a) * (a["real"].mT + 0.5) * a["heat"])),
    "einsum": lambda a: attend(a, jnp.einsum("bhqk,h->bhqk", scores(a), a["heat"].ravel())),
    "capped": lambda a: attend(a, causal(4 * jnp.tanh(scores(a) * a["heat"] / 4))),
}


@pytest.mark.parametrize("name", TEMPERATURES)
@pytest.mark.sampled
def test_a_temperature_gets_its_gradient(flash, name):
    assert "temperature" in reason_of(TEMPERATURES[name], inputs())
    assert_as_stock(TEMPERATURES[name], inputs())


LATE_TEMPERATURES = {
    "selected": lambda a: attend(a, padded(a, scores(a), -1e4) * a["heat"]),
    "added": lambda a: attend(a, (scores(a) + causal(jnp.zeros((TOKENS,) * 2), -1e4)) * a["heat"]),
    "and a bias": lambda a: attend(a, causal(scores(a) + a["bias"], -1e4) * a["heat"]),
}


@pytest.mark.parametrize("name", LATE_TEMPERATURES)
@pytest.mark.sampled
def test_a_temperature_after_the_mask_may_undo_it(flash, name):
    heats = (2, 0.5), (1e-4, 1), (0, 1), (-1e-3, 1)
    cases = [inputs(heat=F32(heat).reshape(HEADS, 1, 1)) for heat in heats]
    # In a blind row, the temperature's gradient is the fill times a rounding error.
    assert_as_stock(LATE_TEMPERATURES[name], *cases, only=["out", "q", "k", "v", "bias"])
    seeing = [each | {"real": jnp.ones_like(each["real"])} for each in cases[:3]]
    assert_as_stock(LATE_TEMPERATURES[name], *seeing, only=["heat"])


@pytest.mark.parametrize("dtype", [F16, *each_slow(BF16)])
def test_a_temperature_of_zero_or_infinity_or_too_large_for_the_queries(flash, dtype):
    def model(a):
        return attend(a, scores(a) * a["heat"])

    usual = inputs(dtype)
    large = usual | {"q": usual["q"] * 4096, "k": usual["k"] / 65536, "heat": usual["heat"] * 16}
    cases = [usual | {"heat": usual["heat"].at[0].set(heat)} for heat in (0, INF, NAN)]
    assert_as_stock(model, large, *cases, only=["out", "v"])


def logging(log):
    return lambda a: (attend(a, s := padded(a, raw := scores(a))), log(a, raw, s))


def its_own_peak(a):
    top = lax.stop_gradient((s := causal(scores(a))).max(-1, keepdims=True))
    return mix(a, (e := jnp.exp(s - top)) / e.sum(-1, keepdims=True)), top.mean()


LOGS = {
    "each head": logging(lambda a, raw, s: lax.stop_gradient(s.max((0, 2, 3)))),
    "each row": logging(lambda a, raw, s: lax.stop_gradient(raw).swapaxes(1, 2).max(-1)),
    "in steps": logging(lambda a, raw, s: lax.stop_gradient(raw.max(-1).max(-1).mean(0) / 2)),
    "absolute": logging(lambda a, raw, s: lax.stop_gradient(padded(a, abs(raw), 0).max())),
    "its own peak": its_own_peak,
}


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.sampled
def test_the_largest_score_is_logged(flash, name):
    assert_as_stock(LOGS[name], arrays := inputs(tokens=300))
    spoiled = arrays | {"q": arrays["q"].at[0, 290, 1, 3].set(NAN)}
    assert_as_stock(LOGS[name], spoiled, only=["logged"])


def test_the_largest_score_stores_no_scores_and_is_free_if_unread():
    arrays, model = jax.eval_shape(lambda: inputs(tokens=2048)), swapped(LOGS["each head"])
    every_score = f"{BATCH}x{HEADS}x2048x2048"
    with posing_as(H100):
        read, unread = (
            jax.jit(fn).trace(arrays).lower(lowering_platforms=("cuda",)).as_text()
            for fn in (model, lambda a: model(a)[0])
        )
    assert "dot_general" in read
    assert every_score not in read
    assert "dot_general" not in unread


def twice(a, stop=lambda top: top, late=False):
    top = (s := padded(a, scores(a))).max(-1, keepdims=True)
    if late:
        return (mix(a, jnp.exp(s - top)) / jnp.exp(s - top).sum(-1, keepdims=True)).astype(BF16)
    return mix(a, jnp.exp(s - top) / jnp.exp(s - stop(top)).sum(-1, keepdims=True))


def peak_twice(a):
    def exponentials():
        return jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True)))

    s = causal(scores(a))
    return mix(a, 1 / exponentials().sum(-1)[..., None] * exponentials())


REPEATS = {
    "exponentials": (twice, "causal, padding"),
    "divided last": (functools.partial(twice, late=True), "causal, padding"),
    "peak": (peak_twice, "causal"),
    "mask": (
        lambda a: mix(a, padded(a, jax.nn.softmax(padded(a, scores(a))), 0)),
        "causal, padding",
    ),
}


@pytest.mark.parametrize("name", REPEATS)
def test_what_is_computed_twice_is_found_once(flash, name):
    model, features = REPEATS[name]
    assert reason_of(model, inputs()).split(";")[0].endswith(f"flash attention, {features}")
    assert_as_stock(model, inputs())


def two_products(a, width=8, factor=4):
    """As in latent attention, the second has one key for all heads."""
    q, k = a["q"][..., :width], a["k"][:, :, 0, -width:]
    second = jnp.einsum("bqhd,bkd->bhqk", q, k, preferred_element_type=F32)
    return attend(a, padded(a, scores(a) + second / factor))


def latent_inputs(tokens=TOKENS):
    return inputs(tokens=tokens) | {
        name: normal(seed, BATCH, tokens, HEADS, 128, dtype=BF16, scale=0.5)
        for seed, name in enumerate("qkv")
    }


def test_two_products_are_joined(flash):
    model = functools.partial(two_products, width=64)
    (layer,) = layers_of(model, latent_inputs())
    assert layer.reason.split(";")[0].endswith("causal, padding, two products joined")
    assert_as_stock(model, latent_inputs())


@pytest.mark.parametrize("options", [{"width": 3}, {"width": 64, "factor": 2}], ids=str)
def test_a_second_product_that_cannot_be_joined_is_a_bias(flash, options):
    reason = reason_of(functools.partial(two_products, **options), latent_inputs())
    assert reason.split(";")[0].endswith("flash attention, causal, padding, bias")


def shared_by_sinks(a):
    s = jnp.einsum("bqd,bkd->bqk", a["q"][:, :, 0], a["k"][:, :, 0]).reshape(BATCH, 1, TOKENS, -1)
    top = jnp.maximum(s.max(-1, keepdims=True), a["heat"])
    return mix(a, (e := jnp.exp(s - top)) / (e.sum(-1, keepdims=True) + jnp.exp(a["heat"] - top)))


def hiding(visible):
    return jnp.where(visible, 0.0, -1e9)


def in_a_remat(a):
    bias = 2 * (hiding(jnp.tri(TOKENS, dtype=bool)) + hiding(a["real"] > 0))
    return jax.checkpoint(lambda a, bias: attend(a, scores(a) + bias))(a, bias)


def test_a_sum_of_masks_is_read_from_outside_a_remat(flash):
    assert reason_of(in_a_remat, inputs()).endswith("flash attention, causal, padding")
    assert_as_stock(in_a_remat, inputs())


@pytest.mark.parametrize("where", ["bias", "temperature", "weights"])
def test_an_array_that_is_tiled_across_the_groups_of_heads_is_left(flash, where):
    def model(a):
        k, v = (jnp.tile(a[name], (1, 1, 2, 1)) for name in "kv")
        a, tiled = a | {"k": k, "v": v}, jnp.tile(a["heat"], (3, 1, 1))
        if where == "weights":
            return mix(a, jax.nn.softmax(scores(a)) * tiled)
        return attend(a, scores(a) + tiled if where == "bias" else scores(a) * tiled)

    heads = {"q": 6, "k": 3, "v": 3}
    arrays = {name: normal(0, BATCH, TOKENS, n, WIDTH, dtype=BF16) for name, n in heads.items()}
    assert "a reshape cuts across its axes" in reason_of(model, inputs(**arrays))


LOOK_ALIKES = {
    "a fill for each key": lambda a: attend(a, causal(scores(a), a["real"])),
    "a fill from the scores": lambda a: attend(a, causal(s := scores(a), s.min() - 1)),
    "a factor for each key": lambda a: attend(a, scores(a) * a["real"]),
    "a factor after a cap": lambda a: attend(a, jnp.tanh(scores(a)) * a["heat"]),
    "a factor from the scores": lambda a: attend(a, (s := scores(a)) / s.std(-1, keepdims=True)),
    "negated scores": lambda a: attend(a, scores(a) * -0.5),
    "scores in FP8": lambda a: attend(a, F32(scores(a).astype(jnp.float8_e4m3fn))),
    "the scores added to themselves": lambda a: attend(a, jnp.tanh(s := scores(a)) + s),
    "one head's scores for all sinks": shared_by_sinks,
    "the scores divide": lambda a: attend(a, a["heat"] / scores(a)),
    "a maximum with a gradient": logging(lambda a, raw, s: s.max()),
    "a maximum over the queries": logging(lambda a, raw, s: lax.stop_gradient(s.max(2))),
    "a maximum of both directions": logging(
        lambda a, raw, s: lax.stop_gradient((raw + raw.mT).max())
    ),
    "one peak stopped": functools.partial(twice, stop=lax.stop_gradient),
    "another peak": functools.partial(twice, stop=lambda top: top + 1),
    "another row's peak": functools.partial(twice, stop=lambda top: top.mT),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(flash, name):
    assert {layer.backend for layer in layers_of(LOOK_ALIKES[name], inputs())} == {"stock"}


@pytest.mark.parametrize(
    "model",
    [FILLS["padded"], TEMPERATURES["head"], LOGS["each head"], twice, two_products],
    ids=["fill", "temperature", "logged", "twice", "two products"],
)
def test_each_lowers_to_the_kernels(model):
    if model is two_products:
        model = functools.partial(model, width=64)
    arrays = jax.eval_shape(lambda: latent_inputs(256))
    stock = jax.jit(lambda a: jax.tree.leaves(model(a))[0])
    with posing_as(H100):
        assert cuda_calls(pulled_back(swapped(stock)), arrays) == ["te_attention"] * 2
