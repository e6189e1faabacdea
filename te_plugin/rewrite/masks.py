"""Reads attention masks without computing them, to find the ids and positions that they compare."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from te_plugin.rewrite import conditions, constants, layouts, views
from te_plugin.rewrite.conditions import Comparison, Condition, MaskArray, Operand, Sum, Term
from te_plugin.rewrite.graph import Node, Value
from te_plugin.rewrite.layouts import Layout, NoLayoutError
from te_plugin.rewrite.views import View

_MAX_DEPTH = 32
# Indices and their differences are exact in these.
_COUNTING = (np.int32, np.int64)
# A cast to int32 keeps these apart, and all but the last in order.
_IDS = (np.int8, np.int16, np.int32, np.uint8, np.uint16, np.uint32)
_MAX_OFFSET = 2**30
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
        return Sum((), int(found.inside)) if abs(found.inside) < _MAX_OFFSET else None
    return found if isinstance(found, Sum) else None


def _at_least_zero(difference: Sum) -> TwoValued:
    return TwoValued(
        (Comparison(difference),), 1, 0, (Comparison(Sum((), -1).plus(difference, -1)),)
    )


def _compared(node: Node, left: _Found, right: _Found) -> TwoValued | None:
    name = node.name
    if name in ("le", "lt"):
        name, left, right = f"g{name[1]}", right, left
    if name in ("ge", "gt") and isinstance(left, _Distance):
        within = _greater(right, left, strictly=name == "ge")
        return within and dataclasses.replace(within, inside=0, outside=1)
    if name in ("ge", "gt"):
        ordered = node.inputs[0].dtype != np.uint32
        return _greater(left, right, strictly=name == "gt") if ordered else None
    a, b = _as_sum(left), _as_sum(right)
    if not a or not b or len((difference := a.plus(b, -1)).terms) < 2:
        return None
    return TwoValued((Comparison(difference, equal=True),), name == "eq", name == "ne")


def _greater(left: _Found, right: _Found, *, strictly: bool) -> TwoValued | None:
    a, b = _as_sum(left), right.signed if isinstance(right, _Distance) else _as_sum(right)
    if not a or not b:
        return None
    a = a.plus(Sum((), -strictly))
    # One array against a number is a mask of that array's size, and as good as it is.
    if len(a.plus(b, -1).terms) < 2:
        return None
    if isinstance(right, _Distance):
        return TwoValued((Comparison(a.plus(b, -1)), Comparison(a.plus(b))), 1, 0)
    return _at_least_zero(a.plus(b, -1))


def _known(array: View) -> _Found:
    """A constant that the model closes over, such as the result of np.arange or np.tril."""
    dims, dtype = [dim for dim in array.dims if dim], array.value.dtype
    traced = isinstance(array.value.constant, jax.core.Tracer)
    if len(dims) not in (1, 2) or traced or not constants.is_real(dtype):
        return None
    known = np.squeeze(np.asarray(array.value.constant))
    if known.ndim == 1:
        counts = dtype in _COUNTING and np.array_equal(known, np.arange(known.size))
        return Sum(((dims[0], 1),)) if counts else None
    inside, outside = known[0, 0], known[0, -1]
    if not np.array_equal(known, np.where(np.tri(*known.shape) > 0, inside, outside)):
        return None
    lower = _at_least_zero(conditions.behind(dims[0], dims[1], 0)[0].difference)  # type: ignore[union-attr]
    return dataclasses.replace(lower, inside=float(inside), outside=float(outside))


def _on_integers(node: Node, operands: Sequence[_Found]) -> _Found:
    if node.name in ("eq", "ne", "ge", "gt", "le", "lt"):
        return _compared(node, *operands)
    sums = [each for each in map(_as_sum, operands) if each]
    if node.outputs[0].dtype not in _COUNTING or len(sums) < len(operands):
        return None
    if node.name == "convert_element_type" and node.inputs[0].dtype != np.uint32:
        return sums[0]
    if node.name in ("add", "sub"):
        total = sums[0].plus(sums[1], 1 if node.name == "add" else -1)
        return total if abs(total.offset) < _MAX_OFFSET else None
    return _Distance(sums[0]) if node.name == "abs" else None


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

    def moved_part(part: Comparison | MaskArray) -> Comparison | MaskArray | None:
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


class _Reader:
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
                term = Operand(View(own, term.view.layout), term.axes)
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
            return (Sum(((dim, 1),)) if value.dtype in _COUNTING else None) if dim else _number(0)
        if node.name == "slice":
            return self._sliced(array, node, depth - 1)
        if node.name not in views.ELEMENTWISE and (earlier := array.back()):
            return self.read(earlier, depth - 1)
        if not constants.is_scalar_op(node.name):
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
        if not (found is None and array.value.dtype in _IDS) and not (
            is_mask and (not found or lacks_negation)
        ):
            return found
        try:
            itself = Operand(array, self._axes(array, depth))
        except NoLayoutError:
            itself = Operand(array, array.layout)
        if not is_mask:
            return Sum(((itself, 1),))
        if isinstance(found, TwoValued):
            return dataclasses.replace(found, otherwise=(MaskArray(itself, bool(found.inside)),))
        return TwoValued((MaskArray(itself),), 1, 0, (MaskArray(itself, negated=True),))


def two_valued(array: View) -> TwoValued | None:
    """What `array` holds, if that is at most two numbers. A boolean array always does."""
    found = _Reader().read(array, _MAX_DEPTH)
    return found if isinstance(found, TwoValued) else None


def integers(array: View) -> Sum | None:
    """An array of ids, in terms of what it is a view of."""
    return _as_sum(_Reader().read(array, _MAX_DEPTH))
