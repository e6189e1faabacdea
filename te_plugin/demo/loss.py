"""The decoder's loss, in stock optax."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jaxtyping import Array, Int, PyTree

_BALANCE_WEIGHT = 0.01

# A window has one more token than the context, for the last target.
Rows = Int[Array, "batch window"]


class Packed(NamedTuple):
    """Rows of several documents. `documents` numbers each token's document within its row."""

    tokens: Rows
    documents: Rows


Batch = Rows | Packed


def next_token_loss(model: nn.Module, params: PyTree[Array], batch: Batch) -> jax.Array:
    """The mean cross-entropy. The experts' balance adds to its gradient, and not to its value."""
    tokens, documents = batch if isinstance(batch, Packed) else (batch, None)
    inputs = [rows[:, :-1] for rows in (tokens, documents) if rows is not None]
    logits, sown = model.apply({"params": params}, *inputs, mutable="balance")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    if documents is None:
        loss = losses.mean()
    else:
        # A document's last token says nothing about the next document's first.
        weights = (documents[:, :-1] == documents[:, 1:]).astype(jnp.float32)
        loss = (losses * weights).sum() / jnp.maximum(weights.sum(), 1)
    for term in jax.tree.leaves(sown):
        loss += _BALANCE_WEIGHT * (term - jax.lax.stop_gradient(term))
    return loss
