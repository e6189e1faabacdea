"""The cast: one pass over a source gives both FP8 layouts, the amax and the column sums."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from te_plugin import resolver
from te_plugin.errors import UsageError, check_choice
from te_plugin.numerics import scaling
from te_plugin.numerics.scaled_tensor import Quantized, ScaledTensor, Wanted
from te_plugin.numerics.sources import Plain, Source
from te_plugin.ops.dispatch import float_array, op
from te_plugin.recipe import Cast, Casts, Recipe, as_recipe


@op("cast")
def cast(
    source: Source, scales: tuple[jax.Array | None, ...], *, rule: Cast, wanted: tuple[Wanted, ...]
) -> tuple[Quantized, ...]:
    """Casts each of the source's values. A stored scale is used unless it is None or zero."""

    def one(x: jax.Array, stored: jax.Array | None, want: Wanted) -> Quantized:
        amax = scaling.amax(x)
        scale = scaling.current_scale(amax, rule)
        if stored is not None:
            scale = jnp.where(stored == 0, scale, stored)
        data = scaling.encode(x, scale, rule.dtype)
        return Quantized(
            data if want.rowwise else None,
            jnp.moveaxis(data, -1, 0) if want.columnwise else None,
            scaling.divide(1.0, scale),
            None if stored is None else amax,
            jnp.sum(x, tuple(range(x.ndim - 1)), jnp.float32) if want.column_sum else None,
        )

    return tuple(map(one, source.values(), scales, wanted))


def stateless_casts(recipe: Recipe) -> Casts:
    if recipe.casts is None or recipe.stateful:
        problem = "keeps its scales by layer" if recipe.stateful else "names no format"
        raise UsageError(
            f"The recipe {recipe.name} {problem}, so it cannot quantize a lone array. "
            "Use Float8CurrentScaling."
        )
    return recipe.casts


def quantize(
    x: jax.Array,
    recipe: Recipe | str = "Float8CurrentScaling",
    *,
    operand: str = "input",
    flatten_axis: int = -1,
    layout: str = "rowwise",
    backend: str = "auto",
) -> Any:
    """Casts x as the recipe casts an "input", a "kernel" or a "grad".

    The axes before `flatten_axis` are the rows, and the rest the columns. The `layout` "rowwise"
    or "columnwise" gives a ScaledTensor, and "both" that pair, from one read of x.
    """
    x = float_array(x, "x")
    check_choice("operand", operand, Casts._fields)
    check_choice("layout", layout, ["rowwise", "columnwise", "both"])
    if not -x.ndim <= flatten_axis <= x.ndim:
        raise UsageError(
            f"flatten_axis={flatten_axis} is outside the shape {x.shape}. "
            f"Give a number from {-x.ndim} to {x.ndim}."
        )
    rule = getattr(stateless_casts(as_recipe(recipe)), operand)
    rows, cols = x.shape[:flatten_axis], x.shape[flatten_axis:]
    (done,) = cast(
        resolver.resolve("cast", backend, jax.typeof(x)).backend,
        Plain(x.reshape(*rows, math.prod(cols))),
        (None,),
        rule=rule,
        wanted=(Wanted(rowwise=layout != "columnwise", columnwise=layout != "rowwise"),),
    )
    layouts = [(done.rowwise, rows + cols, False), (done.columnwise, cols + rows, True)]
    tensors = tuple(
        ScaledTensor(data.reshape(shape), done.scale_inv, x.dtype, len(rows), columnwise)
        for data, shape, columnwise in layouts
        if data is not None
    )
    return tensors if layout == "both" else tensors[0]
