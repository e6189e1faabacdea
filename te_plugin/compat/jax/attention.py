"""`transformer_engine.jax.attention`."""

from te_plugin.compat.lacking import lacking
from te_plugin.flax.enums import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    canonicalize_attn_mask_type,
)
from te_plugin.flax.sequences import SequenceDescriptor
from te_plugin.flax.version_1 import fused_attn, get_qkv_format, is_fused_attn_kernel_available

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVFormat",
    "QKVLayout",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "get_qkv_format",
    "is_fused_attn_kernel_available",
]

__getattr__ = lacking(
    __name__, "Use fused_attn with a SequenceDescriptor, on tokens in their order."
)
