"""An MLP and a layer of experts in plain JAX, with their arrays."""

import jax
import jax.numpy as jnp
from jax import lax

from helpers import (
    normal,
)

MLP = {"up": normal(0, 16, 32) / 4, "down": normal(1, 32, 16) / 4}
X, DCT = normal(4, 8, 16), normal(7, 16, 16) / 4
STACKED = jax.tree.map(lambda w: jnp.stack([w, w[::-1]]), MLP)
GRADS = jax.tree.map(jnp.cos, MLP)


def mlp(p, x):
    return x + jax.nn.gelu(x @ p["up"]) @ p["down"]


def routed(p, x, _):
    picks = lax.top_k(x @ p["router"], 1)[1]
    hidden = jax.nn.relu(jnp.einsum("etd,edh->eth", jnp.stack([x, -x]), p["up"]))
    return x + jnp.where(picks == 0, *jnp.einsum("eth,ehd->etd", hidden, p["down"]))
