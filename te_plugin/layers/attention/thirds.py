"""Finds the one array that attention's queries, keys and values are the three thirds of."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Value
from te_plugin.ir.layouts import Layout
from te_plugin.ir.views import View


class _Piece(NamedTuple):
    """It is the part `place` of `whole`, which is cut into runs of `run` elements, in threes."""

    whole: Value
    place: int
    run: int


def _piece(value: Value) -> _Piece | None:
    node = value.producer
    if not node or node.name not in ("slice", "split", "unstack"):
        return None
    whole, number = node.inputs[0], node.outputs.index(value)
    if whole.size != 3 * value.size:
        return None
    if node.name == "unstack":
        return _Piece(whole, number, math.prod(value.shape[node.params["axis"] :]))
    dim, *others = (d for d, size in enumerate(whole.shape) if size != value.shape[d])
    if node.name == "split":
        start = sum(node.params["sizes"][:number])
    elif set(node.params["strides"] or ()) <= {1}:
        start = node.params["start_indices"][dim]
    else:
        return None
    place, rest = divmod(start, value.shape[dim])
    return None if others or rest else _Piece(whole, int(place), math.prod(value.shape[dim:]))


def _piece_behind(view: View, dims: Sequence[Layout]) -> _Piece | None:
    """Only moves may lie between, and nothing else may read the piece, or it is copied anyway."""
    for each in view.copies():
        value, node = each.value, each.value.producer
        annotated = node and (node.name in views.ANNOTATIONS or node.name == "pvary")
        if annotated or value.dtype != view.value.dtype or not value.only_user:
            return None
        if piece := _piece(value):
            return piece if each.layout == layouts.joined(*dims) else None
    return None


def whole_of(operands: Sequence[tuple[View, Sequence[Layout]]]) -> Value | None:
    """An array that is [batch, tokens, 3, heads, width], for operands with those four `dims`."""
    shapes = {tuple(map(layouts.size_of, dims)) for _, dims in operands}
    pieces = [_piece_behind(view, dims) for view, dims in operands]
    if len(shapes) != 1 or not pieces[0]:
        return None
    whole, run = pieces[0].whole, math.prod(shapes.pop()[2:])
    return whole if pieces == [_Piece(whole, place, run) for place in range(3)] else None
