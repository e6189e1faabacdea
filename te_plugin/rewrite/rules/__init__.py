"""The table of rules. Each is one file, and one line here.

They are tried in this order, and a node that one rule has taken is no anchor for the later ones.
"""

from te_plugin.rewrite.rules import (
    activation,
    attention,
    attention_kernels,
    combine,
    cross_entropy,
    dispatch,
    embedding,
    experts,
    kernels,
    linear,
    matmul,
    norm,
    rotary,
    softmax,
)

RULES = (
    attention.RULE,
    attention_kernels.RULE,
    cross_entropy.RULE,
    softmax.RULE,
    rotary.RULE,
    norm.RULE,
    activation.RULE,
    combine.RULE,
    dispatch.RULE,
    experts.RULE,
    linear.RULE,
    embedding.RULE,
    matmul.RULE,
    kernels.RULE,
)
