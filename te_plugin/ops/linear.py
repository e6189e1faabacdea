"""The public projection, `dense`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_plugin import resolver
from te_plugin.casts import Cast
from te_plugin.errors import UsageError
from te_plugin.ops.caster import Caster
from te_plugin.ops.chain import Chain, Operands
from te_plugin.ops.contraction import Contraction, Dims, checked_contraction
from te_plugin.ops.delayed import Place
from te_plugin.ops.dispatch import float_array
from te_plugin.ops.stage import Projection, Stage, Weights
from te_plugin.recipe import Recipe, as_recipe, auto
from te_plugin.sharding import meshes


def gemm_backend(
    recipe: str | None, casts: Sequence[Cast], wanted: str, *arrays: jax.Array, op: str = "gemm"
) -> str:
    choice = resolver.resolve(op, wanted, *map(jax.typeof, arrays), casts=casts)
    if casts:
        resolver.report_emulation(recipe or "The GEMM", choice, "warn")
    return choice.backend


def check_bias(bias: Any, shape: tuple[int, ...]) -> None:
    if bias is not None and jnp.shape(bias) != shape:
        raise UsageError(f"bias has shape {jnp.shape(bias)}. Pass one of shape {shape}.")


def recipe_for_op(recipe: Recipe | str, name: str | None) -> Recipe:
    chosen = as_recipe(recipe)
    if isinstance(chosen, auto):
        raise UsageError("auto chooses by looking at a whole model. Name a recipe, or use te.swap.")
    if chosen.stateful and name is None:
        raise UsageError(f"{chosen.name} keeps its scales by layer. Pass this one's as name=.")
    return chosen


def _output_spec(view: Contraction, x: jax.Array, kernel: jax.Array) -> Any:
    """That of x for the tokens, and the kernel's for the features where the tokens allow."""
    of_x, of_kernel = (meshes.axes_by_dim(jax.typeof(a).sharding.spec, a.ndim) for a in (x, kernel))
    tokens = [of_x[axis] for axis in view.input.free]
    taken = {axis for axes in tokens for axis in axes}
    features = [tuple(a for a in of_kernel[axis] if a not in taken) for axis in view.kernel.free]
    return meshes.as_spec(tokens + features)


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
    x, kernel = float_array(x, "x"), float_array(kernel, "kernel")
    view = checked_contraction(x.shape, kernel.shape, contracting_dims)
    check_bias(bias, view.features)
    recipe = recipe_for_op(recipe, name)

    def plain(x: jax.Array, kernel: jax.Array, bias: Any) -> jax.Array:
        dims = (view.input.contracted, view.kernel.contracted), ((), ())
        y = lax.dot_general(x, kernel.astype(x.dtype), dims)
        return y if bias is None else y + lax.broadcast_to_rank(jnp.asarray(bias, y.dtype), y.ndim)

    def quantized(x: jax.Array, kernel: jax.Array, bias: Any) -> jax.Array:
        projection = Projection(Place(None, name or ""), x.dtype, kernel.dtype, view.transposed)
        chosen = gemm_backend(recipe.name, recipe.casts or (), backend, x, kernel)
        chain = Chain((None,), (Stage((projection,), Caster(recipe, chosen), x.dtype),))
        vector = None if bias is None else jnp.ravel(bias)

        def project(x: jax.Array, kernel: jax.Array) -> jax.Array:
            return chain(Operands((x,), ((Weights(kernel, vector),),))).projected[0][0]

        return view.apply(project, x, kernel)

    run = quantized if recipe.casts else plain
    return meshes.with_auto_axes(run, (x, kernel, bias), lambda: _output_spec(view, x, kernel))
