"""Recognises LayerNorm and RMSNorm over the last axis by what they compute."""

import dataclasses
import itertools
import math

import numpy as np

from te_plugin.kernels.ffi import FLOATS
from te_plugin.surgery.graph import Node, Origin, Value
from te_plugin.surgery.patterns import numeric

_MAX_NODES = 48
_TOLERANCE = 1e-5

_rng = np.random.default_rng(0)
# Rows of many sizes show where epsilon enters. Their means have both signs.
_X = (_rng.normal(size=(14, 16)) + np.resize([0.5, -0.5], (14, 1))) * 10.0 ** np.arange(-9, 5)[
    :, None
]
_VECTORS = _rng.normal(size=(2, 1, 16))


@dataclasses.dataclass(frozen=True)
class NormMatch:
    x: Value
    gamma: Value | None
    beta: Value | None
    centered: bool
    epsilon: float
    nodes: tuple[Node, ...]

    @property
    def kind(self) -> str:
        return "layernorm" if self.centered else "rmsnorm"


def column_vector(value: Value, width: int) -> Value | None:
    """The `width` numbers that `value` repeats for every row, before any broadcast or cast."""
    node = value.producer
    if value.origin != Origin.PARAMETERS or value.dtype not in FLOATS:
        return None
    if node and node.name == "broadcast_in_dim" and math.prod(value.shape) != width:
        small, placed = node.inputs[0], node.params["broadcast_dimensions"]
        aligned = tuple(placed) == tuple(
            range(len(value.shape) - len(small.shape), len(value.shape))
        )
        return column_vector(small, width) if aligned and _ends_in(small, value.shape) else None
    if math.prod(value.shape) != width:
        return None
    while (node := value.producer) and node.inputs and node.inputs[0].dtype in FLOATS:
        keeps_order = node.name in ("broadcast_in_dim", "convert_element_type", "pvary") or (
            node.name == "reshape" and node.params["dimensions"] is None
        )
        if not keeps_order or math.prod(node.inputs[0].shape) != width:
            break
        value = node.inputs[0]
    return value


def _ends_in(vector: Value, shape: tuple[int, ...]) -> bool:
    sizes = tuple(itertools.dropwhile(lambda size: size == 1, vector.shape))
    return shape[len(shape) - len(sizes) :] == sizes


def row_vector(value: Value, shape: tuple[int, ...], width: int) -> Value | None:
    """`column_vector`, if `value` lines up with the last `width` elements of `shape`."""
    return column_vector(value, width) if _ends_in(value, shape) else None


def _stays_within_rows(node: Node, shape: tuple[int, ...]) -> bool:
    """Whether the node mixes nothing across rows, and has no kink or custom gradient to hide."""
    per_row = (shape[:-1], (*shape[:-1], 1))
    source, result = node.inputs[0].shape if node.inputs else None, node.outputs[0].shape
    if result != shape and result not in per_row:
        return False
    if node.name == "reduce_sum":
        return source == shape and tuple(node.params["axes"]) == (len(shape) - 1,)
    if node.name == "broadcast_in_dim":
        placed = tuple(node.params["broadcast_dimensions"])
        return source in per_row and placed == tuple(range(len(placed)))
    if node.name == "reshape":
        return source in per_row and result in per_row and node.params["dimensions"] is None
    if node.name == "max":
        # The clamp at zero of a variance that was computed as E[x^2] - E[x]^2.
        return result != shape and numeric.literals_in([node]) == {0.0}
    if node.name == "select_n":
        return node.inputs[0].origin == Origin.LITERALS
    return numeric.is_elementwise(node) and node.name not in ("min", "abs")


def _identify(
    output: Value, x: Value, nodes: list[Node], vectors: dict[Value, Value]
) -> NormMatch | None:
    distinct = list(dict.fromkeys(vectors.values()))
    if len(distinct) > 2 or x.dtype not in FLOATS:
        return None
    probes: dict[Value | None, np.ndarray] = dict(zip(distinct, _VECTORS, strict=False))
    given = {x: _X} | {value: probes[vector] for value, vector in vectors.items()}
    computed = numeric.run(nodes, given)[output]
    roles = [
        (a, b) for a, b in itertools.product([None, *distinct], repeat=2) if {a, b} >= {*distinct}
    ]
    for centered, epsilon in itertools.product(
        # Zero comes last: an epsilon may be too small for any probe to tell from it.
        (True, False),
        sorted({0.0} | numeric.literals_in(nodes), reverse=True),
    ):
        if epsilon < 0:
            continue
        deviation = _X - _X.mean(-1, keepdims=True) if centered else _X
        unit = deviation / np.sqrt(np.square(deviation).mean(-1, keepdims=True) + epsilon)
        for gamma, beta in roles:
            expected = unit * probes.get(gamma, 1.0) + probes.get(beta, 0.0)
            if np.abs(computed - expected).max() <= _TOLERANCE:
                return NormMatch(x, gamma, beta, centered, epsilon, tuple(nodes))
    return None


def match_norm(output: Value) -> NormMatch | None:
    """The longest run of nodes that ends in `output` and computes a norm."""
    if not output.shape or output.shape[-1] < 2:
        return None
    shape, best = output.shape, None
    frontier = {output}
    nodes: list[Node] = []
    vectors: dict[Value, Value] = {}
    try:
        while len(nodes) < _MAX_NODES:
            producers = [value.producer for value in frontier if value.producer]
            node = max(producers, key=lambda producer: producer.position, default=None)
            if node is None or node.replacement or len(node.outputs) != 1:
                break
            if not _stays_within_rows(node, shape):
                break
            nodes.insert(0, node)
            frontier.remove(node.outputs[0])
            for value in node.inputs:
                if vector := node.outputs[0].shape == shape and row_vector(value, shape, shape[-1]):
                    vectors[value] = vector
                elif value.origin != Origin.LITERALS:
                    frontier.add(value)
            if len(frontier) == 1 and any(member.name == "reduce_sum" for member in nodes):
                (x,) = frontier
                if x.shape == shape:
                    best = _identify(output, x, nodes, vectors) or best
    except numeric.UnknownError:
        pass
    return best
