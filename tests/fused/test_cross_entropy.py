"""`te.ops.linear_cross_entropy`, against the whole logits in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.errors import UsageError
from te_plugin.ops.cross_entropy import chunks
from te_plugin.ops.cross_entropy.op import SWEEP
from te_plugin.ops.cross_entropy.types import SUM_UNIT
from te_plugin.quant.sources import Squash

from helpers import (
    BLOCKED,
    CURRENT,
    DTYPES,
    assert_close,
    assert_identical,
    each_slow,
    error,
    normal,
    on,
)

BF16, WIDTH = jnp.bfloat16, 64
TOKENS = 3, 100
OPTIONS = {
    "plain": {},
    "tied": {"transposed": True},
    "soft cap": {"soft_cap": 3.0},
    "temperature": {"temperature": 0.7},
    "smoothing": {"label_smoothing": 0.1},
    "z-loss": {"z_loss": 0.05},
    "rmsnorm": {"norm": "rmsnorm"},
    "all": {"transposed": True, "soft_cap": 5.0, "temperature": 2.0, "label_smoothing": 0.2}
    | {"z_loss": 0.01, "norm": "layernorm"},
}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEW_LOGITS", 1)


def operands(words, dtype=BF16, tokens=TOKENS, transposed=False):
    kernel = normal(1, WIDTH, words, scale=0.2)
    labels = np.random.default_rng(0).integers(0, words, tokens)
    labels.reshape(-1)[::7] = -100
    floats = normal(0, *tokens, WIDTH, dtype=dtype), kernel.T if transposed else kernel
    return (*floats, normal(2, words)), labels, jnp.abs(normal(3, *tokens))


def whole(x, kernel, labels, bias, *, weights=None, dtype=jnp.float32, **options):
    if norm := options.get("norm"):
        x = jax.nn.standardize(jnp.float32(x), epsilon=1e-6, mean=None if norm[0] == "l" else 0.0)
    kernel = kernel.T if options.get("transposed") else kernel
    logits = jnp.matmul(x.astype(dtype), kernel.astype(dtype), precision="highest")
    logits = jnp.float32(logits + bias.astype(dtype)) / options.get("temperature", 1)
    logits = jnp.tanh(logits / cap) * cap if (cap := options.get("soft_cap")) else logits
    smoothing, words = options.get("label_smoothing", 0), logits.shape[-1]
    targets = jax.nn.one_hot(labels, words) * (1 - smoothing) + smoothing / words
    each = -(targets * jax.nn.log_softmax(logits)).sum(-1)
    each += options.get("z_loss", 0) * jax.nn.logsumexp(logits, -1) ** 2
    each = jnp.where(labels == -100, 0, each)
    return each if weights is None else (each * weights).sum()


def results(fn, floats, labels, weights, summed):
    """The loss and all gradients. The weights are the cotangent, unless the op sums with them."""

    def run(floats, weights):
        def loss(x, kernel, bias, weights):
            return fn(x, kernel, labels, bias, weights=weights if summed else None)

        y, pull_back = jax.vjp(loss, *floats, weights)
        return y, pull_back(jnp.float32(3) if summed else weights)[: 3 + summed]

    return jax.jit(run)(floats, weights)


def ours(backend, **options):
    return functools.partial(te.ops.linear_cross_entropy, backend=backend, **options)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled
def test_each_option(backend, name, summed):
    options = OPTIONS[name]
    given = operands(203, jnp.float32, transposed="transposed" in options)
    with jax.default_matmul_precision("highest"):
        actual = results(ours(backend, **options), *given, summed)
    assert_close(actual, results(functools.partial(whole, **options), *given, summed), 2e-5)


@pytest.mark.parametrize("summed", [*each_slow(False), True])
@pytest.mark.parametrize("dtype", [BF16, *each_slow(jnp.float16)])
def test_16_bits_are_as_close_to_float32_as_stock_is(backend, dtype, summed):
    given = operands(50257, dtype, (2, 130))
    exact = jax.tree.leaves(results(whole, *given, summed))
    stock = jax.tree.leaves(results(functools.partial(whole, dtype=dtype), *given, summed))
    actual = jax.tree.leaves(results(ours(backend), *given, summed))
    for a, s, e in zip(actual, stock, exact, strict=True):
        assert error(a, e) <= max(1.25 * error(s, e), 1e-4)


@pytest.mark.parametrize(
    ("summed", "name"), [pytest.param(False, "plain", marks=pytest.mark.slow), (True, "all")]
)
@pytest.mark.parametrize("recipe", [CURRENT, *BLOCKED])
@pytest.mark.sampled
def test_every_recipe(backend, recipe, name, summed):
    options = OPTIONS[name]
    given = operands(272, transposed="transposed" in options)
    actual = results(ours(backend, recipe=recipe, **options), *given, summed)
    exact = results(functools.partial(whole, **options), *given, summed)
    assert_close(actual, exact, 0.35 if "FP4" in recipe else 0.1)
    assert error(actual[1][1], exact[1][1]) > 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [CURRENT, *BLOCKED[:3]])
def test_the_kernels_quantize_as_plain_jax_does(recipe):
    """In float32, so that no 16-bit rounding of the norm or the logits tips an FP8 one."""
    given = operands(272, jnp.float32, transposed=True)
    actual, expected = (
        results(ours(name, recipe=recipe, **OPTIONS["all"]), *given, True)
        for name in ("cuda", "reference")
    )
    assert_close(actual, expected, 0.02)


def test_delayed_scaling_keeps_the_state_of_a_dense_layer(backend):
    (x, kernel, _), labels, weights = operands(208)
    options = {"recipe": "DelayedScaling", "name": "head", "backend": backend}

    def fused(x, kernel):
        return te.ops.linear_cross_entropy(x, kernel, labels, weights=weights, **options)

    step = jax.grad(fused, (0, 1))
    dense = jax.grad(lambda *args: jnp.float32(te.ops.dense(*args, **options)).sum(), (0, 1))
    scales = te.init_scales(step, x, kernel)
    assert_identical(scales, te.init_scales(dense, x, kernel))
    first, scales = jax.jit(te.with_scales(step))(scales, x, kernel)
    assert scales["default"]["head"]["kernel"]["amax_history"].max() == jnp.abs(kernel).max()
    assert_close(jax.jit(te.with_scales(step))(scales, x, kernel)[0], first, 0.02)


@pytest.mark.parametrize("fp8_format", ["HYBRID", "E4M3"])
def test_rare_words_get_their_gradient_from_an_fp8_head(backend, fp8_format):
    """Their probability is about 1e-8, and none of them is a label."""
    (x, kernel, _), labels, weights = operands(256)
    floats, labels = (x + 1, kernel / 8, jnp.where(jnp.arange(256) < 128, 0, -13.5)), labels % 128
    recipe = te.recipe.Float8CurrentScaling(fp8_format=fp8_format)
    actual, exact = (
        results(fn, floats, labels, weights, True)[1][1][:, 128:]
        for fn in (ours(backend, recipe=recipe), whole)
    )
    assert error(actual, exact) < 0.1


@pytest.mark.parametrize("recipe", ["BF16", CURRENT])
@pytest.mark.parametrize("summed", [False, True])
def test_every_label_ignored_gives_zeros(backend, recipe, summed):
    floats, labels, weights = operands(203)
    found = results(ours(backend, recipe=recipe), floats, labels * 0 - 100, weights, summed)
    assert not any(np.any(np.asarray(leaf)) for leaf in jax.tree.leaves(found))


def test_another_label_outside_the_vocabulary_gives_nan(backend):
    (x, kernel, _), *_ = operands(203, tokens=(4,))
    each = ours(backend)(x, kernel, np.int32([202, 203, -1, -100]))
    assert np.isnan(each).tolist() == [False, True, True, False]


@pytest.mark.parametrize("tokens", [(), (0, 5), (1,)])
@pytest.mark.sampled
def test_few_tokens(backend, tokens):
    (_, kernel, bias), *_ = operands(203)
    x, labels = normal(0, *tokens, WIDTH), np.full(tokens, 5, np.uint8)
    with jax.default_matmul_precision("highest"):
        actual = ours(backend)(x, kernel, labels, bias)
    np.testing.assert_allclose(actual, whole(x, kernel, jnp.int32(labels), bias), rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("squash", [Squash(0.5), Squash(0.1, 30.0)])
@pytest.mark.parametrize(("columns", "words"), [(8, 0), (13, 5), (1024, 1024), (40000, 39995)])
def test_the_statistics_kernel(dtype, squash, columns, words):
    products = np.array(normal(0, 9, columns, scale=4))
    products[1, 3], products[2, 2], products[3, [1, 4]] = -np.inf, np.inf, np.nan
    products[4], products[5], products[6, [2, words - 1]] = -np.inf, 1.5, 25
    products[7, [1, 3]], products[8, :4] = (200, 300), float(jnp.finfo(dtype).min)
    labels = np.int32([0, 3, 1, 1, 2, words - 1, words, -1, 4])
    arrays = jnp.asarray(products, dtype), labels, jnp.int32(words)
    actual, expected = (
        jax.jit(functools.partial(SWEEP.alone(on(name)), squash=squash))(*arrays)
        for name in ("cuda", "reference")
    )
    for name, a, b in zip(actual._fields, actual, expected, strict=True):
        np.testing.assert_allclose(
            a, b, 2e-5, 0.05 * SUM_UNIT if name == "sum" else 1e-5, err_msg=name
        )


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("recipe", ["BF16", CURRENT])
def test_the_whole_logits_are_never_held(backend, recipe, summed):
    """There are more than 2**31 of them."""
    tokens, words = 2**20 + 5, 2**15

    def loss(x, kernel, labels):
        weights = jnp.ones(tokens) if summed else None
        return ours(backend, recipe=recipe)(x, kernel, labels, weights=weights).sum()

    shapes = ((tokens, WIDTH), BF16), ((WIDTH, words), jnp.float32), ((tokens,), jnp.int32)
    step = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
    assert step.compile().memory_analysis().temp_size_in_bytes < tokens * words / 8


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["BF16", CURRENT])
def test_a_chunk_of_more_than_2_31_logits(recipe, monkeypatch):
    """The last tokens' results are those that they have alone."""
    monkeypatch.setattr(chunks, "FEW_LOGITS", 2**40)
    (x, kernel, bias), labels, weights = operands(2**16, tokens=(2**15 + 256,))
    last, run = slice(-256, None), ours("cuda", recipe=recipe)
    weights = jnp.zeros_like(weights).at[last].set(1)
    y, (dx, *grads) = results(run, (x, kernel, bias), labels, weights, False)
    alone = results(whole, (x[last], kernel, bias), labels[last], weights[last], False)
    assert_close((y[last], (dx[last], *grads)), alone, 0.01 if recipe == "BF16" else 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_the_tokens_in_whole_blocks(seed):
    tokens, width, words = 2 ** np.random.default_rng(seed).uniform(0, (18, 13, 18))
    tokens, size = int(tokens), chunks.chunk_size(int(tokens), int(width), int(words))
    assert size % 128 == 0 and size < tokens / 4 + 128 + 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transposed": True}, "transposed=True"),
        ({"labels": np.zeros(TOKENS, np.float32)}, "Pass integers"),
        ({"weights": np.ones(3)}, "weights has shape"),
        ({"bias": np.ones(3)}, "bias has shape"),
        ({"gamma": np.ones(WIDTH)}, "Name the norm"),
        ({"norm": "rms"}, "rmsnorm"),
        ({"temperature": 0}, "above 0"),
        ({"soft_cap": -1.0}, "above 0"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"recipe": "DelayedScaling"}, "name="),
    ],
)
def test_bad_arguments(change, message):
    (x, kernel, _), labels, _ = operands(203)
    with pytest.raises(UsageError, match=message):
        te.ops.linear_cross_entropy(x, kernel, **{"labels": labels} | change)
