"""Finds the scalar that a loss's results add up to, if it is linear in them."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.ir import views
from te_plugin.ir.graph import Graph, Node, Steps, Value

# The operands in which each is linear, one at a time.
_ONE_OF = {"mul": (0, 1), "dot_general": (0, 1)} | dict.fromkeys(
    ("div", "dynamic_slice", "gather", "reduce_sum", "slice"), (0,)
)


class Tail(NamedTuple):
    """`nodes` compute `total` from `results`, and from `inputs` that are free of the logits."""

    results: list[Value]
    inputs: list[Value]
    nodes: list[Node]
    total: Value

    def run(self, results: Sequence[Array], inputs: Sequence[Array], steps: Steps) -> Array:
        known = dict(zip((*self.results, *self.inputs), (*results, *inputs), strict=True))
        for node in self.nodes:
            outputs = node.run([known[value] for value in node.inputs], steps)
            known.update(zip(node.outputs, outputs, strict=True))
        return known[self.total]


def _is_linear(node: Node, sides: list[int]) -> bool:
    if views.step_of(node) or node.name in ("add", "add_any", "sub"):
        return True
    if node.name == "select_n":
        return 0 not in sides
    return len(sides) == 1 and sides[0] in _ONE_OF.get(node.name, ())


def _behind(value: Value, ends: Collection[Value], start: int) -> set[Value]:
    """What a gradient reaches on its way back from `value`, which stops at `ends`."""
    pending, seen = [value], {value}
    for each in pending:
        node = each.producer
        if node and each not in ends and node.position >= start and node.name != "stop_gradient":
            fresh = [
                v for v in node.inputs if v not in seen and jnp.issubdtype(v.dtype, jnp.inexact)
            ]
            seen.update(fresh)
            pending += fresh
    return seen


def find(graph: Graph, results: Mapping[Value, bool], differentiated: set[Value]) -> Tail | None:
    """`results` says which are affine in the statistics, and `differentiated` have a gradient.

    The loss is taken to be the graph's first output that has their gradient. Were that guess wrong,
    the gradient would still be right, and only be computed later.
    """
    start, linear = min(v.position for v in results), {v for v in results if results[v]}
    dependent, nodes = set(results), []
    for node in (node for node in graph.nodes if node.position > start):
        if dependent.isdisjoint(node.inputs) or not results.keys().isdisjoint(node.outputs):
            continue
        dependent.update(node.outputs)
        sides = [i for i, value in enumerate(node.inputs) if value in dependent]
        if all(node.inputs[i] in linear for i in sides) and _is_linear(node, sides):
            linear.update(node.outputs)
            nodes.append(node)

    scalars = (value for value in graph.sink.inputs if value.size == 1)
    loss = next((v for v in scalars if _behind(v, results, start) & differentiated), None)
    if loss is None:
        return None
    candidates = [v for v in linear if v.size == 1 and v in _behind(loss, results, start)]
    for total in sorted(candidates, key=lambda value: -value.position):
        if _behind(loss, {total, *results}, start) & differentiated - {total}:
            continue
        needed, kept = {total}, list[Node]()
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.insert(0, node)
        inputs = dict.fromkeys(v for node in kept for v in node.inputs if v not in dependent)
        return Tail([v for v in results if v in needed], list(inputs), kept, total)
    return None
