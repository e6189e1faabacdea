"""A whole transformer layer."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from te_plugin.errors import UsageError, check_choice
from te_plugin.flax import parts
from te_plugin.flax.context import Autocasting
from te_plugin.flax.dense import LayerNorm
from te_plugin.flax.masks import Masking
from te_plugin.flax.mlp import Activation, LayerNormMLP
from te_plugin.flax.multihead import MultiHeadAttention, is_adapted
from te_plugin.flax.parts import Initializer
from te_plugin.flax.positions import RelativePositionBiases
from te_plugin.flax.sharding import (
    HIDDEN,
    HIDDEN_TP,
    W_FSDP,
    W_JOINED,
    W_TP,
    W_WHOLE,
    Axes,
    constrain,
    token_axes,
)

# The fields that the attention blocks take under the same name.
_ATTENTION_FIELDS = (
    *("num_attention_heads", "num_gqa_groups", "attention_dropout", "dropout_rng_name", "dtype"),
    *("layernorm_type", "layernorm_epsilon", "zero_centered_gamma", "use_bias", "bias_init"),
    *("enable_rotary_pos_emb", "rotary_pos_emb_windows", "rotary_pos_emb_group_method"),
    *("low_rank_adaptation_scope", "low_rank_adaptation_dim", "low_rank_adaptation_alpha"),
    *("fuse_qkv_params", "transpose_batch_sequence", "enable_sequence_parallel"),
    *("scale_attn_logits", "scaled_query_init", "window_size", "softmax_type"),
)


class _NormFields(TypedDict):
    layernorm_type: str
    epsilon: float
    zero_centered_gamma: bool
    scale_axes: Axes
    dtype: DTypeLike


class TransformerLayerType(enum.Enum):
    """A DECODER has cross-attention after its self-attention. A decoder-only model has ENCODERs."""

    ENCODER = "encoder"
    DECODER = "decoder"


class TransformerLayer(Autocasting):
    """Self-attention, cross-attention in a decoder, and an MLP, each with a norm and a residual.

    The defaults are T5's in several ways: relative position biases, no biases in the projections,
    and a small initial query kernel in place of scaled scores. A true mask value hides.

    `output_layernorm` moves the self-attention's norm to the end of the layer.
    `apply_residual_connection_post_layernorm` takes each residual from after its block's norm.
    `drop_path` drops the self-attention and the MLP for whole examples.
    """

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Sequence[str | Activation] = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType | str = TransformerLayerType.ENCODER
    self_attn_mask_type: str = "causal"
    self_attn_bias_type: str | None = None
    enable_relative_embedding: bool = True
    relative_embedding: nn.Module | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: Sequence[float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: DTypeLike = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: Sequence[int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Callable[..., jax.Array] | None = None
    score_mod_bprop: Callable[..., jax.Array] | None = None

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        encoded: jax.Array | None = None,
        attention_mask: jax.Array | None = None,
        encoder_decoder_mask: jax.Array | None = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
        score_mod_tensors: Mapping[str, jax.Array] | None = None,
        score_mod_bprop_tensors: Mapping[str, jax.Array] | None = None,
    ) -> jax.Array:
        decoder = self._is_decoder(encoded, encoder_decoder_mask)
        self._check(inputs, decode and not decoder)
        name = "self_attention" if decoder else "attention"
        cache: Mapping[str, jax.Array] = self.get_variable("cache", name, {}) if decode else {}
        start = cache.get("cache_index")
        length = cache.get("cached_key", inputs).shape[0 if self.transpose_batch_sequence else 1]
        if decode and max_decode_length not in (None, length):
            raise UsageError(
                f"max_decode_length is {max_decode_length}, and the cache holds {length} tokens. "
                "Call init with decode=True on inputs of the full length."
            )
        stream = (*token_axes(self.transpose_batch_sequence, self.enable_sequence_parallel), HIDDEN)

        def join(
            x: jax.Array, branch: tuple[jax.Array, jax.Array | None], drop_path: float
        ) -> jax.Array:
            y, normalized = branch
            y, within_example = constrain(y, stream), (0 if self.transpose_batch_sequence else 1, 2)
            for rate, shared in (
                (self.hidden_dropout, self.hidden_dropout_dims),
                (drop_path, within_example),
            ):
                y = parts.dropout(
                    self, y, 0 if deterministic else rate, shared, self.dropout_rng_name
                )
            return y + (x if normalized is None else normalized)

        x = constrain(inputs, stream)
        attended = self._attention(
            name,
            input_layernorm=not self.output_layernorm,
            attn_mask_type=self.self_attn_mask_type,
            attn_bias_type=self.self_attn_bias_type,
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
        )(
            *(x, x, attention_mask, self._relative_bias(length, not decoder)),
            decode=decode,
            deterministic=deterministic,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        x = join(x, attended, self.drop_path)
        if decoder:
            assert encoded is not None
            mask_type = "no_mask" if encoder_decoder_mask is None else "padding"
            attended = self._attention("encoder_decoder_attention", attn_mask_type=mask_type)(
                x, encoded, encoder_decoder_mask, deterministic=deterministic, _start=start
            )
            x = join(x, attended, 0.0)
        x = join(x, self._mlp()(x, deterministic), self.drop_path)
        if not self.output_layernorm:
            return x
        return LayerNorm(bias_axes=(W_WHOLE,), name="output_layernorm", **self._norm_fields())(x)

    @nn.nowrap
    def _is_decoder(
        self, encoded: jax.Array | None, encoder_decoder_mask: jax.Array | None
    ) -> bool:
        kind = parts.spelled(self.layer_type)
        check_choice("layer_type", kind, [member.value for member in TransformerLayerType])
        if kind == "decoder" and encoded is None:
            raise UsageError(
                "A DECODER layer attends to `encoded`. Pass it, or for a model with no encoder use "
                "ENCODER layers with a causal mask."
            )
        if kind == "encoder" and (encoded is not None or encoder_decoder_mask is not None):
            raise UsageError(
                "An ENCODER layer takes no `encoded` or `encoder_decoder_mask`. Pass a mask as "
                "attention_mask=, or set layer_type=TransformerLayerType.DECODER."
            )
        return kind == "decoder"

    @nn.nowrap
    def _check(self, inputs: jax.Array, decoding_encoder: bool) -> None:
        parts.check_rate("hidden_dropout", self.hidden_dropout)
        parts.check_rate("drop_path", self.drop_path)
        if inputs.ndim != 3:
            raise UsageError(f"inputs has shape {inputs.shape}. Pass [batch, tokens, width].")
        if self.num_attention_heads < 1 or self.hidden_size % self.num_attention_heads:
            raise UsageError(
                f"num_attention_heads is {self.num_attention_heads}. Give a divisor of "
                f"hidden_size, {self.hidden_size}."
            )
        if decoding_encoder and Masking.of(self.self_attn_mask_type, self.window_size).right != 0:
            raise UsageError("An ENCODER layer decodes only if causal. Set self_attn_mask_type.")

    @nn.nowrap
    def _relative_bias(self, length: int, bidirectional: bool) -> jax.Array | None:
        if not self.enable_relative_embedding:
            if self.relative_embedding is not None:
                raise UsageError("relative_embedding needs enable_relative_embedding=True.")
            return None
        embedding = self.relative_embedding or RelativePositionBiases(
            num_buckets=32,
            max_distance=128,
            num_attention_heads=self.num_attention_heads,
            embedding_init=nn.initializers.variance_scaling(1.0, "fan_avg", "uniform"),
            dtype=self.dtype,
            name="relpos_bias",
        )
        return embedding(length, length, bidirectional)

    @nn.nowrap
    def _attention(self, name: str, **fields: Any) -> MultiHeadAttention:
        return MultiHeadAttention(
            head_dim=self.hidden_size // self.num_attention_heads,
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            kernel_init=self.mha_kernel_init,
            float32_logits=self.float32_attention_logits,
            name=name,
            **{field: getattr(self, field) for field in _ATTENTION_FIELDS},
            **fields,
        )

    @nn.nowrap
    def _norm_fields(self) -> _NormFields:
        return {
            "layernorm_type": self.layernorm_type,
            "epsilon": self.layernorm_epsilon,
            "zero_centered_gamma": self.zero_centered_gamma,
            "scale_axes": (W_WHOLE,),
            "dtype": self.dtype,
        }

    @nn.nowrap
    def _mlp(self) -> LayerNormMLP:
        tokens = token_axes(self.transpose_batch_sequence)
        return LayerNormMLP(
            intermediate_dim=self.mlp_hidden_size,
            ln_bias_axes=(W_WHOLE,),
            kernel_init=self.mlp_kernel_init,
            kernel_axes_1=(W_FSDP, W_JOINED, W_TP),
            kernel_axes_2=(W_TP, W_FSDP),
            use_bias=self.use_bias,
            bias_init=self.bias_init,
            bias_axes_1=(W_JOINED, W_TP),
            bias_axes_2=(W_WHOLE,),
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_dropout_rate=self.intermediate_dropout,
            intermediate_hidden_dropout_dims=self.intermediate_dropout_dims,
            enable_low_rank_adaptation=is_adapted(self.low_rank_adaptation_scope, "mlp"),
            low_rank_adaptation_dim=self.low_rank_adaptation_dim,
            low_rank_adaptation_alpha=self.low_rank_adaptation_alpha,
            dot_1_input_axes=(*tokens, HIDDEN),
            dot_2_input_axes=(*tokens, HIDDEN_TP),
            name="mlp",
            **self._norm_fields(),
        )
