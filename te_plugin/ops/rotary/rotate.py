"""A rotation with its gradients. The backward pass needs only the forward pass's inputs."""

import functools

import jax

from te_plugin.ops.rotary import reference
from te_plugin.ops.rotary.op import ROTARY_BACKWARD, ROTARY_FORWARD
from te_plugin.ops.rotary.reference import Gain, Heads, RotarySpec, Table
from te_plugin.runtime.markers import reverse_only
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding.meshes import vary, varying_axes

Operands = tuple[Heads, Table, Table, Gain | None]


def _forward(backend: Backend, spec: RotarySpec, operands: Operands) -> tuple[Heads, Operands]:
    return ROTARY_FORWARD.on(backend)(*operands, spec=spec), operands


def _backward(backend: Backend, spec: RotarySpec, operands: Operands, dy: Heads) -> tuple[Operands]:
    x, cos, sin, gain = operands
    normalized = None if spec.epsilon is None else x
    dx, dgain = ROTARY_BACKWARD.on(backend)(dy, normalized, cos, sin, gain, spec=spec)
    # Few tables are learned. For the others this is dead code, which JAX drops.
    return ((dx, *reference.table_gradients(dy, x, cos, gain, spec), dgain),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rotate(backend: Backend, spec: RotarySpec, operands: Operands) -> Heads:
    return _forward(backend, spec, operands)[0]


_rotate.defvjp(_forward, _backward)


def rotate(
    backend: Backend, spec: RotarySpec, x: Heads, cos: Table, sin: Table, gain: Gain | None = None
) -> Heads:
    """The two tables have one shape. A gain needs a norm."""
    assert cos.shape == sin.shape and (gain is None or spec.epsilon is not None)
    axes = varying_axes(*jax.tree.leaves((x, cos, sin, gain)))
    operands = jax.tree.map(lambda array: vary(array, axes), (x, cos, sin, gain))
    return _rotate(backend, spec, reverse_only(operands))
