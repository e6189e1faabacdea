"""The rule for experts, with its chains and the norms before them."""

import functools
from collections.abc import Callable, Mapping

from te_plugin.ir.graph import Graph
from te_plugin.ir.matches import Context, Decision, Found, Match, Outcomes, OwnChains, Rule
from te_plugin.layers.experts.lower import install_experts
from te_plugin.layers.experts.match import ANCHORS, match
from te_plugin.layers.experts.norms import feeding_norms
from te_plugin.layers.experts.plan import plan_experts


def _plan(graph: Graph, decisions: Mapping[Match, Decision], context: Context) -> OwnChains:
    plan = plan_experts(graph, decisions, context)
    return OwnChains(
        plan.decisions, functools.partial(install_experts, graph, plan, context=context)
    )


def _review(found: Found, context: Context) -> Callable[[Outcomes], None]:
    norms = feeding_norms(found, context.weights)

    def settle(outcomes: Outcomes) -> None:
        outcomes.update({each.norm: each.settle(outcomes, context) for each in norms})
        for graph in {each.graph for each in norms}:
            graph.prune()

    return settle


RULE = Rule(ANCHORS, match, review=_review, plan=_plan)
