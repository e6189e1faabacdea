"""The kernels that copy many arrays at once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from te_plugin.ops import ffi
from te_plugin.ops.pack.reference import Packed, Part


def pack(parts: Sequence[Part]) -> Packed:
    whole = jax.ShapeDtypeStruct((sum(part.size for part in parts),), jnp.float32)
    return ffi.call_in_order("te_pack", parts, [whole])[0]


def unpack(whole: Packed, *, shapes: tuple[tuple[int, ...], ...]) -> list[Part]:
    parts = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return ffi.call_in_order("te_unpack", [whole], parts)
