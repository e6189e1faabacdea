"""CUTLASS's grouped GEMM, and the transpose that its FP8 operands need."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_plugin import resolver
from te_plugin.casts import Cast
from te_plugin.kernels import ffi, scale_modes
from te_plugin.kernels.cast import unknown_cast

# In the order of the enum GroupedKind in csrc/hopper/grouped_gemm.h.
_KINDS = ("fprop", "dgrad", "wgrad")
_TILE = 128
_ALIGNMENT = 16
# For a tensor map of each operand on each multiprocessor, and for the description of each group.
_WORKSPACE_BYTES, _BYTES_PER_GROUP = 2**20, 64


def _transposed(matrix: jax.Array, pitch: int, groups: Sequence[Any] = (None,) * 3) -> jax.Array:
    result = ffi.result((matrix.shape[1], pitch), matrix.dtype)
    return ffi.call("te_transpose", [matrix, *groups], [result])[0]


@ffi.kernel("transpose")
def transpose(x: jax.Array) -> jax.Array:
    *tokens, width = x.shape
    rows = math.prod(tokens)
    matrix = _transposed(ffi.as_matrix(x, len(tokens), (1, 8)), ffi.round_up(rows, _ALIGNMENT))
    return matrix[:width, :rows].reshape(width, *tokens)


def _declines(*arrays: Any, casts: Sequence[Cast] = ()) -> str | None:
    if arrays and arrays[0].dtype != jnp.bfloat16:
        return f"the grouped GEMM computes in bfloat16, not {arrays[0].dtype}; cast its input"
    if any(rule.blocks and not rule.fits_bfloat16 for rule in casts):
        return "the grouped GEMM takes only block scales that are powers of two"
    return scale_modes.HOPPER.unmet(resolver.machine()) or unknown_cast(casts=casts)


def _emulates(*_: Any, casts: Sequence[Cast] = ()) -> str | None:
    blocked = any(rule.blocks for rule in casts)
    return (
        "the FP8 grouped GEMM has one scale for each tensor; a rule can give experts such a recipe"
        if blocked
        else None
    )


@ffi.kernel("grouped_gemm", _declines, _emulates)
def grouped_gemm(
    lhs: jax.Array,
    rhs: jax.Array,
    starts: jax.Array,
    ends: jax.Array,
    scale: jax.Array,
    *,
    which: str,
    turned: bool,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> jax.Array:
    rows, groups = lhs.shape[0], starts.size
    sizes = (lhs.shape[1], rhs.shape[1]) if which == "wgrad" else rhs.shape[1:]
    sizes = rhs.shape[::-2] if turned else sizes
    k, n = (ffi.round_up(size, _ALIGNMENT) for size in sizes)
    lhs = ffi.as_matrix(lhs, 1, (1, _ALIGNMENT))
    if which == "wgrad":
        rhs = ffi.as_matrix(rhs, 1, (1, _ALIGNMENT))
    elif (k, n) != sizes:
        padding = [(0, 0), (0, k - sizes[0]), (0, n - sizes[1])]
        rhs = jnp.pad(rhs, [padding[2], *padding[:2]] if turned else padding)
    shapes = {"fprop": (rows, n), "dgrad": (rows, k), "wgrad": (groups, k, n)}

    # FP8 tensor cores contract only the last axis, and each group must start at an aligned address.
    if lhs.dtype.itemsize == 1 and which == "fprop" and not turned:
        rhs = _transposed(rhs.reshape(groups * k, n), groups * k)
    elif lhs.dtype.itemsize == 1 and which == "wgrad":
        spans = (ends - starts + _TILE - 1) // _TILE * _TILE
        places, rows = jnp.cumsum(spans) - spans, (rows // _TILE + groups) * _TILE
        lhs, rhs = (_transposed(x, rows, (starts, ends, places)) for x in (lhs, rhs))
        starts, ends = places, places + ends - starts

    out, _ = ffi.call(
        "te_grouped_gemm",
        [lhs, rhs, starts.astype(jnp.int32), ends.astype(jnp.int32), scale],
        [
            ffi.result(shapes[which], out_dtype),
            ffi.result((_WORKSPACE_BYTES + _BYTES_PER_GROUP * groups,), jnp.uint8),
        ],
        kind=np.int32(_KINDS.index(which)),
        rows=np.int64(rows),
        k=np.int64(k),
        n=np.int64(n),
        fast_accumulation=fast_accumulation,
    )
    return out[:, : sizes[0], : sizes[1]] if which == "wgrad" else out[:, : sizes[which == "fprop"]]
