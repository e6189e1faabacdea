"""Who runs a grouped GEMM, and how it is split over a mesh."""

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from te_plugin.ops.dispatch import Device, Op
from te_plugin.ops.grouped_matmul import cutlass, reference
from te_plugin.ops.grouped_matmul.reference import Bounds
from te_plugin.quant.formats import Gemm
from te_plugin.sharding.wrapper import DimNames

# Rows are t, and groups g.
_FORMS = {
    "fprop": ("t k", "g k n", "t n"),
    "dgrad": ("t n", "g k n", "t k"),
    "wgrad": ("t k", "t n", "g k n"),
}


def _dim_names(*_: Array, which: Gemm, turned: bool, **__: object) -> DimNames:
    lhs, rhs, out = _FORMS[which]
    rhs = "n g k" if turned else rhs
    return DimNames({"lhs": lhs, "rhs": rhs, "starts": "g", "ends": "g", "scale": ""}, out, True)


def _local(
    device: Device,
    lhs: Array,
    rhs: Array,
    starts: Bounds,
    ends: Bounds,
    scale: Array,
    **options: PyTree,
) -> Array:
    rows = lhs.shape[0]
    if device.axes(["t"]):
        starts, ends = (jnp.clip(x - device.index(["t"]) * rows, 0, rows) for x in (starts, ends))
    out = GROUPED_MATMUL.alone(device.backend)(lhs, rhs, starts, ends, scale, **options)
    return device.sum(out, [name for name in "tgkn" if name not in _FORMS[options["which"]][2]])


GROUPED_MATMUL = Op("grouped_gemm", [cutlass.GROUPED], reference.grouped_matmul, _dim_names, _local)
