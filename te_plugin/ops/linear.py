"""The public matmuls: `dense`, with gradients, and `gemm`, which also takes quantized operands."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_plugin import resolver
from te_plugin.errors import UsageError
from te_plugin.numerics.scaled_tensor import ScaledTensor, rotate_axes
from te_plugin.ops.casting import quantize
from te_plugin.ops.chain import Chain, Operands
from te_plugin.ops.contraction import Contraction, Side
from te_plugin.ops.delayed import Place
from te_plugin.ops.dispatch import float_array
from te_plugin.ops.matmul import scaled_matmul
from te_plugin.ops.stage import Projection, Stage, Weights
from te_plugin.recipe import Recipe, as_recipe, auto

Dims = tuple[Sequence[int], Sequence[int]]


def _contraction(lhs: tuple[int, ...], rhs: tuple[int, ...], dims: Dims) -> Contraction:
    sides = []
    for shape, axes in zip((lhs, rhs), dims, strict=True):
        rank = len(shape)
        if not all(-rank <= a < rank for a in axes) or len({a % rank for a in axes}) != len(axes):
            raise UsageError(
                f"Cannot contract the axes {tuple(axes)} of the shape {shape}. "
                f"Give distinct axes from {-rank} to {rank - 1}."
            )
        sides.append(Side(shape, tuple(a % rank for a in axes)))
    left, right = (side.sizes(side.contracted) for side in sides)
    if left != right:
        raise UsageError(
            f"The contracted sizes differ: {left} of {lhs}, and {right} of {rhs}. "
            "Check contracting_dims."
        )
    return Contraction.of(*sides)


def _backend(recipe: Recipe, wanted: str, *arrays: jax.Array) -> str:
    choice = resolver.resolve("gemm", wanted, *map(jax.typeof, arrays), requires=recipe.requires)
    resolver.report_emulation(recipe.name, choice, "warn")
    return choice.backend


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    contracting_dims: Dims = ((-1,), (0,)),
    recipe: Recipe | str = "Float8CurrentScaling",
    *,
    name: str | None = None,
    backend: str = "auto",
) -> jax.Array:
    """x by kernel, plus bias, in the dtype of x. All three training GEMMs follow the recipe.

    Under delayed scaling, `name` is the path that this layer's scales are kept under.
    """
    x, kernel, recipe = float_array(x, "x"), float_array(kernel, "kernel"), as_recipe(recipe)
    view = _contraction(x.shape, kernel.shape, contracting_dims)
    if bias is not None and jnp.shape(bias) != view.features:
        raise UsageError(f"bias has shape {jnp.shape(bias)}. Pass one of shape {view.features}.")
    if isinstance(recipe, auto):
        raise UsageError("auto chooses by looking at a whole model. Name a recipe, or use te.swap.")
    if recipe.casts is None:
        dims = (view.input.contracted, view.kernel.contracted), ((), ())
        y = lax.dot_general(x, kernel.astype(x.dtype), dims)
        return y if bias is None else y + lax.broadcast_to_rank(jnp.asarray(bias, y.dtype), y.ndim)
    if recipe.stateful and name is None:
        raise UsageError(f"{recipe.name} keeps its scales by layer. Pass this one's as name=.")

    projection = Projection(Place(None, name or ""), x.dtype, kernel.dtype, view.transposed)
    stage = Stage((projection,), recipe, _backend(recipe, backend, x, kernel), x.dtype)
    vector = None if bias is None else jnp.ravel(bias)

    def project(x: jax.Array, kernel: jax.Array) -> jax.Array:
        operands = Operands((x,), ((Weights(kernel, vector),),))
        return Chain((None,), (stage,))(operands).projected[0][0]

    return view.apply(project, x, kernel)


def _contracted_last(tensor: ScaledTensor, side: Side) -> ScaledTensor:
    """The same bytes as a row-wise tensor of [free..., K]. XLA drops the moves that cancel."""
    data = tensor.data
    if tensor.columnwise:
        data = rotate_axes(data, data.ndim - tensor.flatten_axis)
    data = jnp.transpose(data, side.free + side.contracted)
    data = data.reshape(*side.sizes(side.free), math.prod(side.sizes(side.contracted)))
    return ScaledTensor(data, tensor.scale_inv, tensor.dtype, len(side.free))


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
    operands: list[Any] = [lhs, rhs]
    if not any(isinstance(x, ScaledTensor) for x in operands):
        return dense(
            operands[0], operands[1], None, contracting_dims, recipe or "none", backend=backend
        )
    for i, role in enumerate(("input", "kernel")):
        if not isinstance(operands[i], ScaledTensor):
            if recipe is None:
                raise UsageError(
                    "One operand is quantized and the other is not. Pass recipe= to quantize it."
                )
            operands[i] = quantize(operands[i], recipe, operand=role, backend=backend)
    a, b = operands
    if a.data.dtype == b.data.dtype == jnp.float8_e5m2:
        raise UsageError("No GEMM takes E5M2 by E5M2. Quantize one operand as an input or kernel.")
    view = _contraction(a.shape, b.shape, contracting_dims)
    chosen = as_recipe(recipe or "Float8CurrentScaling")
    return scaled_matmul(
        _backend(chosen, backend, a.data, b.data),
        _contracted_last(a, view.input),
        _contracted_last(b, view.kernel),
        None,
        None,
        out_dtype=a.dtype,
        fast_accumulation=recipe is not None and chosen.fast_accumulation.fprop,
    )
