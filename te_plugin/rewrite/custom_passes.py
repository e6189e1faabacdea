"""Traces the two rules of a custom_vjp, so that what they compute can be proved."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.rewrite.graph import Graph, Node


def both_passes(node: Node, side: int) -> Graph | None:
    """From the operands and the cotangents to the forward rule's results and one gradient."""

    def passes(*arrays: Array) -> list[Array]:
        operands = [
            x if value.number is None else jnp.full_like(x, value.number)
            for value, x in zip(node.inputs, arrays, strict=False)
        ]

        def call(x: Array) -> list[Array]:
            return list(node.run([*operands[:side], x, *operands[side + 1 :]], {}))

        results, pull_back = jax.vjp(call, operands[side])
        return [*results, *pull_back(list(arrays[len(operands) :]))]

    # The node may come from inside a shard_map, whose axes are not bound here.
    mesh = node.inputs[side].aval.sharding.mesh
    axes = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]
    avals = [value.aval for value in (*node.inputs, *node.outputs)]
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            return Graph(jax.make_jaxpr(passes, axis_env=axes)(*avals))
    except Exception:
        # A rule may refuse to be traced, in a model that is never differentiated.
        return None
