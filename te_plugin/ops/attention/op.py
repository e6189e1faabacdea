"""Who runs attention, and how it is split over a mesh."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree

from te_plugin.ops.attention import cudnn, reference
from te_plugin.ops.attention.reference import Queries
from te_plugin.ops.dispatch import SCOPE, Op
from te_plugin.runtime.markers import reverse_only
from te_plugin.runtime.registry import REFERENCE
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding import meshes
from te_plugin.sharding.shards import Shards
from te_plugin.sharding.wrapper import CallSite, DimNames, sharded

ATTENTION = Op("attention", [cudnn.FLASH], reference.attention)

Attend = Callable[..., Queries]


@jax.named_scope(SCOPE)
def attend(backend: Backend, *arrays: PyTree, scale: float) -> Queries:
    """Takes query, key, value, bias, a Visibility and dropout's mask."""
    if backend.name == REFERENCE or arrays[0].size == 0:
        return reference.attention(*arrays, scale=scale)
    run = functools.partial(ATTENTION.alone(backend), scale=scale)
    axes = meshes.varying_axes(*jax.tree.leaves(arrays))
    arrays = reverse_only(jax.tree.map(lambda x: meshes.vary(x, axes), arrays))
    if not meshes.spans_devices(arrays):
        return run(*arrays)
    spec = jax.typeof(arrays[0]).sharding.spec
    return meshes.with_auto_axes(functools.partial(_on_mesh, run), arrays, lambda: spec)


def _names(x: Array, scores: bool = False) -> str:
    """Only the batch and the heads are split."""
    names = ("b", "h", "_", "_") if scores else ("b", "_", "h", "_")
    return " ".join(name if size > 1 else "_" for name, size in zip(names, x.shape, strict=True))


def _operands(arrays: PyTree) -> dict[str, PyTree]:
    names = [*map(_names, arrays[:3]), *jax.tree.map(lambda x: _names(x, True), arrays[3:])]
    return dict(zip(("query", "key", "value", "bias", "mask", "dropout"), names, strict=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_mesh(run: Attend, *arrays: PyTree) -> Queries:
    layout = DimNames(_operands(arrays), _names(arrays[0]))
    return sharded(lambda _, *arrays: run(*arrays), lambda _: layout, CallSite(), *arrays)


def _on_mesh_backward(run: Attend, arrays: PyTree, dy: Queries) -> tuple[PyTree, ...]:
    """It repeats the forward pass, because what cuDNN saves has no layout that we could name."""
    operands = _operands(arrays)
    names = tuple(operands.values())[:4]

    def local(shards: Shards, *given: PyTree) -> PyTree:
        grads = jax.vjp(lambda *floats: run(*floats, *given[4:6]), *given[:4])[1](given[6])
        return tuple(
            shards.sum(grad, [name for name in "bh" if name not in (own or "")])
            for grad, own in zip(grads, names, strict=True)
        )

    layout = DimNames(operands | {"grad": names[0]}, names)
    return *sharded(local, lambda _: layout, CallSite(), *arrays, dy), None, None


_on_mesh.defvjp(lambda run, *arrays: (_on_mesh(run, *arrays), arrays), _on_mesh_backward)
