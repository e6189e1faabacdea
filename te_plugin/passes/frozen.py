"""Tells frozen weights from data, among the arrays that a function reads and does not train."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from te_plugin.ir import roles, views
from te_plugin.ir.graph import Graph, Node, Origin, Value
from te_plugin.ir.weights import Weights


class Candidate(NamedTuple):
    """An array that may be a weight. `holder` is the argument or variable that it came in."""

    path: str
    holder: str
    named_like_a_weight: bool


class _Product(NamedTuple):
    """The paths of the arrays that a matmul's operands are views of. An activation has none.

    It is `no_layer` if it is batched, sums over nothing, multiplies literals or gives angles.
    """

    lhs: str | None
    rhs: str | None
    no_layer: bool


def _is_no_layer(dot: Node) -> bool:
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    outer = all(dot.inputs[0].shape[dim] == 1 for dim in summed)
    return bool(batch) or outer or any(value.origin == Origin.LITERALS for value in dot.inputs)


def _products(graph: Graph, paths: Mapping[Value, str]) -> list[_Product]:
    """The graph's matmuls, if all those values were weights. Their origins are left as data."""
    weights, found = Weights(graph, paths), []
    angles = roles.feeding(graph, "cos", "sin")
    for node in graph.all_nodes():
        is_dot = node.name == "dot_general" and views.contracts(node)
        if is_dot or node.name == "ragged_dot_general":
            tags = map(weights.get, node.inputs[:2])
            lhs, rhs = (tag.path if tag and not tag.altered_by else None for tag in tags)
            found.append(_Product(lhs, rhs, node in angles or (is_dot and _is_no_layer(node))))
    for value in paths:
        value.origin = Origin.DATA
    return found


def _either_way(products: list[_Product]) -> Iterator[_Product]:
    for each in products:
        yield from (each, each._replace(lhs=each.rhs, rhs=each.lhs))


def frozen_weights(
    graph: Graph, parameters: Mapping[Value, str], candidates: Mapping[Value, Candidate]
) -> dict[Value, str]:
    """The candidates that multiply an activation as they are, and the weights stored beside those.

    One that a parameter multiplies is data. So is an operand of a batched matmul, such as a key.
    """
    if not any(len(value.shape) > 1 for value in candidates):
        return {}

    def products(among: Mapping[Value, Candidate]) -> Iterator[_Product]:
        paths = {**parameters, **{value: each.path for value, each in among.items()}}
        return _either_way(_products(graph, paths))

    trained = set(parameters.values())
    data = {own for own, other, _ in products(candidates) if other in trained}
    rest = {value: each for value, each in candidates.items() if each.path not in data}
    kernels = {own for own, other, no_layer in products(rest) if other is None and not no_layer}
    holders = {each.holder for each in rest.values() if each.path in kernels}
    return {
        value: each.path
        for value, each in rest.items()
        if each.path in kernels
        or (each.holder in holders and (each.named_like_a_weight or len(value.shape) == 1))
    }
