"""A matmul with a weight, and the casts, reshapes, bias and residual around it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from te_plugin.kernels.ffi import FLOATS
from te_plugin.ops.contraction import Contraction, Side
from te_plugin.ops.stage import Pin
from te_plugin.sharding.meshes import defers_a_sum
from te_plugin.surgery import private
from te_plugin.surgery.graph import Node, Origin, Value
from te_plugin.surgery.patterns.norm import row_vector
from te_plugin.surgery.weights import REARRANGING, Weight, Weights, is_view

# These keep every element in its place in memory.
IN_PLACE = frozenset({"reshape", "copy", "sharding_constraint", "convert_element_type"})


def keeps_order(node: Node) -> bool:
    return node.name in IN_PLACE and is_view(node) and node.params.get("dimensions") is None


def upstream(value: Value) -> list[Value]:
    """`value`, then each value that it is only a cast, reshape or constraint of."""
    trail = [value]
    while (node := trail[-1].producer) and keeps_order(node):
        trail.append(node.inputs[0])
    return trail


def pin_of(nodes: Sequence[Node]) -> Pin:
    """Applies the sharding constraints among `nodes` to any array of their size."""
    constraints = [node for node in nodes if node.name == "sharding_constraint"]

    def pin(x: jax.Array) -> jax.Array:
        for node in constraints:
            x = private.bind(node.eqn, [x.reshape(node.outputs[0].shape)])[0].reshape(x.shape)
        return x

    return pin


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The nodes after a matmul that its GEMM can stand in for, and their result."""

    nodes: tuple[Node, ...]
    output: Value
    bias: Value | None = None
    # Whether `output` is laid out as [tokens..., features...].
    in_order: bool = True


@dataclasses.dataclass(eq=False)
class Matmul:
    node: Node
    weight: Weight
    kernel_first: bool

    @property
    def x(self) -> Value:
        return self.node.inputs[self.kernel_first]

    @property
    def kernel(self) -> Value:
        return self.node.inputs[not self.kernel_first]

    @functools.cached_property
    def _kernel_trail(self) -> tuple[Value, list[Node], Side]:
        """The kernel before it is cast, the views of it to redo, and its axes after them."""
        contracted, batch = (
            d[not self.kernel_first] for d in self.node.params["dimension_numbers"]
        )
        side = Side(self.kernel.shape, tuple(contracted), tuple(batch))
        source = self.kernel
        views: list[Node] = []
        while (node := source.producer) and (node.name in REARRANGING or node.name == "slice"):
            if not is_view(node):
                break
            source = node.inputs[0]
            order = node.params["permutation"] if node.name == "transpose" and not views else None
            if order and (free := [order[axis] for axis in side.free]) == sorted(free):
                # The cast writes both layouts, so a transposed weight is read as it is stored.
                axes = (tuple(order[a] for a in group) for group in (side.contracted, side.batch))
                side = Side(source.shape, *axes)
            elif node.name != "convert_element_type":
                views.insert(0, node)
        return source, views, side

    @property
    def stored_kernel(self) -> Value:
        return self._kernel_trail[0]

    def read_kernel(self, stored: jax.Array) -> jax.Array:
        for node in self._kernel_trail[1]:
            (stored,) = node.run([stored], {})
        return stored

    @functools.cached_property
    def view(self) -> Contraction:
        contracted, batch = (d[self.kernel_first] for d in self.node.params["dimension_numbers"])
        x = Side(self.x.shape, tuple(contracted), tuple(batch))
        return Contraction.of(x, self._kernel_trail[2])

    @property
    def _output_order(self) -> tuple[int, ...]:
        """The axes of [batch..., tokens..., features...], as the dot_general orders them."""
        batch, tokens = len(self.view.batch), len(self.view.tokens)
        axes = tuple(range(len(self.node.outputs[0].shape)))
        if not self.kernel_first:
            return axes
        return axes[:batch] + axes[batch + tokens :] + axes[batch : batch + tokens]

    def as_output(self, y: jax.Array, output: Value) -> jax.Array:
        """A GEMM's result in the shape of `output`, which is at or after the epilogue's."""
        if not self.epilogue.in_order:
            y = y.reshape(self.view.batch + self.view.tokens + self.view.features)
            y = jnp.transpose(y, self._output_order)
        return y.reshape(output.shape)

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        value, order, nodes, bias = self.node.outputs[0], self._output_order, [], None
        if (user := value.only_user) and user.name == "transpose":
            transposed = tuple(order[axis] for axis in user.params["permutation"])
            if list(transposed) == sorted(transposed):
                value, order, nodes = user.outputs[0], transposed, [user]
        if self.view.batch or list(order) != sorted(order):
            return Epilogue((), self.node.outputs[0], in_order=False)
        while user := value.only_user:
            if user.name == "add" and bias is None and user.outputs[0].shape == value.shape:
                bias = row_vector(other_operand(user, value), value.shape, self.view.n)
                if bias is None or not _is_stored(bias):
                    bias = None
                    break
            elif not keeps_order(user) or value.dtype not in (user.outputs[0].dtype, jnp.float32):
                break
            value = user.outputs[0]
            nodes.append(user)
        return Epilogue(tuple(nodes), value, bias)

    def residual_add(self) -> Node | None:
        """The sum of the epilogue's output and an array of its shape, if that is its only use."""
        output = self.epilogue.output
        add = output.only_user
        if not self.epilogue.in_order or add is None or add.name != "add":
            return None
        return add if other_operand(add, output).shape == output.shape else None

    def obstacle(self) -> str | None:
        """Why this matmul cannot be quantized at all."""
        if obstacle := product_obstacle(self.node, self.weight):
            return obstacle
        if not self.node.params["dimension_numbers"][0][0]:
            return "it is an outer product"
        return None


def _is_stored(vector: Value) -> bool:
    """Whether no matmul computes it. Such a vector could come from the chain that it goes into."""
    node = vector.producer
    return node is None or (node.name != "dot_general" and all(map(_is_stored, node.inputs)))


def product_obstacle(node: Node, weight: Weight) -> str | None:
    """Why a product of a node's first two inputs, of any kind, cannot be quantized."""
    values = (*node.inputs[:2], *node.outputs)
    if odd := [value.dtype for value in values if value.dtype not in FLOATS]:
        return f"it computes in {odd[0]}"
    if not all(isinstance(size, int) for value in values for size in value.shape):
        return "its shape is symbolic; export it with fixed shapes"
    if any(defers_a_sum(value.aval) for value in values):
        return "its type puts off a sum over devices, which our kernels would do at once"
    if weight.altered_by:
        return f"its weight goes through {weight.altered_by} first"
    return None


def other_operand(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]


def match_matmul(node: Node, weights: Weights) -> Matmul | None:
    """`node`, if it is a dot_general with a weight operand. An unaltered one is preferred."""
    if node.name != "dot_general":
        return None
    tags: list[tuple[Any, bool]] = [(weights.get(node.inputs[i]), i == 0) for i in (1, 0)]
    found = [Matmul(node, weight, first) for weight, first in tags if weight]
    return min(found, key=lambda matmul: bool(matmul.weight.altered_by), default=None)


def multiplies_weights(matmul: Matmul, weights: Weights) -> bool:
    """Whether the other operand is a weight too, as when a low-rank pair is merged."""
    other = weights.get(matmul.x)
    return bool(other) and not other.altered_by and matmul.x.origin != Origin.DATA  # type: ignore[union-attr]
