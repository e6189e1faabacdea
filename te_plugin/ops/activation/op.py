"""Who runs an activation, and how it is split over a mesh."""

from jaxtyping import Array

from te_plugin.ops import ffi
from te_plugin.ops.activation import cuda
from te_plugin.ops.dimensions import of_source, rows_of
from te_plugin.ops.dispatch import Op
from te_plugin.quant.sources import Activated
from te_plugin.sharding.wrapper import DimNames


def _dim_names(out: tuple[Array, ...], source: Activated) -> DimNames:
    return DimNames({"input": of_source(source)}, tuple(map(rows_of, out)))


ACTIVATE = Op(
    "activation", [ffi.kernel("te_activation", cuda.activate)], Activated.values, _dim_names
)
