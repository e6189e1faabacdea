"""The kernel that transposes bytes, as one matrix or by groups of rows."""

import math

from jaxtyping import Array, Shaped

from te_plugin.ops import ffi

# The rows of an FP8 GEMM's operands are multiples of this long.
ALIGNMENT = 16


def transposed(
    matrix: Shaped[Array, "rows width"], pitch: int, **options: Array | None
) -> Shaped[Array, "width pitch"]:
    """With `tiles`, each one's rows go to the next 128 columns. An `index` picks those rows.

    With a `scale_inv` for each row, they all get the `common` one.
    """
    results = {"to": ffi.result((matrix.shape[1], pitch), matrix.dtype)}
    return ffi.call("te_transpose", {"from": matrix, **options}, results)["to"]


def last_axis_first(
    x: Shaped[Array, "*tokens width"],
    scale_inv: Array | None = None,
    common: Array | None = None,
    *,
    padded: bool = False,
) -> Shaped[Array, " width *tokens"]:
    *tokens, width = x.shape
    rows, matrix = math.prod(tokens), ffi.as_matrix(x, len(tokens), (1, 8))
    matrix = transposed(matrix, ffi.round_up(rows, ALIGNMENT), scale_inv=scale_inv, common=common)
    return matrix[:width] if padded else matrix[:width, :rows].reshape(width, *tokens)
