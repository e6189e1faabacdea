"""A matmul with a parameter."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array

from te_plugin.config import Rule as ConfigRule
from te_plugin.fused import scale_marks
from te_plugin.ops.matmul.contraction import Contraction, Side
from te_plugin.ops.matmul.op import MATMUL
from te_plugin.quant.sources import FLOATS
from te_plugin.recipe import auto
from te_plugin.rewrite import layouts, policy, views
from te_plugin.rewrite.graph import Node, Origin, Value
from te_plugin.rewrite.layouts import Layout, by_dim, joined
from te_plugin.rewrite.matches import (
    Context,
    Decision,
    Match,
    Replacement,
    Rule,
    leave,
    type_obstacle,
)
from te_plugin.rewrite.views import View
from te_plugin.rewrite.weights import Weight, Weights
from te_plugin.runtime import private
from te_plugin.runtime.registry import Call

# The axes of [BATCH, TOKENS, DEPTH] by [BATCH, DEPTH, FEATURES]. Its layouts are in terms of these.
BATCH, TOKENS, DEPTH, FEATURES = "batch", "tokens", "depth", "features"

_ROUTER = "it is a router, whose picks rounding would change; name it in a rule to quantize it"
_ANGLES = "it gives angles, which rounding would turn; name it in a rule to quantize it"


class StoredKernel(NamedTuple):
    """The kernel is `factor` times what `steps` make of `value`, and that has `layout`.

    `value` comes before any cast, so that it is quantized, and gets its gradient, as it is stored.
    """

    value: Value
    steps: tuple[Node, ...]
    layout: Layout
    factor: float

    def read(self, stored: Array) -> Array:
        for node in self.steps:
            (stored,) = node.run([stored], {})
        return stored


def _stored(kernel: View) -> StoredKernel:
    """The cast writes both layouts, so the last moves are not made. Earlier ones are redone."""
    near = kernel
    while (earlier := near.back()) and earlier.value.size == kernel.value.size:
        if near.value.producer and near.value.producer.name in (*views.ANNOTATIONS, "pvary"):
            break
        near = earlier
    value, factor, steps = near.value, near.factor, list[Node]()
    while node := value.producer:
        step = views.step_of(node)
        if step and (step.operand.size != value.size or not views.is_tame(factor * step.factor)):
            break
        if step and node.name in views.ELEMENTWISE:
            value, factor = step.operand, factor * step.factor
        elif step or node.name in ("slice", "stop_gradient"):
            value, steps = node.inputs[0], [node, *steps]
        else:
            break
    return StoredKernel(value, tuple(steps), near.layout, factor)


def _view(value: Value, *parts: tuple[Layout, tuple[int, ...]]) -> View:
    """Each part has some logical axes, and the dimensions of `value` that they run over."""
    dims = {
        dim: axes
        for layout, own in parts
        for dim, axes in zip(own, by_dim(layout, [value.shape[d] for d in own]), strict=True)
    }
    return View(value, joined(*(dims[dim] for dim in sorted(dims))))


@dataclasses.dataclass(eq=False, kw_only=True)
class Linear(Match):
    """`kernel_side` is the anchor's operand that is the weight."""

    path: str
    weight: Weight
    kernel_side: int
    contraction: Contraction

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        shapes = self.contraction
        return {BATCH: shapes.batch_size, TOKENS: shapes.m, DEPTH: shapes.k, FEATURES: shapes.n}

    def axis(self, name: str) -> Layout:
        return layouts.whole(name, self._sizes[name])

    def frame(self, width: str) -> Layout:
        """The layout of a GEMM's input, with DEPTH, or of its result, with FEATURES."""
        return joined(*map(self.axis, (BATCH, TOKENS, width)))

    def _operand(self, value: Value, side: Side, free: str) -> View:
        parts = zip((BATCH, free, DEPTH), (side.batch, side.free, side.contracted), strict=True)
        return _view(value, *((self.axis(name), dims) for name, dims in parts))

    @functools.cached_property
    def x(self) -> View:
        value = self.anchor.inputs[1 - self.kernel_side]
        return self._operand(value, self.contraction.input, TOKENS)

    @functools.cached_property
    def kernel(self) -> StoredKernel:
        return _stored(self.kernel_operand)

    @property
    def kernel_operand(self) -> View:
        value = self.anchor.inputs[self.kernel_side]
        return self._operand(value, self.contraction.kernel, FEATURES)

    @property
    def kernel_dims(self) -> list[Layout]:
        """As the GEMM takes the kernel."""
        matrix = self.axis(DEPTH), self.axis(FEATURES)
        batch = by_dim(self.axis(BATCH), self.contraction.batch)
        return [*batch, *matrix[:: -1 if self.transposed else 1]]

    @property
    def transposed(self) -> bool:
        """Whether the kernel is stored as [out, in]."""
        matrix, stored = (self.axis(DEPTH), self.axis(FEATURES)), self.kernel.layout
        return joined(*matrix) != layouts.without(stored, self.axis(BATCH)) == joined(*matrix[::-1])

    @property
    def output(self) -> View:
        own = (TOKENS, FEATURES) if self.kernel_side else (FEATURES, TOKENS)
        return View(self.anchor.outputs[0], joined(*map(self.axis, (BATCH, *own))))

    def obstacle(self, weights: Weights) -> str | None:
        """Why no config can have it quantized."""
        values = (*self.anchor.inputs[:2], *self.anchor.outputs)
        if odd := [value.dtype for value in values if value.dtype not in FLOATS]:
            return f"it computes in {odd[0]}; cast it to bfloat16, float16 or float32"
        if obstacle := type_obstacle([self.anchor]):
            return obstacle
        if op := self.weight.altered_by:
            return f"its weight goes through {op} first; pass the result of that as the parameter"
        x = self.anchor.inputs[1 - self.kernel_side]
        if (other := weights.get(x)) and not other.altered_by and x.origin != Origin.DATA:
            return "both of its operands are weights; multiply the input by each in turn"
        return None

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        return self.obstacle(context.weights) is None

    def exemption(self, context: Context) -> str | None:
        """Why it is left alone unless a rule gives it a recipe."""
        if self.path in context.weights.lookup_tables or self.path.split("/")[-1] == "embedding":
            return "its weight is also a lookup table; name it in a rule to quantize it"
        if policy.asks_for_highest(self.anchor):
            return policy.ASKS_FOR_HIGHEST
        if self.anchor in context.roles.routers:
            return _ROUTER
        return _ANGLES if self.anchor in context.roles.angles else None

    def decide(self, context: Context) -> Decision:
        settings = context.settings
        rule, recipe = settings.rule_for(self.path), settings.recipe_for(self.path)
        why, automatic = policy.source_of(rule), isinstance(recipe, auto)
        if recipe.casts is None and not automatic:
            return leave(f"{why} quantizes nothing", recipe, as_asked=True)
        if obstacle := self.obstacle(context.weights):
            return leave(obstacle)
        if (automatic or not rule) and (exemption := self.exemption(context)):
            return leave(exemption)

        chosen = settings.quantizing_for(recipe) if automatic else recipe
        avals = tuple(value.aval for value in self.anchor.inputs)
        choice = MATMUL.choose(settings.backend, Call(avals, chosen.casts or ()))
        if not automatic:
            return policy.named(recipe, choice, why, settings)
        if choice.is_reference:
            cause = choice.cause or "the back end is reference"
            return leave(f"auto never emulates: {cause}; name a recipe to have it emulated")
        if self.anchor in context.roles.heads:
            return leave(
                "auto: it is an output head, or feeds a softmax; name it in a rule to quantize it"
            )
        return Decision(chosen, choice.backend, "auto: large enough to gain", if_faster=True)

    def reservation(self, decision: Decision, context: Context) -> Callable[[Array], Array] | None:
        """What is exempt by its use or its algorithm keeps its entries in the scale state."""
        casts = context.settings.recipe_for(self.path).casts
        stateful = casts and casts.input.history and not self.weight.optional
        by_algorithm = policy.asks_for_an_algorithm(self.anchor)
        reasons = _ROUTER, _ANGLES, policy.ASKS_FOR_HIGHEST if by_algorithm else None
        if decision.reason not in reasons or not casts or not stateful:
            return None
        path = self.weight.scale_path(context.settings.name, context.owner)
        return functools.partial(scale_marks.reserved, weight=path, casts=casts)

    def replacement(self, decision: Decision, context: Context) -> Replacement | None:
        if not (marked := self.reservation(decision, context)):
            return None
        return Replacement(
            self.anchor.inputs,
            self.anchor.outputs,
            lambda y, _: [y],
            lambda arrays: marked(private.bind(self.anchor.eqn, arrays)[0]),
        )


def match(dot: Node, weights: Weights) -> Linear | None:
    tagged = [(weight, side) for side in (1, 0) if (weight := weights.get(dot.inputs[side]))]
    if not tagged or not views.contracts(dot):
        return None
    weight, side = min(tagged, key=lambda pair: bool(pair[0].altered_by))
    contracted, batch = dot.params["dimension_numbers"]
    x, kernel = (
        Side(dot.inputs[i].shape, (*contracted[i],), (*batch[i],)) for i in (1 - side, side)
    )
    shapes = Contraction.of(x, kernel)
    return Linear(
        anchor=dot,
        kind="dense",
        path=weight.path,
        flops=shapes.flops,
        weight=weight,
        kernel_side=side,
        contraction=shapes,
    )


RULE = Rule({"dot_general"}, match)
