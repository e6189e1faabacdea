"""The GEMM of two quantized operands."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin import registry
from te_plugin.numerics.scaled_tensor import (
    Flipped,
    Operand,
    ScaledTensor,
    block_values,
    contracted_shape,
    free_shape,
    rule_of,
    tensor_scale,
)
from te_plugin.ops import dimensions
from te_plugin.ops.dimensions import numbered
from te_plugin.ops.dispatch import Device, op
from te_plugin.sharding.plans import SCATTERS
from te_plugin.sharding.wrapper import Layout


def _last_axis_first(x: jax.Array) -> jax.Array:
    return jnp.moveaxis(x, -1, 0)


registry.add_backend("transpose", registry.Backend(registry.REFERENCE, _last_axis_first))


def _unflipped(device: Device, operand: Operand) -> ScaledTensor:
    if not isinstance(operand, Flipped):
        return operand
    tensor = operand.tensor
    scales = _last_axis_first(tensor.scale_inv) if tensor.scale_inv.ndim else tensor.scale_inv
    data = device.run("transpose", tensor.data)
    return dataclasses.replace(tensor, data=data, scale_inv=scales, columnwise=True)


def _ranks(operand: Operand) -> tuple[int, int]:
    """How many axes are free, and how many contracted."""
    if isinstance(operand, Flipped):
        return _ranks(operand.tensor)[::-1]
    return len(free_shape(operand)), len(contracted_shape(operand))


def _layout(_: Any, lhs: Operand, rhs: Operand, bias: Any, addend: Any, **__: Any) -> Layout:
    contracted, sides = numbered("c", _ranks(lhs)[1]), []
    units: dict[str, int] = {}
    rows, cols = numbered("m", _ranks(lhs)[0]), numbered("n", _ranks(rhs)[0])
    for operand, free in ((lhs, rows), (rhs, cols)):
        flipped = isinstance(operand, Flipped)
        parts: Any = (operand.tensor, contracted, free) if flipped else (operand, free, contracted)  # type: ignore[union-attr]
        sides.append((Flipped if flipped else lambda names: names)(dimensions.of_tensor(*parts)))
        units |= dimensions.units_of(*parts)
    # XLA can merge a sum with the slicing after it, unless an addend comes between.
    out = [name + SCATTERS * (addend is not None) for name in rows + cols]
    operands = {"lhs": sides[0], "rhs": sides[1], "bias": " ".join(out[len(rows) :])}
    return Layout(
        operands | {"addend": " ".join(out)}, " ".join(out), True, units, dimensions.STRADDLING
    )


def _local(
    device: Device, lhs: Operand, rhs: Operand, bias: Any, addend: Any, **options: Any
) -> jax.Array:
    """Shards add their products in `sent_dtype`, which is by default the result's."""
    dtype = options["out_dtype"]
    sent = options.pop("sent_dtype", dtype)
    a, b = _unflipped(device, lhs), _unflipped(device, rhs)
    contracted = numbered("c", _ranks(a)[1])
    if not device.axes(contracted):
        return device.run("gemm", a, b, bias, addend, **options)
    dims = numbered("m", _ranks(a)[0]) + numbered("n", _ranks(b)[0])
    share = device.run("gemm", a, b, None, None, **options | {"out_dtype": sent})
    return _finished(device.sum(share, contracted, dims).astype(dtype), bias, addend, dtype)


def _finished(out: jax.Array, bias: Any, addend: Any, dtype: DTypeLike) -> jax.Array:
    if bias is not None:
        out += lax.broadcast_to_rank(bias.astype(dtype).astype(out.dtype), out.ndim)
    return (out if addend is None else out + addend.astype(out.dtype)).astype(dtype)


def _product(
    lhs: ScaledTensor,
    rhs: ScaledTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> jax.Array:
    """Contracts the axes that each operand stores last, then adds `bias` and `addend`.

    Plain JAX always accumulates in full float32, which is what split accumulation approaches.
    """
    del fast_accumulation
    a, b = (
        block_values(x).reshape(x.data.shape) if rule_of(x).blocks else x.data.astype(jnp.float32)
        for x in (lhs, rhs)
    )
    contracted: Any = tuple(tuple(range(len(free_shape(x)), x.data.ndim)) for x in (lhs, rhs))
    # The barrier stops XLA from turning this into an FP8 GEMM of its own choosing.
    a, b = lax.optimization_barrier((a, b))
    # Values that fit bfloat16 fit TF32, so the GPU's default precision loses nothing.
    narrow = all(not rule_of(x).blocks or rule_of(x).fits_bfloat16 for x in (lhs, rhs))
    precision = lax.Precision.DEFAULT if narrow else lax.Precision.HIGHEST
    product = lax.dot_general(a, b, (contracted, ((), ())), precision)
    return _finished(product * (tensor_scale(lhs) * tensor_scale(rhs)), bias, addend, out_dtype)


scaled_matmul = op("gemm", _layout, _local)(_product)


@op("gemms", dimensions.on_every_device)
def scaled_matmuls(
    problems: Sequence[tuple[ScaledTensor, ScaledTensor, jax.Array | None]],
) -> list[jax.Array]:
    """Each (lhs, rhs, bias), in the dtype of lhs. A back end may run them side by side."""
    return [
        _product(lhs, rhs, bias, None, out_dtype=lhs.dtype, fast_accumulation=False)
        for lhs, rhs, bias in problems
    ]


def as_dot_result(y: jax.Array) -> jax.Array:
    """Makes y the result of a dot, so that remat policies such as `dots_saveable` save it.

    It is an outer product with the scalar 1, which XLA removes.
    """
    return lax.dot_general(y, jnp.ones((), y.dtype), (((), ()), ((), ())), lax.Precision.HIGHEST)
