"""Decides whether a head runs with its loss, and on which recipe, and says so in the report."""

import dataclasses
import math

import jax.numpy as jnp

from te_plugin.config import Rule as ConfigRule
from te_plugin.fused.head import Head
from te_plugin.fused.quantizer import Quantizer
from te_plugin.ir.graph import Graph, Node
from te_plugin.ir.linear import Linear
from te_plugin.ir.matches import Context, Decision, Match, Outcome, leave
from te_plugin.ir.views import View
from te_plugin.layers.loss.lower import FusedLoss, squash_of
from te_plugin.layers.loss.region import Region, Result
from te_plugin.layers.loss.statistics import ARGMAX, MEAN, Loss
from te_plugin.ops.cross_entropy.chunks import FEW_LOGITS
from te_plugin.ops.cross_entropy.op import SWEEP
from te_plugin.ops.cross_entropy.types import HeadSpec
from te_plugin.passes import policy
from te_plugin.quant.sources import Squash
from te_plugin.recipe import BF16, auto, none
from te_plugin.runtime.registry import REFERENCE, Call
from te_plugin.symbolic.expressions import Expr
from te_plugin.symbolic.prologues import Norm


@dataclasses.dataclass(eq=False, kw_only=True)
class CrossEntropy(Match):
    """`returned` logits stay in the graph, and XLA drops them unless the caller uses them."""

    path: str
    linear: Linear
    bias: View | None
    region: Region
    loss: Loss
    results: list[Result]
    returned: bool

    def _head_decision(self, context: Context) -> Decision:
        decision = self.linear.decide(context)
        if decision.if_faster and (why := policy.too_small([self.linear.contraction], False)):
            return leave(f"auto: {why}; {policy.NAME_A_RECIPE}")
        return decision

    def decide(self, context: Context) -> Decision:
        settings, logits = context.settings, self.region.root.value
        recipes = [settings.recipe_for(path) for path in (self.linear.path, self.path)]
        if any(isinstance(recipe, none) for recipe in recipes):
            return leave("the recipe is none", as_asked=True)
        if obstacle := self.linear.obstacle(context.weights):
            return leave(f"its head is left alone, as {obstacle}")
        reason = ", ".join(["logits in chunks", *self._features()])
        if self.returned:
            reason += "; they are also returned, and computed whole if the caller uses them"
        if (head := self._head_decision(context)).backend:
            return Decision(head.recipe, head.backend, reason)
        wanted = REFERENCE if settings.backend == REFERENCE else "auto"
        choice = SWEEP.choose(wanted, Call((logits.aval,)))
        if isinstance(recipes[0], auto) and logits.size <= FEW_LOGITS:
            return leave(f"auto: {logits.size} logits are too few to gain; {policy.NAME_A_RECIPE}")
        return Decision(BF16(), choice.backend, reason)

    def _features(self) -> list[str]:
        squash, read = self._squash, set[Expr]().union(*(r.expr.leaves for r in self.results))
        used = {
            "bias": self.bias,
            "soft cap": squash.cap,
            "temperature": not math.isclose(squash.steepest, 1, rel_tol=1e-2),
            "smoothing": MEAN in read,
            "argmax": ARGMAX in read,
        }
        return [name for name, is_used in used.items() if is_used]

    @property
    def _squash(self) -> Squash:
        squash = squash_of(self.loss, self.region.products)
        assert squash
        return squash

    def absorbed(self, decision: Decision) -> list[Node]:
        return [self.linear.anchor] if decision.backend and not self.returned else []

    def install(self, graph: Graph, decision: Decision, context: Context) -> None:
        if not decision.backend:
            return
        linear, settings = self.linear, context.settings
        operands = [value.dtype for value in linear.anchor.inputs]
        spec = HeadSpec(
            linear.contraction.n,
            linear.transposed,
            linear.x.value.dtype if decision.recipe.casts else jnp.result_type(*operands),
            self.region.root.value.dtype,
            self._squash,
            linear.anchor.params["precision"],
        )
        quantizer = Quantizer(decision.recipe, decision.backend, settings.fallback == "error")
        head = Head(spec, quantizer, linear.weight.scale_path(settings.name, context.owner))
        marked = linear.reservation(self._head_decision(context), context) or (lambda y: y)
        FusedLoss(head, linear, self.bias, self.region, self.loss, self.results, marked).install(
            graph
        )

    def finish(self, graph: Graph, outcomes: dict[Match, Outcome], context: Context) -> None:
        if not outcomes[self].decision.backend:
            return
        outcomes[self] = outcomes[self]._replace(fused_with=(self.linear.path,))
        inputs = {view.value for view in self.linear.x.copies()}
        for match, (decision, fused_with) in outcomes.items():
            if match.anchor is self.linear.anchor:
                own = decision if self.returned else self._head_decision(context)
                outcomes[match] = Outcome(own, (*fused_with, self.path))
            elif isinstance(match, Norm) and match.output in inputs and not decision.backend:
                reason = "the fused loss reads it, and XLA fuses it with its neighbours"
                outcomes[match] = Outcome(dataclasses.replace(decision, reason=reason))

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        return policy.is_switched_by(rule, context.settings)
