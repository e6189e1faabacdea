"""A softmax, with or without its maximum taken out. Attention builds on this."""

import dataclasses
import math
from collections.abc import Iterator

from te_plugin.rewrite import layouts, views
from te_plugin.rewrite.graph import Node
from te_plugin.rewrite.layouts import Layout, NoLayoutError
from te_plugin.rewrite.matches import Refusal, Rule, scope_path
from te_plugin.rewrite.views import View
from te_plugin.rewrite.weights import Weights
from te_plugin.runtime import private

ANCHORS = frozenset({"custom_jvp_call", "exp"})
# A smaller one is not worth a line of the report.
_LARGE = 2**22


@dataclasses.dataclass(frozen=True)
class Softmax:
    """exp(logits - their maximum) / total, where the total is summed along `keys`.

    Layouts are in terms of the anchor's dimensions. Some models divide by the total only after they
    have used the exponentials. Then `weights` are those, and `total` is still to divide by.
    """

    logits: View
    keys: Layout
    weights: View
    total: View | None
    nodes: frozenset[Node]


def _copies_ahead(view: View) -> Iterator[tuple[View, Node, frozenset[Node]]]:
    """Each use of it, through views: the view that is used, its user, and the nodes between."""
    for user in dict.fromkeys(view.value.users):
        if (later := view.ahead(user)) and later.factor == 1:
            yield from ((v, u, nodes | {user}) for v, u, nodes in _copies_ahead(later))
        else:
            yield view, user, frozenset()


def _leads_to(view: View, target: View) -> set[Node] | None:
    """The nodes from `target` to `view`, if one is a view of the other."""
    trail = list(view.trail())
    return set(views.nodes_of(trail[: trail.index(target) + 1])) if target in trail else None


def division(view: View, user: Node, total: View) -> tuple[View, set[Node]] | None:
    """The result of `user` and its nodes, if it divides `view` by `total`."""
    if user.name not in ("div", "dot_general", "mul") or not views.is_pointwise(user):
        return None
    side = user.inputs.index(view.value)
    if user.outputs[0].size != view.value.size or (user.name == "div" and side):
        return None
    result = view.result_of(user)
    divisor, nodes = result.operands()[1 - side], {user}
    if user.name != "div":
        trail = list(divisor.trail())
        node = trail[-1].value.producer
        if node is None or trail[-1].factor != 1:
            return None
        is_power = node.name == "integer_pow" and node.params["y"] == -1
        if not is_power and not (node.name == "div" and node.inputs[0].number == 1):
            return None
        divisor, nodes = trail[-1].operands()[-1], {user, node, *views.nodes_of(trail)}
    between = _leads_to(divisor, total)
    return None if between is None else (result, nodes | between)


def _unshifted(shifted: View, keys: Layout) -> tuple[View, set[Node]]:
    """What a row's maximum was subtracted from, if it was. The softmax does not depend on that."""
    trail = list(shifted.copies())
    subtract = trail[-1].value.producer
    if subtract is None or subtract.name != "sub":
        return shifted, set()
    logits, peak = trail[-1].operands()
    nodes = {subtract, *views.nodes_of(trail)}
    while node := peak.value.producer:
        nodes.add(node)
        if earlier := peak.back():
            peak = earlier
        elif node.name == "stop_gradient":
            peak = dataclasses.replace(peak, value=node.inputs[0])
        elif node.name == "max" and -math.inf in (numbers := [v.number for v in node.inputs]):
            peak = peak.operands()[1 - numbers.index(-math.inf)]
        elif node.name == "reduce_max" and peak.factor == 1:
            operand = peak.operands(keys)[0]
            shared = next((v for v in logits.copies() if _leads_to(operand, v) is not None), None)
            if shared is None:
                break
            return shared, nodes.union(
                _leads_to(operand, shared) or (), _leads_to(logits, shared) or ()
            )
        else:
            break
    return shifted, set()


def _written_out(exp: Node) -> Softmax | None:
    exponentials = View(exp.outputs[0], layouts.numbered(exp.outputs[0].shape))
    uses = list(_copies_ahead(exponentials))
    sums = [use for use in uses if use[1].name == "reduce_sum"]
    if len(sums) != 1:
        return None
    ((summed, reduce, to_sum),) = sums
    dims, reduced = summed.dims, reduce.params["axes"]
    keys = layouts.joined(*(dims[d] for d in sorted(reduced)))
    rows = layouts.joined(*(dim for d, dim in enumerate(dims) if d not in reduced))
    total = View(reduce.outputs[0], rows)
    logits, shift = _unshifted(exponentials.operands()[0], keys)
    nodes = frozenset({exp, reduce, *to_sum, *shift})
    for view, user, between in uses:
        if divided := division(view, user, total):
            return Softmax(logits, keys, divided[0], None, nodes | between | divided[1])
    return Softmax(logits, keys, exponentials, total, nodes)


def find(anchor: Node) -> Softmax | None:
    try:
        if anchor.name == "exp":
            return _written_out(anchor)
        if not private.has_softmax_rule(anchor.eqn):
            return None
        (body,) = anchor.bodies
        inner = next(filter(None, (_written_out(n) for n in body.nodes if n.name == "exp")), None)
    except NoLayoutError:
        return None
    if (
        not inner
        or inner.logits.value not in body.inputs
        or [inner.weights.value] != body.sink.inputs
    ):
        return None
    logits = dataclasses.replace(
        inner.logits, value=anchor.inputs[body.inputs.index(inner.logits.value)]
    )
    weights = dataclasses.replace(inner.weights, value=anchor.outputs[0])
    return Softmax(logits, inner.keys, weights, None, frozenset({anchor}))


def match(anchor: Node, weights: Weights) -> Refusal | None:
    if not (softmax := find(anchor)):
        return None
    reason = "it is in no attention, and XLA fuses it; te.ops.softmax is a kernel for it"
    path = scope_path(anchor, "softmax") if softmax.weights.value.size >= _LARGE else None
    return Refusal(anchor=anchor, nodes=softmax.nodes, kind="softmax", path=path, reason=reason)


RULE = Rule(ANCHORS, match)
