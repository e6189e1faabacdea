"""The one `custom_vjp`, which gives every op and every fused layer its gradient."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, PyTree

from te_plugin.runtime.markers import reverse_only
from te_plugin.runtime.residuals import ResidualPacker
from te_plugin.sharding.meshes import vary, varying_axes


@dataclasses.dataclass(frozen=True, eq=False)
class Differentiable:
    """A function of `inputs` that have gradients, and of `fixed` arrays that have none.

    `forward(inputs, fixed, needs)` gives the outputs and what to save. `needs` is shaped as the
    inputs, and says which are differentiated. It is None in a call that takes no gradient.
    `backward(saved, cotangents)` gives the inputs' gradients. None stands for zeros in both.
    `spare(saved)` is how many more arrays may be saved if more inputs are differentiated.
    """

    forward: Callable[[PyTree, PyTree, PyTree | None], tuple[PyTree, PyTree]]
    backward: Callable[[PyTree, PyTree], PyTree]
    spare: Callable[[PyTree], int] | None = None

    def __call__(self, inputs: PyTree[Array], fixed: PyTree[Array] = None) -> PyTree[Array]:
        # In a shard_map, JAX adds up a gradient over the axes that its input is made to vary along.
        axes = varying_axes(*jax.tree.leaves((inputs, fixed)))
        inputs = jax.tree.map(lambda x: vary(x, axes) if _is_float(x) else x, inputs)
        return _run(self, ResidualPacker(), reverse_only(inputs), fixed)


def _is_float(x: Array) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.numpy.floating)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(op: Differentiable, _: ResidualPacker, inputs: PyTree, fixed: PyTree) -> PyTree:
    return op.forward(inputs, fixed, None)[0]


def _forward(
    op: Differentiable, packer: ResidualPacker, inputs: PyTree, fixed: PyTree
) -> tuple[PyTree, list[Array]]:
    needs = jax.tree.map(lambda x: x.perturbed, inputs)
    inputs, fixed = custom_vjp_primal_tree_values((inputs, fixed))
    outputs, saved = op.forward(inputs, fixed, needs)
    return outputs, packer.pack((inputs, fixed), saved, op.spare(saved) if op.spare else 0)


def _backward(
    op: Differentiable, packer: ResidualPacker, packed: list[Array], cotangents: PyTree
) -> tuple[PyTree, None]:
    given = jax.tree.map(lambda ct: None if isinstance(ct, SymbolicZero) else ct, cotangents)
    return op.backward(packer.unpack(packed), given) if jax.tree.leaves(given) else None, None


_run.defvjp(_forward, _backward, symbolic_zeros=True)
