"""Rotary and relative positions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike

from te_plugin.errors import UsageError, check_choice
from te_plugin.flax import parts
from te_plugin.flax.parts import Initializer
from te_plugin.flax.sharding import Axes


def rotate(
    x: jax.Array, start: jax.Array | int, windows: Sequence[float], pairing: str
) -> jax.Array:
    """Turns pairs of features of [batch, tokens, heads, width] by their place, from `start` on."""
    pairing, (tokens, width) = parts.spelled(pairing), x.shape[1::2]
    check_choice("rotary_pos_emb_group_method", pairing, ["consecutive", "alternate"])
    if width % 2 or len(windows) != 2 or min(windows) <= 0:
        raise UsageError(
            f"Rotary positions got a head_dim of {width} and the windows {windows}. Give an even "
            "head_dim, and the shortest and the longest time scale."
        )
    periods = windows[0] * (windows[1] / windows[0]) ** (np.arange(0, width, 2) / width)
    places = (start + jnp.arange(tokens)).astype(jnp.float32)
    angles = places[None, :, None, None] / periods.astype(np.float32)[None, None, None]
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    pairs, axis = ((-1, 2), -1) if pairing == "consecutive" else ((2, -1), -2)
    a, b = jnp.unstack(x.astype(jnp.float32).reshape(*x.shape[:3], *pairs), axis=axis)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).astype(x.dtype).reshape(x.shape)


def _buckets(distances: np.ndarray, count: int, farthest: int) -> np.ndarray:
    """Half of the buckets hold one distance each. The rest widen geometrically to `farthest`."""
    exact = count // 2
    if not 0 < exact < farthest:
        raise UsageError(
            f"There are {count} buckets for each direction, and max_distance is {farthest}. Give "
            "at least 2, and a max_distance above half of them."
        )
    # T5's float32 arithmetic decides the distances that lie on the edge of a bucket.
    ratio = distances.astype(np.float32) / exact + np.finfo(np.float32).eps
    far = exact + (np.log(ratio) / np.log(farthest / exact) * (count - exact)).astype(np.int32)
    return np.where(distances < exact, distances, np.minimum(far, count - 1))


class RelativePositionBiases(nn.Module):
    """T5's attention bias: a learned number for each head and bucket of distances."""

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    embedding_init: Initializer = nn.linear.default_embed_init
    embedding_axes: Axes = ("heads", "relpos_buckets")
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> jax.Array:
        """[1, heads, queries, keys]. Unless `bidirectional`, later keys count as distance zero."""
        heads, ahead = self.num_attention_heads, np.arange(1 - q_seqlen, k_seqlen + 1)
        shape = heads, self.num_buckets
        table = parts.parameter(
            self, "rel_embedding", self.embedding_init, shape, self.embedding_axes
        )
        if bidirectional:
            half = self.num_buckets // 2
            buckets = _buckets(np.abs(ahead), half, self.max_distance) + half * (ahead > 0)
        else:
            buckets = _buckets(np.maximum(-ahead, 0), self.num_buckets, self.max_distance)
        # Copies of one row, cut one short, slide by a place each. Unlike a gather of the whole
        # matrix, this has a plain sum for a gradient.
        rows = jnp.broadcast_to(table[:, None, buckets], (heads, q_seqlen, ahead.size))
        slid = rows.reshape(heads, -1)[:, :-q_seqlen].reshape(heads, q_seqlen, -1)
        return slid[None, :, :, q_seqlen - 1 :]
