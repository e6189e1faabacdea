"""Follows a parameter's elements through slices, reshapes and transposes, without any array."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

Offsets = Int[np.ndarray, " size"]
# No side of a matrix is longer, and following a flattened stack would take more memory than it has.
_LONGEST = 2**24


class Move(NamedTuple):
    """One op on the way, as data, so that layers which are alike share one compiled cast."""

    name: str
    detail: PyTree[Hashable] = None


class Pick(NamedTuple):
    """A dimension of which the program takes one of the `indices` at a time."""

    offsets: Offsets
    indices: Sequence[int]
    by_a_scan: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """An array that holds `factor` times some elements of the parameter with that number.

    An element's offset in the parameter is `start`, plus a term for each pick and each dimension.
    Where `shape` is longer than a dimension's offsets, the rest is padding.
    """

    parameter: int
    shape: tuple[int, ...]
    dims: tuple[Offsets, ...]
    start: int = 0
    picks: tuple[Pick, ...] = ()
    moves: tuple[Move, ...] = ()
    factor: float = 1.0

    @classmethod
    def whole(cls, parameter: int, shape: tuple[int, ...]) -> "Track":
        dims = (np.arange(size) * math.prod(shape[d + 1 :]) for d, size in enumerate(shape))
        return cls(parameter, shape, tuple(dims))

    @property
    def is_padded(self) -> bool:
        return self.shape != tuple(map(len, self.dims))

    def after(self, move: Move, **changes: PyTree) -> "Track":
        return dataclasses.replace(self, moves=(*self.moves, move), **changes)

    def transposed(self, order: Sequence[int]) -> "Track":
        shape, dims = (tuple(each[d] for d in order) for each in (self.shape, self.dims))
        return self.after(Move("transpose", tuple(order)), shape=shape, dims=dims)

    def reshaped(self, shape: tuple[int, ...]) -> "Track | None":
        """None if an offset is then no sum of terms."""
        if shape == self.shape:
            return self
        if self.is_padded:
            return None
        left, merged, dims = list(self.dims), np.zeros(1, np.int64), list[Offsets]()
        for size in reversed(shape):
            while len(merged) % size:
                if len(left[-1]) * len(merged) > _LONGEST:
                    return None
                merged = np.add.outer(left.pop(), merged).ravel()
            grid = merged.reshape(-1, size)
            merged = grid[:, 0]
            if not np.array_equal(grid, np.add.outer(merged, grid[0])):
                return None
            dims.insert(0, grid[0])
        return self.after(Move("reshape", shape), shape=shape, dims=tuple(dims))

    def _with_dim(self, move: Move, dim: int, offsets: Offsets, **changes: PyTree) -> "Track":
        dims = (*self.dims[:dim], offsets, *self.dims[dim + 1 :])
        shape = (*self.shape[:dim], len(offsets), *self.shape[dim + 1 :])
        return self.after(move, shape=shape, dims=dims, **changes)

    def picked(self, dim: int, index: int | None = None, by_a_scan: bool = False) -> "Track":
        """That dimension then has size 1. With no index, a loop takes each in turn."""
        indices = range(self.shape[dim]) if index is None else [index]
        picks = (*self.picks, Pick(self.dims[dim], indices, by_a_scan))
        return self._with_dim(Move("pick", dim), dim, self.dims[dim][:1], picks=picks)

    def sliced(self, dim: int, start: int, limit: int, stride: int = 1) -> "Track":
        kept = self.dims[dim][start:limit:stride]
        if len(kept) == self.shape[dim]:
            return self
        if len(kept) == 1:
            return self.picked(dim, start)
        move = Move("slice", (start, limit, stride, dim))
        return self._with_dim(move, dim, kept - kept[0], start=self.start + int(kept[0]))

    def start_at(self, indices: Sequence[int]) -> int:
        """The offset of the first element, given an index for each pick."""
        terms = (int(pick.offsets[i]) for pick, i in zip(self.picks, indices, strict=True))
        return self.start + sum(terms)

    def axes_along(self, offsets: Sequence[Offsets], shape: tuple[int, ...]) -> list[int]:
        """The parameter's axes that those terms run over. `shape` is the parameter's."""

        def of(term: Offsets) -> Iterator[int]:
            places = np.unravel_index(self.start + term, shape)
            return (axis for axis, place in enumerate(places) if np.ptp(place))

        return list(dict.fromkeys(axis for term in offsets for axis in of(term)))


def replayed(x: Array, moves: Sequence[Move], indices: Sequence[Array]) -> Array:
    """What the program makes of the parameter x, given an index for each pick."""
    picks = iter(indices)
    for name, detail in moves:
        match name:
            case "pick":
                x = lax.dynamic_index_in_dim(x, next(picks), detail)
            case "slice":
                x = lax.slice_in_dim(x, *detail)
            case "pad":
                x = jnp.pad(x, [(0, extra) for extra in detail])
            case "constrain":
                here = jax.sharding.get_abstract_mesh()
                if detail[0] == here.axis_names and not here.empty:
                    x = lax.with_sharding_constraint(x, detail[1])
            case "mul" | "div":
                x = getattr(lax, name)(x, jnp.asarray(detail, x.dtype))
            case _:
                x = getattr(x, name)(detail)
    return x
