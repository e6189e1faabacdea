"""LayerNorm and RMSNorm over the last axis, and their gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin import resolver
from te_plugin.errors import UsageError
from te_plugin.kernels.ffi import vary, varying_axes
from te_plugin.numerics.sources import Normalized
from te_plugin.ops.dispatch import float_array, op
from te_plugin.ops.markers import reverse_only


@op("norm_forward")
def norm_forward(
    x: jax.Array,
    gamma: jax.Array | None,
    beta: jax.Array | None,
    *,
    centered: bool,
    epsilon: float,
    dtype: DTypeLike,
    write: bool,
    measure: bool,
) -> tuple[Normalized, jax.Array | None]:
    """The norm as a source, and as an array like x if `write`. `measure` is a hint for kernels."""
    del measure
    wide = x.astype(jnp.float32)
    mean = wide.mean(-1) if centered else None
    deviation = wide if mean is None else wide - mean[..., None]
    rstd = lax.rsqrt(jnp.square(deviation).mean(-1) + epsilon)
    norm = Normalized(x, mean, rstd, gamma, beta, None, dtype)
    return norm, norm.exact().astype(x.dtype) if write else None


@op("norm_backward")
def norm_backward(
    norm: Normalized, dy: jax.Array, residual_grad: jax.Array | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """The gradients of x, with `residual_grad` added, of gamma and of beta."""
    unit, dy = norm.standardized(), dy.astype(jnp.float32)
    dunit = dy if norm.gamma is None else dy * lax.broadcast_to_rank(norm.gamma, dy.ndim)
    dx = dunit - unit * (dunit * unit).mean(-1, keepdims=True)
    if norm.mean is not None:
        dx -= dunit.mean(-1, keepdims=True)
    dx *= norm.rstd[..., None]
    if residual_grad is not None:
        dx += residual_grad.astype(jnp.float32)
    tokens = tuple(range(dy.ndim - 1))
    return (
        dx.astype(norm.x.dtype),
        None if norm.gamma is None else (dy * unit).sum(tokens),
        None if norm.beta is None else dy.sum(tokens),
    )


def _forward(backend: str, centered: bool, epsilon: float, *arrays: Any) -> tuple[Any, Normalized]:
    options = {"dtype": arrays[0].dtype, "write": True, "measure": False}
    norm, y = norm_forward(backend, *arrays, centered=centered, epsilon=epsilon, **options)
    return y, norm


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _norm(backend: str, centered: bool, epsilon: float, x: Any, gamma: Any, beta: Any) -> jax.Array:
    return _forward(backend, centered, epsilon, x, gamma, beta)[0]


_norm.defvjp(_forward, lambda backend, _, __, norm, dy: norm_backward(backend, norm, dy, None))


def _normalize(
    x: jax.Array, vectors: dict[str, Any], zero_centered_gamma: bool, epsilon: float, backend: str
) -> jax.Array:
    x = float_array(x, "x")
    for role, vector in vectors.items():
        if vector is not None and jnp.shape(vector) != x.shape[-1:]:
            raise UsageError(
                f"{role} has shape {jnp.shape(vector)}, and x has shape {x.shape}. "
                f"Pass a {role} of shape {x.shape[-1:]}."
            )
    gamma, beta = (
        None if vectors.get(role) is None else jnp.asarray(vectors[role], jnp.float32)
        for role in ("gamma", "beta")
    )
    if zero_centered_gamma and gamma is not None:
        gamma += 1.0
    axes = varying_axes(*jax.tree.leaves((x, gamma, beta)))
    arrays = jax.tree.map(lambda array: vary(array, axes), (x, gamma, beta))
    chosen = resolver.resolve("norm_forward", backend, jax.typeof(x)).backend
    return _norm(chosen, "beta" in vectors, float(epsilon), *reverse_only(arrays))


def layernorm(
    x: jax.Array,
    gamma: jax.Array | None = None,
    beta: jax.Array | None = None,
    *,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    backend: str = "auto",
) -> jax.Array:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta, in float32 inside.

    With `zero_centered_gamma` the factor is 1 + gamma.
    """
    return _normalize(x, {"gamma": gamma, "beta": beta}, zero_centered_gamma, epsilon, backend)


def rmsnorm(
    x: jax.Array,
    gamma: jax.Array | None = None,
    *,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    backend: str = "auto",
) -> jax.Array:
    """x / sqrt(mean(x ** 2) + epsilon) * gamma, in float32 inside.

    With `zero_centered_gamma` the factor is 1 + gamma.
    """
    return _normalize(x, {"gamma": gamma}, zero_centered_gamma, epsilon, backend)
