"""Rows with no visible key, and NaN and infinity, come out as in stock in every spelling."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import te_plugin as te

from helpers import each_slow, normal

BATCH, TOKENS, HEADS, WIDTH = 2, 16, 2, 16
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
INF = float("inf")
PARAMS = {"unused": np.zeros(1, F32)}
# The second row is padded on the left, so its first queries see no key.
REAL = (np.arange(TOKENS) >= np.array([[0], [5]]))[:, None, None]


def inputs(dtype=BF16, size=1.0, sinks=(1.0, 2.0)):
    """The queries and keys are in quarters, so their scores are exact, and round alike."""
    q, k, v = (normal(seed, BATCH, TOKENS, HEADS, WIDTH) for seed in range(3))
    q, k = (jnp.round(4 * x) / 4 for x in (q, k))
    return {
        "q": (q * size).astype(dtype),
        "k": k.astype(dtype),
        "v": v.astype(dtype),
        "sinks": jnp.array(sinks, F32).reshape(HEADS, 1, 1),
        "bias": jnp.round(normal(3, 1, HEADS, TOKENS, TOKENS) * 2) / 2,
    }


def causal():
    return jnp.tri(TOKENS, dtype=bool)


def offsets(mask, fill, dtype):
    return jnp.where(mask, 0, jnp.array(fill, F32).astype(dtype))


# Each takes the scores, the mask of the real keys, a fill and the arrays.
HIDINGS = {
    "selected": lambda s, real, fill, _: jnp.where(causal() & real, s, fill),
    "added": lambda s, real, fill, _: s + offsets(causal() & real, fill, s.dtype),
    "selected twice": lambda s, real, fill, _: jnp.where(real, jnp.where(causal(), s, fill), fill),
    "added twice": lambda s, real, fill, _: (
        s + offsets(causal(), fill, s.dtype) + offsets(real, fill, s.dtype)
    ),
    "summed": lambda s, real, fill, _: (
        s + (offsets(causal(), fill, s.dtype) + offsets(real, fill, s.dtype))
    ),
    "selected and added": lambda s, real, fill, _: (
        jnp.where(causal(), s, fill) + offsets(real, fill, s.dtype)
    ),
    "doubled": lambda s, real, fill, _: 2 * jnp.where(causal() & real, s, fill),
    "capped": lambda s, real, fill, _: jnp.where(causal() & real, 8 * jnp.tanh(s / 8), fill),
    "in a bias": lambda s, real, fill, arrays: (
        s + (offsets(causal() & real, fill, s.dtype) + arrays["bias"].astype(s.dtype))
    ),
    "after a bias": lambda s, real, fill, arrays: jnp.where(
        causal() & real, s + arrays["bias"].astype(s.dtype), fill
    ),
    "before a bias": lambda s, real, fill, arrays: (
        jnp.where(causal() & real, s, fill) + arrays["bias"].astype(s.dtype)
    ),
}


def spelled(peak=lambda m: m, hide=lambda e, _: e, total=lambda t: t):
    def softmax(s, mask, _):
        e = hide(jnp.exp(s - lax.stop_gradient(peak(s.max(-1, keepdims=True)))), mask)
        return e / total(e.sum(-1, keepdims=True))

    return softmax


def finite(peak):
    return jnp.where(jnp.isfinite(peak), peak, 0)


def nonzero(total):
    return jnp.where(total == 0, 1, total)


def appended(s, _, arrays):
    column = jnp.broadcast_to(arrays["sinks"].astype(s.dtype), (*s.shape[:3], 1))
    return jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1]


def in_the_sum(s, _, arrays):
    sinks = arrays["sinks"].astype(s.dtype)
    peak = lax.stop_gradient(jnp.maximum(s.max(-1, keepdims=True), sinks))
    return (e := jnp.exp(s - peak)) / (e.sum(-1, keepdims=True) + jnp.exp(sinks - peak))


SOFTMAXES = {
    "softmax": lambda s, *_: jax.nn.softmax(s),
    "where=": lambda s, mask, _: jax.nn.softmax(s, where=mask),
    "log-softmax": lambda s, *_: jnp.exp(jax.nn.log_softmax(s)),
    "no maximum": lambda s, *_: (e := jnp.exp(s)) / e.sum(-1, keepdims=True),
    "finite peak": spelled(finite),
    "finite peak, nonzero total": spelled(finite, total=nonzero),
    "peak not -inf, epsilon": spelled(
        lambda m: jnp.where(m == -INF, 0, m), total=lambda t: t + 1e-6
    ),
    "floor, clamped total": spelled(
        lambda m: jnp.maximum(m, -1e20), total=lambda t: jnp.maximum(t, 1e-3)
    ),
    "clamped total": spelled(total=lambda t: jnp.maximum(t, 1e-3)),
    "multiplied exponentials": spelled(hide=jnp.multiply, total=nonzero),
    "selected exponentials": spelled(hide=lambda e, mask: jnp.where(mask, e, 0), total=nonzero),
    "selected exponentials, bare total": spelled(hide=lambda e, mask: jnp.where(mask, e, 0)),
    "appended sinks": appended,
    "sinks in the sum": in_the_sum,
}
UNPROVED = (
    "no maximum",
    "peak not -inf, epsilon",
    "multiplied exponentials",
    "selected exponentials",
)
KEPT = np.random.default_rng(0).random((BATCH, HEADS, TOKENS, TOKENS)) < 0.8
GUARDS = {
    "none": lambda w, _: w,
    "where": lambda w, mask: jnp.where(mask, w, 0),
    "where hidden": lambda w, mask: jnp.where(~mask, 0, w),
    "product": lambda w, mask: w * mask,
    "nan_to_num": lambda w, _: jnp.nan_to_num(w),
    "isnan": lambda w, _: jnp.where(jnp.isnan(w), 0, w),
    "isfinite": lambda w, _: jnp.where(jnp.isfinite(w), w, 0),
    "rows": lambda w, mask: jnp.where(mask.any(-1, keepdims=True), w, 0),
    "product of rows": lambda w, mask: w * mask.any(-1, keepdims=True),
    "where, dropout": lambda w, mask: jnp.where(KEPT, jnp.where(mask, w, 0) * 1.25, 0),
    "dropout, nan_to_num": lambda w, _: jnp.nan_to_num(w * KEPT),
}


def model(hiding="selected", fill=-INF, softmax="softmax", guard="none", dtype=F32, after=None):
    def attention(_, arrays, real):
        q, k, v, mask = *(arrays[name] for name in "qkv"), causal() & real
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) / 4
        scores = HIDINGS[hiding](scores.astype(dtype), real, fill, arrays)
        weights = GUARDS[guard](SOFTMAXES[softmax](scores.astype(F32), mask, arrays), mask)
        out = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
        return after(out) if after else out

    return attention


def results(fn, arrays):
    def run(arrays, real):
        y, pull_back = jax.vjp(lambda arrays: fn(PARAMS, arrays, real), arrays)
        # With noise alone for a cotangent, the sinks' gradient is a sum that nearly cancels.
        dy = jnp.nan_to_num(y) + normal(9, *y.shape, dtype=y.dtype)
        return {"out": y, **pull_back(dy)[0]}

    # XLA may otherwise skip the very roundings that are under test.
    step = jax.jit(run, compiler_options={"xla_allow_excess_precision": False})
    return jax.tree.map(np.float32, step(arrays, REAL))


def reason_of(stock, arrays):
    layers = te.explain(te.swap_function(stock, "BF16"), PARAMS, arrays, REAL).layers
    (layer,) = (each for each in layers if each.kind == "attention")
    return layer.reason if layer.backend == "cuda" else f"left: {layer.reason}"


def assert_as_stock(stock, arrays, *, only=None):
    """Each result is NaN just where stock's is, and close to it elsewhere."""
    assert not (reason := reason_of(stock, arrays)).startswith("left"), reason
    actual, expected = (results(fn, arrays) for fn in (te.swap_function(stock, "BF16"), stock))
    for name in only or expected:
        ours, theirs = actual[name], expected[name]
        np.testing.assert_array_equal(np.isfinite(ours), known := np.isfinite(theirs), name)
        gap, size = (np.linalg.norm(x[known]) for x in (ours - np.where(known, theirs, 0), theirs))
        assert gap <= 0.02 * size + 1e-3, f"{name} is off by {gap:.3g} of {size:.3g}"
    return expected


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.sampled
def test_a_guard_clears_the_nan_of_left_padding_if_it_does_in_stock(flash, guard):
    expected = assert_as_stock(model(guard=guard), inputs())
    assert np.isnan(expected["out"]).any() == (guard == "none" or "product" in guard)


@pytest.mark.parametrize("guard", ["where", "where hidden", "rows"])
def test_a_guard_that_repeats_the_mask_stores_no_bits(flash, guard):
    assert reason_of(model(guard=guard), inputs()).endswith("attention, causal, padding")


@pytest.mark.parametrize("guard", ["where", "none", "nan_to_num"])
@pytest.mark.sampled
def test_an_added_minus_infinity_reaches_the_gradients_as_in_stock(flash, guard):
    assert np.isnan(assert_as_stock(model("added", guard=guard), inputs())["k"]).any()


def test_a_guard_on_the_output_leaves_the_queries_gradient_finite(flash):
    assert np.isfinite(assert_as_stock(model(after=jnp.nan_to_num), inputs())["q"]).all()


@pytest.mark.parametrize("name", ["k", "q"])
@pytest.mark.sampled
def test_a_nan_guard_clears_what_a_nan_in_the_data_makes(flash, name):
    arrays = inputs()
    arrays[name] = arrays[name].at[0, 9, 1, 3].set(jnp.nan)
    expected = assert_as_stock(model(guard="isnan"), arrays, only=["out", "v"])
    assert np.isfinite(expected["out"]).all()


@pytest.mark.parametrize("fill", [-INF, -1e9])
@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.sampled
def test_each_softmax_gives_a_blind_row_its_own_result(flash, softmax, fill):
    assert_as_stock(model(fill=fill, softmax=softmax), inputs())


def test_softmax_with_where_needs_no_other_mask(flash):
    def stock(_, arrays, real):
        scores = jnp.einsum("bqhd,bkhd->bhqk", arrays["q"], arrays["k"]).astype(F32) / 4
        weights = jax.nn.softmax(scores, where=causal() & real).astype(BF16)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, arrays["v"])

    assert reason_of(stock, inputs()).endswith("attention, causal, padding")
    assert not assert_as_stock(stock, inputs())["out"][1, :5].any()


@pytest.mark.parametrize(
    ("sink", "fill", "hiding"),
    [
        (-INF, -1e30, "selected"),
        *((-1e30, -1e30, "selected"), (-1e38, -1e9, "selected")),
        (-INF, -INF, "selected"),
        *((-INF, -1e9, "added"), (-1e9, -1e9, "added twice")),
        (INF, -1e30, "selected"),
        *((-INF, -1e30, "in a bias"), (-INF, -1e9, "after a bias")),
    ],
)
@pytest.mark.parametrize("softmax", ["appended sinks", "sinks in the sum"])
@pytest.mark.sampled
def test_a_sink_that_is_switched_off_or_infinite(flash, softmax, sink, fill, hiding):
    only = ["out", "sinks"] if sink == INF else None
    assert_as_stock(model(hiding, fill, softmax), inputs(sinks=(sink, 2.0)), only=only)


@pytest.mark.parametrize("hiding", ["added", "summed", "in a bias", "added twice"])
@pytest.mark.parametrize(
    ("fill", "dtype"),
    [
        *((fill, F32) for fill in (-1e7, -1e4, -1e6, -1e9)),
        *((fill, dtype) for fill in (-1e4, -1e9) for dtype in (BF16, F16)),
        *((float(jnp.finfo(dtype).min), dtype) for dtype in (F32, BF16, F16)),
    ],
)
@pytest.mark.slow
def test_an_added_mask_rounds_the_scores_of_a_blind_row(flash, hiding, fill, dtype):
    for size in 1, 32:
        assert_as_stock(model(hiding, fill, dtype=dtype), inputs(F16, size))


@pytest.mark.parametrize(("fill", "size"), [(-1e7, 1), (-1e9, 32)])
def test_an_added_mask_leaves_some_of_the_scores(flash, fill, size):
    assert_as_stock(model("added", fill), inputs(F16, size))


@pytest.mark.parametrize("hiding", ["selected", *each_slow("added", "in a bias")])
def test_scores_may_be_lower_than_a_mild_fill(flash, hiding):
    assert_as_stock(model(hiding, -1e4), inputs(size=2**13), only=["out", "v"])


def test_a_guard_that_no_kernel_has_is_left_alone(flash, monkeypatch):
    monkeypatch.setitem(GUARDS, "other", lambda w, _: jnp.nan_to_num(w, nan=1 / TOKENS))
    assert "its weights go through select_n" in reason_of(model(guard="other"), inputs())


@pytest.mark.parametrize("seed", [*range(2), *each_slow(*range(2, 60))])
def test_any_mask_softmax_and_guard_together(flash, seed):
    pick = random.Random(seed).choice
    dtype = pick([F32, F32, BF16, F16])
    fill = pick([-INF, -INF, -1e4, -1e7, -1e9, -1e30, float(jnp.finfo(dtype).min)])
    hiding, softmax, guard = (pick(list(table)) for table in (HIDINGS, SOFTMAXES, GUARDS))
    arrays = inputs(pick([BF16, F16]), sinks=(pick([1.0, -INF, -1e30]), 2.0))
    # Nothing is proved of a test for NaN after these.
    if ("total" in softmax or softmax in UNPROVED) and ("nan" in guard or guard == "isfinite"):
        guard = "where"
    if "exponentials" in softmax and hiding == "in a bias":
        hiding = "after a bias"
    print(hiding, fill, softmax, guard, dtype, arrays["sinks"].ravel())
    assert_as_stock(model(hiding, fill, softmax, guard, dtype), arrays)
