"""The public cast, of a lone array."""

import dataclasses
import math
from typing import Any

import jax

from te_plugin import resolver
from te_plugin.casts import Cast, Casts
from te_plugin.errors import UsageError, check_choice
from te_plugin.numerics import rounding
from te_plugin.numerics.quantized import Given, Wanted
from te_plugin.numerics.scaled_tensor import ScaledTensor, is_rotated
from te_plugin.numerics.sources import Plain
from te_plugin.ops.casting import Across, cast, ends_with_a_block
from te_plugin.ops.dispatch import float_array
from te_plugin.recipe import Recipe, as_recipe
from te_plugin.sharding import meshes
from te_plugin.sharding.wrapper import Caller


def _rule(recipe: Recipe, operand: str) -> Cast:
    check_choice("operand", operand, Casts._fields)
    if recipe.casts is None or recipe.stateful:
        problem = "keeps its scales by layer" if recipe.stateful else "names no format"
        raise UsageError(
            f"The recipe {recipe.name} {problem}, so it cannot quantize a lone array. "
            "Use Float8CurrentScaling."
        )
    return getattr(recipe.casts, operand)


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
    or "columnwise" gives a ScaledTensor, and "both" that pair, from one read of x. Blocks run
    along each row of a row-wise tensor, and along each column of a column-wise one.
    """
    x, rule = float_array(x, "x"), _rule(as_recipe(recipe), operand)
    check_choice("layout", layout, ["rowwise", "columnwise", "both"])
    if not -x.ndim <= flatten_axis <= x.ndim:
        raise UsageError(
            f"flatten_axis={flatten_axis} is outside the shape {x.shape}. "
            f"Give a number from {-x.ndim} to {x.ndim}."
        )
    rows, cols = x.shape[:flatten_axis], x.shape[flatten_axis:]
    along_rows = layout != "rowwise" or rule.symmetric
    tokens = rows if not along_rows or ends_with_a_block(rows, [rule]) else (math.prod(rows),)
    (done,) = cast(
        resolver.resolve("cast", backend, jax.typeof(x), casts=[rule]).backend,
        Plain(x.reshape(*tokens, math.prod(cols))),
        (Given(key=None if rule.seed is None else rounding.fold(rule.seed)),),
        rule=rule,
        wanted=(Wanted(rowwise=layout != "columnwise", columnwise=layout != "rowwise"),),
        across=Across(meshes.ordered(meshes.splitting_axes(x))),
        caller=Caller((operand,)),
    )

    def in_shape(tensor: ScaledTensor) -> ScaledTensor:
        padded = is_rotated(tensor) and tensor.data.size != x.size
        shape = (
            cols + (tensor.data.shape[-1:] if padded else rows) if tensor.columnwise else x.shape
        )
        data = tensor.data.reshape(shape).astype(rule.dtype)
        return dataclasses.replace(
            tensor, data=data, flatten_axis=len(rows), _rows=rows if padded else None
        )

    tensors = tuple(in_shape(tensor) for tensor in done[:2] if tensor is not None)
    return tensors if layout == "both" else tensors[0]
