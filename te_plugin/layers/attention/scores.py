"""Follows attention's scores back from the softmax to their matmul."""

import dataclasses
import math
from collections.abc import Sequence

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.views import View
from te_plugin.layers.attention.flash import ScoreStep
from te_plugin.layers.attention.masks import MaskReader, two_valued
from te_plugin.layers.attention.softmax import Softmax, copies_ahead, unshifted
from te_plugin.ops.attention.written import HIDING, SoftmaxForm

REPAIR = "te.ops.attention has the forms that a kernel takes"
_MAX_DEPTH = 24


class NotFlashError(Exception):
    """The message says what stands between the softmax and flash attention."""


def scores_behind(value: Value, depth: int = _MAX_DEPTH) -> Node | None:
    """The matmul that `value` is computed from, perhaps with a column more, as for a sink."""
    node = value.producer
    if node is None or depth == 0 or node.name == "opaque":
        return None
    if views.contracts(node):
        return node
    large = (v for v in node.inputs if v.size == value.size or node.name in ("concatenate", "pad"))
    return next(filter(None, (scores_behind(v, depth - 1) for v in large)), None)


def _without_column(joint: View, softmax: Softmax) -> tuple[Value, View | float, int] | None:
    """If one column was joined to the scores: they, that column, and their first place."""
    node, dims = joint.value.producer, joint.dims
    if node is None or softmax.keys not in dims or len(softmax.keys) != 1:
        return None
    axis = dims.index(softmax.keys)
    if node.name == "pad":
        widths = [tuple(each) for each in node.params["padding_config"]]
        if (own := widths.pop(axis)) not in ((1, 0, 0), (0, 1, 0)) or any(map(any, widths)):
            return None
        return node.inputs[0], View(node.inputs[1], ()), own[0]
    if node.name != "concatenate" or node.params["dimension"] != axis or len(node.inputs) != 2:
        return None
    column, scores = sorted(node.inputs, key=lambda value: value.shape[axis])
    sinks = View(column, layouts.without(joint.layout, softmax.keys)).compact()
    return (
        (scores, sinks, node.inputs.index(scores))
        if column.shape[axis] == 1 < scores.shape[axis]
        else None
    )


def with_appended_sinks(softmax: Softmax) -> Softmax:
    """The softmax of the real keys, if it has one column more whose weights are cut off again."""
    if softmax.where or softmax.masked:
        return softmax
    logits, nodes = softmax.logits, set(softmax.nodes)
    # Some models take the maximum out before they call a softmax that does so too.
    if softmax.sinks is None and softmax.form == SoftmaxForm():
        shift = unshifted(logits, softmax.keys)
        if not shift.floor:
            logits, nodes = shift.logits, nodes | shift.nodes
    softmax = dataclasses.replace(softmax, logits=logits, nodes=frozenset(nodes))
    trail = list(logits.copies())
    if softmax.sinks is not None or not (found := _without_column(trail[-1], softmax)):
        return softmax
    scores, sinks, first = found
    (wide,) = softmax.keys
    keys = layouts.whole("keys", wide.size - 1)

    def narrowed(view: View, value: Value) -> View:
        return View(value, layouts.joined(*(keys if dim == (wide,) else dim for dim in view.dims)))

    for view, user, between in copies_ahead(softmax.weights):
        if user.name != "slice" or (wide,) not in view.dims:
            continue
        axis, starts = view.dims.index((wide,)), user.params["start_indices"]
        shape = tuple(n - (d == axis) for d, n in enumerate(view.value.shape))
        whole = all(stride == 1 for stride in user.params["strides"] or ())
        if whole and user.outputs[0].shape == shape and starts[axis] == first:
            joining = trail[-1].value.producer
            assert joining is not None
            return dataclasses.replace(
                softmax,
                logits=narrowed(trail[-1], scores),
                keys=keys,
                weights=narrowed(view, user.outputs[0]),
                nodes=softmax.nodes | between | {user, joining, *views.nodes_of(trail)},
                sinks=sinks,
            )
    return softmax


def _undo(scores: View, reader: MaskReader) -> tuple[View, ScoreStep]:
    """The scores as they were before the op that made them, and what that op does."""
    node, dtype = scores.value.producer, scores.value.dtype
    assert node is not None
    earlier = scores.back()
    if earlier and earlier.value.size == scores.value.size and earlier.factor > 0:
        return dataclasses.replace(earlier, factor=1.0), ScoreStep(dtype, earlier.factor)
    if node.name == "tanh":
        return scores.operands()[0], ScoreStep(dtype, tanh=True)
    if node.name in ("add", "sub"):
        inner, bias = sorted(scores.operands(), key=lambda v: scores_behind(v.value) is None)
        if inner.value.size == scores.value.size and node.name == "add":
            return inner, ScoreStep(dtype, bias=bias)
        if inner.value.size == scores.value.size and inner.value is node.inputs[0]:
            return inner, ScoreStep(dtype, bias=dataclasses.replace(bias, factor=-1.0))
    if node.name == "select_n" and len(node.inputs) == 3:
        which, *cases = scores.operands()
        found = two_valued(reader.read(which))
        for visible in (True, False):
            if found and (fill := cases[not visible].value.number) is not None:
                if (condition := found.where(visible)) is None:
                    break
                return cases[visible], ScoreStep(dtype, condition=condition, fill=fill)
    raise NotFlashError(f"its scores go through {node.name}; {REPAIR}")


def as_masks(
    step: ScoreStep, later_scale: float, reader: MaskReader, depth: int = _MAX_DEPTH
) -> list[ScoreStep] | None:
    """A bias of zeros and huge negative numbers is a mask, and a sum of such is several."""
    assert step.bias
    if not (found := two_valued(reader.read(step.bias))):
        source = step.bias.source
        if not (node := source.value.producer) or node.name != "add" or not depth:
            return None
        terms = (dataclasses.replace(each, factor=source.factor) for each in source.operands())
        own = step._replace(dtype=source.value.dtype)
        first, second = (
            as_masks(own._replace(bias=term), later_scale, reader, depth // 2) for term in terms
        )
        if first is None or second is None:
            return None
        waiting = [each._replace(waits=True) for each in first + second]
        # The last step hides nothing more, and adds the sum to the scores.
        return waiting and [*waiting, ScoreStep(step.dtype, adds_fill=True)]
    if found.inside == found.outside == 0:
        return []
    fill, condition = step.bias.factor * (found.inside or found.outside), found.where(False)
    if condition is None or not fill * later_scale <= HIDING:
        return None
    return [ScoreStep(step.dtype, condition=condition, fill=fill, adds_fill=True)]


def score_steps(
    softmax: Softmax, members: set[Node], reader: MaskReader
) -> tuple[View, Sequence[ScoreStep]]:
    """The result of the first matmul, and what is done to it, in order."""
    scores, steps, scales = softmax.logits, list[ScoreStep](), [1.0]
    if softmax.where:
        found = two_valued(reader.read(softmax.where))
        if not found or (condition := found.where(True)) is None:
            raise NotFlashError(f"its scores go through select_n; {REPAIR}")
        steps.append(ScoreStep(scores.value.dtype, condition=condition, fill=-math.inf))
        scales.append(1.0)
    while (node := scores.value.producer) and not views.contracts(node):
        members.add(node)
        scores, step = _undo(scores, reader)
        if (step.tanh or step.bias or step.condition is not None) and any(s.tanh for s in steps):
            raise NotFlashError(
                "its soft cap comes after a mask, a bias or another cap; cap the scores first"
            )
        if step.condition is not None and not step.fill * scales[-1] <= HIDING:
            raise NotFlashError(
                "its mask replaces scores in a way that flash attention cannot; "
                f"write {HIDING:g} or less for a hidden one"
            )
        steps.append(step)
        scales.append(scales[-1] * step.factor)
    if node is None or scores.value.size != softmax.weights.value.size:
        raise NotFlashError(f"its scores are not a matmul's; {REPAIR}")
    members.add(node)
    steps, scales = steps[::-1], scales[-2::-1]
    read = [as_masks(s, k, reader) if s.bias else [s] for s, k in zip(steps, scales, strict=True)]
    # Beside a real bias, an added mask is best left a part of it.
    if None not in read:
        steps = [step for each in read for step in each or ()]
    return scores, [ScoreStep(scores.value.dtype), *steps]
