"""Kernels that the model calls itself. The pass cannot see into them, so they are only reported."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primitives

from te_plugin.ir.graph import Node
from te_plugin.ir.linear import flops_of
from te_plugin.ir.matches import Refusal, Rule, module_path, scope_path
from te_plugin.ir.primitives import refusal
from te_plugin.ir.weights import Weights

_KNOWN = {
    "pallas_call": "a Pallas kernel",
    "ffi_call": "a foreign kernel",
    "pure_callback": "a callback",
    "io_callback": "a callback",
}
_MATMULS = {
    "conv_general_dilated": "conv",
    "dot_general": "dense",
    "ragged_dot_general": "ragged_dot",
}
# JAX's own primitives. Any other that takes several matrices is some library's kernel.
_ORDINARY = frozenset(
    {p.name for m in (primitives, jax.lax) for p in vars(m).values() if isinstance(p, Primitive)}
    | {"add_any", "debug_callback", "debug_print", "device_put", "optimization_barrier"}
    | {"addupdate", "swap", "stack", "ragged_all_to_all", "psum_invariant", "polynomial", "pvary"}
)


def _unknown(node: Node, parameter: str, weights: Weights) -> Refusal:
    """It keeps any layer that it is a part of from being recognised."""
    weight = next(filter(None, map(weights.get, node.inputs[::-1])), None)
    kind = _MATMULS.get(node.primitive, "kernel")
    return Refusal(
        anchor=node,
        kind=kind,
        path=weight.path if weight else scope_path(node, node.primitive),
        flops=flops_of(node) if node.primitive in _MATMULS else 0,
        reason=refusal(node.primitive, parameter),
    )


def match(node: Node, weights: Weights) -> Refusal | None:
    if node.unknown and not node.bodies:
        return _unknown(node, node.unknown, weights)
    if node.bodies or node.is_ours or (node.name in _ORDINARY and node.name not in _KNOWN):
        return None
    matrices = [
        v for v in node.inputs if len(v.shape) > 1 and jnp.issubdtype(v.dtype, jnp.floating)
    ]
    if len(matrices) < (0 if node.name in ("pallas_call", "ffi_call") else 2):
        return None
    if node.name.startswith("dot_product_attention"):
        reason = "it is cuDNN's flash attention already"
        return Refusal(
            anchor=node,
            kind="attention",
            path=module_path(node, weights, "attention"),
            reason=reason,
        )
    weight = next(filter(None, map(weights.get, matrices)), None)
    what = _KNOWN.get(node.name, f"the kernel {node.name}")
    return Refusal(
        anchor=node,
        kind="kernel",
        path=weight.path if weight else scope_path(node, "kernel"),
        flops=getattr(node.params.get("cost_estimate"), "flops", 0) if weight else 0,
        reason=f"it goes into {what}; give its module a plain JAX form with te.register_layer",
    )


RULE = Rule(None, match)
