"""A decoder in stock Flax. It knows nothing of FP8."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

VOCABULARY = 256  # of bytes
Attention = Literal["xla", "cudnn"]


def rotate(x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """Rotary positions, for [batch, tokens, heads, head width]. By default they count from 0."""
    tokens, half = x.shape[1], x.shape[-1] // 2
    positions = jnp.arange(tokens)[None] if positions is None else positions
    angles = positions[..., None] * 1e4 ** -jnp.linspace(0, 1, half, endpoint=False)
    cos, sin = jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None]
    real, imaginary = x[..., :half], x[..., half:]
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def positions_in(documents: jax.Array) -> jax.Array:
    """Each token's place in its document, for the [batch, tokens] ids of documents."""
    places = jnp.arange(documents.shape[1])
    begins = documents != jnp.roll(documents, 1, axis=1)
    return places - jax.lax.cummax(jnp.where(begins, places, 0), axis=1)


@jax.custom_vjp
def look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """The rows of a table of bytes in bfloat16, with a matmul for their gradient.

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
    kv_heads: int | None = None

    @nn.compact
    def __call__(
        self, x: jax.Array, documents: jax.Array | None = None, positions: jax.Array | None = None
    ) -> jax.Array:
        batch, tokens, width = x.shape
        head_width, kv_heads = width // self.heads, self.kv_heads or self.heads
        h = nn.RMSNorm(dtype=jnp.bfloat16, name="attention_norm")(x)
        query, key, value = (
            _linear(heads * head_width, name)(h).reshape(batch, tokens, heads, head_width)
            for name, heads in (("query", self.heads), ("key", kv_heads), ("value", kv_heads))
        )
        query, key = rotate(query, positions), rotate(key, positions)
        mask = None
        if documents is not None:
            mask = (documents[:, :, None] == documents[:, None, :])[:, None]
        h = jax.nn.dot_product_attention(
            query, key, value, mask=mask, is_causal=True, implementation=self.attention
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
    kv_heads: int | None = None
    vocabulary: int = VOCABULARY

    @nn.compact
    def __call__(self, tokens: jax.Array, documents: jax.Array | None = None) -> jax.Array:
        """With the id of each token's document, it treats each document as a row of its own."""

        def by_batch(x: jax.Array) -> jax.Array:
            # Or else XLA may follow the weights' shardings, and move activations in their place.
            axes = self.batch_axes
            return jax.lax.with_sharding_constraint(x, jax.P(axes)) if axes else x

        embed = nn.Embed(self.vocabulary, self.width, dtype=jnp.bfloat16, name="embed")
        if self.vocabulary == VOCABULARY:
            x = look_up(embed.embedding, tokens)
        else:
            # That matmul would cost as much as the head. Rounding last sums gradients in float32.
            x = jnp.take(embed.embedding, tokens, axis=0).astype(jnp.bfloat16)
        x *= self.width**0.5
        positions = None if documents is None else positions_in(documents)
        sizes = self.mlp_width, self.heads, self.attention, self.experts, self.experts_per_token
        for i in range(self.layers):
            x = Layer(*sizes, self.kv_heads, name=f"layer_{i}")(by_batch(x), documents, positions)
        norm = nn.RMSNorm(
            dtype=jnp.bfloat16, scale_init=nn.initializers.constant(0.25), name="norm"
        )
        return by_batch(embed.attend(norm(by_batch(x)))).astype(jnp.float32)
