"""Scaled and masked softmax, which saves only its output."""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_plugin import resolver
from te_plugin.errors import UsageError
from te_plugin.ops.dispatch import float_array, op
from te_plugin.ops.markers import reverse_only
from te_plugin.registry import REFERENCE
from te_plugin.sharding.wrapper import Layout


class SoftmaxType(enum.Enum):
    SCALED = "scaled"
    SCALED_MASKED = "scaled_masked"
    SCALED_UPPER_TRIANG_MASKED = "scaled_upper_triang_masked"


def _layout(_: Any, logits: jax.Array, other: Any, *, causal: bool, **__: Any) -> Layout:
    """A causal mask needs each query's place, so its queries stay whole."""
    names = ["b", "h", "_" if causal else "q", "_"]
    shape = logits.shape if other is None else other.shape
    shared = (name if size > 1 else "_" for name, size in zip(names, shape, strict=True))
    return Layout({"logits": " ".join(names), "mask or grad": " ".join(shared)}, " ".join(names))


@op("softmax_forward", _layout)
def softmax_forward(
    logits: jax.Array, hidden: jax.Array | None, *, scale: float, causal: bool
) -> jax.Array:
    x = logits.astype(jnp.float32) * scale
    if causal:
        x = jnp.where(jnp.tri(x.shape[2], x.shape[3], dtype=bool)[None, None], x, -jnp.inf)
    if hidden is None:
        return jax.nn.softmax(x).astype(logits.dtype)
    x = jnp.where(hidden, -jnp.inf, x)
    blind = (x == -jnp.inf).all(-1, keepdims=True)
    return jnp.where(blind, 0.0, jax.nn.softmax(jnp.where(blind, 0.0, x))).astype(logits.dtype)


@op("softmax_backward", _layout)
def softmax_backward(y: jax.Array, dy: jax.Array, *, scale: float, causal: bool) -> jax.Array:
    del causal
    weights, grad = y.astype(jnp.float32), dy.astype(jnp.float32)
    return (scale * weights * (grad - (weights * grad).sum(-1, keepdims=True))).astype(y.dtype)


def _forward(backend: str, scale: float, causal: bool, *arrays: Any) -> tuple[jax.Array, jax.Array]:
    y = softmax_forward(backend, *arrays, scale=scale, causal=causal)
    return y, y


def _backward(backend: str, scale: float, causal: bool, y: jax.Array, dy: jax.Array) -> Any:
    return softmax_backward(backend, y, dy, scale=scale, causal=causal), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _softmax(backend: str, scale: float, causal: bool, logits: Any, hidden: Any) -> jax.Array:
    return _forward(backend, scale, causal, logits, hidden)[0]


_softmax.defvjp(_forward, _backward)


def _check_type(softmax_type: Any) -> None:
    if not isinstance(softmax_type, SoftmaxType):
        raise UsageError(f"softmax_type is {softmax_type!r}. Give a te.ops.SoftmaxType.")


def softmax(
    logits: jax.Array,
    mask: jax.Array | None = None,
    scale_factor: float = 1.0,
    softmax_type: SoftmaxType = SoftmaxType.SCALED,
    *,
    backend: str = "auto",
) -> jax.Array:
    """The softmax of `logits * scale_factor` over the keys of [batch, heads, queries, keys].

    SCALED_MASKED takes a mask of [batch or 1, 1, queries, keys], where non-zero hides. A fully
    hidden row gives zeros. SCALED_UPPER_TRIANG_MASKED hides each query's later keys.
    """
    logits, hidden = float_array(logits, "logits"), None
    _check_type(softmax_type)
    if logits.ndim != 4:
        raise UsageError(f"logits has shape {logits.shape}. Pass [batch, heads, queries, keys].")
    if softmax_type is SoftmaxType.SCALED and mask is not None:
        raise UsageError("SCALED takes no mask. Pass softmax_type=SoftmaxType.SCALED_MASKED.")
    if softmax_type is SoftmaxType.SCALED_MASKED:
        shapes = [(batch, 1, *logits.shape[2:]) for batch in (logits.shape[0], 1)]
        if mask is None or jnp.shape(mask) not in shapes:
            raise UsageError(
                f"The mask is {'None' if mask is None else jnp.shape(mask)}, and the logits are "
                f"{logits.shape}. Pass a mask of shape {shapes[0]} or {shapes[1]}."
            )
        hidden = jnp.asarray(mask) != 0
    chosen = resolver.resolve("softmax_forward", backend, jax.typeof(logits)).backend
    causal = softmax_type is SoftmaxType.SCALED_UPPER_TRIANG_MASKED
    return _softmax(chosen, float(scale_factor), causal, reverse_only(logits), hidden)


def is_softmax_kernel_available(
    softmax_type: SoftmaxType,
    batch: int,
    heads: int,
    q_seqlen: int,
    k_seqlen: int,
    dtype: DTypeLike,
) -> bool:
    """Whether `softmax` runs a CUDA kernel here, for logits of this shape and dtype."""
    _check_type(softmax_type)
    logits = jax.typeof(jax.ShapeDtypeStruct((batch, heads, q_seqlen, k_seqlen), dtype))
    return resolver.resolve("softmax_forward", "auto", logits).backend != REFERENCE
