"""Recognises a softmax over one axis, with or without its maximum taken out."""

import dataclasses
import math

from te_plugin.surgery import private
from te_plugin.surgery.graph import Node, Value, only_feeds
from te_plugin.surgery.patterns import axes, masks
from te_plugin.surgery.patterns.axes import Labelled
from te_plugin.surgery.weights import is_cast


@dataclasses.dataclass(frozen=True)
class SoftmaxMatch:
    """Labels, and `axis`, are the axes of `output`."""

    logits: Labelled
    output: Value
    axis: int
    nodes: tuple[Node, ...]


def _source(array: Labelled, nodes: list[Node], *, casts: bool = True) -> Labelled:
    """Looks behind transposes, broadcasts and casts, and adds them to `nodes`."""
    while node := array.value.producer:
        labels = array.labels if casts and is_cast(node) else axes.before(node, array.labels)
        if labels is None:
            break
        nodes.append(node)
        array = Labelled(node.inputs[0], labels)
    return array


def _reduced(array: Labelled, name: str, axis: int, nodes: list[Node]) -> Labelled | None:
    """The operand of the reduction along `axis` that `array` spreads back."""
    while node := (array := _source(array, nodes)).value.producer:
        nodes.append(node)
        if node.name == name and len(node.params["axes"]) == 1:
            (at,) = node.params["axes"]
            return Labelled(node.inputs[0], (*array.labels[:at], axis, *array.labels[at:]))
        floored = node.name == "max" and masks.constant(node.inputs[0]) == -math.inf
        if name != "reduce_max" or not (floored or node.name == "stop_gradient"):
            break
        array = array.operand(node.inputs[-1])
    return None


def match_softmax(node: Node) -> SoftmaxMatch | None:
    """The softmax that ends in this node, if nothing else reads its insides."""
    if node.name == "div":
        return _written_out(node)
    if node.replacement or not private.has_softmax_rule(node.eqn):
        return None
    (body,) = node.bodies
    last = body.sink.inputs[0].producer
    inner = last and match_softmax(last)
    if not inner or inner.logits.value not in body.inputs:
        return None
    logits = Labelled(node.inputs[body.inputs.index(inner.logits.value)], inner.logits.labels)
    return SoftmaxMatch(logits, node.outputs[0], inner.axis, (node,))


def _written_out(divide: Node) -> SoftmaxMatch | None:
    nodes, output = [divide], Labelled(divide.outputs[0], axes.numbered(divide.outputs[0].shape))
    exponentials, sums = (_source(output.operand(value), nodes) for value in divide.inputs)
    exp, summed = exponentials.value.producer, set(output.labels) - {None, *sums.labels}
    if not exp or exp.name != "exp" or len(summed) != 1:
        return None
    (axis,) = axes.present(tuple(summed))
    total = _reduced(sums, "reduce_sum", axis, nodes)
    if not total or _source(total, nodes) != exponentials:
        return None
    nodes.append(exp)
    logits = exponentials.operand(exp.inputs[0])
    if (subtract := logits.value.producer) and subtract.name == "sub":
        shift = [subtract]
        unshifted = _source(logits.operand(subtract.inputs[0]), shift, casts=False)
        peak = _reduced(logits.operand(subtract.inputs[1]), "reduce_max", axis, shift)
        if peak and _source(peak, shift, casts=False) == unshifted:
            logits, nodes = unshifted, nodes + shift
    members = tuple(dict.fromkeys(nodes))
    whole = len(axes.present(logits.labels)) == len(axes.present(output.labels))
    if not whole or not all(only_feeds(node.outputs[0], members) for node in members[1:]):
        return None
    return SoftmaxMatch(logits, output.value, axis, members)
