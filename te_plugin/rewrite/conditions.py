"""The conditions that a mask is made of, and the Visibility that each comes to."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.ops.attention.visibility import Order, Visibility
from te_plugin.rewrite.graph import Value
from te_plugin.rewrite.layouts import Axis, Layout, arranged, size_of, without
from te_plugin.rewrite.views import View

Arrays = Mapping[Value, Array]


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

    def read(self, arrays: Arrays, dims: ScoreAxes) -> Array:
        x, layout = arrays[self.view.value], self.view.layout
        if repeated := without(layout, self.axes):
            x, layout = arranged(x, layout, [repeated, self.axes])[0], self.axes
        return arranged(x, layout, dims)


# An array of integers, or the index along some axes.
Term = Operand | Layout


def axes_of(term: Term) -> Layout:
    return term.axes if isinstance(term, Operand) else term


@dataclasses.dataclass(frozen=True)
class Sum:
    """Terms, each with a whole factor, plus an offset."""

    terms: tuple[tuple[Term, int], ...] = ()
    offset: int = 0

    def plus(self, other: "Sum", sign: int = 1) -> "Sum":
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + sign * factor
        terms = tuple((term, factor) for term, factor in factors.items() if factor)
        return Sum(terms, self.offset + sign * other.offset)

    def read(self, arrays: Arrays, dims: ScoreAxes) -> Array:
        def values(term: Term) -> Array:
            if isinstance(term, Operand):
                return term.read(arrays, dims).astype(jnp.int32)
            return arranged(jnp.arange(size_of(term), dtype=jnp.int32), term, dims)

        parts = [
            values(term) * factor if factor != 1 else values(term) for term, factor in self.terms
        ]
        if self.offset or not parts:
            parts.append(jnp.full((1, 1, 1, 1), self.offset, jnp.int32))
        return functools.reduce(jnp.add, parts)


@dataclasses.dataclass(frozen=True)
class MaskArray:
    """A boolean array that cannot be read any further."""

    operand: Operand
    negated: bool = False

    @property
    def operands(self) -> list[Operand]:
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
        return neutral(term)
    source = term.view.value
    while source.outer:
        source = source.outer
    return source, neutral(term.view.layout), neutral(term.axes)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """True where `difference` is at least zero, or with `equal`, where it is zero."""

    difference: Sum
    equal: bool = False

    @property
    def operands(self) -> list[Operand]:
        return [term for term, _ in self.difference.terms if isinstance(term, Operand)]

    def _shows_self(self, query: Sum, key: Sum, dims: ScoreAxes) -> bool:
        if len(dims.queries) != 1 or len(dims.keys) != 1:
            return False
        sides = (
            {(_of_either_side(term, tokens), factor) for term, factor in side.terms}
            for side, tokens in ((query, dims.queries), (key, dims.keys))
        )
        offset = self.difference.offset
        return next(sides) == next(sides) and (offset == 0 if self.equal else offset >= 0)

    def visibility(self, arrays: Arrays, dims: ScoreAxes) -> Visibility:
        terms, offset = self.difference.terms, self.difference.offset
        for sign in (1, -1):
            if dict(terms) == {dims.queries: sign, dims.keys: -sign}:
                low = -sign * offset if sign == 1 or self.equal else None
                return Visibility(None, (), low, -sign * offset if sign < 0 or self.equal else None)

        by_key = [
            (term, f) for term, f in terms if without(axes_of(term), dims.batch, dims.queries)
        ]
        if any(without(axes_of(term), dims.batch, dims.keys) for term, _ in by_key):
            whole = self.difference.read(arrays, dims)
            return Visibility.where(whole == 0 if self.equal else whole >= 0)
        # Each side is added up as the model did, and not negated, which could overflow.
        sign = -1 if by_key and by_key[0][1] > 0 else 1
        key = Sum().plus(Sum(tuple(by_key)), -sign)
        query = Sum().plus(self.difference, sign).plus(key)
        shows_self, marks = self._shows_self(query, key, dims), query.read(arrays, dims)
        if self.equal:
            return Visibility.equal(marks, key.read(arrays, dims), shows_self=shows_self)
        if sign < 0:
            return Visibility(
                orders=(Order(~marks, ~key.read(arrays, dims)),), shows_self=shows_self
            )
        keys = None if key.terms == ((dims.keys, 1),) else key.read(arrays, dims)
        return Visibility(orders=(Order(marks, keys),), shows_self=shows_self)


# It holds where all of its parts do.
Condition = tuple[Comparison | MaskArray, ...]


def visibility(condition: Condition, arrays: Arrays, dims: ScoreAxes) -> Visibility:
    parts = (part.visibility(arrays, dims) for part in dict.fromkeys(condition))
    return functools.reduce(Visibility.__and__, parts, Visibility())


def behind(queries: Layout, keys: Layout, low: int, high: int | None = None) -> Condition:
    """The keys from `low` to `high` places before the query."""
    distance = Sum(tuple((axes, factor) for axes, factor in ((queries, 1), (keys, -1)) if axes))
    upper = () if high is None else (Comparison(Sum((), high).plus(distance, -1)),)
    return (Comparison(distance.plus(Sum((), -low))), *upper)
