"""A norm after rotary positions is fused only where the rotation keeps the length of a head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from rotations import ROTATIONS, split_halves

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from helpers import assert_close, cuda_calls, normal, pulled_back, with_gradients
from machines import H100

TOKENS, WIDTH = 5, 32
HALF = WIDTH // 2
STORED = np.outer(np.arange(9), 100 ** -np.linspace(0, 1, HALF)).astype(np.float32)


def operands(dtype=jnp.float32):
    x = normal(1, 2, TOKENS, 3, WIDTH, dtype=dtype)
    return {"gain": normal(0, WIDTH) + 1}, x, normal(2, TOKENS, 1, HALF, scale=3)


def unit(x):
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 0.3)


def rms(params, x):
    return (unit(x) * params["gain"]).astype(x.dtype)


def compared(model, *args, tolerance=2e-6):
    swapped = te.swap_function(model, "BF16")
    assert_close(with_gradients(swapped, *args), with_gradients(model, *args), tolerance)
    return te.explain(swapped, *args).layers


def assert_fused(layers):
    (layer,) = layers
    assert (layer.kind, layer.backend, layer.fused_with) == ("rmsnorm", "cuda", ("rotary",)), layer


NOT_PROVED = {"unequal sides", "leading part", "trailing part", "set part", "updated part"}


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in ROTATIONS if name not in NOT_PROVED])
def test_after_each_spelling(flash, name):
    assert_fused(compared(lambda p, x, a: rms(p, ROTATIONS[name](x, a)), *operands()))


def with_tables(tables, norm=rms):
    def model(params, x, angles):
        (a, b), (cos, sin) = jnp.split(x, 2, -1), tables(angles)
        turned = jnp.concatenate([a * cos + b * sin, a * -sin + b * cos], -1)
        return norm(params, turned.astype(x.dtype))

    return model


def waves(angles):
    return jnp.cos(angles), jnp.sin(angles)


def places(angles):
    return (angles[..., 0] > 0) + jnp.arange(TOKENS)[:, None]


def looked_up(tables, rows, shift=0, **options):
    return [jnp.take(table, rows + i * shift, 0, **options) for i, table in enumerate(tables)]


def in_sections(angles):
    return jnp.concatenate([angles[..., :4], 2 * angles[..., 4:]], -1)


CIRCLES = {
    "computed twice": lambda a: (jnp.cos(a * 2), jnp.sin(a * 2)),
    "scaled alike": lambda a: (1.3 * jnp.cos(a), jnp.sin(a) * 1.3),
    "in sections": lambda a: waves(in_sections(a)),
    "cut from longer ones": lambda a: [t[:TOKENS] for t in waves(jnp.tile(a, (2, 1, 1)))],
    "looked up": lambda a: looked_up(waves(STORED), places(a)),
    "constants": lambda a: [f(STORED[:TOKENS, None]) for f in (np.cos, np.sin)],
    "constants, looked up": lambda a: looked_up([np.cos(STORED), np.sin(STORED)], places(a)),
    "stacked": lambda a: jnp.unstack(jnp.stack(waves(jnp.asarray(STORED)), -1)[places(a)], axis=-1),
}
NO_CIRCLES = {
    "any arrays": lambda a: (a, jnp.tanh(a)),
    "two angles": lambda a: (jnp.cos(a), jnp.sin(2 * a)),
    "two cosines": lambda a: (jnp.cos(a), jnp.cos(a)),
    "one scaled": lambda a: (jnp.cos(a), 1.01 * jnp.sin(a)),
    "scaled by pair": lambda a: [t * np.linspace(1, 2, HALF, dtype="f4") for t in waves(a)],
    "scaled in sections": lambda a: [in_sections(t) for t in waves(a)],
    "one stopped": lambda a: (jnp.cos(a), jnp.sin(lax.stop_gradient(a))),
    "one mirrored": lambda a: (jnp.cos(a), jnp.sin(a)[..., ::-1]),
    "rounded": lambda a: [t.astype(jnp.bfloat16) for t in waves(a)],
    "other rows": lambda a: (jnp.cos(b := jnp.tile(a, (2, 1, 1)))[:TOKENS], jnp.sin(b)[1:6]),
    "other places": lambda a: looked_up(waves(STORED), places(a), shift=1),
    "filled": lambda a: looked_up(waves(STORED), places(a) + 6, fill_value=1),
    "constants": lambda a: (
        np.cos(b := STORED[:TOKENS, None]),
        np.sin(b) + np.float32(b == 4) / 99,
    ),
}


@pytest.mark.parametrize("name", CIRCLES)
def test_tables_that_keep_lengths(flash, name):
    model = with_tables(CIRCLES[name])
    assert_fused(compared(lambda p, x, a: (model(p, x, a), a), *operands()))


@pytest.mark.parametrize("name", NO_CIRCLES)
def test_tables_that_need_not(name):
    with te.preview("h100"):
        model = te.swap_function(with_tables(NO_CIRCLES[name]), "BF16")
        rotary, norm = te.explain(model, *operands()).layers
    assert (norm.kind, norm.backend) == ("rmsnorm", "stock")
    assert "cosine and sine of one angle" in rotary.reason


@pytest.mark.parametrize("name", ["unequal sides", "trailing part"])
def test_the_rotation_is_then_judged_alone(flash, name):
    rotary, norm = compared(lambda p, x, a: rms(p, ROTATIONS[name](x, a)), *operands())
    assert (rotary.backend, norm.backend) == ("cuda" if "part" in name else "stock", "stock")
    assert "the norm after it" in rotary.reason


NORMS = {
    "flax": lambda p, x: nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": p["gain"]}}, x),
    "no gain": lambda p, x: unit(x).astype(x.dtype),
    "one plus": lambda p, x: unit(x).astype(x.dtype) * (1 + p["gain"].astype(x.dtype)),
    "scaled": lambda p, x: rms(p, x) * -0.25,
    "scaled wide": lambda p, x: (unit(x) * p["gain"] * 0.25).astype(x.dtype),
    "named": lambda p, x: rms(p, checkpoint_name(x, "query")),
    "heads first": lambda p, x: rms(p, x.transpose(2, 0, 1, 3)),
}


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [pytest.param(jnp.float32, 2e-6, marks=pytest.mark.slow), (jnp.bfloat16, 0.02)],
)
@pytest.mark.parametrize("name", NORMS)
def test_each_norm(flash, name, dtype, tolerance):
    def model(params, x, angles):
        y = NORMS[name](params, ROTATIONS["narrow tables"](x, angles))
        return y, params["gain"]

    assert_fused(compared(model, *operands(dtype), tolerance=tolerance))


LEFT = {
    "no RMSNorm over each head": lambda p, y: rms(p, y) + p["gain"],
    "shares its input": lambda p, y: (rms(p, y), jnp.tanh(y)),
    "does not give bfloat16": lambda p, y: unit(y),
}


@pytest.mark.parametrize("reason", LEFT)
def test_the_report_says_why_a_norm_is_left(reason):
    model = te.swap_function(lambda p, x, a: LEFT[reason](p, ROTATIONS["strided"](x, a)), "BF16")
    with te.preview("h100"):
        rotary = te.explain(model, *operands(jnp.bfloat16)).layers[0]
    assert (rotary.kind, rotary.backend) == ("rotary", "cuda") and reason in rotary.reason


def test_tables_from_outside_a_loop(flash):
    def model(params, x, angles):
        tables = waves(angles)
        layer = jax.checkpoint(with_tables(lambda _: tables))
        return lax.scan(lambda x, _: (layer(params, x, angles), None), x, length=2)[0]

    assert_fused(compared(model, *operands()))


@pytest.mark.parametrize("name", ["split halves", "imaginary unit", "set strided"])
def test_what_is_not_finite_stays_so_in_the_same_places(flash, name):
    def model(params, x, angles):
        return ROTATIONS[name](x, angles), rms(params, ROTATIONS[name](x + 1, angles))

    params, x, angles = operands()
    x = x.at[0, 0, 0, 0].set(jnp.inf).at[0, 1, 1, 17].set(jnp.nan).at[1, 2].set(-1)
    args = params, x, angles.at[3, 0, 2].set(jnp.inf)
    for ours, stock in zip(
        *(jax.jit(f)(*args) for f in (te.swap_function(model, "BF16"), model)), strict=True
    ):
        finite = np.isfinite(stock)
        assert finite.any() and not finite.all()
        np.testing.assert_array_equal(np.isfinite(ours), finite)
        np.testing.assert_allclose(ours[finite], stock[finite], atol=1e-5)


def test_attention_reads_the_kernel_and_no_stock_copy_runs():
    def layer(params, x, angles):
        q, k = (rms(params, split_halves(x * factor, angles)) for factor in (2, 3))
        return jax.nn.dot_product_attention(q * 0.5, k, x, is_causal=True)

    args = operands()[0], normal(1, 2, 128, 4, WIDTH, dtype=jnp.bfloat16), normal(2, 128, 1, HALF)
    with posing_as(H100):
        model = te.swap_function(layer, "BF16")
        assert cuda_calls(pulled_back(model), *args).count("te_rotary") == 4
        assert "rsqrt" not in str(jax.make_jaxpr(model)(*args))
