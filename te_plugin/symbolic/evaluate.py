"""Gives an expression its value: in JAX for the rewritten program, and in NumPy for a proof."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from numpy.typing import NDArray

from te_plugin.ir import constants, layouts
from te_plugin.ir.graph import Value
from te_plugin.ir.layouts import Layout
from te_plugin.symbolic.expressions import Expr

_IN_JAX: dict[str, Callable[..., Array]] = {
    "and": lax.bitwise_and,
    "not": lax.bitwise_not,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}


class NoValueError(Exception):
    """A part of the expression was not given, and cannot be computed."""


def in_numpy(expr: Expr, given: Mapping[Expr, NDArray[np.generic]]) -> NDArray[np.generic]:
    """`given` has arrays that broadcast together, for its leaves or for any of its parts."""
    values = dict(given)

    def of(part: Expr) -> NDArray[np.generic]:
        if part not in values:
            if part.op == "number":
                result: NDArray[np.generic] | None = np.asarray(part.detail, part.dtype)
            elif part.op == "custom_jvp":
                body = part.detail[0]
                result = in_numpy(body, dict.fromkeys(body.leaves, of(part.args[0])))
            else:
                operands = list(map(of, part.args))
                result = constants.computed(part.op, operands, part.dtype, part.detail)
            if result is None:
                raise NoValueError(part.op)
            values[part] = result
        return values[part]

    return of(expr)


def in_jax(
    expr: Expr,
    dims: Sequence[Layout],
    arrays: Mapping[Value, Array],
    given: Mapping[Expr, Array] | None = None,
) -> Array:
    """An array with a dimension for each of `dims`, of size 1 where it does not vary.

    `arrays` has those of its leaves. `given` has its symbols and reductions, shaped as the result.
    """
    values = dict(given or {})

    def computed(part: Expr) -> Array:
        if part.op == "number":
            return jnp.full((1,) * len(dims), part.detail, part.dtype)
        if view := part.view:
            return layouts.arranged(arrays[view.value], view.layout, dims)
        if part.op == "index":
            places = jnp.arange(layouts.size_of(part.detail), dtype=part.dtype)
            return layouts.arranged(places, part.detail, dims)
        if part.op not in constants.OPS:
            raise NoValueError(part.op)
        operands = jnp.broadcast_arrays(*map(of, part.args))
        if part.op == "convert_element_type":
            return operands[0].astype(part.dtype)
        if part.op == "integer_pow":
            return lax.integer_pow(operands[0], part.detail)
        return (_IN_JAX.get(part.op) or getattr(lax, part.op))(*operands)

    def of(part: Expr) -> Array:
        if part not in values:
            values[part] = computed(part)
        return values[part]

    return of(expr)
