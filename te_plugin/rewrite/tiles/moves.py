"""The ops that only move elements. Each piece keeps its value, and gets a new box and new axes."""

from collections.abc import Iterator, Sequence

import numpy as np

from te_plugin.rewrite.formulas import NoFormulaError
from te_plugin.rewrite.tiles.pieces import (
    COUNT,
    LABELS,
    MAX_PIECES,
    NO_AXES,
    Affine,
    Box,
    Index,
    Piece,
    Shape,
    Tiled,
    along,
    common,
    filled,
    fixed,
    number,
    outside,
    piece,
    slices,
    tiled,
    whole,
    with_axis,
)


def _moved(old: Piece, box: Box, positions: Sequence[Affine]) -> Piece:
    return piece(box, tuple(each and each.through(positions) for each in old.axes), old.value)


def placed(
    array: Tiled, shape: Shape, dims: Sequence[int | None], offsets: Sequence[int] = ()
) -> list[Piece]:
    """Its pieces in an array of `shape`, where element i along dimension d is at i + offsets[d].

    `dims` has the dimension that each becomes, or None to keep only the element that lands on 0.
    The other dimensions of `shape` repeat it.
    """
    rank, moves = len(shape) + 1, list(zip(dims, offsets or [0] * len(dims), strict=True))
    moves.append((len(shape), 0))
    positions = [fixed(-by, rank) if d is None else along(d, rank, -by) for d, by in moves]
    found = []
    for each in array.pieces:
        box, kept = list(whole(shape)), True
        for (d, by), own in zip(moves, each.box, strict=True):
            if d is None:
                kept &= -by in own
            else:
                box[d] = range(max(own.start + by, box[d].start), min(own.stop + by, box[d].stop))
        if kept and all(box):
            found.append(_moved(each, tuple(box), positions))
    return found


def broadcast(array: Tiled, shape: Shape, dims: Sequence[int] | None = None) -> Tiled:
    """It also transposes, if `dims` are not in order."""
    if dims is None and array.shape == shape:
        return array
    pairs = zip(range(len(array.shape)) if dims is None else dims, array.shape, strict=True)
    return Tiled(shape, placed(array, shape, [d if shape[d] == n else None for d, n in pairs]))


def window(array: Tiled, starts: Sequence[int], shape: Shape) -> Tiled:
    return tiled(shape, placed(array, shape, range(len(shape)), [-start for start in starts]))


def updated(array: Tiled, update: Tiled, starts: Sequence[int]) -> Tiled:
    hole = (*(range(i, i + n) for i, n in zip(starts, update.shape, strict=True)), LABELS)
    rest = (each._replace(box=box) for each in array.pieces for box in outside(each.box, hole))
    return tiled(array.shape, [*rest, *placed(update, array.shape, range(len(starts)), starts)])


def unstacked(array: Tiled, dim: int, index: int) -> Tiled:
    shape = (*array.shape[:dim], *array.shape[dim + 1 :])
    dims = [*range(dim), None, *range(dim, len(shape))]
    return tiled(shape, placed(array, shape, dims, [-index * (d is None) for d in dims]))


def concatenated(arrays: Sequence[Tiled], shape: Shape, dim: int) -> Tiled:
    pieces, offsets = [], [0] * len(shape)
    for array in arrays:
        pieces += placed(array, shape, range(len(shape)), offsets)
        offsets[dim] += array.shape[dim]
    return tiled(shape, pieces)


def stacked(arrays: Sequence[Tiled], shape: Shape, dim: int) -> Tiled:
    one, dims = (*shape[:dim], 1, *shape[dim + 1 :]), [d for d in range(len(shape)) if d != dim]
    return concatenated([broadcast(each, one, dims) for each in arrays], shape, dim)


def _split(old: Piece, d: int, inner: int) -> Iterator[Piece]:
    rank, own = len(old.box) + 1, old.box[d]
    positions = [along(i + (i > d), rank) for i in range(rank - 1)]
    positions[d] = along(d + 1, rank).plus(along(d, rank), inner)
    first, last = own.start // inner, (own.stop - 1) // inner
    for rows in {first: 0, last: 0}:
        (columns,) = common(
            (range(inner),), (range(own.start - rows * inner, own.stop - rows * inner),)
        )
        yield _moved(
            old, (*old.box[:d], range(rows, rows + 1), columns, *old.box[d + 1 :]), positions
        )
    box = (*old.box[:d], range(first + 1, last), range(inner), *old.box[d + 1 :])
    yield _moved(old, box, positions)


def _merged(old: Piece, d: int, inner: int) -> Iterator[Piece]:
    rank, columns = len(old.box) - 1, old.box[d + 1]
    even = all(each.strides[d] == inner * each.strides[d + 1] for each in old.axes if each)
    for box in [old.box] if even and len(columns) == inner else slices(old.box, [d]):
        row, last = box[d][0], box[d][-1]
        positions = [along(i - (i > d), rank) for i in range(rank + 1)]
        positions[d : d + 2] = fixed(row, rank), along(d, rank, -row * inner)
        flat = range(row * inner + columns.start, last * inner + columns.stop)
        yield _moved(old, (*box[:d], flat, *box[d + 2 :]), positions)


def reshaped(array: Tiled, shape: Shape) -> Tiled:
    """By splitting one dimension, or merging two, at a time."""
    if array.shape == shape:
        return array
    if 0 in shape:
        raise NoFormulaError
    sizes = [n for n in array.shape if n > 1]
    dims = [
        sum(m > 1 for m in array.shape[:d]) if n > 1 else None for d, n in enumerate(array.shape)
    ]
    pieces, kept = placed(array, tuple(sizes), dims), [d for d, n in enumerate(shape) if n > 1]
    for d, size in enumerate(shape[d] for d in kept):
        while sizes[d] != size:
            step, inner = (_merged, sizes[d + 1]) if sizes[d] % size else (_split, sizes[d] // size)
            if step is _split:
                sizes[d : d + 1] = size, inner
            else:
                sizes[d : d + 2] = [sizes[d] * inner]
            pieces = tiled(tuple(sizes), (p for old in pieces for p in step(old, d, inner))).pieces
    return broadcast(Tiled(tuple(sizes), pieces), shape, kept)


def counting(shape: Shape, count: Affine) -> Tiled:
    return filled(shape, Index(), with_axis(NO_AXES, COUNT, count))


def from_numbers(array: np.ndarray) -> Tiled:
    """A constant that counts up evenly, or is a few runs of equal numbers."""
    flat = array.ravel()
    if array.dtype.kind in "iu" and len(steps := np.unique(np.diff(flat.astype(np.int64)))) == 1:
        return reshaped(counting(flat.shape, Affine(int(flat[0]), (int(steps[0]), 0))), array.shape)
    starts = [0, *(np.flatnonzero(flat[1:] != flat[:-1]) + 1).tolist()]
    if not flat.size or len(starts) > MAX_PIECES:
        raise NoFormulaError
    runs = map(range, starts, [*starts[1:], flat.size])
    pieces = [Piece((run, LABELS), NO_AXES, number(float(flat[run.start]))) for run in runs]
    return reshaped(Tiled(flat.shape, pieces), array.shape)
