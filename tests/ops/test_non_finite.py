"""A NaN or an infinity stays NaN in its own place, and changes no other element's cast."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.ops.cast.op import cast
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.ops.norm.op import NORM_FORWARD
from te_plugin.quant.formats import E4M3, Cast
from te_plugin.quant.sources import Activated, Plain
from te_plugin.recipe import Float8BlockScaling

import oracle
from helpers import CURRENT, DTYPES, assert_close, assert_identical, normal, on

FLOAT_SCALES = {
    "current": CURRENT,
    "rowwise": "Float8RowwiseScaling",
    "block": "Float8BlockScaling",
    "block f32": Float8BlockScaling(use_f32_scales=True),
}
BOTH = (CastRequest(True, True),)


def spoiled(seed, x, count=5):
    """A few bad elements anywhere, and where they are."""
    rng, x = np.random.default_rng(seed), np.array(x)
    x.flat[rng.choice(x.size, count, replace=False)] = rng.choice([np.nan, np.inf, -np.inf], count)
    return jnp.asarray(x), ~np.isfinite(np.float32(x))


@pytest.mark.sampled
@pytest.mark.parametrize(("seed", "operand"), list(enumerate(["input", "kernel", "grad"])))
@pytest.mark.parametrize("name", FLOAT_SCALES)
def test_the_other_elements_are_cast_as_if_it_were_zero(backend, name, seed, operand):
    @jax.jit
    def quantized(x):
        recipe = FLOAT_SCALES[name]
        return te.ops.quantize(x, recipe, operand=operand, layout="both", backend=backend)

    for size in 1e-3, 1e3:
        x, bad = spoiled(seed, normal(seed, 131, 264, dtype=DTYPES[seed], scale=size), 40)
        layouts = zip(quantized(x), quantized(jnp.where(bad, 0, x)), (bad, bad.T), strict=True)
        for ours, clean, places in layouts:
            assert_identical(ours.scale_inv, clean.scale_inv)
            expected = np.where(places, np.nan, np.float32(clean.data))
            np.testing.assert_array_equal(np.float32(ours.data), expected)


def assert_cast_by_its_finite_amax(backend, source):
    count = len(source.values())
    results = cast(
        on(backend), source, (ScaleInputs(),) * count, rule=Cast(E4M3), wanted=BOTH * count
    )
    for done, values in zip(results, jax.jit(type(source).values)(source), strict=True):
        values, data = np.float32(values), np.float32(done.rowwise.data)
        finite = np.isfinite(values)
        assert not finite.all() and np.array_equal(np.isfinite(data), finite)
        assert_close(1 / done.rowwise.scale_inv, oracle.scale_of(values, oracle.E4M3), 2**-7)
        assert np.abs(data[finite]).max() == 448


@pytest.mark.parametrize("gradient", [False, True])
def test_an_activation_is_measured_so(backend, gradient):
    x, linear, dy = (normal(seed, 150, 200, dtype=jnp.bfloat16) for seed in range(3))
    source = Activated(x, spoiled(0, linear)[0], None, "silu", x.dtype)
    assert_cast_by_its_finite_amax(
        backend, source.backward(spoiled(1, dy)[0]) if gradient else source
    )


@pytest.mark.parametrize(
    ("dtype", "rounded_to", "gain"),
    [
        (jnp.bfloat16, jnp.bfloat16, np.inf),
        (jnp.float32, jnp.float32, -np.inf),
        # These are finite in float32, and infinite once they are rounded.
        (jnp.float16, jnp.float16, 1e9),
        (jnp.float32, jnp.float16, 1e9),
    ],
)
def test_a_norm_is_measured_so(backend, dtype, rounded_to, gain):
    x = jnp.sign(normal(0, 150, 1096, dtype=dtype)).at[7, 3].set(np.nan)
    options = {"centered": False, "epsilon": 1e-5, "write": False, "measure": True}
    gamma = normal(1, 1096).at[500].set(gain)
    norm, _ = NORM_FORWARD.on(on(backend))(x, gamma, None, dtype=rounded_to, **options)
    assert_cast_by_its_finite_amax(backend, norm)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_first_delayed_step_is_right_and_records_no_amax(backend, bad):
    x = normal(0, 40, 64, scale=1e-3).at[3, 5].set(bad)
    unset = (ScaleInputs(jnp.float32(0)),)
    (done,) = cast(on(backend), Plain(x), unset, rule=Cast(E4M3), wanted=BOTH)
    assert_identical(
        done.rowwise.data, oracle.cast(x, oracle.scale_of(x, oracle.E4M3), oracle.E4M3)
    )
    assert not np.isfinite(done.amax)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1e-4, 1e4])
@pytest.mark.parametrize("recipe", [*FLOAT_SCALES.values(), "DelayedScaling", "MXFP8BlockScaling"])
def test_bad_rows_of_an_mlp_spoil_no_others(backend, recipe, size):
    def mlp(params, x):
        return jax.nn.relu(x @ params["up"]) @ params["down"]

    def step(params, x, dy):
        swapped = te.swap_function(mlp, {"recipe": recipe, "backend": backend})
        y, pull_back = jax.vjp(swapped, params, x)
        return y, pull_back(dy)[1]

    params = {"up": normal(0, 64, 96, scale=0.1), "down": normal(1, 96, 64, scale=0.1)}
    params, x, dy = jax.tree.map(jnp.bfloat16, (params, *normal(2, 2, 64, 64, scale=size)))
    run, scales = jax.jit(te.with_scales(step)), te.init_scales(step, params, x, dy)
    clean, _ = run(scales, params, x, dy)
    found, _ = run(scales, params, x.at[0, 9].set(np.nan), dy.at[1, 9].set(np.inf))
    assert_close([y[2:] for y in found], [y[2:] for y in clean], 0.15)
    assert np.isnan(found[0][0]).all() and np.isnan(found[1][1]).all()


@pytest.mark.parametrize("bad", ["input", "cotangent"])
def test_a_bad_token_of_a_quantized_head_spoils_no_other(backend, bad):
    def gradient(x, cotangent):
        options = {"recipe": CURRENT, "z_loss": 1e-3, "backend": backend}
        _, pull_back = jax.vjp(lambda x: te.ops.linear_cross_entropy(x, *head, **options), x)
        return pull_back(cotangent)[0]

    head = normal(0, 32, 200, scale=0.2), np.arange(64, dtype=np.int32)
    clean = {"input": normal(1, 64, 32), "cotangent": jnp.full(64, 1e-7)}
    found = gradient(*(clean | {bad: clean[bad].at[0].set(np.nan)}).values())
    assert np.isnan(found[0]).all()
    assert_close(found[1:], gradient(*clean.values())[1:], 0.1)
