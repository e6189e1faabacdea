"""Joining and parting many small float32 arrays, each in one launch."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from te_plugin.kernels import ffi


@ffi.kernel("pack")
def pack(parts: Sequence[jax.Array]) -> jax.Array:
    whole = ffi.result((sum(part.size for part in parts),), jnp.float32)
    return ffi.call("te_pack", parts, [whole])[0]


@ffi.kernel("unpack")
def unpack(whole: jax.Array, *, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    return ffi.call("te_unpack", [whole], [ffi.result(shape, jnp.float32) for shape in shapes])
