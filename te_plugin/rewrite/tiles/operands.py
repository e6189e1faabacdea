"""Guesses which operand of a custom_vjp is which. A wrong guess only makes the proof fail."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp

from te_plugin.quant.sources import FLOATS
from te_plugin.rewrite.formulas import Formula
from te_plugin.rewrite.graph import Node, Value
from te_plugin.rewrite.tiles import moves
from te_plugin.rewrite.tiles.algebra import TOKEN, WIDTH, WORD, symbol
from te_plugin.rewrite.tiles.elementwise import BOOL, INT32, apply
from te_plugin.rewrite.tiles.interpreter import constant_of
from te_plugin.rewrite.tiles.pieces import Index, Shape, Tiled, Unknown, along, filled

X = symbol("x", axes=[TOKEN, WIDTH])
KERNEL = symbol("kernel", axes=[WIDTH, WORD])
BIAS = symbol("bias", axes=[WORD])


@dataclasses.dataclass(frozen=True)
class Roles:
    """The operands' positions. `sizes` are the numbers of tokens and words, and the width."""

    x: int
    kernel: int
    labels: int
    bias: int | None
    transposed: bool
    sizes: Shape

    @property
    def kernel_axes(self) -> tuple[int, int]:
        return (WORD, WIDTH) if self.transposed else (WIDTH, WORD)

    def array(self, value: Formula, *axes: int) -> Tiled:
        """With a dimension for each of these axes."""
        places = (along(axes.index(a), len(axes) + 1) if a in axes else None for a in range(4))
        return filled(tuple(self.sizes[axis] for axis in axes), value, tuple(places))

    def by_token(self, kind: str, index: int, like: Value) -> Tiled:
        """A scalar, or an array with an element for each token, of which nothing is known."""
        axes = [TOKEN] * (like.size > 1)
        return moves.reshaped(self.array(symbol(kind, index, axes=axes), *axes), like.shape)

    def operand(self, index: int, value: Value) -> Tiled:
        if index == self.x:
            return moves.reshaped(self.array(X, TOKEN, WIDTH), value.shape)
        if index == self.kernel:
            return self.array(KERNEL, *self.kernel_axes)
        if index == self.bias:
            return self.array(BIAS, WORD)
        if index == self.labels:
            labels = filled((value.size,), Index(), (along(0, 2), None, None, along(1, 2)))
            if value.dtype == jnp.uint32:
                labels = apply("convert", labels, dtype=INT32, result=value.dtype)
            return moves.reshaped(labels, value.shape)
        if known := constant_of(value):
            return known
        if value.size in (1, self.sizes[TOKEN]) and value.dtype in (*FLOATS, BOOL, INT32):
            return self.by_token("flag" if value.dtype == BOOL else "given", index, value)
        return filled(value.shape, Unknown("an operand"))


def differentiated(node: Node) -> list[int]:
    """The operands that the rule gives a gradient for. It has none for what it closes over."""
    floats = (i for i, value in enumerate(node.inputs) if jnp.issubdtype(value.dtype, jnp.inexact))
    return [i for i in floats if i >= node.params["num_consts"]]


def guesses(node: Node) -> Iterator[Roles]:
    """Those that fit the shapes, if each result is a scalar or has an element for each token."""
    values = node.inputs
    if not all(isinstance(value.size, int) and value.size for value in (*values, *node.outputs)):
        return
    floats = [i for i in differentiated(node) if values[i].dtype in FLOATS]
    integers = [i for i, value in enumerate(values) if jnp.issubdtype(value.dtype, jnp.integer)]
    for labels, (x, kernel) in itertools.product(integers, itertools.permutations(floats, 2)):
        tokens, rows, matrix = values[labels].size, values[x].shape, values[kernel].shape
        if tokens < 2 or math.prod(rows[:-1]) != tokens or len(matrix) != 2:
            continue
        if any(value.size not in (1, tokens) for value in node.outputs):
            continue
        for transposed in (t for t in (False, True) if matrix[t] == rows[-1]):
            words = matrix[not transposed]
            biases = [i for i in floats if values[i].shape == (words,)]
            # With as many tokens as words, it could be the tokens' weights.
            for bias in (*biases, *[None] * (not biases or words == tokens)):
                yield Roles(x, kernel, labels, bias, transposed, (tokens, words, rows[-1]))
