import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from helpers import (
    assert_close,
    assert_identical,
    cuda_calls,
    init,
    layers_of,
    nnx_or_skip,
    normal,
    pulled_back,
    with_gradients,
)
from machines import H100, like_h100

BATCH, TOKENS, HEADS, WIDTH = 2, 24, 4, 16
BF16, KEY = jnp.bfloat16, jax.random.key(0)
QKV = [normal(seed, BATCH, TOKENS, HEADS, WIDTH, dtype=BF16) for seed in range(3)]
BIAS = {"bias": normal(3, 1, HEADS, TOKENS, TOKENS)}
# Under a causal mask, padding on the left leaves rows with no visible key.
PADDING = jnp.asarray(np.arange(TOKENS) >= np.array([[0], [5]]))[:, None, None, :]
LOWEST = float(jnp.finfo(BF16).min)
FLASH = "flash attention"
OUR_BACKWARD = "; te_plugin's backward pass"


def tril():
    return jnp.tril(jnp.ones((TOKENS, TOKENS), bool))


def by_hand(adjust, softmax=jax.nn.softmax):
    def attention(params, q, k, v):
        q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
        scores = q @ k.swapaxes(-1, -2) / WIDTH**0.5
        return softmax(adjust(params, scores)).astype(v.dtype) @ v

    return attention


def masked(mask, fill=-1e9):
    return by_hand(lambda _, scores: jnp.where(mask(), scores, fill))


def distance():
    return jnp.arange(TOKENS)[:, None] - jnp.arange(TOKENS)


def library(fn, **options):
    return lambda _, q, k, v: fn(q, k, v, **{name: make() for name, make in options.items()})


def nnx_attention(*qkv, mask):
    return nnx_or_skip().dot_product_attention(*qkv, mask=mask)


def grouped(_, q, k, v, heads=2):
    return jax.nn.dot_product_attention(q, k[:, :, :heads], v[:, :, :heads], is_causal=True)


def in_remat(params, *qkv):
    mask = nn.make_causal_mask(qkv[0][..., 0, 0])
    return jax.checkpoint(lambda mask, *qkv: nn.dot_product_attention(*qkv, mask=mask))(mask, *qkv)


def plain_softmax(x):
    return (e := jnp.exp(jnp.float32(x))) / e.sum(-1, keepdims=True)


def causal_mask():
    return nn.make_causal_mask(jnp.ones((BATCH, TOKENS)))


TAKEN = {
    "jax.nn": (library(jax.nn.dot_product_attention), ""),
    "jax.nn grouped": (grouped, "causal"),
    "jax.nn grouped, no mask": (
        lambda _, q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2]),
        "",
    ),
    "jax.nn multi-query": (functools.partial(grouped, heads=1), "causal"),
    "jax.nn window": (
        library(jax.nn.dot_product_attention, local_window_size=lambda: (5, 0)),
        "causal, window of 6",
    ),
    "jax.nn two-sided window": (
        library(jax.nn.dot_product_attention, local_window_size=lambda: 3),
        "band",
    ),
    "jax.nn lengths": (
        library(jax.nn.dot_product_attention, key_value_seq_lengths=lambda: jnp.array([9, 0])),
        "lengths",
    ),
    "jax.nn bias": (
        lambda p, *qkv: jax.nn.dot_product_attention(*qkv, p["bias"], is_causal=True),
        "causal, bias",
    ),
    "jax.nn cross": (lambda _, q, k, v: jax.nn.dot_product_attention(q[:1, :8], k[:1], v[:1]), ""),
    "linen": (library(nn.dot_product_attention, mask=causal_mask), "causal"),
    "linen padded": (
        library(nn.dot_product_attention, mask=lambda: nn.combine_masks(causal_mask(), PADDING)),
        "causal, padding",
    ),
    "linen dropout": (
        library(
            nn.dot_product_attention,
            mask=causal_mask,
            dropout_rng=lambda: KEY,
            dropout_rate=lambda: 0.25,
        ),
        "causal, dropout",
    ),
    "linen in remat": (in_remat, "causal"),
    "nnx": (library(nnx_attention, mask=causal_mask), "causal"),
    "tril": (masked(tril, -jnp.inf), "causal"),
    "iota": (masked(lambda: distance() > -1), "causal"),
    "numpy": (masked(lambda: np.tril(np.ones((TOKENS, TOKENS), bool))), "causal"),
    "sliced": (masked(lambda: jnp.tril(jnp.ones((99, 99)))[:TOKENS, :TOKENS] == 1), "causal"),
    "triu hides": (
        by_hand(lambda _, s: jnp.where(jnp.triu(jnp.ones_like(s), 1), -1e9, s)),
        "causal",
    ),
    "added tril": (by_hand(lambda _, s: s + (1 - tril().astype(BF16)) * -1e9), "causal"),
    "strictly earlier": (masked(lambda: distance() > 0), "band"),
    "anti-causal": (masked(lambda: tril().T), "band"),
    "almost causal": (masked(lambda: tril().at[3, 9].set(True)), "mask"),
    "strided": (masked(lambda: tril() & (distance() % 2 == 0)), "causal, mask"),
    "added padding": (
        by_hand(lambda _, s: s + jnp.where(tril() & PADDING, 0, LOWEST).astype(BF16)),
        "causal, padding",
    ),
    "added softly": (
        by_hand(lambda _, s: jnp.float32(s) + jnp.where(tril() & PADDING, 0, -1e4)),
        "causal, padding",
    ),
    "mask inside a bias": (
        by_hand(lambda p, s: jnp.float32(s) + (p["bias"] + jnp.where(tril() & PADDING, 0, -1e30))),
        "bias",
    ),
    "scaled after the bias": (by_hand(lambda p, s: (s + p["bias"]) * 0.5), "bias"),
    "head mask": (
        by_hand(
            lambda _, s: s,
            lambda s: jnp.einsum("bhqk,h->bhqk", nn.softmax(s), jnp.arange(HEADS, dtype=BF16)),
        ),
        "",
    ),
    "no maximum": (by_hand(lambda _, s: s, plain_softmax), ""),
}


@pytest.mark.parametrize("name", TAKEN)
@pytest.mark.sampled
def test_attention_becomes_flash_attention_with_the_same_answers(flash, name):
    stock, features = TAKEN[name]
    swapped = te.swap_function(stock, "BF16")
    (layer,) = te.explain(swapped, BIAS, *QKV).layers
    assert (layer.kind, layer.backend) == ("attention", "cuda")
    kernel = layer.reason.removesuffix(OUR_BACKWARD)
    assert kernel.partition(" ")[2] == ", ".join(filter(None, [FLASH, features]))
    actual, expected = (with_gradients(fn, BIAS, *QKV) for fn in (swapped, stock))
    assert actual[0].dtype == expected[0].dtype
    first = 0 if "bias" in features else 1
    assert_close((actual[0], actual[1][first:]), (expected[0], expected[1][first:]), 0.02)


def test_rows_hidden_by_minus_infinity_are_nan_as_in_stock(flash):
    stock = masked(lambda: tril() & PADDING, -jnp.inf)
    actual, expected = (
        np.float32(jax.jit(fn)(BIAS, *QKV)) for fn in (te.swap_function(stock, "BF16"), stock)
    )
    assert np.isnan(expected).any()
    np.testing.assert_allclose(actual, expected, atol=0.03)


def returning_weights(_, q, k, v):
    weights = nn.dot_product_attention_weights(q, k)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


LEFT = {
    "go through sin": by_hand(lambda _, scores: 30 * jnp.sin(scores / 30)),
    "cap the scores first": by_hand(lambda _, s: 30 * jnp.tanh(jnp.where(tril(), s, -1e9) / 30)),
    "weights have another consumer": returning_weights,
    "replaces scores in a way": masked(tril, -5.0),
    "do not meet the values": by_hand(lambda _, scores: scores, lambda x: jax.nn.softmax(x, -2)),
    "te.attention_dtype": lambda _, *qkv: jax.nn.dot_product_attention(
        *(1.5 * jnp.float32(x) + 1 for x in qkv)
    ),
    "not 12": lambda _, *qkv: jax.nn.dot_product_attention(*(x[..., :12] for x in qkv)),
}


@pytest.mark.parametrize("reason", LEFT)
def test_other_attention_stays_as_it_is(flash, reason):
    swapped = te.swap_function(LEFT[reason], "BF16")
    (layer,) = te.explain(swapped, BIAS, *QKV).layers
    assert layer.backend == "stock"
    assert reason in layer.reason
    assert_identical(*(jax.jit(fn)(BIAS, *QKV) for fn in (swapped, LEFT[reason])))


def test_a_softmax_with_a_stopped_gradient_is_no_softmax(flash):
    def softmax(x):
        return (e := jnp.exp(x)) / lax.stop_gradient(e.sum(-1, keepdims=True))

    swapped = te.swap_function(stock := by_hand(lambda _, s: s, softmax), "BF16")
    assert [layer.backend for layer in te.explain(swapped, BIAS, *QKV).layers] == ["stock"]
    assert_identical(*(with_gradients(fn, BIAS, *QKV) for fn in (swapped, stock)))


def test_float32_is_narrowed_when_the_config_asks(flash):
    stock = LEFT["te.attention_dtype"]
    swapped = te.swap_function(stock, {"recipe": "BF16", "attention_dtype": "float16"})
    assert layers_of(swapped, BIAS, *QKV)["attention"].reason.endswith(FLASH + OUR_BACKWARD)
    actual, expected = (
        with_gradients(functools.partial(fn, BIAS), *QKV) for fn in (swapped, stock)
    )
    assert actual[0].dtype == jnp.float32
    assert_close(actual, expected, 0.01)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(HEADS, dtype=BF16, name="mixer")
        return attention(x, mask=nn.make_causal_mask(x[..., 0]))


def test_modules_recipes_and_rules(flash):
    x = QKV[0].reshape(BATCH, TOKENS, -1)
    variables = init(Model(), x)

    def backend(config):
        return layers_of(te.swap(Model(), config).apply, variables, x)["mixer/attention"].backend

    assert {backend(recipe) for recipe in ("auto", "BF16", "Float8CurrentScaling")} == {"cuda"}
    exempt = {"rules": [{"match": "mixer", "recipe": "none"}]}
    assert {backend(config) for config in ("none", exempt, {"backend": "reference"})} == {"stock"}
    actual, expected = (
        with_gradients(functools.partial(model.apply, variables), x)
        for model in (te.swap(Model(), "Float8CurrentScaling"), Model())
    )
    assert_close(actual, expected, 0.15)


def test_an_nnx_module(flash):
    nnx, x = nnx_or_skip(), QKV[0].reshape(BATCH, TOKENS, -1)
    module = te.swap(
        nnx.MultiHeadAttention(HEADS, 64, dtype=BF16, decode=False, rngs=nnx.Rngs(0)), "BF16"
    )
    assert layers_of(module, x)["attention"].reason.endswith(FLASH + OUR_BACKWARD)


def test_the_last_determinism_flag_decides():
    swapped = te.swap_function(TAKEN["tril"][0], "BF16")
    flags = "--xla_gpu_deterministic_ops=false --xla_gpu_deterministic_ops"
    with posing_as(like_h100(xla_flags=flags)):
        assert layers_of(swapped, BIAS, *QKV)["attention"].reason.startswith("te_plugin flash")


LARGE = (2, 1024, 2, 16)


def test_large_weights_that_are_needed_get_the_fused_softmax():
    swapped, qkv = (
        te.swap_function(returning_weights, "BF16"),
        [jax.ShapeDtypeStruct(LARGE, BF16)] * 3,
    )
    with posing_as(H100):
        assert cuda_calls(pulled_back(functools.partial(swapped, BIAS)), *qkv) == ["te_softmax"] * 2
        assert layers_of(swapped, BIAS, *qkv)["attention"].reason.startswith("fused softmax")


@pytest.mark.gpu
def test_the_fused_softmax_gives_the_same_answers():
    qkv = [normal(seed, *LARGE, dtype=BF16) for seed in range(3)]
    functions = te.swap_function(returning_weights, "BF16"), returning_weights
    assert_close(*(with_gradients(functools.partial(fn, BIAS), *qkv) for fn in functions), 0.02)
