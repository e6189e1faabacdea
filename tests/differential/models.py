"""Blocks on a residual stream, the control flow around them, and whole models."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from differential.attention import attention
from differential.layers import activated, dense, ended, guarded, modulated, norm
from expert_layers import COMBINES, DISPATCHES, MLPS, by_capacity, routed
from losses import FUSED, LEFT, LOOK_ALIKES, by_index

EXTREMES = -(2**31), -100, -1, 2**31 - 1


def _normed(b, x):
    return norm(b, x) if b.maybe(0.8) else x


def mlp(b, x, parallel=False):
    h, column, row = _normed(b, x), *(("column", "row") if parallel else (None, None))
    hidden = b.viewed(activated(b, lambda: dense(b, h, 24, column), parallel), parallel)
    hidden = b.shuffled(hidden) if b.maybe(0.1) and not parallel else hidden
    y = dense(b, hidden, x.shape[-1], row)
    return b.pick(
        lambda: x + y,
        lambda: y + b.viewed(x),
        lambda: h + y,
        lambda: x + y + dense(b, h, x.shape[-1]),
        lambda: b.shuffled(x) + y,
        lambda: x + y * jnp.tanh(h),
    )()


def conditioned(b, x):
    """Two branches, so that the second one's norm reads the first one's sum."""
    condition = x[:, 1:2]
    for _ in range(2):
        h = modulated(b, x, condition) if b.maybe(0.7) else _normed(b, x)
        column, row = ("column", "row") if b.maybe(0.15) else (None, None)
        if column or b.maybe():
            h = activated(b, lambda h=h, column=column: dense(b, h, 24, column), bool(column))
        x = ended(b, x, dense(b, h, x.shape[-1], row), condition)
    return x


def siblings(b, x):
    h, width = _normed(b, x), x.shape[-1]
    first = dense(b, h, width)
    return b.pick(
        lambda: first + dense(b, h, width),
        lambda: first + dense(b, dense(b, h, 8), width),
        lambda: x + dense(b, jax.nn.silu(first) * b.viewed(first), width),
        lambda: x + first * dense(b, b.shuffled(h), width),
        lambda: x + dense(b, jax.nn.gelu(first), width) + first,
    )()


def learned_row(b, x):
    h, width = jnp.tanh(b.param(1, x.shape[-1], size=1.0)), x.shape[-1]
    first, second = (h @ b.param(width, width) for _ in range(2))
    return b.pick(
        lambda: first + second + x,
        lambda: x * (first + jnp.tanh(second)),
        lambda: dense(b, x, width) + first + second,
        lambda: dense(
            b, x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.1) * first + second, width
        ),
    )()


def picked_expert(b, x):
    h, width = jnp.tanh(b.param(x.shape[-1], size=1.0)), x.shape[-1]
    choice = jnp.argmax(h @ b.param(width, 3))
    return x + h @ b.param(3, width, width, size=0.25)[choice]


def experts(b, x):
    if b.mesh == "explicit":
        return mlp(b, x)
    rows = _normed(b, x).reshape(-1, x.shape[-1])
    sizes = jnp.array(b.pick([3, 0, 9], [5, 5, 6], [0, 16, 0]))

    def project(h, width):
        return lax.ragged_dot(h, b.param(3, h.shape[-1], width, size=0.25) * b.pick(1, 0.5), sizes)

    return x + project(activated(b, lambda: project(rows, 24)), x.shape[-1]).reshape(x.shape)


def mixture(b, x):
    """Routed experts in some spelling, or a look-alike. In a shard_map they may be exchanged."""
    if b.mesh == "explicit":
        return mlp(b, x)
    h, count = _normed(b, x).reshape(-1, x.shape[-1]), 4
    # The picks do not depend on the data, so that rounding cannot change them.
    picks = np.random.default_rng(b.pick(*range(99))).integers(count + b.maybe(), size=(len(h), 3))
    picks = np.where(picks < count, picks, b.pick(count, count, EXTREMES[-1]))
    picks = jnp.asarray(picks[:, : b.pick(1, 2, 3)])
    weights = jax.nn.softmax(h @ b.param(x.shape[-1], 3))[:, : picks.shape[1]]

    def param(*shape):
        return b.param(*shape, size=0.25) * b.pick(1, 1, 0.5)

    if b.maybe(0.2):
        b.features.add("capacity")
        y = by_capacity(param, h, picks, weights, count, b.maybe(), b.maybe())
        return x + y.reshape(x.shape)
    spellings = [b.one_of(table) for table in (DISPATCHES, MLPS, COMBINES)]
    exchanged = b.mesh == "shard_map" and b.maybe(0.3)
    axis = "d" if exchanged and b.on("shard_map") else None
    y = routed(param, h, picks, weights, count, *spellings, early=b.maybe(0.3), axis=axis)
    shared = dense(b, h.reshape(x.shape), x.shape[-1]) if b.maybe(0.3) else x
    return shared + y.reshape(x.shape).astype(x.dtype)


def while_under_vmap(b, x):
    w = lax.stop_gradient(b.param(x.shape[-1], x.shape[-1]))

    def one(h):
        steps = 1 + (h[0, 0] > 0)
        return lax.while_loop(
            lambda c: c[0] < steps, lambda c: (c[0] + 1, jnp.tanh(c[1] @ w)), (0 * steps, h)
        )[1]

    return x + (x @ w if b.mesh == "explicit" else jax.vmap(one)(lax.stop_gradient(x)))


@jax.custom_vjp
def _scaled(x, table):
    return x * table[0].astype(x.dtype)


def _scaled_backward(table, dy):
    return lax.fori_loop(0, 2, lambda i, dy: dy * table[i].astype(dy.dtype), dy), None


_scaled.defvjp(lambda x, table: (_scaled(x, table), table), _scaled_backward)


def custom_rule(b, x):
    return x + jax.jit(_scaled)(dense(b, x, x.shape[-1]), jnp.array([0.5, 1.5]))


def empty_prefix(b, x):
    """The same kinds of layer, on no tokens and on all."""
    width = x.shape[-1]
    gain, up, down = b.param(width, offset=1.0), b.param(width, 24), b.param(24, width)
    activation = b.pick(jax.nn.gelu, jax.nn.relu, lambda h: jax.nn.silu(h) * h)

    def layer(x):
        h = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.01) * gain
        return x + activation(h @ up) @ down

    return jnp.concatenate([layer(x[:, :0]), layer(x)], 1)


BLOCKS = {
    "empty prefix": empty_prefix,
    "mlp": mlp,
    "another mlp": mlp,
    "tensor parallel": lambda b, x: mlp(b, x, parallel=True),
    "attention": lambda b, x: x + attention(b, x, _normed(b, x)),
    "more attention": lambda b, x: x + attention(b, x, x),
    "conditioned": conditioned,
    "also conditioned": conditioned,
    "siblings": siblings,
    "learned row": learned_row,
    "picked expert": picked_expert,
    "experts": experts,
    "mixture": mixture,
    "another mixture": mixture,
    "while under vmap": while_under_vmap,
    "custom rule": custom_rule,
}


def _scan(b, block, x):
    first, outer = len(b.declared), b.stack

    def body(x, own):
        b.stack, b.own = (2,), own
        y = block(x)
        b.stack, b.own = outer, {}
        return y, None

    # Only this scan's parameters, which follow the earlier ones, have its length first.
    names = sorted(b.params or ())[first:]
    stacked = {name: b.params[name] for name in names if b.params[name].shape[:1] == (2,)}
    return lax.scan(body, x, stacked, length=2)[0]


def _remat(b, block, x):
    policies = jax.checkpoint_policies
    policy = b.pick(None, policies.dots_saveable, policies.save_only_these_names("kept"))
    return jax.checkpoint(block, policy=policy)(x)


WRAPPERS = {
    "inline": lambda b, block, x: block(x),
    "also inline": lambda b, block, x: block(x),
    "jit": lambda b, block, x: jax.jit(block)(x),
    "remat": _remat,
    "scan": _scan,
    "scan of remat": lambda b, block, x: _scan(b, jax.checkpoint(block), x),
    "cond": lambda b, block, x: lax.cond(
        b.param(1, offset=5.0)[0] > 0, b.branch(block), jnp.sin, x
    ),
}


# JAX cannot tell how the others' gathers and slices are sharded on an Explicit mesh.
_EXPLICIT_LOSSES = "one-hot", "smoothed", "one sum"


def scored(b, x):
    """A table that is looked up, a head that may be tied to it, and a loss or a look-alike."""
    words, count = b.pick(8, 12, 16), x.shape[0] * x.shape[1]
    labels = (jnp.arange(count) * 5 % words).reshape(x.shape[:2])
    table, spellings = b.param(words, x.shape[-1]), {k: v[0] for k, v in (FUSED | LEFT).items()}
    if b.mesh == "explicit":
        spellings = {name: spellings[name] for name in _EXPLICIT_LOSSES}
    else:
        # A custom_vjp written for no mesh gives its constant operands gradients of the wrong type.
        fits = {k: v for k, v in spellings.items() if "rule" not in k or b.mesh != "shard_map"}
        spellings, x = fits | LOOK_ALIKES, x + table[labels // 2]
    h = _normed(b, x)
    logits = b.viewed(h @ table.T if b.maybe() else dense(b, h, words))
    weights = 1.0 + labels % 3
    if b.mesh != "explicit" and b.maybe(0.3):
        b.features.add("extreme labels")
        labels = jnp.where(labels == 2, b.pick(*EXTREMES), labels)
        spellings = {"guarded loss": lambda z, y, w: guarded(b, by_index(z, y)) * w}
        x += table[labels]
    loss = b.one_of(spellings)(jnp.float32(logits), labels, weights)
    return x * jnp.cos(jax.tree.leaves(loss)[0].mean() / 64).astype(x.dtype)


def model(b, x):
    x = x.astype(b.dtype)
    for _ in range(b.pick(1, 2, 2)):
        block, wrap = b.one_of(BLOCKS), b.one_of(WRAPPERS)
        if wrap is WRAPPERS["cond"]:
            x = wrap(b, lambda x, block=block: block(b, x), x)
        else:
            x = wrap(b, b.branch(lambda x, block=block: block(b, x)), x)
    return scored(b, x) if b.maybe(0.2) else x
