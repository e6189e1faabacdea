"""Evaluates expressions on a chunk of logits, and lays out the other arrays that they read."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, joined, relaid, size_of
from te_plugin.layers.loss.frames import has_words
from te_plugin.layers.loss.region import Region, factors_of, uncut
from te_plugin.layers.loss.statistics import F32, Loss, Statistic, converted, peeled
from te_plugin.ops.cross_entropy.types import ChunkInputs, Extras
from te_plugin.quant.sources import FLOATS, Squash
from te_plugin.symbolic.evaluate import in_jax
from te_plugin.symbolic.expressions import Expr, array, symbol
from te_plugin.symbolic.ranges import is_float
from te_plugin.symbolic.simplify import substituted


class _Extra(NamedTuple):
    """The place of an array among those `by_token` or `by_word`. An adapter multiplies two."""

    token: int | None
    word: int | None
    precision: Any = None
    dtype: Any = None


def value_of(leaf: Expr, arrays: Mapping[Value, Array]) -> Array:
    """That of an array or an index, with the leaf's axes as its layout."""
    return arrays[leaf.view.value] if leaf.view else in_jax(leaf, [leaf.axes], {})


class _Source(NamedTuple):
    """One that `is_cut` has all of the head's words, of which the loss reads a slice."""

    leaf: Expr
    is_cut: bool
    rank: Layout = ()
    is_a_factor: bool = False

    def read(self, arrays: Mapping[Value, Array]) -> Array:
        """In float32, so that its gradient is added up in that. A matmul keeps its types."""
        x = value_of(self.leaf, arrays)
        return x.astype(F32) if x.dtype in FLOATS and not self.is_a_factor else x


def _array_for(name: Hashable, given: ChunkInputs) -> Array:
    by_token, by_word = given.extras
    match name:
        case Statistic():
            return name.of(given.statistics)[:, None]  # type: ignore[arg-type]
        case _Extra(int(token), int(word), precision, dtype):
            sides = by_token[token], by_word[word]
            return lax.dot_general(*sides, (((1,), (0,)), ((), ())), precision, dtype)
        case _Extra(token, word):
            return by_word[word] if token is None else by_token[token]  # type: ignore[index]
    return getattr(given, str(name))


@dataclasses.dataclass(frozen=True)
class ChunkFunction:
    """Its expression has only symbols as leaves, so equal losses share one trace of the sweep."""

    expr: Expr

    def __call__(self, given: ChunkInputs) -> Array:
        real, values = jnp.arange(given.products.shape[1])[None] < given.words, {}
        for leaf in (part for part in self.expr.parts() if part.op == "symbol"):
            x = _array_for(leaf.detail.name, given).astype(leaf.dtype)
            # Padding gets a cotangent of zero, which must not meet an infinite slope.
            values[leaf] = jnp.where(real, x, lax.stop_gradient(x)) if is_float(x.dtype) else x
        return jnp.broadcast_to(in_jax(self.expr, [(), ()], {}, values), given.products.shape)


def _squash(loss: Loss, products: Expr) -> Squash | None:
    """How the kernels make the logits of the products, if they can."""
    if loss.unit is converted(products):
        return Squash(loss.factor)
    if loss.unit.op != "tanh":
        return None
    inner, scale = peeled(loss.unit.args[0])
    shifts = any(part.op in ("add", "stop_gradient", "sub") for part in loss.unit.parts())
    plain = inner is converted(products) and scale > 0 and not shifts
    return Squash(scale, loss.factor) if plain else None


class ChunkWork:
    """`squash`, `adjust` and `logged` are a HeadSpec's. `adapters` are the matmuls that they do.

    `by_token` and `by_word` say what their extras are made of.
    """

    def __init__(self, region: Region, loss: Loss) -> None:
        self._region, self._symbols = region, dict[Expr, Expr]()
        self.by_token, self.by_word, self.adapters = list[_Source](), list[_Source](), list[Node]()
        squash = _squash(loss, region.products)
        self.squash = squash or Squash(loss.factor)
        self.adjust = None if squash else self._function(loss.unit)
        self.logged = tuple((field, self._function(expr)) for field, expr in loss.logged)

    def _function(self, expr: Expr) -> ChunkFunction:
        for leaf in (part for part in expr.parts() if part in expr.leaves):
            if leaf not in self._symbols:
                own = symbol(self._name(leaf), F32 if leaf.dtype in FLOATS else leaf.dtype)
                self._symbols |= {converted(leaf, own.dtype): own, leaf: converted(own, leaf.dtype)}
        return ChunkFunction(converted(substituted(expr, self._symbols)))

    def _name(self, leaf: Expr) -> Hashable:
        source, token, word = uncut(leaf), len(self.by_token), len(self.by_word)
        view, is_cut = source.view, source is not leaf
        if source.op == "symbol" or view == self._region.root:
            return "products" if view else source.detail.name
        if view and (dot := view.value.producer) and (adapter := factors_of(view)):
            hidden, matrix, rank = adapter
            self.adapters.append(dot)
            self.by_token.append(_Source(array(hidden), is_cut, rank, True))
            self.by_word.append(_Source(array(matrix), is_cut, rank, True))
            return _Extra(token, word, dot.params["precision"], leaf.dtype)
        (self.by_word if has_words(leaf.axes) else self.by_token).append(_Source(source, is_cut))
        return _Extra(None, word) if has_words(leaf.axes) else _Extra(token, None)

    def extras(self, arrays: Mapping[Value, Array]) -> Extras[Array]:
        tokens, first = self._region.tokens, self._region.first_word

        def by_token(extra: _Source) -> Array:
            layout, rank = joined(tokens.layout, extra.rank), size_of(extra.rank)
            return relaid(extra.read(arrays), extra.leaf.axes, layout, (*tokens.shape, rank))

        def by_word(extra: _Source) -> Array:
            words = self._region.all_words if extra.is_cut else self._region.words
            shape = size_of(extra.rank), size_of(words)
            x = relaid(extra.read(arrays), extra.leaf.axes, joined(extra.rank, words), shape)
            return x[:, first:] if extra.is_cut else x

        return Extras(tuple(map(by_token, self.by_token)), tuple(map(by_word, self.by_word)))
