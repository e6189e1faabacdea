"""LayerNorm and RMSNorm over the last axis, and their gradients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin import resolver
from te_plugin.errors import UsageError
from te_plugin.kernels.ffi import AMAX_SLOTS
from te_plugin.numerics import scaling
from te_plugin.numerics.sources import Normalized
from te_plugin.ops.dimensions import WIDTH, of_source, rows_of, tokens_of
from te_plugin.ops.dispatch import Device, float_array, op
from te_plugin.ops.markers import reverse_only
from te_plugin.registry import REFERENCE
from te_plugin.sharding.meshes import vary, varying_axes, with_auto_axes
from te_plugin.sharding.wrapper import Layout


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(-1)


def _mean_over_shards(device: Device) -> Callable[[jax.Array], jax.Array]:
    return lambda x: device.sum(x.mean(-1), [WIDTH]) / device.count([WIDTH])


def _normalized(
    x: jax.Array,
    gamma: jax.Array | None,
    beta: jax.Array | None,
    *,
    centered: bool,
    epsilon: float,
    dtype: DTypeLike,
    write: bool,
    measure: bool,
    average: Callable[[jax.Array], jax.Array] = _mean,
) -> tuple[Normalized, jax.Array | None]:
    """The norm as a source, and as an array like x if `write`. `measure` is a hint for kernels."""
    del measure
    wide = x.astype(jnp.float32)
    mean = average(wide) if centered else None
    deviation = wide if mean is None else wide - mean[..., None]
    rstd = lax.rsqrt(average(jnp.square(deviation)) + epsilon)
    norm = Normalized(x, mean, rstd, gamma, beta, None, dtype)
    return norm, norm.exact().astype(x.dtype) if write else None


def _gradients(
    norm: Normalized,
    dy: jax.Array,
    residual_grad: jax.Array | None,
    average: Callable[[jax.Array], jax.Array] = _mean,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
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


def _forward_layout(out: Any, x: jax.Array, *_: Any, **__: Any) -> Layout:
    operands = {"input": rows_of(x), "gamma": WIDTH, "beta": WIDTH}
    return Layout(operands, (of_source(out[0]), rows_of(x)))


def _forward_local(device: Device, x: jax.Array, *vectors: Any, **options: Any) -> Any:
    """The kernels need whole rows, so plain JAX takes rows that are split."""
    if not device.axes([WIDTH]):
        norm, y = device.run("norm_forward", x, *vectors, **options)
    else:
        norm, y = _normalized(x, *vectors, **options, average=_mean_over_shards(device))
        if options["measure"] and device.backend != REFERENCE:
            amax = jnp.full(AMAX_SLOTS, scaling.amax(norm.values()[0]))
            norm = dataclasses.replace(norm, partial_amax=amax)
    amax = device.max(norm.partial_amax, [*tokens_of(x), WIDTH])
    return dataclasses.replace(norm, partial_amax=amax), y


def _backward_layout(_: Any, norm: Normalized, dy: jax.Array, __: Any) -> Layout:
    operands = {"input": of_source(norm), "grad": rows_of(dy), "residual grad": rows_of(dy)}
    return Layout(operands, (rows_of(dy), WIDTH, WIDTH))


def _backward_local(device: Device, norm: Normalized, *arrays: Any) -> Any:
    if device.axes([WIDTH]):
        dx, *vectors = _gradients(norm, arrays[0], arrays[1], _mean_over_shards(device))
    else:
        dx, *vectors = device.run("norm_backward", norm, *arrays)
    return dx, *device.sum(vectors, tokens_of(dx))


norm_forward = op("norm_forward", _forward_layout, _forward_local)(_normalized)
norm_backward = op("norm_backward", _backward_layout, _backward_local)(_gradients)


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
    run = functools.partial(_norm, chosen, "beta" in vectors, float(epsilon))
    return with_auto_axes(run, reverse_only(arrays), lambda: jax.typeof(x).sharding.spec)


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
