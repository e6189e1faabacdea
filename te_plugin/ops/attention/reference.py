"""Attention in plain JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from te_plugin.ops.attention.visibility import Visibility, by_query

Queries = Float[Array, "batch queries heads width"]
Keys = Float[Array, "batch keys kv_heads width"]
Bias = Float[Array, "#batch #heads #queries #keys"]
Mask = Bool[Array, "#batch #heads #queries #keys"]


def attention(
    query: Queries,
    key: Keys,
    value: Keys,
    bias: Bias | None,
    visible: Visibility,
    kept: Mask | None,
    *,
    scale: float,
) -> Queries:
    """Weights that are not `kept` are dropped. A query with no visible key gives zeros."""
    group, lengths = query.shape[2] // key.shape[2], (query.shape[1], key.shape[1])
    key, value = (jnp.repeat(x, group, axis=2) for x in (key, value))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    if bias is not None:
        scores += bias.astype(jnp.float32)
    blind, mask = visible.blind_rows(*lengths), visible.dense(*lengths)
    weights = jax.nn.softmax(jnp.where(mask if blind is None else mask | blind, scores, -jnp.inf))
    weights = weights if kept is None else jnp.where(kept, weights, 0.0)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)
    return out if blind is None else jnp.where(by_query(blind), 0, out)
