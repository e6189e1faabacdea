"""Attention in many spellings, with masks that leave some rows no key, and guards for those."""

import jax
import jax.numpy as jnp
from jax import lax
from rotations import NO_ROTATIONS, ROTATIONS

from differential.layers import dense

# The kernel turns a part of a head only if that has enough columns.
HEADS, HEAD_WIDTH, TURNED_WIDTH = 4, 8, 32
LEAST, GREATEST = -(2**31), 2**31 - 1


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


def _packed(b, x):
    """A mask from ids and positions, which come from the data."""
    starts, index = x[..., 1] > 0.7, jnp.arange(x.shape[1])
    ids = starts.cumsum(1) % b.pick(2, 100)
    positions = index - lax.cummax(starts * index, axis=1)
    (q, k), (i, j) = ((y[:, None, :, None], y[:, None, None]) for y in (ids, positions))
    return b.pick(
        lambda: q == k,
        lambda: ~(k != q),
        lambda: (q == k) & (q > 0),
        lambda: (q == k) * (k != 0),
        lambda: (q == k) & (j <= i) & (j > i - 3),
        lambda: ~((q != k) | (i < j)),
        lambda: (q == k) & (abs(i - j) < 2),
        lambda: (q == k) | (k == 0),
        lambda: (q - k == 1) | (i == 0),
        lambda: q + 1 == k,
        lambda: q > k,
        lambda: (q != k) & (i // 2 >= j // 2),
        lambda: (q == k) & (index[:, None] // 3 == index // 3),
        lambda: index < starts.sum(1)[:, None, None, None] + 1,
        lambda: q + j >= k + i,
        lambda: q * k > 0,
    )()


def _extreme(b, x):
    """A mask from integers at the ends of their type, which differ between the examples."""
    b.features.add("extreme integers")
    index, ends = jnp.arange(x.shape[1]), (LEAST, LEAST + 2, -2, GREATEST - 3, GREATEST)
    number = jnp.where(x[:, :1, 2] > 0, b.pick(*ends), b.pick(3, *ends))
    positions = b.pick(
        lambda: index + number,
        lambda: jnp.where(x[..., 3] > 0.5, number, index),
        lambda: (index + number).astype(b.pick(jnp.uint32, jnp.int8, jnp.uint16)),
    )()
    q, k, n = positions[:, None, :, None], positions[:, None, None], number[:, None, None]
    return b.pick(
        lambda: abs(index[:, None] - index) < n,
        lambda: index[:, None] - index <= n,
        lambda: index > index[:, None] - n,
        lambda: index < n,
        lambda: k < q,
        lambda: (k <= q) & (k > q - 3),
        lambda: (q - k >= 0) & (q - k < 3),
        lambda: abs(q - k) <= 2,
        lambda: q + 1 == k,
    )()


def _hide(b, scores, visible, how=None):
    fill = b.pick(-1e9, -1e9, -1e30, -1e7)
    if (how or b.pick("select", "select", "add")) == "select":
        return b.pick(
            lambda: jnp.where(visible, scores, fill), lambda: jnp.where(~visible, fill, scores)
        )()
    return b.pick(
        lambda: scores + ((1.0 - visible) * fill).astype(scores.dtype),
        lambda: scores - ((1.0 - visible) * -fill).astype(scores.dtype),
    )()


def _added(visible, dtype):
    return jnp.where(visible, 0, -1e9).astype(dtype)


def _bias(b, tokens):
    return b.param(HEADS, tokens, tokens, size=0.5)


def _heated(b, scores):
    """The last of these factors is each key's own."""
    tokens = scores.shape[-1]
    heat = jnp.exp(_gain(b, *b.pick((1,), (HEADS, 1, 1), (tokens, 1), (tokens,)), offset=0.0))
    return b.pick(jnp.multiply, jnp.divide)(scores, heat)


def _logged(b, scores):
    """A number for each example. The last has a gradient."""
    b.features.add("largest score")
    return b.pick(
        lambda: lax.stop_gradient(scores.max((1, 2, 3))),
        lambda: abs(lax.stop_gradient(scores)).max(-1).mean((1, 2)),
        lambda: lax.stop_gradient(scores.max(2).mean((1, 2))),
        lambda: scores.max((1, 2, 3)),
    )()


# Each takes scores of [batch, heads, queries, keys], a causal mask, and one of padding or ids.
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
    "fill that is an array": lambda b, s, causal, real: jnp.where(
        causal & real, s, _gain(b, *b.pick((1,), (HEADS, 1, 1))) + b.pick(-1e9, -300, -2)
    ),
    "fill for each key": lambda b, s, causal, real: jnp.where(causal, s, _gain(b, len(causal))),
    "temperature": lambda b, s, causal, real: _hide(b, _heated(b, s), causal & real),
    "late temperature": lambda b, s, causal, real: _heated(b, _hide(b, s, causal, "select")),
    "soft cap": lambda b, s, causal, real: _hide(b, 2 * jnp.tanh(s / 2), causal & real),
    "soft cap and bias": lambda b, s, causal, real: _hide(
        b, jnp.tanh(s) + _bias(b, s.shape[-1]), real
    ),
    "late soft cap": lambda b, s, causal, real: 2 * jnp.tanh(_hide(b, s, causal) / 2),
    "sum of masks": lambda b, s, causal, real: (
        s + b.pick(jnp.add, jnp.minimum)(_added(causal, s.dtype), _added(real, s.dtype))
    ),
}


def _sinks(b, lows):
    """Those of the first two heads may be switched off."""
    sinks = b.param(HEADS, 1, 1, size=1.0)
    if b.maybe():
        return sinks
    b.features.add("switched-off sinks")
    return jnp.where(jnp.arange(HEADS)[:, None, None] < 2, b.pick(*lows), sinks)


def _appended_sinks(b, scores):
    sinks = jnp.broadcast_to(_sinks(b, (-jnp.inf, -1e30, -1e9)), (*scores.shape[:3], 1))
    if b.on("explicit"):
        sinks = jax.sharding.reshard(sinks, jax.typeof(scores).sharding)
    joint = b.pick(
        lambda: jnp.concatenate([scores, sinks], -1),
        lambda: jnp.concatenate([sinks, scores], -1),
        lambda: jnp.pad(scores, [(0, 0), (0, 0), (0, 0), (0, 1)]),
    )()
    # Half of these cut off a key, and are no sinks.
    real = b.pick(slice(None, -1), slice(None, -1), slice(1, None))
    shifted = joint - joint.max(-1, keepdims=True)
    return b.pick(
        lambda: (jax.nn.softmax(joint)[..., real], None),
        lambda: (jax.nn.softmax(shifted)[..., real], None),
        lambda: ((e := jnp.exp(shifted))[..., real], e.sum(-1)),
    )()


def _added_sinks(b, scores):
    sinks, off = b.param(HEADS, 1, 1, size=1.0), _sinks(b, (-jnp.inf, -1e32))
    floor, term = b.pick(
        (off, lambda peak: jnp.exp(off - peak)),
        (sinks, lambda peak: jnp.exp(sinks - peak)),
        (0.0, lambda peak: jnp.exp(-peak)),
        (sinks, lambda peak: jnp.exp(sinks)),
        (sinks, lambda peak: jnp.exp(sinks - 0.5 * peak)),
    )
    peak = b.pick(lax.stop_gradient, lambda x: x)(jnp.maximum(scores.max(-1, keepdims=True), floor))
    total = (e := jnp.exp(scores - peak)).sum(-1, keepdims=True) + term(peak)
    return (e / total, None) if b.maybe() else (e, total[..., 0])


def _twice(b, scores):
    """The exponentials are computed again for their sum, perhaps with another peak."""
    b.features.add("exponentials twice")
    peak = lax.stop_gradient(scores.max(-1, keepdims=True))
    total = jnp.exp(scores - b.pick(peak, peak, peak + 0.5)).sum(-1)
    e = jnp.exp(scores - peak)
    return (e / total[..., None], None) if b.maybe() else (e, total)


def _weights(b, scores):
    """The weights, and what they must still be divided by."""
    shifted = scores - lax.stop_gradient(scores.max(-1, keepdims=True))
    return b.pick(
        lambda: (jax.nn.softmax(scores), None),
        lambda: (jax.nn.softmax(scores.swapaxes(2, 3), 2).swapaxes(2, 3), None),
        lambda: ((e := jnp.exp(shifted)) * (1 / e.sum(-1))[..., None], None),
        lambda: (e := jnp.exp(scores - scores.max(-1)[..., None]), e.sum(-1)),
        lambda: (jnp.exp(jax.nn.log_softmax(scores)), None),
        lambda: (jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True)), None),
        lambda: _appended_sinks(b, scores),
        lambda: _appended_sinks(b, scores),
        lambda: _added_sinks(b, scores),
        lambda: _added_sinks(b, scores),
        lambda: _twice(b, scores),
        lambda: _twice(b, scores),
        lambda: (jax.nn.softmax(scores, -2), None),
        lambda: ((e := jnp.exp(shifted)) / (1 + e.sum(-1, keepdims=True)), None),
    )()


def _safe(b, scores, visible):
    peak = lax.stop_gradient(scores.max(-1, keepdims=True))
    peak = b.pick(lambda: jnp.where(jnp.isfinite(peak), peak, 0), lambda: peak.clip(min=-1e20))()
    e = b.pick(lambda e: e, lambda e: e * visible)(jnp.exp(scores - peak))
    total = e.sum(-1, keepdims=True)
    return e / b.pick(lambda: jnp.where(total > 0, total, 1), lambda: total.clip(min=1e-3))()


# Each takes scores that are minus infinity where they are not visible, and leaves no NaN.
GUARDS = {
    "guard by the mask": lambda b, s, visible: jnp.where(visible, jax.nn.softmax(s), 0),
    "guard by rows": lambda b, s, visible: jnp.where(
        visible.any(-1, keepdims=True), jax.nn.softmax(s), 0
    ),
    "guard by another mask": lambda b, s, visible: jnp.where(
        visible & (jnp.arange(s.shape[-1]) != 2), jax.nn.softmax(s), 0
    ),
    "nan_to_num": lambda b, s, visible: jnp.nan_to_num(
        jax.nn.softmax(s), nan=b.pick(0.0, 0.0, 0.1)
    ),
    "guard by isnan": lambda b, s, visible: jnp.where(jnp.isnan(w := jax.nn.softmax(s)), 0, w),
    "softmax with where": lambda b, s, visible: jax.nn.softmax(s, where=visible),
    "safe softmax": _safe,
}


def _guarded(b, scores, causal, real):
    scores = b.pick(
        lambda: scores, lambda: 2 * jnp.tanh(scores / 2), lambda: scores + _bias(b, len(causal))
    )()
    return b.one_of(GUARDS)(b, jnp.where(causal & real, scores, -jnp.inf), causal & real)


def _unit(x, axes=-1):
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + 0.01)


def _gain(b, *shape, offset=1.0):
    return b.param(*shape, size=0.3, offset=offset)


# Each takes [batch, tokens, heads, width]. The rotary kernel can compute the first four.
HEAD_NORMS = {
    "head norm": lambda b, x: _unit(x) * _gain(b, x.shape[-1]),
    "head norm, 1 + gain": lambda b, x: (1 + _gain(b, x.shape[-1], offset=0.0)) * _unit(x),
    "head norm, no gain": lambda b, x: _unit(x),
    "head norm, annotated": lambda b, x: b.annotated(_unit(x) * _gain(b, x.shape[-1])),
    "no head norm": lambda b, x: x,
    "a gain for each head": lambda b, x: _unit(x) * _gain(b, *x.shape[2:]),
    "a norm over all heads": lambda b, x: _unit(x, (2, 3)) * _gain(b, x.shape[-1]),
    "a norm over tokens": lambda b, x: _unit(x, 1) * _gain(b, x.shape[-1]),
    "a centered head norm": lambda b, x: _unit(x - x.mean(-1, keepdims=True)),
    "a shifted head norm": lambda b, x: _unit(x) + _gain(b, x.shape[-1]),
}


def _angles(b, h):
    """[batch or 1, tokens, 1, pairs]: from constants, from a parameter, or from the data."""
    pairs, places = TURNED_WIDTH // 2, jnp.arange(h.shape[1])[None, :, None, None]
    return b.pick(
        lambda: places * 0.7 ** jnp.arange(pairs),
        lambda: places * b.param(pairs, size=0.3),
        lambda: places + h[:, :, None, :pairs],
    )().astype(jnp.float32)


def _turned(b, x, angles):
    norm = b.one_of(HEAD_NORMS if b.maybe(0.4) else dict(list(HEAD_NORMS.items())[:4]))
    spellings = ROTATIONS if b.maybe(0.8) else NO_ROTATIONS
    if b.mesh == "explicit":
        # JAX itself cannot work out the shardings of these.
        scatters = "set by indices", "set out of bounds", "set by data"
        untyped = "selected by tile", "other rows", *scatters
        spellings = {name: fn for name, fn in spellings.items() if name not in untyped}
    turn, x = b.one_of(spellings), norm(b, x)
    if b.maybe(0.3):
        return turn(x.swapaxes(1, 2), angles.swapaxes(1, 2)).swapaxes(1, 2)
    return turn(x, angles)


def _in_heads(x, *shape):
    return x.reshape(*x.shape[:2], *shape or (-1, HEAD_WIDTH))


# Each cuts one projection into queries, keys and values. The first three leave them side by side.
CUTS = {
    "qkv split by heads": lambda x: jnp.split(_in_heads(x), 3, 2),
    "qkv split by features": lambda x: map(_in_heads, jnp.split(x, 3, -1)),
    "qkv unstacked": lambda x: jnp.unstack(_in_heads(x, 3, HEADS, -1), axis=2),
    "vkq": lambda x: jnp.split(_in_heads(x), 3, 2)[::-1],
    "qkv within each head": lambda x: jnp.split(_in_heads(x, HEADS, -1), 3, -1),
}


def _folded(x):
    return lax.collapse(x.swapaxes(1, 2), 0, 2)


def attention(b, x, h):
    """x is the residual stream, whose first features say where padding and documents are."""
    padding = (jnp.arange(x.shape[1]) >= 3 * (x[:, :1, 0] > 0))[:, None, None]
    masks = _causal(b, x.shape[1]), padding if b.maybe(0.35) else b.pick(_packed, _extreme)(b, x)
    attend = b.branch(lambda h, masks: _attention(b, h, masks))
    # Masks are often built once, outside the layers.
    return b.pick(
        lambda: attend(h, masks),
        lambda: attend(h, masks),
        lambda: jax.checkpoint(attend)(h, masks),
        lambda: lax.scan(lambda _, h: (None, jax.checkpoint(attend)(h, masks)), None, h[None])[1][
            0
        ],
    )()


def _attention(b, h, masks):
    (batch, tokens, width), kv_heads = h.shape, b.pick(HEADS, 2, 1)
    key_width = b.pick(HEAD_WIDTH, TURNED_WIDTH)
    if (kv_heads, key_width) == (HEADS, HEAD_WIDTH) and b.maybe(0.7):
        q, k, v = b.one_of(CUTS)(dense(b, h, 3 * HEADS * HEAD_WIDTH))
    else:
        q, k, v = (
            dense(b, h, heads * each).reshape(batch, tokens, heads, each)
            for heads, each in ((HEADS, key_width), (kv_heads, key_width), (kv_heads, HEAD_WIDTH))
        )
    if key_width == TURNED_WIDTH:
        b.features.add("rotary")
        angles = _angles(b, h)
        q, k = 0.5 * _turned(b, q, angles), _turned(b, k, angles)
    q, scale = b.pick(lambda: (q * 0.4, 1.0), lambda: (q, 0.4))()
    grouped = b.maybe()
    if grouped:
        q = q.reshape(batch, tokens, kv_heads, -1, key_width)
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
            lambda: (_folded(q) @ _folded(k).mT).reshape(batch, HEADS, tokens, tokens),
        )()
    if b.maybe(0.15):
        b.features.add("two products")
        other_q, other_k = _in_heads(dense(b, h, HEADS * HEAD_WIDTH)), dense(b, h, HEAD_WIDTH)
        other_q *= b.pick(0.4, 1.0)
        scores += jnp.einsum("bqhd,bkd->bhqk", other_q, other_k)
    logged = _logged(b, scores) if b.maybe(0.15) else None
    if b.maybe(0.25):
        weights, total = _guarded(b, scores * scale, *masks), None
    else:
        weights, total = _weights(b, b.one_of(MASKS)(b, scores * scale, *masks))
    if b.maybe(0.2):
        kept = jax.random.bernoulli(jax.random.key(0), 0.8, (1, HEADS, tokens, tokens))
        weights = b.pick(
            lambda: weights * (kept / 0.8).astype(h.dtype),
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
    y = y if logged is None else y * jnp.tanh(logged / 8)[:, None, None, None]
    return dense(b, y.reshape(batch, tokens, -1), width)
