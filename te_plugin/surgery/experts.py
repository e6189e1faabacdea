"""Swaps `jax.lax.ragged_dot` of a weight for the grouped GEMM."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp

from te_plugin import resolver
from te_plugin.config import Settings
from te_plugin.ops.caster import Caster
from te_plugin.ops.contraction import Contraction, Side
from te_plugin.ops.experts import Experts
from te_plugin.recipe import BF16, auto, none
from te_plugin.registry import REFERENCE
from te_plugin.surgery import policy
from te_plugin.surgery.graph import Graph, Node, Steps, Value
from te_plugin.surgery.patterns.matmul import product_obstacle
from te_plugin.surgery.policy import Verdict
from te_plugin.surgery.splice import typed_like
from te_plugin.surgery.weights import Weight, Weights, is_cast

# With fewer tokens for each expert, casting its weights costs more than FP8 saves.
_MIN_TOKENS_PER_EXPERT = 1024
# Below this, stock's one masked matmul is a single short launch.
_MIN_STOCK_FLOPS = 2**34


@dataclasses.dataclass(frozen=True)
class Ragged:
    node: Node
    weight: Weight

    @property
    def _kernel_axis(self) -> int | None:
        """The contracted axis of a kernel [experts, ., .], if the rows of x are what is grouped."""
        dims, ranks = (
            self.node.params["ragged_dot_dimension_numbers"],
            [len(v.shape) for v in self.node.inputs],
        )
        (of_x, of_kernel), batch = dims.dot_dimension_numbers
        axes = tuple(
            map(tuple, (of_x, dims.lhs_ragged_dimensions, dims.rhs_group_dimensions, batch[0]))
        )
        plain = ranks == [2, 3, 1] and axes == ((1,), (0,), (0,), ())
        return of_kernel[0] if plain else None

    @property
    def view(self) -> Contraction:
        """As if all the rows went to one expert."""
        x, kernel, _ = self.node.inputs
        return Contraction(
            Side(x.shape, (1,)), Side(kernel.shape[1:], ((self._kernel_axis or 1) - 1,))
        )

    @property
    def flops(self) -> int:
        return self.view.flops if self._kernel_axis else 0

    def obstacle(self) -> str | None:
        if obstacle := product_obstacle(self.node, self.weight):
            return obstacle
        if not self._kernel_axis or self.node.params["group_offset"] is not None:
            return "only groups of the rows of [tokens, K], by [experts, K, N], are taken"
        return None


def match(node: Node, weights: Weights) -> Ragged | None:
    weight = weights.get(node.inputs[1]) if node.name == "ragged_dot_general" else None
    return Ragged(node, weight) if weight else None


def decide(ragged: Ragged, settings: Settings) -> Verdict:
    rule, recipe = settings.rule_for(ragged.weight.path), settings.recipe_for(ragged.weight.path)
    why, automatic = policy.source_of(rule), isinstance(recipe, auto)
    if isinstance(recipe, none):
        return policy.leave(f"{why} quantizes nothing")
    if obstacle := ragged.obstacle():
        return policy.leave(obstacle)
    if (automatic or not rule) and policy.asks_for_highest(ragged.node):
        return policy.leave(policy.ASKS_FOR_HIGHEST)
    output = ragged.node.outputs[0].aval
    if recipe.casts:
        choice = resolver.resolve("grouped_gemm", settings.backend, output, casts=recipe.casts)
        return policy.named(recipe, choice, why, settings)

    wanted = REFERENCE if settings.backend == REFERENCE else "auto"
    choice = resolver.resolve("grouped_gemm", wanted, output)
    inputs = {value.dtype for value in ragged.node.inputs[:2]}
    if choice.backend == REFERENCE or inputs != {output.dtype}:
        cause = choice.cause or (
            "the back end is reference" if wanted == REFERENCE else "its dtypes differ"
        )
        return policy.leave(f"no grouped GEMM, as {cause}", None if automatic else recipe)
    view, experts = ragged.view, ragged.node.inputs[1].shape[0]
    if automatic and (experts < 2 or experts * view.flops < _MIN_STOCK_FLOPS):
        return policy.leave("auto: too small to gain")
    busy = view.m >= experts * _MIN_TOKENS_PER_EXPERT
    if automatic and busy and not policy.too_small([view], fused=False):
        return Verdict(settings.auto_recipe, choice.backend, "auto: large enough to gain")
    return Verdict(BF16(), choice.backend, "grouped GEMM")


def replace(
    graph: Graph, ragged: Ragged, verdict: Verdict, settings: Settings, owner: Hashable
) -> None:
    old, weight = ragged.node, ragged.weight
    x, kernel, sizes = old.inputs
    stored: Value = kernel
    while verdict.recipe.casts and stored.producer and is_cast(stored.producer):
        stored = stored.producer.inputs[0]
    caster = Caster(verdict.recipe, verdict.backend, settings.fallback == "error")
    experts = Experts(weight.place(settings.name, owner), caster, old.outputs[0].dtype)

    def run(args: Sequence[Any], steps: Steps) -> Sequence[Any]:
        layer = weight.layer(steps)

        def compute(x: Any, kernel: Any, sizes: Any) -> list[Any]:
            kernel = jnp.swapaxes(kernel, 1, 2) if ragged.view.kernel.contracted == (1,) else kernel
            return [experts(x, kernel, sizes, 0 if layer is None else layer)]

        return typed_like(old.outputs, compute, args)

    graph.merge(
        [old],
        Node("te_experts", old.eqn, [x, stored, sizes], old.outputs, old.callers, replacement=run),
    )
