"""Rotary positions and the norms before them are found, and nothing else is."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from rotations import NO_ROTATIONS, ROTATIONS, rotate_half, split_halves, strided, widened

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from helpers import assert_close, cuda_calls, layers_of, normal, pulled_back, with_gradients
from machines import H100

BATCH, TOKENS, HEADS, WIDTH = 2, 5, 3, 32
PARAMS = {"gain": normal(0, WIDTH) + 1}


def operands(dtype=jnp.float32, width=WIDTH):
    x = normal(1, BATCH, TOKENS, HEADS, width, dtype=dtype)
    return {"gain": normal(0, width) + 1}, x, normal(2, BATCH, TOKENS, 1, width // 2, scale=3)


def unit(x, axis=-1):
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.square(wide).mean(axis, keepdims=True) + 0.01)


def rms(params, x):
    return (unit(x) * params["gain"]).astype(x.dtype)


def model_of(turn=split_halves, norm=rms):
    return lambda params, x, angles: turn(norm(params, x), angles)


def compared(model, *args, config="BF16", tolerance=2e-6):
    """The report, once the values and all the gradients are found to be stock's."""
    swapped = te.swap_function(model, config)
    assert_close(with_gradients(swapped, *args), with_gradients(model, *args), tolerance)
    return te.explain(swapped, *args).layers


def is_fused(layers):
    return [layer.backend for layer in layers if "rotary" in layer.fused_with] == ["cuda"]


@pytest.fixture
def h100():
    with te.preview("h100"):
        yield


@pytest.mark.parametrize("name", ROTATIONS)
def test_each_spelling_is_fused_with_its_norm(flash, name):
    (layer,) = compared(model_of(ROTATIONS[name]), *operands())
    assert (layer.path, layer.kind, layer.fused_with) == ("gain", "rmsnorm", ("rotary",))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ROTATIONS)
def test_in_bfloat16_only_the_kernels_touch_the_heads(name):
    model, args = te.swap_function(model_of(ROTATIONS[name]), "BF16"), operands(jnp.bfloat16)
    with posing_as(H100):
        assert cuda_calls(pulled_back(model), *args) == ["te_rotary"] * 2
        forward = jax.jit(model).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert f"{BATCH}x{TOKENS}x{HEADS}x{WIDTH}xf32" not in forward


@pytest.mark.parametrize("name", NO_ROTATIONS)
def test_look_alikes_are_left(h100, name):
    layers = compared(model_of(NO_ROTATIONS[name]), *operands())
    assert {layer.backend for layer in layers} == {"stock"}


@pytest.mark.parametrize(
    "name", ["every two", "matrices", "selected", "leading part", "imaginary unit", "set halves"]
)
def test_interleaved_and_partial_ones_are_taken_with_no_norm(flash, name):
    (layer,) = compared(model_of(ROTATIONS[name], lambda p, x: x + p["gain"]), *operands())
    assert (layer.path, layer.kind, layer.backend) == ("gain/rotary", "rotary", "cuda")


@pytest.mark.parametrize("name", ["complex pairs", "imaginary unit"])
def test_a_projection_before_complex_numbers_gives_no_angles(h100, name):
    model = model_of(ROTATIONS[name], lambda p, x: x @ p["query"])
    args = {"query": normal(0, WIDTH, WIDTH)}, *operands()[1:]
    layers = te.explain(te.swap_function(model, "Float8CurrentScaling"), *args).layers
    assert [(layer.kind, layer.backend) for layer in layers] == [
        ("dense", "cuda"),
        ("rotary", "cuda"),
    ]


def test_a_norm_that_the_kernel_lacks_stays_before_it(flash):
    model = model_of(strided, lambda p, x: rms(p, x - x.mean(-1, keepdims=True)))
    found = [(layer.kind, layer.backend) for layer in compared(model, *operands())]
    assert found == [("layernorm", "stock"), ("rotary", "cuda")]


def flax_norm(params, x):
    return nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": params["gain"]}}, x)


NORMS = {
    "flax": flax_norm,
    "one plus": lambda p, x: unit(x).astype(x.dtype) * (1 + p["gain"].astype(x.dtype)),
    "no gain": lambda p, x: unit(jnp.tanh(x * p["gain"]).astype(x.dtype)).astype(x.dtype),
    "divided": lambda p, x: p["gain"].astype(x.dtype) * x / jnp.sqrt((x**2).mean(-1)[..., None]),
    "scaled": lambda p, x: rms(p, x) * 0.25,
    "named": lambda p, x: checkpoint_name(rms(p, x), "query"),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-6), (jnp.bfloat16, 0.02)])
@pytest.mark.parametrize("name", NORMS)
def test_each_norm(flash, name, dtype, tolerance):
    model = model_of(widened, NORMS[name])
    assert is_fused(compared(model, *operands(dtype), tolerance=tolerance))


def heads_first(x):
    return x.swapaxes(1, 2)


LAYOUTS = {
    "transposed between": lambda p, x, a: rotate_half(heads_first(rms(p, x)), heads_first(a)),
    "transposed before": lambda p, x, a: rotate_half(rms(p, heads_first(x)), heads_first(a)),
    "shared by examples": lambda p, x, a: split_halves(rms(p, x), a[0]),
    "broadcast tables": lambda p, x, a: split_halves(rms(p, x), a[:1, :, :, :1]),
    "flat tokens": lambda p, x, a: split_halves(
        lax.collapse(rms(p, x), 0, 2), lax.collapse(a, 0, 2)
    ),
    "vmap": lambda p, x, a: jax.vmap(model_of(), (None, 0, 0))(p, x, a),
    "heads by vmap": lambda p, x, a: jax.vmap(model_of(), (None, 2, None), 2)(p, x, a[:, :, 0]),
    "learned angles": lambda p, x, a: split_halves(rms(p, x), a * p["gain"][::2]),
    "angles from the input": lambda p, x, a: split_halves(rms(p, x), a + x[:, :, :1, ::2]),
    "cut from qkv": lambda p, x, a: model_of()(p, jnp.split(jnp.tile(x, 3), 3, -1)[1], a),
    "turned twice": lambda p, x, a: widened(model_of()(p, x, a), a),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_and_tables(flash, name):
    assert is_fused(compared(LAYOUTS[name], *operands()))


def test_a_swapped_function_under_vmap(flash):
    params, x, angles = operands()
    gains, model = {"gain": normal(5, 4, WIDTH)}, model_of()
    for axes, args in (((0, None, None), (gains, x, angles)), ((None, 0, 0), (params, x, angles))):
        ours, stock = (jax.vmap(fn, axes) for fn in (te.swap_function(model, "BF16"), model))
        assert_close(with_gradients(ours, *args), with_gradients(stock, *args), 2e-6)


def shared_half(params, x, angles):
    a, b = jnp.split(rms(params, x), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1), a


LEFT = {
    "no norm comes just before it": model_of(norm=lambda p, x: x * p["gain"]),
    "with the split before it": model_of(strided, lambda p, x: (x * p["gain"])[:, :, 1:]),
    "no RMSNorm over each head": model_of(norm=lambda p, x: unit(x, (2, 3)) * p["gain"]),
    "is no RMSNorm": model_of(norm=lambda p, x: rms(p, x - x.mean(-1, keepdims=True))),
    "is no RMS": model_of(norm=lambda p, x: rms(p, x) + p["gain"]),
    "the norm before it has another consumer": lambda p, x, a: (
        split_halves(y := rms(p, x), a) + jnp.tanh(y)
    ),
    "a value inside it has another consumer": shared_half,
    "turns bfloat16 into float32": model_of(norm=lambda p, x: unit(jnp.bfloat16(x)) * p["gain"]),
    "rounds to float16": model_of(norm=lambda p, x: jnp.float32(jnp.float16(rms(p, x)))),
    "no two heads share": lambda p, x, a: model_of()(p, x, a * jnp.arange(HEADS)[:, None]),
    "multiples of 8": model_of(
        lambda x, a: jnp.concatenate([split_halves(x[..., :8], a[..., :4]), x[..., 8:]], -1)
    ),
}


@pytest.mark.parametrize("reason", LEFT)
def test_the_report_says_why_one_is_left(h100, reason):
    layers = compared(LEFT[reason], *operands())
    assert {layer.backend for layer in layers} == {"stock"}
    assert any(reason in layer.reason for layer in layers), layers


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("none", "the recipe is none"),
        ({"recipe": "BF16", "backend": "reference"}, "the back end is reference"),
        ({"recipe": "auto", "rules": [{"match": "gain", "recipe": "BF16"}]}, "exempts it"),
    ],
)
def test_the_config_can_leave_it(h100, config, reason):
    layers = layers_of(te.swap_function(model_of(), config), *operands())
    assert all(layer.backend == "stock" and reason in layer.reason for layer in layers.values())


def test_attention_and_projections_read_the_kernel_and_no_stock_copy_runs():
    def layer(params, x, angles):
        q, k, v = (
            (x @ params[name]).reshape(BATCH, 128, -1, WIDTH) for name in ("query", "key", "value")
        )
        q, k = (widened(rms(params, y), angles) for y in (q, k))
        return jax.nn.dot_product_attention(q * 0.5, k, v, is_causal=True)

    kernels = {n: normal(0, 64, 128, dtype=jnp.bfloat16) for n in ("query", "key", "value")}
    args = PARAMS | kernels, normal(1, BATCH, 128, 64, dtype=jnp.bfloat16), normal(2, 128, 1, 16)
    with posing_as(H100):
        model = te.swap_function(layer, "Float8CurrentScaling")
        calls, text = cuda_calls(model, *args), str(jax.make_jaxpr(model)(*args))
    assert (calls.count("te_rotary"), calls.count("te_gemms")) == (2, 1)
    assert "rsqrt" not in text


@pytest.mark.parametrize(("policy", "forward_calls"), [(None, 2), ("everything_saveable", 1)])
def test_remat_repeats_the_forward_kernel_only_for_a_reader(policy, forward_calls):
    def loss(*args):
        policies = jax.checkpoint_policies
        squared = jax.checkpoint(
            lambda *args: model_of()(*args) ** 2, policy=policy and getattr(policies, policy)
        )
        return squared(*args).sum()

    with posing_as(H100):
        step = jax.value_and_grad(te.swap_function(loss, "BF16"), (0, 1))
        assert len(cuda_calls(step, *operands())) == forward_calls + 1


def test_with_no_norm_a_loop_saves_no_heads(h100):
    def model(params, x, angles):
        def layer(x, _):
            return strided(x + params["gain"], angles), None

        return lax.scan(layer, x, length=7)[0].sum()

    step = jax.jit(jax.grad(te.swap_function(model, "BF16"), (0, 1)))
    assert f"7x{BATCH}x{TOKENS}x{HEADS}x" not in step.lower(*operands()).as_text()


def test_only_the_input_and_small_arrays_are_saved(h100):
    params, x, angles = operands(jnp.bfloat16)
    model = te.swap_function(model_of(widened), "BF16")
    saved = jax.tree.leaves(jax.vjp(lambda p, x: model(p, x, angles), params, x)[1])
    assert [each.dtype for each in saved if each.size >= x.size // 2] == [jnp.bfloat16]
