"""The public ops that are made of several, and so live a floor higher. They load on first use."""

from te_plugin.fused.cross_entropy import linear_cross_entropy
from te_plugin.fused.dense import dense
from te_plugin.fused.experts import grouped_dense, moe
from te_plugin.fused.products import gemm, grouped_gemm
from te_plugin.stored.pickles import publish

publish("te_plugin.ops", dense, gemm, grouped_dense, grouped_gemm, linear_cross_entropy, moe)
