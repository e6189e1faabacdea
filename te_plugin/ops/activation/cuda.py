"""The kernel for an activation that no cast follows."""

from jaxtyping import Array, Float

from te_plugin.ops import ffi
from te_plugin.ops.cast.cuda import KernelSource
from te_plugin.quant.sources import Activated


def activate(source: Activated) -> tuple[Float[Array, "*tokens width"], ...]:
    matrix = KernelSource(source)
    count = 1 + (source.linear is not None and source.cotangent is not None)
    results = {"y": ffi.result((matrix.rows, matrix.cols), source.x.dtype)}
    return tuple(
        out["y"][:, : matrix.width].reshape(source.x.shape).astype(source.dtype)
        for out in matrix.call("te_activation", [({}, results)] * count)
    )
