"""Checks the operands that a caller has quantized already, and lays them out for a GEMM."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.errors import UsageError
from te_plugin.ops.matmul.contraction import Side
from te_plugin.quant.formats import WHOLE, Cast
from te_plugin.quant.scaled_tensor import (
    LazyTranspose,
    Operand,
    ScaledTensor,
    is_rotated,
    rotate_axes,
    rule_of,
    stored_matrix,
)
from te_plugin.recipe import Recipe


def scaling_of(rule: Cast) -> str:
    """In words. Operands go together if this is the same."""
    if not rule.blocks or rule.per_token:
        return "one scale"
    if rule.blocks.length == WHOLE:
        return "a scale for each vector"
    return f"{rule.blocks.scale_dtype} scales for blocks of {rule.blocks.length}"


def check_one_recipe(kinds: Sequence[str]) -> None:
    if len(distinct := list(dict.fromkeys(kinds))) > 1:
        raise UsageError(
            f"The operands are from mixed recipes: {'; '.join(distinct)}. Quantize all with one."
        )


def as_matrix(x: Array, side: Side) -> Array:
    x = jnp.transpose(x, side.free + side.contracted)
    return x.reshape(*side.sizes(side.free), math.prod(side.sizes(side.contracted)))


def contracted_last(tensor: ScaledTensor, side: Side, role: str) -> ScaledTensor:
    """The same bytes as a row-wise tensor of [free..., K]. XLA drops the moves that cancel."""
    rule, split = rule_of(tensor), tensor.flatten_axis
    if not rule.blocks:
        data = tensor.data
        data = rotate_axes(data, data.ndim - split) if tensor.columnwise else data
        return ScaledTensor(as_matrix(data, side), tensor.scale_inv, tensor.dtype, len(side.free))

    axes = tuple(range(split)), tuple(range(split, len(tensor.shape)))
    along, across = axes[not tensor.columnwise], axes[tensor.columnwise]
    data = stored_matrix(tensor).astype(rule.storage)
    along_depth = -(-data.shape[1] // rule.blocks.length) if rule.blocks.length else 1
    scales = tensor.scale_inv.reshape(-(-data.shape[0] // rule.blocks.width), along_depth)
    if side.contracted == across and rule.symmetric:
        data, scales = data.T, scales.T
    elif side.contracted != along:
        raise UsageError(
            f"The blocks of {role} run along the wrong axis: they follow the axes {along}, and "
            f"{side.contracted} are contracted. Quantize it with the layout and flatten_axis that "
            "put the contracted axes last: rowwise for trailing axes, columnwise for leading ones."
        )
    return dataclasses.replace(
        tensor, data=data, scale_inv=scales, flatten_axis=1, columnwise=False, _rows=None
    )


def as_kernel(tensor: ScaledTensor, side: Side, recipe: Recipe) -> Operand:
    """As the forward GEMM of that recipe takes it."""
    assert recipe.casts is not None
    own, wanted = rule_of(tensor), recipe.casts.kernel
    if (own.dtype, own.blocks) != (wanted.dtype, wanted.blocks) or is_rotated(tensor):
        raise UsageError(
            f"The kernel is not quantized as {recipe.name} quantizes one. Make it with "
            'te.ops.quantize(kernel, recipe, operand="kernel"), and the same recipe.'
        )
    if own.blocks:
        return contracted_last(tensor, side, "kernel")
    # Its bytes are transposed only for the GEMM that needs them so.
    lazy = not tensor.columnwise and side.is_stored_as(side.contracted, side.free)
    side = Side(side.shape, side.free) if lazy else side
    last = contracted_last(tensor, side, "kernel")
    matrix = dataclasses.replace(last, data=stored_matrix(last), flatten_axis=1)
    return LazyTranspose(matrix) if lazy else matrix
