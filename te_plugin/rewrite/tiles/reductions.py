"""Sums and maxima along dimensions, which become those over sets of tokens, words or the width."""

import math
from collections.abc import Collection, Iterator, Sequence

from te_plugin.rewrite.formulas import ONE, ZERO, Formula, NoFormulaError, Term, constant
from te_plugin.rewrite.tiles import algebra
from te_plugin.rewrite.tiles.algebra import TOKEN, WIDTH, WORD, Word, at_word, symbol, times
from te_plugin.rewrite.tiles.elements import applied, as_formula
from te_plugin.rewrite.tiles.elementwise import apply
from te_plugin.rewrite.tiles.moves import broadcast
from te_plugin.rewrite.tiles.pieces import (
    LABELS,
    NO_AXES,
    Affine,
    Box,
    Element,
    Hot,
    Index,
    Piece,
    Tiled,
    Unknown,
    along,
    between,
    filled,
    fixed,
    hot,
    outside,
    piece,
    slices,
    whole,
    with_axis,
)

Parts = list[tuple[Box, Element]]


def _indices(affine: Affine, box: Box) -> int:
    """The values that it takes in a box, as bits. None may come twice."""
    if affine.bounds(box).start < 0 or affine.bounds(box).stop > 2**26:
        raise NoFormulaError
    bits, dims = 1 << affine.bounds(box).start, affine.varying(box)
    for d in dims:
        done = 1
        while done < len(box[d]):
            more = min(done, len(box[d]) - done)
            bits, done = bits | bits << more * abs(affine.strides[d]), done + more
    if bits.bit_count() != math.prod(len(box[d]) for d in dims):
        raise NoFormulaError
    return bits


def _plain(name: str, value: Element, axis: int, indices: int) -> Element:
    if isinstance(value, Hot):
        on, off = (_plain(name, each, axis, indices) for each in (value.on, value.off))
        return hot(on, off, value.shift)
    if not isinstance(value, Formula):
        return value
    if name == "add":
        return algebra.summed(value, axis, indices)
    varies = axis in algebra.axes_of(value)
    return algebra.reduction("peak", value, axis, indices) if varies else value


def _picked(value: Element, shift: int) -> Element:
    return at_word(value, Word(1, shift)) if isinstance(value, Formula) else value


def _over_words(name: str, box: Box, value: Element, words: Affine) -> Parts:
    """A one-hot gives the label's element, for the labels that are among these words."""
    indices, bounds = _indices(words, box), words.bounds(box)
    if not isinstance(value, Hot):
        return [(box, _plain(name, value, WORD, indices))]
    fits = isinstance(value.off, Formula) if name == "add" else value.off == -math.inf
    if not fits or indices.bit_count() != len(bounds):
        raise NoFormulaError
    rest, among = _plain(name, value.off, WORD, indices), _picked(value.on, value.shift)
    if name == "add":
        among = applied("add", rest, applied("sub", among, _picked(value.off, value.shift)))
    hits = between(box, along(len(box) - 1, len(box), value.shift), bounds.start, bounds.stop)
    misses = outside(box, hits[0]) if hits else [box]
    return [*((part, among) for part in hits), *((part, rest) for part in misses)]


def below(label: int) -> Formula:
    """1 for a token whose label is less than this one."""
    ends = {LABELS.start: ZERO, LABELS.stop: ONE}
    return ends[label] if label in ends else symbol("below", label, axes=[TOKEN])


def _boxed(formula: Formula) -> Formula:
    """A masked logit's size becomes an atom. As a factor, it would swallow what is added to it."""

    def term_of(term: Term, number: float) -> Formula:
        factor = symbol("huge", number, axes=[TOKEN]) if abs(number) > 1e6 else constant(number)
        return Formula.of([(term, 1.0)]) * factor

    return sum((term_of(*each) for each in formula.terms), ZERO)


def _over_tokens(
    name: str, box: Box, value: Element, tokens: Affine, words: Affine | None
) -> Parts:
    """Each token has a label of its own, so the test of it moves into the summand."""
    labels, box, indices = box[-1], (*box[:-1], LABELS), _indices(tokens, box)
    if name != "add":
        if labels != LABELS or isinstance(value, Hot):
            raise NoFormulaError
        return [(box, _plain(name, value, TOKEN, indices))]
    off = as_formula(value.off if isinstance(value, Hot) else value)
    summands = [(box, times(_boxed(off), below(labels.stop) - below(labels.start)))]
    if isinstance(value, Hot):
        if not (words and isinstance(value.on, Formula) and isinstance(value.off, Formula)):
            raise NoFormulaError
        extra = at_word(value.on - off, Word(1, value.shift))
        extra = times(extra, symbol("hot", value.shift, axes=[TOKEN, WORD]))
        reached = between(box, words.shifted(-value.shift), labels.start, labels.stop)
        summands += [(part, extra) for part in reached]
    return [(part, algebra.summed(summand, TOKEN, indices)) for part, summand in summands]


def _partial(name: str, old: Piece, dims: Collection[int]) -> Iterator[Piece]:
    """What one piece contributes, still in the operand's dimensions."""
    runs = {a: own for a, own in enumerate(old.axes) if own and any(own.strides[d] for d in dims)}
    users = [sum(bool(own.strides[d]) for own in runs.values()) for d in range(len(old.box))]
    if isinstance(old.value, Index) or any(users[d] > 1 and len(old.box[d]) > 1 for d in dims):
        raise NoFormulaError
    repeats = math.prod(len(old.box[d]) for d in dims if not users[d]) if name == "add" else 1
    # Where an axis also runs along a dimension that stays, each element has a set of its own.
    kept = [d for d, count in enumerate(users) if count and d not in dims]
    for whole_box in slices(old.box, kept):
        parts: Parts = [(whole_box, applied("mul", old.value, constant(repeats)))]
        if width := runs.get(WIDTH):
            parts = [(box, _plain(name, v, WIDTH, _indices(width, box))) for box, v in parts]
        if words := runs.get(WORD):
            parts = [new for part in parts for new in _over_words(name, *part, words)]
        if tokens := runs.get(TOKEN):
            parts = [n for part in parts for n in _over_tokens(name, *part, tokens, old.axes[WORD])]
        yield from (piece(box, old.axes, value) for box, value in parts)


def reduced(name: str, array: Tiled, dims: Collection[int]) -> Tiled:
    """`name` is "add" or "max"."""
    kept = [d for d in range(len(array.shape) + 1) if d not in dims]
    shape = tuple(array.shape[d] for d in kept[:-1])
    nothing: Element = ZERO if name == "add" else -math.inf
    total = filled(shape, nothing)
    for old in array.pieces:
        try:
            if isinstance(old.value, Unknown):
                raise NoFormulaError
            parts = list(_partial(name, old, dims))
        except NoFormulaError:
            cause = old.value if isinstance(old.value, Unknown) else Unknown("a reduction")
            parts = [Piece((*old.box[:-1], LABELS), NO_AXES, cause)]
        for part in parts:
            positions = [
                along(kept.index(d), len(kept)) if d in kept else fixed(own.start, len(kept))
                for d, own in enumerate(part.box)
            ]
            box = tuple(part.box[d] for d in kept)
            axes = tuple(each and each.through(positions) for each in part.axes)
            token = with_axis(NO_AXES, TOKEN, axes[TOKEN])
            rest = (piece(other, token, nothing) for other in outside(whole(shape), box))
            total = apply(name, total, Tiled(shape, [Piece(box, axes, part.value), *rest]))
    return total


def dot(
    a: Tiled,
    b: Tiled,
    contracted: Sequence[Sequence[int]],
    batch: Sequence[Sequence[int]] = ((), ()),
) -> Tiled:
    """As `lax.dot_general`: the product of both, broadcast against each other, and summed."""
    shape, free = [a.shape[d] for d in batch[0]], []
    for side, array in enumerate((a, b)):
        own = [d for d in range(len(array.shape)) if d not in (*contracted[side], *batch[side])]
        free.append({d: len(shape) + i for i, d in enumerate(own)})
        shape += [array.shape[d] for d in own]
    full, factors = (*shape, *(a.shape[d] for d in contracted[0])), []
    for side, array in enumerate((a, b)):
        places = free[side] | {d: i for i, d in enumerate(batch[side])}
        places |= {d: i for i, d in enumerate(contracted[side], len(shape))}
        factors.append(broadcast(array, full, [places[d] for d in sorted(places)]))
    return reduced("add", apply("mul", *factors), range(len(shape), len(full)))
