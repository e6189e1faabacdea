"""The conditions that a mask is made of, and the Visibility that each comes to."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.ops.attention.differences import Difference
from te_plugin.ops.attention.visibility import Order, Visibility
from te_plugin.rewrite.graph import Value
from te_plugin.rewrite.intervals import INT32, Interval
from te_plugin.rewrite.layouts import Axis, Layout, arranged, size_of, without
from te_plugin.rewrite.views import View

Arrays = Mapping[Value, Array]
# Two sums of this size can be added.
_SMALL = 2**29


class ScoreAxes(NamedTuple):
    batch: Layout
    heads: Layout
    queries: Layout
    keys: Layout


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array that is only known when the program runs. It varies along `axes` alone."""

    view: View
    axes: Layout
    interval: Interval

    def read(self, arrays: Arrays, dims: ScoreAxes) -> Array:
        x, layout = arrays[self.view.value], self.view.layout
        if repeated := without(layout, self.axes):
            x, layout = arranged(x, layout, [repeated, self.axes])[0], self.axes
        return arranged(x, layout, dims)


@dataclasses.dataclass(frozen=True)
class _Clipped:
    """A sum as the model has it in int32, and then brought into `interval`."""

    inner: "Sum"
    interval: Interval

    @property
    def axes(self) -> Layout:
        return tuple(axis for term, _ in self.inner.terms for axis in axes_of(term))

    def read(self, arrays: Arrays, dims: ScoreAxes) -> Array:
        return jnp.clip(self.inner.read(arrays, dims), *self.interval)


# An array of integers, or the index along some axes.
Term = Operand | _Clipped | Layout


def axes_of(term: Term) -> Layout:
    return term if isinstance(term, tuple) else term.axes


def _interval_of(term: Term) -> Interval:
    return Interval(0, size_of(term) - 1) if isinstance(term, tuple) else term.interval


def _wrapped(number: int) -> int:
    return (number - INT32.low) % 2**32 + INT32.low


@dataclasses.dataclass(frozen=True)
class Sum:
    """Terms, each with a whole factor, plus an offset. It is read in int32, and may wrap around."""

    terms: tuple[tuple[Term, int], ...] = ()
    offset: int = 0

    def plus(self, other: "Sum", sign: int = 1) -> "Sum":
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + sign * factor
        terms = tuple((term, factor) for term, factor in factors.items() if factor)
        return Sum(terms, self.offset + sign * other.offset)

    @property
    def interval(self) -> Interval:
        """That of its true value."""
        parts = (_interval_of(term).times(factor) for term, factor in self.terms)
        return functools.reduce(Interval.plus, parts, Interval.around(self.offset))

    @property
    def is_exact(self) -> bool:
        """Whether it never wraps around."""
        return self.interval.within(INT32)

    @property
    def magnitude(self) -> int:
        """No sum of some of its parts is larger."""
        parts = (_interval_of(term).magnitude * abs(factor) for term, factor in self.terms)
        return sum(parts, abs(self.offset))

    def sides(self, dims: ScoreAxes) -> tuple["Sum", "Sum"] | None:
        """A sum for each query and one for each key, which add up to it."""
        by_key = [(t, f) for t, f in self.terms if without(axes_of(t), dims.batch, dims.queries)]
        if any(without(axes_of(term), dims.batch, dims.keys) for term, _ in by_key):
            return None
        return self.plus(key := Sum(tuple(by_key)), -1), key

    def is_only_along(self, *layouts: Layout) -> bool:
        return not any(without(axes_of(term), *layouts) for term, _ in self.terms)

    def read(self, arrays: Arrays, dims: ScoreAxes) -> Array:
        def values(term: Term) -> Array:
            if isinstance(term, tuple):
                return arranged(jnp.arange(size_of(term), dtype=jnp.int32), term, dims)
            return term.read(arrays, dims).astype(jnp.int32)

        parts = [values(t) * _wrapped(f) if f != 1 else values(t) for t, f in self.terms]
        if self.offset or not parts:
            parts.append(jnp.full((1, 1, 1, 1), _wrapped(self.offset), jnp.int32))
        return functools.reduce(jnp.add, parts)


@dataclasses.dataclass(frozen=True)
class MaskArray:
    """A boolean array that cannot be read any further."""

    operand: Operand
    negated: bool = False

    @property
    def terms(self) -> list[Term]:
        return [self.operand]

    def read(self, arrays: Arrays, dims: ScoreAxes) -> Array:
        mask = self.operand.read(arrays, dims)
        return ~mask if self.negated else mask

    def visibility(self, arrays: Arrays, dims: ScoreAxes) -> Visibility:
        return Visibility.where(self.read(arrays, dims))


def _of_either_side(term: Term, tokens: Layout) -> object:
    """A key by which a term of the queries equals the same term of the keys."""

    def neutral(layout: Layout) -> Layout:
        ((name, low, high),) = tokens
        own = (axis.name == name and low <= axis.low < high for axis in layout)
        return tuple(
            Axis(None, axis.low // low, axis.high // low) if is_own else axis
            for axis, is_own in zip(layout, own, strict=True)
        )

    if not isinstance(term, Operand):
        return neutral(term) if isinstance(term, tuple) else term
    source = term.view.value
    while source.outer:
        source = source.outer
    return source, neutral(term.view.layout), neutral(term.axes)


def _have_equal_terms(query: Sum, key: Sum, dims: ScoreAxes) -> bool:
    """Whether they differ by their offsets alone, at a query's own place."""
    if len(dims.queries) != 1 or len(dims.keys) != 1:
        return False
    sides = (
        {(_of_either_side(term, tokens), factor) for term, factor in side.terms}
        for side, tokens in ((query, dims.queries), (key, dims.keys))
    )
    return next(sides) == next(sides)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """True where `difference` is at least zero, or with `equal`, where it is zero in int32.

    For the first, its magnitude fits int32, so its terms can be moved from side to side.
    """

    difference: Sum
    equal: bool = False

    @property
    def terms(self) -> list[Term]:
        return [term for term, _ in self.difference.terms]

    def visibility(self, arrays: Arrays, dims: ScoreAxes) -> Visibility:
        terms, offset = self.difference.terms, _wrapped(self.difference.offset)
        for sign in (1, -1):
            if dict(terms) == {dims.queries: sign, dims.keys: -sign}:
                low = -sign * offset if sign == 1 or self.equal else None
                return Visibility(None, (), low, -sign * offset if sign < 0 or self.equal else None)

        if not (sides := self.difference.sides(dims)):
            whole = self.difference.read(arrays, dims)
            return Visibility.where(whole == 0 if self.equal else whole >= 0)
        sign = -1 if sides[1].terms and sides[1].terms[0][1] > 0 else 1
        query, key = Sum().plus(sides[0], sign), Sum().plus(sides[1], -sign)
        marks, shown = query.read(arrays, dims), offset == 0 if self.equal else offset >= 0
        shows_self = shown and _have_equal_terms(query, key, dims)
        if self.equal:
            return Visibility.equal(marks, key.read(arrays, dims), shows_self=shows_self)
        if sign < 0:
            return Visibility(
                orders=(Order(~marks, ~key.read(arrays, dims)),), shows_self=shows_self
            )
        keys = None if key.terms == ((dims.keys, 1),) else key.read(arrays, dims)
        return Visibility(orders=(Order(marks, keys),), shows_self=shows_self)


@dataclasses.dataclass(frozen=True)
class Inequality:
    """True where `large` is at least `small`, or its `absolute` value. With `strict` it is more.

    Each side is as the model has it in int32, so no term may be moved until its range is known.
    """

    large: Sum
    small: Sum
    strict: bool = False
    absolute: bool = False

    @property
    def terms(self) -> list[Term]:
        return [term for term, _ in (*self.large.terms, *self.small.terms)]

    def comparisons(self) -> tuple[Comparison, ...] | None:
        """The same, if no sum in that can overflow."""
        large, small = self.large.plus(Sum((), -self.strict)), self.small
        differences = [large.plus(small, sign) for sign in ((-1, 1) if self.absolute else (-1,))]
        exact = self.large.is_exact and small.is_exact
        exact &= not self.absolute or small.interval.low > INT32.low
        fits = exact and all(each.magnitude < INT32.high for each in differences)
        return tuple(map(Comparison, differences)) if fits else None

    def clipped(self, dims: ScoreAxes | None = None) -> tuple[Comparison, ...] | None:
        """The same, if one side is small: beyond its range, all values of the other are alike.

        That other must be of the queries alone or of the keys alone, or with no `dims` a number.
        """
        for name, other in ("large", self.small), ("small", self.large):
            own, limit = getattr(self, name), other.magnitude + 1
            if limit > _SMALL or (self.absolute and name == "small"):
                continue
            if not own.terms:
                own = Sum((), min(max(_wrapped(own.offset), -limit), limit))
            elif dims and any(own.is_only_along(dims.batch, t) for t in (dims.queries, dims.keys)):
                own = Sum(((_Clipped(own, Interval(-limit, limit)), 1),))
            else:
                continue
            large, small = (own, other) if name == "large" else (other, own)
            return Inequality(large, small, self.strict, self.absolute).comparisons()
        return None

    def _as_orders(self, arrays: Arrays, dims: ScoreAxes) -> Visibility | None:
        """If one side is the query's and the other the key's."""
        for query, key in (self.large, self.small), (self.small, self.large):
            apart = query.is_only_along(dims.batch, dims.queries)
            if self.absolute or not apart or not key.is_only_along(dims.batch, dims.keys):
                continue
            marks, keys = query.read(arrays, dims), key.read(arrays, dims)
            if query is not self.large:
                marks, keys = ~marks, ~keys
            if not self.strict:
                same = query.offset == key.offset and _have_equal_terms(query, key, dims)
                return Visibility(orders=(Order(marks, keys),), shows_self=same)
            # Nothing is less than the least mark, which has no predecessor.
            return Visibility(orders=(Order(marks - 1, keys),)) & Visibility.where(
                marks != INT32.low
            )
        return None

    def as_difference(self, arrays: Arrays, dims: ScoreAxes) -> Difference | None:
        """If one side has terms of both the query and the key, and the other bounds it."""
        for bound, mixed in (self.large, self.small), (self.small, self.large):
            sides, turned = mixed.sides(dims), bound is not self.large
            one_sided = any(mixed.is_only_along(dims.batch, t) for t in (dims.queries, dims.keys))
            if not sides or one_sided or not bound.is_only_along(dims.batch, dims.queries):
                continue
            if (turned and self.absolute) or self.clipped(dims):
                continue
            query, key = sides[0], Sum().plus(sides[1], -1)
            if turned:
                # -1 - x reverses the order of all of int32, as -x does not.
                query, bound = (Sum((), -1).plus(each, -1) for each in (query, bound))
                key = sides[1]
            own = _wrapped(query.offset)
            room = _wrapped(bound.offset) - (abs(own) if self.absolute else own)
            shows_self = (
                not bound.terms and room >= self.strict and _have_equal_terms(query, key, dims)
            )
            marks, keys, bounds = (each.read(arrays, dims) for each in (query, key, bound))
            return Difference(marks, keys, bounds, self.strict, self.absolute, shows_self)
        return None

    def visibility(self, arrays: Arrays, dims: ScoreAxes) -> Visibility:
        if comparisons := self.clipped(dims):
            return visibility(comparisons, arrays, dims)
        if orders := self._as_orders(arrays, dims):
            return orders
        large, small = self.large.read(arrays, dims), self.small.read(arrays, dims)
        small = jnp.abs(small) if self.absolute else small
        return Visibility.where(large > small if self.strict else large >= small)


Part = Comparison | Inequality | MaskArray
# It holds where all of its parts do.
Condition = tuple[Part, ...]


def visibility(condition: Condition, arrays: Arrays, dims: ScoreAxes) -> Visibility:
    parts = (part.visibility(arrays, dims) for part in dict.fromkeys(condition))
    return functools.reduce(Visibility.__and__, parts, Visibility())


def with_differences(
    condition: Condition, arrays: Arrays, dims: ScoreAxes
) -> tuple[Visibility, tuple[Difference, ...]]:
    """Its `visibility`, but for the differences, which would each be a dense mask in that."""
    found = {
        part: part.as_difference(arrays, dims) if isinstance(part, Inequality) else None
        for part in condition
    }
    others = tuple(part for part, difference in found.items() if not difference)
    return visibility(others, arrays, dims), tuple(filter(None, found.values()))


def behind(queries: Layout, keys: Layout, low: int, high: int | None = None) -> Condition:
    """The keys from `low` to `high` places before the query."""
    distance = Sum(tuple((axes, factor) for axes, factor in ((queries, 1), (keys, -1)) if axes))
    upper = () if high is None else (Comparison(Sum((), high).plus(distance, -1)),)
    return (Comparison(distance.plus(Sum((), -low))), *upper)
