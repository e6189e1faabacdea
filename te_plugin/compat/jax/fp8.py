"""`transformer_engine.jax.fp8`, which Transformer Engine 2 calls `quantize`."""

from te_plugin.compat.lacking import lacking
from te_plugin.flax.context import fp8_autocast
from te_plugin.flax.functions import update_collections
from te_plugin.flax.metas import COLLECTION as NVTE_FP8_COLLECTION_NAME
from te_plugin.flax.version_1 import get_delayed_scaling, is_fp8_available

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "fp8_autocast",
    "get_delayed_scaling",
    "is_fp8_available",
    "update_collections",
]

__getattr__ = lacking(
    __name__, "The gradient of fp8_metas is the next scale state: give it to update_collections."
)
