"""The way from experts' projection to the activation: a bias, some of the columns, and clamps."""

import dataclasses
import math
from collections.abc import Mapping

from jaxtyping import Array

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, joined, size_of
from te_plugin.ir.linear import FEATURES, TOKENS
from te_plugin.ir.lookups import RowGather
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights
from te_plugin.layers.experts.match import Experts
from te_plugin.layers.experts.rows import row_bias


@dataclasses.dataclass(frozen=True)
class Columns:
    """With the features as an array of that `shape`, these `slices` of them."""

    shape: tuple[int, ...]
    slices: tuple[slice, ...]

    def of(self, x: Array) -> Array:
        rest = x.shape[:-1]
        return x.reshape(*rest, *self.shape)[(..., *self.slices)].reshape(*rest, -1)


@dataclasses.dataclass
class Branch:
    """clip(the projection's `columns` plus a `bias`, `low`, `high`) + `offset`.

    A bias is a lookup, or a view with an entry for each group. With `joined_bias`, it has all the
    columns. `trail` has the views on the way, and `nodes` all that computes them.
    """

    experts: Experts = dataclasses.field(init=False)
    low: float = -math.inf
    high: float = math.inf
    offset: float = 0.0
    columns: Columns | None = None
    bias: RowGather | View | None = None
    joined_bias: bool = False
    trail: list[View] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)


def _slices_of(node: Node, result: Value) -> list[slice]:
    if node.name == "slice":
        steps = node.params["strides"] or [1] * len(result.shape)
        return list(map(slice, node.params["start_indices"], node.params["limit_indices"], steps))
    slices, axis = [slice(0, size, 1) for size in result.shape], node.params["axis"]
    start = sum(map(int, node.params["sizes"][: node.outputs.index(result)]))
    slices[axis] = slice(start, start + result.shape[axis], 1)
    return slices


def _sliced(view: View, node: Node, rows: Layout) -> tuple[View, Columns] | None:
    whole, slices = node.inputs[0], _slices_of(node, view.value)
    lead = next(
        (d for d in range(len(whole.shape)) if math.prod(whole.shape[:d]) == size_of(rows)), None
    )
    if lead is None or view.value.shape[:lead] != whole.shape[:lead]:
        return None
    features = layouts.whole(FEATURES, math.prod(whole.shape[lead:]))
    return View(whole, joined(rows, features)), Columns(whole.shape[lead:], (*slices[lead:],))


def _bias(view: View, rows: Layout, weights: Weights) -> tuple[View, RowGather | View] | None:
    if view.value.shape[-1] * size_of(rows) == view.value.size and (
        found := row_bias(view, weights)
    ):
        return found.base, found.lookup
    bias, base = sorted(view.operands(), key=lambda each: each.compact().value.size)
    by_group = all(axis.name != TOKENS for axis in bias.compact().layout)
    return (base, bias.compact()) if by_group and base.value.size == view.value.size else None


def _step(branch: Branch, view: View, rows: Layout, weights: Weights) -> View | None:
    """Notes what made this value, and gives its operand. The steps must come in Branch's order."""
    if not (node := view.value.producer):
        return None
    numbers = [value.number for value in node.inputs]
    if node.name in ("add", "min", "max") and numbers.count(None) == 1:
        number = numbers[1 - numbers.index(None)]
        if number is None or branch.columns or branch.bias:
            return None
        if node.name == "add" and (branch.low, branch.high) == (-math.inf, math.inf):
            branch.offset += number
        elif node.name == "min" and branch.high == math.inf and number > branch.low:
            branch.high = number
        elif node.name == "max" and branch.low == -math.inf and number < branch.high:
            branch.low = number
        else:
            return None
        return view.operands()[numbers.index(None)]
    if view.layout != joined(rows, layouts.whole(FEATURES, view.value.size // size_of(rows))):
        return None
    if node.name in ("slice", "split") and not branch.columns:
        earlier, branch.columns = _sliced(view, node, rows) or (None, None)
        return earlier
    if node.name == "add" and not branch.bias:
        earlier, branch.bias = _bias(view, rows, weights) or (None, None)
        branch.joined_bias = branch.columns is not None
        return earlier
    return None


def branch_to(
    end: View, rows: Layout, by_output: Mapping[Value, Experts], weights: Weights
) -> Branch | None:
    """`end` is an activation's input, with `rows` and features as its axes."""
    branch, view = Branch(), end
    while True:
        copies = list(view.copies())
        last = next(
            (i for i, each in enumerate(copies) if each.value in by_output), len(copies) - 1
        )
        branch.trail += copies[: last + 1]
        branch.nodes += views.nodes_of(copies[: last + 1])
        if experts := by_output.get(copies[last].value):
            branch.experts = experts
            return branch if copies[last] == experts.output and experts.rows == rows else None
        earlier, node = _step(branch, copies[last], rows, weights), copies[last].value.producer
        if not earlier or not node or earlier.value.size < view.value.size:
            return None
        branch.nodes.append(node)
        view = earlier
