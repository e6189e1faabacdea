"""Norms and casts whose vectors differ by example, against NumPy with those vectors repeated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.ops.cast.op import cast
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.ops.norm.op import NORM_BACKWARD, NORM_FORWARD
from te_plugin.quant.sources import GatedSum, GateGradient, Plain

from helpers import BLOCKED, CURRENT, assert_close, assert_identical, normal, on

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
TOLERANCE = {BF16: 3e-3, F16: 4e-4, F32: 1e-5}
# The shape of the rows, that of the examples, and a dtype.
CASES = {
    "whole tiles": ((3, 256, 1152), (3,), BF16),
    "ragged": ((5, 37, 712), (5,), F16),
    "flat": ((6 * 128, 136), (6,), F32),
    "frames": ((2, 3 * 9, 8200), (2, 3), BF16),
    "many": ((700, 8, 64), (700,), F32),
    "shared": ((2, 64, 264), (), BF16),
}


def repeated(vectors, shape):
    vectors = np.float64(vectors).reshape(-1, shape[-1])
    return np.repeat(vectors, np.prod(shape) // vectors.size, 0).reshape(shape)


def summed(rows, like):
    return rows.reshape(like.size // rows.shape[-1], -1, rows.shape[-1]).sum(1).reshape(like.shape)


def arrays_of(case):
    shape, examples, dtype = CASES[case]
    rows = [normal(seed, *shape, dtype=dtype) for seed in range(3)]
    return rows, [normal(seed, *examples, shape[-1]) for seed in range(3, 6)], TOLERANCE[dtype]


def standardized(x):
    x = np.float64(x) - np.float64(x).mean(-1, keepdims=True)
    rstd = (np.square(x).mean(-1, keepdims=True) + 0.01) ** -0.5
    return x * rstd, rstd


def normed(backend, x, *rest, write=True, measure=False):
    dtype = (x.x if isinstance(x, GatedSum) else x).dtype
    options = {"centered": True, "epsilon": 0.01, "write": write, "measure": measure}
    return NORM_FORWARD.on(on(backend))(x, *rest, dtype=dtype, **options)


@pytest.mark.parametrize("case", CASES)
def test_a_norm_and_each_examples_gradients(backend, case):
    (x, dy, residual), (gamma, beta, _), tolerance = arrays_of(case)
    norm, y = normed(backend, x, gamma, beta)
    (unit, rstd), dy64 = standardized(x), np.float64(dy)
    assert_close(y, unit * repeated(gamma, x.shape) + repeated(beta, x.shape), tolerance)

    dx, dgamma, dbeta = NORM_BACKWARD.on(on(backend))(norm, dy, residual)
    dunit = dy64 * repeated(gamma, x.shape)
    dunit -= dunit.mean(-1, keepdims=True) + unit * (dunit * unit).mean(-1, keepdims=True)
    assert_close(dx, dunit * rstd + np.float64(residual), tolerance)
    assert_close((dgamma, dbeta), (summed(dy64 * unit, gamma), summed(dy64, beta)), 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_norm_adds_a_residual_to_its_result(backend, case):
    (x, residual, _), (gamma, _, _), tolerance = arrays_of(case)
    expected = standardized(x)[0] * repeated(gamma, x.shape) + np.float64(residual)
    assert_close(normed(backend, x, gamma, None, residual)[1], expected, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_a_norm_adds_up_a_gated_sum(backend, case):
    (x, branch, _), (gate, gamma, _), tolerance = arrays_of(case)
    # The norm's examples need not be the gate's.
    gamma = gamma[0] if gamma.ndim == 2 and case != "whole tiles" else gamma
    norm, y = normed(backend, GatedSum(x, gate, branch), gamma, None, measure=True)
    assert_close(norm.x, np.float64(x) + repeated(gate, x.shape) * np.float64(branch), tolerance)
    apart, y_apart = normed(backend, norm.x, gamma, None, measure=True)
    assert_close((y, norm.mean, norm.rstd), (y_apart, apart.mean, apart.rstd), 1e-4)
    if backend == "cuda":
        assert_close(norm.partial_amax.max(), np.abs(np.float32(y)).max(), 1e-6)


@functools.partial(jax.jit, static_argnums=(0, 1))
def cast_of(backend, recipe, source):
    options = {
        "rule": te.recipe.from_name(recipe).casts.input,
        "wanted": (CastRequest(True, True, True),),
    }
    (done,) = cast(on(backend), source, (ScaleInputs(),), **options)
    return (
        done.rowwise.dequantize(),
        done.columnwise.dequantize(),
        done.column_sum,
    ), done.gate_grad


def flat(x):
    """Blocks along the tokens need one token axis."""
    return x.reshape(-1, x.shape[-1]) if x.ndim > 1 else x


RECIPES_AND_CASES = [
    *((CURRENT, case) for case in CASES),
    *zip(BLOCKED, ["shared", "frames", "whole tiles", "shared"], strict=True),
    (BLOCKED[1], "ragged"),
]


@pytest.mark.parametrize(("recipe", "case"), RECIPES_AND_CASES)
def test_a_cast_computes_a_modulated_norm(backend, recipe, case):
    (x, _, _), (gamma, beta, _), _ = arrays_of(case)
    measure = recipe == CURRENT and case in ("whole tiles", "ragged")
    norm, y = normed(backend, flat(x), flat(gamma), flat(beta), measure=measure)
    # A last-place difference may flip a few roundings.
    assert_close(cast_of(backend, recipe, norm), cast_of(backend, recipe, Plain(y)), 3e-3)


@pytest.mark.parametrize(("recipe", "case"), RECIPES_AND_CASES)
def test_a_cast_applies_a_gate_and_finds_its_gradient(backend, recipe, case):
    (dy, branch, _), (gate, _, _), _ = arrays_of(case)
    dy, branch, gate = map(flat, (dy, branch, gate))
    gated = (np.float32(dy) * np.float32(repeated(gate, dy.shape))).astype(dy.dtype)
    expected, _ = cast_of(backend, recipe, Plain(gated))
    for given in (branch, None):
        actual, dgate = cast_of(backend, recipe, GateGradient(dy, gate, given, dy.dtype))
        assert_identical(actual[:2], expected[:2])
        assert_close(actual[2], expected[2], 1e-5)
        if given is not None:
            assert_close(dgate, summed(np.float64(dy) * np.float64(branch), gate), 1e-5)
    assert dgate is None


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 100), (F32, 128)])
def test_a_gate_of_any_width_on_a_stream_of_any_dtype(backend, dtype, width):
    dy, branch = normal(0, 2, 128, width, dtype=dtype), normal(1, 2, 128, width, dtype=BF16)
    gate = normal(2, 2, width)
    actual, dgate = cast_of(backend, CURRENT, GateGradient(dy, gate, branch, branch.dtype))
    gated = (np.float32(dy) * np.asarray(gate)[:, None]).astype(BF16)
    assert_identical(actual[:2], cast_of(backend, CURRENT, Plain(gated))[0][:2])
    assert_close(dgate, (np.float64(dy) * np.float64(branch)).sum(1), 1e-5)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_gate_of_zero_hides_no_overflow(backend, bad):
    dy, gate = normal(0, 2, 128, 64, dtype=BF16).at[1, 5, 7].set(bad), jnp.zeros((2, 64))
    (rows, _, _), dgate = cast_of(backend, CURRENT, GateGradient(dy, gate, dy, dy.dtype))
    assert np.isnan(np.float32(rows)[1, 5, 7])
    assert np.argwhere(~np.isfinite(dgate)).tolist() == [[1, 7]]
