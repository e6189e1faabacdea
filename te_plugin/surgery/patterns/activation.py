"""Recognises activations, plain and gated, by their values and slopes on probe points."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.kernels.ffi import FLOATS
from te_plugin.surgery.graph import Graph, Node, Origin, Value
from te_plugin.surgery.patterns import numeric

_MAX_NODES = 24
_STEP = 1e-6
_KINKED = ("abs", "custom_jvp_call", "max", "min", "pow", "select_n", "sqrt")
# A 16-bit program has its constants rounded, which moves a smooth curve by up to 2e-3.
_ROUNDED_CONSTANTS_TOLERANCE = 3e-3
_TOLERANCE = 1e-5

_sigmoid, _erfc = numeric.ELEMENTWISE["logistic"], numeric.ELEMENTWISE["erfc"]
_SMOOTH: dict[str, Callable[[Any], Any]] = {
    "gelu": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "gelu_erf": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
}
# Value and slope.
_PIECEWISE: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "relu": lambda x: (np.maximum(x, 0), np.heaviside(x, 0.0)),
    "maximum": lambda x: (np.maximum(x, 0), np.heaviside(x, 0.5)),
    "squared_relu": lambda x: (np.maximum(x, 0) ** 2, 2 * np.maximum(x, 0)),
}


@dataclasses.dataclass(frozen=True)
class ActivationMatch:
    """`inputs` is x, then the linear factor if it is gated."""

    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]

    @property
    def label(self) -> str:
        name = "relu" if self.name == "maximum" else self.name
        return f"gated {name}" if len(self.inputs) == 2 else name


def _probes(nodes: Sequence[Node]) -> tuple[np.ndarray, np.ndarray]:
    """Points for x and the linear factor. Each literal may be a threshold, so they straddle it."""
    thresholds = [abs(number) * side for number in numeric.literals_in(nodes) for side in (0.5, 2)]
    sizes = np.concatenate([np.linspace(0.05, 6, 30), np.geomspace(1e-4, 300, 14), thresholds])
    x = np.concatenate([[0.0], sizes, -sizes])[None]
    return x, np.roll(np.where(x == 0, 1.0, x), x.size // 3)


def _close(actual: Any, expected: Any, allowed: Any) -> bool:
    return bool(np.all(np.abs(actual - expected) <= allowed + 1e-9 * np.abs(expected)))


def _slopes(
    output: Value, inputs: Sequence[Value], nodes: Sequence[Node], at: Sequence[Any]
) -> list[Any]:
    """JAX's own derivatives of the nodes, so custom rules and kinks count as they would."""

    def compute(*args: Any) -> Any:
        env = dict(zip(inputs, args, strict=True))

        def read(value: Value) -> Any:
            if value not in env and (node := value.producer):
                env.update(
                    zip(node.outputs, node.run(list(map(read, node.inputs)), {}), strict=True)
                )
            return env.get(value, value.constant)

        return read(output)

    avals = tuple(value.aval for value in inputs)
    # The nodes may come from inside a shard_map, whose axes are not bound here.
    mesh = output.aval.sharding.mesh
    axes = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]
    trace = jax.make_jaxpr(lambda xs, ts: jax.jvp(compute, xs, ts)[1], axis_env=axes)
    with jax.sharding.use_abstract_mesh(mesh):
        tangent = Graph(trace(avals, avals))
    directions = np.eye(len(inputs))[:, :, None, None]
    return [numeric.run_graph(tangent, [*at, *direction])[0] for direction in directions]


def _identify(
    output: Value, leaves: Sequence[Value], nodes: Sequence[Node]
) -> ActivationMatch | None:
    # The probes can vouch for a kink only at zero, where every activation here has its own.
    corners = [node for node in nodes if node.name in ("max", "min", "gt", "ge", "lt", "le", "eq")]
    if numeric.literals_in(corners) - {0.0}:
        return None
    x, linear = _probes(nodes)
    factor = linear if len(leaves) == 2 else 1.0
    narrow = any(node.outputs[0].dtype in (jnp.bfloat16, jnp.float16) for node in nodes)
    uses_erf = any(node.name in ("erf", "erfc") for node in nodes)
    # Smooth ops that give the right values give the right slopes too.
    kinked = any(node.name in _KINKED for node in nodes)
    candidates = [(name, *curve(x), 0.0) for name, curve in _PIECEWISE.items()]
    for name, curve in _SMOOTH.items():
        # The two gelus are closer to each other than rounded constants are to either.
        if uses_erf == (name == "gelu_erf"):
            slope = (curve(x + _STEP) - curve(x - _STEP)) / (2 * _STEP)
            candidates.append(
                (name, curve(x), slope, _ROUNDED_CONSTANTS_TOLERANCE if narrow else _TOLERANCE)
            )

    for inputs in itertools.permutations(leaves):
        at = (x, linear)[: len(inputs)]
        computed = numeric.run(nodes, dict(zip(inputs, at, strict=True)))[output]
        slopes = None
        for name, value, slope, tolerance in candidates:
            if not _close(computed / factor, value, tolerance):
                continue
            if not kinked:
                return ActivationMatch(name, inputs, tuple(nodes))
            slopes = slopes or _slopes(output, inputs, nodes, at)
            if _close(slopes[0] / factor, slope, tolerance) and all(
                _close(other, value, tolerance) for other in slopes[1:]
            ):
                return ActivationMatch(name, inputs, tuple(nodes))
    return None


def _is_pointwise(node: Node, shape: tuple[int, ...]) -> bool:
    if node.replacement or len(node.outputs) != 1:
        return False
    if not all(v.origin == Origin.LITERALS or v.shape == shape for v in node.inputs):
        return False
    if node.name == "custom_jvp_call":
        inner = node.bodies[0].nodes
        return all(numeric.is_elementwise(n) or not n.inputs[0].shape for n in inner if n.inputs)
    return numeric.is_elementwise(node)


def match_activation(output: Value, boundaries: Collection[Value]) -> ActivationMatch | None:
    """The activation that ends in `output`. The search does not look behind `boundaries`."""
    frontier, match = [output], None
    nodes: list[Node] = []
    try:
        with np.errstate(all="ignore"):
            while len(nodes) < _MAX_NODES:
                open_ends = [
                    value.producer
                    for value in frontier
                    if value.producer and value not in boundaries
                    if _is_pointwise(value.producer, output.shape)
                    # After a match only casts are worth looking through.
                    if not match or value.producer.name == "convert_element_type"
                ]
                if not open_ends:
                    break
                node = max(open_ends, key=lambda producer: producer.position)
                nodes = sorted([node, *nodes], key=lambda member: member.position)
                frontier.remove(node.outputs[0])
                fresh = [v for v in node.inputs if v.origin != Origin.LITERALS]
                frontier = list(dict.fromkeys(frontier + fresh))
                if 0 < len(frontier) <= 2 and all(value.dtype in FLOATS for value in frontier):
                    match = _identify(output, frontier, nodes) or match
    except numeric.UnknownError:
        pass
    return match
