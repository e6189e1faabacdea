"""The norms in plain JAX."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from te_plugin.quant import examples
from te_plugin.quant.sources import GatedSum, Normalized

Rows = Float[Array, "*tokens width"]
Vector = examples.Vectors
# Of x, gamma and beta.
Gradients = tuple[Rows, Vector | None, Vector | None]
Average = Callable[[Rows], Float32[Array, "*tokens"]]


def _mean(x: Rows) -> Float32[Array, "*tokens"]:
    return x.mean(-1)


def forward(
    x: Rows | GatedSum,
    gamma: Vector | None,
    beta: Vector | None,
    residual: Rows | None = None,
    *,
    centered: bool,
    epsilon: float,
    dtype: DTypeLike,
    write: bool,
    measure: bool,
    cast: bool = False,
    average: Average = _mean,
) -> tuple[Normalized, Rows | None]:
    """The norm as a source, and as an array like x if `write`.

    `residual` is added to that array. Of a gated sum, the source's x is the total. The hints
    `measure` and `cast` ask a kernel for the source's amax, or for its cast by token.
    """
    del measure, cast
    x = x.values()[0] if isinstance(x, GatedSum) else x
    wide = x.astype(jnp.float32)
    mean = average(wide) if centered else None
    deviation = wide if mean is None else wide - mean[..., None]
    rstd = lax.rsqrt(average(jnp.square(deviation)) + epsilon)
    norm = Normalized(x, mean, rstd, gamma, beta, None, dtype)
    if not write:
        return norm, None
    y = norm.exact() if residual is None else norm.exact() + residual.astype(jnp.float32)
    return norm, y.astype(x.dtype)


def backward(
    norm: Normalized,
    dy: Rows,
    residual_grad: Rows | None,
    average: Average = _mean,
) -> Gradients:
    """The gradients of x, with `residual_grad` added, of gamma and of beta."""
    unit, dy = norm.standardized(), dy.astype(jnp.float32)
    dunit = dy if norm.gamma is None else dy * examples.for_rows(norm.gamma, dy.shape)
    dx = dunit - unit * average(dunit * unit)[..., None]
    if norm.mean is not None:
        dx -= average(dunit)[..., None]
    dx *= norm.rstd[..., None]
    if residual_grad is not None:
        dx += residual_grad.astype(jnp.float32)
    return (
        dx.astype(norm.x.dtype),
        None if norm.gamma is None else examples.summed_like(norm.gamma, dy * unit),
        None if norm.beta is None else examples.summed_like(norm.beta, dy),
    )
