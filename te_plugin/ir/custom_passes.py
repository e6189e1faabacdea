"""Traces the rules of a custom_vjp or a custom_jvp, so that what they compute can be proved."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.ir.graph import Graph, Node, Value
from te_plugin.runtime import private
from te_plugin.sharding import meshes


def _traced_beside(
    node: Node, fn: Callable[..., list[Array]], like: Sequence[Value]
) -> Graph | None:
    """`fn` on arrays of these types, as if it were called where the node is."""
    # The node may come from inside a shard_map, whose axes are not bound here.
    mesh = meshes.mesh_of(*(value.aval for value in node.inputs))
    axes = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]
    typed = any(value.aval.manual_axis_type.varying for value in like)
    try:
        with jax.sharding.use_abstract_mesh(mesh), private.tracking_varying_axes(typed):
            program = jax.make_jaxpr(fn, axis_env=axes)(*(value.aval for value in like))
    except Exception:
        # A rule may refuse to be traced, in a model that is never differentiated.
        return None
    return Graph(program)


def tangent_pass(node: Node) -> Graph | None:
    """From its one operand and the tangent of that to the tangent of its result."""

    def tangent(x: Array, t: Array) -> list[Array]:
        return jax.jvp(lambda x: list(node.run([x], {})), (x,), (t,))[1]

    return _traced_beside(node, tangent, node.inputs * 2)


def both_passes(node: Node, *sides: int) -> Graph | None:
    """From the operands and the cotangents to the forward rule's results and those gradients."""

    def passes(*arrays: Array) -> list[Array]:
        operands = [
            x if value.number is None else jnp.full_like(x, value.number)
            for value, x in zip(node.inputs, arrays, strict=False)
        ]

        def call(*varied: Array) -> list[Array]:
            given = dict(zip(sides, varied, strict=True))
            return list(node.run([given.get(i, x) for i, x in enumerate(operands)], {}))

        results, pull_back = jax.vjp(call, *(operands[side] for side in sides))
        return [*results, *pull_back(list(arrays[len(operands) :]))]

    return _traced_beside(node, passes, [*node.inputs, *node.outputs])
