"""Fits an operand with a scale for each token, beside one with a single scale, to a GEMM."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from te_plugin.ops.matmul.reference import Bias, Product, with_epilogue
from te_plugin.quant.formats import WHOLE, Blocks, Cast
from te_plugin.quant.scaled_tensor import ScaledTensor, free_shape, rule_of, sizes_of


def by_token(*operands: ScaledTensor) -> bool:
    return any(rule_of(x).per_token for x in operands)


def by_vector(x: ScaledTensor) -> ScaledTensor:
    """For cuBLASLt, which takes a scale for each vector only from both operands."""
    if rule_of(x).blocks:
        return x
    rule, scales = Cast(x.data.dtype.name, blocks=Blocks(WHOLE)), x.scale_inv
    return dataclasses.replace(x, scale_inv=jnp.broadcast_to(scales, free_shape(x)), _rule=rule)


def _apart(x: ScaledTensor) -> tuple[ScaledTensor, Array]:
    if not by_token(x):
        return x, jnp.ones(1, jnp.float32)
    return dataclasses.replace(x, scale_inv=jnp.float32(1), _rule=None), x.scale_inv.ravel()


def scaled_afterwards(multiply: Callable[..., Product]) -> Callable[..., Product]:
    """For a GEMM that takes one scale for each tensor. The tokens' scales multiply its result."""

    def run(
        lhs: ScaledTensor,
        rhs: ScaledTensor,
        bias: Bias | None,
        addend: Product | None,
        *,
        out_dtype: DTypeLike,
        **options: PyTree,
    ) -> Product:
        if not by_token(lhs, rhs):
            return multiply(lhs, rhs, bias, addend, out_dtype=out_dtype, **options)
        (lhs, of_rows), (rhs, of_columns) = _apart(lhs), _apart(rhs)
        # The scales are powers of two, so bfloat16 rounds alike without them. Float16 overflows.
        dtype = jnp.dtype(out_dtype if out_dtype == jnp.bfloat16 else jnp.float32)
        y = multiply(lhs, rhs, None, None, out_dtype=dtype, **options)
        matrix = y.astype(jnp.float32).reshape(sizes_of(lhs)[0], sizes_of(rhs)[0])
        scaled = matrix * of_rows[:, None] * of_columns[None]
        return with_epilogue(scaled.reshape(y.shape), bias, addend, out_dtype)

    return run
