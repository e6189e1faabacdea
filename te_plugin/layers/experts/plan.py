"""Plans experts' chains: whole MLPs with their dispatch and combine, and the other projections."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

import jax.numpy as jnp

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Graph, Value
from te_plugin.ir.layouts import NoLayoutError
from te_plugin.ir.linear import DEPTH, FEATURES
from te_plugin.ir.matches import Context, Decision, Match, leave
from te_plugin.ir.views import View
from te_plugin.layers.experts.branches import Branch, branch_to
from te_plugin.layers.experts.combine import Combine
from te_plugin.layers.experts.dispatch import Dispatch
from te_plugin.layers.experts.match import Experts
from te_plugin.layers.experts.routing import RowMove
from te_plugin.layers.experts.rows import Scaled, as_rows, unscaled
from te_plugin.passes import policy
from te_plugin.passes.fuse import shared_input
from te_plugin.quant.sources import Clamps
from te_plugin.recipe import BF16
from te_plugin.symbolic.prologues import Activation


@dataclasses.dataclass
class Mlp:
    """`down` reads the activation of the branches, times `weights` for each row.

    `masked` leads from the branches' input back to the dispatch.
    """

    branches: list[Branch]
    activation: Activation
    weights: list[Scaled]
    down: Experts
    dispatch: Dispatch | None = None
    masked: Scaled | None = None
    combine: Combine | None = None

    @property
    def members(self) -> list[Experts]:
        return [*(branch.experts for branch in self.branches), self.down]

    @property
    def clamps(self) -> Clamps | None:
        x, linear = self.branches[0], self.branches[1:]
        clamps = Clamps(x.high, *(n for b in linear for n in (b.low, b.high, b.offset)))
        return None if clamps == Clamps() else clamps


@dataclasses.dataclass
class Plan:
    """`siblings` are projections of one input that are in no MLP. `decisions` are final."""

    mlps: list[Mlp]
    siblings: list[list[Experts]]
    decisions: dict[Match, Decision]


def _groups(experts: Experts) -> Hashable:
    """In a shard_map, all that a chain gives varies along the same axes."""
    output, source = experts.output.value, None
    if sizes := experts.group_sizes:
        *_, source = View(sizes, layouts.numbered(sizes.shape)).copies()
    return source, experts.rows, experts.count, output.dtype, output.aval.manual_axis_type


class _Planner:
    def __init__(self, decisions: Mapping[Match, Decision], context: Context) -> None:
        self._weights = context.weights
        taken = {match: decision for match, decision in decisions.items() if decision.backend}
        self.experts = {m: d for m, d in taken.items() if isinstance(m, Experts) and d.grouped}
        self._by_output = {m.output.value: m for m in self.experts}
        self._activations = {
            m.output: m.unclamped or m
            for m in decisions
            if isinstance(m, Activation) and not m.obstacle
        }
        self._dispatches = {m.output: m for m in taken if isinstance(m, Dispatch)}
        self._combines = {m.experts.anchor: m for m in taken if isinstance(m, Combine)}

    def stage_of(self, experts: Experts) -> Hashable:
        return shared_input(experts), _groups(experts), self.experts[experts]

    def _branch(self, view: View, down: Experts, weighted: bool) -> tuple[Branch, Scaled] | None:
        view = View(view.value, layouts.renamed(view.layout, DEPTH, FEATURES))
        for state in unscaled(view, {down.x.value.dtype}) if weighted else [Scaled(view)]:
            branch = branch_to(state.base, down.rows, self._by_output, self._weights)
            if branch and state.is_by_row(down.rows):
                return branch, state
        return None

    def _joined(self, down: Experts, activation: Activation, outer: Scaled) -> Mlp | None:
        inputs = (
            View(v.value, layouts.translated(v.layout, outer.base.layout))
            for v in activation.inputs
        )
        found = [self._branch(view, down, bool(i)) for i, view in enumerate(inputs)]
        branches, weights = [each[0] for each in found if each], [each[1] for each in found if each]
        x, dtype = branches[0] if branches else None, down.x.value.dtype
        if not x or not all(found) or x.low != -math.inf or x.offset or x.high <= 0:
            return None
        mlp = Mlp(branches, activation, [outer, *weights], down)
        nodes = {*activation.nodes, *(node for branch in branches for node in branch.nodes)}
        nodes.update(node for each in mlp.weights for node in each.nodes)
        inner = [
            *(v for n in nodes for v in n.outputs),
            *(b.experts.output.value for b in branches),
        ]
        dtypes = {view.value.dtype for branch in branches for view in branch.trail}
        holds = (
            all(views.only_feeds(value, {*nodes, down.anchor}) for value in inner)
            and len({self.stage_of(branch.experts) for branch in branches}) == 1
            and _groups(x.experts) == _groups(down)
            and down.output.value.dtype == dtype
            and dtypes <= {dtype, jnp.dtype(jnp.float32)}
        )
        return mlp if holds else None

    def _find_dispatch(self, mlp: Mlp) -> None:
        first = mlp.branches[0].experts
        for state in unscaled(first.x, {first.x.value.dtype}):
            dispatch = self._dispatches.get(state.base.value)
            if not dispatch or state.is_weighted or not state.is_by_row(first.rows):
                continue
            as_wide = dispatch.output.shape[-1] == first.contraction.k
            if as_wide and state.base.layout == first.frame(DEPTH):
                mlp.dispatch, mlp.masked = dispatch, state

    def _find_combine(self, mlp: Mlp) -> None:
        output, width = mlp.down.output, mlp.down.contraction.n
        for combine in filter(None, [self._combines.get(mlp.down.anchor)]):
            trail = combine.before.base.copies()
            own = next((view for view in trail if view.value is output.value), None)
            if not own or layouts.size_of(combine.after.width) != width:
                continue
            in_order = own == as_rows(output.value, width) and output.layout == mlp.down.frame(
                FEATURES
            )
            if in_order and views.only_feeds(output.value, combine.nodes):
                mlp.combine = combine

    def mlp_ending_in(self, down: Experts) -> Mlp | None:
        try:
            for state in unscaled(down.x, {down.x.value.dtype}):
                activation = self._activations.get(state.base.value)
                if activation and state.is_by_row(down.rows):
                    if mlp := self._joined(down, activation, state):
                        self._find_dispatch(mlp)
                        self._find_combine(mlp)
                    return mlp
        except NoLayoutError:
            pass
        return None


def _if_too_small(members: Sequence[Experts], decisions: dict[Match, Decision], mlp: bool) -> None:
    """Under auto, the projections of a chain gain from FP8 together or not at all."""
    if not any(decisions[m].if_faster and m.too_small(mlp) for m in members):
        return
    reason = f"auto: too small to gain from FP8; {policy.NAME_A_RECIPE}"
    for member in (m for m in members if decisions[m].if_faster):
        plain = Decision(BF16(), decisions[member].backend, f"grouped GEMM; {reason}", grouped=True)
        # Unquantized, a batched matmul is one GEMM already.
        decisions[member] = plain if member.group_sizes else leave(reason)


def plan_experts(graph: Graph, decisions: Mapping[Match, Decision], context: Context) -> Plan:
    planner = _Planner(decisions, context)
    free, found = dict(planner.experts), Plan([], [], dict(planner.experts.items()))
    for down in planner.experts:
        if (mlp := planner.mlp_ending_in(down)) and all(m in free for m in mlp.members):
            _if_too_small(mlp.members, found.decisions, True)
            if all(found.decisions[m].backend for m in mlp.members):
                found.mlps.append(mlp)
                for member in mlp.members:
                    free.pop(member, None)
    stages = collections.defaultdict[Hashable, list[Experts]](list)
    for experts in free:
        _if_too_small([experts], found.decisions, False)
        # A kernel that is picked by the data may be picked by a sibling's result.
        siblings = stages[planner.stage_of(experts), found.decisions[experts]]
        outputs: list[Value] = [m.output.value for m in siblings]
        if outputs and graph.downstream_of(outputs, [experts.kernel.value]):
            found.siblings.append([experts])
        elif found.decisions[experts].backend:
            siblings.append(experts)
    found.siblings += filter(None, stages.values())
    taken = {experts.anchor for experts in planner.experts if found.decisions[experts].backend}
    for move in decisions:
        if isinstance(move, RowMove) and move.experts.anchor not in taken:
            found.decisions[move] = leave("its experts are left alone")
    return found
