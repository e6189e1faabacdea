"""The kernels that read a source: the fused casts, and activations on their own."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.casts import E2M1, E4M3, E8M0, WHOLE, Blocks, Cast
from te_plugin.kernels import ffi
from te_plugin.numerics.quantized import Givens, Quantized, Wanted, Wishes, layout_of
from te_plugin.numerics.sources import ACTIVATIONS, Activated, Normalized, Source

_TILE = 128
_LANES = 8
# In the order of the enum ScaleFormat in csrc/kernels/launch.h, each with how it is stored.
_SCALE_FORMATS = {"float32": "float32", E8M0: "uint8", E4M3: E4M3}
_LENGTHS = {False: (WHOLE, 16, 32, 128), True: (16, 128)}


def unknown_cast(*_: Any, casts: Sequence[Cast] = ()) -> str | None:
    for rule in casts:
        blocks = rule.blocks
        known = not blocks or blocks.length in _LENGTHS[blocks.square]
        if not known or (rule.dtype == E2M1) != bool(blocks and blocks.two_level):
            return f"no kernel casts to {rule.dtype} in {blocks}"
    return None


def _describe(source: Source) -> tuple[list[jax.Array | None], dict[str, Any]]:
    """A source as the handlers take it: three matrices and five vectors, and its attributes."""
    matrices = [source.x]
    vectors: list[jax.Array | None] = [None] * 5
    prologue = activation = 0
    if isinstance(source, Normalized):
        prologue, vectors = 1, [source.mean, source.rstd, source.gamma, source.beta, None]
    elif isinstance(source, Activated):
        prologue = 2 + (source.linear is not None) + 2 * (source.cotangent is not None)
        activation = list(ACTIVATIONS).index(source.activation)
        matrices += [x for x in (source.linear, source.cotangent) if x is not None]
    else:
        vectors[-1] = source.keep
    # Every activation and gradient maps the zeros of this padding to zero.
    padded = [ffi.as_matrix(x, x.ndim - 1, (1, _LANES)) for x in matrices]
    return [*padded, *[None] * (3 - len(padded)), *vectors], {
        "prologue": np.int32(prologue),
        "activation": np.int32(activation),
        "round_to": ffi.dtype_code(source.dtype),
    }


class _Matrix:
    """The sizes of a source, as it is and as the kernels see it."""

    def __init__(self, source: Source) -> None:
        self.rows, self.width = math.prod(source.x.shape[:-1]), source.x.shape[-1]
        self.cols = ffi.round_up(self.width, _LANES)

    def data(self, rule: Cast, want: Wanted) -> list[jax.ShapeDtypeStruct]:
        shapes = (self.rows, self.cols), (self.cols, ffi.round_up(self.rows, 16))
        return [ffi.result(shapes[i], rule.storage, want[i]) for i in (0, 1)]

    def sums(self, want: Wanted) -> list[jax.ShapeDtypeStruct]:
        shapes = (self.cols,), (-(-self.rows // _TILE), self.cols)
        return [ffi.result(shape, jnp.float32, want.column_sum) for shape in shapes]

    def trimmed(self, data: jax.Array, rule: Cast, columnwise: bool) -> jax.Array:
        if not columnwise:
            return data[:, : self.width]
        return data[: self.width] if rule.hadamard else data[: self.width, : self.rows]

    def trimmed_sum(self, sums: jax.Array | None) -> jax.Array | None:
        return None if sums is None else sums[: self.width]

    def scales(self, blocks: Blocks, columnwise: bool) -> tuple[int, int]:
        vectors, depth = (self.cols, self.rows) if columnwise else (self.rows, self.cols)
        return -(-vectors // blocks.width), -(-depth // (blocks.length or depth))


def _in_groups(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    size = len(items) // count
    return [items[i * size : (i + 1) * size] for i in range(count)]


def _per_tensor(
    source: Source, givens: Givens, rule: Cast, wanted: Wishes, casting: bool
) -> list[Sequence[Any]]:
    matrix, (operands, attributes), results = _Matrix(source), _describe(source), []
    for given, want in zip(givens, wanted, strict=True):
        measured = (
            getattr(source, "partial_amax", None) if given.amaxes[0] is None else given.amaxes[0]
        )
        operands += [given.scale, measured]
        total, partial = matrix.sums(want)
        results += [
            *matrix.data(rule, want),
            ffi.result((), jnp.float32, casting),
            ffi.result((), jnp.float32, casting and given.scale is not None),
            total,
            ffi.result((ffi.AMAX_SLOTS,), jnp.float32, measured is None),
            partial,
        ]
    outputs = ffi.call("te_cast", operands, results, power_of_two=rule.power_of_two, **attributes)
    return _in_groups(outputs, len(givens))


def _by_blocks(
    source: Source, givens: Givens, rule: Cast, wanted: Wishes, casting: bool
) -> list[Sequence[Any]]:
    blocks = rule.blocks
    assert blocks
    matrix, (operands, attributes), results = _Matrix(source), _describe(source), []
    amax_shapes = [(), ()] if blocks.length else [(matrix.rows,), (matrix.cols,)]
    for given, want in zip(givens, wanted, strict=True):
        rowwise, columnwise = given.amaxes
        if columnwise is not None and not blocks.length:
            columnwise = ffi.as_matrix(columnwise, 0, (1, _LANES))
        operands += [given.key, rowwise, columnwise]
        written = want if casting else Wanted()
        for i, data in enumerate(matrix.data(rule, written)):
            shape = matrix.scales(blocks, bool(i))[:: -1 if blocks.scale_dtype == "float32" else 1]
            scales = ffi.result(shape, _SCALE_FORMATS[blocks.scale_dtype], written[i])
            results += [
                data,
                scales,
                ffi.result(amax_shapes[i], jnp.float32, want[i] and not casting),
            ]
        results += matrix.sums(written)
    outputs = ffi.call(
        "te_block_cast",
        operands,
        results,
        length=np.int32(blocks.length),
        square=blocks.square,
        scale_format=np.int32(list(_SCALE_FORMATS).index(blocks.scale_dtype)),
        power_of_two=rule.power_of_two,
        hadamard=rule.hadamard,
        stochastic=givens[0].key is not None,
        measure=not casting,
        **attributes,
    )
    return _in_groups(outputs, len(givens))


@ffi.kernel("amax")
def amax(source: Source, givens: Givens, *, rule: Cast, wanted: Wishes) -> tuple[Any, ...]:
    if isinstance(source, Normalized) and source.partial_amax is not None:
        return ((source.partial_amax, None),)
    if not rule.blocks:
        outputs = _per_tensor(source, givens, rule, (Wanted(),) * len(givens), False)
        return tuple((output[5], None) for output in outputs)
    pairs = [(output[2], output[5]) for output in _by_blocks(source, givens, rule, wanted, False)]
    if rule.blocks.length:
        return tuple(pairs)
    *tokens, width = source.x.shape
    return tuple(
        (None if a is None else a.reshape(tokens), None if b is None else b[:width])
        for a, b in pairs
    )


@ffi.kernel("cast", unknown_cast)
def cast(source: Source, givens: Givens, *, rule: Cast, wanted: Wishes) -> tuple[Quantized, ...]:
    matrix, blocks = _Matrix(source), rule.blocks

    def layout(columnwise: bool, data: Any, scales: Any, amax: Any = None) -> Any:
        if data is None:
            return None
        data = matrix.trimmed(data, rule, columnwise)
        if blocks:
            scales = scales.T if blocks.scale_dtype == "float32" else scales
            scales = scales[: -(-data.shape[0] // blocks.width)]
        return layout_of(source, rule, columnwise, data, scales, amax)

    if not blocks:
        return tuple(
            Quantized(
                layout(False, rows, scale),
                layout(True, columns, scale),
                amax,
                matrix.trimmed_sum(sums),
            )
            for rows, columns, scale, amax, sums, *_ in _per_tensor(
                source, givens, rule, wanted, True
            )
        )
    return tuple(
        Quantized(
            layout(False, out[0], out[1], given.amaxes[0]),
            layout(True, out[3], out[4], given.amaxes[1]),
            column_sum=matrix.trimmed_sum(out[6]),
        )
        for given, out in zip(givens, _by_blocks(source, givens, rule, wanted, True), strict=True)
    )


@ffi.kernel("activation")
def activation(source: Activated) -> tuple[jax.Array, ...]:
    matrix, (operands, attributes) = _Matrix(source), _describe(source)
    count = 1 + (source.linear is not None and source.cotangent is not None)
    results = [ffi.result((matrix.rows, matrix.cols), source.x.dtype)] * count
    outputs = ffi.call("te_activation", operands, results, **attributes)
    return tuple(y[:, : matrix.width].reshape(source.x.shape).astype(source.dtype) for y in outputs)
