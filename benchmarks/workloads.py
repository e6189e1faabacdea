"""One transformer block, in Linen and in plain JAX, at three sizes."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import PyTree

from te_plugin.demo.job import best_attention
from te_plugin.demo.model import rotate

BF16 = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Size:
    """`llama` means RMSNorm, SwiGLU and rotary positions; otherwise LayerNorm, gelu and biases."""

    batch: int
    tokens: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    llama: bool = False

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        square, narrow = (self.width, self.width), (self.width, self.kv_heads * self.head_width)
        wide = (self.width, self.mlp_width)
        shapes = {
            "q": square,
            "k": narrow,
            "v": narrow,
            "o": square,
            "up": wide,
            "down": wide[::-1],
        }
        return shapes | ({"gate": wide} if self.llama else {})


SIZES = {
    "gpt": Size(4, 2048, 4096, 16384, 32, 32),
    "llama": Size(2, 4096, 4096, 14336, 32, 8, llama=True),
    "small": Size(16, 1024, 1024, 4096, 16, 16),
    "tiny": Size(2, 16, 32, 64, 4, 2, llama=True),
}
NORMS = ("norm1", "norm2")

# layer(name, x) applies the projection or norm of that name.
ApplyLayer = Callable[[str, jax.Array], jax.Array]


def block(size: Size, layer: ApplyLayer, x: jax.Array, flash: bool = True) -> jax.Array:
    h = layer("norm1", x)
    q, k, v = (layer(name, h).reshape(*x.shape[:2], -1, size.head_width) for name in "qkv")
    if size.llama:
        q, k = rotate(q), rotate(k)
    attention = best_attention(size.head_width, x.shape[1]) if flash else "xla"
    h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=attention)
    x += layer("o", h.reshape(x.shape))
    h = layer("norm2", x)
    up = layer("up", h)
    return x + layer("down", jax.nn.silu(layer("gate", h)) * up if size.llama else jax.nn.gelu(up))


class LinenBlock(nn.Module):
    size: Size
    flash: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = self.size

        def layer(name: str, x: jax.Array) -> jax.Array:
            if name in NORMS:
                return (nn.RMSNorm if size.llama else nn.LayerNorm)(dtype=BF16, name=name)(x)
            return nn.Dense(size.projections[name][1], not size.llama, BF16, name=name)(x)

        return block(size, layer, x, self.flash)


class ModuleBlock(nn.Module):
    """A block on Flax's own attention module and causal mask."""

    size: Size

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        attention = nn.MultiHeadDotProductAttention(self.size.heads, dtype=BF16)
        x += attention(nn.LayerNorm(dtype=BF16)(x), mask=nn.make_causal_mask(x[..., 0]))
        h = nn.Dense(self.size.mlp_width, dtype=BF16)(nn.LayerNorm(dtype=BF16)(x))
        return x + nn.Dense(self.size.width, dtype=BF16)(nn.gelu(h))


def plain_block(size: Size, params: PyTree, x: jax.Array) -> jax.Array:
    """On `jnp.einsum` and hand-written norms."""

    def layer(name: str, x: jax.Array) -> jax.Array:
        own = params[name]
        if name in NORMS:
            h = x.astype(jnp.float32)
            h = h if size.llama else h - h.mean(-1, keepdims=True)
            h = h / jnp.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * own["scale"]
            return (h if size.llama else h + own["bias"]).astype(BF16)
        y = jnp.einsum("btd,df->btf", x, own["kernel"].astype(BF16))
        return y if size.llama else y + own["bias"].astype(BF16)

    return block(size, layer, x)
