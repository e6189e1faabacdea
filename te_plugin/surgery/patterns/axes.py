"""Follows the axes of attention's scores through transposes and broadcasts, by labelling them.

An axis of size one has the label None.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from te_plugin.surgery.graph import Node, Value

Labels = tuple[int | None, ...]


def trimmed(labels: Sequence[int | None], shape: Sequence[int]) -> Labels:
    return tuple(None if size == 1 else label for label, size in zip(labels, shape, strict=True))


def numbered(shape: Sequence[int]) -> Labels:
    return trimmed(range(len(shape)), shape)


def present(labels: Labels) -> list[int]:
    return [label for label in labels if label is not None]


def _regrouped(labels: Labels, shape: Sequence[int], new_shape: Sequence[int]) -> Labels | None:
    """The labels after a reshape, if it only adds or drops axes of size one."""
    if [size for size in shape if size != 1] != [size for size in new_shape if size != 1]:
        return None
    remaining = iter(label for label, size in zip(labels, shape, strict=True) if size != 1)
    return tuple(None if size == 1 else next(remaining) for size in new_shape)


def _is_plain_reshape(node: Node) -> bool:
    return node.name == "squeeze" or (node.name == "reshape" and node.params["dimensions"] is None)


_UNCHANGING = ("copy", "sharding_constraint", "name")


def before(node: Node, labels: Labels) -> Labels | None:
    """The labels of the operand of a node that only moves or repeats elements, else None."""
    if node.name in _UNCHANGING:
        return labels
    if node.name == "transpose":
        order = list(node.params["permutation"])
        return tuple(labels[order.index(axis)] for axis in range(len(order)))
    if node.name == "broadcast_in_dim":
        placed = [labels[axis] for axis in node.params["broadcast_dimensions"]]
        return trimmed(placed, node.inputs[0].shape)
    if _is_plain_reshape(node):
        return _regrouped(labels, node.outputs[0].shape, node.inputs[0].shape)
    return None


def after(node: Node, labels: Labels) -> Labels | None:
    """The labels of the result of a node that only moves elements, else None."""
    if node.name in _UNCHANGING:
        return labels
    if node.name == "transpose":
        return tuple(labels[axis] for axis in node.params["permutation"])
    if node.name == "broadcast_in_dim" or _is_plain_reshape(node):
        return _regrouped(labels, node.inputs[0].shape, node.outputs[0].shape)
    return None


@dataclasses.dataclass(frozen=True)
class Labelled:
    value: Value
    labels: Labels

    def operand(self, value: Value) -> "Labelled":
        """An operand of the elementwise node that made this value."""
        return Labelled(value, trimmed(self.labels, value.shape) if value.shape else ())

    def unbroadcast(self) -> "Labelled":
        found = self
        while (node := found.value.producer) and (labels := before(node, found.labels)) is not None:
            found = Labelled(node.inputs[0], labels)
        return found


def arranged(
    x: jax.Array, labels: Labels, groups: Sequence[Sequence[int]], sizes: Mapping[int, int]
) -> jax.Array:
    """x with one axis for each group of labels. A group that x lacks entirely gets size one."""
    own, order = present(labels), [label for group in groups for label in group]
    x = x.reshape([sizes[label] for label in own])
    x = jnp.transpose(x, [own.index(label) for label in order if label in own])
    x = x.reshape([sizes[label] if label in own else 1 for label in order])
    shapes = [[sizes[label] if set(group) & set(own) else 1 for label in group] for group in groups]
    x = jnp.broadcast_to(x, [size for shape in shapes for size in shape])
    return x.reshape([math.prod(shape) for shape in shapes])
