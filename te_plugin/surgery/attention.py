"""Swaps attention: flash attention where it serves, else the fused softmax where that gains."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from te_plugin import resolver
from te_plugin.config import Settings
from te_plugin.ops import softmaxes
from te_plugin.recipe import BF16, none
from te_plugin.registry import REFERENCE
from te_plugin.surgery import policy
from te_plugin.surgery.flash import Flash
from te_plugin.surgery.graph import Graph, Node, Origin, Value
from te_plugin.surgery.patterns import axes
from te_plugin.surgery.patterns.attention import NotAttentionError, match_attention, scores_behind
from te_plugin.surgery.patterns.softmax import SoftmaxMatch, match_softmax
from te_plugin.surgery.policy import Verdict
from te_plugin.surgery.splice import typed_like
from te_plugin.surgery.weights import Weights

# Below these a row leaves most of a warp idle, or the launch is all that there is to gain.
_MIN_SOFTMAX_KEYS = 256
_MIN_SOFTMAX_SIZE = 2**22


class Found(NamedTuple):
    node: Node
    path: str
    verdict: Verdict


def _path(scores: Node, weights: Weights) -> str:
    """Attention has no parameter, so it is named after the module of the nearest one before it."""
    pending = collections.deque(scores.inputs)
    seen: set[Value] = set()
    while pending and len(seen) < 256:
        value = pending.popleft()
        if weight := weights.get(value):
            module = weight.path.removesuffix("/bias").split("/")[:-1]
            return "/".join([*module, "attention"])
        if value.producer and value not in seen:
            seen.add(value)
            pending.extend(value.producer.inputs)
    return "attention"


def _replace(graph: Graph, output: Value, inputs: list[Value], compute: Callable[..., Any]) -> None:
    """Computes `output` from earlier values. The nodes between are then unused."""
    last = output.producer
    assert last is not None
    node = Node("te_attention", last.eqn, list(inputs), [output], last.callers)
    node.replacement = lambda args, _: typed_like([output], lambda *args: [compute(args)], args)
    graph.merge([last], node)


def _use_flash(graph: Graph, softmax: SoftmaxMatch, settings: Settings) -> str:
    match = match_attention(softmax)
    dtypes = {array.value.dtype for array in (match.query, match.key, match.value)}
    if len(dtypes) > 1 or dtypes == {jnp.dtype(jnp.float32)}:
        if not settings.attention_dtype:
            raise NotAttentionError("it is float32; te.attention_dtype=bfloat16 would narrow it")
        dtypes = {jnp.dtype(settings.attention_dtype)}
    flash = Flash(match, dtypes.pop())
    choice, inputs = flash.choose(), flash.inputs
    if choice.backend == REFERENCE:
        raise NotAttentionError(choice.cause)

    def compute(args: Sequence[Any]) -> Any:
        return flash.run(choice.backend, dict(zip(inputs, args, strict=True)))

    _replace(graph, match.output.value, inputs, compute)
    features = {
        "causal": flash.causal,
        f"window of {flash.window}": flash.window,
        "mask": flash.masks,
        "bias": match.biases,
        "dropout": match.kept,
    }
    return ", ".join(["cuDNN flash attention", *(name for name, used in features.items() if used)])


def _use_fused_softmax(graph: Graph, softmax: SoftmaxMatch) -> bool:
    logits, shape = softmax.logits.value, softmax.output.shape
    by_rows = softmax.logits.labels == axes.numbered(shape) and softmax.axis == len(shape) - 1
    gains = shape[-1] >= _MIN_SOFTMAX_KEYS and math.prod(shape) >= _MIN_SOFTMAX_SIZE
    if not gains or not by_rows or softmax.output.dtype != logits.dtype:
        return False
    if resolver.resolve("softmax_forward", "auto", logits.aval).backend == REFERENCE:
        return False

    def compute(args: Sequence[Any]) -> Any:
        # Attention's own four axes are kept, with their shardings.
        logits = args[0] if len(shape) == 4 else args[0].reshape(-1, 1, *shape[-2:])
        return softmaxes.softmax(logits).reshape(shape)

    _replace(graph, softmax.output, [logits], compute)
    return True


def _swap(graph: Graph, softmax: SoftmaxMatch, settings: Settings) -> Verdict:
    if settings.backend == REFERENCE:
        return policy.leave("the back end is reference")
    if not all(isinstance(size, int) for size in softmax.output.shape):
        return policy.leave("its shape is symbolic")
    try:
        return Verdict(BF16(), "cuda", _use_flash(graph, softmax, settings))
    except NotAttentionError as obstacle:
        reason = f"no flash attention, as {obstacle}"
    if _use_fused_softmax(graph, softmax):
        return Verdict(BF16(), "cuda", f"fused softmax; {reason}")
    return policy.leave(reason)


def rewrite(
    graph: Graph, settings: Settings, weights: Weights, sealed: str | None
) -> Iterator[Found]:
    """Swaps each softmax of a product of two activations, and says what became of it."""
    for node in list(graph.nodes):
        softmax = match_softmax(node)
        scores = scores_behind(softmax.logits.value) if softmax else None
        if not softmax or not scores or any(v.origin != Origin.DATA for v in scores.inputs):
            continue
        if any(map(weights.get, scores.inputs)):
            continue
        path = _path(scores, weights)
        if sealed or isinstance(settings.recipe_for(path), none):
            yield Found(node, path, policy.leave(sealed or "the recipe is none"))
        else:
            yield Found(node, path, _swap(graph, softmax, settings))
    if graph.changed:
        graph.prune()
