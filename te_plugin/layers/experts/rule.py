"""The rule for experts, with the norms before them."""

from te_plugin.ir.groups import Grouped
from te_plugin.ir.matches import Rule
from te_plugin.layers.experts.match import match
from te_plugin.layers.experts.norms import review

RULE = Rule({"custom_vjp_call", "dot_general", "ragged_dot_general"}, match, Grouped, review)
