"""The kernels that read a source: the fused cast, and activations on their own."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.kernels import ffi
from te_plugin.numerics.scaled_tensor import Quantized, Wanted
from te_plugin.numerics.sources import ACTIVATIONS, Activated, Normalized, Source
from te_plugin.recipe import Cast

_TILE = 128
_LANES = 8
_RESULTS_PER_OUTPUT = 7


def _describe(source: Source) -> tuple[list[jax.Array | None], dict[str, Any]]:
    """A source as the handlers take it: three matrices and four vectors, and its attributes."""
    matrices = [source.x]
    vectors: list[jax.Array | None] = [None] * 4
    prologue = activation = 0
    if isinstance(source, Normalized):
        prologue, vectors = 1, [source.mean, source.rstd, source.gamma, source.beta]
    elif isinstance(source, Activated):
        prologue = 2 + (source.linear is not None) + 2 * (source.cotangent is not None)
        activation = list(ACTIVATIONS).index(source.activation)
        matrices += [x for x in (source.linear, source.cotangent) if x is not None]
    # Every activation and gradient maps the zeros of this padding to zero.
    padded = [ffi.as_matrix(x, x.ndim - 1, (1, _LANES)) for x in matrices]
    return [*padded, *[None] * (3 - len(padded)), *vectors], {
        "prologue": np.int32(prologue),
        "activation": np.int32(activation),
        "round_to": ffi.dtype_code(source.dtype),
    }


@ffi.kernel("cast")
def cast(
    source: Source, scales: tuple[jax.Array | None, ...], *, rule: Cast, wanted: tuple[Wanted, ...]
) -> tuple[Quantized, ...]:
    *tokens, width = source.x.shape
    rows, cols = math.prod(tokens), ffi.round_up(width, _LANES)
    operands, attributes = _describe(source)
    measured = source.partial_amax if isinstance(source, Normalized) else None
    results = []
    for scale, want in zip(scales, wanted, strict=True):
        results += [
            ffi.result((rows, cols), rule.dtype, want.rowwise),
            ffi.result((cols, ffi.round_up(rows, 16)), rule.dtype, want.columnwise),
            ffi.result((), jnp.float32),
            ffi.result((), jnp.float32, scale is not None),
            ffi.result((cols,), jnp.float32, want.column_sum),
            ffi.result((ffi.AMAX_SLOTS,), jnp.float32, measured is None),
            ffi.result((-(-rows // _TILE), cols), jnp.float32, want.column_sum),
        ]
    outputs = ffi.call(
        "te_cast",
        [*operands, measured, *scales],
        results,
        power_of_two=rule.power_of_two,
        **attributes,
    )

    def trimmed(first: int) -> Quantized:
        rowwise, columnwise, scale_inv, amax, column_sum = outputs[first : first + 5]
        return Quantized(
            None if rowwise is None else rowwise[:, :width].reshape(*tokens, width),
            None if columnwise is None else columnwise[:width, :rows].reshape(width, *tokens),
            scale_inv,
            amax,
            None if column_sum is None else column_sum[:width],
        )

    return tuple(map(trimmed, range(0, len(outputs), _RESULTS_PER_OUTPUT)))


@ffi.kernel("activation")
def activation(source: Activated) -> tuple[jax.Array, ...]:
    shape = source.x.shape
    operands, attributes = _describe(source)
    count = 1 + (source.linear is not None and source.cotangent is not None)
    matrix = ffi.result((math.prod(shape[:-1]), ffi.round_up(shape[-1], _LANES)), source.x.dtype)
    outputs = ffi.call("te_activation", operands, [matrix] * count, **attributes)
    return tuple(y[:, : shape[-1]].reshape(shape).astype(source.dtype) for y in outputs)
