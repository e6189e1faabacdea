"""What the decisions about layers share: `auto`'s limits, exemptions and named recipes."""

from collections.abc import Collection, Sequence

from jax import lax

from te_plugin.config import Rule, Settings
from te_plugin.ops.matmul.contraction import Contraction
from te_plugin.recipe import Recipe, none
from te_plugin.rewrite import views
from te_plugin.rewrite.graph import Graph, Node, Origin, Value
from te_plugin.rewrite.matches import Decision
from te_plugin.runtime import resolver

# From the break-even sizes in docs/performance.md. A fused norm or activation pays for its cast.
_MIN_WIDTH = {True: 608, False: 768}
_MIN_TOKENS = 512
_MIN_DENSE_FLOPS = 2**34
# A GEMM with fewer columns than one tile waits on memory, and FP8's faster products are wasted.
_MIN_COLUMNS = 128
# For experts, which have a table of their own.
MIN_FLOPS = 2**35

ASKS_FOR_HIGHEST = "it asks for precision=HIGHEST; name it in a rule to quantize it"
NAME_A_RECIPE = "a named recipe takes it all the same"


def too_thin(product: Contraction) -> str | None:
    """Why FP8 would not pay even if a wider neighbour paid for the input's cast, as for LoRA."""
    if product.n < _MIN_COLUMNS:
        return f"too narrow to gain (N is {product.n}, under {_MIN_COLUMNS})"
    return None


def too_small(products: Sequence[Contraction], fused: bool) -> str | None:
    """Why FP8 would not pay for projections of one input: GEMMs save K * N, casts cost K + N."""
    m, k, n = products[0].m, products[0].k, sum(each.n for each in products)
    width = k * n // max(k + n, 1)
    if width < _MIN_WIDTH[fused]:
        return f"too narrow to gain (K*N/(K+N) is {width}, under {_MIN_WIDTH[fused]})"
    if m < _MIN_TOKENS or 2 * m * k * n < _MIN_DENSE_FLOPS * len(products):
        return f"{m} tokens are too few to gain at this width"
    if any(size % 16 for each in products for size in (each.m, each.k, each.n)):
        return "sizes that are not multiples of 16 would need padding"
    return "a batched matmul would run one GEMM at a time" if products[0].batch else None


def followed_values(
    graph: Graph, projections: Collection[Node], escaping: bool = False
) -> set[Value]:
    """The values that some projection depends on, here or, if `escaping`, after this graph."""
    followed = set(graph.sink.inputs if escaping else ())
    for node in reversed(list(graph.nodes)):
        used = not followed.isdisjoint(node.outputs)
        inner = (child for body in node.bodies for child in body.all_nodes())
        if used or node in projections or any(child in projections for child in inner):
            followed.update(node.inputs)
        for body in node.bodies:
            followed |= followed_values(body, projections, used or node.name in ("scan", "while"))
    return followed


def joins_residual(dot: Node) -> bool:
    """Whether the result, perhaps after dropout or scaling, is added to an older activation."""
    value = dot.outputs[0]
    while (user := value.only_user) and views.is_pointwise(user):
        if user.name == "add":
            other = user.inputs[user.inputs[0] is value]
            if other.origin == Origin.DATA and other.shape == value.shape:
                return True
        value = user.outputs[0]
    return False


def asks_for_highest(node: Node) -> bool:
    precision = node.params.get("precision")
    return isinstance(precision, tuple) and lax.Precision.HIGHEST in precision


def is_switched_by(rule: Rule, settings: Settings) -> bool:
    """Whether the rule turns on or off a layer that runs alike under every recipe but `none`."""
    return isinstance(rule.recipe, none) != isinstance(settings.recipe, none)


def source_of(rule: Rule | None) -> str:
    return f"the rule {rule.match!r}" if rule else "the recipe"


def named(recipe: Recipe, choice: resolver.Choice, why: str, settings: Settings) -> Decision:
    resolver.report_emulation(recipe.name, choice, settings.fallback)
    emulated = f"; emulated, as {choice.cause}" if choice.refusal else ""
    return Decision(recipe, choice.backend, f"named by {why}{emulated}")
