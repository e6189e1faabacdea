"""A spec's model in plain JAX, with its parameters and its batch. Nothing here knows te_plugin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

PICKS = 2
_ACTIVATIONS = {
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "squared relu": lambda x: jnp.square(jax.nn.relu(x)),
}
_POLICIES = {"all but dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable}


def parameters(spec):
    """No gain is one and no bias zero, where mistakes could hide."""
    s, rng = spec.sizes, np.random.default_rng(spec.seed)

    def normal(size, *shape, mean=0):
        values = rng.standard_normal(shape, np.float32)
        values *= size
        return (values + mean if mean else values).astype(jnp.dtype(spec.stored_as), copy=False)

    def dense(depth, features, *experts, size=1.0):
        bias = {"bias": normal(0.1, *experts, features)} if spec.biases else {}
        return {"kernel": normal(size * depth**-0.5, *experts, depth, features), **bias}

    def norm():
        shift = {"shift": normal(0.1, s.width)} if spec.centered else {}
        return {"gain": normal(0.1, s.width, mean=1), **shift}

    def layer():
        q, kv, experts = s.heads * s.head_width, s.kv_heads * s.head_width, [spec.experts]
        experts = experts if spec.experts else []
        widths = {"qkv": q + 2 * kv} if spec.joined_qkv else {"q": q, "k": kv, "v": kv}
        own = {name: dense(s.width, width) for name, width in widths.items()}
        # The softmax cancels the keys' bias, so its gradient would be nothing but rounding.
        own.get("k", {}).pop("bias", None)
        own |= {
            name: dense(s.width, s.hidden, *experts) for name in ["up", "gate"][: 1 + spec.gated]
        }
        own |= {"router": {"kernel": dense(s.width, *experts)["kernel"]}} if experts else {}
        own |= {"out": dense(q, s.width), "down": dense(s.hidden, s.width, *experts, size=0.5)}
        if spec.rotary == "normed halves":
            own |= {name: normal(0.1, s.head_width, mean=1) for name in ("q_gain", "k_gain")}
        return own | {"norm1": norm(), "norm2": norm()}

    layers = [layer() for _ in range(spec.layers)]
    return {
        "embed": normal(s.width**-0.5, s.words, s.width),
        "places": normal(0.5, s.length, s.width),
        "layers": jax.tree.map(lambda *xs: np.stack(xs), *layers) if spec.scan else layers,
        "norm": norm(),
        **({} if spec.tied else {"head": dense(s.width, s.words)}),
    }


def batch_of(spec):
    """Each array starts with the microbatches. Words follow Zipf's law; the last is common."""
    s, rng = spec.sizes, np.random.default_rng([spec.seed, 1])
    rows, place = (spec.microbatches, s.batch), np.arange(s.length)
    words = (s.words ** rng.random((*rows, s.length + 1))).astype(np.int32) - 3
    padding = rng.integers(1, s.length // 2, (*rows, 1))
    real = {"left padding": place >= padding, "right padding": place < s.length - padding}
    real = real.get(spec.mask, np.ones((*rows, s.length), bool))
    batch = {
        "tokens": words[..., :-1] % s.words,
        "labels": words[..., 1:] % s.words,
        "real": real,
        # Padding counts in half of the models, so that what a blind row gives matters.
        "weights": np.float32(real | (spec.seed % 2 == 1)),
    }
    if spec.mask == "packed":
        batch["documents"] = (rng.random(real.shape) < 5 / s.length).cumsum(-1, dtype=np.int32)
    if spec.mask == "given":
        sees = rng.random((*rows, s.length, 1)) < 0.9
        batch["mask"] = sees & (rng.random((*rows, s.length, s.length)) < 0.6)
    if spec.experts:
        # These settle each token's experts, so that no rounding sends it to another. The groups
        # are uneven, and in some models the first is empty.
        order = rng.gumbel(size=(*real.shape, spec.experts)) + np.linspace(0, 1, spec.experts)
        order[..., 0] -= 100 * (spec.seed % 3 == 0)
        batch["leanings"] = np.float32(2 * order.argsort(-1).argsort(-1))
    return batch


def _dense(own, x):
    y = x @ own["kernel"].astype(x.dtype)
    return y + own["bias"].astype(x.dtype) if "bias" in own else y


def _norm(own, x):
    y = x.astype(jnp.float32)
    y = y - y.mean(-1, keepdims=True) if "shift" in own else y
    y = y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-5) * own["gain"]
    return (y + own["shift"] if "shift" in own else y).astype(x.dtype)


def _rotated(spec, gain, x):
    x = x if gain is None else _norm({"gain": gain}, x)
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    wide, cos, sin = x.astype(jnp.float32), jnp.cos(angles), jnp.sin(angles)
    if spec.rotary == "pairs":
        a, b = wide[..., ::2], wide[..., 1::2]
        return (
            jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)
        )
    a, b = jnp.split(wide, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _visible(spec, batch):
    """It broadcasts to [batch, heads, queries, keys]."""
    place = jnp.arange(spec.sizes.length)
    causal = place[:, None] >= place
    match spec.mask:
        case "causal":
            return causal
        case "window":
            return causal & (place[:, None] - place < spec.sizes.length // 3)
        case "left padding":
            return causal & batch["real"][:, None, None]
        case "right padding":
            return batch["real"][:, None, None]
        case "packed":
            return causal & (
                batch["documents"][:, None, :, None] == batch["documents"][:, None, None]
            )
        case "given":
            return batch["mask"][:, None]
    return None


def _attend(spec, q, k, v, visible):
    if spec.hiding == "library" and not spec.soft_cap:
        if spec.mask == "causal":
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)
        mask = None if visible is None else lax.broadcast_to_rank(visible, 4)
        return jax.nn.dot_product_attention(q, k, v, mask=mask)
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    scores = 4 * jnp.tanh(scores / 4) if spec.soft_cap else scores
    if visible is None:
        weights = jax.nn.softmax(scores)
    elif spec.hiding == "added":
        weights = jax.nn.softmax(scores + jnp.where(visible, 0, -1e9))
    elif spec.hiding == "zeroed":
        weights = jnp.where(visible, jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), 0)
    else:
        weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def _attention(spec, own, x, batch):
    s = spec.sizes
    if spec.joined_qkv:
        cuts = np.cumsum([s.heads, s.kv_heads]) * s.head_width
        parts = jnp.split(_dense(own["qkv"], x), cuts, -1)
    else:
        parts = [_dense(own[name], x) for name in "qkv"]
    q, k, v = (part.reshape(s.batch, s.length, -1, s.head_width) for part in parts)
    if spec.rotary:
        q, k = _rotated(spec, own.get("q_gain"), q), _rotated(spec, own.get("k_gain"), k)
    y = _attend(spec, q, k, v, _visible(spec, batch))
    return _dense(own["out"], y.reshape(s.batch, s.length, -1))


def _mlp(spec, own, x, project=_dense):
    activation = _ACTIVATIONS[spec.activation]
    if spec.gated:
        return project(own["down"], activation(project(own["gate"], x)) * project(own["up"], x))
    return project(own["down"], activation(project(own["up"], x)))


def _experts(spec, own, x, batch):
    tokens = x.reshape(-1, x.shape[-1])
    shares = jax.nn.softmax(_dense(own["router"], tokens).astype(jnp.float32))
    _, picks = lax.top_k(shares + batch["leanings"].reshape(shares.shape), PICKS)
    order, sizes = jnp.argsort(picks.ravel()), jnp.bincount(picks.ravel(), length=spec.experts)

    def project(own, rows):
        y = lax.ragged_dot(rows, own["kernel"].astype(x.dtype), sizes)
        # Gathered in float32, as a scatter-add of thousands of rows in 16 bits is far from exact.
        if "bias" in own:
            y += own["bias"].astype(jnp.float32)[picks.ravel()[order]].astype(x.dtype)
        return y

    rows = _mlp(spec, own, tokens[order // PICKS], project)[jnp.argsort(order)]
    weights = jnp.take_along_axis(shares, picks, -1).astype(x.dtype)
    return (rows.reshape(len(tokens), PICKS, -1) * weights[..., None]).sum(1).reshape(x.shape)


def _layer(spec, batch, x, own):
    x = x + _attention(spec, own, _norm(own["norm1"], x), batch)
    y = _norm(own["norm2"], x)
    return x + (_experts(spec, own, y, batch) if spec.experts else _mlp(spec, own, y)), None


def _token_losses(spec, logits, labels):
    logits = 20 * jnp.tanh(logits / 20) if spec.soft_cap else logits
    if spec.loss == "gather":
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    if spec.loss == "smoothed":
        targets = optax.smooth_labels(jax.nn.one_hot(labels, spec.sizes.words), 0.1)
        return optax.softmax_cross_entropy(logits, targets)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses + 1e-3 * jax.nn.logsumexp(logits, -1) ** 2 if spec.loss == "z-loss" else losses


def loss(spec, params, batch):
    """The mean loss of one microbatch, and each token's."""
    x = params["embed"].astype(jnp.float32)[batch["tokens"]] * spec.sizes.width**0.5 / 8
    x = (x + params["places"]).astype(spec.dtype)
    layer = functools.partial(_layer, spec, batch)
    layer = jax.checkpoint(layer, policy=_POLICIES.get(spec.remat)) if spec.remat else layer
    if spec.scan:
        x, _ = lax.scan(layer, x, params["layers"])
    else:
        x = functools.reduce(lambda x, own: layer(x, own)[0], params["layers"], x)
    x = _norm(params["norm"], x)
    logits = x @ params["embed"].astype(x.dtype).T if spec.tied else _dense(params["head"], x)
    losses = _token_losses(spec, logits.astype(jnp.float32), batch["labels"])
    return (losses * batch["weights"]).sum() / batch["weights"].sum(), losses


def step_of(spec, loss):
    """The losses, and the gradient summed over the microbatches."""
    # Float16 needs a loss scale, or its gradients underflow.
    scale = 4.0 * spec.sizes.batch * spec.sizes.length if spec.dtype == "float16" else 1.0

    def scaled(params, batch):
        mean, each = loss(params, batch)
        return scale * mean, {"loss": mean, "token losses": each}

    def step(params, batches):
        def add(total, batch):
            gradient, losses = jax.grad(scaled, has_aux=True)(params, batch)
            return optax.tree.add(total, gradient), losses

        total = optax.tree.zeros_like(params, jnp.float32)
        if spec.microbatches == 1:
            total, losses = add(total, jax.tree.map(lambda x: x[0], batches))
        else:
            total, losses = lax.scan(add, total, batches)
        return {**losses, "gradient": total}

    return step
