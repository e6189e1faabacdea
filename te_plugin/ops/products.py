"""The public GEMMs, which also take operands that are quantized already."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from te_plugin import resolver
from te_plugin.casts import E5M2, WHOLE, Cast
from te_plugin.errors import UsageError
from te_plugin.numerics.scaled_tensor import (
    Operand,
    ScaledTensor,
    is_rotated,
    rotate_axes,
    rule_of,
    stored_matrix,
)
from te_plugin.ops.contraction import Contraction, Dims, Side, checked_contraction
from te_plugin.ops.dispatch import float_array
from te_plugin.ops.linear import check_bias, dense, gemm_backend
from te_plugin.ops.matmul import scaled_matmul, scaled_matmuls
from te_plugin.ops.quantizing import quantize
from te_plugin.recipe import Recipe, as_recipe
from te_plugin.registry import REFERENCE
from te_plugin.sharding import meshes


def _scaling_of(rule: Cast) -> str:
    """In words. Operands go together if this is the same."""
    if not rule.blocks:
        return "one scale"
    if rule.blocks.length == WHOLE:
        return "a scale for each vector"
    return f"{rule.blocks.scale_dtype} scales for blocks of {rule.blocks.length}"


def _check_one_recipe(kinds: Sequence[str]) -> None:
    if len(distinct := list(dict.fromkeys(kinds))) > 1:
        raise UsageError(
            f"The operands are from mixed recipes: {'; '.join(distinct)}. Quantize all with one."
        )


def _check_pair(a: ScaledTensor, b: ScaledTensor) -> None:
    rules = rule_of(a), rule_of(b)
    _check_one_recipe(list(map(_scaling_of, rules)))
    if all(rule.dtype == E5M2 for rule in rules):
        raise UsageError("No GEMM takes E5M2 by E5M2. Quantize one operand as an input or kernel.")
    if all(r.blocks and r.blocks.square and not r.blocks.two_level for r in rules):
        raise UsageError("No GEMM takes tiles by tiles. Quantize one operand as an input or grad.")
    if is_rotated(a) != is_rotated(b):
        raise UsageError(
            "Only one operand has the Hadamard transform, which a column-wise input or grad gets. "
            "Pair it with another such, or quantize it with disable_rht=True."
        )


def _as_matrix(x: jax.Array, side: Side) -> jax.Array:
    x = jnp.transpose(x, side.free + side.contracted)
    return x.reshape(*side.sizes(side.free), math.prod(side.sizes(side.contracted)))


def _contracted_last(tensor: ScaledTensor, side: Side, role: str) -> ScaledTensor:
    """The same bytes as a row-wise tensor of [free..., K]. XLA drops the moves that cancel."""
    rule, split = rule_of(tensor), tensor.flatten_axis
    if not rule.blocks:
        data = tensor.data
        data = rotate_axes(data, data.ndim - split) if tensor.columnwise else data
        return ScaledTensor(_as_matrix(data, side), tensor.scale_inv, tensor.dtype, len(side.free))

    axes = tuple(range(split)), tuple(range(split, len(tensor.shape)))
    along, across = axes[not tensor.columnwise], axes[tensor.columnwise]
    data = stored_matrix(tensor).astype(rule.storage)
    scales = tensor.scale_inv.reshape(
        -(-data.shape[0] // rule.blocks.width), -1 if data.size else 0
    )
    if side.contracted == across and rule.symmetric:
        data, scales = data.T, scales.T
    elif side.contracted != along:
        raise UsageError(
            f"The blocks of {role} run along the wrong axis: they follow the axes {along}, and "
            f"{side.contracted} are contracted. Quantize it with the layout and flatten_axis that "
            "put the contracted axes last: rowwise for trailing axes, columnwise for leading ones."
        )
    changes: dict[str, Any] = {"flatten_axis": 1, "columnwise": False, "_rows": None}
    return dataclasses.replace(tensor, data=data, scale_inv=scales, **changes)


def gemm(
    lhs: jax.Array | ScaledTensor,
    rhs: jax.Array | ScaledTensor,
    contracting_dims: Dims = ((1,), (0,)),
    recipe: Recipe | str | None = None,
    *,
    backend: str = "auto",
) -> jax.Array:
    """Contracts two arrays or ScaledTensors. The result has the dtype of lhs.

    The recipe quantizes an array, lhs as an input and rhs as a kernel, and sets the accumulation.
    Two arrays and no recipe give the plain product.
    """
    given: list[Any] = [lhs, rhs]
    if not any(isinstance(x, ScaledTensor) for x in given):
        return dense(given[0], given[1], None, contracting_dims, recipe or "none", backend=backend)
    view = checked_contraction(jnp.shape(given[0]), jnp.shape(given[1]), contracting_dims)
    sides, chosen = [view.input, view.kernel], as_recipe(recipe or "none")
    for i, role in enumerate(("input", "kernel")):
        if isinstance(given[i], ScaledTensor):
            continue
        if recipe is None:
            raise UsageError(
                "One operand is quantized and the other is not. Pass recipe= to quantize it."
            )
        matrix = _as_matrix(float_array(given[i], ("lhs", "rhs")[i]), sides[i])
        given[i] = quantize(matrix, chosen, operand=role, backend=backend)
        sides[i] = Side(matrix.shape, (matrix.ndim - 1,))
    _check_pair(*given)
    _check_one_recipe([_scaling_of(rule) for rule in (rule_of(given[0]), *(chosen.casts or ()))])
    a, b = map(_contracted_last, given, sides, ("lhs", "rhs"))
    name = chosen.name if recipe else None
    return scaled_matmul(
        gemm_backend(name, [rule_of(a), rule_of(b)], backend, a.data, b.data),
        a,
        b,
        None,
        None,
        out_dtype=a.dtype,
        fast_accumulation=chosen.fast_accumulation.fprop,
    ).reshape(view.tokens + view.features)


def _side_by_side(
    backend: str, views: Sequence[Contraction], problems: Sequence[Any]
) -> list[jax.Array]:
    if backend in ("cuda", REFERENCE) and not meshes.spans_devices(problems):
        products = scaled_matmuls(backend, tuple(problems))
    else:
        products = [
            scaled_matmul(backend, a, b, bias, None, out_dtype=a.dtype, fast_accumulation=False)
            for a, b, bias in problems
        ]
    return [y.reshape(v.tokens + v.features) for y, v in zip(products, views, strict=True)]


def _flat(bias: jax.Array | None, operand: ScaledTensor) -> jax.Array | None:
    return None if bias is None else jnp.reshape(bias, operand.data.shape[:-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _plain_products(backend: str, views: Any, arrays: Any) -> list[jax.Array]:
    def operand(x: jax.Array, side: Side) -> ScaledTensor:
        return ScaledTensor(_as_matrix(x, side), jnp.ones((), jnp.float32), x.dtype, len(side.free))

    problems = []
    for view, (lhs, rhs, bias) in zip(views, arrays, strict=True):
        a, b = operand(lhs, view.input), operand(rhs.astype(lhs.dtype), view.kernel)
        problems.append((a, b, _flat(bias, b)))
    return _side_by_side(backend, views, problems)


def _one_by_one(views: Any, arrays: Any) -> list[jax.Array]:
    return [
        dense(lhs, rhs, bias, (view.input.contracted, view.kernel.contracted), "none")
        for view, (lhs, rhs, bias) in zip(views, arrays, strict=True)
    ]


@_plain_products.defjvp
def _plain_tangents(backend: str, views: Any, primals: Any, tangents: Any) -> Any:
    linear = jax.jvp(functools.partial(_one_by_one, views), primals, tangents)[1]
    return _plain_products(backend, views, *primals), linear


def grouped_gemm(
    lhs_list: Sequence[jax.Array | ScaledTensor],
    rhs_list: Sequence[jax.Array | ScaledTensor],
    contracting_dims_list: Sequence[Dims],
    bias_list: Sequence[jax.Array | None] | None = None,
    *,
    backend: str = "auto",
) -> list[jax.Array]:
    """`gemm` of each pair, plus its bias. On a GPU they run side by side.

    The shapes may differ. The operands are all arrays, or all ScaledTensors of one recipe.
    """
    lists: dict[str, Sequence[Any]] = {
        "lhs_list": lhs_list,
        "rhs_list": rhs_list,
        "contracting_dims_list": contracting_dims_list,
    }
    lists |= {} if bias_list is None else {"bias_list": bias_list}
    if len({len(items) for items in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(items)}" for name, items in lists.items())
        raise UsageError(f"The lists differ in length: {lengths}. Give each one entry for a pair.")
    operands: list[Any] = [*lhs_list, *rhs_list]
    _check_one_recipe(
        [
            _scaling_of(rule_of(x)) if isinstance(x, ScaledTensor) else "not quantized"
            for x in operands
        ]
    )
    given: list[Any] = list(
        zip(lhs_list, rhs_list, bias_list or [None] * len(lhs_list), strict=True)
    )
    views = tuple(
        checked_contraction(jnp.shape(lhs), jnp.shape(rhs), dims)
        for (lhs, rhs, _), dims in zip(given, contracting_dims_list, strict=True)
    )
    for view, (_, _, bias) in zip(views, given, strict=True):
        check_bias(bias, view.features)

    if not given or not isinstance(operands[0], ScaledTensor):
        arrays = [(float_array(a, "lhs"), float_array(b, "rhs"), bias) for a, b, bias in given]
        chosen = resolver.resolve("gemms", backend, *(jax.typeof(three[0]) for three in arrays))
        if chosen.backend == REFERENCE or not arrays:
            return _one_by_one(views, arrays)
        return _plain_products(chosen.backend, views, arrays)

    problems: list[tuple[Operand, Operand, Any]] = []
    for view, (lhs, rhs, bias) in zip(views, given, strict=True):
        _check_pair(lhs, rhs)
        a, b = map(_contracted_last, (lhs, rhs), (view.input, view.kernel), ("lhs", "rhs"))
        problems.append((a, b, _flat(bias, b)))
    rules, data = list(map(rule_of, operands)), [x.data for x in operands]
    return _side_by_side(gemm_backend(None, rules, backend, *data), views, problems)
