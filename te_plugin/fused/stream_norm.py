"""A norm of the residual stream that is a layer of its own, ahead of the chain that it feeds."""

import dataclasses
import functools

import jax
from jaxtyping import Array

from te_plugin.ops.dispatch import SCOPE
from te_plugin.ops.norm.op import NORM_BACKWARD, NORM_FORWARD
from te_plugin.ops.norm.reference import Gradients, Rows, Vector
from te_plugin.quant.sources import Normalized
from te_plugin.runtime.markers import mapped_with, reverse_only
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding.meshes import vary, varying_axes


@dataclasses.dataclass(frozen=True)
class StreamNorm:
    """If it `passes`, a second result is x, whose gradient the backward kernel then adds."""

    backend: Backend
    centered: bool
    epsilon: float
    passes: bool

    @jax.named_scope(SCOPE)
    def __call__(self, x: Rows, gamma: Vector | None, beta: Vector | None) -> list[Rows]:
        arrays = mapped_with(x, (gamma, beta)), gamma, beta
        axes = varying_axes(*jax.tree.leaves(arrays))
        return _run(self, *reverse_only(jax.tree.map(lambda array: vary(array, axes), arrays)))


def _forward(
    layer: StreamNorm, x: Rows, gamma: Vector | None, beta: Vector | None
) -> tuple[list[Rows], Normalized]:
    norm, y = NORM_FORWARD.on(layer.backend)(
        x,
        gamma,
        beta,
        centered=layer.centered,
        epsilon=layer.epsilon,
        dtype=x.dtype,
        write=True,
        measure=False,
    )
    assert y is not None
    # The op returns copies of these, which a scan would save beside the originals.
    return [y, x] if layer.passes else [y], dataclasses.replace(norm, x=x, gamma=gamma, beta=beta)


def _backward(layer: StreamNorm, norm: Normalized, cotangents: list[Array]) -> Gradients:
    skipped = cotangents[1] if layer.passes else None
    return NORM_BACKWARD.on(layer.backend)(norm, cotangents[0], skipped)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(layer: StreamNorm, x: Rows, gamma: Vector | None, beta: Vector | None) -> list[Rows]:
    return _forward(layer, x, gamma, beta)[0]


_run.defvjp(_forward, _backward)
