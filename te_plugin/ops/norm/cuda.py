"""The LayerNorm and RMSNorm kernels."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_plugin.ops import ffi
from te_plugin.ops.norm.reference import Gradients, Rows, Vector
from te_plugin.quant.formats import E4M3
from te_plugin.quant.sources import GatedSum, Normalized
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import Call

_MAX_WIDTH = 16384
# Room for a row of partial sums from every group of threads that a GPU runs at once.
_PARTIAL_SUMS = 2**21


def declines(call: Call, _: Capabilities) -> str | None:
    width = call.operands[0].shape[-1]
    if width % 8 or width > _MAX_WIDTH:
        return f"the norm kernels take widths in steps of 8 up to {_MAX_WIDTH}, not {width}"
    return None


def forward(
    x: Rows | GatedSum,
    gamma: Vector | None,
    beta: Vector | None,
    residual: Rows | None = None,
    *,
    centered: bool,
    epsilon: float,
    dtype: DTypeLike,
    write: bool,
    measure: bool,
    cast: bool = False,
) -> tuple[Normalized, Rows | None]:
    operands = {"gamma": gamma, "beta": beta, "residual": residual}
    if isinstance(x, GatedSum):
        operands |= {"gate": x.gate, "branch": x.branch}
        x = x.x
    out = ffi.call(
        "te_norm_forward",
        {"x": ffi.as_matrix(x, x.ndim - 1), **operands},
        {
            "total": ffi.result(x.shape, x.dtype, "branch" in operands),
            "mean": ffi.result(x.shape[:-1], jnp.float32, centered),
            "rstd": ffi.result(x.shape[:-1], jnp.float32),
            "y": ffi.result(x.shape, x.dtype, write),
            "partial_amax": ffi.result((ffi.AMAX_SLOTS,), jnp.float32, measure),
            "data": ffi.result(x.shape, E4M3, cast),
            "scale_inv": ffi.result(x.shape[:-1], jnp.float32, cast),
        },
        epsilon=np.float32(epsilon),
        round_to=jnp.dtype(dtype).name,
    )
    x = out.get("total", x)
    norm = Normalized(x, out.get("mean"), out["rstd"], gamma, beta, out.get("partial_amax"), dtype)
    norm = dataclasses.replace(norm, data=out.get("data"), scale_inv=out.get("scale_inv"))
    return norm, out.get("y")


def backward(norm: Normalized, dy: Rows, residual_grad: Rows | None) -> Gradients:
    *tokens, width = norm.x.shape
    count = norm.examples
    partial_rows = max(
        8, min(ffi.round_up(math.prod(tokens) // count, 8), _PARTIAL_SUMS // (count * width))
    )

    def gradient_of(vector: Vector | None) -> jax.ShapeDtypeStruct | None:
        return None if vector is None else ffi.result(vector.shape, jnp.float32)

    out = ffi.call(
        "te_norm_backward",
        {
            "dy": dy,
            "x": ffi.as_matrix(norm.x, len(tokens)),
            "residual_grad": residual_grad,
            "mean": norm.mean,
            "rstd": norm.rstd,
            "gamma": norm.gamma,
        },
        {
            "dx": ffi.result(norm.x.shape, norm.x.dtype),
            "dgamma": gradient_of(norm.gamma),
            "dbeta": gradient_of(norm.beta),
            "partial_sums": ffi.result((2, partial_rows, count, width), jnp.float32),
        },
    )
    return out["dx"], out.get("dgamma"), out.get("dbeta")
