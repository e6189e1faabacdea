"""Mixtures of experts as people write them, and things that only look like their parts.

A name that starts with "not" must be right, and need not be fused.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

HIDDEN = 24


class Route(NamedTuple):
    """`order` sorts the picks by expert. A pick of `len(sizes)` is dropped."""

    picks: jax.Array
    weights: jax.Array
    order: jax.Array
    sizes: jax.Array

    @property
    def k(self):
        return self.picks.shape[1]

    @property
    def token(self):
        return self.order // self.k

    @property
    def expert(self):
        return self.picks.ravel()[self.order]

    @property
    def weight(self):
        return self.weights.ravel()[self.order][:, None]

    @property
    def live(self):
        return jnp.arange(self.order.size) < self.sizes.sum()

    @property
    def inverse(self):
        return jnp.argsort(self.order)

    def slots(self, y):
        return y.reshape(-1, self.k, y.shape[-1])

    def zeros(self, y):
        return jnp.zeros((len(self.picks), y.shape[-1]), y.dtype)


def with_rules(backward, forward=lambda x, order: x[order], primal=lambda x, order: x[order]):
    """A permutation of rows under a custom_vjp. Each rule gets rows and the order."""
    permute = jax.custom_vjp(primal)
    permute.defvjp(
        lambda x, order: (forward(x, order), order), lambda order, dy: (backward(dy, order), None)
    )
    return permute


permuted = with_rules(
    lambda dy, order: permuted(dy, jnp.argsort(order)), lambda x, order: permuted(x, order)
)

DISPATCHES = {
    "with its own gradient": lambda r, x: permuted(jnp.repeat(x, r.k, axis=0), r.order),
    "indexed": lambda r, x: x[r.token],
    "taken": lambda r, x: jnp.take(x, r.token, axis=0),
    "repeated": lambda r, x: jnp.repeat(x, r.k, axis=0)[r.order],
    "repeated to a length": lambda r, x: jnp.take(
        jnp.repeat(x, jnp.full(len(x), r.k), 0, total_repeat_length=r.order.size), r.order, axis=0
    ),
    "tiled": lambda r, x: jnp.tile(x, (r.k, 1))[r.order % r.k * len(x) + r.token],
    "masked rows": lambda r, x: jnp.where((r.order % 5 > 0)[:, None], x[r.token], 0),
    "filled": lambda r, x: x.at[r.token + 2].get(mode="fill", fill_value=0),
    "clamped index": lambda r, x: x[r.token * 2],
    "clipped index": lambda r, x: jnp.take(x, r.token - 3, axis=0, mode="clip"),
    "widened": lambda r, x: jnp.float32(x)[r.token].astype(x.dtype),
    "not unweighted": lambda r, x: x[r.token] * r.weight.astype(x.dtype),
    "not filled with zero": lambda r, x: x.at[r.token + 2].get(mode="fill", fill_value=0.5),
    "not in order": lambda r, x: x[r.token].reshape(len(r.token), 2, -1).mT.reshape(-1, x.shape[1]),
}


def _inverse_by_scatter(r):
    return jnp.zeros_like(r.order).at[r.order].set(jnp.arange(r.order.size))


def _by_pick(r, y):
    """The rows of each token's first pick, then those of its second."""
    slots = y[r.inverse.reshape(-1, r.k).T]
    return jnp.einsum("ktd,tk->td", slots, r.weights.astype(y.dtype))


def _read_twice(r, y):
    slots = r.slots(y[r.inverse])
    return (slots * r.weights[..., None]).sum(1) + slots[:, 0]


COMBINES = {
    "einsum": lambda r, y: jnp.einsum(
        "tkd,tk->td", r.slots(y[r.inverse]), r.weights.astype(y.dtype)
    ),
    "product and sum": lambda r, y: (r.slots(y[r.inverse]) * r.weights[..., None]).sum(1),
    "weighted first": lambda r, y: r.slots(jnp.take(y * r.weight, r.inverse, axis=0)).sum(1),
    "mean": lambda r, y: (r.weights[..., None] * r.slots(y[_inverse_by_scatter(r)])).mean(1) * 2.5,
    "by pick": _by_pick,
    "ruled": lambda r, y: (r.slots(permuted(y, r.inverse)) * r.weights[..., None]).sum(1),
    "scattered": lambda r, y: (
        r.slots(jnp.zeros_like(y).at[r.order].set(y)) * r.weights[..., None]
    ).sum(1),
    "masked slots": lambda r, y: jnp.where(
        r.weights[..., None] > 0.3, r.slots(y[r.inverse]), 0
    ).sum(1),
    "scatter-add": lambda r, y: r.zeros(y).at[r.token].add(y * r.weight.astype(y.dtype)),
    "onto a base": lambda r, y: (r.zeros(y) + r.weights[:, :1].astype(y.dtype)).at[r.token].add(y),
    "segment sum": lambda r, y: jax.ops.segment_sum(
        jnp.where(r.live[:, None], y, 0) * r.weight, r.token - 1, len(r.picks)
    ),
    "clipped sum": lambda r, y: r.zeros(y).at[r.token + 2].add(y, mode="clip"),
    "read twice": _read_twice,
    "by width": lambda r, y: (r.slots(y[r.inverse]) * jnp.cos(jnp.arange(y.shape[1]))).sum(1),
    "not a permutation": lambda r, y: (r.slots(y[r.inverse // 2]) * r.weights[..., None]).sum(1),
    "not sorted places": lambda r, y: (r.slots(y[jnp.sort(r.token)]) * r.weights[..., None]).sum(1),
    "not by row": lambda r, y: (
        r.zeros(y).at[r.token].add(y * jnp.cos(jnp.arange(y.shape[1], dtype=y.dtype)))
    ),
    "not a maximum": lambda r, y: r.zeros(y).at[r.token].max(y),
    "not its own norm": lambda r, y: (
        r.zeros(y).at[r.token].add(y * lax.rsqrt(1 + (y * y).sum(1, keepdims=True)))
    ),
}


def _clamped(gate, up):
    gate, up = jnp.minimum(gate, 0.75), jnp.clip(up, -0.5, 1)
    return (up + 1) * (gate * jax.nn.sigmoid(1.702 * gate))


def _swiglu(gate, up):
    return jax.nn.silu(gate) * up


def _stacked(y):
    y = y.reshape(len(y), 2, -1)
    return _swiglu(y[:, 0], y[:, 1])


# Each gets `project(width, biased)`, and gives what the last projection reads.
MLPS = {
    "two weights": lambda p: _swiglu(p(HIDDEN), p(HIDDEN)),
    "no gate": lambda p: jax.nn.gelu(p(HIDDEN, True)),
    "named": lambda p: _swiglu(*(checkpoint_name(p(HIDDEN), "kept") for _ in range(2))),
    "halves": lambda p: _swiglu(*jnp.split(checkpoint_name(p(2 * HIDDEN), "kept"), 2, -1)),
    "sliced": lambda p: _swiglu((y := p(2 * HIDDEN, True))[:, HIDDEN:], y[:, :HIDDEN]),
    "stacked": lambda p: _stacked(p(2 * HIDDEN)),
    "gpt-oss": lambda p: _clamped((y := p(2 * HIDDEN, True))[:, ::2], y[:, 1::2]),
    "clamps": lambda p: _clamped(p(HIDDEN, True), p(HIDDEN, True)),
    "in float32": lambda p: _swiglu(jnp.float32(y := p(HIDDEN)), p(HIDDEN)).astype(y.dtype),
    "not clamped below": lambda p: _swiglu(jnp.maximum(p(HIDDEN), -0.25), p(HIDDEN)),
    "not shifted first": lambda p: _swiglu(p(HIDDEN), jnp.minimum(p(HIDDEN) + 1, 1.25)),
    "not crossed clamps": lambda p: _swiglu(p(HIDDEN), jnp.minimum(jnp.maximum(p(HIDDEN), 1), 0.5)),
    "not clamped after": lambda p: jnp.minimum(_swiglu(p(HIDDEN), p(HIDDEN)), 0.25),
    "not the same rows": lambda p: _swiglu(p(HIDDEN), p(HIDDEN)[::-1]),
    "not private": lambda p: _swiglu(y := p(HIDDEN), p(HIDDEN)) * y.max(1, keepdims=True),
}


def routed(param, x, picks, weights, count, dispatch, mlp, combine, early=False, axis=None):
    """`param(*shape)` makes a weight. If `early`, rows are weighted before the last projection too.

    With an `axis`, they are exchanged along it on both sides of the experts.
    """
    sizes = jnp.bincount(picks.ravel(), length=count + 1)[:count]
    route, biased = Route(picks, weights, jnp.argsort(picks.ravel()), sizes), []

    def exchanged(rows):
        return rows if axis is None else lax.all_to_all(rows, axis, 0, 0, tiled=True)

    def project(h, width, with_bias=False):
        y = lax.ragged_dot(h, param(count, h.shape[1], width).astype(h.dtype), sizes)
        biased.append(with_bias)
        return y + param(count, width).astype(h.dtype)[route.expert] if with_bias else y

    rows = exchanged(dispatch(route, x))
    hidden = mlp(lambda *how: project(rows, *how))
    hidden = hidden * route.weight.astype(hidden.dtype) if early else hidden
    return combine(route, exchanged(project(hidden, x.shape[1], biased[0])))


def by_capacity(param, x, picks, weights, count, indexed=False, biased=False):
    """Each expert takes its 8 best tokens, by a gather or else by one-hot products."""
    shares = (jax.nn.one_hot(picks, count) * weights[..., None]).sum(1).T
    token = jnp.argsort(-(picks[None] == jnp.arange(count)[:, None, None]).sum(-1))[:, :8]
    weight, one_hot = (
        jnp.take_along_axis(shares, token, 1),
        jax.nn.one_hot(token, len(x), dtype=x.dtype),
    )

    def project(h, width):
        y = jnp.einsum("ecd,edf->ecf", h, param(count, h.shape[-1], width).astype(h.dtype))
        return y + param(count, 1, width).astype(h.dtype) if biased and width == HIDDEN else y

    rows = x[token] if indexed else jnp.einsum("ect,td->ecd", one_hot, x)
    y = project(_swiglu(project(rows, HIDDEN), project(rows, HIDDEN)), x.shape[1])
    y = y * weight[..., None].astype(y.dtype)
    return jnp.zeros_like(x).at[token].add(y) if indexed else jnp.einsum("ect,ecd->td", one_hot, y)
