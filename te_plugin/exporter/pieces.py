"""Where each cast lies in the matrices that are exported. It refuses what would not be exact."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from te_plugin.exporter.names import Index, Parameter, terms_of
from te_plugin.exporter.schemes import Scheme, refusal, scheme_of
from te_plugin.exporter.tracks import Offsets
from te_plugin.exporter.uses import KernelCast


class Piece(NamedTuple):
    """One expert's part of a cast at the indices `picks`, and its rows and columns in a matrix."""

    cast: KernelCast
    picks: Index
    expert: int
    rows: Offsets
    columns: Offsets


def _arithmetic(cast: KernelCast) -> Hashable:
    """It is equal for two casts of the same elements that give the same values."""
    rounding = [m for m in cast.track.moves if m.name in ("astype", "mul", "div")]
    return cast.rule, cast.transposed, cast.track.shape, tuple(rounding)


def _keeps_blocks(places: Offsets, length: int, total: int) -> bool:
    """Whether each run of that length is one whole block of a side that has `total` places."""
    blocks, first = places // length, places[::length] // length
    sizes = np.minimum(length, total - first * length)
    return np.array_equal(blocks, np.repeat(first, sizes))


def _pieces(parameter: Parameter, cast: KernelCast) -> Iterator[tuple[Index, Piece]]:
    shape, axes, track, scheme = parameter.array.shape, parameter.axes, cast.track, scheme_of(cast)
    experts, rows, columns = terms_of(cast)
    height, width = parameter.matrix
    for term, own in (rows, axes.rows), (columns, axes.columns):
        if not set(track.axes_along([term], shape)) <= set(own) or len(columns) != width:
            cause = "its matmuls do not read it as whole rows of one matrix"
            raise refusal(parameter.path, cause, "Store a parameter for each matmul")

    def places(offsets: Offsets, own: Sequence[int]) -> Offsets:
        found = np.unravel_index(offsets, shape)
        flat = np.zeros_like(offsets)
        for axis in own:
            flat = flat * shape[axis] + found[axis]
        return flat

    @functools.cache
    def sides(start: int) -> tuple[Offsets, Offsets]:
        down, across = places(start + rows, axes.rows), places(start + columns, axes.columns)
        kept = _keeps_blocks(down, scheme.rows, height)
        if not kept or not _keeps_blocks(across, scheme.columns or width, width):
            cause = "its blocks of scales do not line up with those of the stored matrix"
            raise refusal(parameter.path, cause, "Use Float8RowwiseScaling")
        return down, across

    for picks in itertools.product(*(pick.indices for pick in track.picks)):
        for expert, offset in enumerate(experts):
            place = np.array(np.unravel_index(track.start_at(picks) + offset, shape))
            index = tuple(int(place[axis]) for axis in axes.stack)
            place[list(axes.stack)] = 0
            start = int(np.ravel_multi_index(tuple(place), shape))
            yield index, Piece(cast, picks, expert, *sides(start))


def pieces_of(parameter: Parameter, casts: Sequence[KernelCast]) -> dict[Index, list[Piece]]:
    """Those of each matrix that is quantized. They have one scheme, and hold each row once."""
    if casts and not parameter.axes.columns:
        cause = "its matmuls do not agree on which axes are its input and its output"
        raise refusal(parameter.path, cause, "Store a matrix for each matmul")
    found: dict[Index, list[Piece]] = collections.defaultdict(list)
    for cast in casts:
        for index, piece in _pieces(parameter, cast):
            alike = (p for p in found[index] if _arithmetic(p.cast) == _arithmetic(cast))
            if not any(np.array_equal(other.rows, piece.rows) for other in alike):
                found[index].append(piece)
    for pieces in found.values():
        rows = np.concatenate([piece.rows for piece in pieces])
        counts = np.bincount(rows, minlength=parameter.matrix[0])
        if counts.max() > 1 or len({scheme_of(piece.cast) for piece in pieces}) > 1:
            cause = "it is cast in two ways, and a file holds it once"
            raise refusal(parameter.path, cause, "Export a function that uses it in one way")
        if counts.min() < 1:
            cause = "only some of its rows are quantized"
            raise refusal(parameter.path, cause, "Store those as a parameter of their own")
    return found


def scheme_in(pieces: Sequence[Piece]) -> Scheme | None:
    return scheme_of(pieces[0].cast) if pieces else None
