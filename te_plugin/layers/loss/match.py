"""A head whose logits go only into a cross-entropy, or into the log-probabilities of labels."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Graph, Node, Value, reachable
from te_plugin.ir.layouts import joined, whole
from te_plugin.ir.linear import FEATURES, Linear, flops_of
from te_plugin.ir.matches import (
    Context,
    Found,
    Match,
    Outcome,
    Outcomes,
    Refusal,
    Rule,
    Survey,
    scope_path,
    type_obstacle,
)
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights, stored_vector
from te_plugin.layers.loss.chunks import ChunkWork
from te_plugin.layers.loss.decide import CrossEntropy
from te_plugin.layers.loss.frames import Frame, has_words
from te_plugin.layers.loss.gradients import Polynomials, differentiated_by
from te_plugin.layers.loss.region import Region, Result, uncut
from te_plugin.layers.loss.statistics import Loss, differentiated, statistics_in
from te_plugin.quant.sources import FLOATS
from te_plugin.runtime import private
from te_plugin.symbolic.expressions import REDUCTIONS, Expr
from te_plugin.symbolic.simplify import COMPARISONS

KIND = "cross_entropy"
_MAX_STEPS = 48
_ON_THE_WAY = frozenset({"clamp", "scatter", "scatter-add", "slice", "stop_gradient"})
_SINK, _SWAPPED_RESULT = "outputs", "te_report"
_NEEDED_WHOLE = "its logits also go into {}, which needs them whole; move that out"
_NO_ADAPTER = (
    "its logits have a second matmul, which is no adapter with at most half of the head's width; "
    "join the two inputs and the two weights"
)
_UNPROVED_RULE = (
    "its custom_vjp's backward rule could not be shown to be the loss's gradient; "
    "remove the rule, and JAX will derive it"
)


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


def _depth(node: Node) -> int:
    """How many products a matmul adds up. A swapped call counts as more than any."""
    return flops_of(node) // max(node.outputs[0].size, 1) if views.contracts(node) else sys.maxsize


def _head_behind(anchor: Node) -> Node | None:
    """The matmul, or the swapped call, that the anchor's largest operand is computed from.

    It is the nearest, unless that is so much shallower than another that it is its adapter.
    """

    def makers(node: Node) -> list[Node]:
        passes = node is anchor or views.is_pointwise(node) or node.name in _ON_THE_WAY
        size = max(value.size for value in (*node.inputs, *node.outputs)) if passes else None
        return [value.producer for value in node.inputs if value.producer and value.size == size]

    head = None
    for node in reachable([anchor], makers, _MAX_STEPS):
        if views.contracts(node) or node.name == _SWAPPED_RESULT:
            head = node if not head or _depth(node) >= 2 * _depth(head) else head
    return head


def _with_bias(linear: Linear, weights: Weights) -> tuple[View, View | None]:
    """Past a rounding and a bias, if nothing else reads what comes before them."""
    trail = linear.output.onward(lambda later: later.factor == 1)
    last, user = trail[-1], trail[-1].value.only_user
    if user and user.name == "add" and user.outputs[0].size == last.value.size:
        total = last.result_of(user)
        bias = stored_vector(total.operands()[user.inputs[0] is last.value], weights)
        if bias.layout and not layouts.without(bias.layout, linear.axis(FEATURES)):
            return total, bias
    return min(trail, key=lambda view: view.value.dtype.itemsize), None


def _outside(result: Value, anchor: Node) -> Refusal | None:
    """A loss on what a swapped call has returned."""
    tokens, words = Frame(result.shape[:-1]), whole(FEATURES, result.shape[-1])
    region = Region(View(result, joined(tokens.layout, words)), words, tokens)
    # Where only the gradient is asked for, the labels are read in the backward pass alone.
    trains = any(node.name == "opaque" for node in region.strangers)
    if not (region.has_softmax_under_a_rule or any(x.hot or trains for x, _ in region.losses())):
        return None
    reason = f"it is outside every swapped call, so {_advice(result.size)}"
    path = scope_path(anchor, "loss")
    return Refusal(
        anchor=anchor, nodes=region.nodes, kind=KIND, path=path, reason=reason, outside=True
    )


def _lost_gradient(region: Region, loss: Loss, result: Result) -> Iterator[str]:
    """The sweep has none for the largest logit, or for a statistic that is logged."""
    names = (each.detail.name for each in differentiated(result.expr) & statistics_in(result.expr))
    logged = [loss.logged[name.logged] for name in names if name.logged is not None]
    peak = not result.has_own_rule and Polynomials(loss).needs_the_peak(result.expr)
    users = (user for value in differentiated_by([result.value]) for user in value.users)
    if not (logged or peak) or all(user.name != _SINK for user in users):
        return
    if any(field == "picked" and region.products in wide.leaves for field, wide in logged):
        yield (
            "it reads the logits both before and after their soft cap, mask or temperature; "
            "use the final ones"
        )
    if any(field != "peak" for field, _ in logged):
        yield (
            "its logits also go into a sum over the words that has a gradient, as an entropy's "
            "does; put it under stop_gradient if it is only logged"
        )
    yield "the largest logit has a gradient; put it under stop_gradient if it needs none"


def _not_in_chunks(region: Region, loss: Loss, results: list[Result]) -> Iterator[str]:
    """Why a chunk could not compute it as stock does."""
    wide = [loss.unit, *(expr for _, expr in loss.logged)]
    frames = [*((region.tokens, expr) for expr in wide), *((r.frame, r.expr) for r in results)]
    if not all(frame.has(expr.axes) for frame, expr in frames):
        yield (
            "its logits are adjusted for each token after a slice of the tokens, or weighted "
            "before one; adjust them, then slice them, and then weight them"
        )

    def of_logits(expr: Expr) -> bool:
        return bool(statistics_in(expr) or expr.leaves & {loss.logits, region.products})

    # The kernel's statistics may differ from XLA's logits in their last bit.
    parts = (part for expr in wide[1:] for part in expr.parts() if part.op in COMPARISONS)
    if any(has_words(part.axes) and all(map(of_logits, part.args)) for part in parts):
        yield "its logits also go into a comparison with each other, as for a rank; move that out"
    uses = (part.op for _, expr in frames for part in expr.parts() if part.op in REDUCTIONS)
    yield from map(_NEEDED_WHOLE.format, uses)


def _obstacles(linear: Linear, region: Region, loss: Loss, results: list[Result]) -> Iterator[str]:
    """Only the first may be asked for: each test relies on those before it."""
    strangers = [node.name for node in region.strangers if node.name != _SINK]
    if "custom_vjp_call" in strangers:
        yield _UNPROVED_RULE
    if not loss.hot:
        yield (
            "its targets are not known to be one-hot; pass integer labels, and call one_hot "
            "inside the swapped function"
        )
    yield from map(_NEEDED_WHOLE.format, strangers)
    yield from _not_in_chunks(region, loss, results)
    for result in results:
        yield from _lost_gradient(region, loss, result)
    yield from filter(None, [type_obstacle(region.nodes)])
    exprs = loss.hot, loss.unit, *(expr for _, expr in loss.logged), *loss.exprs
    leaves = (uncut(leaf).view for each in exprs if each for leaf in each.leaves)
    read = [linear.output, region.root, *filter(None, leaves)]
    axes = frozenset().union(*(view.value.aval.manual_axis_type.varying for view in read))
    if any(each.value.aval.manual_axis_type.varying != axes for each in results):
        yield "its labels are split along a mesh axis that its logits are not; split both alike"


def _has_unread_targets(region: Region) -> bool:
    """A router's softmax has neither labels nor these."""
    return any(
        node.name == "custom_vjp_call"
        or (node.name == "mul" and len({value.shape for value in node.inputs}) == 1)
        for node in region.strangers
        if not all(map(region.depends, node.inputs))
    )


def match(anchor: Node, weights: Survey) -> Match | None:
    if anchor.name == "custom_jvp_call" and not private.has_weighted_log_softmax_rule(anchor.eqn):
        return None
    if not all(isinstance(value.size, int) for value in (*anchor.inputs, *anchor.outputs)):
        return None
    if not (maker := _head_behind(anchor)) or maker.outputs[0].dtype not in FLOATS:
        return None
    if maker.name == _SWAPPED_RESULT:
        return _outside(maker.outputs[0], anchor) if maker.outputs[0].shape else None
    linear = weights.find(maker, Linear)
    if not linear or linear.contraction.batch or linear.contraction.n < 2:
        return None
    products, bias = _with_bias(linear, weights)
    region = Region(products, linear.axis(FEATURES), Frame((*linear.contraction.tokens,)))
    if anchor not in (*region.nodes, *region.strangers):
        return None
    path, obstacles = f"{linear.path}/loss".lstrip("/"), []
    unread = _has_unread_targets(region)
    for loss, results in region.losses() if unread or region.may_have_labels else ():
        if not (loss.hot or unread):
            continue
        if obstacle := next(_obstacles(linear, region, loss, results), None):
            obstacles.append(obstacle)
            continue
        work = ChunkWork(region, loss)
        thin = (dot for dot in work.adapters if 2 * _depth(dot) <= _depth(maker))
        adapters = [found for dot in thin if (found := weights.find(dot, Linear))]
        if len(adapters) < len(work.adapters):
            obstacles.append(_NO_ADAPTER)
        elif results:
            return CrossEntropy(
                anchor=anchor,
                nodes=region.nodes,
                kind=KIND,
                path=path,
                linear=linear,
                bias=bias,
                region=region,
                loss=loss,
                results=results,
                work=work,
                adapters=adapters,
                returned=bool(region.strangers),
            )
    if not obstacles and not region.has_softmax_under_a_rule:
        return None
    nodes = {node for node in region.nodes if node.name != "dot_general"}
    reason = [*obstacles, _UNPROVED_RULE][0]
    return Refusal(anchor=anchor, nodes=nodes, kind=KIND, path=path, reason=reason)


def _heads_without_a_loss(graph: Graph, matches: Sequence[Match], weights: Weights) -> set[Match]:
    """The projections that the graph returns, and that have a feature for each row of a table."""

    def onward(value: Value) -> list[Value]:
        return [user.outputs[0] for user in value.users if views.is_pointwise(user)]

    def is_returned(result: Value) -> bool:
        later = reachable([result], onward, _MAX_STEPS)
        return isinstance(result.size, int) and any(graph.sink in value.users for value in later)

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
