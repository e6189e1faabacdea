"""A matmul with a parameter."""

import dataclasses

from te_plugin.ir.graph import Node
from te_plugin.ir.linear import Linear, linear_of
from te_plugin.ir.matches import Context, Decision, Rule
from te_plugin.ir.weights import Weights
from te_plugin.passes import policy


@dataclasses.dataclass(eq=False, kw_only=True)
class Dense(Linear):
    def decide(self, context: Context) -> Decision:
        return policy.for_projection(self, context)


def match(dot: Node, weights: Weights) -> Dense | None:
    return linear_of(Dense, dot, weights)


RULE = Rule({"dot_general"}, match, gives=Linear)
