"""Attention as published models write it: packed, capped, with sinks, or on a kernel already."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from cudnn_calls import cudnn_can_be_traced
from helpers import assert_close, cuda_calls, each_slow, normal, pulled_back
from machines import A100, H100

BATCH, TOKENS, HEADS, WIDTH = 2, 40, 4, 16
BF16 = jnp.bfloat16
QKV = [normal(seed, BATCH, TOKENS, n, WIDTH, dtype=BF16) for seed, n in enumerate((HEADS, 2, 2))]
SINKS = {"sinks": normal(3, HEADS) + 2}
# Padding has the id 0, at either end, and one document comes back.
IDS = np.int32([[1] * 9 + [2] * 20 + [1] * 6 + [0] * 5, [0] * 7 + [5] * 33])


def scores_of(q, k):
    k = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    return jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) / WIDTH**0.5


def values_of(weights, v):
    return jnp.einsum(
        "bhqk,bkhd->bqhd", weights.astype(BF16), jnp.repeat(v, HEADS // v.shape[2], 2)
    )


def sides(x):
    return x[:, None, :, None], x[:, None, None, :]


def causal():
    return jnp.tri(TOKENS, dtype=bool)


def same(ids):
    return jnp.equal(*sides(ids))


def positions_of(ids):
    index = jnp.arange(TOKENS)
    return index - lax.cummax(index * (ids != jnp.roll(ids, 1, 1)), axis=1)


def masked(mask_of, softmax=lambda _, s: jax.nn.softmax(s), cap=lambda s: s):
    def attention(params, ids, q, k, v):
        return values_of(softmax(params, jnp.where(mask_of(ids), cap(scores_of(q, k)), -1e30)), v)

    return attention


def added(bias_of):
    return lambda _, ids, q, k, v: values_of(jax.nn.softmax(scores_of(q, k) + bias_of(ids)), v)


def packed(ids):
    return same(ids) & causal()


def padded(ids):
    return packed(ids) & (sides(ids)[0] > 0)


def sliding(ids):
    query, key = sides(positions_of(ids))
    return same(ids) & (key <= query) & (key > query - 6)


def in_chunks(_):
    rows, columns = (lax.broadcasted_iota(int, (TOKENS, TOKENS), axis) for axis in (0, 1))
    return (rows // 8 == columns // 8) & (rows >= columns)


def appended(params, scores, normalize=jax.nn.softmax):
    sinks = jnp.broadcast_to(params["sinks"][:, None, None], (*scores.shape[:3], 1))
    return normalize(jnp.concatenate([scores, sinks], -1))[..., :-1]


def in_the_sum(params, scores):
    sinks = params["sinks"][:, None, None]
    peak = jnp.maximum(scores.max(-1, keepdims=True), sinks)
    weights = jnp.exp(scores - peak)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(sinks - peak))


def divided_last(params, ids, q, k, v, then=lambda weights: weights):
    scores = jnp.where(padded(ids), scores_of(q, k), -1e30)
    sinks = jnp.broadcast_to(params["sinks"][:, None, None], (*scores.shape[:3], 1))
    joint = jnp.concatenate([scores, sinks], -1)
    weights = jnp.exp(joint - joint.max(-1, keepdims=True))
    total = jnp.moveaxis(weights.sum(-1, keepdims=True), 1, 2)
    return (values_of(then(weights[..., :-1]), v) / total).astype(BF16)


def folded(_, ids, q, k, v):
    q, k, v = (
        lax.collapse(jnp.repeat(x, HEADS // x.shape[2], 2).swapaxes(1, 2), 0, 2) for x in (q, k, v)
    )
    ids = jnp.repeat(ids, HEADS, 0)
    scores = jnp.where((ids[:, :, None] == ids[:, None]) & causal(), q @ k.mT / 4, -1e30)
    return jax.nn.softmax(scores.astype(jnp.float32)).astype(BF16) @ v


def flax_masks(_, ids, q, k, v):
    mask = nn.combine_masks(
        nn.make_attention_mask(ids > 0, ids > 0),
        nn.make_attention_mask(ids, ids, jnp.equal),
        nn.make_causal_mask(ids),
    )
    return nn.dot_product_attention(q[:, :, :2], k, v, mask=mask, force_fp32_for_softmax=True)


def in_scanned_layers(_, ids, q, k, v):
    def layer(q, mask):
        return q + jax.nn.dot_product_attention(q, k, v, mask=mask)

    mask = packed(ids)
    return lax.scan(lambda q, _: (jax.checkpoint(layer)(q, mask), None), q, length=2)[0]


def hiding(mask):
    return jnp.where(mask, 0.0, -1e30)


SPELLINGS = {
    "ids": (masked(packed), "causal, ids"),
    "ids and padding": (masked(padded), "causal, padding, ids"),
    "hidden where they differ": (
        masked(lambda ids: ~(jnp.not_equal(*sides(ids)) | ~causal())),
        "causal, ids",
    ),
    "difference of ids": (masked(lambda ids: jnp.subtract(*sides(ids)) == 0), "ids"),
    "positions": (masked(sliding), "ids"),
    "distance": (masked(lambda ids: abs(jnp.subtract(*sides(positions_of(ids)))) <= 3), "ids"),
    "chunks": (masked(in_chunks), "causal, ids"),
    "a prefix": (masked(lambda ids: causal() | (sides(ids)[1] == 1)), "mask"),
    "flax's masks": (flax_masks, "causal, padding, ids"),
    "added": (added(lambda ids: hiding(padded(ids))), "causal, padding, ids"),
    "a sum of masks": (added(lambda ids: hiding(same(ids)) + hiding(causal())), "causal, ids"),
    "an added prefix": (added(lambda ids: hiding(causal() | (sides(ids)[1] == 1))), "mask"),
    "heads in the batch": (folded, "causal, ids"),
    "built outside the layers": (in_scanned_layers, "causal, ids"),
    "soft cap": (
        masked(padded, cap=lambda s: jnp.tanh(s / 2) * 2),
        "causal, padding, ids, soft cap",
    ),
    "log-softmax": (
        masked(padded, lambda _, s: jnp.exp(jax.nn.log_softmax(s))),
        "causal, padding, ids",
    ),
    "logsumexp": (
        masked(padded, lambda _, s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))),
        "causal, padding, ids",
    ),
    "appended sinks": (masked(padded, appended), "causal, padding, ids, sinks"),
    "sinks, shifted twice": (
        masked(
            packed,
            functools.partial(
                appended, normalize=lambda s: jax.nn.softmax(s - s.max(-1, keepdims=True))
            ),
        ),
        "causal, ids, sinks",
    ),
    "sinks in the sum": (masked(padded, in_the_sum), "causal, padding, ids, sinks"),
    "sinks, divided last": (divided_last, "causal, padding, ids, sinks"),
    "sinks, scaled and divided last": (
        functools.partial(divided_last, then=lambda weights: weights / 0.8),
        "causal, padding, ids, sinks",
    ),
}


def results(fn, sinks=False):
    """Noise alone for a cotangent would make the sinks' gradient a sum that nearly cancels."""

    def run(params, ids, *qkv):
        y, pull_back = jax.vjp(lambda params, *qkv: fn(params, ids, *qkv), params, *qkv)
        return y, pull_back(y + normal(9, *y.shape, dtype=y.dtype))[not sinks :]

    return jax.jit(run)(SINKS, IDS, *QKV)


def reason_of(fn, *args):
    (layer,) = te.explain(te.swap_function(fn, "BF16"), *args).layers
    return layer.reason


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_read_and_gives_the_same_answers(flash, name):
    stock, features = SPELLINGS[name]
    assert reason_of(stock, SINKS, IDS, *QKV) == f"te_plugin flash attention, {features}"
    ours, sinks = te.swap_function(stock, "BF16"), "sinks" in features
    assert_close(results(ours, sinks), results(stock, sinks), 0.02)


@pytest.mark.parametrize("as_bias", [False, True])
def test_a_mask_that_is_an_argument_goes_to_our_kernel(flash, as_bias):
    stock = added(lambda bias: bias) if as_bias else masked(lambda mask: mask)
    mask = hiding(padded(IDS)) if as_bias else padded(IDS)
    assert (
        reason_of(stock, SINKS, mask, *QKV)
        == f"te_plugin flash attention, {'bias' if as_bias else 'mask'}"
    )
    actual, expected = (
        jax.jit(lambda mask, fn=fn: pulled_back(functools.partial(fn, SINKS, mask))(*QKV))(mask)
        for fn in (te.swap_function(stock, "BF16"), stock)
    )
    assert_close(actual, expected, 0.02)


def test_a_mask_built_outside_the_layers_is_never_written(flash):
    def layers(_, ids, q):
        def layer(q, mask):
            return q + jax.nn.dot_product_attention(q, q, q, mask=mask)

        mask = same(ids) & jnp.tri(ids.shape[1], dtype=bool)
        y = lax.scan(lambda q, _: (jax.checkpoint(layer)(q, mask), None), q, length=2)[0]
        return jnp.square(y).sum()

    step = jax.jit(jax.grad(te.swap_function(layers, "BF16"), 2))
    ids, q = (
        jax.ShapeDtypeStruct((1, 2**16), jnp.int32),
        jax.ShapeDtypeStruct((1, 2**16, 1, 64), BF16),
    )
    assert step.lower(SINKS, ids, q).compile().memory_analysis().temp_size_in_bytes < 2**31


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("policy", "calls"),
    [
        (POLICIES.dots_with_no_batch_dims_saveable, 2),
        (POLICIES.dots_saveable, 2),
        (POLICIES.nothing_saveable, 3),
    ],
)
@pytest.mark.parametrize("on_a_mesh", [False, True])
def test_the_forward_kernel_runs_again_only_if_the_policy_says_so(policy, calls, on_a_mesh):
    stock = jax.checkpoint(SPELLINGS["ids"][0], policy=policy)
    if on_a_mesh:
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("d",))
        stock = jax.shard_map(
            stock, mesh=mesh, in_specs=(jax.P(), *[jax.P("d")] * 4), out_specs=jax.P("d")
        )
    with posing_as(H100):
        step = pulled_back(functools.partial(te.swap_function(stock, "BF16"), SINKS, IDS))
        assert cuda_calls(step, *QKV) == ["te_attention"] * calls


def on_cudnn(mask_of, implementation="cudnn", **options):
    def attention(_, ids, *qkv):
        mask = jnp.broadcast_to(mask_of(ids), (BATCH, 1, TOKENS, TOKENS)) if mask_of else None
        return jax.nn.dot_product_attention(
            *qkv, mask=mask, **options, implementation=implementation
        )

    return attention


def test_cudnn_with_a_dense_packed_mask_is_replaced(flash):
    with cudnn_can_be_traced():
        stock = on_cudnn(same, is_causal=True)
        expected = "te_plugin flash attention, causal, ids; in place of cuDNN's kernel"
        assert reason_of(stock, SINKS, IDS, *QKV) == expected
        actual = results(te.swap_function(stock, "BF16"))
    assert_close(actual, results(on_cudnn(same, "xla", is_causal=True)), 0.02)


def test_a_row_that_cudnn_hides_all_from_averages_what_its_own_mask_leaves(flash):
    with cudnn_can_be_traced():
        stock = on_cudnn(lambda ids: same(ids) & (sides(ids)[0] > 0), is_causal=True)
        actual = jax.jit(te.swap_function(stock, "BF16"))(SINKS, IDS, *QKV)
    means = jnp.float32(QKV[2]).cumsum(1) / np.arange(1, TOKENS + 1)[:, None, None]
    assert_close(actual[IDS == 0], jnp.repeat(means, 2, 2)[IDS == 0], 0.01)
    if jax.default_backend() == "gpu":
        assert_close(actual, jax.jit(stock)(SINKS, IDS, *QKV), 0.01)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"is_causal": True, "local_window_size": (9, 0)}]
)
def test_a_plain_call_of_cudnn_gets_our_backward_pass(flash, options):
    with cudnn_can_be_traced():
        stock = on_cudnn(None, scale=0.3, **options)
        reason = reason_of(stock, SINKS, IDS, *QKV)
        actual = results(te.swap_function(stock, "BF16"))
    assert reason.endswith("te_plugin's backward pass; in place of cuDNN's kernel")
    assert_close(actual, results(on_cudnn(None, "xla", scale=0.3, **options)), 0.02)


@pytest.mark.parametrize(("machine", "mask_of"), [(A100, None), (A100, same)])
def test_cudnn_stays_where_it_is_as_fast(machine, mask_of):
    with cudnn_can_be_traced(), posing_as(machine):
        reason = reason_of(on_cudnn(mask_of, is_causal=True), SINKS, IDS, *QKV)
    assert reason == "it is cuDNN's flash attention already"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("with_ids", [*each_slow(False), True])
def test_jaxs_pallas_attention_is_replaced(flash, with_ids):
    pallas = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention", exc_type=ImportError)
    qkv = [normal(seed, BATCH, 128, 2, 32, dtype=BF16) for seed in range(3)]
    ids = np.int32([np.arange(128) // 50, np.arange(128) // 20 % 2])

    def stock(_, ids, *qkv):
        return pallas.mha(*qkv, ids if with_ids else None, 0.2, causal=True, interpret=True)

    features = "causal, ids" if with_ids else "causal; te_plugin's backward pass"
    assert reason_of(stock, SINKS, ids, *qkv).endswith(
        f"{features}; in place of JAX's Pallas kernel"
    )
    actual, expected = (
        jax.jit(lambda ids, fn=fn: pulled_back(functools.partial(fn, SINKS, ids))(*qkv))(ids)
        for fn in (te.swap_function(stock, "BF16"), stock)
    )
    assert_close(actual, expected, 0.02)


@pytest.mark.gpu
def test_a_packed_row_of_65536_tokens_trains():
    """Each document's results are those that it has alone."""
    ids = np.int32(np.arange(2**16) // 5000)[None]
    qkv = [normal(seed, 1, 2**16, 2, 64, dtype=BF16) for seed in range(3)]

    def loss(_, ids, *qkv):
        y = jax.nn.dot_product_attention(*qkv, mask=same(ids), is_causal=True)
        return jnp.square(jnp.float32(y)).sum()

    step = (
        jax.jit(jax.grad(te.swap_function(loss, "BF16"), (2, 3, 4)))
        .lower(SINKS, ids, *qkv)
        .compile()
    )
    assert step.memory_analysis().temp_size_in_bytes < 8 * qkv[0].nbytes
    part = functools.partial(jax.tree.map, lambda x: x[:, 60000:65000])
    alone = jax.jit(jax.grad(loss, (2, 3, 4)))(SINKS, part(ids), *part(qkv))
    assert_close(part(step(SINKS, ids, *qkv)), alone, 0.02)
