"""Plans chains: which projections share a cast, and which norms and activations go into it."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, NoLayoutError
from te_plugin.ir.linear import DEPTH, FEATURES, Linear
from te_plugin.ir.matches import Context, Decision, Match, leave, type_obstacle
from te_plugin.ir.views import View
from te_plugin.ops.norm.op import NORM_FORWARD
from te_plugin.passes import branch_ends, examples, policy
from te_plugin.passes.branch_ends import BranchEnd, Gate, PostNorm
from te_plugin.passes.epilogue import Epilogue, epilogue_of
from te_plugin.runtime.registry import REFERENCE, Call
from te_plugin.symbolic.prologues import Activation, Norm

_CUT = "a reshape cuts across its axes"


@dataclasses.dataclass(eq=False)
class StagePlan:
    """Projections of one input under one decision. `note` says why a prologue was not fused.

    `trail` leads from the first one's operand back to the prologue's output. `ends` has the
    projections that go on to a gate or a norm, and `end_notes` says why others' are not fused.
    `gated_input` is the gated sum that a norm prologue reads.
    """

    linears: list[Linear]
    decision: Decision
    prologue: Norm | Activation | None = None
    trail: Sequence[View] = ()
    note: str = ""
    ends: dict[Linear, BranchEnd] = dataclasses.field(default_factory=dict)
    end_notes: dict[Linear, str] = dataclasses.field(default_factory=dict)
    gated_input: Gate | None = None

    @property
    def first(self) -> Linear:
        return self.linears[0]

    @property
    def dots(self) -> set[Node]:
        return {linear.anchor for linear in self.linears}

    @property
    def is_emulated(self) -> bool:
        return self.decision.backend is not None and self.decision.backend.name == REFERENCE

    def placed(self, layout: Layout) -> Layout:
        """One of the prologue's layouts, in terms of the matmuls' axes."""
        return layouts.translated(layout, self.trail[-1].layout)

    @property
    def inputs(self) -> list[View]:
        """What the cast reads."""
        if self.prologue is None:
            return [self.first.x]
        own = [self.prologue.x] if isinstance(self.prologue, Norm) else self.prologue.inputs
        return [View(view.value, self.placed(view.layout)) for view in own]


@dataclasses.dataclass
class Plan:
    """`left` has the decisions that fusion has changed to leaving a node alone."""

    chains: list[list[StagePlan]]
    epilogues: Mapping[Linear, Epilogue]
    left: dict[Match, Decision]


def _varying(linear: Linear) -> Hashable:
    """In a shard_map, all that a chain gives varies along the same axes."""
    return linear.anchor.outputs[0].aval.manual_axis_type


def shared_input(linear: Linear) -> Hashable:
    """It is equal for projections that can share a cast."""
    trail = list(linear.x.copies())
    return trail[-1], frozenset(view.value.dtype for view in trail), linear.x.value.dtype


def _stages(decisions: Mapping[Linear, Decision]) -> list[StagePlan]:
    members = collections.defaultdict(list)
    for linear, decision in decisions.items():
        shared = shared_input(linear), _varying(linear)
        members[linear if linear.contraction.batch else shared, decision].append(linear)
    return [StagePlan(linears, decision) for (_, decision), linears in members.items()]


def _find_prologue(stage: StagePlan, by_output: Mapping[Value, Norm | Activation]) -> None:
    """A prologue rounds once, to the matmul's dtype, so no other rounding may lie between."""
    trail: list[View] = []
    for view in () if stage.first.contraction.batch else stage.first.x.copies():
        trail.append(view)
        if prologue := by_output.get(view.value):
            stage.prologue, stage.trail = prologue, trail
            return
        if view.value.dtype not in (stage.first.x.value.dtype, jnp.float32):
            return


def _norm_refusal(
    stage: StagePlan, norm: Norm, frame: Layout, linear: Linear, width: str, context: Context
) -> str | None:
    """`frame` is the layout of its output, whose rows must run along the projection's `width`."""
    rule = None if norm.path is None else context.settings.rule_for(norm.path)
    if rule and norm.obeys(rule, context):
        return f"the rule {rule.match!r} exempts it"
    if not layouts.same_axes(layouts.translated(norm.columns, frame), linear.axis(width)):
        side = "after" if width == DEPTH else "before"
        return f"its rows are not those of the projection {side} it"
    if refusal := examples.refusal(linear, examples.placed(norm, frame), "scale or shift"):
        return refusal
    if stage.is_emulated:
        return None
    aval, size = norm.x.value.aval, layouts.size_of(linear.axis(width))
    row = aval.update(shape=(size,), sharding=aval.sharding.update(spec=jax.P()))
    return NORM_FORWARD.choose("auto", Call((row,))).refusal


def _activation_refusal(stage: StagePlan, activation: Activation) -> str | None:
    inner = (node.outputs[0] for node in activation.nodes)
    readers = {*activation.nodes, *stage.dots}
    private = all(views.only_feeds(value, readers) for value in inner)
    if not private:
        return "it has another consumer"
    dtypes = {view.value.dtype for view in (stage.first.x, *activation.inputs)}
    if activation.clamps and not stage.is_emulated and dtypes != {jnp.dtype(jnp.bfloat16)}:
        return "the kernels clamp only bfloat16"
    return activation.obstacle


def _check_prologue(stage: StagePlan, context: Context, left: dict[Match, Decision]) -> None:
    if (prologue := stage.prologue) is None:
        return
    try:
        _ = stage.inputs
        if isinstance(prologue, Norm):
            refusal = _norm_refusal(
                stage, prologue, stage.trail[-1].layout, stage.first, DEPTH, context
            )
        else:
            refusal = _activation_refusal(stage, prologue)
    except NoLayoutError:
        refusal = _CUT
    if refusal and isinstance(prologue, Activation) and prologue.unclamped:
        stage.prologue = prologue.unclamped
        stage.note = f"the clamps before it are not fused, as {refusal}"
        _check_prologue(stage, context, left)
    elif refusal:
        label = prologue.kind if isinstance(prologue, Norm) else prologue.label
        stage.prologue, stage.note = None, f"the {label} before it is not fused, as {refusal}"
        if isinstance(prologue, Norm):
            left[prologue] = leave(f"not fused, as {refusal}")


def _end_refusal(stage: StagePlan, end: BranchEnd, context: Context) -> str | None:
    if not end.is_private():
        return "its input has another consumer"
    if end.residual.total.value.aval.manual_axis_type != _varying(end.linear):
        return "its sum varies along more mesh axes than the projection does"
    try:
        if not isinstance(end, PostNorm):
            return examples.refusal(end.linear, [view.layout for view in end.vectors], "factor")
        if end.residual.total.value.dtype != end.branch.value.dtype:
            return "the residual has another dtype"
        return _norm_refusal(stage, end.norm, end.frame, end.linear, FEATURES, context)
    except NoLayoutError:
        return _CUT


def _add_ends(
    stage: StagePlan,
    ends: Mapping[Linear, BranchEnd],
    context: Context,
    left: dict[Match, Decision],
) -> None:
    for end in (ends[linear] for linear in stage.linears if linear in ends):
        if not (refusal := _end_refusal(stage, end, context)):
            stage.ends[end.linear] = end
            continue
        kind = end.norm.kind if isinstance(end, PostNorm) else end.label
        stage.end_notes[end.linear] = f"the {kind} after it is not fused, as {refusal}"
        if isinstance(end, PostNorm):
            left[end.norm] = leave(f"not fused, as {refusal}")


def _gated_input(stage: StagePlan, gates: Mapping[Value, Gate]) -> Gate | None:
    """The sum that a norm reads, if its kernel can add it up: all is of one dtype and shape."""
    x = stage.inputs[0]
    for view in View(x.value, layouts.renamed(x.layout, DEPTH, FEATURES)).copies():
        if view.value.dtype != x.value.dtype:
            return None
        if gate := gates.get(view.value):
            same = view == gate.residual.total and gate.branch.value.dtype == x.value.dtype
            if not same or gate.linear.contraction.n != stage.first.contraction.k:
                return None
            with contextlib.suppress(NoLayoutError):
                return None if examples.refusal(stage.first, [gate.gate.layout], "") else gate
    return None


def swallowed(
    stage: StagePlan, before: StagePlan, epilogues: Mapping[Linear, Epilogue]
) -> list[tuple[Linear, list[View]]]:
    """The projections of `before` that only this stage's activation reads, and the views between.

    It is empty unless all of the activation's inputs are such.
    """
    if not isinstance(stage.prologue, Activation) or not _alike(stage.first, before.first):
        return []
    found, dtypes = [], set()
    outputs = {epilogues[linear].output.value: linear for linear in before.linears}
    for view in stage.inputs:
        trail = list(View(view.value, layouts.renamed(view.layout, DEPTH, FEATURES)).copies())
        end = next((i for i, each in enumerate(trail) if each.value in outputs), None)
        if end is None:
            return []
        linear, trail = outputs[trail[end].value], trail[: end + 1]
        if (
            trail[-1] != epilogues[linear].output
            or linear.contraction.n != stage.first.contraction.k
        ):
            return []
        readers = {*stage.prologue.nodes, *views.nodes_of(trail)}
        if not all(views.only_feeds(each.value, readers) for each in trail):
            return []
        found.append((linear, trail))
        dtypes |= {each.value.dtype for each in trail}
    distinct = len({linear for linear, _ in found}) == len(found)
    one_dtype = len(dtypes) == 1 and dtypes <= {stage.first.x.value.dtype, jnp.dtype(jnp.float32)}
    return found if distinct and one_dtype else []


def _alike(a: Linear, b: Linear) -> bool:
    return not b.contraction.batch and _varying(a) == _varying(b)


def _chains(
    stages: Sequence[StagePlan], epilogues: Mapping[Linear, Epilogue]
) -> Iterator[list[StagePlan]]:
    """Strings the stages together, and yields each string in the order of its first stage."""
    makers = {epilogues[linear].output.value: stage for stage in stages for linear in stage.linears}
    following: dict[StagePlan, StagePlan] = {}
    for stage in stages:
        before = next(
            (makers[v.value] for v in stage.inputs[0].copies() if v.value in makers), None
        )
        if before and before not in following and swallowed(stage, before, epilogues):
            following[before] = stage
    continued = set(following.values())
    for stage in stages:
        chain = [] if stage in continued else [stage]
        while chain and chain[-1] in following:
            chain.append(following[chain[-1]])
        if chain:
            yield chain


def _branch_ends(
    matches: Collection[Match],
    epilogues: Mapping[Linear, Epilogue],
    biases: set[Node],
    context: Context,
) -> dict[Linear, BranchEnd]:
    """Those of projections that are left alone too, as the next norm can still add up a gate."""
    norms, ends = branch_ends.by_input(m for m in matches if isinstance(m, Norm)), {}
    for linear in matches if epilogues else ():
        if (
            not isinstance(linear, Linear)
            or linear.contraction.batch
            or linear.obstacle(context.weights)
        ):
            continue
        output = (epilogues.get(linear) or epilogue_of(linear, context.weights, biases)).output
        end = branch_ends.find(linear, output, norms, context.weights)
        if end and not type_obstacle(end.nodes):
            ends[linear] = end
    return ends


def _no_gain(why: str) -> Decision:
    return leave(f"auto: {why}; {policy.NAME_A_RECIPE}")


def plan(decisions: Mapping[Match, Decision], context: Context) -> Plan:
    """The chains of one graph's typed nodes."""
    taken = {
        m: d for m, d in decisions.items() if isinstance(m, Linear) and d.backend and not d.grouped
    }
    by_output = {m.output: m for m in decisions if isinstance(m, Norm | Activation)}
    left: dict[Match, Decision] = {}
    for linear, decision in list(taken.items()):
        if decision.if_faster and (why := policy.too_thin(linear.contraction)):
            left[linear] = _no_gain(why)
            del taken[linear]
    stages = []
    for stage in _stages(taken):
        _find_prologue(stage, by_output)
        _check_prologue(stage, context, left)
        shapes = [linear.contraction for linear in stage.linears]
        if stage.decision.if_faster and (why := policy.too_small(shapes, bool(stage.prologue))):
            left |= dict.fromkeys(stage.linears, _no_gain(why))
            continue
        if stage.prologue:
            # A norm is computed once. Any other stage reads what this one exports.
            del by_output[stage.prologue.output]
        stages.append(stage)
    biases: set[Node] = set()
    epilogues = {m: epilogue_of(m, context.weights, biases) for s in stages for m in s.linears}
    ends = _branch_ends(decisions, epilogues, biases, context)
    gates = {end.residual.total.value: end for end in ends.values() if isinstance(end, Gate)}
    for stage in stages:
        _add_ends(stage, ends, context, left)
        if isinstance(stage.prologue, Norm):
            stage.gated_input = _gated_input(stage, gates)
    return Plan(list(_chains(stages, epilogues)), epilogues, left)
