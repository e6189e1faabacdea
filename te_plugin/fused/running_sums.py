"""Marks a weight's gradient as one that its GEMM could add to a running total."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.fused.pending import PendingProduct
from te_plugin.ops.matmul.op import scaled_matmul
from te_plugin.quant.scaled_tensor import LazyTranspose, Operand, rule_of
from te_plugin.runtime.markers import summable


def _has_one_scale(operand: Operand) -> bool:
    tensor = operand.tensor if isinstance(operand, LazyTranspose) else operand
    return (
        not rule_of(tensor).blocks and tensor.data.dtype.itemsize == 1 and not tensor.scale_inv.ndim
    )


def _times(operand: Operand, factor: float) -> Operand:
    if isinstance(operand, LazyTranspose):
        return LazyTranspose(_times(operand.tensor, factor))  # type: ignore[arg-type]
    return dataclasses.replace(operand, scale_inv=operand.scale_inv * factor)


def offered_for_sums(product: PendingProduct) -> PendingProduct:
    """Only in float32: a narrower product is rounded before the program adds it."""
    if product.dtype != jnp.float32:
        return product
    # The program keeps `onto`, which must therefore hold no tracer.
    backend, fast, site = product.backend, product.fast, product.site

    def onto(total: Array, factor: float, lhs: Operand, rhs: Operand) -> Array:
        if factor != 1 and _has_one_scale(rhs):
            rhs = _times(rhs, factor)
        elif factor != 1:
            lhs = _times(lhs, factor)
        return scaled_matmul(
            *(backend, lhs, rhs, None, total),
            out_dtype=jnp.float32,
            fast_accumulation=fast,
            site=site,
            in_place=True,
        )

    def marked(y: Array) -> Array:
        operands = product.lhs, product.rhs
        return product.finish(summable(y, onto, operands, any(map(_has_one_scale, operands))))

    return dataclasses.replace(product, finish=marked)
