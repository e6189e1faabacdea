"""Follows attention's scores back from the softmax to their matmul."""

import dataclasses
import math
from collections.abc import Sequence

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout
from te_plugin.ir.views import View
from te_plugin.layers.attention.flash import ScoreStep
from te_plugin.layers.attention.masks import MaskReader, two_valued
from te_plugin.layers.attention.softmax import Softmax, unshifted
from te_plugin.layers.attention.walks import ahead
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
    # Some models take the maximum out before they call a softmax that does so too.
    if softmax.sinks is None and softmax.form == SoftmaxForm():
        shift = unshifted(softmax.logits, softmax.keys)
        softmax = softmax if shift.floor else dataclasses.replace(softmax, logits=shift.logits)
    *_, joint = softmax.logits.copies()
    if softmax.sinks is not None or not (found := _without_column(joint, softmax)):
        return softmax
    scores, sinks, first = found
    (wide,) = softmax.keys
    keys = layouts.whole("keys", wide.size - 1)

    def narrowed(view: View, value: Value) -> View:
        return View(value, layouts.joined(*(keys if dim == (wide,) else dim for dim in view.dims)))

    for view, user in ((v, user) for v in ahead(softmax.weights) for user in v.value.users):
        if user.name != "slice" or (wide,) not in view.dims:
            continue
        axis, starts = view.dims.index((wide,)), user.params["start_indices"]
        shape = tuple(n - (d == axis) for d, n in enumerate(view.value.shape))
        whole = all(stride == 1 for stride in user.params["strides"] or ())
        if whole and user.outputs[0].shape == shape and starts[axis] == first:
            logits, weights = narrowed(joint, scores), narrowed(view, user.outputs[0])
            return dataclasses.replace(
                softmax, logits=logits, keys=keys, weights=weights, sinks=sinks
            )
    return softmax


def _undo(scores: View, keys: Layout, reader: MaskReader) -> tuple[View, ScoreStep]:
    """The scores as they were before the op that made them, and what that op does."""
    node, dtype = scores.value.producer, scores.value.dtype
    assert node is not None
    earlier = scores.back()
    if earlier and earlier.value.size == scores.value.size and earlier.factor > 0:
        return dataclasses.replace(earlier, factor=1.0), ScoreStep(dtype, earlier.factor)
    if node.name == "tanh":
        return scores.operands()[0], ScoreStep(dtype, tanh=True)
    refusal = NotFlashError(f"its scores go through {node.name}; {REPAIR}")
    selects = node.name == "select_n" and len(node.inputs) == 3
    if not selects and node.name not in ("add", "div", "dot_general", "mul", "sub"):
        raise refusal
    *which, first, second = scores.operands()
    inner, other = sorted(
        (first, second),
        key=lambda v: v.value.size != scores.value.size or not scores_behind(v.value),
    )
    if inner.value.size != scores.value.size or (inner is second and node.name in ("div", "sub")):
        raise refusal
    if node.name in ("add", "sub"):
        bias = dataclasses.replace(other, factor=1.0 if node.name == "add" else -1.0)
        return inner, ScoreStep(dtype, bias=bias)
    fill, compact = other.value.number, other.compact()
    by_row = fill is None and layouts.without(keys, compact.layout) == keys
    if by_row and not selects:
        return inner, ScoreStep(dtype, row_factor=compact, divides=node.name == "div")
    found = two_valued(reader.read(which[0])) if selects and (by_row or fill is not None) else None
    if not found or (condition := found.where(inner is second)) is None:
        raise refusal
    if fill is None:
        return inner, ScoreStep(dtype, condition=condition, fill=-math.inf, given_fill=compact)
    return inner, ScoreStep(dtype, condition=condition, fill=fill)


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


def score_steps(softmax: Softmax, reader: MaskReader) -> tuple[View, list[ScoreStep]]:
    """The result of the first matmul, and what is done to it, in order."""
    scores, steps = softmax.logits, list[ScoreStep]()
    if softmax.where:
        found = two_valued(reader.read(softmax.where))
        if not found or (condition := found.where(True)) is None:
            raise NotFlashError(f"its scores go through select_n; {REPAIR}")
        steps.append(ScoreStep(scores.value.dtype, condition=condition, fill=-math.inf))
    while (node := scores.value.producer) and not views.contracts(node):
        scores, step = _undo(scores, softmax.keys, reader)
        if not step.only_scales and any(later.tanh for later in steps):
            raise NotFlashError(
                "its soft cap comes after a mask, a bias or another cap; cap the scores first"
            )
        if step.tanh and any(later.row_factor for later in steps):
            raise NotFlashError("an array scales its scores after a soft cap; cap them last")
        if step.condition is not None and not step.fill * _scale_of(steps) <= HIDING:
            raise NotFlashError(
                "its mask replaces scores in a way that flash attention cannot; "
                f"write {HIDING:g} or less for a hidden one"
            )
        steps.insert(0, step)
    if node is None or scores.value.size != softmax.weights.value.size:
        raise NotFlashError(f"its scores are not a matmul's; {REPAIR}")
    return scores, [ScoreStep(scores.value.dtype), *steps]


def _scale_of(steps: Sequence[ScoreStep]) -> float:
    return math.prod(step.factor for step in steps)


def second_product(steps: Sequence[ScoreStep]) -> tuple[View, list[ScoreStep]] | None:
    """A matmul's result that is added first, as a multiple of the scores, and the other steps."""
    place, step = next(
        ((i, s) for i, s in enumerate(steps) if not s.only_scales or s.row_factor), (0, steps[0])
    )
    product = step.bias and step.bias.source
    if not product or not product.value.producer or not views.contracts(product.value.producer):
        return None
    relative = dataclasses.replace(product, factor=product.factor / _scale_of(steps[:place]))
    return relative, [*steps[:place], ScoreStep(step.dtype), *steps[place + 1 :]]


def with_added_masks(steps: Sequence[ScoreStep], reader: MaskReader) -> list[ScoreStep]:
    read = [
        as_masks(step, _scale_of(steps[place + 1 :]), reader) if step.bias else [step]
        for place, step in enumerate(steps)
    ]
    # Beside a real bias, an added mask is best left a part of it.
    if None in read:
        return [step._replace(bias=step.bias and step.bias.compact()) for step in steps]
    return [step for each in read for step in each or ()]
