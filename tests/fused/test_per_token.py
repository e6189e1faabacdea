"""Whole layers under the arithmetic of `auto`, and under delayed scales that have gone stale."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax._src.interpreters.partial_eval import dce_jaxpr

import te_plugin as te
from te_plugin.ops.matmul.reference import matmul
from te_plugin.passes import policy
from te_plugin.runtime import probes
from te_plugin.runtime.probes import posing_as

from eight_devices import collectives, needs_eight, partitioned
from helpers import (
    CURRENT,
    PER_TOKEN,
    assert_close,
    assert_identical,
    cuda_equations,
    error,
    layers_of,
    normal,
    pulled_back,
)
from machines import H100

BF16, WIDTH = jnp.bfloat16, 160
FAST = te.recipe.DelayedScaling(accumulation="fast")


def rms(x):
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def gated(p, x):
    h = rms(x)
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


def biased(p, x):
    return jax.nn.gelu(x @ p["up"] + p["bias"]) @ p["down"]


def stored_transposed(p, x):
    return jnp.square(jax.nn.relu(x @ p["down"].T)) @ p["up"].T


def experts(p, x):
    tokens = x.reshape(-1, WIDTH)
    chosen = np.random.default_rng(0).integers(0, 2, (len(tokens), 2))
    stacks = (jnp.stack([p[name], p[name][::-1]]) for name in ("gate", "up", "down"))
    y = te.ops.moe(tokens, chosen, jnp.ones(chosen.shape), *stacks, recipe=p["recipe"])
    return y.reshape(x.shape)


def arguments(tokens=208, hidden=352):
    shapes = {"gate": (WIDTH, hidden), "up": (WIDTH, hidden), "down": (hidden, WIDTH)}
    shapes["bias"] = (hidden,)
    params = {k: normal(i, *s, dtype=BF16, scale=0.1) for i, (k, s) in enumerate(shapes.items())}
    return params, normal(9, 2, tokens, WIDTH, dtype=BF16)


def under(recipe, layer):
    if layer is experts:
        return lambda p, x: experts({**p, "recipe": recipe}, x)
    return te.swap_function(layer, recipe)


def used(results):
    y, (dparams, dx) = results
    return y, dx, {name: grad for name, grad in dparams.items() if grad.any()}


@pytest.mark.parametrize(
    ("layer", "tokens", "hidden"),
    [
        (gated, 208, 352),
        (gated, 207, 341),
        (biased, 577, 200),
        (biased, 200, 352),
        (stored_transposed, 9, 341),
        (experts, 207, 352),
    ],
)
def test_values_and_gradients_follow_stocks(flash, layer, tokens, hidden):
    args = arguments(tokens, hidden)
    ours, stock = (jax.jit(pulled_back(under(r, layer)))(*args) for r in (PER_TOKEN, "BF16"))
    assert_close(used(ours), used(stock), 0.085)


@pytest.mark.parametrize("layer", [gated, biased, experts])
def test_a_token_depends_on_no_other(flash, layer):
    params, x = arguments()
    others = x.at[1].multiply(2 ** jnp.linspace(-20, 20, 208, dtype=BF16)[:, None])
    run = jax.jit(under(PER_TOKEN, layer))
    assert_identical(run(params, others.at[1, 5].set(jnp.nan))[0], run(params, x)[0])


def assert_as_good_as_current_scaling(ours, step_of, *args):
    """A spike saturates the activation, and FP8's noise then flips some of its slopes."""
    others = (jax.jit(step_of(recipe))(*args) for recipe in (CURRENT, "none"))
    for got, current, stock in zip(*map(jax.tree.leaves, (ours, *others)), strict=True):
        assert not stock.any() or error(got, stock) < 1.25 * error(current, stock) < 0.4


@pytest.mark.parametrize("recipe", [PER_TOKEN, FAST], ids=["auto", "delayed"])
@pytest.mark.parametrize("layer", [gated, biased])
def test_a_spike_spoils_neither_its_step_nor_the_next(flash, layer, recipe):
    """It hits a piece of the input and of the cotangent that no sample holds."""
    params, x = arguments()

    @functools.cache
    def step_of(recipe):
        model = under(recipe, layer)
        return lambda params, x, dy: jax.vjp(model, params, x)[1](dy)

    step, weights = step_of(recipe), normal(5, *x.shape, dtype=BF16)
    scales, scaled = te.init_scales(step, params, x, weights), jax.jit(te.with_scales(step))
    for size in (1, 1, 1000, 1):
        batch = [y.at[0, 100:108, 130:].multiply(size) for y in (x, weights)]
        ours, scales = scaled(scales, params, *batch)
        assert_as_good_as_current_scaling(ours, step_of, params, *batch)


def test_nvidias_arithmetic_clips_a_spike():
    params, x = arguments()
    step = under(te.recipe.DelayedScaling(checked=False), biased)
    scaled = jax.jit(te.with_scales(step))
    _, scales = scaled(te.init_scales(step, params, x), params, x)
    assert error(scaled(scales, params, 1000 * x)[0], biased(params, 1000 * x)) > 0.9


def test_a_users_gemm_is_given_one_scale_for_each_operand(registries):
    def gemm(lhs, rhs, bias, addend, *, out_dtype, fast_accumulation):
        assert lhs.scale_inv.shape == rhs.scale_inv.shape == ()
        return matmul(lhs, rhs, bias, addend, out_dtype=out_dtype, fast_accumulation=False)

    te.register_backend("gemm", "mine", gemm)
    own, plain = (
        jax.jit(pulled_back(under({"recipe": PER_TOKEN, "backend": name}, biased)))(*arguments())
        for name in ("mine", "reference")
    )
    assert_close(used(own), used(plain), 0.02)


def operations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from operations(inner)


@pytest.mark.parametrize("recipe", [PER_TOKEN, FAST], ids=["auto", "delayed"])
@pytest.mark.parametrize(("tokens", "hidden"), [(2047, 352), (1000, 341)])
def test_no_activation_is_padded_or_read_only_to_measure_it(recipe, tokens, hidden):
    with probes.posing_as(H100), mock.patch.object(jax, "device_count", lambda: 1):
        step, args = pulled_back(under(recipe, gated)), arguments(tokens, hidden)
        scaled, args = te.with_scales(step), (te.init_scales(step, *args), *args)
        program = dce_jaxpr(jax.make_jaxpr(scaled)(*args).jaxpr, True)[0]
        kernels = cuda_equations(scaled, *args)
    copies = [eqn for eqn in operations(program) if eqn.primitive.name in ("pad", "slice")]
    assert all(eqn.outvars[0].aval.size < 2 * tokens * WIDTH for eqn in copies)
    targets = [each.params["target_name"] for each in kernels]
    assert targets.count("te_activated_gemm") == 2
    for target, each in zip(targets, kernels, strict=True):
        buffers = dict(each.params["attributes"]).get("buffers", "")
        assert target not in ("te_cast", "te_activated_gemm") or (
            "seen" in buffers or "overflowed" in buffers
        )


LAYOUTS = {
    "data": ({"gate": P(), "up": P(), "down": P()}, P("a", "b")),
    "tensor": ({"gate": P("a", "b"), "up": P("a", "b"), "down": P("b", "a")}, P("a")),
    "width": ({"gate": P("b"), "up": P("b"), "down": P(None, "b")}, P("a", None, "b")),
}


def placed(layout, hidden=384):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    of_params, of_x = LAYOUTS[layout]
    specs = {**of_params, "bias": P()}, of_x
    shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    return mesh, jax.device_put(arguments(hidden=hidden), shardings)


@needs_eight
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mesh_gives_what_one_device_does(layout):
    mesh, args = placed(layout)
    with te.preview("h100"):
        step = jax.jit(pulled_back(under(PER_TOKEN, gated)))
        alone = step(*arguments(hidden=384))
        with jax.set_mesh(mesh):
            assert_close(used(step(*args)), used(alone), 0.02)


@needs_eight
def test_shards_judge_a_stale_scale_together():
    mesh, (params, x) = placed("tensor")
    spiked = x.at[1, 200:].multiply(1000)
    with te.preview("h100"), jax.set_mesh(mesh):
        step = pulled_back(under(FAST, biased))
        scaled = jax.jit(te.with_scales(step))
        _, scales = scaled(te.init_scales(step, params, x), params, x)
        ours = scaled(scales, params, spiked)[0]
        assert_as_good_as_current_scaling(
            ours, lambda recipe: pulled_back(under(recipe, biased)), params, spiked
        )


@needs_eight
@pytest.mark.parametrize("recipe", [PER_TOKEN, FAST], ids=["auto", "delayed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernels_are_split_over_a_mesh(layout, recipe, tmp_path):
    mesh, args = placed(layout)
    with probes.posing_as(H100), jax.set_mesh(mesh):
        step = pulled_back(under(recipe, gated))
        scaled, scales = jax.jit(te.with_scales(step)), te.init_scales(step, *args)
        _, text = partitioned(scaled, scales, *args, folder=tmp_path)
    assert "te_activated_gemm" in text
    assert layout != "data" or {each.kind for each in collectives(text)} == {"all-reduce"}


@pytest.fixture
def no_limits(monkeypatch):
    monkeypatch.setattr(policy, "too_small", lambda *_: None)
    monkeypatch.setattr(policy, "too_small_for_a_head", lambda *_: None)


def language_loss(p, x, labels):
    logits = (x @ p["table"].T.astype(BF16)).astype(jnp.float32) + p["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def head_arguments(words=2051):
    """The last words are about a million times rarer than the first, and are never a label."""
    params = {"table": normal(0, words, WIDTH, scale=0.05), "bias": jnp.linspace(0, -14, words)}
    labels = np.random.default_rng(0).integers(0, 300, (2, 300))
    return params, normal(1, 2, 300, WIDTH, dtype=BF16), labels


def test_auto_quantizes_a_heads_gradients_and_not_its_logits(flash, no_limits):
    args = head_arguments()
    (loss, grads), (plain_loss, plain) = (
        jax.jit(jax.value_and_grad(te.swap_function(language_loss, config), (0, 1)))(*args)
        for config in ("auto", "BF16")
    )
    assert_identical(loss, plain_loss)
    assert 0.01 < error(grads[1], plain[1]) < 0.05
    assert 0.01 < error(grads[0]["table"], plain[0]["table"]) < 0.05
    # Each rare word by itself.
    ours, theirs = (np.float64(each[0]["table"][-200:]) for each in (grads, plain))
    assert (np.linalg.norm(ours - theirs, axis=1) < 0.1 * np.linalg.norm(theirs, axis=1)).all()


@pytest.mark.parametrize("config", ["auto", {"rules": [{"match": "table", "recipe": PER_TOKEN}]}])
def test_a_heads_backward_sums_are_split_however_short(config, no_limits):
    step = jax.grad(te.swap_function(language_loss, config), (0, 1))
    with posing_as(H100):
        calls = [eqn.params for eqn in cuda_equations(step, *head_arguments())]
    fast = [
        dict(call["attributes"])["fast_accumulation"]
        for call in calls
        if call["target_name"] == "te_gemm"
    ]
    # Each sweep has both backward GEMMs, and under the rule a fast one for the logits.
    assert fast and fast.count(True) == (0 if config == "auto" else len(fast) // 3)


def test_the_report_says_so_and_a_rule_keeps_a_head_plain(no_limits):
    def rows(config):
        with te.preview("h100"):
            return layers_of(te.swap_function(language_loss, config), *head_arguments())

    head, loss = (rows("auto")[path] for path in ("table", "table/loss"))
    assert (head.recipe, loss.recipe) == ("none", "Float8CurrentScaling")
    assert "backward GEMMs" in head.reason and "only gradients" in loss.reason
    kept = rows({"recipe": "auto", "rules": [{"match": "table", "recipe": "BF16"}]})
    assert kept["table/loss"].recipe == "BF16"
