"""`transformer_engine.jax`."""

from te_plugin.compat.jax import (
    activation,
    attention,
    cpp_extensions,
    dense,
    flax,
    fp8,
    quantize,
    sharding,
    softmax,
)
from te_plugin.compat.lacking import lacking
from te_plugin.flax.context import autocast, fp8_autocast
from te_plugin.flax.functions import update_collections
from te_plugin.flax.metas import COLLECTION as NVTE_FP8_COLLECTION_NAME
from te_plugin.flax.sharding import MeshResource
from te_plugin.flax.version_1 import get_delayed_scaling

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "activation",
    "attention",
    "autocast",
    "cpp_extensions",
    "dense",
    "flax",
    "fp8",
    "fp8_autocast",
    "get_delayed_scaling",
    "quantize",
    "sharding",
    "softmax",
    "update_collections",
]

__getattr__ = lacking(__name__)
