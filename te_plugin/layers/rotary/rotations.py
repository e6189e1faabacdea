"""Proves that a value's columns are another's, turned in pairs by tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from te_plugin.ir.graph import Value
from te_plugin.ir.layouts import Layout, arranged
from te_plugin.ir.views import View
from te_plugin.layers.rotary.columns import Sum, Term, columns_of


class Run(NamedTuple):
    """Columns of a table at even steps, one for each pair."""

    table: View
    first: int
    step: int


class Coefficient(NamedTuple):
    """For each pair, a number times a product of tables' entries."""

    number: float
    runs: tuple[Run, ...]

    def read(
        self, arrays: Mapping[Value, Array], rows: Sequence[Layout], pairs: int
    ) -> Float32[Array, "*rows #pairs"]:
        product = jnp.full((1,) * (len(rows) + 1), self.number, jnp.float32)
        for table, first, step in self.runs:
            whole = arranged(arrays[table.value], table.layout, [*rows, columns_of(table.layout)])
            entries = lax.slice_in_dim(whole, first, first + step * (pairs - 1) + 1, step or 1, -1)
            product *= entries.astype(jnp.float32)
        return product


class Rotation(NamedTuple):
    """In the terms of `ops/rotary`. `cos` and `sin` have a coefficient for each side."""

    interleaved: bool
    start: int
    pairs: int
    cos: Sequence[Coefficient]
    sin: Sequence[Coefficient]

    @property
    def tables(self) -> list[View]:
        runs = (run for each in (*self.cos, *self.sin) for run in each.runs)
        return list(dict.fromkeys(run.table for run in runs))

    def read(self, arrays: Mapping[Value, Array], rows: Sequence[Layout]) -> list[Array]:
        """The op's two tables."""
        parts = [each.read(arrays, rows, self.pairs) for each in (*self.cos, *self.sin)]
        shape = jnp.broadcast_shapes((self.pairs,), *(part.shape for part in parts))
        parts, sides = [jnp.broadcast_to(part, shape) for part in parts], len(self.cos)
        return [jnp.stack(parts[:sides], -2), jnp.stack(parts[sides:], -2)]


def _coefficient(terms: Sequence[Term], sign: int) -> Coefficient | None:
    """That of one term from each pair, if they differ only by their places in the tables."""
    first, second = terms[0], terms[min(1, len(terms) - 1)]
    runs = tuple(
        Run(a.table, a.column, b.column - a.column)
        for a, b in zip(first.entries, second.entries, strict=False)
    )
    for pair, term in enumerate(terms):
        entries = tuple((run.table, run.first + pair * run.step) for run in runs)
        if term.number != first.number or term.entries != entries:
            return None
    rising = all(run.step >= 0 for run in runs)
    return Coefficient(sign * first.number, runs) if runs and rising else None


def rotation_of(sums: Sequence[Sum]) -> Rotation | None:
    """Each turned column must be a sum of itself and its partner, and each other one unchanged."""
    turned = [column for column, terms in enumerate(sums) if terms != (Term(column),)]
    if not turned or len(turned) % 2 or turned[-1] - turned[0] + 1 != len(turned):
        return None
    by_column = [{term.column: term for term in terms} for terms in sums]
    start, pairs = turned[0], len(turned) // 2
    interleaved = start + 1 in by_column[start]
    firsts, seconds = (
        (turned[::2], turned[1::2]) if interleaved else (turned[:pairs], turned[pairs:])
    )
    cos, sin = [], []
    for own, partners, sign in ((firsts, seconds, -1), (seconds, firsts, 1)):
        sides = list(zip(own, partners, strict=True))
        if any(sorted(term.column for term in sums[a]) != sorted((a, b)) for a, b in sides):
            return None
        straight = _coefficient([by_column[a][a] for a in own], 1)
        crossed = _coefficient([by_column[a][b] for a, b in sides], sign)
        if not straight or not crossed:
            return None
        cos.append(straight)
        sin.append(crossed)
    count = 1 if cos[0] == cos[1] and sin[0] == sin[1] else 2
    return Rotation(interleaved, start, pairs, cos[:count], sin[:count])
