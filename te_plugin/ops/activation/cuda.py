"""The kernel for an activation that no cast follows."""

from te_plugin.ops import ffi
from te_plugin.ops.activation import reference
from te_plugin.ops.activation.reference import Activations
from te_plugin.ops.cast.cuda import KernelSource, is_computed
from te_plugin.quant.sources import Activated


def activate(source: Activated) -> Activations:
    if not is_computed(source):
        return reference.activate(source)
    matrix = KernelSource(source)
    count = 1 + (source.linear is not None and source.cotangent is not None)
    results = {"y": ffi.result((matrix.rows, matrix.cols), source.x.dtype)}
    first = {**results, **matrix.factor_results(source.has_factor_gradient)}
    outputs = matrix.call("te_activation", [({}, first), ({}, results)][:count])
    values = (out["y"][:, : matrix.width].reshape(source.shape) for out in outputs)
    return tuple(y.astype(source.dtype) for y in values), matrix.factor_gradient(outputs[0])
