"""Attention in plain JAX."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, PyTree

from te_plugin.ops.attention import bits
from te_plugin.ops.attention.blocks import Block, block_size, over_blocks
from te_plugin.ops.attention.spec import AttentionSpec, Gradients, Keys, LogSumExp, Queries

Scores = Float32[Array, "batch heads queries keys"]

SCORES_AT_ONCE = 2**26


def for_each_head(x: Keys, heads: int) -> Keys:
    return jnp.repeat(x, heads // max(x.shape[2], 1), axis=2)


def dots(query: Queries, key: Keys) -> Scores:
    key = for_each_head(key, query.shape[2])
    return jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)


def weighted(weights: Scores, value: Keys) -> Queries:
    value = for_each_head(value, weights.shape[1])
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)


def _scores(query: Queries, key: Keys, spec: AttentionSpec) -> Scores:
    scores = spec.scale * dots(query, key)
    if spec.soft_cap is not None:
        scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
    if spec.bias is not None:
        scores += spec.bias.astype(jnp.float32)
    return jnp.where(spec.visible.dense(*scores.shape[2:]), scores, -jnp.inf)


def _dropped(x: Scores, spec: AttentionSpec) -> Scores:
    return x if spec.kept is None else jnp.where(bits.unpacked(spec.kept, x.shape[3]), x, 0.0)


def _in_blocks(
    fn: Callable[..., PyTree], query: Queries, key: Keys, value: Keys, spec: PyTree, *rows: Array
) -> PyTree:
    """`rows` and the results have the queries along axis 1."""
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    sizes = batch, queries, heads, keys
    if (
        not all(isinstance(n, int) for n in sizes)
        or batch * queries * heads * keys <= SCORES_AT_ONCE
    ):
        return fn(query, key, value, spec, *rows)
    # Their gradients are added over the blocks, in float32.
    wide = key.astype(jnp.float32), value.astype(jnp.float32)

    def each(block: Block) -> tuple[PyTree, None]:
        def run() -> PyTree:
            narrow = (x.astype(query.dtype) for x in wide)
            own = block.of_spec(spec, queries, keys)
            return fn(block.of(query, 1), *narrow, own, *block.of(rows, 1))

        return jax.checkpoint(run)(), None

    return over_blocks(each, queries, block_size(batch * heads * keys, SCORES_AT_ONCE))[0]


def _forward(query: Queries, key: Keys, value: Keys, spec: AttentionSpec) -> tuple[Queries, Array]:
    scores = _scores(query, key, spec)
    sinks = -jnp.inf if spec.sinks is None else spec.sinks.astype(jnp.float32)
    peak = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True, initial=-jnp.inf), sinks))
    if (blind := spec.visible.blind_rows(*scores.shape[2:])) is not None:
        peak = jnp.where(blind & (peak == -jnp.inf), 0.0, peak)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sinks - peak)
    out = weighted(_dropped(weights / jnp.where(total == 0, 1.0, total), spec), value)
    return out, lax.stop_gradient(peak + jnp.log(lax.stop_gradient(total)))[..., 0].swapaxes(1, 2)


def forward(
    query: Queries, key: Keys, value: Keys, spec: AttentionSpec
) -> tuple[Queries, LogSumExp]:
    """JAX can differentiate the output."""
    out, log_sum = _in_blocks(_forward, query, key, value, spec)
    return out, log_sum.swapaxes(1, 2)


def _potential(
    query: Queries,
    key: Keys,
    value: Keys,
    spec: AttentionSpec,
    out: Queries,
    log_sum: Array,
    dy: Queries,
) -> Array:
    """A number for each row, whose sum has attention's gradients while `log_sum` is held fixed."""
    log_sum = jnp.where(log_sum == -jnp.inf, 0.0, log_sum).swapaxes(1, 2)[..., None]
    mean = jnp.einsum("bqhd,bqhd->bhq", out, dy, preferred_element_type=jnp.float32)[..., None]
    weights = jnp.exp(_scores(query, key, spec) - log_sum)
    return (weights * (_dropped(dots(dy, value), spec) - mean)).sum(-1).swapaxes(1, 2)


def backward(
    query: Queries,
    key: Keys,
    value: Keys,
    spec: AttentionSpec,
    out: Queries,
    log_sum: LogSumExp,
    dy: Queries,
    *,
    bias_grad: bool,
) -> Gradients:
    """As in a kernel, the weights come from `log_sum`, which counts any sinks."""

    def total(query: Queries, key: Keys, value: Keys, bias: Array | None) -> Array:
        own = dataclasses.replace(spec, bias=bias) if bias_grad else spec
        return _in_blocks(_potential, query, key, value, own, out, log_sum.swapaxes(1, 2), dy).sum()

    wide = [x.astype(jnp.float32) for x in (query, key, value)]
    *grads, bias = jax.grad(total, (0, 1, 2, 3))(*wide, spec.bias if bias_grad else None)
    return Gradients(*(grad.astype(query.dtype) for grad in grads))._replace(bias=bias)
