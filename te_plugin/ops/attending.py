"""Scaled dot-product attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from te_plugin import registry, resolver
from te_plugin.errors import UsageError
from te_plugin.numerics.visibility import Visibility, by_query
from te_plugin.ops.dispatch import float_array
from te_plugin.ops.markers import reverse_only
from te_plugin.registry import REFERENCE
from te_plugin.sharding import meshes
from te_plugin.sharding.shards import Shards
from te_plugin.sharding.wrapper import Caller, Layout, sharded


def _reference(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    visible: Visibility,
    kept: jax.Array | None,
    *,
    scale: float,
) -> jax.Array:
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


registry.add_backend("attention", registry.Backend(REFERENCE, _reference))


def attend(backend: str, *arrays: Any, scale: float) -> jax.Array:
    """Takes query, key, value, bias, a Visibility and dropout's mask."""
    if backend == REFERENCE or arrays[0].size == 0:
        return _reference(*arrays, scale=scale)
    run = functools.partial(resolver.implementation("attention", backend).run, scale=scale)
    axes = meshes.varying_axes(*jax.tree.leaves(arrays))
    arrays = reverse_only(jax.tree.map(lambda x: meshes.vary(x, axes), arrays))
    if not meshes.spans_devices(arrays):
        return run(*arrays)
    spec = jax.typeof(arrays[0]).sharding.spec
    return meshes.with_auto_axes(functools.partial(_on_mesh, run), arrays, lambda: spec)


def _names(x: Any, scores: bool = False) -> Any:
    """Only the batch and the heads are split."""
    names = ("b", "h", "_", "_") if scores else ("b", "_", "h", "_")
    return " ".join(name if size > 1 else "_" for name, size in zip(names, x.shape, strict=True))


def _operands(arrays: Any) -> dict[str, Any]:
    names = [*map(_names, arrays[:3]), *jax.tree.map(lambda x: _names(x, True), arrays[3:])]
    return dict(zip(("query", "key", "value", "bias", "mask", "dropout"), names, strict=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_mesh(run: Any, *arrays: Any) -> jax.Array:
    layout = Layout(_operands(arrays), _names(arrays[0]))
    return sharded(lambda _, *arrays: run(*arrays), lambda _: layout, Caller(), *arrays)


def _on_mesh_backward(run: Any, arrays: Any, dy: jax.Array) -> tuple[Any, ...]:
    """It repeats the forward pass, because what cuDNN saves has no layout that we could name."""
    operands = _operands(arrays)
    names = tuple(operands.values())[:4]

    def local(shards: Shards, *given: Any) -> Any:
        grads = jax.vjp(lambda *floats: run(*floats, *given[4:6]), *given[:4])[1](given[6])
        return tuple(
            shards.sum(grad, [name for name in "bh" if name not in (own or "")])
            for grad, own in zip(grads, names, strict=True)
        )

    layout = Layout(operands | {"grad": names[0]}, names)
    return *sharded(local, lambda _: layout, Caller(), *arrays, dy), None, None


_on_mesh.defvjp(lambda run, *arrays: (_on_mesh(run, *arrays), arrays), _on_mesh_backward)


def _check_shapes(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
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


def _like_scores(x: Any, role: str, scores: tuple[int, ...]) -> jax.Array:
    x = jnp.asarray(x)
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise UsageError(f"The {role} is {x.shape}. It must broadcast to the scores, {scores}.")
    return x.reshape(shape)


def _shaped(x: Any, role: str, *shape: int) -> jax.Array:
    if jnp.shape(x) != shape:
        raise UsageError(f"{role} has shape {jnp.shape(x)}. Pass one of shape {shape}.")
    return jnp.asarray(x)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    key_lengths: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:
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
    chosen = resolver.resolve(
        "attention", backend, *map(jax.typeof, arrays), biased=bias is not None
    ).backend
    scale = width**-0.5 if scale is None else float(scale)
    out = attend(chosen, *arrays, bias, visible, kept, scale=scale)
    return out / (1 - dropout_rate) if dropout_rate else out
