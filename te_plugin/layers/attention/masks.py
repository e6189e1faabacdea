"""Reads attention masks without computing them, to find the ids and positions that they compare."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from te_plugin.ir import constants, layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, NoLayoutError
from te_plugin.ir.views import View
from te_plugin.layers.attention import conditions
from te_plugin.layers.attention.conditions import (
    Comparison,
    Condition,
    Inequality,
    MaskArray,
    Operand,
    Part,
    Sum,
    Term,
)
from te_plugin.symbolic.ranges import INT32, Range, is_integer, of_array

_MAX_DEPTH = 32
# A value's `number` is a float, which has every integer below this.
_MAX_WHOLE = 2**53
_ELEMENTWISE = views.ELEMENTWISE | {
    "clamp",
    "floor",
    "rem",
    "shift_right_arithmetic",
    "sign",
    "xor",
}


@dataclasses.dataclass(frozen=True)
class TwoValued:
    """`inside` where `condition` holds, and `outside` elsewhere: where `otherwise` holds."""

    condition: Condition
    inside: float
    outside: float
    otherwise: Condition | None = None

    def where(self, wanted: bool) -> Condition | None:
        """The condition under which its truth is `wanted`, if that is a conjunction."""
        if bool(self.inside) == bool(self.outside):
            return () if bool(self.inside) == wanted else None
        return self.condition if bool(self.inside) == wanted else self.otherwise


class _Distance(NamedTuple):
    """The absolute value of a sum."""

    signed: Sum


_Found = TwoValued | Sum | _Distance | None


def _number(value: float) -> TwoValued:
    return TwoValued((), value, value)


def _as_sum(found: _Found) -> Sum | None:
    if isinstance(found, TwoValued) and not found.condition:
        return Sum((), int(found.inside)) if abs(found.inside) < _MAX_WHOLE else None
    return found if isinstance(found, Sum) else None


def _is_held(total: Sum, dtype: np.dtype) -> bool:
    """Whether both that type and int32 have its true value."""
    return total.is_exact and total.interval.within(Range.of_type(dtype))


def _stands_for(total: Sum, dtype: np.dtype) -> bool:
    """Whether it has the bits that the model has in that type. All 32-bit sums wrap alike."""
    return dtype.itemsize == 4 or _is_held(total, dtype)


def _parts(inequality: Inequality) -> Condition:
    return inequality.comparisons() or inequality.clipped() or (inequality,)


def _greater(left: _Found, right: _Found, dtype: np.dtype, *, strictly: bool) -> TwoValued | None:
    absolute = isinstance(right, _Distance)
    a, b = _as_sum(left), right.signed if isinstance(right, _Distance) else _as_sum(right)
    # One array against a number is a mask of that array's size, and as good as it is.
    if not a or not b or len(a.plus(b, -1).terms) < 2:
        return None
    if dtype != np.int32:
        # A number beyond int32 is as far from a small sum as its ends are.
        a, b = (
            Sum((), min(max(own.offset, INT32.low), INT32.high))
            if not own.terms and other.magnitude < INT32.high
            else own
            for own, other in ((a, b), (b, a))
        )
        if not (_is_held(a, dtype) and _is_held(b, dtype)):
            return None
    otherwise = None if absolute else _parts(Inequality(b, a, not strictly))
    return TwoValued(_parts(Inequality(a, b, strictly, absolute)), 1, 0, otherwise)


def _compared(node: Node, left: _Found, right: _Found) -> TwoValued | None:
    name, dtype = node.name, node.inputs[0].dtype
    if name in ("le", "lt"):
        name, left, right = f"g{name[1]}", right, left
    if name in ("ge", "gt") and isinstance(left, _Distance):
        within = _greater(right, left, dtype, strictly=name == "ge")
        return within and dataclasses.replace(within, inside=0, outside=1)
    if name in ("ge", "gt"):
        return _greater(left, right, dtype, strictly=name == "gt")
    a, b = _as_sum(left), _as_sum(right)
    if not a or not b or len((difference := a.plus(b, -1)).terms) < 2:
        return None
    if not (_stands_for(a, dtype) and _stands_for(b, dtype)):
        return None
    return TwoValued((Comparison(difference, equal=True),), name == "eq", name == "ne")


def _known(array: View) -> _Found:
    """A constant that the model closes over, such as the result of np.arange or np.tril."""
    dims, dtype = [dim for dim in array.dims if dim], array.value.dtype
    traced = isinstance(array.value.constant, jax.core.Tracer)
    if len(dims) not in (1, 2) or traced or not constants.is_real(dtype):
        return None
    known = np.squeeze(np.asarray(array.value.constant))
    if known.ndim == 1:
        counts = is_integer(array.value.dtype) and np.array_equal(known, np.arange(known.size))
        return Sum(((dims[0], 1),)) if counts else None
    inside, outside = known[0, 0], known[0, -1]
    if not np.array_equal(known, np.where(np.tri(*known.shape) > 0, inside, outside)):
        return None
    lower, upper = conditions.behind(dims[0], dims[1], 0), conditions.behind(dims[1], dims[0], 1)
    return TwoValued(lower, float(inside), float(outside), upper)


def _on_integers(node: Node, operands: Sequence[_Found]) -> _Found:
    if node.name in ("eq", "ne", "ge", "gt", "le", "lt"):
        return _compared(node, *operands)
    sums = [each for each in map(_as_sum, operands) if each]
    if not is_integer(node.outputs[0].dtype) or len(sums) < len(operands):
        return None
    before, dtype, total = node.inputs[0].dtype, node.outputs[0].dtype, sums[0]
    if node.name == "abs":
        fits = dtype == np.int32 or (
            _is_held(total, dtype) and _is_held(Sum().plus(total, -1), dtype)
        )
        return _Distance(total) if fits else None
    if node.name in ("add", "sub"):
        total = total.plus(sums[1], 1 if node.name == "add" else -1)
    elif node.name == "neg":
        total = Sum().plus(total, -1)
    elif node.name != "convert_element_type":
        return None
    elif before.itemsize != dtype.itemsize and not _is_held(total, before):
        # What has wrapped around stays so in a wider type.
        return None
    return total if _stands_for(total, dtype) else None


def _combined(node: Node, operands: Sequence[TwoValued]) -> TwoValued | None:
    """The result is two-valued if one outcome of the conditions differs from all the others."""
    distinct = {each.condition: each for each in operands if each.condition}
    results = {}
    for truths in itertools.product((True, False), repeat=len(distinct)):
        holds = dict(zip(distinct, truths, strict=True))
        numbers = [e.inside if holds.get(e.condition, True) else e.outside for e in operands]
        if (number := constants.folded(node.eqn, numbers)) is None:
            return None
        results[truths] = number
    numbers = list(results.values())
    if len(set(numbers)) == 1:
        return _number(numbers[0])
    if len(distinct) == 1:
        return dataclasses.replace(*distinct.values(), inside=numbers[0], outside=numbers[1])
    odd = [truths for truths, number in results.items() if numbers.count(number) == 1]
    if len(odd) != 1 or len(set(numbers)) != 2:
        return None
    parts = [
        e.condition if holds else e.otherwise
        for e, holds in zip(distinct.values(), odd[0], strict=True)
    ]
    if None in parts:
        return None
    inside = results[odd[0]]
    condition = tuple(part for each in parts for part in each or ())
    return TwoValued(condition, inside, next(n for n in numbers if n != inside))


def _moved(found: _Found, move: Callable[[Term], Sum | None]) -> _Found:
    """The same with other terms. None if `move` has nothing for one of them."""

    def moved_sum(old: Sum) -> Sum | None:
        new: Sum | None = Sum((), old.offset)
        for term, factor in old.terms:
            new = new and (each := move(term)) and new.plus(each, factor)
        return new

    def moved_part(part: Part) -> Part | None:
        if isinstance(part, Inequality):
            large, small = moved_sum(part.large), moved_sum(part.small)
            return dataclasses.replace(part, large=large, small=small) if large and small else None
        if isinstance(part, Comparison):
            new = moved_sum(part.difference)
            return Comparison(new, part.equal) if new else None
        new = move(part.operand)
        return MaskArray(new.terms[0][0], part.negated) if new else None  # type: ignore[arg-type]

    def moved_condition(condition: Condition | None) -> Condition | None:
        parts = tuple(filter(None, map(moved_part, condition or ())))
        return parts if condition is not None and len(parts) == len(condition) else None

    if not isinstance(found, TwoValued):
        return moved_sum(found) if isinstance(found, Sum) else None
    if (condition := moved_condition(found.condition)) is None:
        return None
    return TwoValued(condition, found.inside, found.outside, moved_condition(found.otherwise))


class MaskReader:
    """Two masks that one reader finds equal conditions for are equal."""

    def __init__(self) -> None:
        self.read = functools.cache(self._read_or_keep)
        self._axes = functools.cache(self._varying_axes)
        self._captured: dict[Value, Value] = {}

    def _varying_axes(self, array: View, depth: int) -> Layout:
        node = array.value.producer
        if array.value.number is not None:
            return ()
        if node and node.name == "iota":
            return array.dims[node.params["dimension"]]
        if node and depth and node.name in _ELEMENTWISE:
            inner = array.operands()
        elif depth and (earlier := array.back()):
            inner = [earlier]
        else:
            return array.layout
        fixed = layouts.without(array.layout, *(self._axes(each, depth - 1) for each in inner))
        return layouts.without(array.layout, fixed)

    def _from_outside(self, array: View, outer: Value, depth: int) -> _Found:
        """A loop's or a remat's body can read what its caller built its argument from."""

        def move(term: Term) -> Sum | None:
            if isinstance(term, Operand):
                if (value := term.view.value) is outer:
                    own = array.value
                elif array.value.can_capture:
                    own = self._captured.setdefault(value, value.captured())
                else:
                    return None
                term = dataclasses.replace(term, view=View(own, term.view.layout))
            return Sum(((term, 1),))

        return _moved(self.read(View(outer, array.layout), depth), move)

    def _sliced(self, array: View, node: Node, depth: int) -> _Found:
        """A part of a larger array, as of a causal mask for the longest length."""
        if any(stride != 1 for stride in node.params["strides"] or ()):
            return None
        whole = View(node.inputs[0], layouts.numbered(node.inputs[0].shape))
        places = zip(whole.dims, array.dims, node.params["start_indices"], strict=True)
        moves: dict[Term, Sum] = {
            old: Sum(((new, 1),) if new else (), int(start)) for old, new, start in places if old
        }
        return _moved(self.read(whole, depth), moves.get)

    def _read(self, array: View, depth: int) -> _Found:
        value, node = array.value, array.value.producer
        if value.number is not None:
            return _number(value.number)
        if value.outer is not None:
            return self._from_outside(array, value.outer, depth)
        if node is None:
            return None if value.constant is None else _known(array)
        if depth == 0:
            return None
        if node.name == "iota":
            dim = array.dims[node.params["dimension"]]
            if not dim:
                return _number(0)
            index = Sum(((dim, 1),))
            return index if is_integer(value.dtype) and _is_held(index, value.dtype) else None
        if node.name == "slice":
            return self._sliced(array, node, depth - 1)
        if node.name not in views.ELEMENTWISE and (earlier := array.back()):
            return self.read(earlier, depth - 1)
        if node.name not in constants.OPS:
            return None
        found = [self.read(operand, depth - 1) for operand in array.operands()]
        if any(isinstance(operand, Sum | _Distance) for operand in found):
            return _on_integers(node, found)
        operands = [operand for operand in found if isinstance(operand, TwoValued)]
        return _combined(node, operands) if len(operands) == len(found) else None

    def _read_or_keep(self, array: View, depth: int) -> _Found:
        try:
            found = self._read(array, depth)
        except NoLayoutError:
            found = None
        is_mask = array.value.dtype == bool
        lacks_negation = isinstance(found, TwoValued) and found.condition and not found.otherwise
        is_ids = found is None and is_integer(array.value.dtype)
        if not is_ids and not (is_mask and (not found or lacks_negation)):
            return found
        interval = Range(0, 1) if is_mask else of_array(array.value)
        try:
            itself = Operand(array, self._axes(array, depth), interval)
        except NoLayoutError:
            itself = Operand(array, array.layout, interval)
        if not is_mask:
            ids = Sum(((itself, 1),))
            return ids if _stands_for(ids, array.value.dtype) else None
        if isinstance(found, TwoValued):
            return dataclasses.replace(found, otherwise=(MaskArray(itself, bool(found.inside)),))
        return TwoValued((MaskArray(itself),), 1, 0, (MaskArray(itself, negated=True),))

    def two_valued(self, array: View) -> TwoValued | None:
        """What `array` holds, if that is at most two numbers. A boolean array always does."""
        found = self.read(array, _MAX_DEPTH)
        return found if isinstance(found, TwoValued) else None

    def integers(self, array: View) -> Sum | None:
        """An array of ids, in terms of what it is a view of."""
        return _as_sum(self.read(array, _MAX_DEPTH))
