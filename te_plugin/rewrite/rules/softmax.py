"""A softmax, with or without its maximum taken out. Attention builds on this."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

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
    have used the exponentials. Then `weights` are those, and `total` is still to divide by. The
    total may count `sinks`, which are further scores. `by_logsumexp` is for the spelling
    exp(logits - logsumexp(logits)), which rounds differently.
    """

    logits: View
    keys: Layout
    weights: View
    total: View | None
    nodes: frozenset[Node]
    sinks: View | float | None = None
    by_logsumexp: bool = False


def copies_ahead(view: View) -> Iterator[tuple[View, Node, frozenset[Node]]]:
    """Each use of it, through views: the view that is used, its user, and the nodes between."""
    for user in dict.fromkeys(view.value.users):
        if (later := view.ahead(user)) and later.factor == 1:
            yield from ((v, u, nodes | {user}) for v, u, nodes in copies_ahead(later))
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


def _made_by(view: View, *names: str) -> tuple[list[View], set[Node]] | None:
    """If it is a view of the result of such an op: its operands, and the nodes from there on."""
    trail = list(view.trail())
    node = trail[-1].value.producer
    if node is None or node.name not in names or trail[-1].factor != view.factor:
        return None
    return trail[-1].operands(), {node, *views.nodes_of(trail)}


class _Shift(NamedTuple):
    """`peak` was subtracted from `logits`. It is each row's maximum, or `floor` if that is more."""

    logits: View
    peak: View | None = None
    floor: View | None = None
    nodes: frozenset[Node] = frozenset()

    def meets(self, view: View, factor: float = 1.0) -> set[Node] | None:
        """The nodes from the peak to `view`, if that is the peak times `factor`."""
        trail = list(view.trail())
        same = self.peak and trail[-1] == dataclasses.replace(self.peak.source, factor=factor)
        return set(views.nodes_of(trail)) if same else None


def _row_maximum(peak: View, logits: View, keys: Layout) -> _Shift | None:
    nodes, floor = set[Node](), None
    while node := peak.value.producer:
        nodes.add(node)
        if earlier := peak.back():
            peak = earlier
        elif peak.factor != 1:
            break
        elif node.name == "stop_gradient":
            peak = dataclasses.replace(peak, value=node.inputs[0])
        elif node.name == "max":
            for own, other in (sides := peak.operands(), sides[::-1]):
                if (found := _row_maximum(own, logits, keys)) and not found.floor:
                    floor = None if other.value.number == -math.inf else other
                    return found._replace(floor=floor, nodes=found.nodes | nodes)
            break
        elif node.name == "select_n" and len(node.inputs) == 3 and node.inputs[1].number == 0:
            # logsumexp shifts a row that has no finite score by zero.
            test = node.inputs[0].producer
            if not test or test.name != "is_finite" or test.inputs[0] is not node.inputs[2]:
                break
            peak, nodes = peak.operands()[2], nodes | {test}
        elif node.name == "reduce_max":
            operand = peak.operands(keys)[0]
            for shared in logits.copies():
                if (between := _leads_to(operand, shared)) is not None:
                    nodes |= between.union(_leads_to(logits, shared) or ())
                    return _Shift(shared, nodes=frozenset(nodes))
            break
        else:
            break
    return None


def unshifted(shifted: View, keys: Layout) -> _Shift:
    """What a row's maximum was subtracted from, if it was. The softmax does not depend on that."""
    trail = list(shifted.copies())
    subtract = trail[-1].value.producer
    if subtract is None or subtract.name != "sub":
        return _Shift(shifted)
    logits, peak = trail[-1].operands()
    if not (found := _row_maximum(peak, logits, keys)):
        return _Shift(shifted)
    return found._replace(peak=peak, nodes=found.nodes | {subtract, *views.nodes_of(trail)})


def _sinks(term: View, shift: _Shift) -> tuple[View | float, set[Node]] | None:
    """The scores that a term of the total stands for: it is their exponential, shifted alike."""
    if (number := term.value.number) is not None:
        return (math.log(number), set()) if number > 0 and not shift.peak else None
    if not (made := _made_by(term, "exp")):
        return None
    (exponent,), nodes = made
    if not shift.peak:
        return exponent.compact(), set()
    if (between := shift.meets(exponent, -1.0)) is not None:
        return 0.0, nodes | between
    if (made := _made_by(exponent, "sub")) and (between := shift.meets(made[0][1])) is not None:
        return made[0][0].compact(), nodes | made[1] | between
    return None


def _with_sinks(softmax: Softmax, shift: _Shift) -> Softmax | None:
    assert softmax.total
    for view, user, between in copies_ahead(softmax.total):
        if user.name != "add" or user.outputs[0].size != view.value.size:
            continue
        total = view.result_of(user)
        if not (found := _sinks(total.operands()[1 - user.inputs.index(view.value)], shift)):
            continue
        sinks, floor = found[0], shift.floor
        if floor and (
            floor.source != sinks.source if isinstance(sinks, View) else floor.value.number != sinks
        ):
            continue
        nodes = softmax.nodes | between | {user} | found[1]
        return dataclasses.replace(softmax, total=total, nodes=nodes, sinks=sinks)
    return None


def _log_of(view: View, total: View) -> set[Node] | None:
    if not (made := _made_by(view, "log")):
        return None
    (inner,), nodes = made
    if made := _made_by(inner, "abs"):
        (inner,), nodes = made[0], nodes | made[1]
    return None if (between := _leads_to(inner, total)) is None else nodes | between


def _through_logarithms(softmax: Softmax, shifted: View, shift: _Shift) -> Softmax | None:
    """exp(shifted - log(total)), or exp(logits - (log(total) + peak))."""
    assert softmax.total
    *_, unrounded = shifted.copies()
    for start in dict.fromkeys([unrounded, shift.logits]):
        for view, user, before in copies_ahead(start):
            if user.name != "sub" or user.inputs[0] is not view.value or user in softmax.nodes:
                continue
            logarithms = view.result_of(user)
            subtracted, adds_peak = logarithms.operands()[1], start != unrounded
            found = [] if adds_peak else [_log_of(subtracted, softmax.total)]
            if adds_peak and (made := _made_by(subtracted, "add")):
                for log, peak in made[0], made[0][::-1]:
                    to_log, to_peak = _log_of(log, softmax.total), shift.meets(peak)
                    found += [made[1] | to_log | to_peak] if to_log and to_peak is not None else []
            for nodes in filter(None, found):
                for last, exp, after in copies_ahead(logarithms):
                    if exp.name == "exp":
                        members = softmax.nodes | before | nodes | after | {user, exp}
                        weights = last.result_of(exp)
                        return Softmax(
                            softmax.logits, softmax.keys, weights, None, members, None, adds_peak
                        )
    return None


def _written_out(exp: Node) -> Softmax | None:
    exponentials = View(exp.outputs[0], layouts.numbered(exp.outputs[0].shape))
    uses = list(copies_ahead(exponentials))
    sums = [use for use in uses if use[1].name == "reduce_sum"]
    if len(sums) != 1:
        return None
    ((summed, reduce, to_sum),) = sums
    dims, reduced = summed.dims, reduce.params["axes"]
    keys = layouts.joined(*(dims[d] for d in sorted(reduced)))
    rows = layouts.joined(*(dim for d, dim in enumerate(dims) if d not in reduced))
    shifted, total = exponentials.operands()[0], View(reduce.outputs[0], rows)

    def undivided(shift: _Shift) -> Softmax:
        return Softmax(
            shift.logits, keys, exponentials, total, shift.nodes | {exp, reduce, *to_sum}
        )

    shift = unshifted(shifted, keys)
    if not (softmax := _with_sinks(undivided(shift), shift)):
        softmax = undivided(shift := _Shift(shifted) if shift.floor else shift)
        if len(uses) == 1:
            return _through_logarithms(softmax, shifted, shift) or softmax
    for view, user, between in uses:
        if softmax.total and (divided := division(view, user, softmax.total)):
            nodes = softmax.nodes | between | divided[1]
            return dataclasses.replace(softmax, weights=divided[0], total=None, nodes=nodes)
    return softmax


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
        or inner.sinks is not None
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
