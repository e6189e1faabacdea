"""What the decisions about layers share: `auto`'s limits, exemptions and named recipes."""

import re
from collections.abc import Sequence

import numpy as np
from jax import lax

from te_plugin.config import Rule, Settings
from te_plugin.ops.matmul.contraction import Contraction
from te_plugin.recipe import Recipe, none
from te_plugin.rewrite.graph import Node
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
_ONE_PASS = re.compile(r"DEFAULT|ANY_F8\w+|(B?F16|TF32)_\1_B?F\d\d")

ASKS_FOR_HIGHEST = (
    "it asks for precision=HIGHEST, or an algorithm like it; name it in a rule to quantize it"
)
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


def asks_for_highest(node: Node) -> bool:
    precision = node.params.get("precision")
    return (
        (isinstance(precision, tuple)
        and lax.Precision.HIGHEST in precision)
        or asks_for_an_algorithm(node)
    )


def asks_for_an_algorithm(node: Node) -> bool:
    """One that keeps more bits than a single pass of the tensor cores does."""
    algorithm = node.params.get("precision")
    if isinstance(algorithm, lax.DotAlgorithm):
        types = algorithm.lhs_precision_type, algorithm.rhs_precision_type
        return algorithm.num_primitive_operations > 1 or any(
            np.dtype(t).itemsize > 2 for t in types
        )
    return isinstance(algorithm, lax.DotAlgorithmPreset) and not _ONE_PASS.fullmatch(algorithm.name)


def is_switched_by(rule: Rule, settings: Settings) -> bool:
    """Whether the rule turns on or off a layer that runs alike under every recipe but `none`."""
    return isinstance(rule.recipe, none) != isinstance(settings.recipe, none)


def source_of(rule: Rule | None) -> str:
    return f"the rule {rule.match!r}" if rule else "the recipe"


def named(recipe: Recipe, choice: resolver.Choice, why: str, settings: Settings) -> Decision:
    resolver.report_emulation(recipe.name, choice, settings.fallback)
    emulated = f"; emulated, as {choice.cause}" if choice.refusal else ""
    return Decision(recipe, choice.backend, f"named by {why}{emulated}")
