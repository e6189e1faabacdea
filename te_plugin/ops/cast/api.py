"""The public cast, of a lone array."""

import dataclasses
import math

import jax
from jaxtyping import Array, Float

from te_plugin.errors import UsageError, check_choice
from te_plugin.ops.arguments import float_array
from te_plugin.ops.cast.op import CAST, cast, ends_with_a_block
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.quant import rounding
from te_plugin.quant.formats import Cast, Casts
from te_plugin.quant.scaled_tensor import ScaledTensor, is_rotated
from te_plugin.quant.sources import Plain
from te_plugin.recipe import Recipe, as_recipe
from te_plugin.runtime.registry import Call
from te_plugin.sharding import meshes
from te_plugin.sharding.wrapper import CallSite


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
    x: Float[Array, "..."],
    recipe: Recipe | str = "Float8CurrentScaling",
    *,
    operand: str = "input",
    flatten_axis: int = -1,
    layout: str = "rowwise",
    backend: str = "auto",
) -> ScaledTensor | tuple[ScaledTensor, ...]:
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
        CAST.choose(backend, Call((jax.typeof(x),), [rule])).backend,
        Plain(x.reshape(*tokens, math.prod(cols))),
        (ScaleInputs(key=None if rule.seed is None else rounding.fold(rule.seed)),),
        rule=rule,
        wanted=(CastRequest(rowwise=layout != "columnwise", columnwise=layout != "rowwise"),),
        axes=meshes.ordered(meshes.splitting_axes(x)),
        shared=True,
        site=CallSite((operand,)),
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

    tensors = tuple(
        in_shape(tensor) for tensor in (done.rowwise, done.columnwise) if tensor is not None
    )
    return tensors if layout == "both" else tensors[0]
