"""The norms in plain JAX."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from te_plugin.quant.sources import Normalized

Rows = Float[Array, "*tokens width"]
Vector = Float32[Array, " width"]
# Of x, gamma and beta.
Gradients = tuple[Rows, Vector | None, Vector | None]
Average = Callable[[Rows], Float32[Array, "*tokens"]]


def _mean(x: Rows) -> Float32[Array, "*tokens"]:
    return x.mean(-1)


def forward(
    x: Rows,
    gamma: Vector | None,
    beta: Vector | None,
    *,
    centered: bool,
    epsilon: float,
    dtype: DTypeLike,
    write: bool,
    measure: bool,
    average: Average = _mean,
) -> tuple[Normalized, Rows | None]:
    """The norm as a source, and as an array like x if `write`. `measure` is a hint for kernels."""
    del measure
    wide = x.astype(jnp.float32)
    mean = average(wide) if centered else None
    deviation = wide if mean is None else wide - mean[..., None]
    rstd = lax.rsqrt(average(jnp.square(deviation)) + epsilon)
    norm = Normalized(x, mean, rstd, gamma, beta, None, dtype)
    return norm, norm.exact().astype(x.dtype) if write else None


def backward(
    norm: Normalized,
    dy: Rows,
    residual_grad: Rows | None,
    average: Average = _mean,
) -> Gradients:
    """The gradients of x, with `residual_grad` added, of gamma and of beta."""
    unit, dy = norm.standardized(), dy.astype(jnp.float32)
    dunit = dy if norm.gamma is None else dy * lax.broadcast_to_rank(norm.gamma, dy.ndim)
    dx = dunit - unit * average(dunit * unit)[..., None]
    if norm.mean is not None:
        dx -= average(dunit)[..., None]
    dx *= norm.rstd[..., None]
    if residual_grad is not None:
        dx += residual_grad.astype(jnp.float32)
    tokens = tuple(range(dy.ndim - 1))
    return (
        dx.astype(norm.x.dtype),
        None if norm.gamma is None else (dy * unit).sum(tokens),
        None if norm.beta is None else dy.sum(tokens),
    )
