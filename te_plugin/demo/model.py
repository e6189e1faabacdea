"""A byte-level decoder in stock Flax. It knows nothing of FP8."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

VOCABULARY = 256
Attention = Literal["xla", "cudnn"]


def rotate(x: jax.Array) -> jax.Array:
    """Rotary positions, for [batch, tokens, heads, head width]."""
    tokens, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(tokens), 1e4 ** -jnp.linspace(0, 1, half, endpoint=False))
    cos, sin = jnp.cos(angles)[None, :, None], jnp.sin(angles)[None, :, None]
    real, imaginary = x[..., :half], x[..., half:]
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def _linear(features: int, name: str) -> nn.Dense:
    return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, name=name)


class Layer(nn.Module):
    mlp_width: int
    heads: int
    attention: Attention

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, tokens, width = x.shape
        h = nn.RMSNorm(dtype=jnp.bfloat16, name="attention_norm")(x)
        query, key, value = (
            _linear(width, name)(h).reshape(batch, tokens, self.heads, width // self.heads)
            for name in ("query", "key", "value")
        )
        h = jax.nn.dot_product_attention(
            rotate(query), rotate(key), value, is_causal=True, implementation=self.attention
        )
        x += _linear(width, "out")(h.reshape(x.shape))
        h = nn.RMSNorm(dtype=jnp.bfloat16, name="mlp_norm")(x)
        h = nn.silu(_linear(self.mlp_width, "gate")(h)) * _linear(self.mlp_width, "up")(h)
        return x + _linear(width, "down")(h)


class Decoder(nn.Module):
    layers: int
    width: int
    mlp_width: int
    heads: int
    attention: Attention = "xla"

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(VOCABULARY, self.width, dtype=jnp.bfloat16, name="embed")
        x = embed(tokens) * self.width**0.5
        for i in range(self.layers):
            x = Layer(self.mlp_width, self.heads, self.attention, name=f"layer_{i}")(x)
        x = nn.RMSNorm(dtype=jnp.bfloat16, scale_init=nn.initializers.constant(0.25), name="norm")(
            x
        )
        return embed.attend(x).astype(jnp.float32)
