"""Recognises attention around a softmax: scores, scale, masks and biases, dropout and values."""

import dataclasses
import math
from collections.abc import Collection

from te_plugin.surgery.graph import Node, Value, only_feeds
from te_plugin.surgery.patterns import axes, masks
from te_plugin.surgery.patterns.axes import Labelled, Labels
from te_plugin.surgery.patterns.masks import Condition, Given
from te_plugin.surgery.patterns.softmax import SoftmaxMatch
from te_plugin.surgery.weights import is_cast

# The labels of a head's width, in the queries and keys and in the values.
WIDTH, VALUE_WIDTH = -1, -2
# A score this low has a weight of exactly zero beside any ordinary one.
_HIDING = -5e3


class NotAttentionError(Exception):
    """The message says what stands between the softmax and flash attention."""


@dataclasses.dataclass
class AttentionMatch:
    """Labels are the axes of the softmax.

    Scores outside `condition` are replaced by `fill`, or if `additive`, have it added.
    """

    key_label: int
    sizes: dict[int, int]
    scale: float = 1.0
    biases: list[tuple[Labelled, float]] = dataclasses.field(default_factory=list)
    condition: Condition = ()
    fill: float | None = None
    additive: bool = False
    kept: Given | None = None
    kept_scale: float = 1.0
    # Factors of whole heads, which apply to the output as they would to the weights.
    head_factors: list[Labelled] = dataclasses.field(default_factory=list)
    query: Labelled = dataclasses.field(init=False)
    key: Labelled = dataclasses.field(init=False)
    value: Labelled = dataclasses.field(init=False)
    output: Labelled = dataclasses.field(init=False)
    # The dtype in which a bias meets the scores.
    bias_dtype: object = None


def scores_behind(value: Value, depth: int = 12) -> Node | None:
    """The batched matmul that `value` is an elementwise function of."""
    node = value.producer
    if node is None or depth == 0 or node.replacement:
        return None
    if node.name == "dot_general":
        return node
    same_size = (v for v in node.inputs if math.prod(v.shape) == math.prod(value.shape))
    return next(filter(None, (scores_behind(v, depth - 1) for v in same_size)), None)


def _scaled(node: Node) -> tuple[Value, float] | None:
    """The operand and the factor of a product or quotient with a known number."""
    for i in {"mul": (1, 0), "div": (1,)}.get(node.name, ()):
        factor, other = masks.constant(node.inputs[i]), node.inputs[1 - i]
        if factor and 0 < factor < math.inf and other.shape == node.outputs[0].shape:
            return other, 1 / factor if node.name == "div" else factor
    return None


def _hide(match: AttentionMatch, condition: Condition | None, fill: float) -> None:
    if condition is None or fill * match.scale > _HIDING or match.fill not in (None, fill):
        raise NotAttentionError("its mask replaces scores in a way that flash attention cannot")
    if match.biases and fill > -math.inf:
        raise NotAttentionError("a bias is added to its hidden scores, and may bring them back")
    match.condition, match.fill = match.condition + condition, fill


def _undo(match: AttentionMatch, node: Node, scores: Labelled) -> Labelled:
    """Records what `node` does to the scores, and returns them as they were before it."""
    if is_cast(node):
        return Labelled(node.inputs[0], scores.labels)
    if (labels := axes.before(node, scores.labels)) is not None:
        if axes.present(labels) and len(axes.present(labels)) == len(axes.present(scores.labels)):
            return Labelled(node.inputs[0], labels)
    elif scaled := _scaled(node):
        match.scale *= scaled[1]
        return Labelled(scaled[0], scores.labels)
    elif node.name == "add":
        inner, other = node.inputs if scores_behind(node.inputs[0]) else node.inputs[::-1]
        match.biases.append((scores.operand(other), match.scale))
        match.bias_dtype = inner.dtype
        return Labelled(inner, scores.labels)
    elif node.name == "select_n" and len(node.inputs) == 3:
        which = masks.two_valued(scores.operand(node.inputs[0]))
        for visible in (True, False):
            if which and (fill := masks.constant(node.inputs[2 - visible])) is not None:
                _hide(match, which.where(visible), fill)
                return Labelled(node.inputs[1 + visible], scores.labels)
    raise NotAttentionError(f"its scores go through {node.name}")


def _additive_mask(match: AttentionMatch) -> None:
    """Turns a lone bias of zeros and huge negative numbers into a mask."""
    found = masks.two_valued(match.biases[0][0]) if len(match.biases) == 1 else None
    if not found or match.fill is not None or max(found.inside, found.outside) != 0:
        return
    fill, condition = min(found.inside, found.outside), found.where(False)
    if not found.condition and fill == 0:
        match.biases = []
    elif condition is not None and fill * match.biases[0][1] <= _HIDING:
        match.condition, match.fill, match.additive, match.biases = condition, fill, True, []


def _free(shape: tuple[int, ...], contracted: Collection[int], batch: Collection[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in (*contracted, *batch)]


def _read_scores(match: AttentionMatch, dot: Node, labels: Labels) -> None:
    contracted, batch = dot.params["dimension_numbers"]
    if len(contracted[0]) != 1:
        raise NotAttentionError("its scores contract more than one axis")
    sides, free = [], iter(labels[len(batch[0]) :])
    for side, value in enumerate(dot.inputs):
        named = dict(zip(batch[side], labels, strict=False)) | {contracted[side][0]: WIDTH}
        named |= {axis: next(free) for axis in _free(value.shape, contracted[side], batch[side])}
        own = axes.trimmed([named[axis] for axis in range(len(value.shape))], value.shape)
        # Flax scales the query, and some models widen it first.
        while (node := value.producer) and len(value.users) == 1:
            if scaled := _scaled(node):
                value, match.scale = scaled[0], match.scale * scaled[1]
            elif is_cast(node) and node.inputs[0].dtype.itemsize < value.dtype.itemsize:
                value = node.inputs[0]
            else:
                break
        sides.append(Labelled(value, own))
    match.sizes[WIDTH] = dot.inputs[0].shape[contracted[0][0]]
    match.query, match.key = sorted(sides, key=lambda side: match.key_label in side.labels)
    if set(axes.present(match.key.labels)) - set(match.query.labels) != {match.key_label}:
        raise NotAttentionError("its softmax is not over the keys")


def _read_dropout(match: AttentionMatch, node: Node, weights: Labelled) -> bool:
    """Flax multiplies the weights by a mask that is divided by the share that it keeps."""
    if node.name != "mul" or match.kept or node.outputs[0].shape != weights.value.shape:
        return False
    found = masks.two_valued(weights.operand(node.inputs[node.inputs[0] is weights.value]))
    if not found or found.outside != 0 or len(found.condition) != 1:
        return False
    (kept,) = found.condition
    if isinstance(kept, Given):
        match.kept, match.kept_scale = kept, found.inside
    return match.kept is not None


def _read_head_factor(match: AttentionMatch, dot: Node, weights: Labelled) -> Labels | None:
    """The labels after a dot_general that contracts nothing, and so only scales the weights."""
    contracted, batch = dot.params["dimension_numbers"]
    ours = dot.inputs.index(weights.value)
    factor, shared = dot.inputs[1 - ours], [weights.labels[axis] for axis in batch[ours]]
    if len(factor.shape) != len(shared) or match.key_label in shared:
        return None
    by_axis = dict(zip(batch[1 - ours], shared, strict=True))
    match.head_factors.append(Labelled(factor, tuple(by_axis[a] for a in range(len(shared)))))
    own = _free(weights.value.shape, contracted[ours], batch[ours])
    return (*shared, *(weights.labels[axis] for axis in own))


def _contracts(node: Node) -> bool:
    return node.name == "dot_general" and bool(node.params["dimension_numbers"][0][0])


def _read_values(match: AttentionMatch, dot: Node, weights: Labelled) -> None:
    contracted, batch = dot.params["dimension_numbers"]
    ours = dot.inputs.index(weights.value)
    value, theirs = dot.inputs[1 - ours], 1 - ours
    shared = [weights.labels[axis] for axis in batch[ours]]
    free = _free(value.shape, contracted[theirs], batch[theirs])
    over_keys = [weights.labels[axis] for axis in contracted[ours]] == [match.key_label]
    heads = set(axes.present(match.key.labels)) - {match.key_label, WIDTH}
    if (
        not over_keys
        or sum(value.shape[a] != 1 for a in free) != 1
        or set(shared) - {None} != heads
    ):
        raise NotAttentionError("its weights do not meet the values as its queries met the keys")
    named = dict(zip(batch[theirs], shared, strict=True)) | {contracted[theirs][0]: match.key_label}
    labels = axes.trimmed([named.get(a, VALUE_WIDTH) for a in range(len(value.shape))], value.shape)
    match.sizes[VALUE_WIDTH] = math.prod(value.shape[axis] for axis in free)
    widened = (node := value.producer) and is_cast(node) and node.inputs[0].dtype.itemsize == 2
    match.value = Labelled(node.inputs[0] if node and widened else value, labels)
    own = [weights.labels[a] for a in _free(weights.value.shape, contracted[ours], batch[ours])]
    sides = [own, [labels[axis] for axis in free]][:: 1 - 2 * ours]
    match.output = Labelled(dot.outputs[0], (*shared, *sides[0], *sides[1]))


def match_attention(softmax: SoftmaxMatch) -> AttentionMatch:
    shape = softmax.output.shape
    match = AttentionMatch(softmax.axis, dict(enumerate(shape)))
    scores = softmax.logits
    readers: Collection[Node] = softmax.nodes
    while node := scores.value.producer:
        if not only_feeds(scores.value, readers):
            raise NotAttentionError("its scores have another consumer")
        if node.name == "dot_general":
            break
        scores, readers = _undo(match, node, scores), [node]
    if node is None or scores.labels != axes.trimmed(scores.labels, scores.value.shape):
        raise NotAttentionError("its scores are not a matmul's")
    _additive_mask(match)
    _read_scores(match, node, scores.labels)

    weights = Labelled(softmax.output, axes.numbered(shape))
    while (user := weights.value.only_user) and user.outputs and not _contracts(user):
        unmoved = is_cast(user) or _read_dropout(match, user, weights)
        labels = weights.labels if unmoved else axes.after(user, weights.labels)
        if user.name == "dot_general":
            labels = _read_head_factor(match, user, weights)
        if labels is None:
            raise NotAttentionError(f"its weights go through {user.name}")
        weights = Labelled(user.outputs[0], labels)
    if user is None or user.name != "dot_general":
        raise NotAttentionError("its weights have another consumer")
    _read_values(match, user, weights)
    return match
