"""The softmax kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.kernels import ffi

_MAX_KEYS = 32768


def _declines(logits: Any) -> str | None:
    if logits.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the softmax kernels take bfloat16 and float16, not {logits.dtype}"
    if not 1 <= logits.shape[-1] <= _MAX_KEYS:
        return f"the softmax kernels take 1 to {_MAX_KEYS} keys, not {logits.shape[-1]}"
    return None


def _call(operands: list[Any], scale: float, causal: bool) -> jax.Array:
    like_input = ffi.result(operands[0].shape, operands[0].dtype)
    return ffi.call("te_softmax", operands, [like_input], scale=np.float32(scale), causal=causal)[0]


@ffi.kernel("softmax_forward", _declines)
def softmax_forward(
    logits: jax.Array, hidden: jax.Array | None, *, scale: float, causal: bool
) -> jax.Array:
    return _call([logits, hidden, None], scale, causal)


@ffi.kernel("softmax_backward")
def softmax_backward(y: jax.Array, dy: jax.Array, *, scale: float, causal: bool) -> jax.Array:
    return _call([y, None, dy], scale, causal)
