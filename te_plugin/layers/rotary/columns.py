"""Follows each column of an array's rows through code that cuts, scales and joins them.

Models spell a rotation with splits, slices, stacks, rolls and selects. Each of those only moves
columns, so it is run here on the columns' numbers. What comes out is exact: every column of a later
value, as a sum of the array's columns times numbers and entries of other arrays.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, NoLayoutError
from te_plugin.ir.views import View
from te_plugin.quant.sources import FLOATS

COLUMN = "column"
_MAX_NODES, _MAX_TERMS = 64, 2
_INTEGER_OPS: dict[str, Callable[..., NDArray[np.generic]]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "convert_element_type": np.asarray,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "ne": np.not_equal,
    "not": np.invert,
    "rem": np.fmod,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}

Integers = NDArray[np.int_]


class Entry(NamedTuple):
    """One column of another array, numbered along `columns_of(table.layout)`."""

    table: View
    column: int


class Term(NamedTuple):
    column: int
    number: float = 1.0
    entries: tuple[Entry, ...] = ()


Sum = tuple[Term, ...]


class _UnknownError(Exception):
    """The node does something else than move, scale or add columns."""


def columns_of(layout: Layout) -> Layout:
    return layouts.joined(axis for axis in layout if axis.name == COLUMN)


def _offsets(layout: Layout, count: int) -> Integers:
    """For each of `count` columns, its place in an array that has these of their axes."""
    if layout != columns_of(layout):
        raise _UnknownError
    offsets = np.zeros(count, int)
    for axis in layout:
        offsets = offsets * axis.size + np.arange(count) // axis.low % axis.size
    return offsets


def _known(view: View, count: int, depth: int = 16) -> NDArray[np.generic]:
    """Integers or booleans for each column, if they are constants and the same in all rows."""
    view = view.source
    value, node = view.value, view.value.producer
    if value.dtype.kind not in "bi" or depth == 0:
        raise _UnknownError
    if value.number is not None:
        return np.full(count, value.number, value.dtype)
    if value.outer:
        return _known(View(value.outer, view.layout), count, depth - 1)
    if value.constant is not None and not isinstance(value.constant, jax.core.Tracer):
        return np.asarray(value.constant).ravel()[_offsets(view.layout, count)]
    if node and node.name == "iota":
        return _offsets(view.dims[node.params["dimension"]], count).astype(value.dtype)
    if not node or node.name not in _INTEGER_OPS:
        raise _UnknownError
    operands = [_known(operand, count, depth - 1) for operand in view.operands()]
    if node.name == "rem" and not operands[1].all():
        raise _UnknownError
    return _INTEGER_OPS[node.name](*operands).astype(value.dtype)


class Columns:
    """The first `rank` dimensions of x are its rows, and the rest its columns.

    Every value that is followed has the same rows. Its columns are held as places in `_sums`.
    """

    def __init__(self, x: Value, rank: int) -> None:
        self._x, self._rank, self.rows = x, rank, x.shape[:rank]
        self._sums: list[Sum] = []
        count = math.prod(x.shape[rank:])
        self._places = {x: self._added([(Term(column),) for column in range(count)], x)}

    def view(self, value: Value) -> View:
        """Its axes are the rows' dimensions, by number, and COLUMN."""
        columns = layouts.whole(COLUMN, math.prod(value.shape[self._rank :]))
        return View(value, layouts.joined(layouts.numbered(self.rows), columns))

    def sums(self, value: Value) -> list[Sum]:
        return [self._sums[place] for place in self._places[value].flat]

    def nodes_before(self, value: Value) -> set[Node]:
        """Those between x and it."""
        found, pending = set[Node](), [value]
        for each in pending:
            if each is not self._x and each.producer and each.producer not in found:
                found.add(each.producer)
                pending += [v for v in each.producer.inputs if v in self._places]
        return found

    def follow(self) -> Iterator[Value]:
        """The values that can be followed, in the order that they are computed."""
        met = {user.position: user for user in self._x.users}
        pending = sorted(met)
        for _ in range(_MAX_NODES):
            if not pending:
                return
            node = met[heapq.heappop(pending)]
            try:
                places = self._applied(node)
            except (_UnknownError, NoLayoutError):
                continue
            self._places.update(zip(node.outputs, places, strict=True))
            yield from node.outputs
            for user in (user for value in node.outputs for user in value.users):
                if user.position not in met:
                    met[user.position] = user
                    heapq.heappush(pending, user.position)

    def _added(self, sums: Sequence[Sum], like: Value) -> Integers:
        first = len(self._sums)
        self._sums += sums
        return np.arange(first, len(self._sums)).reshape(like.shape[self._rank :])

    def _of(self, value: Value) -> Integers:
        if value not in self._places:
            raise _UnknownError
        return self._places[value]

    def _spread(self, value: Value, result: Value) -> list[Sum]:
        """An elementwise op repeats an operand along its dimensions of size 1."""
        places = np.broadcast_to(self._of(value), result.shape[self._rank :])
        return [self._sums[place] for place in places.flat]

    def _applied(self, node: Node) -> Sequence[Integers]:
        fits = (v.dtype in FLOATS and v.shape[: self._rank] == self.rows for v in node.outputs)
        if not node.outputs or not all(fits) or any(v.size == 0 for v in node.outputs):
            raise _UnknownError
        if node.name in views.ELEMENTWISE:
            return [self._added(self._computed(node, node.outputs[0]), node.outputs[0])]
        return self._moved(node, [self._of(value) for value in node.inputs])

    def _computed(self, node: Node, result: Value) -> list[Sum]:
        def scaled(value: Value, factor: float) -> list[Sum]:
            sums = self._spread(value, result)
            if factor == 1:
                return sums
            return [tuple(Term(c, n * factor, entries) for c, n, entries in s) for s in sums]

        if step := views.step_of(node):
            return scaled(*step)
        if node.name in ("add", "add_any", "sub"):
            sides = map(scaled, node.inputs, (1, -1 if node.name == "sub" else 1))
            sums = [a + b for a, b in zip(*sides, strict=True)]
            if max(map(len, sums)) > _MAX_TERMS:
                raise _UnknownError
            return sums
        operands, count = self.view(result).operands(), math.prod(result.shape[self._rank :])
        if node.name == "select_n":
            cases = [self._spread(case, result) for case in node.inputs[1:]]
            which = _known(operands[0], count).astype(int)
            if which.min() < 0 or which.max() >= len(cases):
                raise _UnknownError
            return [cases[case][column] for column, case in enumerate(which)]
        others = [view for view in operands if view.value not in self._places]
        if node.name != "mul" or len(others) != 1:
            raise _UnknownError
        table, own = others[0].compact(), node.inputs[node.inputs[0] is others[0].value]
        # A shard_map marks a table anew for each product.
        while table.value.producer and table.value.producer.name == "pvary":
            table = View(table.value.producer.inputs[0], table.layout)
        entries = (Entry(table, int(i)) for i in _offsets(columns_of(table.layout), count))
        return [
            tuple(Term(c, n, (*earlier, entry)) for c, n, earlier in terms)
            for terms, entry in zip(self._spread(own, result), entries, strict=True)
        ]

    def _moved(self, node: Node, operands: Sequence[Integers]) -> Sequence[Integers]:
        x, params, rank = operands[0], node.params, self._rank
        shape = node.outputs[0].shape[rank:]

        def axis(dim: int) -> int:
            if dim < rank:
                raise _UnknownError
            return dim - rank

        def after_rows(dims: Sequence[int]) -> list[int]:
            if list(dims[:rank]) != list(range(rank)):
                raise _UnknownError
            return list(map(axis, dims[rank:]))

        match node.name:
            case "slice":
                strides = params["strides"] or [1] * len(params["start_indices"])
                cuts = map(slice, params["start_indices"], params["limit_indices"], strides)
                return [np.asarray(x[tuple(cuts)[rank:]])]
            case "split":
                return np.split(x, np.cumsum(params["sizes"])[:-1], axis(params["axis"]))
            case "unstack":
                return list(map(np.asarray, np.moveaxis(x, axis(params["axis"]), 0)))
            case "concatenate":
                return [np.concatenate(operands, axis(params["dimension"]))]
            case "stack":
                return [np.stack(operands, axis(params["axis"]))]
            case "rev":
                return [np.asarray(np.flip(x, tuple(map(axis, params["dimensions"]))))]
            case "transpose":
                return [x.transpose(after_rows(params["permutation"]))]
            case "broadcast_in_dim":
                placed = after_rows(params["broadcast_dimensions"])
                new = tuple(dim for dim in range(len(shape)) if dim not in placed)
                return [
                    np.broadcast_to(np.expand_dims(x.transpose(np.argsort(placed)), new), shape)
                ]
        keeps_order = views.step_of(node) and not (node.name == "reshape" and params["dimensions"])
        if not keeps_order or x.size != math.prod(shape):
            raise _UnknownError
        return [x.reshape(shape)]
