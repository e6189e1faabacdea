"""Each pattern is compared with the same model run on lone `te.ops.dense` calls, and with stock."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax import lax

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from helpers import (
    CURRENT,
    assert_close,
    cuda_calls,
    layers_of,
    normal,
    pulled_back,
    with_gradients,
)
from machines import H100

WIDTH = 32
X = normal(0, 2, 12, WIDTH)
# In float32 a fused and an unfused value differ in the last place, which flips a rare rounding.
FUSED_TOLERANCE = {"float32": 0.01, "bfloat16": 0.13}
SPLIT = te.recipe.Float8CurrentScaling(accumulation="split")


class Layers:
    """Makes each parameter on first use. `matmul` is stock, or what swapping should equal."""

    def __init__(self, params, matmul=lambda x, w: x @ w.astype(x.dtype)):
        self.params, self.matmul = params, matmul

    def get(self, name, leaf, *shape, scale, offset=0.0):
        own = self.params.setdefault(name, {})
        if leaf not in own:
            with jax.ensure_compile_time_eval():
                own[leaf] = normal(len(self.params) * 3 + len(own), *shape, scale=scale) + offset
        return own[leaf]

    def dense(self, name, x, width=WIDTH, bias=True):
        y = self.matmul(x, self.get(name, "kernel", x.shape[-1], width, scale=x.shape[-1] ** -0.5))
        return y + self.get(name, "bias", width, scale=0.2).astype(y.dtype) if bias else y

    def norm(self, name, x, cls=nn.LayerNorm, **options):
        module, params = cls(dtype=x.dtype, **options), {}
        if module.use_scale:
            params["scale"] = self.scale(name)
        if getattr(module, "use_bias", False):
            params["bias"] = self.get(name, "bias", WIDTH, scale=0.2)
        return module.apply({"params": params}, x)

    def scale(self, name):
        return self.get(name, "scale", WIDTH, scale=0.2, offset=1.0)


def prepare(model, backend="auto", x=X):
    params = {}
    jax.eval_shape(lambda x: model(Layers(params), x), x)
    config = {"recipe": SPLIT, "backend": backend}
    return params, te.swap_function(lambda params, x: model(Layers(params), x), config)


def check(model, backend, dtype=jnp.float32):
    x = X.astype(dtype)
    params, swapped = prepare(model, backend, x)
    lone = functools.partial(te.ops.dense, recipe=SPLIT, backend=backend)
    unfused = with_gradients(lambda params, x: model(Layers(params, lone), x), params, x)
    assert_close(with_gradients(swapped, params, x), unfused, FUSED_TOLERANCE[x.dtype.name])
    return layers_of(swapped, params, x)


def report(model, x=X):
    params, swapped = prepare(model, x=x)
    return layers_of(swapped, params, x)


def kernels(model):
    params, swapped = prepare(model)
    with posing_as(H100):
        return cuda_calls(pulled_back(swapped), params, X)


ACTIVATIONS = {
    "gelu": nn.gelu,
    "gelu_erf": functools.partial(nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "silu": nn.silu,
    "relu": nn.relu,
    "squared_relu": lambda x: nn.relu(x) ** 2,
}


def mlp(activation, gated=False, norm=lambda m, x: m.norm("norm", x)):
    def model(m, x):
        h = norm(m, x)
        y = activation(m.dense("up", h, 48))
        return x + m.dense("down", m.dense("gate", h, 48) * y if gated else y)

    return model


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.sampled
def test_activations(name, gated, backend):
    model = mlp(ACTIVATIONS[name], gated)
    expected = ("norm", "up", "gate", f"gated {name}") if gated else ("norm", "up", name)
    assert check(model, backend)["down"].fused_with == expected
    for dtype in (jnp.bfloat16, jnp.float16):
        assert report(model, X.astype(dtype))["down"].fused_with == expected


@pytest.mark.parametrize("gated", [False, True])
def test_a_bfloat16_chain(gated, backend):
    layers = check(mlp(nn.gelu, gated), backend, jnp.bfloat16)
    assert layers["down"].fused_with[-1] == "gated " * gated + "gelu"


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))), "gelu"),
        (lambda x: x * 0.5 * (1 + lax.erf(x / 2**0.5)), "gelu_erf"),
        (lambda x: nn.silu(x.astype(jnp.float32)).astype(x.dtype), "silu"),
        (lambda x: jnp.where(x <= 0, 0, x), "relu"),
        (lambda x: jnp.square(jnp.maximum(x, 0)), "squared_relu"),
    ],
)
def test_activations_written_by_hand(activation, name):
    assert report(mlp(activation), X.astype(jnp.bfloat16))["down"].fused_with[-1] == name


def test_maximum_keeps_its_slope_of_a_half_at_zero(backend):
    def model(m, x):
        return m.dense("down", jnp.maximum(x, 0))

    params, swapped = prepare(model, backend)
    assert layers_of(swapped, params, X)["down"].fused_with == ("relu",)
    at_zero, above = (with_gradients(swapped, params, X * 0 + value)[1][1] for value in (0, 1))
    assert_close(at_zero, above / 2, 1e-6)


@jax.custom_jvp
def relu_with_a_leaky_gradient(x):
    return jnp.maximum(x, 0)


relu_with_a_leaky_gradient.defjvps(lambda t, _, x: jnp.where(x > 0, t, 0.1 * t))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "activation",
    [
        functools.partial(nn.leaky_relu, negative_slope=1e-3),
        nn.relu6,
        nn.hard_swish,
        nn.softplus,
        jax.nn.mish,
        lambda x: x * nn.sigmoid(1.6 * x),
        lambda x: 1.01 * nn.gelu(x),
        lambda x: jnp.minimum(nn.gelu(x), 5000),
        lambda x: x * lax.stop_gradient(nn.sigmoid(x)),
        lambda x: x * nn.sigmoid(x[..., ::-1]),
        lambda x: x * nn.sigmoid(x[..., :1]),
        relu_with_a_leaky_gradient,
    ],
)
def test_look_alike_activations_are_left_alone(activation, dtype):
    assert report(mlp(activation), X.astype(dtype))["down"].fused_with == ()


def rms(x, epsilon=1e-3):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


NORMS = {
    "layernorm": lambda m, x: m.norm("norm", x, epsilon=0.1),
    "layernorm, two passes": lambda m, x: m.norm("norm", x, use_fast_variance=False),
    "layernorm, no bias": lambda m, x: m.norm("norm", x, use_bias=False),
    "layernorm, no scale": lambda m, x: m.norm("norm", x, use_scale=False),
    "layernorm, bare": lambda m, x: m.norm("norm", x, use_scale=False, use_bias=False),
    "layernorm, jnp.std": lambda m, x: (
        (x - x.mean(-1)[..., None]) / x.std(-1)[..., None] * m.scale("norm")
    ),
    "rmsnorm": lambda m, x: m.norm("norm", x, nn.RMSNorm, epsilon=0.1),
    "rmsnorm, bare": lambda m, x: rms(x),
    "rmsnorm, 1 + weight": lambda m, x: (1 + m.scale("norm")) * rms(x),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name, backend):
    layers = check(mlp(jnp.tanh, norm=lambda m, x: NORMS[name](m, x + 0.5)), backend)
    kind = name.split(",")[0]
    if "bare" in name:
        assert layers["up"].fused_with == (kind,)
    else:
        norm = layers["norm/bias" if "no scale" in name else "norm"]
        assert (norm.kind, norm.fused_with, norm.backend) == (kind, ("up",), backend)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: x / (jnp.sqrt(jnp.mean(x * x, -1, keepdims=True)) + 1e-6),
        lambda x: x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6),
        lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True, ddof=1),
        lambda x: x * lax.rsqrt(jnp.mean(x * x, -2, keepdims=True) + 1e-6),
        lambda x: x * lax.rsqrt(jnp.mean(x * x, -1)[:, None, :] + 1e-6),
        lambda x: x * lax.stop_gradient(lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)),
        lambda x: jnp.clip(rms(x), -50, 50),
        lambda x: 2 * rms(x),
    ],
)
def test_look_alike_norms_are_left_alone(norm):
    square = normal(0, 2, WIDTH, WIDTH)
    assert report(lambda m, x: m.dense("up", norm(x)), square)["up"].fused_with == ()


def test_a_scale_for_each_token_is_no_gamma():
    def model(m, x):
        return m.dense("up", rms(x) * m.scale("norm")[:, None])

    assert report(model, normal(0, 2, WIDTH, WIDTH))["up"].fused_with == ()


def attention_like(m, x):
    h = m.norm("norm", x)
    q = jnp.sin(m.dense("q", h))
    return x + m.dense("o", q * m.dense("k", h) + m.dense("v", h, bias=False))


def parallel(m, x):
    h = m.norm("norm", x)
    return m.dense("down", nn.gelu(m.dense("up", h))) + m.dense("o", jnp.tanh(m.dense("q", h))) + x


def post_norm(m, x):
    h = m.norm("norm", x)
    return m.norm("last", h + m.dense("down", nn.gelu(m.dense("up", h))))


def also_returns(which):
    def model(m, x):
        h = m.norm("norm", x)
        up = m.dense("up", h)
        active = nn.silu(up)
        down = m.dense("down", active)
        return x + down, {"h": h, "up": up, "active": active, "down": down}[which]

    return model


def three_deep(m, x):
    return x + m.dense("c", nn.silu(m.dense("b", nn.gelu(m.dense("a", x, 48)), 16)))


def split_gate(m, x):
    gate, up = jnp.split(m.dense("up", m.norm("norm", x, nn.RMSNorm), 96), 2, axis=-1)
    return m.dense("down", nn.silu(gate) * up)


def reshaped(m, x):
    h = m.norm("norm", x).reshape(-1, WIDTH)
    h = nn.gelu(m.dense("up", h, 48).reshape(2, 12, 6, 8))
    return x + m.dense("down", h.reshape(24, 48)).reshape(x.shape)


def in_scan(m, x):
    body = jax.jit(lambda x: mlp(nn.silu, gated=True)(m, x))
    return lax.scan(jax.checkpoint(lambda x, _: (body(x), None)), x, length=1)[0]


# Each model, a layer of it, and what that must be fused with.
TOPOLOGIES = {
    "shared input": (attention_like, "k", ("norm", "q", "v")),
    "parallel branches": (parallel, "down", ("norm", "up", "q", "gelu")),
    "post-norm": (post_norm, "down", ("norm", "up", "gelu")),
    "sum of siblings": (lambda m, x: m.dense("a", x) + m.dense("b", x), "a", ("b",)),
    "low rank": (lambda m, x: m.dense("w", x) + m.dense("b", m.dense("a", x, 8)), "w", ("a",)),
    "same layer twice": (lambda m, x: m.dense("a", nn.gelu(m.dense("a", x))), "a", ("a", "gelu")),
    "norm is also read": (also_returns("h"), "down", ("norm", "up", "silu")),
    "projection is also read": (also_returns("up"), "down", ("silu",)),
    "activation is also read": (also_returns("active"), "down", ()),
    "summand is also read": (also_returns("down"), "down", ("norm", "up", "silu")),
    "three deep": (three_deep, "c", ("a", "gelu", "b", "silu")),
    "split gate": (split_gate, "down", ("gated silu",)),
    "reshapes": (reshaped, "up", ("norm",)),
    "scan of remat of jit": (in_scan, "down", ("norm", "up", "gate", "gated silu")),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.sampled
def test_topologies(name, backend):
    model, path, fused_with = TOPOLOGIES[name]
    layer = check(model, backend)[path]
    assert layer.fused_with[: len(fused_with) or None] == fused_with
    if name == "activation is also read":
        assert "silu before it is not fused, as it has another consumer" in layer.reason


def test_a_float32_stream_with_bfloat16_matmuls(backend):
    model = mlp(nn.gelu, norm=lambda m, x: m.norm("norm", x).astype(jnp.bfloat16))
    params, swapped = prepare(model, backend)
    stock = with_gradients(lambda params, x: model(Layers(params), x), params, X)
    assert_close(with_gradients(swapped, params, X), stock, 0.15)
    assert layers_of(swapped, params, X)["down"].fused_with == ("norm", "up", "gelu")


def test_a_fused_block_casts_each_tensor_once():
    calls = kernels(
        lambda m, x: mlp(nn.silu, True, lambda m, x: m.norm("second", x))(m, attention_like(m, x))
    )
    inputs, weights, gradients = 4, 7, 6
    assert calls.count("te_cast") == inputs + weights + gradients
    assert (calls.count("te_gemm"), calls.count("te_norm_backward")) == (21, 2)


def test_the_norm_backward_adds_the_residuals_gradient():
    params, swapped = prepare(attention_like)
    program = jax.make_jaxpr(pulled_back(swapped))(params, X)
    assert "add_any" not in {eqn.primitive.name for eqn in program.eqns}


def test_unused_outputs_and_inputs_cost_no_gemm():
    params, swapped = prepare(lambda m, x: (m.dense("a", x), m.dense("b", x)))
    step = jax.grad(lambda params, x: jnp.sin(swapped(params, x)[0]).sum())
    with posing_as(H100):
        assert cuda_calls(step, params, X).count("te_gemm") == 2
    grads = jax.jit(step)(params, X)
    assert grads["a"]["kernel"].any()
    assert not grads["b"]["kernel"].any()


def test_fusion_changes_no_scale(backend):
    def model(m, x):
        return mlp(nn.gelu, gated=True, norm=lambda m, x: m.norm("second", x))(
            m, attention_like(m, x)
        )

    def state(apply):
        step = pulled_back(apply)
        return jax.jit(te.with_scales(step))(te.init_scales(step, params, X), params, X)[1]

    def unfused(params, x):
        names = {id(own["kernel"]): name for name, own in params.items() if "kernel" in own}
        lone = functools.partial(te.ops.dense, recipe="DelayedScaling", backend=backend)
        return model(Layers(params, lambda x, w: lone(x, w, name=names[id(w)])), x)

    params, _ = prepare(model)
    config = {"recipe": "DelayedScaling", "backend": backend}
    assert_close(
        state(te.swap_function(lambda p, x: model(Layers(p), x), config)), state(unfused), 0.01
    )


def test_saved_residuals_are_smaller_than_stock():
    def saved(apply):
        pull_back = jax.eval_shape(lambda *args: jax.vjp(apply, *args)[1], params, x)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back))

    x, model = jax.ShapeDtypeStruct((1000, WIDTH), jnp.bfloat16), mlp(nn.gelu)
    params, swapped = prepare(model, x=x)
    # The least that BF16 can save: x, the norm's output, and the activation's input and output.
    assert (
        saved(swapped) < 1000 * 2 * (2 * WIDTH + 2 * 48) < saved(lambda p, x: model(Layers(p), x))
    )


def test_a_rule_keeps_a_layer_or_a_norm_out_of_a_chain():
    params, _ = prepare(attention_like)

    def swapped(match):
        config = {"recipe": CURRENT, "rules": [{"match": match, "recipe": "none"}]}
        return te.swap_function(lambda params, x: attention_like(Layers(params), x), config)

    assert layers_of(swapped("^k$"), params, X)["norm"].fused_with == ("q", "v")
    assert "the rule 'norm' exempts it" in layers_of(swapped("norm"), params, X)["q"].reason
    stock = with_gradients(lambda params, x: attention_like(Layers(params), x), params, X)
    assert_close(with_gradients(swapped("^k$"), params, X), stock, 0.2)


def random_layer(rng, m, name, a, b):
    smooth = ACTIVATIONS[rng.choice(["gelu", "gelu_erf", "quick_gelu", "silu"])]
    norm = functools.partial(m.norm, f"{name} norm", cls=rng.choice([nn.LayerNorm, nn.RMSNorm]))
    dense = functools.partial(m.dense, name, bias=rng.random() < 0.5)
    layers = [
        lambda: dense(a),
        lambda: dense(norm(a)),
        lambda: b + dense(smooth(a)),
        lambda: dense(smooth(a) * b),
        lambda: norm(a + b),
    ]
    return rng.choice(layers)()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled
def test_random_models_agree_with_stock(seed, backend):
    def model(m, x):
        rng, values = random.Random(seed), [x]
        for i in range(8):
            values.append(random_layer(rng, m, str(i), rng.choice(values[-2:]), rng.choice(values)))
        return values[-1] + sum(value for value in values[1:-1] if rng.random() < 0.3)

    params, swapped = prepare(model, backend)
    stock = with_gradients(lambda params, x: model(Layers(params), x), params, X)
    pairs = zip(*map(jax.tree.leaves, (with_gradients(swapped, params, X), stock)), strict=True)
    for actual, desired in pairs:
        if desired.any():
            assert_close(actual, desired, 0.25)
        else:
            assert not actual.any()
