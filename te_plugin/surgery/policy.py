"""Decides for each projection whether it is quantized, by which recipe, and on which back end."""

import dataclasses
from collections.abc import Collection, Sequence

from jax import lax

from te_plugin import resolver
from te_plugin.config import Rule, Settings
from te_plugin.ops.contraction import Contraction
from te_plugin.recipe import Recipe, auto, none
from te_plugin.registry import REFERENCE
from te_plugin.surgery.graph import Graph, Node, Origin, Value
from te_plugin.surgery.patterns import numeric
from te_plugin.surgery.patterns.matmul import Matmul, multiplies_weights, other_operand
from te_plugin.surgery.report import STOCK
from te_plugin.surgery.weights import Weights, is_view

# From the break-even sizes in docs/performance.md. A fused norm or activation pays for its cast.
_MIN_WIDTH = {True: 768, False: 1280}
_MIN_TOKENS = 1024
_MIN_FLOPS = 2**35

ASKS_FOR_HIGHEST = "it asks for precision=HIGHEST; name it in a rule to quantize it"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """With `if_faster`, it holds only if the projections that share an input are large enough."""

    recipe: Recipe
    backend: str
    reason: str = dataclasses.field(compare=False)
    if_faster: bool = False


def leave(reason: str, recipe: Recipe | None = None) -> Verdict:
    return Verdict(recipe or none(), STOCK, reason)


def too_small(views: Sequence[Contraction], fused: bool) -> str | None:
    """Why FP8 would not pay for projections of one input: GEMMs save K * N, casts cost K + N."""
    m, k, n = views[0].m, views[0].k, sum(view.n for view in views)
    width = k * n // max(k + n, 1)
    if width < _MIN_WIDTH[fused]:
        return f"auto: too narrow to gain (K*N/(K+N) is {width}, under {_MIN_WIDTH[fused]})"
    if m < _MIN_TOKENS or 2 * m * k * n < _MIN_FLOPS * len(views):
        return f"auto: {m} tokens are too few to gain at this width"
    if any(size % 16 for view in views for size in (view.m, view.k, view.n)):
        return "auto: sizes that are not multiples of 16 would need padding"
    return "auto: a batched matmul would run one GEMM at a time" if views[0].batch else None


def followed_values(graph: Graph, matmuls: Collection[Node], escaping: bool) -> set[Value]:
    """The values that some projection depends on, here or, if `escaping`, after this graph."""
    followed = set(graph.sink.inputs if escaping else ())
    for node in reversed(list(graph.nodes)):
        if holds_projection(node, matmuls) or not followed.isdisjoint(node.outputs):
            followed.update(node.inputs)
    return followed


def holds_projection(node: Node, matmuls: Collection[Node]) -> bool:
    inner = (child for body in node.bodies for child in body.nodes)
    return node in matmuls or any(holds_projection(child, matmuls) for child in inner)


def _joins_residual(matmul: Matmul) -> bool:
    """Whether the result, perhaps after dropout or scaling, is added to an older activation."""
    value = matmul.epilogue.output
    while user := value.only_user:
        if user.name == "add":
            other = other_operand(user, value)
            if other.origin == Origin.DATA and other.shape == value.shape:
                return True
        if not user.outputs or not (is_view(user) or numeric.is_elementwise(user)):
            break
        value = user.outputs[0]
    return False


def asks_for_highest(node: Node) -> bool:
    precision = node.params["precision"]
    return isinstance(precision, tuple) and lax.Precision.HIGHEST in precision


def source_of(rule: Rule | None) -> str:
    return f"the rule {rule.match!r}" if rule else "the recipe"


def named(recipe: Recipe, choice: resolver.Choice, why: str, settings: Settings) -> Verdict:
    resolver.report_emulation(recipe.name, choice, settings.fallback)
    emulated = f"; emulated, as {choice.cause}" if choice.refusal else ""
    return Verdict(recipe, choice.backend, f"named by {why}{emulated}")


def decide(matmul: Matmul, settings: Settings, weights: Weights, followed: bool) -> Verdict:
    path = matmul.weight.path
    rule, recipe = settings.rule_for(path), settings.recipe_for(path)
    why, automatic = source_of(rule), isinstance(recipe, auto)
    if recipe.casts is None and not automatic:
        return leave(f"{why} quantizes nothing", recipe)
    if obstacle := matmul.obstacle():
        return leave(obstacle)
    if multiplies_weights(matmul, weights):
        return leave("both of its operands are weights")
    if not rule or automatic:
        if path in weights.lookup_tables or path.rsplit("/", 1)[-1] == "embedding":
            return leave("its weight is also a lookup table; name it in a rule to quantize it")
        if asks_for_highest(matmul.node):
            return leave(ASKS_FOR_HIGHEST)

    chosen = settings.auto_recipe if automatic else recipe
    avals = (value.aval for value in matmul.node.inputs)
    choice = resolver.resolve("gemm", settings.backend, *avals, casts=chosen.casts)
    if not automatic:
        return named(recipe, choice, why, settings)
    if choice.backend == REFERENCE:
        return leave(f"auto never emulates: {choice.cause or 'the back end is reference'}")
    if not followed and not _joins_residual(matmul):
        return leave("auto: it is an output head")
    return Verdict(chosen, choice.backend, "auto: large enough to gain", if_faster=True)
