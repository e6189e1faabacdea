"""A softmax, with or without its maximum taken out. Attention builds on this."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, NoLayoutError
from te_plugin.ir.matches import Refusal, Rule, scope_path
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights
from te_plugin.layers.attention.masks import MaskReader
from te_plugin.layers.attention.weighting import kept_by
from te_plugin.ops.attention.as_written import LARGEST_SCORE
from te_plugin.ops.attention.written import SoftmaxForm
from te_plugin.runtime import private

ANCHORS = frozenset({"custom_jvp_call", "exp"})
# A smaller one is not worth a line of the report.
_LARGE = 2**22
# The exponentials of a shifted row add up to at least 1, beside which this is a rounding error.
_MAX_EPSILON = 1.001e-5
# A smaller number may be flushed to zero.
_TINY = 2.0**-126


@dataclasses.dataclass(frozen=True)
class Softmax:
    """exp(logits - their maximum) / total, where the total is summed along `keys`.

    Layouts are in terms of the anchor's dimensions. Some models divide by the total only after they
    have used the exponentials. Then `weights` are those, and `total` is still to divide by. The
    total may count `sinks`, which are further scores. `form` has what else tells one spelling from
    another. A mask `where` hides keys and zeroes their weights, as in `jax.nn.softmax`. `masked`
    has the exponentials and an op that zeroes some of them before they are summed.
    """

    logits: View
    keys: Layout
    weights: View
    total: View | None
    nodes: frozenset[Node]
    sinks: View | float | None = None
    form: SoftmaxForm = dataclasses.field(default_factory=SoftmaxForm)
    where: View | None = None
    masked: tuple[View, Node] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is `jax.nn.softmax` of the logits, with no mask, in every row."""
        extras = self.total, self.sinks, self.where, self.masked
        return all(each is None for each in extras) and self.form == SoftmaxForm()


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
    """`peak` was subtracted from `logits`. It is each row's maximum, or `floor` if that is more.

    If it is `finite`, zero stands in for a maximum that is not.
    """

    logits: View
    peak: View | None = None
    floor: View | None = None
    nodes: frozenset[Node] = frozenset()
    finite: bool = False

    @property
    def low_floor(self) -> float | None:
        """The floor, if it is under the peak of every ordinary row."""
        floor = self.floor.value.number if self.floor else -math.inf
        return floor if floor is not None and floor <= -LARGEST_SCORE else None

    def meets(self, view: View, factor: float = 1.0) -> set[Node] | None:
        """The nodes from the peak to `view`, if that is the peak times `factor`."""
        trail = list(view.trail())
        same = self.peak and trail[-1] == dataclasses.replace(self.peak.source, factor=factor)
        return set(views.nodes_of(trail)) if same else None


def _finite_case(select: Node) -> tuple[int, Node] | None:
    """If it puts zero in place of minus infinity: the place of the other case, and its test."""
    if len(select.inputs) != 3 or not (test := select.inputs[0].producer):
        return None
    lowest = test.name in ("eq", "gt", "ne") and test.inputs[1].number == -math.inf
    if test.name != "is_finite" and not lowest:
        return None
    side = 1 if test.name == "eq" else 2
    fits = select.inputs[side] is test.inputs[0] and select.inputs[3 - side].number == 0
    return (side, test) if fits else None


def _row_maximum(peak: View, logits: View, keys: Layout) -> _Shift | None:
    nodes, floor, finite = set[Node](), None, False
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
                    if floor and found.finite:
                        return None
                    nodes |= found.nodes
                    return _Shift(
                        found.logits, None, floor, frozenset(nodes), finite or found.finite
                    )
            break
        elif node.name == "select_n" and (case := _finite_case(node)):
            # logsumexp shifts a row that has no finite score by zero, and so do safe softmaxes.
            peak, nodes, finite = peak.operands()[case[0]], nodes | {case[1]}, True
        elif node.name == "reduce_max":
            operand = peak.operands(keys)[0]
            for shared in logits.copies():
                if (between := _leads_to(operand, shared)) is not None:
                    nodes |= between.union(_leads_to(logits, shared) or ())
                    return _Shift(shared, nodes=frozenset(nodes), finite=finite)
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
        return (math.log(number), set()) if number >= _TINY and not shift.peak else None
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
        form = dataclasses.replace(softmax.form, floor=-math.inf, counts_sinks=bool(floor))
        return dataclasses.replace(softmax, total=total, nodes=nodes, sinks=sinks, form=form)
    return None


def _guard_of(total: View, user: Node) -> set[Node] | None:
    """The nodes with which `user` keeps a total from zero, if it leaves one of 1 or more alone."""
    if len(user.outputs) != 1 or user.outputs[0].shape != total.value.shape:
        return None
    side = user.inputs.index(total.value)
    if user.name in ("add", "max"):
        number, most = user.inputs[1 - side].number, _MAX_EPSILON if user.name == "add" else 0.5
        return {user} if number is not None and _TINY <= number <= most else None
    test = user.inputs[0].producer
    if user.name != "select_n" or len(user.inputs) != 3 or not test or len(test.inputs) != 2:
        return None
    is_test = test.inputs[0] is total.value and test.inputs[1].number == 0
    keeps = {"eq": 1, "le": 1, "gt": 2, "ne": 2}.get(test.name) == side
    return (
        {user, test} if is_test and keeps and (user.inputs[3 - side].number or 0) >= _TINY else None
    )


def _with_guard(softmax: Softmax) -> Softmax:
    assert softmax.total
    for view, user, between in copies_ahead(softmax.total):
        if nodes := _guard_of(view, user):
            return dataclasses.replace(
                softmax,
                total=view.result_of(user),
                nodes=softmax.nodes | between | nodes,
                form=dataclasses.replace(softmax.form, guards_total=True),
            )
    return softmax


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
                        rounded = weights.value.dtype if adds_peak else None
                        form = SoftmaxForm(finite_peak=shift.finite, logsumexp_dtype=rounded)
                        return Softmax(
                            softmax.logits, softmax.keys, weights, None, members, None, form
                        )
    return None


def _where(array: Value, fill: float) -> tuple[Value, Value] | None:
    """The mask and the array of which it is `where(mask, array, fill)`."""
    node = array.producer
    if not node or node.name != "select_n" or len(node.inputs) != 3:
        return None
    return (node.inputs[0], node.inputs[2]) if node.inputs[1].number == fill else None


def _with_where(exp: Node) -> Softmax | None:
    """As JAX writes it: the peak, the shift, the sum and the result each apply the mask."""
    layout = layouts.numbered(exp.outputs[0].shape)
    users = {user.name: user for user in exp.outputs[0].users}
    subtract = exp.inputs[0].producer
    if users.keys() != {"div", "select_n"} or not subtract or subtract.name != "sub":
        return None
    reduce, last = (users[name].outputs[0].only_user for name in ("select_n", "div"))
    if not reduce or not last or reduce.name != "reduce_sum" or len(last.outputs) != 1:
        return None
    exponentials, reduced = View(exp.outputs[0], layout), reduce.params["axes"]
    keys = layouts.joined(*(exponentials.dims[d] for d in sorted(reduced)))
    total = View(reduce.outputs[0], layouts.without(layout, keys))
    peak = exponentials.operands()[0].operands()[1]
    # The one array of the scores' shape that the peak is made from.
    twin = peak.value
    while twin.producer and twin.shape != exp.outputs[0].shape and twin.producer.inputs:
        twin = max(twin.producer.inputs, key=lambda value: value.size)
    arrays = twin, subtract.inputs[0], reduce.inputs[0], last.outputs[0]
    found = [each for each in map(_where, arrays, (-math.inf, -math.inf, 0, 0)) if each]
    if len(found) < len(arrays) or any(x.shape != exp.outputs[0].shape for x in arrays):
        return None
    masks, (logits, *others) = zip(*found, strict=True)
    if others != [logits, exp.outputs[0], users["div"].outputs[0]]:
        return None
    mask, *same = (View(each, layout if each.shape else ()).source for each in masks)
    shift = _row_maximum(peak, View(twin, layout), keys)
    divided = division(exponentials, users["div"], total)
    if set(same) != {mask} or not shift or shift.floor or not divided:
        return None
    nodes = shift.nodes | divided[1] | {exp, subtract, reduce}
    nodes |= {array.producer for array in arrays if array.producer}
    weights = View(last.outputs[0], layout)
    return Softmax(View(logits, layout), keys, weights, None, nodes, where=mask)


def _written_out(exp: Node) -> Softmax | None:
    exponentials = View(exp.outputs[0], layouts.numbered(exp.outputs[0].shape))
    shifted, uses = exponentials.operands()[0], list(copies_ahead(exponentials))
    masked, before = None, frozenset({exp})
    if len(uses) == 1 and views.is_pointwise(user := uses[0][1]):
        if not (kept := kept_by(user, uses[0][0], MaskReader())) or kept.factor != 1:
            return None
        masked, before = (uses[0][0], user), uses[0][2] | {exp, user}
        uses = list(copies_ahead(exponentials := uses[0][0].result_of(user)))
    sums = [use for use in uses if use[1].name == "reduce_sum"]
    if len(sums) != 1:
        return _with_where(exp)
    ((summed, reduce, to_sum),) = sums
    dims, reduced = summed.dims, reduce.params["axes"]
    keys = layouts.joined(*(dims[d] for d in sorted(reduced)))
    rows = layouts.joined(*(dim for d, dim in enumerate(dims) if d not in reduced))
    total = View(reduce.outputs[0], rows)

    def undivided(shift: _Shift) -> Softmax:
        form = SoftmaxForm(bool(shift.peak), shift.low_floor or -math.inf, True, shift.finite)
        nodes = shift.nodes | before | {reduce, *to_sum}
        return Softmax(shift.logits, keys, exponentials, total, nodes, None, form, None, masked)

    shift = unshifted(shifted, keys)
    if not (softmax := _with_sinks(undivided(shift), shift)):
        softmax = undivided(shift := shift if shift.low_floor else _Shift(shifted))
        if len(uses) == 1:
            if masked:
                return None
            plain = shift.peak and not shift.floor
            return (_through_logarithms(softmax, shifted, shift) if plain else None) or softmax
        softmax = _with_guard(softmax) if shift.peak else softmax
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
    if not inner or [inner.weights.value] != body.sink.inputs:
        return None
    outer = dict(zip(body.inputs, anchor.inputs, strict=True))
    where = inner.where and dataclasses.replace(inner.where, value=outer.get(inner.where.value))  # type: ignore[arg-type]
    plain = dataclasses.replace(inner, where=None).is_plain
    if not plain or inner.logits.value not in outer or (where and not where.value):
        return None
    logits = dataclasses.replace(inner.logits, value=outer[inner.logits.value])
    weights = dataclasses.replace(inner.weights, value=anchor.outputs[0])
    return Softmax(logits, inner.keys, weights, None, frozenset({anchor}), where=where)


def match(anchor: Node, weights: Weights) -> Refusal | None:
    if not (softmax := find(anchor)):
        return None
    reason = "it is in no attention, and XLA fuses it; te.ops.softmax is a kernel for it"
    path = scope_path(anchor, "softmax") if softmax.weights.value.size >= _LARGE else None
    return Refusal(anchor=anchor, nodes=softmax.nodes, kind="softmax", path=path, reason=reason)


RULE = Rule(ANCHORS, match)
