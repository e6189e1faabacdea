import collections
import concurrent.futures
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from omegaconf import OmegaConf

import te_plugin as te
from te_plugin.errors import UsageError
from te_plugin.recipe import RECIPES
from te_plugin.runtime.probes import posing_as

from helpers import (
    CURRENT,
    assert_close,
    assert_identical,
    cuda_calls,
    error,
    layers_of,
    normal,
    pulled_back,
    random_like,
    with_gradients,
)
from machines import like_h100

tf = te.flax
X, KEY = normal(0, 2, 8, 16), jax.random.key(0)
DELAYED = te.recipe.DelayedScaling(amax_history_len=3)
DENSE = tf.DenseGeneral(16, use_bias=False)
DENSE_PARAMS = {"kernel": normal(1, 16, 16)}


def variables_of(model, *inputs):
    """Random parameters and the state as `init` leaves it, with nothing compiled."""
    shapes = nn.unbox(jax.eval_shape(model.init, KEY, *inputs))

    def fresh(path, x):
        return np.full(x.shape, path[-1].key.endswith("_scale"), x.dtype)

    return {
        **jax.tree.map_with_path(fresh, shapes),
        "params": random_like(1, shapes["params"], 0.3),
    }


def recipes_of(fn, *args):
    return {path: layer.recipe for path, layer in layers_of(fn, *args).items()}


def test_autocast_and_swap_give_the_same_and_both_are_near_float32(backend):
    model = tf.LayerNormMLP(32, use_bias=True, activations=("silu", "linear"))
    config = OmegaConf.create({"recipe": CURRENT, "backend": backend})
    variables = variables_of(model, X)

    def cast(variables, x):
        with te.autocast(True, config):
            return model.apply(variables, x)

    # The backward pass is traced after the autocast has closed.
    actual = with_gradients(cast, variables, X)
    assert_identical(actual, with_gradients(te.swap(model, config).apply, variables, X))
    exact = with_gradients(model.apply, variables, X)
    assert_close(actual, exact, 0.16)
    assert error(actual[1][1], exact[1][1]) > 0.02


@pytest.mark.parametrize(
    ("options", "activation", "casts", "gemms"),
    [
        ({"use_bias": True}, "gelu", 12, 12),
        (
            {"use_bias": True, "num_gqa_groups": 2, "mlp_activations": ("silu", "linear")}
            | {"layernorm_type": "rmsnorm", "zero_centered_gamma": True},
            "gated silu",
            15,
            18,
        ),
    ],
)
def test_a_layer_is_fused_whole(options, activation, casts, gemms):
    quiet = {"hidden_dropout": 0, "attention_dropout": 0, "enable_relative_embedding": False}
    model, x = (
        tf.TransformerLayer(64, 128, 4, **quiet, **options),
        jnp.zeros((2, 8, 64), "bfloat16"),
    )
    with posing_as(like_h100(cudnn_version=None)), te.autocast(True):
        variables = variables_of(model, x)
        layers = layers_of(model.apply, variables, x)
        calls = collections.Counter(cuda_calls(pulled_back(model.apply), variables, x))
    assert {layer.backend for layer in layers.values() if layer.kind != "attention"} == {"cuda"}
    assert {"mlp", activation, "mlp/wi_kernel"} == set(layers["mlp/wo_kernel"].fused_with)
    for path in ("attention/out", "mlp/wo_kernel"):
        assert "bias and residual in the GEMM" in layers[path].reason
    assert (calls["te_cast"], calls["te_gemm"], calls["te_norm_backward"]) == (casts, gemms, 2)
    assert "te_activation" not in calls


class Pair(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.jit(tf.DenseGeneral)(16, enable_low_rank_adaptation=True, name="outer")(x)
        with te.fp8_autocast(enabled=False):
            x = tf.DenseGeneral(16, name="exempt")(x)
        with te.autocast(True, "BF16"):
            x = tf.DenseGeneral(16, name="inner")(x)
        return nn.Dense(16, name="stock")(x)


def test_contexts_nest_keep_to_their_thread_and_never_get_a_stale_trace():
    variables, apply = variables_of(Pair(), X), jax.jit(Pair().apply)
    adapters = {"outer/lora_a_kernel": "none", "outer/lora_b_kernel": "none", "inner": "BF16"}
    assert recipes_of(apply, variables, X) == {"inner": "BF16"}
    for recipe in (DELAYED, te.recipe.Float8CurrentScaling()):
        with te.autocast(True, recipe), concurrent.futures.ThreadPoolExecutor() as elsewhere:
            assert recipes_of(apply, variables, X) == {"outer": recipe.name, **adapters}
            assert elsewhere.submit(recipes_of, apply, variables, X).result() == {"inner": "BF16"}
    assert recipes_of(apply, variables, X) == {"inner": "BF16"}
    swapped = recipes_of(te.swap(Pair(), CURRENT).apply, variables, X)
    assert {swapped[name] for name in ("outer", "exempt", "inner", "stock")} == {CURRENT}


def test_every_recipe_serves():
    for name in set(RECIPES) - {"auto"}:
        with te.autocast(True, name):
            variables = variables_of(DENSE, X)
            assert recipes_of(jax.grad(lambda v: DENSE.apply(v, X).sum()), variables) == {"": name}
            assert ("fp8_metas" in variables) == te.recipe.from_name(name).stateful


def test_rules_choose_the_layers_that_get_state():
    model, rules = tf.LayerNormMLP(32), [{"match": "wo_kernel", "recipe": "DelayedScaling"}]
    with te.autocast(True, {"recipe": CURRENT, "rules": rules}):
        variables = variables_of(model, X)
        found = recipes_of(model.apply, variables, X)
        with pytest.raises(UsageError, match="matches no layer"):
            DENSE.apply({"params": DENSE_PARAMS}, X)
    assert (found["wi_kernel"], found["wo_kernel"]) == (CURRENT, "DelayedScaling")
    scales = {name for name in variables["fp8_metas"] if name.endswith("_scale")}
    assert scales == {"x_1_scale", "kernel_1_scale", "grad_0_scale"}


def peaking_at(amax):
    x = np.asarray(X)
    return x / np.abs(x).max() * np.float32(amax)


@pytest.mark.parametrize("checked", [True, False])
def test_the_gradient_of_fp8_metas_is_the_state_that_with_scales_would_keep(backend, checked):
    recipe = dataclasses.replace(DELAYED, checked=checked)
    with te.autocast(True, {"recipe": recipe, "backend": backend}):
        state, params = jax.jit(DENSE.init)(KEY, X)["fp8_metas"], {"params": DENSE_PARAMS}
        step = jax.jit(pulled_back(DENSE.apply))
        with pytest.raises(UsageError, match="te.with_scales"):
            step(params, X)
        scales, scaled, used = te.init_scales(step, params, X), jax.jit(te.with_scales(step)), []
        for amax in (2, 8, 1, 1, 1, 0):
            y, (grads, dx) = step({**params, "fp8_metas": state}, peaking_at(amax))
            expected, scales = scaled(scales, params, peaking_at(amax))
            state = grads.pop("fp8_metas")
            assert_identical((y, (grads, dx)), expected)
            used.append(state["x_scale"].item())
        forward = jax.jit(DENSE.apply)({**params, "fp8_metas": state}, peaking_at(100))
    assert used == [224, 56, 56, 56, 448, 448]
    for ours, operand in (("x", "input"), ("kernel", "kernel"), ("grad", "grad")):
        kept = scales["default"]["."][operand]
        assert_identical(state[f"{ours}_amax_history"], kept["amax_history"])
        assert state[f"{ours}_scale"].item() == kept["scale"].item()
    # A forward call uses the stored scale too, which unless it is checked clips this input at 1.
    seen = peaking_at(100) if checked else peaking_at(100).clip(-1, 1)
    assert error(forward, seen @ np.asarray(DENSE_PARAMS["kernel"])) < 0.05


class Recomputed(tf.LayerNormMLP):
    def __call__(self, x):
        return nn.remat(tf.LayerNormMLP.__call__)(self, x)


@pytest.mark.parametrize("layer", [tf.LayerNormMLP, Recomputed])
def test_what_the_backward_pass_casts_again_has_this_steps_scale_and_is_recorded_once(layer):
    model = layer(32, return_layernorm_output=False)
    with te.autocast(True, DELAYED):
        variables = variables_of(model, X)
        state, params = variables["fp8_metas"], {"params": variables["params"]}
        step = jax.jit(pulled_back(model.apply))
        scales, scaled = te.init_scales(step, params, X), jax.jit(te.with_scales(step))
        for seed in range(4):
            x = normal(seed, *X.shape) ** (1 + seed % 3)
            y, (grads, dx) = step({**params, "fp8_metas": state}, x)
            expected, scales = scaled(scales, params, x)
            state = grads.pop("fp8_metas")
            assert_close((y, (grads, dx)), expected, 1e-5)
            for ours, weight in (("x_0", "wi_kernel"), ("x_1", "wo_kernel")):
                kept = scales["default"][weight]["input"]["amax_history"]
                np.testing.assert_allclose(state[f"{ours}_amax_history"][1:], kept[1:], 1e-5)


def test_states_that_jax_has_summed_do_not_saturate_the_casts():
    x = np.stack([peaking_at(2)] * 8)
    with te.autocast(True, DELAYED):
        variables = {**variables_of(DENSE, X), "params": DENSE_PARAMS}
        step = jax.jit(pulled_back(jax.vmap(DENSE.apply, (None, 0))))
        results = []
        for _ in range(3):
            y, (grads, dx) = step(variables, x)
            variables["fp8_metas"] = grads["fp8_metas"]
            results.append((y, grads["params"], dx))
    assert variables["fp8_metas"]["x_scale"].item() == 8 * 224
    assert_close(results[2], results[0], 0.1)


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        def body(_, x):
            return nn.remat(tf.DenseGeneral)(16, name="dense")(x) * 10, None

        axes, naming = {"params": 0, "fp8_metas": 0}, {nn.PARTITION_NAME: "layers"}
        scan = nn.scan(body, axes, split_rngs={"params": True}, length=2, metadata_params=naming)
        return scan(self, x)[0]


def test_scanned_and_rematerialized_layers_each_keep_their_state():
    with te.autocast(True, DELAYED):
        variables = variables_of(Stack(), X)
        y, (grads, dx) = with_gradients(Stack().apply, variables, peaking_at(2))
    first, second = np.asarray(grads.pop("fp8_metas")["dense"]["x_amax_history"])
    assert first.tolist() == [0, 0, 2] and second[1] == 0 and second[2] > 10
    exact = with_gradients(Stack().apply, {"params": variables["params"]}, peaking_at(2))
    assert_close((y, (grads, dx)), exact, 0.12)


def test_a_cache_is_written_under_delayed_scaling():
    model, x = tf.MultiHeadAttention(4, 4, input_layernorm=False), np.asarray(X)[:, :1]

    def step(variables):
        return model.apply(variables, x, x, decode=True, mutable="cache")

    with te.autocast(True, DELAYED):
        shapes = nn.unbox(jax.eval_shape(lambda: model.init(KEY, X, X, decode=True)))
        variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        variables["params"] = random_like(1, shapes["params"])
        (y, _), changed = jax.jit(step)(variables)
    params, cache = jax.tree.map(np.asarray, (variables["params"], changed["cache"]))
    assert cache["cache_index"] == 1 and not cache["cached_key"][:, 1:].any()
    assert 0.01 < error(y, x @ params["qkv"]["kernel"][:, 2] @ params["out"]["kernel"]) < 0.1


def test_a_dot_general_class_quantizes_a_stock_layer():
    model = nn.Dense(16, dot_general_cls=tf.make_dot_general_cls(DELAYED))
    variables = variables_of(model, X)
    y, (grads, dx) = with_gradients(model.apply, variables, peaking_at(2))
    state = grads.pop("_overwrite_with_gradient")["TEWrapper_dot_general_0"]
    assert state["x_scale"].item() == 224 and state["grad_amax_history"][-1] > 0
    exact = with_gradients(nn.Dense(16).apply, {"params": variables["params"]}, peaking_at(2))
    assert_close((y, (grads, dx)), exact, 0.1)
    assert error(dx, exact[1][1]) > 0.02

    following = nn.Dense(16, dot_general_cls=tf.make_dot_general_cls(None))
    assert not recipes_of(following.apply, variables, X)
    with te.autocast(True, CURRENT):
        assert recipes_of(following.apply, variables, X) == {"TEWrapper_dot_general_0": CURRENT}


def test_checkpoint_names():
    def names(model):
        program = str(jax.make_jaxpr(model.apply)(variables_of(model, X), X))
        return {name for name in ("ffn1", "ffn2", "mine") if f"name={name}]" in program}

    assert names(tf.LayerNormMLP(8)) == {"ffn1", "ffn2"}
    with te.autocast(True, CURRENT):
        assert names(tf.LayerNormMLP(8, ffn1_ckpt_name="mine")) == {"mine"}


def test_bad_input_names_its_repair():
    for arguments, message in [
        ((DELAYED,), "enabled=True, recipe="),
        ((True, "Delayed"), "Did you mean 'DelayedScaling'"),
        ((True, None, {"dp": "data"}), "te.MeshResource"),
    ]:
        with pytest.raises(UsageError, match=message), te.autocast(*arguments):
            pass
    with te.autocast(True, DELAYED):
        variables = variables_of(DENSE, X)
    with te.autocast(True), pytest.raises(UsageError, match=r"float32\[3\].*float32\[1024\]"):
        DENSE.apply(variables, X)


def test_one_traced_layer_that_is_differentiated_in_two_ways():
    layer, x = te.flax.LayerNormMLP(32, return_layernorm_output=False), normal(0, 2, 8, 16)

    def gradient(jit):
        apply = jit(lambda variables, x: layer.apply(variables, x, deterministic=True)[0])
        loss = lambda p, x: apply({**variables, "params": p}, apply(variables, x)).var()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(variables["params"], x)

    with te.autocast(True):
        variables = layer.init(jax.random.key(0), x, deterministic=True)
        assert_close(gradient(jax.jit), gradient(lambda fn: fn), 0.02)
