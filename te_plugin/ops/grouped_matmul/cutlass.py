"""CUTLASS's grouped GEMM, for Hopper."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from te_plugin.ops import ffi
from te_plugin.ops.cast.cuda import unknown_cast
from te_plugin.ops.grouped_matmul.reference import Bounds, Matrices, Rows
from te_plugin.ops.matmul.scale_modes import HOPPER
from te_plugin.ops.transpose.cuda import transposed
from te_plugin.quant.formats import Gemm
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import Call

_TILE = 128
_ALIGNMENT = 16
# For a tensor map of each operand on each multiprocessor, and for the description of each group.
_WORKSPACE_BYTES, _BYTES_PER_GROUP = 2**20, 64


def _declines(call: Call, machine: Capabilities) -> str | None:
    if call.operands and (dtype := call.operands[0].dtype) != jnp.bfloat16:
        return f"the grouped GEMM computes in bfloat16, not {dtype}; cast its input"
    if any(rule.blocks and not rule.fits_bfloat16 for rule in call.casts):
        return "the grouped GEMM takes only block scales that are powers of two"
    return HOPPER.unmet(machine) or unknown_cast(call, machine)


def _emulates(call: Call, _: Capabilities) -> str | None:
    if not any(rule.blocks for rule in call.casts):
        return None
    return (
        "the FP8 grouped GEMM has one scale for each tensor; a rule can give experts such a recipe"
    )


def _grouped_matmul(
    lhs: Rows,
    rhs: Rows | Matrices,
    starts: Bounds,
    ends: Bounds,
    scale: Float32[Array, ""],
    *,
    which: Gemm,
    turned: bool,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> Rows | Matrices:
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
        rhs = transposed(rhs.reshape(groups * k, n), groups * k)
    elif lhs.dtype.itemsize == 1 and which == "wgrad":
        spans = (ends - starts + _TILE - 1) // _TILE * _TILE
        places, rows = jnp.cumsum(spans) - spans, (rows // _TILE + groups) * _TILE
        lhs, rhs = (
            transposed(x, rows, starts=starts, ends=ends, places=places) for x in (lhs, rhs)
        )
        starts, ends = places, places + ends - starts

    bounds = {"starts": starts.astype(jnp.int32), "ends": ends.astype(jnp.int32)}
    out = ffi.call(
        "te_grouped_gemm",
        {"lhs": lhs, "rhs": rhs, "scale": scale, **bounds},
        {
            "out": ffi.result(shapes[which], out_dtype),
            "workspace": ffi.result((_WORKSPACE_BYTES + _BYTES_PER_GROUP * groups,), jnp.uint8),
        },
        gemm=which,
        rows=np.int64(rows),
        k=np.int64(k),
        n=np.int64(n),
        fast_accumulation=fast_accumulation,
    )["out"]
    return out[:, : sizes[0], : sizes[1]] if which == "wgrad" else out[:, : sizes[which == "fprop"]]


GROUPED = ffi.kernel("cutlass", _grouped_matmul, _declines, _emulates)
