"""What models do to experts' rows, each by itself: weights, masks, biases and exchanges."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, NoLayoutError, joined, relaid, size_of
from te_plugin.ir.lookups import RowGather, row_gather
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights

ROWS, WIDTH = "rows", "width"
Arrays = Mapping[Value, Array]


def as_rows(value: Value, width: int) -> View:
    """An array whose last dimension is the width, and whose others are the rows."""
    rows = layouts.whole(ROWS, value.size // width)
    return View(value, joined(rows, layouts.whole(WIDTH, width)))


def by_row(view: View, arrays: Arrays, rows: Layout) -> Array:
    return relaid(arrays[view.value], view.layout, rows, (size_of(rows),))


@dataclasses.dataclass(frozen=True)
class Scaled:
    """What `nodes` make of `base`: it times `factors` and a `constant`, and zero where masked.

    Each mask is a boolean, and the value at which it keeps a row.
    """

    base: View
    factors: tuple[View, ...] = ()
    masks: tuple[tuple[View, bool], ...] = ()
    constant: float = 1.0
    nodes: tuple[Node, ...] = ()

    @property
    def vectors(self) -> list[View]:
        return [*self.factors, *(mask for mask, _ in self.masks)]

    @property
    def is_weighted(self) -> bool:
        return bool(self.factors) or self.constant != 1

    def is_by_row(self, rows: Layout) -> bool:
        return not any(layouts.without(view.layout, rows) for view in self.vectors)

    def factor(self, arrays: Arrays, rows: Layout) -> Float32[Array, " rows"]:
        product = jnp.full(size_of(rows), self.constant, jnp.float32)
        for view in self.factors:
            product *= by_row(view, arrays, rows).astype(jnp.float32)
        return product

    def kept(self, arrays: Arrays, rows: Layout) -> Bool[Array, " rows"]:
        kept = jnp.ones(size_of(rows), bool)
        for mask, keeps in self.masks:
            kept &= by_row(mask, arrays, rows) == keeps
        return kept


def _is_whole(view: View, like: View) -> bool:
    return view.source.value.size == like.value.size


def _behind(state: Scaled, roundings: Collection[np.dtype]) -> Scaled | None:
    view, node = state.base, state.base.value.producer
    if node is None:
        return None
    state = dataclasses.replace(state, nodes=(*state.nodes, node))
    if earlier := view.back():
        widens = earlier.value.dtype == view.value.dtype or view.value.dtype == jnp.float32
        if earlier.value.size != view.value.size or not (widens or view.value.dtype in roundings):
            return None
        base = View(earlier.value, earlier.layout)
        return dataclasses.replace(state, base=base, constant=state.constant * earlier.factor)
    if node.name == "mul" or (node.name == "dot_general" and not views.contracts(node)):
        factor, base = sorted(view.operands(), key=lambda each: _is_whole(each, view))
        if _is_whole(base, view) and not _is_whole(factor, view):
            return dataclasses.replace(state, base=base, factors=(*state.factors, factor.compact()))
    if node.name == "select_n" and len(node.inputs) == 3 and node.inputs[0].dtype == bool:
        mask, *cases = view.operands()
        keeps = cases[0].value.number == 0
        if cases[not keeps].value.number == 0 and _is_whole(cases[keeps], view):
            masks = (*state.masks, (mask.compact(), keeps))
            return dataclasses.replace(state, base=cases[keeps], masks=masks)
    return None


def unscaled(view: View, roundings: Collection[np.dtype]) -> Iterator[Scaled]:
    """The value as ever more steps from an earlier one. Nothing else reads the values between.

    A rounding to a type that is not among `roundings` is there on purpose, and ends the steps.
    """
    state: Scaled | None = Scaled(view)
    while state:
        yield state
        if state.nodes and not views.only_feeds(state.base.value, state.nodes):
            return
        try:
            state = _behind(state, roundings)
        except NoLayoutError:
            return


class RowBias(NamedTuple):
    """`base`, plus the row of a table that `lookup` takes for each of its rows."""

    base: View
    lookup: RowGather
    add: Node


def row_bias(total: View, weights: Weights) -> RowBias | None:
    """`total` must have its rows first."""
    if not (add := total.value.producer) or add.name != "add":
        return None
    operands = total.operands()
    for base, bias in (operands, operands[::-1]):
        *_, source = trail = list(bias.copies())
        lookup = row_gather(source.value.producer)
        if not lookup or not lookup.has_plain_fill or not weights.get(lookup.table):
            continue
        alike = {view.value.dtype for view in trail} <= {total.value.dtype, np.dtype(np.float32)}
        fits = (
            lookup.table.shape[1] == total.value.shape[-1] and base.value.size == total.value.size
        )
        if alike and fits and source.layout == total.layout:
            return RowBias(base, lookup, add)
    return None
