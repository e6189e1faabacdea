"""Off Hopper, nothing under `auto` does more work than stock, and experts do under no recipe.

These programs are only traced. What a backward kernel computes again is counted apart: one of
attention's six products, and one of a short convolution's three.
"""

import dataclasses
import functools
import importlib
from pathlib import Path

import adapted_layers
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import te_plugin as te

import losses
import post_training
import recurrences
from flops import chosen, flops_of
from helpers import ANY_SCALES, BLOCKED, CURRENT, PER_TOKEN, assert_identical, normal

BF16 = jnp.bfloat16
JOBS = "llama1b llama8b qwen_packed gemma2 olmoe dit lora speedrun hybrid deepseek video lora_int8"
GPUS = ["a100", "l40s", "b200"]


def like(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def trained(model):
    """The result, and the gradients of the parameters and of the first input."""

    def step(params, x, *rest):
        def loss(params, x):
            y = model(params, x, *rest)
            return jnp.sum(jax.tree.leaves(y)[0], dtype=jnp.float32), y

        return jax.grad(loss, (0, 1), has_aux=True)(params, x)

    return step


def assert_no_more_work(ours, stock):
    assert stock.total() and not stock["recomputed"]
    for kind in {*ours, *stock} - {"recomputed"}:
        assert ours[kind] <= 1.1 * stock[kind], f"{kind}: {ours[kind]:.3g}, not {stock[kind]:.3g}"
    assert ours["recomputed"] <= ours["batched"] / 5 + ours["convolutions"] / 3


def checked(gpu, model, *args, recipe="auto"):
    """Gives the FLOPs, and the kinds of layer that were taken."""
    stock = flops_of(trained(model), *args)
    with chosen(gpu):
        step = trained(te.swap_function(model, recipe))
        if recipe == "DelayedScaling":
            step, args = te.with_scales(step), (te.init_scales(step, *args), *args)
        assert_no_more_work(ours := flops_of(step, *args), stock)
    return ours, stock


def mixture(params, x):
    count = len(params["gate"])
    weights, picks = lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
    order, sizes = jnp.argsort(picks.ravel()), jnp.bincount(picks.ravel(), length=count)
    gate, up = (lax.ragged_dot(x[order // 2], params[name], sizes) for name in ("gate", "up"))
    rows = lax.ragged_dot(jax.nn.silu(gate) * up, params["down"], sizes)
    return (rows[jnp.argsort(order)].reshape(len(x), 2, -1) * weights[..., None]).sum(1)


def mixture_of(count, tokens=16384, width=2048, hidden=1408, dtype=BF16):
    shapes = dict.fromkeys(("gate", "up"), (count, width, hidden))
    shapes |= {"down": (count, hidden, width), "router": (width, count)}
    return {k: like(*s, dtype=dtype) for k, s in shapes.items()}, like(tokens, width, dtype=dtype)


@pytest.mark.parametrize(
    "recipe", ["auto", "BF16", CURRENT, PER_TOKEN, "DelayedScaling", *BLOCKED, ANY_SCALES]
)
@pytest.mark.parametrize(
    "gpu", ["a100", *(pytest.param(gpu, marks=pytest.mark.slow) for gpu in GPUS[1:])]
)
@pytest.mark.sampled
def test_experts_multiply_each_row_once(gpu, recipe):
    ours, stock = checked(gpu, mixture, *mixture_of(16), recipe=recipe)
    assert ours["experts"] >= stock["experts"]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("recipe", ["auto", CURRENT, "MXFP8BlockScaling"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"count": 2},
        {"count": 128, "width": 2880, "hidden": 2880},
        {"count": 8, "tokens": 1001, "width": 1000, "hidden": 300},
        {"count": 8, "dtype": jnp.float32},
        {"count": 8, "dtype": jnp.float16},
    ],
    ids=str,
)
def test_experts_of_other_sizes_and_dtypes(gpu, recipe, sizes):
    checked(gpu, mixture, *mixture_of(**sizes), recipe=recipe)


@pytest.mark.parametrize(
    ("gpu", "width", "is_taken"),
    [("l40s", 2048, False), ("l40s", 2560, True), ("b200", 2048, True), ("b200", 2064, False)],
)
def test_a_pass_for_the_tokens_scales_needs_wider_projections(gpu, width, is_taken):
    def model(params, x):
        return x + x @ params["w"]

    assert bool(taken(gpu, model, {"w": like(width, width)}, like(16384, width))) == is_taken


@pytest.mark.slow
def test_blackwell_has_the_arithmetic_of_hopper():
    def model(params, x):
        layer = jax.checkpoint(lambda x, p: (adapted_layers.block(p, x), None))
        return lax.scan(layer, x, params)[0]

    params = adapted_layers.block_params(128, 256, dtype=BF16)
    args, results = (jax.tree.map(lambda w: jnp.stack([w, -w]), params), normal(0, 2, 9, 128)), []
    for gpu in "h100", "b200":
        with te.preview(gpu):
            step = te.with_scales(trained(te.swap_function(model, PER_TOKEN)))
            results.append(jax.jit(step)({}, args[0], args[1].astype(BF16)))
    assert_identical(*results)


def attention(params, x, ids, *, width=128, **options):
    q, k, v = (x.reshape(*x.shape[:2], -1, width) * params[name] for name in "qkv")
    if options.pop("packed", False):
        options["mask"] = (ids[:, :, None] == ids[:, None])[:, None]
    if options.pop("biased", False):
        options["bias"] = params["bias"]
    if "dropout_rate" in options:
        return nn.dot_product_attention(q, k, v, dropout_rng=jax.random.key(0), **options)
    return jax.nn.dot_product_attention(q, k, v, **options)


# Each with whether it becomes flash attention.
ATTENTIONS = {
    "plain": ({}, True),
    "dropout": ({"dropout_rate": 0.1}, False),
    "wide heads": ({"width": 512}, False),
    "causal": ({"is_causal": True}, True),
    "window": ({"is_causal": True, "local_window_size": (255, 0)}, True),
    "packed": ({"is_causal": True, "packed": True}, True),
    "bias": ({"biased": True}, True),
    "wide and causal": ({"width": 512, "is_causal": True}, True),
}


def attention_args(tokens=8192):
    params = dict.fromkeys("qkv", like()) | {"bias": like(1, 1, tokens, tokens)}
    return params, like(4, tokens, 2048), like(4, tokens, dtype=jnp.int32)


def taken(gpu, model, *args, recipe="auto"):
    with te.preview(gpu):
        layers = te.explain(te.swap_function(model, recipe), *args).layers
    return {layer.kind: layer.reason for layer in layers if layer.backend != "stock"}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 2)) for i, n in enumerate(ATTENTIONS)]
)
@pytest.mark.sampled
def test_attention(gpu, name):
    options, is_flash = ATTENTIONS[name]
    model = functools.partial(attention, **options)
    checked(gpu, model, *attention_args())
    reason = taken(gpu, model, *attention_args()).get("attention", "")
    assert is_flash == (
        reason.partition(",")[0] in ("cuDNN flash attention", "tiled flash attention")
    )


def head_args(dtype=BF16):
    head = like(2048, 50257, dtype=dtype)
    rest = like(4, 1024, dtype=jnp.int32), like(4, 1024, dtype=jnp.float32)
    return {"head": head, "other": head}, like(4, 1024, 2048, dtype=dtype), *rest


def with_head(loss):
    return lambda p, x, *rest: loss(jnp.float32(x @ p["head"]), *rest)


def with_two_heads(loss):
    def model(p, x, *rest):
        other = jnp.tanh(x) @ p["other"]
        return loss(jnp.float32(x @ p["head"]), jnp.float32(other), *rest)

    return model


LOSSES = {
    **{name: with_head(loss) for name, (loss, _) in losses.FUSED.items()},
    **{name: with_two_heads(loss) for name, loss in post_training.POLICIES.items()},
    **{f"{n}, distilled": with_two_heads(x[0]) for n, x in post_training.DISTILLATIONS.items()},
}


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "name"), [(GPUS[i % 3], name) for i, name in enumerate(LOSSES)])
def test_losses(gpu, name):
    checked(gpu, LOSSES[name], *head_args())


@pytest.mark.parametrize(
    ("gpu", "recipe", "name", "dtype", "is_fused"),
    [
        ("l40s", "auto", "integer labels", BF16, True),
        ("a100", "auto", "integer labels", jnp.float16, False),
        ("b200", "auto", "preference", BF16, False),
        ("a100", "BF16", "preference", BF16, True),
        ("h100", "auto", "preference", BF16, True),
    ],
)
def test_only_hopper_or_a_named_recipe_computes_logits_twice(gpu, recipe, name, dtype, is_fused):
    assert bool(taken(gpu, LOSSES[name], *head_args(dtype), recipe=recipe)) == is_fused


def test_the_count_sees_a_fourth_gemm_and_doubled_keys():
    with pytest.raises(AssertionError, match="projections"):
        checked("a100", LOSSES["preference"], *head_args(), recipe="BF16")
    with pytest.raises(AssertionError, match="batched"):
        dropping = functools.partial(attention, dropout_rate=0.1)
        checked("a100", dropping, *attention_args(256), recipe="BF16")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("frozen", [False, True])
def test_adapters(gpu, frozen):
    def model(params, x):
        fix = lambda path, w: lax.stop_gradient(w) if frozen and path[-1].key == "base" else w  # noqa: E731
        return adapted_layers.block(jax.tree.map_with_path(fix, params), x)

    small = adapted_layers.block_params(8, 12, dtype=BF16)
    sizes = {8: 4096, 12: 14336, 4: 64}
    checked(
        gpu,
        model,
        jax.tree.map(lambda w: like(*map(sizes.get, w.shape)), small),
        like(2, 4096, 4096),
    )


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("form", [recurrences.chunked, recurrences.dual])
def test_a_recurrence_after_a_convolution(gpu, form):
    def model(params, x):
        dims, groups = ("NWC", "WIO", "NWC"), x.shape[2]
        y = lax.conv_general_dilated(x, params["taps"], (1,), [(3, 0)], None, None, dims, groups)
        q, k, v = jnp.split(jnp.float32(jax.nn.silu(y)).reshape(*x.shape[:2], -1, 128), 3, 2)
        decay, beta = -jax.nn.softplus(q[..., :1]), jax.nn.sigmoid(k[..., :1])
        return form(q, k, v, decay, beta, None, None, size=64)

    checked(gpu, model, {"taps": like(4, 1, 3072)}, like(2, 1024, 3072))


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", JOBS.split())
def test_the_jobs_at_their_full_widths(benchmarks, capsys, gpu, name):
    flax_models = benchmarks("jobs.flax_models")
    if sizes := flax_models.SIZES.get(name):
        job = flax_models.job_of(dataclasses.replace(sizes, layers=2), False)
    else:
        job = benchmarks("jobs").JOBS[name](False)
    args = jax.eval_shape(lambda *a: a, job.params, job.frozen, job.batch)
    if name == "speedrun":
        args[0]["layers"] = args[0]["layers"][:2]
    stock = flops_of(functools.partial(job.gradient, False), *args)
    with chosen(gpu), te.install("auto"):
        ours = flops_of(functools.partial(job.gradient, False), *args)
    assert " cuda " in capsys.readouterr().err
    assert_no_more_work(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_a_sampler(benchmarks, gpu):
    sampling = benchmarks("sampling")
    sizes = dataclasses.replace(sampling.SIZES["llama1b"], layers=2)
    args = jax.eval_shape(lambda: sampling._params(sizes)), like(8, dtype=jnp.int32)
    stock = flops_of(functools.partial(sampling._all_tokens, sizes), *args)
    with chosen(gpu), te.install("auto"):
        assert_no_more_work(flops_of(functools.partial(sampling._all_tokens, sizes), *args), stock)
