"""GEMMs on cuBLASLt. Block scales that the GPU cannot apply are multiplied in, as bfloat16."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_plugin import probes
from te_plugin.casts import E2M1, E4M3, Cast
from te_plugin.kernels import ffi, scale_modes
from te_plugin.kernels.cast import unknown_cast
from te_plugin.numerics.scaled_tensor import (
    ScaledTensor,
    block_values,
    free_shape,
    rule_of,
    stored_matrix,
    tensor_scale,
)

_ALIGNMENT = 16
_BLOCKED_DEPTH = 128
_MAX_LANES = 4


def _workspace(lanes: int) -> jax.ShapeDtypeStruct:
    """The sizes that cuBLAS recommends."""
    hopper_or_later = max(probes.capabilities().compute_capabilities, default=()) >= (9, 0)
    return ffi.result((lanes, (32 if hopper_or_later else 4) * 2**20), jnp.uint8)


class _Problem:
    """One GEMM as the handler takes it."""

    def __init__(
        self, lhs: ScaledTensor, rhs: ScaledTensor, bias: Any, addend: Any, dtype: DTypeLike
    ) -> None:
        self._shape, self._dtype = (free_shape(lhs), free_shape(rhs)), dtype
        rules = [rule_of(lhs), rule_of(rhs)]
        self._decoded = bool(rules[0].blocks and scale_modes.lacking(casts=rules))
        self.modes = [0, 0] if self._decoded else list(map(scale_modes.code_of, rules))
        (a, a_scale), (b, b_scale) = (
            self._side(lhs, 4 if any(self.modes) else 1),
            self._side(rhs, _ALIGNMENT),
        )
        # bfloat16 operands cannot give float16, and the epilogue takes only a 16-bit bias.
        written = jnp.float32 if self._decoded and dtype == jnp.float16 else dtype
        self._late_bias = bias if written == jnp.float32 else None
        if bias is not None:
            bias = (
                None
                if written == jnp.float32
                else ffi.as_matrix(bias.astype(dtype), 0, (1, _ALIGNMENT))
            )
        if addend is not None:
            addend = ffi.as_matrix(
                addend.astype(written), len(self._shape[0]), (a.shape[0], _ALIGNMENT)
            )
        coefficients = None
        if lhs.global_scale_inv is not None:
            alpha, beta = tensor_scale(lhs) * tensor_scale(rhs), float(addend is not None)
            coefficients = jnp.where(jnp.arange(8) < 4, alpha, beta).astype(jnp.float32)
        self.operands = [a, b, a_scale, b_scale, bias, addend, coefficients]
        self.result = ffi.result((a.shape[0], b.shape[0]), written)

    def _side(self, tensor: ScaledTensor, row_multiple: int) -> tuple[jax.Array, Any]:
        rule, matrix = rule_of(tensor), stored_matrix(tensor)
        if self._decoded:
            matrix = block_values(tensor).astype(jnp.bfloat16)
        if self._decoded or not rule.blocks:
            padded = ffi.as_matrix(matrix, 1, (row_multiple, _ALIGNMENT))
            return padded, tensor.scale_inv if matrix.dtype.itemsize == 1 else None
        depth = _BLOCKED_DEPTH if rule.blocks.length else _ALIGNMENT
        padded = ffi.as_matrix(matrix, 1, (row_multiple, depth))
        scales = scale_modes.laid_out(tensor.scale_inv, rule.blocks, len(matrix), padded.shape)
        return scale_modes.packed_e2m1(padded) if rule.dtype == E2M1 else padded, scales

    def finished(self, out: jax.Array) -> jax.Array:
        rows, cols = self._shape
        out = out[: math.prod(rows), : math.prod(cols)]
        if self._late_bias is not None:
            out += self._late_bias.astype(self._dtype).reshape(1, -1)
        return out.reshape(*rows, *cols).astype(self._dtype)


def _run(target: str, problems: Sequence[_Problem], fast_accumulation: bool) -> list[jax.Array]:
    outputs = ffi.call(
        target,
        [operand for problem in problems for operand in problem.operands],
        [*(problem.result for problem in problems), _workspace(min(len(problems), _MAX_LANES))],
        scale_modes=np.array([mode for problem in problems for mode in problem.modes], np.int32),
        fast_accumulation=fast_accumulation,
    )
    return list(map(_Problem.finished, problems, outputs))


def _declines(*_: Any, casts: Sequence[Cast] = (Cast(E4M3),)) -> str | None:
    decodable = all(rule.fits_bfloat16 for rule in casts)
    return unknown_cast(casts=casts) or (None if decodable else scale_modes.lacking(casts=casts))


@ffi.kernel("gemm", _declines, scale_modes.lacking, cublaslt=(13, 0))
def gemm(
    lhs: ScaledTensor,
    rhs: ScaledTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> jax.Array:
    # cuBLASLt has no fast accumulation under block scales.
    fast = fast_accumulation and rule_of(lhs).block_length == 1
    return _run("te_gemm", [_Problem(lhs, rhs, bias, addend, out_dtype)], fast)[0]


def _not_16_bit(*arrays: Any) -> str | None:
    return (
        "it takes bfloat16 and float16, not float32"
        if any(x.dtype == jnp.float32 for x in arrays)
        else None
    )


@ffi.kernel("gemms", _not_16_bit, cublaslt=(13, 0))
def gemms(problems: Sequence[tuple[ScaledTensor, ScaledTensor, Any]]) -> list[jax.Array]:
    prepared = [_Problem(lhs, rhs, bias, None, lhs.dtype) for lhs, rhs, bias in problems]
    return _run("te_concurrent_gemms", prepared, False)
