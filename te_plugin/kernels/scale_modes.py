"""cuBLASLt's scale modes: which GPUs have each, and how each wants its scales laid out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_plugin import resolver
from te_plugin.casts import E4M3, E8M0, WHOLE, Blocks, Cast
from te_plugin.kernels import ffi
from te_plugin.registry import Requirements

HOPPER = Requirements(compute_capability=(9, 0), only_that_generation=True)
_BLACKWELL = Requirements(compute_capability=(10, 0))


class Mode(NamedTuple):
    """`code` is a cublasLtMatmulMatrixScale_t."""

    code: int
    requires: Requirements


_MODES = {
    None: Mode(0, Requirements(compute_capability=(8, 9))),
    Blocks(16, scale_dtype=E4M3): Mode(1, _BLACKWELL),
    Blocks(16, True, E4M3): Mode(1, _BLACKWELL),
    Blocks(32, scale_dtype=E8M0): Mode(2, _BLACKWELL),
    Blocks(WHOLE): Mode(3, HOPPER),
    Blocks(128): Mode(4, HOPPER),
    Blocks(128, True): Mode(5, HOPPER),
}


def code_of(rule: Cast) -> int:
    return _MODES[rule.blocks].code


def lacking(*_: Any, casts: Sequence[Cast] = (Cast(E4M3),)) -> str | None:
    """Why the tensor cores here cannot apply these scales."""
    for rule in casts:
        if rule.blocks not in _MODES:
            return f"cuBLASLt has no scale mode for {rule.blocks}"
        if unmet := _MODES[rule.blocks].requires.unmet(resolver.machine()):
            return unmet
    return None


def swizzle(scales: jax.Array) -> jax.Array:
    """Byte scales [R, C] in Blackwell's order: tiles of 128 x 4, rows interleaved in fours."""
    padded = ffi.as_matrix(scales, 1, (128, 4))
    tiles = padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).ravel()


def laid_out(scales: jax.Array, blocks: Blocks, vectors: int, padded: tuple[int, ...]) -> jax.Array:
    """The scales of `vectors` rows, for a matrix that was padded with zeros to that shape."""
    scales = scales.reshape(-(-vectors // blocks.width), -1)
    if scales.dtype.itemsize == 1:
        scales = jnp.repeat(scales.view(jnp.uint8), blocks.width, 0)[:vectors]
    rows = -(-padded[0] // blocks.width) if scales.dtype.itemsize > 1 else padded[0]
    along = padded[1] // blocks.length if blocks.length else 1
    scales = ffi.as_matrix(scales, 1, (rows, along))
    if scales.dtype.itemsize == 1:
        return swizzle(scales)
    return ffi.as_matrix(scales, 1, (1, 4)) if blocks.square else scales.T


def packed_e2m1(data: jax.Array) -> jax.Array:
    """E2M1 values that are held as E4M3, two to a byte, with the first in the low half."""
    byte = data.view(jnp.uint8)
    # E4M3 has 0.5 at 0x30, and the values from 1 to 6 in steps of 4 from 0x38.
    magnitude = byte & 0x7F
    code = jnp.where(magnitude < 0x38, magnitude >> 5, (magnitude >> 2) - 12) | byte >> 7 << 3
    return code[:, 0::2] | code[:, 1::2] << 4
