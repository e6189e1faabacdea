"""`te.ops.layernorm` and `te.ops.rmsnorm`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from te_plugin.errors import UsageError
from te_plugin.ops.arguments import float_array
from te_plugin.ops.dispatch import SCOPE
from te_plugin.ops.gradients import Differentiable
from te_plugin.ops.norm.op import NORM_BACKWARD, NORM_FORWARD
from te_plugin.ops.norm.reference import Rows, Vector
from te_plugin.quant.sources import Normalized
from te_plugin.runtime.markers import mapped_with
from te_plugin.runtime.registry import Call
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding.meshes import with_auto_axes


@jax.named_scope(SCOPE)
def normalized(
    backend: Backend,
    centered: bool,
    epsilon: float,
    passes: bool,
    x: Rows,
    gamma: Vector | None,
    beta: Vector | None,
) -> list[Rows]:
    """If it `passes`, a second result is x, whose gradient the backward kernel then adds."""

    def forward(inputs: PyTree, *_: object) -> tuple[list[Rows], Normalized]:
        x, gamma, beta = inputs
        norm, y = NORM_FORWARD.on(backend)(
            x,
            gamma,
            beta,
            centered=centered,
            epsilon=epsilon,
            dtype=x.dtype,
            write=True,
            measure=False,
        )
        assert y is not None
        # The op returns copies of these, which a scan would save beside the originals.
        return [y, x][: 1 + passes], dataclasses.replace(norm, x=x, gamma=gamma, beta=beta)

    def backward(norm: Normalized, cotangents: list[Rows | None]) -> PyTree:
        dy, skipped, *_ = *cotangents, None
        return (skipped, None, None) if dy is None else NORM_BACKWARD.on(backend)(norm, dy, skipped)

    return Differentiable(forward, backward)((mapped_with(x, (gamma, beta)), gamma, beta))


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
    chosen = NORM_FORWARD.choose(backend, Call((jax.typeof(x),))).backend
    run = functools.partial(normalized, chosen, "beta" in vectors, float(epsilon), False)
    return with_auto_axes(run, (x, gamma, beta), lambda: [jax.typeof(x).sharding.spec])[0]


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
