"""Who runs a softmax, and how it is split over a mesh."""

from jaxtyping import Array

from te_plugin.ops import ffi
from te_plugin.ops.dispatch import Op
from te_plugin.ops.softmax import cuda, reference
from te_plugin.ops.softmax.reference import Scores
from te_plugin.sharding.wrapper import DimNames


def _dim_names(
    _: Scores, logits: Scores, other: Array | None, *, scale: float, causal: bool
) -> DimNames:
    """A causal mask needs each query's place, so its queries stay whole."""
    names = ["b", "h", "_" if causal else "q", "_"]
    shape = logits.shape if other is None else other.shape
    shared = (name if size > 1 else "_" for name, size in zip(names, shape, strict=True))
    return DimNames({"logits": " ".join(names), "mask or grad": " ".join(shared)}, " ".join(names))


SOFTMAX_FORWARD = Op(
    "softmax_forward",
    [ffi.kernel("te_softmax", cuda.forward, cuda.declines)],
    reference.forward,
    _dim_names,
)
SOFTMAX_BACKWARD = Op(
    "softmax_backward", [ffi.kernel("te_softmax", cuda.backward)], reference.backward, _dim_names
)
