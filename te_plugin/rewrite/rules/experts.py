"""`jax.lax.ragged_dot` with a parameter: a projection whose rows come in groups."""

import dataclasses

from te_plugin.ops.grouped_matmul.op import GROUPED_MATMUL
from te_plugin.ops.matmul.contraction import Contraction, Side
from te_plugin.recipe import BF16, auto, none
from te_plugin.rewrite import layouts, policy
from te_plugin.rewrite.graph import Node
from te_plugin.rewrite.layouts import Layout, joined
from te_plugin.rewrite.matches import Context, Decision, Match, Refusal, Rule, leave
from te_plugin.rewrite.rules.linear import DEPTH, FEATURES, Linear
from te_plugin.rewrite.rules.matmul import flops_of
from te_plugin.rewrite.views import View
from te_plugin.rewrite.weights import Weights
from te_plugin.runtime.registry import REFERENCE, Call

# With fewer tokens for each expert, casting its weights costs more than FP8 saves.
_MIN_TOKENS_PER_EXPERT = 1024
# Below this, stock's one masked matmul is a single short launch.
_MIN_STOCK_FLOPS = 2**34


@dataclasses.dataclass(eq=False, kw_only=True)
class GroupedLinear(Linear):
    """Its contraction is as if all the rows went to one expert."""

    @property
    def _experts(self) -> Layout:
        return layouts.whole("experts", self.anchor.inputs[1].shape[0])

    @property
    def kernel_operand(self) -> View:
        matrix = (
            (DEPTH, FEATURES) if self.contraction.kernel.contracted == (0,) else (FEATURES, DEPTH)
        )
        return View(self.anchor.inputs[1], joined(self._experts, *map(self.axis, matrix)))

    @property
    def kernel_dims(self) -> list[Layout]:
        return [self._experts, self.axis(DEPTH), self.axis(FEATURES)]

    @property
    def transposed(self) -> bool:
        return False

    def decide(self, context: Context) -> Decision:
        settings, output = context.settings, self.anchor.outputs[0]
        rule, recipe = settings.rule_for(self.path), settings.recipe_for(self.path)
        why, automatic = policy.source_of(rule), isinstance(recipe, auto)
        as_asked = recipe.casts is None and not automatic
        if isinstance(recipe, none):
            return leave(f"{why} quantizes nothing", as_asked=True)
        if obstacle := self.obstacle(context.weights):
            return leave(obstacle, as_asked=as_asked)
        if (automatic or not rule) and policy.asks_for_highest(self.anchor):
            return leave(policy.ASKS_FOR_HIGHEST, as_asked=as_asked)
        if recipe.casts:
            choice = GROUPED_MATMUL.choose(settings.backend, Call((output.aval,), recipe.casts))
            return policy.named(recipe, choice, why, settings)

        wanted = REFERENCE if settings.backend == REFERENCE else "auto"
        choice = GROUPED_MATMUL.choose(wanted, Call((output.aval,)))
        if choice.is_reference or {v.dtype for v in self.anchor.inputs[:2]} != {output.dtype}:
            differ = "its dtypes differ; give its operands and its result one"
            cause = choice.refusal or (
                "the back end is reference" if choice.is_reference else differ
            )
            return leave(
                f"no grouped GEMM, as {cause}", recipe if as_asked else None, as_asked=as_asked
            )
        experts = self.anchor.inputs[1].shape[0]
        if automatic and (experts < 2 or experts * self.flops < _MIN_STOCK_FLOPS):
            return leave(f"auto: too small to gain; {policy.NAME_A_RECIPE}")
        busy = self.contraction.m >= experts * _MIN_TOKENS_PER_EXPERT
        if automatic and busy and not policy.too_small([self.contraction], fused=False):
            return Decision(settings.auto_recipe, choice.backend, "auto: large enough to gain")
        too_small = f"; auto: too small to gain from FP8; {policy.NAME_A_RECIPE}" * automatic
        return Decision(BF16(), choice.backend, f"grouped GEMM{too_small}", as_asked=as_asked)


def match(dot: Node, weights: Weights) -> Match | None:
    if not (weight := weights.get(dot.inputs[1])):
        return None
    dims, ranks = dot.params["ragged_dot_dimension_numbers"], [len(v.shape) for v in dot.inputs]
    (of_x, of_kernel), batch = dims.dot_dimension_numbers
    axes = tuple(
        map(tuple, (of_x, dims.lhs_ragged_dimensions, dims.rhs_group_dimensions, batch[0]))
    )
    if (
        ranks != [2, 3, 1]
        or axes != ((1,), (0,), (0,), ())
        or dot.params["group_offset"] is not None
    ):
        reason = (
            "only groups of the rows of [tokens, K], by [experts, K, N], are taken; use ragged_dot"
        )
        return Refusal(
            anchor=dot, kind="ragged_dot", path=weight.path, flops=flops_of(dot), reason=reason
        )
    x, kernel, sizes = dot.inputs
    shapes = Contraction(Side(x.shape, (1,)), Side(kernel.shape[1:], (of_kernel[0] - 1,)))
    return GroupedLinear(
        anchor=dot,
        kind="ragged_dot",
        path=weight.path,
        flops=shapes.flops,
        weight=weight,
        kernel_side=1,
        contraction=shapes,
        group_sizes=sizes,
    )


RULE = Rule({"ragged_dot_general"}, match)
