"""Softmax and its gradient in plain JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Scores = Float[Array, "batch heads queries keys"]
Hidden = Bool[Array, "#batch 1 queries keys"]


def forward(logits: Scores, hidden: Hidden | None, *, scale: float, causal: bool) -> Scores:
    x = logits.astype(jnp.float32) * scale
    if causal:
        x = jnp.where(jnp.tri(x.shape[2], x.shape[3], dtype=bool)[None, None], x, -jnp.inf)
    if hidden is None:
        return jax.nn.softmax(x).astype(logits.dtype)
    x = jnp.where(hidden, -jnp.inf, x)
    blind = (x == -jnp.inf).all(-1, keepdims=True)
    return jnp.where(blind, 0.0, jax.nn.softmax(jnp.where(blind, 0.0, x))).astype(logits.dtype)


def backward(y: Scores, dy: Scores, *, scale: float, causal: bool) -> Scores:
    del causal
    weights, grad = y.astype(jnp.float32), dy.astype(jnp.float32)
    return (scale * weights * (grad - (weights * grad).sum(-1, keepdims=True))).astype(y.dtype)
