"""Linen layers with the names, arguments and parameters of Transformer Engine's.

They are plain JAX, in the forms that the swapping pass fuses. `te.autocast` or `te.swap` gives
them a recipe. docs/flax.md describes them.
"""

from te_plugin.flax.attention import DotProductAttention
from te_plugin.flax.dense import DenseGeneral, LayerNorm, LayerNormDenseGeneral
from te_plugin.flax.dot_general import make_dot_general_cls
from te_plugin.flax.mlp import LayerNormMLP
from te_plugin.flax.multihead import MultiHeadAttention
from te_plugin.flax.positions import RelativePositionBiases
from te_plugin.flax.sharding import extend_logical_axis_rules
from te_plugin.flax.softmax import Softmax
from te_plugin.flax.transformer import TransformerLayer, TransformerLayerType
from te_plugin.stored.pickles import publish

__all__ = [
    "DenseGeneral",
    "DotProductAttention",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "Softmax",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
]

publish(__name__, *(globals()[name] for name in __all__))
