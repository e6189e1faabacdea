"""te.flax beside NVIDIA's Transformer Engine, on the same weights. Without that, it skips."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import te_plugin as te

from helpers import error, normal, pulled_back, random_like

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

BATCH, TOKENS, WIDTH, HEADS = 2, 128, 256, 4
# Two bfloat16 programs that round in different places.
BF16_TOLERANCE = 0.02
DELAYED, CURRENT = "DelayedScaling", "Float8CurrentScaling"


@pytest.fixture
def nvidia():
    return pytest.importorskip("transformer_engine.jax")


def x(seed=0, shape=(BATCH, TOKENS, WIDTH)):
    return normal(seed, *shape, dtype=jnp.bfloat16)


def qkv(groups=HEADS):
    return [x(i, (BATCH, TOKENS, heads, 64)) for i, heads in enumerate((HEADS, groups, groups))]


def padding(query_lengths=(TOKENS, TOKENS)):
    """NVIDIA's fused attention reads only the lengths from a mask."""
    queries, keys = (np.arange(TOKENS) >= np.c_[list(n)] for n in (query_lengths, (TOKENS, 80)))
    return jnp.asarray((queries[:, :, None] | keys[:, None, :])[:, None])


def module(name, *fields, inputs=lambda: [x()], call=lambda f, *xs: f(*xs), **options):
    """A layer of either library, its differentiable inputs, and how it is called on them."""

    def build(library):
        cls = getattr(library.flax, name, None) or getattr(library.flax.module, name)
        # Enum members are named by their values, as each library has its own classes.
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        enums = {k: type(defaults[k])(options[k]) for k in _ENUMS if k in options}
        return cls(*fields, **{**options, **enums})

    return build, inputs, call


_ENUMS = ("layer_type", "softmax_fusion_type")


def attention(groups=HEADS, inputs=None, **options):
    return module(
        "DotProductAttention", 64, HEADS, groups, inputs=inputs or (lambda: qkv(groups)), **options
    )


def layer(**options):
    quiet = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "enable_relative_embedding": False}
    return module("TransformerLayer", WIDTH, 512, HEADS, **{**quiet, **options})


def dot_general(library):
    return nn.Dense(
        128, dtype=jnp.bfloat16, dot_general_cls=library.flax.make_dot_general_cls(None)
    )


LORA = {"low_rank_adaptation_dim": 16, "low_rank_adaptation_alpha": 8.0}
SCORES = (BATCH, HEADS, TOKENS, TOKENS)
UNQUANTIZED = {
    "softmax": module(
        "Softmax",
        0.5,
        softmax_fusion_type="scaled_masked",
        inputs=lambda: [x(0, SCORES), x(1, SCORES)],
        call=lambda f, scores, bias: f(scores, padding().astype(jnp.uint8), bias),
    ),
    "layernorm": module("LayerNorm", zero_centered_gamma=True),
    "rmsnorm": module("LayerNorm", layernorm_type="rmsnorm"),
    "relative": module(
        "RelativePositionBiases", 32, 128, HEADS,
        inputs=list, call=lambda f: (f(300, 200), f(150, 260, False)),
    ),
    "attention, grouped, window": attention(2, window_size=(31, 0)),
    "attention, padded": attention(
        attn_mask_type="padding_causal", call=lambda f, *xs: f(*xs, padding((TOKENS, 80)))
    ),
    "attention, two-sided window": attention(attn_mask_type="no_mask", window_size=(20, 9)),
    "attention, bottom right": attention(
        attn_mask_type="causal_bottom_right", call=lambda f, q, k, v: f(q[:, :64], k, v)
    ),
    "attention, off by one": attention(softmax_type="off_by_one"),
    "attention, learnable sink": attention(softmax_type="learnable"),
    "attention, bias before the scale": attention(
        attn_bias_type="pre_scale_bias",
        inputs=lambda: [*qkv(), x(3, (1, *SCORES[1:]))],
        call=lambda f, q, k, v, bias: f(q, k, v, None, bias),
    ),
    "mlp, linear first": module("LayerNormMLP", 512, activations=("linear", "quick_gelu")),
    "mlp, clamped": module("LayerNormMLP", 512, activations=("clamped_silu", "clamped_linear")),
    "layer, adapted": layer(low_rank_adaptation_scope="exclude_mlp", **LORA),
    "layer, norms after": layer(
        output_layernorm=True, apply_residual_connection_post_layernorm=True, fuse_qkv_params=False,
        transpose_batch_sequence=True, inputs=lambda: [x(0, (TOKENS, BATCH, WIDTH))],
    ),
}  # fmt: skip
QUANTIZED = {
    "dense": module("DenseGeneral", (2, 128), enable_low_rank_adaptation=True, **LORA),
    "dot_general": (dot_general, lambda: [x()], lambda f, x: f(x)),
    "norm and dense": module(
        "LayerNormDenseGeneral", 128, use_bias=True, depth_scaling=2.0, return_layernorm_output=True
    ),
    "mlp": module("LayerNormMLP", 512, use_bias=True),
    "multi-head": module(
        "MultiHeadAttention", 64, HEADS, enable_rotary_pos_emb=True, scale_attn_logits=True,
        scaled_query_init=False, call=lambda f, x: f(x, x),
    ),
    "encoder": layer(use_bias=True, enable_relative_embedding=True, self_attn_mask_type="no_mask"),
    "decoder": layer(
        layer_type="decoder", enable_relative_embedding=True, inputs=lambda: [x(0), x(1)],
        call=lambda f, x, encoded: f(x, encoded, None, padding()),
    ),
    "gated, rotary, grouped": layer(
        num_gqa_groups=2, layernorm_type="rmsnorm", mlp_activations=("silu", "linear"),
        enable_rotary_pos_emb=True, rotary_pos_emb_group_method="alternate",
    ),
}  # fmt: skip
CASES = UNQUANTIZED | QUANTIZED


class Side:
    """One library's layer under one recipe."""

    def __init__(self, library, case, recipe, dtype=jnp.bfloat16):
        build, inputs, call = CASES[case]
        self.inputs, self.layer = [x.astype(dtype) for x in inputs()], build(library)
        self.method = lambda layer, *inputs: call(layer, *inputs)
        self.step = jax.jit(pulled_back(functools.partial(self.layer.apply, method=self.method)))
        recipes = (
            library.recipe
            if library is te
            else pytest.importorskip("transformer_engine.common.recipe")
        )
        chosen = recipe and getattr(recipes, recipe)()
        self.casting = functools.partial(
            library.autocast, bool(recipe), chosen, library.MeshResource()
        )

    def init(self):
        with self.casting():
            init = functools.partial(self.layer.init, method=self.method)
            return jax.jit(init)(jax.random.key(0), *self.inputs)

    def run(self, variables, steps=1):
        """The last step's output and gradients, and the state after it."""
        with self.casting():
            for _ in range(steps):
                output, (grads, *input_grads) = self.step(variables, *self.inputs)
                state = {name: grads[name] for name in variables if name != "params"}
                variables = {**variables, **state}
        return {"output": output, "inputs": input_grads, "params": grads.get("params")}, state


def described(variables):
    """Paths, shapes and dtypes, and the logical axes of each box."""
    boxes = jax.tree.leaves_with_path(variables, lambda node: isinstance(node, nn.Partitioned))
    return {
        jax.tree_util.keystr(path): (
            getattr(box, "names", None),
            nn.unbox(box).shape,
            nn.unbox(box).dtype,
        )
        for path, box in boxes
    }


def errors(actual, desired):
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(desired), strict=True)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): error(a, b)
        for (path, a), b in pairs
    }


def same_variables(ours, theirs):
    """NVIDIA's variables, with no bias at zero and no scale at one, if ours are like them."""
    mine, variables = ours.init(), theirs.init()
    assert described(mine) == described(variables)
    for a, b in zip(jax.tree.leaves(mine), jax.tree.leaves(variables), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        np.testing.assert_allclose(np.sqrt(np.mean(a**2)), np.sqrt(np.mean(b**2)), rtol=0.2)
    if "params" not in variables:
        return variables
    params = variables["params"]
    noisy = jax.tree.map(
        lambda a, b: np.asarray(a) + np.asarray(b), params, random_like(7, params, 0.02)
    )
    return {**variables, "params": noisy}


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT])
@pytest.mark.parametrize("case", QUANTIZED)
def test_fp8_agrees_within_quantization_noise(nvidia, case, recipe):
    ours, theirs = (Side(library, case, recipe) for library in (te, nvidia))
    variables = same_variables(ours, theirs)
    # NVIDIA's first step casts with a scale of 1, and ours does not. Both go on from its state.
    variables = {**variables, **theirs.run(variables, steps=2)[1]}
    (actual, state), (desired, their_state) = ours.run(variables), theirs.run(variables)
    exact, _ = Side(te, case, None, jnp.float32).run({"params": variables["params"]})
    apart = errors(actual, desired)
    own, noise = (errors(result, exact) for result in (actual, desired))
    print(case, recipe, *(f"\n{k}: {apart[k]:.4f} {own[k]:.4f} {noise[k]:.4f}" for k in apart))
    assert 0.01 < max(own.values()) < 0.2
    for path in apart:
        # Two independent roundings of one value differ by the root of 2 times what each errs by.
        assert apart[path] <= 1.5 * noise[path] + BF16_TOLERANCE / 2, path
        assert own[path] <= 1.25 * noise[path] + BF16_TOLERANCE / 2, path
    assert bool(state) == (recipe == DELAYED)
    # An amax is one element, which may have been rounded a step of E5M2 apart on its way.
    drift = errors(state, their_state)
    print("state", max(drift.values(), default=0))
    assert all(value < 0.25 for value in drift.values()), drift


@pytest.mark.parametrize("case", CASES)
def test_bfloat16_agrees(nvidia, case):
    ours, theirs = (Side(library, case, None) for library in (te, nvidia))
    variables = same_variables(ours, theirs)
    (actual, _), (desired, _) = ours.run(variables), theirs.run(variables)
    if case == "attention, learnable sink":
        # NVIDIA's gradient of the offset is itself 0.034 from float32's, so judge ours by that.
        desired["params"] = Side(te, case, None, jnp.float32).run(variables)[0]["params"]
    apart = errors(actual, desired)
    print(case, *(f"\n{path}: {value:.4f}" for path, value in apart.items()))
    assert max(apart.values()) <= BF16_TOLERANCE


def test_the_arguments_have_the_same_names_order_and_defaults(nvidia):
    def arguments(fn):
        found = inspect.signature(fn).parameters.values()
        plain = [(p.name, p.kind, getattr(p.default, "name", p.default)) for p in found]
        return [
            (name, kind, callable(default) or default)
            for name, kind, default in plain
            if name[0] != "_"
        ]

    for name in set(te.flax.__all__) - {"Softmax", "TransformerLayerType"}:
        ours, theirs = getattr(te.flax, name), getattr(nvidia.flax, name)
        assert arguments(ours) == arguments(theirs), name
        if isinstance(ours, type):
            assert arguments(ours.__call__) == arguments(theirs.__call__), name
    for name in ("autocast", "fp8_autocast", "MeshResource"):
        assert arguments(getattr(te, name)) == arguments(getattr(nvidia, name)), name
