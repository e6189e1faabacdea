"""What the decisions about layers share: `auto`'s limits, exemptions and named recipes."""

import dataclasses
import enum
import re
from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np
from jax import lax
from jax.core import ShapedArray

from te_plugin.config import Rule, Settings
from te_plugin.ir.graph import Node
from te_plugin.ir.linear import Linear
from te_plugin.ir.matches import Context, Decision, Match, leave
from te_plugin.ops.dispatch import Op
from te_plugin.ops.matmul.contraction import Contraction
from te_plugin.ops.matmul.op import MATMUL
from te_plugin.ops.matmul.scale_modes import HOPPER
from te_plugin.ops.matmul.token_scales import costs_a_pass
from te_plugin.passes import agreement
from te_plugin.passes.shards import shard_of
from te_plugin.recipe import Recipe, auto, none
from te_plugin.runtime import resolver
from te_plugin.runtime.registry import REFERENCE, Call

# From the sizes in docs/choose-a-recipe.md. A fused norm or activation pays for its cast.
_MIN_WIDTH = {True: 384, False: 576}
# For a width that 16 does not divide, and that is padded by copying activations.
_MIN_PADDED_WIDTH = 1024
# Where the tokens' scales take a pass over the result, the casts move about twice the bytes.
_WIDER_WITH_A_PASS = 2
_MIN_TOKENS = 512
_MIN_DENSE_FLOPS = {True: 2**34, False: 2**35}
# A GEMM with fewer columns than one tile waits on memory, and FP8's faster products are wasted.
_MIN_COLUMNS = 128
# For experts, which have a table of their own.
MIN_FLOPS = 2**35
_ONE_PASS = re.compile(r"DEFAULT|ANY_F8\w+|(B?F16|TF32)_\1_B?F\d\d")

_BATCHED = "a batched matmul would run one GEMM at a time"
NAME_A_RECIPE = "a named recipe takes it all the same"


class Exemption(enum.Enum):
    """Why a projection is left alone unless a rule gives it a recipe."""

    TABLE = "its weight is also a lookup table"
    HIGHEST = "it asks for precision=HIGHEST"
    ALGORITHM = "it asks for an algorithm of high precision"
    ROUTER = "it is a router, whose picks rounding would change"
    ANGLES = "it gives angles, which rounding would turn"

    def decision(self, *, as_asked: bool = False) -> Decision:
        left = leave(f"{self.value}; name it in a rule to quantize it", as_asked=as_asked)
        # A stored scale state may have entries for these.
        reserves = self not in (Exemption.TABLE, Exemption.HIGHEST)
        return dataclasses.replace(left, reserves=reserves)


def is_off_hopper() -> bool:
    """Whether it runs on a GPU of another generation. Nothing has been timed on those."""
    machine = resolver.machine()
    return bool(machine.compute_capabilities and HOPPER.unmet(machine))


def spares_work(path: str, settings: Settings) -> bool:
    """Whether that layer may not trade FLOPs or time for memory: under `auto`, off Hopper."""
    return isinstance(settings.recipe_for(path), auto) and is_off_hopper()


def too_thin(product: Contraction) -> str | None:
    """Why FP8 would not pay even if a wider neighbour paid for the input's cast, as for LoRA."""
    if product.n < _MIN_COLUMNS:
        return f"too narrow to gain (N is {product.n}, under {_MIN_COLUMNS})"
    return None


def _too_narrow(k: int, n: int, least: int) -> str | None:
    width = k * n // max(k + n, 1)
    return f"too narrow to gain (K*N/(K+N) is {width}, under {least})" if width < least else None


def _too_few(m: int, k: int, n: int, least_flops: int) -> str | None:
    few = m < _MIN_TOKENS or 2 * m * k * n < least_flops
    return f"{m} tokens are too few to gain at this width" if few else None


def too_small(linears: Sequence[Linear], fused: bool, inner: Collection[int]) -> str | None:
    """Why FP8 would not pay for projections of one input: GEMMs save K * N, casts cost K + N.

    The `inner` widths are those of tensors that only our kernels see, such as an MLP's hidden one.
    They are padded in the weights, and their casts are fused.
    """
    products = [linear.contraction for linear in linears]
    k, n = products[0].k, sum(each.n for each in products)
    padded = any(size % 16 and size not in inner for each in products for size in (each.k, each.n))
    least = _MIN_PADDED_WIDTH if padded else _MIN_WIDTH[fused]
    if is_off_hopper() and costs_a_pass(resolver.machine(), k):
        least *= _WIDER_WITH_A_PASS
    if narrow := _too_narrow(k, n, least):
        return narrow
    # The first half of an MLP has its gradient's cast fused with the activation.
    widens = all(each.n in inner and each.n > k for each in products)
    shards = list(map(shard_of, linears))
    m, k, n = shards[0].m, shards[0].k, sum(each.n for each in shards)
    few = _too_narrow(k, n, least) or _too_few(
        m, k, n, _MIN_DENSE_FLOPS[fused or widens] * len(shards)
    )
    few = few and few + " on each device" * (shards != products)
    agreed = [agreement.has_tokens_enough(linear, not few) for linear in linears]
    if not any(agreed):
        return few or "an earlier gradient had too few tokens to gain, and all calls must agree"
    return _BATCHED if products[0].batch else None


def too_small_for_a_head(head: Linear) -> str | None:
    """With a fused loss."""
    m, k, n = (shard := shard_of(head)).m, shard.k, shard.n
    least = _MIN_PADDED_WIDTH if k % 16 and k != n else _MIN_WIDTH[False]
    why = _too_narrow(k, n, least) or _too_few(m, k, n, _MIN_DENSE_FLOPS[False])
    return why or (_BATCHED if head.contraction.batch else None)


def precision_exemption(node: Node) -> Exemption | None:
    """An algorithm counts if it keeps more bits than a single pass of the tensor cores does."""
    match precision := node.params.get("precision"):
        case lax.DotAlgorithm(lhs, rhs):
            wide = any(np.dtype(each).itemsize > 2 for each in (lhs, rhs))
            return Exemption.ALGORITHM if wide or precision.num_primitive_operations > 1 else None
        case lax.DotAlgorithmPreset():
            return None if _ONE_PASS.fullmatch(precision.name) else Exemption.ALGORITHM
    return Exemption.HIGHEST if lax.Precision.HIGHEST in (precision or ()) else None


def _exemption(linear: Linear, context: Context) -> Exemption | None:
    if linear.path in context.weights.lookup_tables or linear.is_named_as_a_table:
        return Exemption.TABLE
    if exemption := precision_exemption(linear.anchor):
        return exemption
    if linear.anchor in context.roles.routers and not agreement.is_a_head(linear.anchor):
        return Exemption.ROUTER
    return Exemption.ANGLES if linear.anchor in context.roles.angles else None


def _quantizing(
    linear: Linear, recipe: Recipe, settings: Settings
) -> tuple[Recipe, resolver.Choice]:
    chosen = settings.quantizing_for(recipe) if isinstance(recipe, auto) else recipe
    avals = tuple(value.aval for value in linear.anchor.inputs)
    return chosen, MATMUL.choose(settings.backend, Call(avals, chosen.casts or ()))


def for_backward_gemms(head: Linear, settings: Settings) -> Decision | None:
    """What `auto` gives a head with a fused loss, whose logits it never quantizes."""
    recipe = settings.recipe_for(head.path)
    if not isinstance(recipe, auto) or precision_exemption(head.anchor):
        return None
    chosen, choice = _quantizing(head, recipe, settings)
    if choice.is_reference or too_small_for_a_head(head):
        return None
    reason = "auto: it is an output head, so only its two backward GEMMs are quantized"
    return Decision(chosen, choice.backend, reason)


def for_projection(linear: Linear, context: Context) -> Decision:
    settings = context.settings
    rule, recipe = settings.rule_for(linear.path), settings.recipe_for(linear.path)
    why, automatic = source_of(rule), isinstance(recipe, auto)
    if recipe.casts is None and not automatic:
        return leave(f"{why} quantizes nothing", recipe, as_asked=True)
    if obstacle := linear.obstacle(context.weights):
        return leave(obstacle)
    if (automatic or not rule) and (exemption := _exemption(linear, context)):
        return exemption.decision()

    chosen, choice = _quantizing(linear, recipe, settings)
    if not automatic:
        return named(recipe, choice, why, settings)
    if choice.is_reference:
        cause = choice.cause or "the back end is reference"
        return leave(f"auto never emulates: {cause}; name a recipe to have it emulated")
    if linear.anchor in context.roles.heads:
        return leave(
            "auto: it is an output head, or feeds a softmax; name it in a rule to quantize it"
        )
    return Decision(chosen, choice.backend, "auto: large enough to gain", if_faster=True)


@dataclasses.dataclass(eq=False)
class Switched(Match):
    """A layer that runs alike under every recipe but `none`, which turns it off."""

    path: str
    # Whether it gains on the reference back end too, and not only on a kernel.
    has_reference: ClassVar[bool] = False

    def choose(self, context: Context) -> Decision:
        """Unless it is turned off."""
        raise NotImplementedError

    def decide(self, context: Context) -> Decision:
        if isinstance(context.settings.recipe_for(self.path), none):
            return leave("the recipe is none", as_asked=True)
        if context.settings.backend == REFERENCE and not self.has_reference:
            return leave("the back end is reference", as_asked=True)
        return self.choose(context)

    def obeys(self, rule: Rule, context: Context) -> bool:
        return isinstance(rule.recipe, none) != isinstance(context.settings.recipe, none)


def unquantized(op: Op, aval: ShapedArray, settings: Settings) -> resolver.Choice:
    """For an op that casts nothing. If it has no kernel here, that is no error."""
    return op.choose(REFERENCE if settings.backend == REFERENCE else "auto", Call((aval,)))


def no_gain(why: str) -> Decision:
    return leave(f"auto: {why}; {NAME_A_RECIPE}")


def source_of(rule: Rule | None) -> str:
    return f"the rule {rule.match!r}" if rule else "the recipe"


def named(recipe: Recipe, choice: resolver.Choice, why: str, settings: Settings) -> Decision:
    resolver.report_emulation(recipe.name, choice, settings.fallback)
    emulated = f"; emulated, as {choice.cause}" if choice.refusal else ""
    return Decision(recipe, choice.backend, f"named by {why}{emulated}")
