"""`transformer_engine.jax.softmax`."""

from te_plugin.compat.lacking import lacking
from te_plugin.flax.functions import softmax
from te_plugin.flax.version_1 import is_softmax_kernel_available
from te_plugin.ops import SoftmaxType
from te_plugin.ops import SoftmaxType as SoftmaxFusionType

__all__ = ["SoftmaxFusionType", "SoftmaxType", "is_softmax_kernel_available", "softmax"]

__getattr__ = lacking(__name__, "Use softmax with a SoftmaxType.")
