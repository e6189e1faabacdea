"""`te.ops.layernorm` and `te.ops.rmsnorm`."""

import functools

import jax
import jax.numpy as jnp

from te_plugin.errors import UsageError
from te_plugin.ops.arguments import float_array
from te_plugin.ops.norm.op import NORM_BACKWARD, NORM_FORWARD
from te_plugin.ops.norm.reference import Rows, Vector
from te_plugin.quant.sources import Normalized
from te_plugin.runtime.markers import reverse_only
from te_plugin.runtime.registry import Call
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding.meshes import vary, varying_axes, with_auto_axes


def _forward(
    backend: Backend,
    centered: bool,
    epsilon: float,
    x: Rows,
    gamma: Vector | None,
    beta: Vector | None,
) -> tuple[Rows, Normalized]:
    norm, y = NORM_FORWARD.on(backend)(
        x, gamma, beta, centered=centered, epsilon=epsilon, dtype=x.dtype, write=True, measure=False
    )
    assert y is not None
    return y, norm


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _norm(
    backend: Backend,
    centered: bool,
    epsilon: float,
    x: Rows,
    gamma: Vector | None,
    beta: Vector | None,
) -> Rows:
    return _forward(backend, centered, epsilon, x, gamma, beta)[0]


_norm.defvjp(_forward, lambda backend, _, __, norm, dy: NORM_BACKWARD.on(backend)(norm, dy, None))


def _normalize(
    x: Rows,
    vectors: dict[str, Vector | None],
    zero_centered_gamma: bool,
    epsilon: float,
    backend: str,
) -> Rows:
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
    chosen = NORM_FORWARD.choose(backend, Call((jax.typeof(x),))).backend
    run = functools.partial(_norm, chosen, "beta" in vectors, float(epsilon))
    return with_auto_axes(run, reverse_only(arrays), lambda: jax.typeof(x).sharding.spec)


def layernorm(
    x: Rows,
    gamma: Vector | None = None,
    beta: Vector | None = None,
    *,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    backend: str = "auto",
) -> Rows:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta, in float32 inside.

    With `zero_centered_gamma` the factor is 1 + gamma.
    """
    return _normalize(x, {"gamma": gamma, "beta": beta}, zero_centered_gamma, epsilon, backend)


def rmsnorm(
    x: Rows,
    gamma: Vector | None = None,
    *,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    backend: str = "auto",
) -> Rows:
    """x / sqrt(mean(x ** 2) + epsilon) * gamma, in float32 inside.

    With `zero_centered_gamma` the factor is 1 + gamma.
    """
    return _normalize(x, {"gamma": gamma}, zero_centered_gamma, epsilon, backend)
