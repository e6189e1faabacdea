"""The pass: matches a traced computation against the rules, and rewrites it."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from jax.errors import InconclusiveDimensionOperation

from te_plugin.config import Settings
from te_plugin.ops.dispatch import SCOPE
from te_plugin.rewrite import audit, entries, fuse, splice
from te_plugin.rewrite.entries import Entry
from te_plugin.rewrite.graph import Graph, Node, Value
from te_plugin.rewrite.layouts import NoLayoutError
from te_plugin.rewrite.matches import Context, Match, Outcome, Refusal, Rule, leave
from te_plugin.rewrite.moe.norms import feeding_norms
from te_plugin.rewrite.moe.plan import plan_experts
from te_plugin.rewrite.moe.splice import install_experts
from te_plugin.rewrite.roles import Roles
from te_plugin.rewrite.rules import RULES, cross_entropy, kernels
from te_plugin.rewrite.rules.linear import Linear
from te_plugin.rewrite.weights import Weights
from te_plugin.runtime import control_flow
from te_plugin.runtime.control_flow import Program


@dataclasses.dataclass(frozen=True)
class Swap:
    """What one call of `te.swap` asked for. `owner` is set if the model keeps scales.

    `is_loss` is set by `te.install`, which swaps the very function that is differentiated.
    """

    settings: Settings
    owner: Hashable = None
    is_loss: bool = False


class _Found(NamedTuple):
    """One graph's typed nodes. `sealed` is the reason why nothing in it may change."""

    graph: Graph
    matches: list[Match]
    trips: int
    sealed: str | None


def _tried(rule: Rule, anchor: Node, weights: Weights) -> Match | None:
    """A rule that meets an empty array or a symbolic size has proved nothing."""
    try:
        return rule.match(anchor, weights)
    except (NoLayoutError, InconclusiveDimensionOperation):
        return None


def _matches(graph: Graph, weights: Weights) -> list[Match]:
    nodes, by_name = list(graph.nodes), collections.defaultdict(list)
    for node in nodes:
        by_name[node.name].append(node)
    found, taken = [], set[Node]()
    for rule in RULES:
        anchors = (
            nodes if rule.anchors is None else [n for name in rule.anchors for n in by_name[name]]
        )
        for anchor in sorted(anchors, key=lambda node: node.position):
            if anchor not in taken and (match := _tried(rule, anchor, weights)):
                taken.update((anchor, *match.nodes))
                found.append(match)
    return found


def _seal(node: Node) -> str | None:
    repair = "give its module a plain JAX form with te.register_layer"
    if node.name in control_flow.CUSTOM_DERIVATIVES:
        return f"it is inside a {node.name.removesuffix('_call')}, which keeps its rule; {repair}"
    if node.unknown:
        return f"it is inside a {node.primitive}, and {kernels.unknown_reason(node)}"
    if not control_flow.bodies(node.eqn):
        return f"it is inside {node.name}, which cannot be rebuilt; {repair}"
    return None


def _recognise(
    graph: Graph, weights: Weights, trips: int = 1, sealed: str | None = None
) -> Iterator[_Found]:
    matches = _matches(graph, weights)
    yield _Found(graph, matches, trips, sealed)
    # A function with its own derivative, such as JAX's softmax, is matched as a whole.
    claimed = {node for match in matches for node in (match.anchor, *match.nodes)}
    for node in graph.nodes:
        for body in () if node in claimed else node.bodies:
            why = sealed or _seal(node)
            yield from _recognise(body, weights, trips * control_flow.trips(node.eqn), why)


def _rewrite(found: _Found, context: Context) -> dict[Match, Outcome]:
    if found.sealed:
        return dict.fromkeys(found.matches, Outcome(leave(found.sealed)))
    decisions = {match: match.decide(context) for match in found.matches}
    absorbed = {match.absorbed(decision) for match, decision in decisions.items()}
    free = {
        match: decision for match, decision in decisions.items() if match.anchor not in absorbed
    }
    plan, experts = fuse.plan(free, context), plan_experts(found.graph, free, context)
    settled = decisions | plan.left | experts.decisions
    outcomes = {match: Outcome(decision) for match, decision in settled.items()}
    for match in free:
        match.install(found.graph, experts.decisions.get(match, free[match]), context)
    outcomes.update(install_experts(found.graph, experts, settled, context))
    splices = [
        s
        for chain in plan.chains
        for s in splice.install(found.graph, chain, plan.epilogues, context)
    ]
    if found.graph.changed:
        found.graph.prune()
    for each in splices:
        outcomes.update(entries.outcomes_of(each))
        each.reroute_residual_stream()
    for match in found.matches:
        match.finish(found.graph, outcomes, context)
    return outcomes


def _with_advice(match: Match, outcome: Outcome) -> Outcome:
    advice = cross_entropy.advice(match.anchor.outputs[0].size)
    reason = f"{outcome.decision.reason}; with no loss in the swapped call, {advice}"
    return outcome._replace(decision=dataclasses.replace(outcome.decision, reason=reason))


def run_pass(
    graph: Graph, paths: Mapping[Value, str], swap: Swap, rules: audit.RuleAudit | None
) -> list[Entry]:
    weights, order = Weights(graph, paths), {node: i for i, node in enumerate(graph.all_nodes())}
    found = list(_recognise(graph, weights))
    projections = {m.anchor for each in found for m in each.matches if isinstance(m, Linear)}
    roles = Roles.of(graph, projections)
    context = Context(swap.settings, swap.owner, weights, roles, swap.is_loss)
    if rules and swap.settings.rules:
        free = [m for each in found if not each.sealed for m in each.matches]
        named = [m for m in free if m.path is not None]
        governed = ((m, swap.settings.rule_for(m.path or "")) for m in named)
        rules.record(
            [path for value, path in paths.items() if value.users],
            [rule for match, rule in governed if rule and match.obeys(rule, context)],
        )
    heads = cross_entropy.heads_without_a_loss(found[0].matches, graph, weights)
    norms = feeding_norms(((each.graph, each.matches) for each in found), weights)
    trips = {match: each.trips for each in found for match in each.matches}
    outcomes = {m: outcome for each in found for m, outcome in _rewrite(each, context).items()}
    outcomes |= {each.norm: each.settle(outcomes, context) for each in norms}
    done = [
        (match, _with_advice(match, outcome) if match in heads else outcome, trips[match])
        for match, outcome in outcomes.items()
    ]
    return entries.listed(sorted(done, key=lambda item: order[item[0].anchor]))


def outside_swaps(program: Program) -> list[Entry]:
    """The large things that a program's forward pass computes outside its swapped calls."""
    graph = Graph(program, opaque=frozenset({SCOPE, "transpose"}))

    def outcome(match: Match) -> Outcome:
        if isinstance(match, Refusal) and match.kind == cross_entropy.KIND:
            return Outcome(leave(match.reason))
        return Outcome(leave("it is outside every swapped call; swap the function that holds it"))

    found = _recognise(graph, Weights(graph, {}))
    return entries.listed(
        [
            (match, outcome(match), each.trips)
            for each in found
            for match in each.matches
            if not match.flops
            or not isinstance(match.flops, int)
            or match.flops >= entries.LARGE_FLOPS
        ]
    )
