"""`te.ops.attention`."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from te_plugin.errors import UsageError
from te_plugin.ops.arguments import float_array
from te_plugin.ops.attention.op import ATTENTION, attend
from te_plugin.ops.attention.reference import Bias, Keys, Mask, Queries
from te_plugin.ops.attention.visibility import Visibility
from te_plugin.runtime.registry import Call


def _check_shapes(query: Queries, key: Keys, value: Keys) -> None:
    fits = (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and query.shape[::3] == key.shape[::3]
        and query.shape[2] % max(key.shape[2], 1) == 0
        and query.dtype == key.dtype == value.dtype
    )
    if not fits:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (query, key, value))
        raise UsageError(
            f"query, key and value are {given}. Pass [batch, tokens, heads, width] arrays of one "
            "dtype, where the key's heads divide the query's."
        )


def _like_scores(x: ArrayLike, role: str, scores: tuple[int, ...]) -> Array:
    x = jnp.asarray(x)
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise UsageError(f"The {role} is {x.shape}. It must broadcast to the scores, {scores}.")
    return x.reshape(shape)


def _shaped(x: ArrayLike, role: str, *shape: int) -> Array:
    if jnp.shape(x) != shape:
        raise UsageError(f"{role} has shape {jnp.shape(x)}. Pass one of shape {shape}.")
    return jnp.asarray(x)


def attention(
    query: Queries,
    key: Keys,
    value: Keys,
    bias: Bias | None = None,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    key_lengths: Int[Array, " batch"] | None = None,
    segment_ids: Int[Array, "batch tokens"] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    backend: str = "auto",
) -> Queries:
    """softmax(scale * query . key + bias) . value, on [batch, tokens, heads, width] arrays.

    A key is visible where all of these allow it: a true `mask`, as in Flax; `causal`; the `window`
    of that many keys, which ends at the query; the batch's `key_lengths`; and equal `segment_ids`
    of [batch, tokens]. A query with no visible key gives zeros. `scale` defaults to width ** -0.5.
    """
    query, key, value = map(float_array, (query, key, value), ("query", "key", "value"))
    _check_shapes(query, key, value)
    (batch, queries, heads, width), keys = query.shape, key.shape[1]
    scores = batch, heads, queries, keys
    if window is not None and (window < 1 or not causal):
        raise UsageError(
            "A window needs causal=True and a size from 1. For any other, pass a mask."
        )
    if not 0 <= dropout_rate < 1 or (dropout_rate > 0 and dropout_key is None):
        raise UsageError("Dropout needs a dropout_rate from 0 to below 1, and a dropout_key.")

    masks = [] if mask is None else [_like_scores(mask, "mask", scores) != 0]
    if key_lengths is not None:
        lengths = _shaped(key_lengths, "key_lengths", batch)
        masks.append((jnp.arange(keys)[None] < lengths[:, None])[:, None, None])
    if segment_ids is not None:
        ids = _shaped(
            _shaped(segment_ids, "segment_ids", batch, queries), "segment_ids", batch, keys
        )
        masks.append((ids[:, :, None] == ids[:, None, :])[:, None])
    visible = Visibility(
        functools.reduce(jnp.logical_and, masks) if masks else None, causal, window
    )
    bias = None if bias is None else float_array(_like_scores(bias, "bias", scores), "bias")
    kept = None
    if dropout_rate and dropout_key is not None:
        kept = jax.random.bernoulli(dropout_key, 1 - dropout_rate, scores)

    arrays = query, key, value
    chosen = ATTENTION.choose(
        backend, Call(tuple(map(jax.typeof, arrays)), biased=bias is not None)
    ).backend
    scale = width**-0.5 if scale is None else float(scale)
    out = attend(chosen, *arrays, bias, visible, kept, scale=scale)
    return out / (1 - dropout_rate) if dropout_rate else out
