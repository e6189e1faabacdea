"""Elementwise ops on whole arrays. A test of an index or a label cuts the pieces in two."""

import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from te_plugin.quant.sources import FLOATS
from te_plugin.rewrite.formulas import ONE, ZERO, Formula, NoFormulaError, constant
from te_plugin.rewrite.tiles.algebra import TOKEN, WIDTH, WORD
from te_plugin.rewrite.tiles.elements import COMPARISONS, applied, number_of
from te_plugin.rewrite.tiles.moves import broadcast
from te_plugin.rewrite.tiles.pieces import (
    COUNT,
    NO_AXES,
    Affine,
    Axes,
    Box,
    Element,
    Hot,
    Index,
    Piece,
    Tiled,
    Unknown,
    along,
    between,
    fixed,
    number,
    overlaps,
    piece,
    shared,
    tiled,
    with_axis,
)

INT32, INT64, BOOL, FLOAT32 = map(np.dtype, ("int32", "int64", "bool", "float32"))
_FAR = 2**80
_LOGICAL = ("and", "or", "not", "eq", "ne")
_ON_INTEGERS = {
    "div": lambda a, b: abs(a) // abs(b) * int(np.sign(a * b)),
    "rem": lambda a, b: abs(a) % abs(b) * int(np.sign(a)),
    "sign": lambda a: int(np.sign(a)),
}


def count_of(each: Piece) -> Affine | None:
    """The integers that it holds, if they are known."""
    if isinstance(each.value, Index):
        return each.axes[COUNT]
    known = number_of(each.value)
    return None if known is None else fixed(int(known), len(each.box))


def _integers(box: Box, axes: Axes, count: Affine, dtype: np.dtype) -> Iterator[Piece]:
    """They wrap round as the machine's do, which a label near the end of its type can cause."""
    low, period, bounds = int(jnp.iinfo(dtype).min), 2 ** jnp.iinfo(dtype).bits, count.bounds(box)
    turns = range((bounds[0] - low) // period, (bounds[-1] - low) // period + 1)
    # Beyond 2**53, a formula's number is not exact.
    if len(turns) > 3 or max(-bounds[0], bounds[-1]) > 2**52 or (period > 2**52 and any(turns)):
        raise NoFormulaError
    for turn in turns:
        own = with_axis(axes, COUNT, count.shifted(-turn * period))
        for part in between(box, count, low + turn * period, low + (turn + 1) * period):
            yield piece(part, own, Index())


def _one_hot(name: str, box: Box, axes: Axes, a: Affine, b: Affine) -> Iterator[Piece]:
    """A label against a count, which must then count the words."""
    label, count = (a, b) if a.strides[-1] else (b, a)
    if label.strides != along(len(box) - 1, len(box)).strides or count.strides[-1]:
        raise NoFormulaError
    on, off = (ONE, ZERO) if name == "eq" else (ZERO, ONE)
    words, plain = count.bounds(box), label.shifted(-label.offset)
    low, high = words.start - label.offset, words.stop - label.offset
    for start, stop in (-_FAR, low), (high, _FAR):
        yield from (piece(part, axes, off) for part in between(box, plain, start, stop))
    # A negative label meets a word only once the size of the vocabulary has been added to it.
    for start, stop, shift in (low, min(high, 0), label.offset), (max(low, 0), high, 0):
        own = with_axis(axes, WORD, count.shifted(shift - label.offset))
        for part in between(box, plain, start, stop):
            yield piece(part, own, Hot(on, off, shift))


def _of_counts(
    name: str, box: Box, axes: Axes, counts: Sequence[Affine], dtype: np.dtype
) -> Iterator[Piece]:
    a, b, zero = counts[0], counts[-1], fixed(0, len(box))
    gap, known = a.plus(b, -1), [each.offset for each in counts if not any(each.strides)]
    if name in ("eq", "ne") and gap.strides[-1] and any(gap.strides[:-1]):
        yield from _one_hot(name, box, axes, a, b)
    elif name in COMPARISONS:
        for sign, (low, high) in enumerate([(-_FAR, 0), (0, 1), (1, _FAR)], -1):
            truth = constant(COMPARISONS[name](sign, 0))
            yield from (piece(part, axes, truth) for part in between(box, gap, low, high))
    elif name in ("max", "min"):
        # At a tie the one that varies wins, so that a clipped label is the label at both ends.
        a, b = (a, b) if any(a.strides) else (b, a)
        lead = a.plus(b, -1) if name == "max" else b.plus(a, -1)
        for winner, low, high in (a, 0, _FAR), (b, -_FAR, 0):
            for part in between(box, lead, low, high):
                yield from _integers(part, axes, winner, dtype)
    elif name == "mul" and known:
        yield from _integers(box, axes, zero.plus(a if any(a.strides) else b, known[0]), dtype)
    elif name in _ON_INTEGERS and len(known) == len(counts) and (name == "sign" or known[1]):
        yield from _integers(box, axes, zero.shifted(_ON_INTEGERS[name](*known)), dtype)  # type: ignore[operator]
    elif linear := {"add": a.plus(b), "sub": gap, "neg": zero.plus(a, -1), "convert": a}.get(name):
        yield from _integers(box, axes, linear, dtype)
    else:
        raise NoFormulaError


def _converted(value: Element, before: np.dtype, after: np.dtype) -> Element:
    """A rounding between the usual floats counts for nothing, as in the other rules."""
    if isinstance(value, Unknown):
        return value
    if after == BOOL:
        return value if before == BOOL else applied("ne", value, ZERO)
    if after in FLOATS and (known := number_of(value)) is not None:
        with np.errstate(over="ignore"):
            return number(float(np.asarray(known).astype(after)))
    exact = before == BOOL and jnp.issubdtype(after, jnp.integer)
    if isinstance(value, Index) or not (after in FLOATS or exact or before == after):
        raise NoFormulaError
    return value


def _is_exact(name: str, values: Sequence[Element], dtype: np.dtype) -> bool:
    """Whether an op on integers that are no indices, as on a one-hot, is that on real numbers."""
    sides = [side for v in values for side in ((v.on, v.off) if isinstance(v, Hot) else [v])]
    known = [abs(n) for n in map(number_of, sides) if n is not None]
    if dtype != INT32 or max(known, default=0) >= 2**15:
        return False
    if len(known) == len(sides):
        return name in ("add", "sub", "mul", "neg", "max", "min", *COMPARISONS)
    return name == "add" or (name in ("max", *COMPARISONS) and bool(known))


def _cell(
    name: str, box: Box, found: Sequence[Piece], token: Axes, before: np.dtype, after: np.dtype
) -> list[Piece]:
    values = [each.value for each in found]
    if name == "select_n" and (which := number_of(values[0])) in range(len(values) - 1):
        chosen = found[1 + int(which or 0)]
        return [piece(box, with_axis(chosen.axes, TOKEN, token[TOKEN]), chosen.value)]
    if unknown := [each for each in values if isinstance(each, Unknown)]:
        return [piece(box, token, unknown[0])]
    if jnp.issubdtype(before, jnp.integer) and name != "select_n":
        counts = [count for each in found if (count := count_of(each))]
        if len(counts) == len(found) and (name != "convert" or jnp.issubdtype(after, jnp.integer)):
            return list(_of_counts(name, box, token, counts, after))
        if name != "convert" and not _is_exact(name, values, before):
            raise NoFormulaError
    elif name not in ("select_n", "convert", *_LOGICAL * (before == BOOL)) and before not in FLOATS:
        raise NoFormulaError
    value = _converted(values[0], before, after) if name == "convert" else applied(name, *values)
    own = [each.axes for each in found]
    others = (shared(box, own, axis) for axis in (WORD, WIDTH))
    return [piece(box, (token[TOKEN], *others, None), value)]


def apply(
    name: str, *arrays: Tiled, dtype: np.dtype = FLOAT32, result: np.dtype | None = None
) -> Tiled:
    """`dtype` is that of the last operand. Only a conversion needs that of its `result`."""
    shape, pieces = np.broadcast_shapes(*(each.shape for each in arrays)), []
    for box, found in overlaps(*(broadcast(each, shape) for each in arrays)):
        token = with_axis(NO_AXES, TOKEN, shared(box, [each.axes for each in found], TOKEN))
        try:
            pieces += _cell(name, box, found, token, dtype, dtype if result is None else result)
        except NoFormulaError:
            pieces.append(piece(box, token, Unknown(name)))
    return tiled(shape, pieces)


def scalar_of(array: Tiled) -> int:
    """The integer that a loop's counter, or a slice's start, is known to be."""
    value = array.pieces[0].value
    known = value.number if isinstance(value, Formula) and len(array.pieces) == 1 else None
    if known is None or not math.isfinite(known):
        raise NoFormulaError
    return int(known)
