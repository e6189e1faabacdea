"""Attention around a softmax: scores, scale, masks and biases, dropout and values."""

import dataclasses
import math
from collections.abc import Sequence

from jaxtyping import Array

from te_plugin.config import Rule as ConfigRule
from te_plugin.ops.softmax import api as softmax_op
from te_plugin.ops.softmax.op import SOFTMAX_FORWARD
from te_plugin.recipe import BF16, none
from te_plugin.rewrite import layouts, masks, policy, views
from te_plugin.rewrite.conditions import MaskArray
from te_plugin.rewrite.flash import VALUE_WIDTH, WIDTH, Flash, Weighting
from te_plugin.rewrite.graph import Node, Origin, Steps, Value
from te_plugin.rewrite.layouts import NoLayoutError
from te_plugin.rewrite.matches import (
    Context,
    Decision,
    Match,
    Replacement,
    Rule,
    leave,
    type_obstacle,
)
from te_plugin.rewrite.rules import softmax as softmax_rule
from te_plugin.rewrite.rules.softmax import Softmax
from te_plugin.rewrite.scores import (
    REPAIR,
    NotFlashError,
    score_steps,
    scores_behind,
    with_appended_sinks,
)
from te_plugin.rewrite.views import View
from te_plugin.rewrite.weights import Weights
from te_plugin.runtime.registry import REFERENCE, Call

# Below these a row leaves most of a warp idle, or the launch is all that there is to gain.
_MIN_SOFTMAX_KEYS = 256
_MIN_SOFTMAX_SIZE = 2**22
_MAX_DEPTH = 16
_FUSED_SOFTMAX = "fused softmax"
_SHARED = "its {} have another consumer; do not return or sow them in training"


@dataclasses.dataclass(eq=False, kw_only=True)
class Attention(Match):
    """`flash` is None if no kernel could take it, and then `obstacle` says why."""

    path: str
    softmax: Softmax
    flash: Flash | None
    obstacle: str = ""

    def decide(self, context: Context) -> Decision:
        if exempt := exemption(self.path, context):
            return exempt
        decision = self._decide_flash(context)
        if decision.backend:
            return decision
        reason = f"no flash attention, as {decision.reason}"
        if self._softmax_gains():
            choice = SOFTMAX_FORWARD.choose("auto", Call((self.softmax.logits.value.aval,)))
            if not choice.is_reference:
                return Decision(BF16(), choice.backend, f"{_FUSED_SOFTMAX}; {reason}")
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
        plain = not (self.softmax.total or self.softmax.by_logsumexp) and self.softmax.sinks is None
        if not plain or not alike or logits.value.shape != shape or type_obstacle(nodes):
            return False
        inner = (node.outputs[0] for node in nodes if node.outputs[0] is not weights.value)
        private = all(views.only_feeds(value, nodes) for value in inner)
        large = shape[-1] >= _MIN_SOFTMAX_KEYS and weights.value.size >= _MIN_SOFTMAX_SIZE
        return private and large and weights.dims[-1] == self.softmax.keys

    def replacement(self, decision: Decision, context: Context) -> Replacement | None:
        if decision.backend is None:
            return None
        if self.flash and not decision.reason.startswith(_FUSED_SOFTMAX):
            return self.flash.replacement(decision.backend, context)
        output = self.softmax.weights.value

        def compute(logits: Array, _: Steps) -> list[Array]:
            # Attention's own four axes are kept, with their shardings.
            logits = logits if logits.ndim == 4 else logits.reshape(-1, 1, *logits.shape[-2:])
            return [softmax_op.softmax(logits).reshape(output.shape)]

        return Replacement(self.softmax.logits.value, [output], compute)

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        return policy.is_switched_by(rule, context.settings)


def exemption(path: str, context: Context) -> Decision | None:
    if isinstance(context.settings.recipe_for(path), none):
        return leave("the recipe is none", as_asked=True)
    if context.settings.backend == REFERENCE:
        return leave("the back end is reference", as_asked=True)
    return None


def attention_path(node: Node, weights: Weights) -> str:
    """Attention has no parameter, so it is named after the module of the nearest one before it."""
    weight = weights.nearest(node.inputs)
    module = weight.path.removesuffix("/bias").split("/")[:-1] if weight else []
    return "/".join([*module, "attention"])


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


def _after_weights(found: Weighting, weights: View, user: Node, softmax: Softmax) -> View:
    """Records what `user` does to the weights, and returns its result."""
    if later := weights.ahead(user):
        found.factor /= later.factor
        return dataclasses.replace(later, factor=1.0)
    same_size = len(user.outputs) == 1 and user.outputs[0].size == weights.value.size
    if same_size and user.name in ("dot_general", "mul", "select_n"):
        result, side = weights.result_of(user), user.inputs.index(weights.value)
        others = [view for i, view in enumerate(result.operands()) if i != side]
        two = masks.two_valued(others[0])
        # Dropout selects the weights, or multiplies them by a mask of 0 and 1 / (1 - rate).
        if user.name == "select_n":
            kept = (
                two.where(side == 2)
                if two and len(others) == 2 and others[1].value.number == 0
                else None
            )
        else:
            kept = two.condition if two and two.outside == 0 else None
        if two and kept and len(kept) == 1 and isinstance(kept[0], MaskArray) and not found.kept:
            found.kept = kept[0]
            found.factor *= 1 if user.name == "select_n" else two.inside
            return result
        factor = others[0].compact()
        if user.name != "select_n" and layouts.without(softmax.keys, factor.layout) == softmax.keys:
            found.row_factors.append(factor)
            return result
    raise NotFlashError(f"its weights go through {user.name}; {REPAIR}")


def _readers(value: Value) -> list[Node]:
    """Its users, apart from the graph's outputs."""
    return [user for user in value.users if user.name != "outputs"]


def _only_user(view: View, members: set[Node]) -> Node:
    users = [user for user in _readers(view.value) if user not in members]
    if len(users) != 1 or not users[0].outputs:
        raise NotFlashError(_SHARED.format("weights"))
    members.add(users[0])
    return users[0]


def _flash(softmax: Softmax, members: set[Node]) -> Flash:
    softmax = with_appended_sinks(softmax)
    members |= softmax.nodes
    scores, steps = score_steps(softmax, members)
    rounded = softmax.weights.value.dtype if softmax.by_logsumexp else None
    found, weights = Weighting(softmax.sinks, logsumexp_dtype=rounded), softmax.weights
    # Exponentials may reach their sum and their matmul through the same views.
    while softmax.total and (shared := weights.value.only_user):
        if not (later := weights.ahead(shared)) or later.factor != 1:
            break
        weights = later
        members.add(shared)
    while not views.contracts(user := _only_user(weights, members)):
        weights = _after_weights(found, weights, user, softmax)

    ours, dims = user.inputs.index(weights.value), weights.dims
    summed = layouts.joined(*(dims[d] for d in user.params["dimension_numbers"][0][ours]))
    width = math.prod(user.inputs[1 - ours].shape[d] for d in views.free_dims(user, 1 - ours))
    if not layouts.same_axes(summed, softmax.keys) or width == 1:
        raise NotFlashError("its weights do not meet the values as its queries met the keys")
    output = weights.result_of(user, layouts.whole(VALUE_WIDTH, width))
    value = output.operands(summed)[1 - ours]
    query, key = _queries_and_keys(scores, softmax)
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
        path=attention_path(scores, weights),
        softmax=softmax,
        flash=flash,
        obstacle=obstacle,
    )


RULE = Rule(softmax_rule.ANCHORS, match)
