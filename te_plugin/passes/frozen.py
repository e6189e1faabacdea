"""Tells frozen weights from data, among the arrays that a function reads and does not train."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from te_plugin.ir import roles, views
from te_plugin.ir.graph import Graph, Node, Origin, Value
from te_plugin.ir.weights import Weights, holds_codes

# A value remembers those of these that it came through, among its sources.
_TELLING = frozenset({"bitcast_convert_type", "dot_general", "gather"}) | {
    f"shift_right_{kind}" for kind in ("arithmetic", "logical")
}


class Candidate(NamedTuple):
    """An array that may be a weight. `holder` is the argument or variable that it came in."""

    path: str
    holder: str
    named_like_a_weight: bool


class _Claim(enum.IntEnum):
    """How much speaks for a matmul's operand being its weight."""

    NONE = 0
    COMPUTED = 1
    STORED = 2
    # It is named like one, decoded, or merged with an adapter.
    EVIDENT = 3
    TRAINED = 4


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _is_no_layer(dot: Node) -> bool:
    """Whether it is batched, sums over nothing, or multiplies literals."""
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    outer = all(dot.inputs[0].shape[dim] == 1 for dim in summed)
    return bool(batch) or outer or any(value.origin == Origin.LITERALS for value in dot.inputs)


class _Search(Weights):
    """Follows all the arrays as if they were weights, until they meet a likelier one in a layer.

    `data` has the candidates that did, and `kernels` each operand that multiplies an activation.
    """

    def __init__(
        self, graph: Graph, parameters: Mapping[Value, str], candidates: Mapping[Value, Candidate]
    ) -> None:
        paths = {**parameters, **{value: each.path for value, each in candidates.items()}}
        self._arrays = {path: value for value, path in paths.items()}
        self._trained, self._candidates = parameters, candidates
        self.data, self.kernels = set[Value](), list[tuple[Node, Value]]()
        super().__init__(graph, paths)
        for value in paths:
            value.origin = Origin.DATA

    def largest(self, value: Value) -> Value:
        """Of the arrays that it is computed from."""
        return self._arrays[weight.path] if (weight := self.get(value)) else value

    def _steps(self, value: Value) -> set[str]:
        return {each.producer.name for each in self.sources(value) or () if each.producer}

    def claim(self, value: Value) -> _Claim:
        weight, sources, array = self.get(value), self.sources(value), self.largest(value)
        if not weight or sources is None or (weight.altered_by and not array.shape):
            return _Claim.NONE
        if array in self._trained:
            return _Claim.TRAINED
        steps = self._steps(value)
        merged = "dot_general" in steps and not sources.isdisjoint(self._trained)
        unpacked = not _is_float(array) and steps - {"dot_general"}
        # Pixels are unsigned bytes too.
        decoded = unpacked or (holds_codes(array) and array.dtype != jnp.uint8)
        if self._candidates[array].named_like_a_weight or merged or decoded:
            return _Claim.EVIDENT
        if holds_codes(array) or (_is_float(array) and not weight.altered_by):
            return _Claim.STORED
        return _Claim.COMPUTED if _is_float(array) else _Claim.NONE

    def _holders(self, sources: frozenset[Value]) -> set[str]:
        return {self._candidates[each].holder for each in sources if each in self._candidates}

    def _input_of(self, node: Node) -> Value | None:
        """The operand that is a layer's input, unless the node may be a part of a weight."""
        if node.name in ("conv_general_dilated", "ragged_dot_general"):
            return node.inputs[0]
        if node.name == "gather" and node.inputs[0].shape[1:] and self.get(node.inputs[0]):
            of_table, of_ids = (self._holders(self.sources(v) or frozenset()) for v in node.inputs)
            return None if of_ids <= of_table else node.inputs[1]
        if not views.contracts(node) or not all(map(self.sources, node.inputs)):
            return None
        left, right = map(self.claim, node.inputs)
        stored = all((weight := self.get(v)) and not weight.altered_by for v in node.inputs)
        if left == right and (stored or left == _Claim.TRAINED):
            return None
        return node.inputs[left > right]

    def _sources_of(self, node: Node) -> frozenset[Value] | None:
        sources = None if node.name.startswith("random_") else super()._sources_of(node)
        x = self._input_of(node)
        if x is None and sources is not None:
            return sources | {*node.outputs} if sources and node.name in _TELLING else sources
        if x and self.sources(x) and not self._steps(x):
            self.data.add(self.largest(x))
        if views.contracts(node) or node.name == "ragged_dot_general":
            left, right = (self.sources(v) or frozenset() for v in node.inputs[:2])
            # What multiplies a function of itself is data, unless that is an earlier layer.
            if not any("dot_general" in self._steps(v) for v in node.inputs):
                self.data |= left & right
            self.kernels += [(node, v) for v in node.inputs[:2] if v is not x and self.claim(v)]
        return None


def frozen_weights(
    graph: Graph, parameters: Mapping[Value, str], candidates: Mapping[Value, Candidate]
) -> dict[Value, str]:
    """The candidates that a layer's weight is, or is computed from, and the weights beside those.

    One that a likelier weight multiplies is data. So is an operand of a batched matmul, such as a
    key, unless it is stored beside weights.
    """
    if not any(len(value.shape) > 1 or holds_codes(value) for value in candidates):
        return {}
    data = _Search(graph, parameters, candidates).data & candidates.keys()
    batches = {candidates[value].holder for value in data}
    rest = {value: each for value, each in candidates.items() if value not in data}
    search, angles = _Search(graph, parameters, rest), roles.feeding(graph, "cos", "sin")

    def parts(kernel: Value) -> set[Value]:
        """Its candidates, unless one of them looks like data."""
        own, largest = rest.keys() & (search.sources(kernel) or ()), search.largest(kernel)
        home = rest[largest].holder if largest in rest else None

        def belongs(value: Value) -> bool:
            if rest[value].holder in batches:
                return rest[value].holder == home and search.claim(kernel) > _Claim.COMPUTED
            # All that a trained weight is known to take from elsewhere is a mask.
            return home is not None or value.shape == largest.shape

        return own if all(map(belongs, own)) else set()

    def is_a_layer(node: Node) -> bool:
        return node not in angles and not (node.name == "dot_general" and _is_no_layer(node))

    found = {
        value for node, kernel in search.kernels if is_a_layer(node) for value in parts(kernel)
    }
    holders = {rest[value].holder for value in found}
    for own in (parts(k) for _, k in search.kernels if search.claim(k) == _Claim.EVIDENT):
        found |= own if {rest[value].holder for value in own} <= holders - batches else set()
    return {
        value: each.path
        for value, each in rest.items()
        if value in found
        or (
            each.holder in holders
            and _is_float(value)
            and (each.named_like_a_weight or len(value.shape) == 1)
        )
    }
