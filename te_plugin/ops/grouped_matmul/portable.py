"""Our grouped GEMM for the GPUs before and after Hopper. It multiplies in bfloat16."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32

from te_plugin.ops import ffi
from te_plugin.ops.cast.cuda import unknown_cast
from te_plugin.ops.grouped_matmul import hopper, reference
from te_plugin.ops.grouped_matmul.types import Groups, Operand, RowBias
from te_plugin.ops.matmul.scale_modes import HOPPER
from te_plugin.quant.formats import Gemm
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import Call

NAME = "te_portable_grouped_gemm"
TILE_ROWS = 128
_ALIGNMENT = 8


def _declines(call: Call, machine: Capabilities) -> str | None:
    if not HOPPER.unmet(machine):
        return hopper.GROUPED.declines(call, machine)
    # Quantized values are decoded to bfloat16, whatever the model computes in.
    return unknown_cast(call, machine) if call.casts else hopper.unfit_dtype(call)


def _emulates(call: Call, _: Capabilities) -> str | None:
    inexact = any(rule.blocks and not rule.fits_bfloat16 for rule in call.casts)
    rounding = ", so the scaled values are rounded to bfloat16" if inexact else ""
    reason = f"the FP8 grouped GEMM needs Hopper{rounding}; auto runs experts in bfloat16"
    return reason if call.casts else None


def _data(operand: Operand, which: Gemm) -> BFloat16[Array, "..."]:
    """Decoded, and not yet gathered."""
    data = operand.data
    if data.dtype != jnp.bfloat16:
        data = reference.values_of(dataclasses.replace(operand, index=None), which)
    return hopper.padded(data.astype(jnp.bfloat16), range(1, data.ndim), _ALIGNMENT)


def _grouped_matmul(
    lhs: Sequence[Operand],
    rhs: Sequence[Operand],
    scales: Float32[Array, " products"],
    groups: Groups,
    bias: RowBias | None,
    *,
    which: Gemm,
    out_dtype: DTypeLike,
    fast_accumulation: bool,
) -> Float[Array, "..."]:
    del fast_accumulation
    (rows, width), columns = lhs[0].shape, rhs[0].shape[-2 if which == "dgrad" else -1]
    operands = {"scales": scales, **{k: jnp.int32(x) for k, x in groups._asdict().items()}}
    for name, side in ("lhs", lhs), ("rhs", rhs):
        operands |= {f"{name}.{p}": _data(each, which) for p, each in enumerate(side)}
        operands |= {} if side[0].index is None else {f"{name}_index": side[0].index}
    if bias:
        operands |= {"bias": hopper.padded(bias.table, [1], _ALIGNMENT), "bias_index": bias.picks}
    m, n, depth = rows, *(ffi.round_up(size, _ALIGNMENT) for size in (columns, width))
    shape: tuple[int, ...] = m, n
    if which == "wgrad":
        shape, m, depth = (groups.ends.size, depth, n), depth, rows
        operands["order"] = groups.largest_first()
    else:
        operands["tiles"] = groups.tiles(rows, TILE_ROWS)
    sizes = {"m": np.int32(m), "n": np.int32(n), "depth": np.int32(depth)}
    out = ffi.call(NAME, operands, {"out": ffi.result(shape, out_dtype)}, gemm=which, **sizes)[
        "out"
    ]
    return out[:, :width, :columns] if which == "wgrad" else out[:, :columns]


GROUPED = ffi.kernel(NAME, _grouped_matmul, _declines, _emulates)
