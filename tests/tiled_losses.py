"""Heads and losses that are tiled by hand inside a custom_vjp, as f(x, w, labels, bias, weights).

A `flaw` names a mistake to plant.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

IGNORED = -100


def ruled(forward, backward):
    """`forward` gives the results and what to save, and `backward` the gradients by name."""
    call = jax.custom_vjp(lambda *args: forward(*args)[0])

    def saving(*args):
        results, saved = forward(*args)
        return results, (args, saved)

    def pulling(residuals, cotangents):
        found = backward(*residuals[0], residuals[1], cotangents)
        pairs = zip(("x", "w", "labels", "bias", "weights"), residuals[0], strict=True)
        return tuple(found[name].astype(a.dtype) if name in found else None for name, a in pairs)

    call.defvjp(saving, pulling)
    return call


def padded(array, axis, tile, fill=0):
    widths = [(0, -n % tile * (d == axis)) for d, n in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=fill)


def product(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def by_words(flaw=None, cap=None, tile=16, masked=-jnp.inf):
    """A fori_loop over the vocabulary with a running maximum. It gives (loss, log-sum-exp)."""

    def block(x, w, start, masks=True):
        columns = lax.dynamic_slice_in_dim(padded(w, 1, tile), start, tile, 1)
        z, ids = product(x, columns), start + jnp.arange(tile)
        z = z if cap is None else cap * jnp.tanh(z / cap)
        slope = 1 if cap is None or flaw == "no slope of the cap" else 1 - (z / cap) ** 2
        return columns, jnp.where(ids < w.shape[1], z, masked) if masks else z, slope, ids

    def loop(rule, w, step, state):
        tiles = -(-w.shape[1] // tile)
        first, stop = flaw == f"{rule} skips a tile", tiles + (flaw == f"{rule} repeats a tile")
        return lax.fori_loop(
            int(first), stop, lambda i, s: step(jnp.minimum(i, tiles - 1) * tile, *s), state
        )

    def forward(x, w, labels, *_):
        def step(start, peak, total, picked):
            _, z, _, ids = block(x, w, start, flaw != "padding is not masked")
            new = jnp.maximum(peak, z.max(1))
            total *= 1 if flaw == "the sum is not rescaled" else jnp.exp(peak - new)
            hit = ids == labels[:, None] + (flaw == "forward label is off by one")
            total += jnp.exp(z - new[:, None]).sum(1)
            return new, total, picked + jnp.where(hit, z, 0).sum(1)

        zeros = jnp.zeros_like(labels, jnp.float32)
        peak, total, picked = loop("forward", w, step, (zeros + masked, zeros, zeros))
        lse = peak + jnp.log(total)
        return (lse - picked, lse), jnp.roll(lse, 1) if flaw == "another token's sum" else lse

    def backward(x, w, labels, bias, weights, lse, cotangents):
        g, g_lse = cotangents
        both = {"lse's cotangent is dropped": g, "cotangents are swapped": g_lse}.get(
            flaw, g + g_lse
        )
        sign = {"wrong sign": -1, "wrong factor": 1.001}.get(flaw, 1)

        def step(start, dx, dw):
            columns, z, slope, ids = block(x, w, start)
            hit = ids == labels[:, None] - (flaw == "backward label is off by one")
            hit &= labels[:, None] != 7 if flaw == "one word is never a target" else True
            d = jnp.exp(z - lse[:, None]) * both[:, None] - sign * hit * g[:, None]
            d = (jnp.clip(d, -0.5, 0.5) if flaw == "clipped" else d) * slope
            d = d.astype(jnp.float8_e4m3fn if flaw == "rounded to FP8" else x.dtype).astype(x.dtype)
            rows = slice(flaw == "dw lacks a token", None)
            own = product(x[rows].T, d[rows])
            return dx + product(d, columns.T), lax.dynamic_update_slice_in_dim(dw, own, start, 1)

        zeros = (jnp.zeros_like(a, jnp.float32) for a in (x, padded(w, 1, tile)))
        dx, dw = loop("backward", w, step, tuple(zeros))
        dw = dw[:, 1 : w.shape[1] + 1] if flaw == "dw is shifted" else dw[:, : w.shape[1]]
        changes = {
            "dw is decayed": lambda: {"w": dw + 0.1 * w},
            "dw is scaled": lambda: {"w": dw * 0.5},
            "a column of dw is frozen": lambda: {"w": dw.at[:, 3].set(0)},
            "dx is scaled": lambda: {"x": dx * 2},
            "a row of dx is frozen": lambda: {"x": dx.at[5].set(0)},
            "the weights get a gradient": lambda: {"weights": g},
        }
        return {"x": dx, "w": dw} | changes.get(flaw, dict)()

    return ruled(forward, backward)


def by_tokens(flaw=None, tile=16, mode="clip", drops=False):
    """A scan over tokens, with a bias, a gather and a scatter. A negative label has no loss."""

    def chunks(*arrays):
        return [padded(a, 0, tile).reshape(-1, tile, *a.shape[1:]) for a in arrays]

    def forward(x, w, labels, bias, _):
        def one(chunk):
            z = product(chunk[0], w) + bias
            picked = jnp.take_along_axis(z, chunk[1][:, None], 1, mode=mode)[:, 0]
            return jnp.where(chunk[1] < 0, 0, jax.nn.logsumexp(z, 1) - picked)

        losses = lax.map(one, chunks(x, labels))
        return (losses[::-1] if flaw == "chunks are reversed" else losses).ravel()[: len(x)], None

    def backward(x, w, labels, bias, weights, _, g):
        def step(totals, chunk):
            rows, own, g = chunk
            g = g if drops else jnp.where(own < 0, 0, g)
            z = product(rows, w) + (0 if flaw == "backward lacks the bias" else bias)
            d = (jax.nn.softmax(z) * g[:, None]).at[jnp.arange(tile), own].add(-g, mode=mode)
            kept = flaw != "dw is of the last chunk"
            return (totals[0] * kept + product(rows.T, d), totals[1] + d.sum(0)), product(d, w.T)

        zeros = jnp.zeros_like(w, jnp.float32), jnp.zeros_like(bias, jnp.float32)
        (dw, db), dx = lax.scan(step, zeros, chunks(x, labels, g))
        found = {"x": dx.reshape(-1, x.shape[1])[: len(x)], "w": dw}
        return found if flaw == "the bias gets no gradient" else found | {"bias": db}

    return ruled(forward, backward)


def unrolled(x, w, labels, bias, weights, tile=32):
    """Python loops over slices of a [words, width] table. The label's row is looked up."""
    starts = range(0, w.shape[1], tile)

    def forward(x, table, labels, *_):
        parts = [jax.nn.logsumexp(product(x, table[i : i + tile].T) * 0.5, 1) for i in starts]
        lse = functools.reduce(jnp.logaddexp, parts)
        return lse - (x * table[labels]).sum(1) * 0.5, lse

    def backward(x, table, labels, bias, weights, lse, g):
        g, parts = g[:, None] * 0.5, []
        dx = -g * table[labels]
        for i in starts:
            d = jnp.exp(product(x, table[i : i + tile].T) * 0.5 - lse[:, None]) * g
            dx += product(d, table[i : i + tile])
            parts.append(product(d.T, x))
        return {"x": dx, "w": jnp.concatenate(parts).at[labels].add(-g * x, mode="clip")}

    return ruled(forward, backward)(x, w.T, labels, bias, weights)


def early_gradients(flaw=None, tile=16):
    """A mean over the labels that are not ignored. The forward rule computes the gradients."""

    def forward(x, w, labels, *_):
        count = jnp.maximum((labels != IGNORED).sum(), 1)
        rows, ids = padded(x, 0, tile), padded(labels, 0, tile, IGNORED)

        def step(state):
            start, total, dx, dw = state
            own, chunk = (lax.dynamic_slice_in_dim(a, start, tile) for a in (ids, rows))
            logs, kept = jax.nn.log_softmax(product(chunk, w)), own != IGNORED
            hot = jax.nn.one_hot(own, w.shape[1])
            d = (jnp.exp(logs) * hot.sum(1, keepdims=True) - hot) * kept[:, None]
            d /= len(x) if flaw == "the gradient has another divisor" else count
            dx = lax.dynamic_update_slice_in_dim(dx, product(d, w.T), start, 0)
            return start + tile, total - (logs * hot).sum(), dx, dw + product(chunk.T, d)

        state = 0, 0.0, jnp.zeros_like(rows, jnp.float32), jnp.zeros_like(w, jnp.float32)
        _, total, dx, dw = lax.while_loop(lambda s: s[0] < len(rows), step, state)
        return total / count, (dx[: len(x)], dw)

    def backward(x, w, labels, bias, weights, saved, g):
        return {"x": saved[0] * g, "w": saved[1] * (1 if flaw == "dw lacks the cotangent" else g)}

    return ruled(forward, backward)


def by_autodiff(x, w, labels, bias, weights, smoothing=0.0):
    """A weighted mean with a z-loss, in chunks of each sequence. JAX differentiates each chunk."""

    def chunks(*arrays):
        return [a.reshape(2, -1, 5, *a.shape[2:]).swapaxes(0, 1) for a in arrays]

    def total(x, w, labels, weights):
        z = jnp.einsum("bsh,hv->bsv", x, w).astype(jnp.float32)
        if smoothing:
            targets = optax.smooth_labels(jax.nn.one_hot(labels, w.shape[1]), smoothing)
            losses = optax.softmax_cross_entropy(z, targets)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(z, labels)
        return ((losses + 0.01 * jax.nn.logsumexp(z, -1) ** 2) * weights).sum()

    def forward(x, w, labels, bias, weights):
        sums = lax.map(lambda c: total(c[0], w, *c[1:]), chunks(x, labels, weights))
        return sums.sum() / weights.sum(), None

    def backward(x, w, labels, bias, weights, _, g):
        def step(dw, chunk):
            _, pull_back = jax.vjp(lambda x, w: total(x, w, *chunk[1:]), chunk[0], w)
            dx, own = pull_back(g / weights.sum())
            return dw + own, dx

        dw, dx = lax.scan(step, jnp.zeros_like(w), chunks(x, labels, weights))
        return {"x": dx.swapaxes(0, 1).reshape(x.shape), "w": dw}

    x, labels, weights = (a.reshape(2, -1, *a.shape[1:]) for a in (x, labels, weights))
    return ruled(forward, backward)(x, w, labels, bias, weights)


def by_both(x, w, labels, bias, weights, rows=20, tile=24):
    """Tiles of tokens and of words, and a mask. Each tile's log-sum-exp is stacked."""
    words, starts = w.shape[1], np.arange(0, w.shape[1], tile)

    def tiles(w):
        return starts, padded(w, 1, tile).reshape(len(w), -1, tile).transpose(1, 0, 2)

    def chunks(*arrays):
        return [padded(a, 0, rows).reshape(-1, rows, *a.shape[1:]) for a in arrays]

    def block(x, start, columns):
        return jnp.where(start + jnp.arange(tile) < words, product(x, columns), -jnp.inf)

    def forward(x, w, labels, bias, mask):
        def chunk(x, labels):
            def step(picked, each):
                z, own = block(x, *each), labels - each[0]
                found = z[jnp.arange(rows), jnp.clip(own, 0, tile - 1)]
                inside = (own >= 0) & (own < tile) & (labels < words)
                return picked + jnp.where(inside, found, 0), jax.nn.logsumexp(z, 1)

            picked, parts = lax.scan(step, jnp.zeros(rows), tiles(w), reverse=True)
            return picked, jax.nn.logsumexp(parts, 0)

        picked, lse = (a.ravel()[: len(x)] for a in jax.vmap(chunk)(*chunks(x, labels)))
        return jnp.where(mask, lse - picked, 0), lse

    def backward(x, w, labels, bias, mask, lse, g):
        def step(dx, each):
            def chunk(dw, arrays):
                x, labels, lse, g = arrays
                p = jnp.exp(block(x, *each) - lse[:, None])
                d = (p - jax.nn.one_hot(labels - each[0], tile)) * g[:, None]
                return dw + product(x.T, d), product(d, each[1].T)

            dw, own = lax.scan(chunk, jnp.zeros(each[1].shape), chunks(x, labels, lse, g * mask))
            return dx + own.reshape(-1, len(w))[: len(x)], dw

        dx, dw = lax.scan(step, jnp.zeros(x.shape), tiles(w))
        return {"x": dx, "w": dw.transpose(1, 0, 2).reshape(len(w), -1)[:, :words]}

    return ruled(forward, backward)(x, w, labels, bias, weights > 0.3)


def overlapping(flaw=None, tile=32):
    """The last tile is moved back to fit, and masks what the one before it had. A weighted mean."""

    def block(x, w, i):
        start = jnp.minimum(i * tile, w.shape[1] - tile)
        columns, ids = lax.dynamic_slice_in_dim(w, start, tile, 1), start + jnp.arange(tile)
        fresh = (ids >= i * tile) | (flaw == "the overlap counts twice")
        return columns, ids, fresh, jnp.where(fresh, x @ columns, jnp.finfo(jnp.float32).min)

    def forward(x, w, labels, bias, weights):
        def step(i, state):
            peak, total, picked = state
            _, ids, fresh, z = block(x, w, i)
            new = jnp.maximum(peak, z.max(1))
            total *= jnp.where(jnp.isfinite(peak), jnp.exp(peak - new), 0)
            own = jnp.where(fresh & (ids == labels[:, None]), z, -jnp.inf).max(1)
            return new, total + jnp.exp(z - new[:, None]).sum(1), jnp.maximum(picked, own)

        zeros = jnp.zeros(len(x))
        state = zeros - jnp.inf, zeros, zeros - jnp.inf
        peak, total, picked = lax.fori_loop(0, -(-w.shape[1] // tile), step, state)
        return ((peak + jnp.log(total) - picked) * weights).mean(), (peak, total)

    def backward(x, w, labels, bias, weights, saved, g):
        def step(i, state):
            columns, ids, fresh, z = block(x, w, i)
            d = jnp.exp(z - saved[0][:, None]) / saved[1][:, None] - (ids == labels[:, None])
            d = jnp.where(fresh, d, 0) * (g * weights / len(x))[:, None]
            return state[0] + d @ columns.T, state[1].at[:, ids].add(x.T @ d)

        state = jnp.zeros_like(x), jnp.zeros_like(w)
        return dict(zip("xw", lax.fori_loop(0, -(-w.shape[1] // tile), step, state), strict=True))

    return ruled(forward, backward)


def chunked(of_logits):
    """Any loss of a chunk's logits, labels and weights."""

    def losses(x, w, labels, weights):
        arrays = [a.reshape(5, -1, *a.shape[1:]) for a in (x, labels, weights)]
        return lax.map(lambda c: of_logits(c[0] @ w, *c[1:]), arrays).ravel()

    def backward(x, w, labels, bias, weights, _, g):
        pull_back = jax.vjp(lambda x, w: losses(x, w, labels, weights), x, w)[1]
        return dict(zip("xw", pull_back(g), strict=True))

    return ruled(lambda x, w, labels, _, weights: (losses(x, w, labels, weights), None), backward)


def plain(z, labels):
    return optax.softmax_cross_entropy_with_integer_labels(z, labels)


# Each has its true gradient, and differs from a cross-entropy only where samples rarely are.
LOOK_ALIKES = {
    "clamped logits": lambda z, y, _: plain(jnp.minimum(z, 50.0), y),
    "a clamped loss": lambda z, y, _: jnp.minimum(plain(z, y), 50.0),
    "NaN becomes 0": lambda z, y, _: jnp.nan_to_num(plain(z, jnp.clip(y, 0, 5))),
    "one word is masked": lambda z, y, _: plain(z.at[:, 9].set(-jnp.inf), y),
    "rows are masked": lambda z, y, w: plain(jnp.where(w[:, None] > 0, z, -1e30), y),
    "the first token's weight": lambda z, y, w: plain(z, y) * w[0],
    "a mean in each chunk": lambda z, y, w: plain(z, y) * w / w.sum(),
    "a guarded division": lambda z, y, w: jnp.where(w > 0, plain(z, jnp.clip(y, 0, 5)) / w, 0),
}

FUSED = {
    "by words": by_words(),
    "soft cap": by_words(cap=3.0),
    "masked by a number": by_words(masked=-1e30),
    "a last tile of one word": by_words(tile=41),
    "by tokens": by_tokens(),
    "a last chunk of one token": by_tokens(tile=7),
    "NaN outside": by_tokens(mode="fill"),
    "ignored labels get a gradient": by_tokens(drops=True),
    "unrolled": unrolled,
    "early gradients": early_gradients(),
    "autodiff": by_autodiff,
    "smoothed": functools.partial(by_autodiff, smoothing=0.1),
    "by both": by_both,
    "overlapping": overlapping(),
    "a mask hides NaN": chunked(lambda z, y, w: jnp.where(w > 0.3, plain(z, y), 0)),
    "log of a softmax": chunked(lambda z, y, _: -jnp.log(jax.nn.softmax(z)[jnp.arange(len(y)), y])),
    "mapped rows": chunked(lambda z, y, _: -jax.vmap(lambda a, i: a[i])(jax.nn.log_softmax(z), y)),
}

_OF_WORDS = [
    *(f"{rule} {how} a tile" for rule in ("forward", "backward") for how in ("skips", "repeats")),
    *(f"{rule} label is off by one" for rule in ("forward", "backward")),
    *("padding is not masked", "the sum is not rescaled", "another token's sum"),
    *("wrong sign", "wrong factor", "cotangents are swapped", "no slope of the cap"),
    *("one word is never a target", "clipped", "rounded to FP8", "the weights get a gradient"),
    *("dw lacks a token", "dw is shifted", "dw is decayed", "dw is scaled", "dx is scaled"),
    *("a column of dw is frozen", "a row of dx is frozen"),
]
_OF_TOKENS = [
    *("chunks are reversed", "dw is of the last chunk"),
    *("backward lacks the bias", "the bias gets no gradient"),
]
_OF_EARLY = ["the gradient has another divisor", "dw lacks the cotangent"]
FLAWED = (
    {flaw: by_words(flaw, cap=3.0) for flaw in _OF_WORDS}
    | {flaw: by_tokens(flaw) for flaw in _OF_TOKENS}
    | {flaw: early_gradients(flaw) for flaw in _OF_EARLY}
    | {flaw: overlapping(flaw) for flaw in ["the overlap counts twice"]}
    | {name: chunked(loss) for name, loss in LOOK_ALIKES.items()}
)
