"""Attention with its norm, its projections and its cache."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, TypeVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from te_plugin.errors import UsageError, check_choice
from te_plugin.flax import parts
from te_plugin.flax.attention import DotProductAttention
from te_plugin.flax.context import Autocasting
from te_plugin.flax.dense import DenseGeneral, LayerNormDenseGeneral
from te_plugin.flax.masks import Masking
from te_plugin.flax.parts import Initializer
from te_plugin.flax.positions import rotate
from te_plugin.flax.sharding import (
    HEAD,
    HIDDEN,
    HIDDEN_TP,
    W_FSDP,
    W_JOINED,
    W_TP,
    W_WHOLE,
    constrain,
    token_axes,
)

_NORMAL = nn.initializers.variance_scaling(1.0, "fan_in", "normal")
_ADAPTABLE = ("qkv_proj", "output_proj", "mlp")

M = TypeVar("M", bound=nn.Module)


class _SharedFields(TypedDict):
    use_bias: bool
    bias_init: Initializer
    enable_low_rank_adaptation: bool
    low_rank_adaptation_dim: int
    low_rank_adaptation_alpha: float | None
    dtype: DTypeLike


def is_adapted(scope: str | None, part: str) -> bool:
    """Whether a `low_rank_adaptation_scope` takes in one of the adaptable parts."""
    name = parts.spelled(scope)
    exclusions = [f"exclude_{other}" for other in _ADAPTABLE]
    check_choice("low_rank_adaptation_scope", name, ["none", "all", *_ADAPTABLE, *exclusions])
    return name in ("all", part) or (name in exclusions and name != f"exclude_{part}")


def _rows(x: jax.Array | None, start: jax.Array, queries: int, keys: int) -> jax.Array | None:
    """Of a mask or bias with a row for every place in the cache, the rows of this step."""
    if x is None or x.ndim < 2 or x.shape[-2] != keys:
        return x
    return lax.dynamic_slice_in_dim(x, start, queries, x.ndim - 2)


class MultiHeadAttention(Autocasting):
    """A norm, the projections to query, key and value, attention, and a projection back.

    It is self-attention if `inputs_q` and `inputs_kv` are the same object, which also decides the
    parameters. It returns a pair, whose second part is the norm's output or None. Scores are
    divided by the root of `head_dim` only with `scale_attn_logits`.

    With `decode`, `init` makes a cache as long as its input, and each later call appends to it.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Initializer | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: Sequence[float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: DTypeLike = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = None
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False
    window_size: Sequence[int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Callable[..., jax.Array] | None = None
    score_mod_bprop: Callable[..., jax.Array] | None = None
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None

    def __post_init__(self) -> None:
        for old, new in (
            ("num_heads", "num_attention_heads"),
            ("dropout_rate", "attention_dropout"),
        ):
            if getattr(self, old) is not None:
                warnings.warn(
                    f"{old} is an older name. Use {new}.", DeprecationWarning, stacklevel=3
                )
                setattr(self, new, getattr(self, old))
        for old, new in (
            ("output_layernorm", "input_layernorm"),
            ("apply_residual_connection_post_layernorm", "return_layernorm_output"),
            ("fuse_qkv", "fuse_qkv_params"),
        ):
            repair = f"Transformer Engine no longer obeys it either. Use {new}."
            parts.refuse(self, repair, **{old: getattr(self, old) is not None})
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
        score_mod_tensors: Mapping[str, jax.Array] | None = None,
        score_mod_bprop_tensors: Mapping[str, jax.Array] | None = None,
        _start: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        # `_start` is how TransformerLayer tells its cross-attention where decoding has got to.
        self._check(inputs_q, inputs_kv)
        query, key, value, normalized = self._project(inputs_q, inputs_kv)
        cached = decode and self.has_variable("cache", "cache_index")
        start = self.get_variable("cache", "cache_index") if cached else _start
        if self.enable_rotary_pos_emb:
            options = self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method
            place = 0 if start is None else start
            query = rotate(query, place, *options)
            key = rotate(key, place if cached else 0, *options)
        if decode:
            key, value = self._through_cache(key, value)

        mask_type, window = self.attn_mask_type, self.window_size
        if start is not None:
            batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
            written = jnp.arange(keys)[None, None, None] < (start + queries if cached else keys)
            if cached:
                mask, bias = (_rows(x, start, queries, keys) for x in (mask, bias))
                # Past the end of the cache there is no right answer, so let none look like one.
                query = jnp.where(start + queries > keys, jnp.nan, query)
            scores = batch, self.num_attention_heads, queries, keys
            visible = Masking.of(mask_type, window).visible(mask, scores, start)
            mask, mask_type, window = ~(visible.dense(queries, keys) & written), "padding", None

        context = DotProductAttention(
            head_dim=self.head_dim,
            num_attention_heads=self.num_attention_heads,
            attention_dropout=self.attention_dropout,
            attn_mask_type=mask_type,
            attn_bias_type=self.attn_bias_type,
            dropout_rng_name=self.dropout_rng_name,
            float32_logits=self.float32_logits,
            scale_factor=None if self.scale_attn_logits else 1.0,
            window_size=window,
            softmax_type=self.softmax_type,
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
        )(
            *(query, key, value, mask, bias),
            deterministic=deterministic,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        out = DenseGeneral(
            inputs_q.shape[-1],
            kernel_init=self.kernel_init or _NORMAL,
            kernel_axes=(W_TP, W_FSDP),
            bias_axes=(W_WHOLE,),
            input_axes=(*token_axes(bool(self.transpose_batch_sequence)), HIDDEN_TP),
            name="out",
            **self._shared("output_proj"),
        )(self._transposed(lax.collapse(context, 2)))
        out = parts.fusible_name(out, "out_proj")
        return out, normalized if self.return_layernorm_output else None

    @nn.nowrap
    def _check(self, inputs_q: jax.Array, inputs_kv: jax.Array) -> None:
        if (inputs_q.ndim, inputs_kv.ndim) != (3, 3) or inputs_q.dtype != inputs_kv.dtype:
            given = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (inputs_q, inputs_kv))
            raise UsageError(f"The inputs are {given}. Pass [batch, tokens, width] of one dtype.")
        heads, groups = self.num_attention_heads, self.num_gqa_groups
        if groups is not None and (groups < 1 or heads % groups):
            raise UsageError(f"num_gqa_groups is {groups}. Give a divisor of the {heads} heads.")

    @nn.nowrap
    def _transposed(self, x: jax.Array) -> jax.Array:
        """From the caller's order of batch and tokens to batch first, or back."""
        return x.swapaxes(0, 1) if self.transpose_batch_sequence else x

    @nn.nowrap
    def _shared(self, part: str) -> _SharedFields:
        return {
            "use_bias": self.use_bias,
            "bias_init": self.bias_init,
            "enable_low_rank_adaptation": is_adapted(self.low_rank_adaptation_scope, part),
            "low_rank_adaptation_dim": self.low_rank_adaptation_dim,
            "low_rank_adaptation_alpha": self.low_rank_adaptation_alpha,
            "dtype": self.dtype,
        }

    @nn.nowrap
    def _project(
        self, inputs_q: jax.Array, inputs_kv: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
        """Query, key and value as [batch, tokens, heads, head_dim], and the norm's output."""
        heads, groups = self.num_attention_heads, self.num_gqa_groups or self.num_attention_heads
        init, sequence_first = self.kernel_init or _NORMAL, bool(self.transpose_batch_sequence)

        def query_init(key: jax.Array, shape: parts.Shape, dtype: DTypeLike) -> jax.Array:
            return init(key, shape, dtype) / (self.head_dim**0.5 if self.scaled_query_init else 1.0)

        def layer(cls: Callable[..., M], name: str, heads: int, *inits: Initializer) -> M:
            joined = (len(inits),) if len(inits) > 1 else ()
            axes = (W_JOINED, W_TP) if joined else (W_TP,)
            return cls(
                features=(*joined, heads * self.head_dim),
                kernel_init=parts.stacked(*inits) if joined else inits[0],
                kernel_axes=(W_FSDP, *axes),
                bias_axes=axes,
                name=name,
                **self._shared("qkv_proj"),
            )

        gathered = (*token_axes(sequence_first), HIDDEN)
        normed = functools.partial(
            LayerNormDenseGeneral,
            enable_layernorm=self.input_layernorm,
            layernorm_type=self.layernorm_type,
            epsilon=self.layernorm_epsilon,
            zero_centered_gamma=self.zero_centered_gamma,
            scale_axes=(W_WHOLE,),
            ln_bias_axes=(W_WHOLE,),
            return_layernorm_output=True,
            layernorm_input_axes=(
                *token_axes(sequence_first, self.enable_sequence_parallel),
                HIDDEN,
            ),
            dot_input_axes=gathered,
        )
        if self.fuse_qkv_params and inputs_q is inputs_kv and heads == groups:
            packed, normalized = layer(normed, "qkv", heads, query_init, init, init)(inputs_q)
            projected = jnp.unstack(checkpoint_name(packed, "combined_qkv_proj"), axis=2)
        else:
            query, normalized = layer(normed, "query", heads, query_init)(inputs_q)
            assert normalized is not None
            source = normalized if inputs_q is inputs_kv else inputs_kv
            plain = functools.partial(DenseGeneral, input_axes=gathered)
            if self.fuse_qkv_params:
                packed = layer(plain, "kv", groups, init, init)(source)
                rest = jnp.unstack(checkpoint_name(packed, "combined_kv_proj"), axis=2)
            else:
                rest = tuple(
                    checkpoint_name(layer(plain, name, groups, init)(source), f"{name}_proj")
                    for name in ("key", "value")
                )
            projected = checkpoint_name(query, "query_proj"), *rest

        def by_head(x: jax.Array) -> jax.Array:
            x = x.reshape(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim)
            return constrain(self._transposed(x), (*token_axes(False), HEAD, HIDDEN))

        query, key, value = map(by_head, projected)
        return query, key, value, normalized

    @nn.nowrap
    def _through_cache(self, key: jax.Array, value: jax.Array) -> Sequence[jax.Array]:
        """All keys and values so far. The call that makes the cache leaves it empty."""
        making, new = not self.has_variable("cache", "cache_index"), (key, value)
        index = self.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
        caches = [
            self.variable("cache", name, jnp.zeros_like, self._transposed(x))
            for name, x in zip(("cached_key", "cached_value"), new, strict=True)
        ]
        if making:
            return new
        for cache, x in zip(caches, new, strict=True):
            old = self._transposed(cache.value)
            if x.shape[1] > old.shape[1] or x[:, :0].shape != old[:, :0].shape:
                raise UsageError(
                    f"The cache is {old.shape}, batch first, and this step has {x.shape}. Call "
                    "init with decode=True on inputs of this batch and of the full length."
                )
            filled = lax.dynamic_update_slice_in_dim(old, x.astype(old.dtype), index.value, 1)
            cache.value = self._transposed(filled)
        index.value += key.shape[1]
        return [self._transposed(cache.value).astype(key.dtype) for cache in caches]
