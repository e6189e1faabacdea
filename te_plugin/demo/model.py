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


@jax.custom_vjp
def look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """The table's rows in bfloat16, with a matmul for their gradient.

    JAX would scatter it, with atomic adds that queue up on common bytes and round at each one.
    """
    return table.astype(jnp.bfloat16)[tokens]


def _summed_by_token(tokens: jax.Array, grad: jax.Array) -> tuple[jax.Array, None]:
    one_hot = jax.nn.one_hot(tokens, VOCABULARY, dtype=grad.dtype)
    return jnp.einsum("btv,btw->vw", one_hot, grad, preferred_element_type=jnp.float32), None


look_up.defvjp(lambda table, tokens: (look_up(table, tokens), tokens), _summed_by_token)


def _linear(features: int, name: str) -> nn.Dense:
    return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, name=name)


class Experts(nn.Module):
    """Sends each token to its `per_token` best gated MLPs out of `experts`, and drops none.

    It sows a "balance" term, which is 1 when the experts are evenly used and grows otherwise.
    """

    mlp_width: int
    experts: int
    per_token: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        tokens = x.reshape(-1, width)
        # Rounding would flip close choices, so the router keeps full precision.
        router = nn.Dense(self.experts, use_bias=False, precision="highest", name="router")
        preferences = nn.softmax(router(tokens.astype(jnp.float32)))
        weights, chosen = jax.lax.top_k(preferences, self.per_token)
        order = jnp.argsort(chosen.ravel())
        group_sizes = jnp.bincount(chosen.ravel(), length=self.experts)
        self.sow("balance", "term", self.experts * preferences.mean(0) @ (group_sizes / order.size))

        def project(name: str, h: jax.Array, features: int) -> jax.Array:
            init = nn.initializers.lecun_normal(batch_axis=0)
            kernel = self.param(name, init, (self.experts, h.shape[-1], features))
            return jax.lax.ragged_dot(h, kernel.astype(h.dtype), group_sizes)

        h = tokens[order // self.per_token]
        h = nn.silu(project("gate", h, self.mlp_width)) * project("up", h, self.mlp_width)
        h = project("down", h, width)[jnp.argsort(order)].reshape(-1, self.per_token, width)
        return (h * weights[..., None]).sum(1).astype(x.dtype).reshape(x.shape)


class Layer(nn.Module):
    mlp_width: int
    heads: int
    attention: Attention
    experts: int = 0
    experts_per_token: int = 2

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
        if self.experts:
            mlp = Experts(self.mlp_width, self.experts, self.experts_per_token, name="experts")
            return x + mlp(h)
        h = nn.silu(_linear(self.mlp_width, "gate")(h)) * _linear(self.mlp_width, "up")(h)
        return x + _linear(width, "down")(h)


class Decoder(nn.Module):
    """`batch_axes` names the mesh axes that split the batch, if there is a mesh."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    attention: Attention = "xla"
    experts: int = 0
    experts_per_token: int = 2
    batch_axes: tuple[str, ...] = ()

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        def by_batch(x: jax.Array) -> jax.Array:
            # Or else XLA may follow the weights' shardings, and move activations in their place.
            axes = self.batch_axes
            return jax.lax.with_sharding_constraint(x, jax.P(axes)) if axes else x

        embed = nn.Embed(VOCABULARY, self.width, dtype=jnp.bfloat16, name="embed")
        x = look_up(embed.embedding, tokens) * self.width**0.5
        sizes = self.mlp_width, self.heads, self.attention, self.experts, self.experts_per_token
        for i in range(self.layers):
            x = Layer(*sizes, name=f"layer_{i}")(by_batch(x))
        norm = nn.RMSNorm(
            dtype=jnp.bfloat16, scale_init=nn.initializers.constant(0.25), name="norm"
        )
        return by_batch(embed.attend(norm(by_batch(x)))).astype(jnp.float32)
