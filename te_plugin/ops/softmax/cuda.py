"""The softmax kernels."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from te_plugin.ops import ffi
from te_plugin.ops.softmax.reference import Hidden, Scores
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import Call

_MAX_KEYS = 32768


def declines(call: Call, _: Capabilities) -> str | None:
    logits = call.operands[0]
    if logits.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the softmax kernels take bfloat16 and float16, not {logits.dtype}"
    if not 1 <= logits.shape[-1] <= _MAX_KEYS:
        return f"the softmax kernels take 1 to {_MAX_KEYS} keys, not {logits.shape[-1]}"
    return None


def _call(x: Scores, scale: float, causal: bool, **others: Array | None) -> Scores:
    operands, results = {"input": x, **others}, {"output": ffi.result(x.shape, x.dtype)}
    out = ffi.call("te_softmax", operands, results, scale=np.float32(scale), causal=causal)
    return out["output"]


def forward(logits: Scores, hidden: Hidden | None, *, scale: float, causal: bool) -> Scores:
    return _call(logits, scale, causal, mask=hidden)


def backward(y: Scores, dy: Scores, *, scale: float, causal: bool) -> Scores:
    return _call(y, scale, causal, cotangent=dy)
