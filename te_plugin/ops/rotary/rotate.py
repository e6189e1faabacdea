"""A rotation with its gradients. The backward pass needs only the forward pass's inputs."""

from jaxtyping import PyTree

from te_plugin.ops.gradients import Differentiable
from te_plugin.ops.rotary import reference
from te_plugin.ops.rotary.op import ROTARY_BACKWARD, ROTARY_FORWARD
from te_plugin.ops.rotary.reference import Gain, Heads, RotarySpec, Table
from te_plugin.runtime.resolver import Backend


def rotate(
    backend: Backend, spec: RotarySpec, x: Heads, cos: Table, sin: Table, gain: Gain | None = None
) -> Heads:
    """The two tables have one shape. A gain needs a norm."""
    assert cos.shape == sin.shape and (gain is None or spec.epsilon is not None)

    def forward(operands: PyTree, *_: object) -> tuple[Heads, PyTree]:
        return ROTARY_FORWARD.on(backend)(*operands, spec=spec), operands

    def backward(operands: PyTree, dy: Heads) -> PyTree:
        x, cos, sin, gain = operands
        normalized = None if spec.epsilon is None else x
        dx, dgain = ROTARY_BACKWARD.on(backend)(dy, normalized, cos, sin, gain, spec=spec)
        # Few tables are learned. For the others this is dead code, which JAX drops.
        return dx, *reference.table_gradients(dy, x, cos, gain, spec), dgain

    return Differentiable(forward, backward)((x, cos, sin, gain))
