"""Attention around a softmax: scores, scale, masks and biases, dropout and values."""

import dataclasses
import math
from collections.abc import Sequence

from jax import lax
from jaxtyping import Array

from te_plugin.config import Rule as ConfigRule
from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Origin, Steps, Value
from te_plugin.ir.layouts import NoLayoutError
from te_plugin.ir.matches import (
    Context,
    Decision,
    Match,
    Replacement,
    Rule,
    leave,
    module_path,
    type_obstacle,
)
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights
from te_plugin.layers.attention import softmax as softmax_rule
from te_plugin.layers.attention.flash import VALUE_WIDTH, WIDTH, Flash, ScoreStep
from te_plugin.layers.attention.masks import MaskReader
from te_plugin.layers.attention.scores import (
    REPAIR,
    NotFlashError,
    score_steps,
    scores_behind,
    with_appended_sinks,
)
from te_plugin.layers.attention.softmax import Softmax
from te_plugin.layers.attention.weighting import (
    Weighting,
    ZeroStep,
    after_weights,
    kept_by,
    nan_test,
)
from te_plugin.ops.softmax import api as softmax_op
from te_plugin.ops.softmax.op import SOFTMAX_FORWARD
from te_plugin.passes import policy
from te_plugin.recipe import BF16
from te_plugin.runtime.registry import Call

# Below these a row leaves most of a warp idle, or the launch is all that there is to gain.
_MIN_SOFTMAX_KEYS = 256
_MIN_SOFTMAX_SIZE = 2**22
_MAX_DEPTH = 16
_USUAL_ALGORITHMS = (
    None,
    *(lax.DotAlgorithmPreset[name] for name in ("DEFAULT", "BF16_BF16_BF16", "BF16_BF16_F32")),
    *(lax.DotAlgorithmPreset[name] for name in ("F16_F16_F16", "F16_F16_F32")),
)
_SHARED = "its {} have another consumer; do not return or sow them in training"


@dataclasses.dataclass(eq=False, kw_only=True)
class Attention(Match):
    """`flash` is None if no kernel could take it, and then `obstacle` says why."""

    path: str
    softmax: Softmax
    flash: Flash | None
    obstacle: str = ""

    def decide(self, context: Context) -> Decision:
        if exempt := policy.switched_off(self.path, context):
            return exempt
        decision = self._decide_flash(context)
        if decision.backend:
            return decision
        reason = f"no flash attention, as {decision.reason}"
        if self._softmax_gains():
            choice = SOFTMAX_FORWARD.choose("auto", Call((self.softmax.logits.value.aval,)))
            if not choice.is_reference:
                return Decision(BF16(), choice.backend, f"fused softmax; {reason}")
        return leave(reason)

    def _decide_flash(self, context: Context) -> Decision:
        if not self.flash:
            return leave(self.obstacle)
        inner = (node.outputs[0] for node in self.nodes)
        if all(v is self.flash.output.value or v.users == _readers(v) for v in inner):
            return self.flash.decide(context)
        if not context.is_loss:
            return leave(_SHARED.format("weights"))
        # Trainers return every intermediate beside the loss, and XLA drops those that go unread.
        decision = self.flash.decide(context)
        note = "; its weights are returned too, and are computed as written if they are used"
        return dataclasses.replace(decision, reason=decision.reason + note * bool(decision.backend))

    def _softmax_gains(self) -> bool:
        logits, weights = self.softmax.logits, self.softmax.weights
        alike = logits.layout == weights.layout and logits.value.dtype == weights.value.dtype
        shape, nodes = weights.value.shape, self.softmax.nodes
        plain = self.softmax.is_plain
        if not plain or not alike or logits.value.shape != shape or type_obstacle(nodes):
            return False
        inner = (node.outputs[0] for node in nodes if node.outputs[0] is not weights.value)
        private = all(views.only_feeds(value, nodes) for value in inner)
        large = shape[-1] >= _MIN_SOFTMAX_KEYS and weights.value.size >= _MIN_SOFTMAX_SIZE
        return private and large and weights.dims[-1] == self.softmax.keys

    def replacement(self, decision: Decision, context: Context) -> Replacement | None:
        if decision.backend is None:
            return None
        if self.flash and decision.kernels:
            return self.flash.replacement(decision.backend, context)
        output = self.softmax.weights.value

        def compute(logits: Array, _: Steps) -> list[Array]:
            # Attention's own four axes are kept, with their shardings.
            logits = logits if logits.ndim == 4 else logits.reshape(-1, 1, *logits.shape[-2:])
            return [softmax_op.softmax(logits).reshape(output.shape)]

        return Replacement(self.softmax.logits.value, [output], compute)

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        return policy.is_switched_by(rule, context.settings)


def _matmul_after(value: Value) -> Node | None:
    """The nearest one that reads an array which is computed from `value`, and about as large."""
    pending = [value]
    for each in pending:
        if dot := next(filter(views.contracts, each.users), None):
            return dot
        results = (result for user in each.users for result in user.outputs[:1])
        pending += [r for r in results if 2 * r.size > value.size and len(pending) < _MAX_DEPTH]
    return None


def _queries_and_keys(scores: View, softmax: Softmax) -> Sequence[View]:
    dot = scores.value.producer
    assert dot is not None
    width = math.prod(dot.inputs[0].shape[d] for d in dot.params["dimension_numbers"][0][0])
    sides = scores.operands(layouts.whole(WIDTH, width))
    query, key = sorted(sides, key=lambda side: not layouts.without(softmax.keys, side.layout))
    extra = layouts.without(key.layout, query.layout)
    if not softmax.keys or not layouts.same_axes(extra, softmax.keys):
        raise NotFlashError("its softmax is not over the keys")
    return query, key


def _check_precision(dot: Node, operands: Sequence[View]) -> None:
    """Our kernels multiply 16-bit numbers, so a wider one is rounded first."""
    precision = dot.params["precision"]
    if isinstance(precision, tuple):
        usual = set(precision) <= {lax.Precision.DEFAULT}
    else:
        usual = precision in _USUAL_ALGORITHMS
    if not usual and any(view.compact(factors=True).value.dtype.itemsize > 2 for view in operands):
        raise NotFlashError(
            "it asks for a precision that 16-bit kernels do not have; leave its precision unset"
        )


def _readers(value: Value) -> list[Node]:
    """Its users, apart from the graph's outputs."""
    return [user for user in value.users if user.name != "outputs"]


def _only_user(view: View, members: set[Node]) -> Node:
    users = [user for user in _readers(view.value) if user not in members and not nan_test(user)]
    if len(users) != 1 or not users[0].outputs:
        raise NotFlashError(_SHARED.format("weights"))
    members.add(users[0])
    return users[0]


def _to_the_values(
    softmax: Softmax, steps: Sequence[ScoreStep], members: set[Node], reader: MaskReader
) -> tuple[Weighting, View, Node]:
    """What is done to the weights, their last form, and the matmul that reads it."""
    found, trail = Weighting(softmax.sinks, form=softmax.form), [softmax.weights]
    if softmax.where and steps[-1].condition:
        found.zeroings.append(ZeroStep(steps[-1].condition, selects=True))
    # Exponentials may reach their sum and their matmul through the same views.
    while softmax.total and (shared := trail[-1].value.only_user):
        if not (later := trail[-1].ahead(shared)) or later.factor != 1:
            break
        trail.append(later)
        members.add(shared)
    while not views.contracts(user := _only_user(trail[-1], members)):
        if not (later := after_weights(found, trail, user, softmax.keys, members, reader)):
            raise NotFlashError(f"its weights go through {user.name}; {REPAIR}")
        trail.append(later)

    form = softmax.form
    if found.clears_nan and (softmax.total or form.guards_total or not form.shifted):
        raise NotFlashError(f"its weights go through select_n; {REPAIR}")
    hiding = {part for step in steps for part in step.condition or ()}
    found.zeroings = [
        # A total of NaN divides the result later, whatever was selected.
        ZeroStep(None if set(kept or ()) == hiding else kept, selects and not softmax.total)
        for kept, selects, _ in found.zeroings
    ]
    if softmax.masked:
        early = kept_by(softmax.masked[1], softmax.masked[0], reader)
        if not early or set(early.condition) != hiding:
            raise NotFlashError(
                "its exponentials are masked otherwise than its scores; apply one mask to both"
            )
        found.zeroings.append(ZeroStep(None, early.selects, early=True))
    return found, trail[-1], user


def _flash(softmax: Softmax, members: set[Node]) -> Flash:
    softmax, reader = with_appended_sinks(softmax), MaskReader()
    members |= softmax.nodes
    scores, steps = score_steps(softmax, members, reader)
    found, weights, user = _to_the_values(softmax, steps, members, reader)
    ours, dims = user.inputs.index(weights.value), weights.dims
    summed = layouts.joined(*(dims[d] for d in user.params["dimension_numbers"][0][ours]))
    width = math.prod(user.inputs[1 - ours].shape[d] for d in views.free_dims(user, 1 - ours))
    if not layouts.same_axes(summed, softmax.keys) or width == 1:
        raise NotFlashError("its weights do not meet the values as its queries met the keys")
    output = weights.result_of(user, layouts.whole(VALUE_WIDTH, width))
    value = output.operands(summed)[1 - ours]
    query, key = _queries_and_keys(scores, softmax)
    assert scores.value.producer
    _check_precision(scores.value.producer, [query, key])
    _check_precision(user, [weights, value])
    while softmax.total:
        user = _only_user(output, members)
        if divided := softmax_rule.division(output, user, softmax.total):
            output = divided[0]
            members |= divided[1]
            break
        if not (later := output.ahead(user)):
            raise NotFlashError(
                f"its result goes through {user.name} before it is divided; {REPAIR}"
            )
        output, found.factor = dataclasses.replace(later, factor=1.0), found.factor / later.factor

    inner = (node.outputs[0] for node in members if node.outputs[0] is not output.value)
    if not all(members.issuperset(_readers(value)) for value in inner):
        raise NotFlashError(_SHARED.format("scores"))
    if obstacle := type_obstacle(members):
        raise NotFlashError(obstacle)
    return Flash(query, key, value, output, softmax.keys, steps, found)


def match(anchor: Node, weights: Weights) -> Attention | None:
    softmax = softmax_rule.find(anchor)
    scores = softmax and scores_behind(softmax.logits.value)
    if not softmax or not scores:
        return None
    values = _matmul_after(softmax.weights.value)
    # Logits that go into a loss have a sum of exponentials too.
    if softmax.total and not values:
        return None
    if any(weights.get(v) or v.origin != Origin.DATA for v in scores.inputs):
        return None
    flash, obstacle, members = None, "", set(softmax.nodes)
    try:
        if values and any(map(weights.get, values.inputs)):
            values = None
            raise NotFlashError("its values are a parameter")
        flash = _flash(softmax, members)
    except NotFlashError as error:
        obstacle = str(error)
    except NoLayoutError:
        obstacle = f"a reshape cuts across its axes; {REPAIR}"
    return Attention(
        anchor=anchor,
        nodes=members if flash else {*softmax.nodes, scores, *filter(None, [values])},
        kind="attention",
        path=module_path(scores, weights, "attention"),
        softmax=softmax,
        flash=flash,
        obstacle=obstacle,
    )


RULE = Rule(softmax_rule.ANCHORS, match)
