"""A head whose logits go only into a cross-entropy, or into the log-probabilities of labels."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from te_plugin.config import Rule as ConfigRule
from te_plugin.fused.head import Head
from te_plugin.fused.quantizer import Quantizer
from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Graph, Node, Value
from te_plugin.ir.layouts import NoLayoutError, joined, whole
from te_plugin.ir.linear import FEATURES, Linear
from te_plugin.ir.matches import (
    Context,
    Decision,
    Found,
    Match,
    Outcome,
    Outcomes,
    Refusal,
    Rule,
    Survey,
    leave,
    scope_path,
    type_obstacle,
)
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights, stored_vector
from te_plugin.layers.loss.atoms import Capped, Statistic, all_atoms
from te_plugin.layers.loss.frames import Frame
from te_plugin.layers.loss.lower import FusedLoss
from te_plugin.layers.loss.reader import LossReader
from te_plugin.layers.loss.region import Region
from te_plugin.ops.cross_entropy.chunks import FEW_LOGITS
from te_plugin.ops.cross_entropy.op import SWEEP
from te_plugin.ops.cross_entropy.types import HeadSpec
from te_plugin.passes import policy
from te_plugin.quant.sources import FLOATS, Squash
from te_plugin.recipe import BF16, auto, none
from te_plugin.runtime import private
from te_plugin.runtime.registry import REFERENCE, Call
from te_plugin.symbolic.prologues import Norm

KIND = "cross_entropy"
_MAX_STEPS = 48
_SINK, _SWAPPED_RESULT = "outputs", "te_report"


def _advice(logits: int) -> str:
    """For a loss that the pass cannot see."""
    size = next(
        f"{4 * logits / 1024**power:.3g} {unit}"
        for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB"))
        if 4 * logits >= 1024**power or power == 1
    )
    return (
        f"the logits take {size} in float32, and their gradient as much again; to save most of "
        "that, swap a function that holds the model and its loss: te.swap_function(loss_fn, config)"
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class CrossEntropy(Match):
    """`returned` logits stay in the graph, and XLA drops them unless the caller uses them."""

    path: str
    linear: Linear
    bias: View | None
    region: Region
    returned: bool

    def _head_decision(self, context: Context) -> Decision:
        decision = self.linear.decide(context)
        if decision.if_faster and (why := policy.too_small([self.linear.contraction], False)):
            return leave(f"auto: {why}; {policy.NAME_A_RECIPE}")
        return decision

    def decide(self, context: Context) -> Decision:
        settings, logits = context.settings, self.region.reader.products.value
        recipes = [settings.recipe_for(path) for path in (self.linear.path, self.path)]
        if any(isinstance(recipe, none) for recipe in recipes):
            return leave("the recipe is none", as_asked=True)
        if obstacle := self.linear.obstacle(context.weights):
            return leave(f"its head is left alone, as {obstacle}")
        reason = ", ".join(["logits in chunks", *self._features()])
        if self.returned:
            reason += "; they are also returned, and computed whole if the caller uses them"
        if (head := self._head_decision(context)).backend:
            return Decision(head.recipe, head.backend, reason)
        wanted = REFERENCE if settings.backend == REFERENCE else "auto"
        choice = SWEEP.choose(wanted, Call((logits.aval,)))
        if isinstance(recipes[0], auto) and logits.size <= FEW_LOGITS:
            return leave(f"auto: {logits.size} logits are too few to gain; {policy.NAME_A_RECIPE}")
        return Decision(BF16(), choice.backend, reason)

    def _features(self) -> list[str]:
        reader, squash = self.region.reader, self._squash
        atoms = {each for result in self.region.results for each in all_atoms(result.formula)}
        assert reader.logits
        used = {
            "bias": self.bias,
            "soft cap": squash.cap,
            "temperature": not math.isclose(squash.steepest, 1, rel_tol=1e-2),
            "smoothing": Statistic("mean", reader.logits.unit) in atoms,
            "argmax": Statistic("argmax", reader.logits.unit) in atoms,
        }
        return [name for name, is_used in used.items() if is_used]

    @property
    def _squash(self) -> Squash:
        assert self.region.reader.logits
        unit, factor = self.region.reader.logits
        return Squash(unit.scale, factor) if isinstance(unit, Capped) else Squash(factor)

    def absorbed(self, decision: Decision) -> Node | None:
        return self.linear.anchor if decision.backend and not self.returned else None

    def install(self, graph: Graph, decision: Decision, context: Context) -> None:
        if not decision.backend:
            return
        linear, settings = self.linear, context.settings
        operands = [value.dtype for value in linear.anchor.inputs]
        spec = HeadSpec(
            linear.contraction.n,
            linear.transposed,
            linear.x.value.dtype if decision.recipe.casts else jnp.result_type(*operands),
            self.region.reader.products.value.dtype,
            self._squash,
            linear.anchor.params["precision"],
        )
        quantizer = Quantizer(decision.recipe, decision.backend, settings.fallback == "error")
        head = Head(spec, quantizer, linear.weight.scale_path(settings.name, context.owner))
        marked = linear.reservation(self._head_decision(context), context) or (lambda y: y)
        FusedLoss(head, linear, self.bias, self.region, marked).install(graph)

    def finish(self, graph: Graph, outcomes: dict[Match, Outcome], context: Context) -> None:
        if not outcomes[self].decision.backend:
            return
        outcomes[self] = outcomes[self]._replace(fused_with=(self.linear.path,))
        inputs = {view.value for view in self.linear.x.copies()}
        for match, (decision, fused_with) in outcomes.items():
            if match.anchor is self.linear.anchor:
                own = decision if self.returned else self._head_decision(context)
                outcomes[match] = Outcome(own, (*fused_with, self.path))
            elif isinstance(match, Norm) and match.output in inputs and not decision.backend:
                reason = "the fused loss reads it, and XLA fuses it with its neighbours"
                outcomes[match] = Outcome(dataclasses.replace(decision, reason=reason))

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        return policy.is_switched_by(rule, context.settings)


def _head_behind(anchor: Node) -> Node | None:
    """The matmul, or the swapped call, that the anchor's largest operand is computed from."""
    pending, seen = [anchor], {anchor}
    for node in pending:
        if views.contracts(node) or node.name == _SWAPPED_RESULT:
            return node
        if node is anchor or views.is_pointwise(node) or node.name == "slice":
            size = max(value.size for value in (*node.inputs, *node.outputs))
            makers = [v.producer for v in node.inputs if v.producer and v.size == size]
            pending += [maker for maker in makers if maker not in seen and len(seen) < _MAX_STEPS]
            seen.update(makers)
    return None


def _with_bias(linear: Linear, weights: Weights) -> tuple[View, View | None]:
    """Past a rounding and a bias, if nothing else reads what comes before them."""
    view = products = linear.output
    while user := view.value.only_user:
        if (later := view.ahead(user)) and later.factor == 1:
            narrower = later.value.dtype.itemsize < products.value.dtype.itemsize
            view, products = later, later if narrower else products
            continue
        if user.name == "add" and user.outputs[0].size == view.value.size:
            total = view.result_of(user)
            bias = stored_vector(total.operands()[user.inputs[0] is view.value], weights)
            if bias.layout and not layouts.without(bias.layout, linear.axis(FEATURES)):
                return total, bias
        break
    return products, None


def _outside(result: Value, anchor: Node) -> Refusal | None:
    """A loss on what a swapped call has returned."""
    tokens, words = Frame(result.shape[:-1]), whole(FEATURES, result.shape[-1])
    region = Region(LossReader(View(result, joined(tokens.layout, words)), words, tokens))
    # Where only the gradient is asked for, the labels are read in the backward pass alone.
    trains = region.reader.labels or any(node.name == "opaque" for node in region.strangers)
    if not (region.reader.logits and trains):
        return None
    reason = f"it is outside every swapped call, so {_advice(result.size)}"
    path = scope_path(anchor, "loss")
    return Refusal(
        anchor=anchor, nodes=region.nodes, kind=KIND, path=path, reason=reason, outside=True
    )


def _obstacle(linear: Linear, region: Region) -> str | None:
    reader, strangers = region.reader, [n for n in region.strangers if n.name != _SINK]
    if any(node.name == "custom_vjp_call" for node in strangers):
        return (
            "its custom_vjp's backward rule could not be shown to be the loss's gradient; "
            "remove the rule, and JAX will derive it"
        )
    if not reader.labels:
        return (
            "its targets are not known to be one-hot; pass integer labels, and call one_hot "
            "inside the swapped function"
        )
    if strangers:
        return f"its logits also go into {strangers[0].name}, which needs them whole; move that out"
    assert reader.logits
    found = {each for result in region.results for each in all_atoms(result.formula)}
    if any(isinstance(each, Statistic) and each.unit != reader.logits.unit for each in found):
        return "it reads the logits both before and after their soft cap; use the capped ones"
    if region.differentiates_the_peak():
        return "the largest logit has a gradient; put it under stop_gradient if it needs none"
    if obstacle := type_obstacle(region.nodes):
        return obstacle
    read = [linear.output, reader.products, reader.labels.view, *reader.others]
    axes = frozenset().union(*(view.value.aval.manual_axis_type.varying for view in read))
    if any(r.view.value.aval.manual_axis_type.varying != axes for r in region.results):
        return "its labels are split along a mesh axis that its logits are not; split both alike"
    return None


def _is_a_loss(region: Region) -> bool:
    """A softmax with labels, or with targets that could not be read. A router has neither."""
    reader = region.reader
    if not reader.logits:
        return False
    return bool(reader.labels) or any(
        node.name == "custom_vjp_call"
        or (node.name == "mul" and len({value.shape for value in node.inputs}) == 1)
        for node in region.strangers
        if not all(map(reader.depends, node.inputs))
    )


def match(anchor: Node, weights: Survey) -> Match | None:
    if anchor.name == "custom_jvp_call" and not private.has_weighted_log_softmax_rule(anchor.eqn):
        return None
    if not all(isinstance(value.size, int) for value in (*anchor.inputs, *anchor.outputs)):
        return None
    if not (maker := _head_behind(anchor)) or maker.outputs[0].dtype not in FLOATS:
        return None
    try:
        if maker.name == _SWAPPED_RESULT:
            return _outside(maker.outputs[0], anchor) if maker.outputs[0].shape else None
        linear = weights.find(maker, Linear)
        if not linear or linear.contraction.batch or linear.contraction.n < 2:
            return None
        products, bias = _with_bias(linear, weights)
        tokens = Frame((*linear.contraction.tokens,))
        region = Region(LossReader(products, linear.axis(FEATURES), tokens))
    except NoLayoutError:
        return None
    if anchor not in (*region.nodes, *region.strangers) or not _is_a_loss(region):
        return None
    path = f"{linear.path}/loss".lstrip("/")
    nodes = {node for node in region.nodes if node.name != "dot_general"}
    if obstacle := _obstacle(linear, region):
        return Refusal(anchor=anchor, nodes=nodes, kind=KIND, path=path, reason=obstacle)
    return CrossEntropy(
        anchor=anchor,
        nodes=region.nodes,
        kind=KIND,
        path=path,
        linear=linear,
        bias=bias,
        region=region,
        returned=bool(region.strangers),
    )


def _heads_without_a_loss(graph: Graph, matches: Sequence[Match], weights: Weights) -> set[Match]:
    """The projections that the graph returns, and that have a feature for each row of a table."""

    def is_returned(result: Value) -> bool:
        pending = [result]
        for value in pending:
            onward = (user for user in value.users if views.is_pointwise(user))
            pending += [user.outputs[0] for user in onward if len(pending) < _MAX_STEPS]
        return isinstance(result.size, int) and any(graph.sink in v.users for v in pending)

    if any(each.kind == KIND for each in matches):
        return set()
    heads = (
        m for m in matches if isinstance(m, Linear) and m.contraction.n in weights.vocabularies
    )
    return {head for head in heads if is_returned(head.anchor.outputs[0])}


def _review(found: Found, context: Context) -> Callable[[Outcomes], None]:
    heads = _heads_without_a_loss(*found[0], context.weights)

    def advise(outcomes: Outcomes) -> None:
        for head in heads:
            decision, fused_with = outcomes[head]
            repair = _advice(head.anchor.outputs[0].size)
            reason = f"{decision.reason}; with no loss in the swapped call, {repair}"
            outcomes[head] = Outcome(dataclasses.replace(decision, reason=reason), fused_with)

    return advise


RULE = Rule({"custom_jvp_call", "custom_vjp_call", "exp"}, match, review=_review)
