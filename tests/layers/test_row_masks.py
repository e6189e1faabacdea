"""Experts stay one chain across masks and weights by row, wherever those are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.nn import gelu, relu, silu

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from differential.comparison import Identity, exact_h100
from helpers import CURRENT, assert_close, cuda_calls, layers_of, normal, pulled_back
from machines import H100

ROWS, WIDTH, COUNT = 24, 16, 3
SIZES = jnp.int32([9, 0, 11])
# Rows of the groups are dropped too. The last ones are in no group.
REAL = jnp.arange(ROWS) % 5 > 0
PARAMS = {name: normal(i, COUNT, WIDTH, WIDTH, scale=0.3) for i, name in enumerate("gud")}
PARAMS |= {"both": normal(3, COUNT, WIDTH, 2 * WIDTH, scale=0.3), "b": normal(4, COUNT, WIDTH)}
X, WEIGHTS = normal(5, ROWS, WIDTH), normal(6, ROWS, 1)


class Parts:
    """What an MLP is made of. Each mask is computed anew, as a helper in a model would do."""

    def __init__(self, p, x, w, sizes, real):
        self.p, self.x, self.w, self.sizes, self.flags = p, x, w.astype(x.dtype), sizes, real
        self.g, self.u = self.project("g"), self.project("u")

    def project(self, name):
        return lax.ragged_dot(self.x, self.p[name].astype(self.x.dtype), self.sizes)

    def valid(self, h, less=0):
        total = self.sizes.sum() - less if less else self.sizes.sum()
        return jnp.where((jnp.arange(ROWS) < total)[:, None], h, 0)

    def real(self, h, fill=0):
        return jnp.where(self.flags[:, None], h, fill)

    def biased(self, h):
        experts = jnp.searchsorted(self.sizes.cumsum(), jnp.arange(ROWS), "right")
        return h + jnp.take(self.p["b"].astype(h.dtype), experts, axis=0)


def clamped(gate, up):
    return silu(jnp.minimum(gate, 0.75)) * (jnp.clip(up, -0.5, 1) + 1)


def halves(y):
    gate, up = jnp.split(y, 2, -1)
    return silu(gate) * up


def by_iota(m, h):
    return lax.select(lax.broadcasted_iota(int, h.shape, 0) >= 7, jnp.zeros_like(h), h)


FUSED = {
    "before the activation": lambda m: jnp.square(relu(m.real(m.u))),
    "on the gate": lambda m: m.real(gelu(m.g)) * m.u,
    "inside the activation": lambda m: jnp.square(m.real(relu(m.u))),
    "valid rows, before the biases": lambda m: clamped(*(m.biased(m.valid(y)) for y in (m.g, m.u))),
    "on both, with an offset": lambda m: clamped(m.real(m.g), m.real(m.u)),
    "after the clamp": lambda m: silu(m.real(jnp.minimum(m.g, 0.5))) * m.u,
    "before the split": lambda m: halves(m.real(checkpoint_name(m.project("both"), "kept"))),
    "negated": lambda m: silu(jnp.where(~m.flags[:, None], 0, m.biased(m.g))) * m.u,
    "as a product": lambda m: gelu(m.flags[:, None] * m.u),
    "of the full shape": lambda m: silu(by_iota(m, m.g)) * m.u,
    "two masks": lambda m: silu(m.real(m.g)) * m.valid(m.u, less=3),
    "weights on the gate": lambda m: m.real(silu(m.g) * m.w) * (m.u / 4),
}
LOOK_ALIKES = {
    "filled with ones": lambda m: silu(m.real(m.g, 1)) * m.u,
    "before the offset": lambda m: clamped(m.g, m.real(m.u)),
    "before the bias": lambda m: silu(m.biased(m.real(m.g))) * m.u,
    "fewer than the valid rows": lambda m: clamped(m.g, m.valid(m.u, less=1)),
    "only in the sigmoid": lambda m: m.g * jax.nn.sigmoid(m.real(m.g)) * m.u,
    "by column": lambda m: silu(jnp.where(jnp.arange(WIDTH) < m.sizes[0], m.g, 0)) * m.u,
    "by the rows' own values": lambda m: jnp.where(m.u.sum(1, keepdims=True) > 0, silu(m.u), 0),
    "a weight inside": lambda m: silu(m.g * m.w) * m.u,
    "one or the other": lambda m: silu(m.real(m.g, m.u)) * m.u,
}


def model_of(hidden):
    def model(p, x, w):
        # Behind a barrier, they are data to the pass.
        sizes, real = lax.optimization_barrier((SIZES, REAL))
        return lax.ragged_dot(hidden(Parts(p, x, w, sizes, real)), p["d"].astype(x.dtype), sizes)

    return model


def is_one_chain(hidden):
    with exact_h100():
        layers = layers_of(te.swap_function(model_of(hidden), Identity()), PARAMS, X, WEIGHTS)
    return any("lu" in word for word in layers["d"].fused_with)


def assert_exact(hidden, x=X):
    """The results are NaN in the same places. If in none, finite gradients are stock's."""
    model = model_of(hidden)
    with exact_h100():
        actual, expected = (
            jax.jit(pulled_back(fn))(PARAMS, x, WEIGHTS)
            for fn in (te.swap_function(model, Identity()), model)
        )
    np.testing.assert_array_equal(np.isnan(actual[0]), np.isnan(expected[0]))
    if np.isnan(expected[0]).any():
        actual, expected = actual[:1], expected[:1]
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        ours, theirs = (np.asarray(y)[np.isfinite(theirs)] for y in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(initial=0))
    return expected[0]


@pytest.mark.parametrize("name", FUSED | LOOK_ALIKES)
def test_what_is_one_chain(name):
    assert is_one_chain((FUSED | LOOK_ALIKES)[name]) == (name in FUSED)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.sampled
def test_values_and_gradients_are_stocks(name):
    assert assert_exact(FUSED[name]).any()


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.slow
def test_those_of_look_alikes_are_too(name):
    assert assert_exact(LOOK_ALIKES[name]).any()


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        ("on the gate", False),
        ("two masks", False),
        ("as a product", False),
        ("on both, with an offset", True),
        ("before the split", True),
        ("before the activation", True),
    ],
)
@pytest.mark.sampled
def test_a_dropped_row_of_nan_is_hidden_only_where_stock_hides_it(name, hidden):
    y = assert_exact(FUSED[name], X.at[jnp.array([5, ROWS - 1])].set(jnp.nan))
    assert np.isfinite(y).all() == hidden


def test_a_mask_takes_no_kernel():
    def kernels(hidden):
        step = pulled_back(te.swap_function(model_of(hidden), CURRENT))
        with posing_as(H100):
            return cuda_calls(step, PARAMS, X.astype(jnp.bfloat16), WEIGHTS)

    assert kernels(FUSED["on the gate"]) == kernels(lambda m: gelu(m.g) * m.u)


@pytest.mark.parametrize("name", ["on the gate", "valid rows, before the biases"])
def test_on_the_kernels(name, flash):
    model, args = model_of(FUSED[name]), (PARAMS, X.astype(jnp.bfloat16), WEIGHTS)
    actual, expected = (
        jax.jit(pulled_back(fn))(*args) for fn in (te.swap_function(model, "BF16"), model)
    )
    assert_close(*((y, x, p["g"], p["u"], p["d"]) for y, (p, x, _) in (actual, expected)), 0.03)


def test_auto_says_when_only_fusion_is_missing():
    def model(p, x, sizes):
        return lax.ragged_dot(jnp.sin(lax.ragged_dot(x, p["u"], sizes)), p["d"], sizes)

    x, kernel = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((2**16, 1024), (4, 1024, 1024)))
    with te.preview("h100"):
        swapped = te.swap_function(model, "auto")
        layers = layers_of(swapped, {"u": kernel, "d": kernel}, x, jnp.full(4, 2**14))
    assert "too small to gain from FP8 outside a fused MLP" in layers["d"].reason
