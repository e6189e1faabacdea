"""Gathers and scatters, whose indices are counts, constants or labels."""

import math
from collections.abc import Iterator, Sequence

from jax.lax import GatherScatterMode

from te_plugin.rewrite.formulas import ONE, ZERO, Formula, NoFormulaError, constant
from te_plugin.rewrite.graph import Node
from te_plugin.rewrite.tiles import moves
from te_plugin.rewrite.tiles.algebra import TOKEN, WIDTH, WORD, Word, at_word
from te_plugin.rewrite.tiles.elementwise import BOOL, INT64, apply, count_of
from te_plugin.rewrite.tiles.pieces import (
    NO_AXES,
    Affine,
    Axes,
    Box,
    Piece,
    Shape,
    Tiled,
    Unknown,
    along,
    between,
    filled,
    fixed,
    number,
    overlaps,
    piece,
    shared,
    tiled,
    with_axis,
)
from te_plugin.rewrite.tiles.reductions import reduced


def _columns(indices: Tiled, shape: Shape, dims: Sequence[int]) -> list[Tiled]:
    """The index for each dimension that is addressed, spread over an array of `shape`."""
    columns = (moves.unstacked(indices, len(dims), i) for i in range(indices.shape[-1]))
    return [moves.broadcast(column, shape, dims) for column in columns]


def _clipped(column: Tiled, last: int) -> Tiled:
    low = apply("max", column, filled((), ZERO), dtype=INT64)
    return apply("min", low, filled((), constant(last)), dtype=INT64)


def _taken(old: Piece, box: Box, positions: Sequence[Affine], token: Axes) -> Piece:
    axes, value = tuple(each and each.through(positions) for each in old.axes), old.value
    if any((own := axes[axis]) and own.strides[-1] for axis in (TOKEN, WIDTH)):
        raise NoFormulaError
    if (word := axes[WORD]) and (word.strides[-1] or not any(word.strides)):
        if any(word.strides[:-1]) or not isinstance(value, Formula):
            raise NoFormulaError
        value = at_word(value, Word(word.strides[-1], word.offset))
    return piece(box, with_axis(axes, TOKEN, shared(box, [axes, token], TOKEN)), value)


def _looked_up(
    operand: Tiled, box: Box, positions: Sequence[Affine], token: Axes
) -> Iterator[Piece]:
    for old in operand.pieces:
        parts = [box]
        for position, own in zip(positions, old.box, strict=True):
            parts = [new for part in parts for new in between(part, position, own.start, own.stop)]
        yield from (_taken(old, part, positions, token) for part in parts)


def gather(node: Node, operand: Tiled, indices: Tiled) -> Tiled:
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    shape, rank = node.outputs[0].shape, len(node.outputs[0].shape) + 1
    batch = [d for d in range(rank - 1) if d not in numbers.offset_dims]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    dims = dict(
        zip((d for d in range(len(sizes)) if d not in gone), numbers.offset_dims, strict=True)
    )
    dims = {d: own for d, own in dims.items() if sizes[d] > 1}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    dims |= {d: batch[own] for d, own in pairs} | {len(sizes): rank - 1}
    within = [along(dims[d], rank) if d in dims else fixed(0, rank) for d in range(len(sizes) + 1)]

    # XLA clips an index, even one that was promised to be in bounds.
    columns, inside, pieces = [], filled(shape, ONE), []
    for d, column in zip(numbers.start_index_map, _columns(indices, shape, batch), strict=True):
        columns.append(_clipped(column, operand.shape[d] - sizes[d]))
        inside = apply("and", inside, apply("eq", column, columns[-1], dtype=INT64), dtype=BOOL)
    for box, found in overlaps(*columns):
        token = with_axis(NO_AXES, TOKEN, shared(box, [each.axes for each in found], TOKEN))
        positions = [*within]
        try:
            for d, count in zip(numbers.start_index_map, map(count_of, found), strict=True):
                if not count:
                    raise NoFormulaError
                positions[d] = positions[d].plus(count)
            pieces += list(_looked_up(operand, box, positions, token))
        except NoFormulaError:
            pieces.append(piece(box, token, Unknown(node.name)))
    if node.params["mode"] in (GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS):
        return tiled(shape, pieces)
    fill = node.params["fill_value"]
    fill = Unknown(node.name) if fill is None else number(float(fill))
    return apply("select_n", inside, filled((), fill), tiled(shape, pieces))


def scatter(node: Node, operand: Tiled, indices: Tiled, updates: Tiled) -> Tiled:
    """A count places the updates in a window of the operand, and a label is a one-hot there."""
    numbers, rank = node.params["dimension_numbers"], len(operand.shape)
    batch = [d for d in range(len(updates.shape)) if d not in numbers.update_window_dims]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    # For each dimension of the updates, that of the operand which it runs along.
    dims = dict(
        zip(numbers.update_window_dims, (d for d in range(rank) if d not in gone), strict=True)
    )
    dims = {own: d for own, d in dims.items() if updates.shape[own] > 1}
    pairs = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    dims |= {batch[own]: d for own, d in pairs}

    starts, labelled = [0] * rank, {}
    columns = _columns(indices, updates.shape, batch)
    for d, column in zip(numbers.scatter_dims_to_operand_dims, columns, strict=True):
        count = count_of(column.pieces[0]) if len(column.pieces) == 1 else None
        steps = {own: stride for own, stride in enumerate(count.strides) if stride} if count else {}
        free = d not in dims.values()
        if count and not steps:
            starts[d] = count.offset
        elif count and free and [*steps.values()] == [1] and steps.keys() <= {*batch} - {*dims}:
            starts[d], dims[min(steps)] = count.offset, d
        elif free:
            clips = node.params["mode"] == GatherScatterMode.CLIP
            labelled[d] = _clipped(column, operand.shape[d] - 1) if clips else column
        else:
            raise NoFormulaError

    sizes = {d: operand.shape[d] for d in labelled} | {d: updates.shape[i] for i, d in dims.items()}
    shape = tuple(sizes.get(d, 1) for d in range(rank))
    summed = [i for i in range(len(updates.shape)) if i not in dims]
    if any(not 0 <= i <= n - size for i, size, n in zip(starts, shape, operand.shape, strict=True)):
        raise NoFormulaError
    full = (*shape, *(updates.shape[i] for i in summed))
    places = [dims[i] if i in dims else rank + summed.index(i) for i in range(len(updates.shape))]
    hit, old = filled(full, ONE), moves.window(operand, starts, shape)
    for d, column in labelled.items():
        sides = moves.counting(full, along(d, len(full) + 1)), moves.broadcast(column, full, places)
        hit = apply("and", hit, apply("eq", *sides, dtype=INT64), dtype=BOOL)
    spread = moves.broadcast(updates, full, places)
    if node.name != "scatter":
        added = apply("select_n", hit, filled((), ZERO), spread)
        new = apply("add", old, reduced("add", added, range(rank, len(full))))
    elif math.prod(full) == math.prod(shape):
        new = apply("select_n", moves.reshaped(hit, shape), old, moves.reshaped(spread, shape))
    else:
        raise NoFormulaError
    return moves.updated(operand, new, starts)
