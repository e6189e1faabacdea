"""The layers of the plain JAX jobs, as people write them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jaxtyping import Array, PyTree

BF16, F32 = jnp.bfloat16, jnp.float32


def linear(x: Array, w: Array) -> Array:
    return x @ w.astype(BF16)


def heads(x: Array, width: int) -> Array:
    return x.reshape(*x.shape[:2], -1, width)


def merged(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


def rms(x: Array, gain: Array | None = None) -> Array:
    y = x.astype(F32)
    y = y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-6)
    return (y if gain is None else y * gain).astype(x.dtype)


def rope(x: Array) -> Array:
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None, None] * 1e6 ** (-jnp.arange(half) / half)
    cos, sin = jnp.tile(jnp.cos(angle), 2), jnp.tile(jnp.sin(angle), 2)
    return (x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin).astype(x.dtype)


@jax.named_scope("attention")
def attention(
    q: Array, k: Array, v: Array, tuned: bool, causal: bool = True, mask: Array | None = None
) -> Array:
    """The tuned form needs no mask: padding ends a row, so no real token sees it."""
    scale = q.shape[-1] ** -0.5
    if tuned and jax.default_backend() == "gpu":
        kind = cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK
        return cudnn.dot_product_attention(q, k, v, scale=scale, mask_type=kind)
    k, v = (jnp.repeat(a, q.shape[2] // a.shape[2], 2) for a in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * scale
    if causal:
        visible = jnp.tri(q.shape[1], dtype=bool)
        visible = visible if mask is None else visible & mask[:, None, None]
        scores = jnp.where(visible, scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(BF16), v)


def swiglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return linear(jax.nn.silu(linear(x, gate)) * linear(x, up), down)


def cross_entropy(logits: Array, batch: dict[str, Array]) -> Array:
    with jax.named_scope("loss"):
        logs = jax.nn.log_softmax(logits.astype(F32))
        each = -jnp.take_along_axis(logs, batch["targets"][..., None], -1)[..., 0]
        return (each * batch["weights"]).sum() / batch["weights"].sum()


def layers(layer: Callable[[Array, PyTree], Array], x: Array, stacked: PyTree) -> Array:
    """A scan that recomputes each layer in the backward pass, as most trainers do by default."""
    recomputed = jax.checkpoint(layer, prevent_cse=False)
    return lax.scan(lambda x, p: (recomputed(x, p), None), x, stacked)[0]


def short_convolution(x: Array, taps: Array, tuned: bool) -> PyTree:
    """Causal, and for each channel alone. cuDNN's is slow, so the tuned form adds shifted rows."""
    before = (len(taps) - 1, 0)
    if tuned:
        padded = jnp.pad(x, ((0, 0), before, (0, 0)))
        return sum(padded[:, i : i + x.shape[1]] * tap for i, tap in enumerate(taps))
    layouts = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, taps, (1,), [before], None, None, layouts, x.shape[-1])


def delta_rule(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, chunk: int) -> Array:
    """The gated delta rule in chunks: S *= decay; S += beta * outer(k, v - k @ S); output q @ S."""
    b, t, h, d = q.shape
    q, k, v, g, beta = (
        a.astype(F32).reshape(b, -1, chunk, h, a.shape[-1]).transpose(1, 0, 3, 2, 4)
        for a in (q, k, v, log_decay[..., None], beta[..., None])
    )
    g, eye = g.cumsum(-2), jnp.eye(chunk)
    decay = jnp.exp(jnp.where(jnp.tri(chunk, dtype=bool), g - g.mT, -1e30))
    within = jnp.tril((k * beta) @ k.mT * decay, -1)
    inverse = jax.scipy.linalg.solve_triangular(
        eye + within, jnp.broadcast_to(eye, within.shape), lower=True, unit_diagonal=True
    )

    def step(state: Array, xs: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, u, w, g, decay = xs
        new, last = u - w @ state, g[..., -1:, :]
        out = (q * jnp.exp(g)) @ state + (q @ k.mT * decay) @ new
        return state * jnp.exp(last) + (k * jnp.exp(last - g)).mT @ new, out

    xs = q * d**-0.5, k, inverse @ (v * beta), inverse @ (k * beta * jnp.exp(g)), g, decay
    _, out = lax.scan(step, jnp.zeros((b, h, d, v.shape[-1])), xs)
    return out.transpose(1, 0, 3, 2, 4).reshape(b, t, h, -1).astype(BF16)


def muon(rate: float | Array) -> optax.GradientTransformation:
    """Momentum and five Newton-Schulz steps for the layers' matrices, and AdamW for the rest."""

    def orthogonalized(g: Array) -> Array:
        if g.shape[-2] > g.shape[-1]:
            return orthogonalized(g.mT).mT
        x = (g / (jnp.linalg.norm(g, axis=(-2, -1), keepdims=True) + 1e-7)).astype(BF16)
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * (gram @ gram)) @ x
        return x.astype(F32)

    each = optax.stateless_with_tree_map(lambda g, _: orthogonalized(g))
    matrices = optax.chain(optax.trace(0.95, nesterov=True), each, optax.scale(-rate))
    labels = {"layers": "muon", "embed": "adam", "lm_head": "adam"}
    return optax.partition({"muon": matrices, "adam": optax.adamw(rate)}, labels)
