"""An array as a few boxes, each with one formula for all of its elements.

A box has one more dimension than its array: the value of the token's label. `label < 0` is then
two boxes, as `arange(8) < 5` is, and every label that an int32 can hold is accounted for.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from te_plugin.rewrite.formulas import Formula, NoFormulaError, constant
from te_plugin.rewrite.tiles.algebra import TOKEN, WORD, axes_of

LABELS = range(-(2**31), 2**31)
# Beside the token, the word and the width, an integer array has the number that it holds.
COUNT = 3
MAX_PIECES = 256
_MAX_SLICES = 2048

Box = tuple[range, ...]
Shape = tuple[int, ...]


class UnprovedError(Exception):
    """Its text is for the report."""


class Affine(NamedTuple):
    """A function of the position in an array. The last stride is the label's.

    A stride along a box that is one element thick still says which axis that dimension runs along.
    """

    offset: int
    strides: tuple[int, ...]

    def first(self, box: Box) -> int:
        return self.offset + sum(s * r.start for s, r in zip(self.strides, box, strict=True))

    def varying(self, box: Box) -> list[int]:
        return [d for d, stride in enumerate(self.strides) if stride and len(box[d]) > 1]

    def bounds(self, box: Box) -> range:
        spans = [s * (len(r) - 1) for s, r in zip(self.strides, box, strict=True)]
        first = self.first(box)
        return range(
            first + sum(min(s, 0) for s in spans), first + sum(max(s, 0) for s in spans) + 1
        )

    def plus(self, other: "Affine", factor: int = 1) -> "Affine":
        strides = (a + factor * b for a, b in zip(self.strides, other.strides, strict=True))
        return Affine(self.offset + factor * other.offset, tuple(strides))

    def shifted(self, by: int) -> "Affine":
        return Affine(self.offset + by, self.strides)

    def equals(self, other: "Affine", box: Box) -> bool:
        return self == other or self.plus(other, -1).bounds(box) == range(1)

    def through(self, positions: Sequence["Affine"]) -> "Affine":
        """The same in another array, given the position that its elements have in this one."""
        total = fixed(self.offset, len(positions[-1].strides))
        for stride, position in zip(self.strides, positions, strict=True):
            total = total.plus(position, stride) if stride else total
        return total


def fixed(number: int, dims: int) -> Affine:
    return Affine(int(number), (0,) * dims)


def along(dim: int, dims: int, offset: int = 0, stride: int = 1) -> Affine:
    # An equation's parameters may be NumPy's integers, which overflow.
    return Affine(int(offset), tuple(int(stride) if d == dim else 0 for d in range(dims)))


class Unknown(NamedTuple):
    """Anything at all. It does no harm where it is masked or sliced away."""

    cause: str


class Index(NamedTuple):
    """The integer that the piece has under COUNT."""


class Hot(NamedTuple):
    """`on` where the word is the label plus `shift`, and `off` elsewhere."""

    on: "Element"
    off: "Element"
    shift: int


# A formula is finite, and a float is not: it is an infinity, or the one object `math.nan`.
Element = Formula | float | Hot | Index | Unknown
Axes = tuple[Affine | None, ...]
NO_AXES: Axes = (None,) * 4


class Piece(NamedTuple):
    """`axes` give each element's token, word, place along the width, and count."""

    box: Box
    axes: Axes
    value: Element


class Tiled(NamedTuple):
    """Its pieces do not overlap, and leave nothing out."""

    shape: Shape
    pieces: list[Piece]


def number(x: float) -> Element:
    return constant(x) if math.isfinite(x) else x if x == x else math.nan


def hot(on: Element, off: Element, shift: int) -> Element:
    if isinstance(on, Index) or isinstance(off, Index):
        raise NoFormulaError
    unknown = [each for each in (on, off) if isinstance(each, Unknown)]
    return unknown[0] if unknown else on if (on,) == (off,) else Hot(on, off, shift)


def _needs(value: Element) -> frozenset[int]:
    if isinstance(value, Hot):
        return _needs(value.on) | _needs(value.off) | {TOKEN, WORD}
    return axes_of(value) if isinstance(value, Formula) else frozenset()


def piece(box: Box, axes: Axes, value: Element) -> Piece:
    """With only the axes that it needs. One that depends on the label needs its token."""
    needed = {*_needs(value), *[TOKEN] * (box[-1] != LABELS)}
    if isinstance(value, Index) and (count := axes[COUNT]):
        if any(count.strides):
            needed |= {COUNT, *[TOKEN] * bool(count.strides[-1])}
        else:
            value = constant(count.offset)
    return Piece(box, tuple(each if a in needed else None for a, each in enumerate(axes)), value)


def with_axis(axes: Axes, axis: int, affine: Affine | None) -> Axes:
    return (*axes[:axis], affine, *axes[axis + 1 :])


def with_range(box: Box, dim: int, new: range) -> Box:
    return (*box[:dim], new, *box[dim + 1 :])


def whole(shape: Shape) -> Box:
    return (*map(range, shape), LABELS)


def filled(shape: Shape, value: Element, axes: Axes = NO_AXES) -> Tiled:
    return tiled(shape, [piece(whole(shape), axes, value)])


def common(a: Box, b: Box) -> Box:
    return tuple(
        range(max(r.start, s.start), min(r.stop, s.stop)) for r, s in zip(a, b, strict=True)
    )


def outside(box: Box, hole: Box) -> Iterator[Box]:
    """What is left of a box. The labels are cut last, and so only where the hole is."""
    if not all(hole := common(box, hole)):
        yield box
        return
    for d, (own, cut) in enumerate(zip(box, hole, strict=True)):
        sides = range(own.start, cut.start), range(cut.stop, own.stop)
        yield from (with_range(box, d, side) for side in sides if side)
        box = with_range(box, d, cut)


def slices(box: Box, dims: Iterable[int]) -> Iterator[Box]:
    """The box, cut to be one element thick along those dimensions."""
    if math.prod(len(box[d]) for d in set(dims)) > _MAX_SLICES:
        raise NoFormulaError
    parts = ([range(i, i + 1) for i in r] if d in dims else [r] for d, r in enumerate(box))
    return itertools.product(*parts)


def between(box: Box, affine: Affine, low: int, high: int) -> list[Box]:
    """The parts of a box where low <= affine < high."""
    bounds = affine.bounds(box)
    if low <= bounds.start and bounds.stop <= high:
        return [box]
    if high <= bounds.start or bounds.stop <= low:
        return []
    *others, d = sorted(affine.varying(box), key=lambda d: len(box[d]))
    if others:
        return [part for own in slices(box, others) for part in between(own, affine, low, high)]
    stride, first = affine.strides[d], affine.first(box)
    near, far = (low - first, high - 1 - first)[:: 1 if stride > 0 else -1]
    kept = box[d][max(-(-near // stride), 0) : far // stride + 1]
    return [with_range(box, d, kept)] if kept else []


def overlaps(*arrays: Tiled) -> list[tuple[Box, tuple[Piece, ...]]]:
    """The boxes in which each of these arrays, of one shape, has one piece."""
    cells: list[tuple[Box, tuple[Piece, ...]]] = [(each.box, (each,)) for each in arrays[0].pieces]
    for array in arrays[1:]:
        pairs = ((common(box, p.box), (*found, p)) for box, found in cells for p in array.pieces)
        cells = [cell for cell in pairs if all(cell[0])]
    return cells


def shared(box: Box, axes: Sequence[Axes], axis: int) -> Affine | None:
    """What they all have for an axis. A formula cannot be about two words, or two tokens."""
    found = [own for each in axes if (own := each[axis])]
    if not all(found[0].equals(other, box) for other in found[1:]):
        # The pieces were cut by different tokens' labels, so not even their boxes can be trusted.
        raise UnprovedError("it mixes different tokens") if axis == TOKEN else NoFormulaError
    return min(found, key=lambda each: each.strides.count(0), default=None)


def _joined(a: Piece, b: Piece, d: int) -> Piece | None:
    """Two pieces of one value, where `b` may be the next along a dimension."""
    if a.box[d].stop != b.box[d].start:
        return None
    box, axes = with_range(a.box, d, range(a.box[d].start, b.box[d].stop)), []
    for axis, (ours, theirs) in enumerate(zip(a.axes, b.axes, strict=True)):
        if ours and theirs:
            step = (theirs.first(b.box) - ours.first(a.box)) // len(a.box[d])
            change = step - ours.strides[d]
            new = ours.plus(along(d, len(box), -a.box[d].start), change)
            by_label = axis != COUNT and new.strides[-1]
            if by_label or not (new.equals(ours, a.box) and new.equals(theirs, b.box)):
                return None
            ours = new
        elif ours or theirs:
            return None
        axes.append(ours)
    return piece(box, tuple(axes), a.value)


def tiled(shape: Shape, pieces: Iterable[Piece]) -> Tiled:
    """Neighbours with one value become one piece. That is what undoes the tiling."""
    found, before = [each for each in pieces if all(each.box)], math.inf
    while 1 < len(found) < before:
        before = len(found)
        for d in reversed(range(len(shape) + 1)):
            rows = collections.defaultdict[object, list[Piece]](list)
            for each in sorted(found, key=lambda each: each.box[d].start):
                row = rows[each.value, each.box[:d], each.box[d + 1 :]]
                both = _joined(row[-1], each, d) if row else None
                row[len(row) - bool(both) :] = [both or each]
            found = [each for row in rows.values() for each in row]
    if len(found) > MAX_PIECES:
        raise UnprovedError(f"one of its arrays has over {MAX_PIECES} different parts")
    volumes = (math.prod(map(len, each.box)) for each in found)
    assert sum(volumes) == math.prod(shape) * len(LABELS), "an element is lost, or is there twice"
    return Tiled(shape, found)
