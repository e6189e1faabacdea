"""Attention on queries, keys and values that are already projected."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from te_plugin.errors import UsageError, check_choice
from te_plugin.flax import parts, sharding
from te_plugin.flax.context import swap_in_force
from te_plugin.flax.masks import Masking, like_scores
from te_plugin.flax.softmax import sink_kind
from te_plugin.ops.arguments import float_array
from te_plugin.ops.attention.api import checked, dropout_bits
from te_plugin.ops.attention.op import FORWARD, attend
from te_plugin.ops.attention.spec import AttentionSpec, call_of
from te_plugin.rewrite.driver import tracing_for
from te_plugin.runtime import resolver
from te_plugin.runtime.registry import REFERENCE, Call
from te_plugin.runtime.resolver import Backend

_PACKING_REPAIR = "Use a bshd layout, with a mask that hides the keys of other sequences."


class _Sink(nn.Module):
    """Holds each head's learnable offset."""

    @nn.compact
    def __call__(self, heads: int) -> jax.Array:
        axes = None, sharding.HEAD, None, None
        init: Callable[..., Any] = nn.with_logical_partitioning(nn.initializers.zeros, axes)
        return self.param("softmax_offset", init, (1, heads, 1, 1), jnp.float32)


def _backend(call: Call) -> Backend:
    swap = tracing_for.value or swap_in_force.value
    if swap and swap.settings.backend == REFERENCE:
        return resolver.PLAIN_JAX
    choice = FORWARD.choose("auto", call)
    if choice.cause and call.operands[0].shape[1] > 1 and resolver.machine().compute_capabilities:
        resolver.warn_once(f"te.flax writes out the attention scores, as {choice.cause}.")
    return choice.backend


class DotProductAttention(nn.Module):
    """softmax(scale_factor * query . key + bias) . value, on [batch, tokens, heads, head_dim].

    A true mask value hides, and a query with no visible key gives zeros. `window_size` is how many
    keys before and after the query are visible, with -1 for all. The layout "bs3hd" packs all three
    arrays into `query`, and "bshd_bs2hd" two into `key`. Scores are always float32.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    dtype: DTypeLike | None = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: Sequence[int] | None = None
    max_segments_per_seq: int | None = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: str = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    score_mod: Callable[..., jax.Array] | None = None
    score_mod_bprop: Callable[..., jax.Array] | None = None
    return_max_logit: bool = False

    @nn.compact
    def __call__(
        self,
        query: jax.Array,
        key: jax.Array | None,
        value: jax.Array | None,
        sequence_descriptor: jax.Array | None = None,
        bias: jax.Array | None = None,
        *,
        deterministic: bool = False,
        mask: jax.Array | None = None,
        score_mod_tensors: Mapping[str, jax.Array] | None = None,
        score_mod_bprop_tensors: Mapping[str, jax.Array] | None = None,
    ) -> jax.Array:
        self._refuse_unsupported(score_mod_tensors, score_mod_bprop_tensors)
        if mask is not None and sequence_descriptor is not None:
            raise UsageError("mask and sequence_descriptor are one argument. Pass one of them.")
        query, key, value = checked(*self._unpacked(query, key, value))
        scores = query.shape[0], query.shape[2], query.shape[1], key.shape[1]
        scale = self.head_dim**-0.5 if self.scale_factor is None else self.scale_factor
        masking = Masking.of(self.attn_mask_type, self.window_size)
        visible = masking.visible(sequence_descriptor if mask is None else mask, scores)
        bias, sink = self._bias(bias, scores, scale), sink_kind(self.softmax_type)
        offset = None if sink == "vanilla" else jnp.zeros((1, 1, 1, 1))
        if sink == "learnable":
            # Transformer Engine's checkpoints have it under this name.
            offset = _Sink(name="_FusedDotProductAttention_0")(self.num_attention_heads)
        rate = 0.0 if deterministic else self.attention_dropout
        kept = dropout_bits(rate, self.make_rng(self.dropout_rng_name) if rate else None, scores)
        arrays = query, key, value, AttentionSpec(float(scale), None, visible, bias, offset, kept)
        out = attend(_backend(call_of(*arrays)), *arrays)
        out = out / (1 - rate) if rate else out
        out = checkpoint_name(out, self.context_checkpoint_name)
        return out.swapaxes(0, 1) if self.transpose_batch_sequence else out

    @nn.nowrap
    def _refuse_unsupported(self, tensors: object, backward_tensors: object) -> None:
        parts.check_rate("attention_dropout", self.attention_dropout)
        parts.refuse(
            self,
            "Pass a bias or a mask instead.",
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
            score_mod_tensors=tensors,
            score_mod_bprop_tensors=backward_tensors,
        )
        parts.refuse(
            self,
            "Leave it out, and shard the batch or the heads.",
            context_parallel_axis=bool(self.context_parallel_axis),
            context_parallel_causal_load_balanced=self.context_parallel_causal_load_balanced,
            context_parallel_strategy=parts.spelled(self.context_parallel_strategy) != "default",
        )
        parts.refuse(self, "Compute it from query and key.", return_max_logit=self.return_max_logit)
        parts.refuse(
            self, _PACKING_REPAIR, max_segments_per_seq=self.max_segments_per_seq not in (None, 1)
        )

    @nn.nowrap
    def _unpacked(self, *given: jax.Array | None) -> list[jax.Array]:
        """Query, key and value as [batch, tokens, heads, head_dim]."""
        layout = parts.spelled(self.qkv_layout)
        if layout in ("t3hd", "thd_t2hd", "thd_thd_thd"):
            raise UsageError(f"te.flax does not support qkv_layout={layout!r}. {_PACKING_REPAIR}")
        layouts = {"bs3hd": (3,), "bshd_bs2hd": (1, 2), "bshd_bshd_bshd": (1, 1, 1)}
        check_choice("qkv_layout", layout, layouts)
        counts, shapes = layouts[layout], [getattr(x, "shape", None) for x in given]
        arrays: list[jax.Array] = []
        for x, count in zip(given, counts, strict=False):
            if x is not None and x.shape[2:-2] == (count,) * (count > 1) and x.ndim >= 4:
                arrays += jnp.unstack(x, axis=2) if count > 1 else [x]
        spare = [
            x for x in given[len(counts) :] if x is not None and x is not given[len(counts) - 1]
        ]
        if len(arrays) != 3 or spare:
            raise UsageError(
                f"query, key and value have the shapes {shapes}, which are not the layout "
                f"{layout!r}. Pass None for each that is packed into the one before it."
            )
        query, key, _ = arrays
        declared = self.num_attention_heads, self.num_gqa_groups or key.shape[2], self.head_dim
        if (found := (query.shape[2], key.shape[2], query.shape[3])) != declared:
            raise UsageError(
                f"num_attention_heads, num_gqa_groups and head_dim are {declared}, and the arrays "
                f"have {found}. Make them agree."
            )
        if self.dtype is not None and jnp.dtype(self.dtype) != query.dtype:
            raise UsageError(
                f"dtype is {jnp.dtype(self.dtype)}, and the query is {query.dtype}. Leave dtype "
                "out: attention computes in that of its inputs."
            )
        return [x.swapaxes(0, 1) if self.transpose_batch_sequence else x for x in arrays]

    @nn.nowrap
    def _bias(
        self, bias: jax.Array | None, scores: tuple[int, ...], scale: float
    ) -> jax.Array | None:
        """The bias, as it is added after the scale."""
        implied = "no_bias" if bias is None else "post_scale_bias"
        kind = parts.spelled(self.attn_bias_type or implied)
        check_choice("attention bias type", kind, ["no_bias", "pre_scale_bias", "post_scale_bias"])
        if (kind == "no_bias") != (bias is None):
            raise UsageError(
                f"The attention bias type is {kind!r}, but the bias or relative embedding that was "
                f"given makes it {implied!r}. Leave the type out, and it follows the bias."
            )
        if bias is None:
            return None
        bias = float_array(like_scores(bias, "bias", scores), "bias")
        return bias * scale if kind == "pre_scale_bias" else bias
