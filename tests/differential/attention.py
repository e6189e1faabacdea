"""Attention in many spellings, with masks that leave some rows no key."""

import jax
import jax.numpy as jnp
from jax import lax

from differential.layers import dense

HEADS, HEAD_WIDTH = 4, 8


def _causal(b, tokens):
    index = jnp.arange(tokens)
    return b.pick(
        lambda: jnp.tri(tokens, dtype=bool),
        lambda: index[:, None] >= index,
        lambda: ~(index > index[:, None]),
        lambda: jnp.tril(jnp.ones((tokens + 3, tokens + 3)))[:tokens, :tokens] == 1,
        lambda: (index[:, None] >= index) & (index[:, None] - index < 3),
        lambda: index[:, None] > index,
        lambda: index[:, None] <= index,
    )()


def _hide(b, scores, visible, how=None):
    fill = b.pick(-1e9, -1e9, -1e30)
    if (how or b.pick("select", "select", "add")) == "select":
        return b.pick(
            lambda: jnp.where(visible, scores, fill), lambda: jnp.where(~visible, fill, scores)
        )()
    return scores + ((1.0 - visible) * fill).astype(scores.dtype)


def _bias(b, tokens):
    return b.param(HEADS, tokens, tokens, size=0.5)


# Each takes scores of [batch, heads, queries, keys], a causal mask, and one of left padding.
MASKS = {
    "no mask": lambda b, s, causal, real: s,
    "causal": lambda b, s, causal, real: _hide(b, s, causal),
    "one mask": lambda b, s, causal, real: _hide(b, s, causal & real),
    "two masks": lambda b, s, causal, real: _hide(b, _hide(b, s, causal) * b.pick(1, 0.5), real),
    "selected and added": lambda b, s, causal, real: (
        jnp.where(causal, s, -1e9) + ((1.0 - real) * -1e9).astype(s.dtype)
    ),
    "bias, then mask": lambda b, s, causal, real: _hide(
        b, s + _bias(b, s.shape[-1]), causal & real
    ),
    "mask, then bias": lambda b, s, causal, real: (
        _hide(b, s, causal & real) + _bias(b, s.shape[-1])
    ),
    "soft mask": lambda b, s, causal, real: jnp.where(causal, s, -3.0),
    "soft cap": lambda b, s, causal, real: _hide(b, 2 * jnp.tanh(s / 2), causal),
}


def _weights(b, scores):
    """The weights, and what they must still be divided by."""
    shifted = scores - lax.stop_gradient(scores.max(-1, keepdims=True))
    return b.pick(
        lambda: (jax.nn.softmax(scores), None),
        lambda: (jax.nn.softmax(scores.swapaxes(2, 3), 2).swapaxes(2, 3), None),
        lambda: ((e := jnp.exp(shifted)) * (1 / e.sum(-1))[..., None], None),
        lambda: (e := jnp.exp(scores - scores.max(-1)[..., None]), e.sum(-1)),
        lambda: (jax.nn.softmax(scores, -2), None),
        lambda: ((e := jnp.exp(shifted)) / (1 + e.sum(-1, keepdims=True)), None),
    )()


def attention(b, x, h):
    """x is the residual stream, whose first feature says which tokens are padding."""
    (batch, tokens, width), kv_heads = x.shape, b.pick(HEADS, 2, 1)
    q, k, v = (
        dense(b, h, heads * HEAD_WIDTH).reshape(batch, tokens, heads, HEAD_WIDTH)
        for heads in (HEADS, kv_heads, kv_heads)
    )
    q, scale = b.pick(lambda: (q * 0.4, 1.0), lambda: (q, 0.4))()
    grouped = b.maybe()
    if grouped:
        q = q.reshape(batch, tokens, kv_heads, -1, HEAD_WIDTH)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k).reshape(batch, HEADS, tokens, tokens)
    else:
        repeat = b.pick(jnp.repeat, lambda x, n, axis: jnp.tile(x, (1, 1, n, 1)))
        k, v = (
            repeat(y, HEADS // kv_heads, axis=2)
            if b.mesh != "explicit"
            else jnp.concatenate([y] * (HEADS // kv_heads), 2)
            for y in (k, v)
        )
        scores = b.pick(
            lambda: jnp.einsum("bqhd,bkhd->bhqk", q, k),
            lambda: jnp.einsum("bkhd,bqhd->bhkq", k, q).swapaxes(2, 3),
            lambda: q.swapaxes(1, 2) @ k.transpose(0, 2, 3, 1),
        )()
    real = (jnp.arange(tokens) >= 3 * (x[:, :1, 0] > 0))[:, None, None]
    weights, total = _weights(b, b.one_of(MASKS)(b, scores * scale, _causal(b, tokens), real))
    if b.maybe(0.2):
        kept = jax.random.bernoulli(jax.random.key(0), 0.8, (1, HEADS, tokens, tokens))
        weights = b.pick(
            lambda: weights * (kept / 0.8).astype(x.dtype),
            lambda: jnp.where(kept, weights / 0.8, 0),
        )()
    if b.maybe(0.1):
        weights = weights * b.param(HEADS, size=1.0)[:, None, None]
    if grouped:
        weights = weights.reshape(batch, kv_heads, -1, tokens, tokens)
        y = jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(batch, tokens, HEADS, HEAD_WIDTH)
    else:
        y = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
    y = y if total is None else y / total.swapaxes(1, 2)[..., None]
    return dense(b, y.reshape(batch, tokens, -1), width)
