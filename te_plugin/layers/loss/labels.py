"""Finds the labels in a gather of logits, or in a comparison that makes a one-hot."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from te_plugin.ir import layouts
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, NoLayoutError, joined
from te_plugin.ir.views import View
from te_plugin.layers.loss.atoms import CLIPS, CLIPS_WITHOUT_GRADIENT
from te_plugin.layers.loss.frames import has_words


def _equals(value: Value, expected: np.ndarray | bool) -> bool:
    known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return known and bool((np.ravel(value.constant) == expected).all())  # type: ignore[arg-type]


def _is_never(test: View) -> bool:
    """Indexing wraps negative indices round, and a count has none."""
    if not (node := test.value.producer):
        return _equals(test.value, False)
    if node.name != "lt":
        return False
    tested, zero = test.operands()
    return zero.value.number == 0 and counts_along(tested) is not None


def counts_along(view: View) -> Layout | None:
    """The axes whose index it holds, if it is 0, 1, 2 and so on, in a type that has room."""
    view = view.source
    value, node = view.value, view.value.producer
    if not jnp.issubdtype(value.dtype, jnp.integer):
        return None
    found: Layout | None = None
    if value.number == 0:
        found = ()
    elif node is None:
        found = view.layout if _equals(value, np.arange(value.size)) else None
    elif node.name == "iota":
        found = view.dims[node.params["dimension"]]
    elif node.name == "convert_element_type":
        found = counts_along(view.operands()[0])
    elif node.name == "select_n":
        which, own, *_ = view.operands()
        found = counts_along(own) if _is_never(which) else None
    fits = found is not None and layouts.size_of(found) - 1 <= jnp.iinfo(value.dtype).max
    return found if fits else None


class Gather(NamedTuple):
    """It gives one word's element for each token. `outside` is as in `Picked`."""

    operand: View
    result: View
    labels: View
    outside: float | str


def _columns(node: Node) -> list[View]:
    """A gather's indices for each dimension that they address, by the numbers of their own."""
    indices = node.inputs[1]
    layout, last = layouts.numbered(indices.shape[:-1]), len(indices.shape) - 1
    if indices.shape[-1] == 1:
        return [View(indices, layout)]
    joins = indices.producer
    if not joins or joins.name != "concatenate" or joins.params["dimension"] != last:
        raise NoLayoutError
    if len(joins.inputs) != indices.shape[-1]:
        raise NoLayoutError
    return [View(column, layout) for column in joins.inputs]


def gather_of(operand: View, node: Node, words: Layout) -> Gather:
    """Each dimension of tokens must be a batch dimension, or be indexed by a count."""
    numbers, dims, shape = node.params["dimension_numbers"], operand.dims, node.inputs[1].shape[:-1]
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    placed, labels = {int(own): dims[d] for own, d in pairs}, None
    for d, column in zip(numbers.start_index_map, _columns(node), strict=True):
        if dims[d] == words:
            labels = column
        elif dims[d]:
            along = counts_along(column)
            own = next((i for i, n in enumerate(shape) if along == layouts.whole(i, n)), None)
            if own is None or shape[own] != operand.value.shape[d]:
                raise NoLayoutError
            placed.setdefault(own, dims[d])
    layout = joined(*(placed.get(d, ()) for d in range(len(shape))))
    tokens = layouts.without(operand.layout, words)
    if labels is None or set(node.params["slice_sizes"]) != {1} or has_words(layout):
        raise NoLayoutError
    if not layouts.same_axes(layout, tokens) or math.prod(shape) != layouts.size_of(tokens):
        raise NoLayoutError
    fill = node.params["fill_value"]
    outside: dict[GatherScatterMode, float | str] = {
        GatherScatterMode.CLIP: CLIPS,
        GatherScatterMode.PROMISE_IN_BOUNDS: CLIPS_WITHOUT_GRADIENT,
        # One NaN object, so that equal atoms compare equal.
        GatherScatterMode.FILL_OR_DROP: math.nan if fill is None or fill != fill else float(fill),
    }
    if node.params["mode"] not in outside:
        raise NoLayoutError
    result = View(node.outputs[0], layout)
    return Gather(operand, result, View(labels.value, layout), outside[node.params["mode"]])
