"""Masks with one bit for each key."""

import jax.numpy as jnp
from jaxtyping import Array, UInt32

from te_plugin.ops.attention.visibility import Mask

WORD = 32
Bits = UInt32[Array, "#batch #heads #queries words"]


def packed(mask: Mask, keys: int) -> Bits:
    """The first key is the lowest bit, and the bits after the last key are zero."""
    rows = mask.shape[:3]
    whole = jnp.pad(jnp.broadcast_to(mask, (*rows, keys)), [(0, 0)] * 3 + [(0, -keys % WORD)])
    bits = whole.reshape(*rows, whole.shape[3] // WORD, WORD).astype(jnp.uint32)
    return (bits << jnp.arange(WORD, dtype=jnp.uint32).reshape(1, 1, 1, 1, -1)).sum(-1, jnp.uint32)


def unpacked(words: Bits, keys: int) -> Mask:
    bits = words[..., None] >> jnp.arange(WORD, dtype=jnp.uint32).reshape(1, 1, 1, 1, -1) & 1
    return bits.reshape(*words.shape[:3], words.shape[3] * WORD)[..., :keys] != 0
