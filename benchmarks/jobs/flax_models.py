"""Six models at published sizes, in plain Flax as people write them.

`attention="xla"` is the model as written. `"cudnn"` is the baseline: cuDNN's attention, packed
documents as offsets, and experts over equal groups.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jaxtyping import PyTree

from benchmarks.jobs.job import Job, text

BF16 = jnp.bfloat16
Attention = Literal["xla", "cudnn"]


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: int
    seq: int
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int = 0  # 0 is a diffusion transformer
    tied: bool = True
    qk_norm: bool = False
    gemma: bool = False  # norms on both sides, gelu, soft caps, a window in every other layer
    packed: bool = False
    scanned: bool = False  # with the projections saved and the rest recomputed
    experts: int = 0
    experts_per_token: int = 0
    gpt: bool = False  # layers with LayerNorm, biases, gelu with no gate, and no rotary positions


SIZES = {
    "llama1b": Sizes(4, 4096, 16, 2048, 8192, 32, 8, 64, 128256),
    "llama8b": Sizes(2, 8192, 6, 4096, 14336, 32, 8, 128, 128256, tied=False, scanned=True),
    "qwen_packed": Sizes(
        2, 8192, 28, 2048, 6144, 16, 8, 128, 151936, qk_norm=True, packed=True, scanned=True
    ),
    "gemma2": Sizes(1, 8192, 12, 2304, 9216, 8, 4, 256, 256000, gemma=True, scanned=True),
    "olmoe": Sizes(
        4, 4096, 4, 2048, 1024, 16, 16, 128, 50304, False, True, experts=64, experts_per_token=8
    ),
    "dit": Sizes(64, 256, 28, 1152, 4608, 16, 16, 72),
}


def shrunk(s: Sizes) -> Sizes:
    """The same idioms at a size for a CPU."""
    return dataclasses.replace(
        s,
        batch=2,
        seq=32,
        layers=2,
        width=64,
        mlp=128,
        heads=4,
        head_dim=16,
        kv_heads=4 * s.kv_heads // s.heads,
        vocab=s.vocab and 96,
        experts=s.experts and 4,
        experts_per_token=s.experts and 2,
    )


def dense(features: int, name: str, bias: bool = False) -> nn.Dense:
    return nn.Dense(features, use_bias=bias, dtype=BF16, name=name)


def rope(x: jax.Array, positions: jax.Array) -> jax.Array:
    with jax.named_scope("rope"):
        half = x.shape[-1] // 2
        angle = positions[..., None, None] * 5e5 ** (-jnp.arange(half) / half)
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def capped_attention(q: jax.Array, k: jax.Array, v: jax.Array, window: int) -> jax.Array:
    batch, seq, heads, width = q.shape
    q = q.reshape(batch, seq, k.shape[2], -1, width) * width**-0.5
    scores = jnp.tanh(jnp.einsum("btkgh,bskh->bkgts", q, k) / 50.0) * 50.0
    back = jnp.arange(seq)[:, None] - jnp.arange(seq)
    scores = jnp.where((back >= 0) & (back < window), scores, -2e38)
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", weights, v).reshape(batch, seq, heads, width)


def packed_attention(q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> jax.Array:
    """JAX's binding takes each document's length and start, padded with -1, and no end."""
    sizes = (documents[:, None] - documents[:, None, :1] == jnp.arange(32)[:, None]).sum(-1)
    lengths = jnp.where(sizes > 0, sizes, -1)
    starts = jnp.pad(
        jnp.where(sizes > 0, sizes.cumsum(1) - sizes, -1), ((0, 0), (0, 1)), constant_values=-1
    )
    return cudnn.dot_product_attention(
        q,
        k,
        v,
        None,
        None,
        lengths,
        lengths,
        starts,
        starts,
        scale=q.shape[-1] ** -0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
    )


class Experts(nn.Module):
    sizes: Sizes
    equal_groups: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        s, tokens = self.sizes, x.reshape(-1, x.shape[-1])
        scores = nn.softmax(dense(s.experts, "router")(tokens).astype(jnp.float32))
        weights, chosen = jax.lax.top_k(scores, s.experts_per_token)
        order, counts = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=s.experts)

        def project(name: str, h: jax.Array, features: int) -> jax.Array:
            init = nn.initializers.lecun_normal(batch_axis=0)
            kernel = self.param(name, init, (s.experts, h.shape[-1], features))
            if self.equal_groups:
                return (h.reshape(s.experts, -1, h.shape[-1]) @ kernel.astype(BF16)).reshape(
                    -1, features
                )
            return jax.lax.ragged_dot(h, kernel.astype(BF16), counts)

        h = tokens[order // s.experts_per_token]
        h = project("down", nn.silu(project("gate", h, s.mlp)) * project("up", h, s.mlp), s.width)
        h = h[jnp.argsort(order)].reshape(-1, s.experts_per_token, s.width)
        return jnp.einsum("tkd,tk->td", h, weights.astype(BF16)).reshape(x.shape)


class Layer(nn.Module):
    sizes: Sizes
    attention: Attention
    window: int

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, documents: jax.Array) -> jax.Array:
        s = self.sizes

        def norm(name: str, y: jax.Array, wanted: bool = True) -> jax.Array:
            kind = nn.LayerNorm if s.gpt else nn.RMSNorm
            return kind(dtype=BF16, name=name)(y) if wanted else y

        y = norm("norm1", x)
        q, k, v = (
            dense(n * s.head_dim, name, s.gpt)(y).reshape(*x.shape[:2], n, s.head_dim)
            for name, n in (("q", s.heads), ("k", s.kv_heads), ("v", s.kv_heads))
        )
        if not s.gpt:
            q = rope(norm("q_norm", q, s.qk_norm), positions)
            k = rope(norm("k_norm", k, s.qk_norm), positions)
        with jax.named_scope("attention"):
            if s.gemma:
                y = capped_attention(q, k, v, self.window)
            elif s.packed and self.attention == "cudnn":
                y = packed_attention(q, k, v, documents)
            else:
                same = (
                    (documents[:, :, None] == documents[:, None, :])[:, None] if s.packed else None
                )
                y = jax.nn.dot_product_attention(
                    q, k, v, mask=same, is_causal=True, implementation=self.attention
                )
        x = x + norm("post_norm1", dense(s.width, "o", s.gpt)(y.reshape(*x.shape[:2], -1)), s.gemma)
        y = norm("norm2", x)
        if s.experts:
            return x + Experts(s, self.attention == "cudnn", name="experts")(y)
        if s.gpt:
            return x + dense(s.width, "down", True)(nn.gelu(dense(s.mlp, "up", True)(y)))
        y = (nn.gelu if s.gemma else nn.silu)(dense(s.mlp, "gate")(y)) * dense(s.mlp, "up")(y)
        return x + norm("post_norm2", dense(s.width, "down")(y), s.gemma)


class Period(nn.Module):
    """The layers that repeat: one, or Gemma's local and global pair."""

    sizes: Sizes
    attention: Attention

    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, documents: jax.Array
    ) -> tuple[jax.Array, None]:
        s = self.sizes
        for window in (s.seq // 2, s.seq) if s.gemma else (s.seq,):
            x = Layer(s, self.attention, window)(x, positions, documents)
        return x, None


class Decoder(nn.Module):
    sizes: Sizes
    attention: Attention = "xla"

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        s = self.sizes
        rest = batch["positions"], batch["documents"]
        embed = nn.Embed(
            s.vocab, s.width, dtype=BF16, embedding_init=nn.initializers.normal(0.02), name="embed"
        )
        x, periods = embed(batch["tokens"]), s.layers // (1 + s.gemma)
        if s.scanned:
            saving = nn.remat(
                Period,
                prevent_cse=False,
                policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
            )
            stack = nn.scan(
                saving,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=periods,
            )
            x, _ = stack(s, self.attention, name="layers")(x, *rest)
        else:
            for i in range(periods):
                x, _ = Period(s, self.attention, name=f"layers_{i}")(x, *rest)
        x = nn.RMSNorm(dtype=BF16, name="norm")(x)
        with jax.named_scope("head"):
            logits = (embed.attend(x) if s.tied else dense(s.vocab, "lm_head")(x)).astype(
                jnp.float32
            )
            return jnp.tanh(logits / 30.0) * 30.0 if s.gemma else logits


class Diffusion(nn.Module):
    """DiT: every norm is modulated, and every branch gated, by a vector for each image."""

    sizes: Sizes
    attention: Attention = "xla"

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        s = self.sizes
        x, c = (
            dense(s.width, "patches", True)(batch["noisy"]),
            dense(s.width, "time", True)(batch["time"]),
        )

        def modulated(x: jax.Array, shift: jax.Array, scale: jax.Array) -> jax.Array:
            return (
                nn.LayerNorm(use_bias=False, use_scale=False, dtype=BF16)(x) * (1 + scale) + shift
            )

        for i in range(s.layers):
            m = jnp.split(dense(6 * s.width, f"ada_{i}", True)(nn.silu(c))[:, None], 6, -1)
            qkv = dense(3 * s.width, f"qkv_{i}", True)(modulated(x, m[0], m[1]))
            q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, s.head_dim), 3, 2)
            with jax.named_scope("attention"):
                y = jax.nn.dot_product_attention(q, k, v, implementation=self.attention)
            x = x + m[2] * dense(s.width, f"o_{i}", True)(y.reshape(x.shape))
            y = nn.gelu(dense(s.mlp, f"up_{i}", True)(modulated(x, m[3], m[4])))
            x = x + m[5] * dense(s.width, f"down_{i}", True)(y)
        return dense(16, "out", True)(nn.LayerNorm(dtype=BF16)(x))


def flash() -> Attention:
    return "cudnn" if jax.default_backend() == "gpu" else "xla"


def loss_of(output: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    with jax.named_scope("loss"):
        if "noise" in batch:
            return jnp.square(output.astype(jnp.float32) - batch["noise"]).mean()
        each = optax.softmax_cross_entropy_with_integer_labels(output, batch["targets"])
        return (each * batch["weights"]).sum() / batch["weights"].sum()


def batch_of(s: Sizes) -> dict[str, np.ndarray]:
    """Packed documents average an eighth of a row."""
    random, shape = np.random.default_rng(0), (s.batch, s.seq)
    if not s.vocab:
        sizes = {"noisy": (*shape, 16), "noise": (*shape, 16), "time": (s.batch, 256)}
        return {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}
    batch = text(random, s.vocab, *shape)
    starts, place = random.random(shape) < s.packed * 8 / s.seq, np.arange(s.seq, dtype=np.int32)
    positions = place - np.maximum.accumulate(starts * place, 1)
    return batch | {"documents": starts.cumsum(1, dtype=np.int32), "positions": positions}


def job_of(sizes: Sizes, small: bool) -> Job:
    s = shrunk(sizes) if small else sizes
    model, batch = Decoder if s.vocab else Diffusion, batch_of(s)

    def loss(params: PyTree, _: PyTree, batch: PyTree, tuned: bool) -> jax.Array:
        output: PyTree = model(s, flash() if tuned else "xla").apply(params, batch)
        return loss_of(output, batch)

    params = jax.eval_shape(model(s).init, jax.random.key(0), batch)
    return Job(params, batch, loss, has_experts=bool(s.experts))
