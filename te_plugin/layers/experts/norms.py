"""Puts the norm before quantized experts on our kernels.

It cannot be inside their chain, which takes the routing as an operand: the router reads the norm.
The experts may also be in another graph, such as a shard_map's body.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Graph, Steps, Value
from te_plugin.ir.groups import Grouped
from te_plugin.ir.layouts import Layout, NoLayoutError, arranged, relaid
from te_plugin.ir.matches import (
    Context,
    Found,
    Match,
    Outcome,
    Outcomes,
    Replacement,
    Survey,
    leave,
)
from te_plugin.ir.views import View
from te_plugin.layers.experts.routing import experts_near
from te_plugin.ops.norm.api import normalized
from te_plugin.passes.splice import later_sums
from te_plugin.runtime.resolver import Backend
from te_plugin.symbolic.functions import X
from te_plugin.symbolic.prologues import Norm

_ON_THE_WAY = frozenset({"convert_element_type", "reshape", "transpose"})


def _experts_after(value: Value, weights: Survey) -> Grouped | None:
    pending = [value]
    for value in pending:
        if experts := experts_near(value, weights, onward=True):
            return experts
        for user in value.users:
            pending += user.outputs if views.step_of(user) else []
            pending += [x for body in user.bodies for x in _inputs_from(value, body)]
    return None


def _inputs_from(value: Value, body: Graph) -> list[Value]:
    return [
        inner for inner, outer in zip(body.inputs, body.operands, strict=True) if outer is value
    ]


def _ends_in(view: View, axes: Layout) -> bool:
    try:
        return view.dims[-1] == axes
    except NoLayoutError:
        return False


@dataclasses.dataclass(frozen=True)
class FeedingNorm:
    """A norm of `graph` whose rows go to `experts`."""

    graph: Graph
    norm: Norm
    experts: Match

    @property
    def _inputs(self) -> list[Value]:
        return [self.norm.x.value, *(view.value for view in self.norm.vectors.values())]

    @property
    def _result(self) -> View:
        """The norm's output, or that in its input's dtype if nothing reads it before."""
        x, output = self.norm.x.value, self.norm.output
        view = own = View(output, layouts.whole(X, output.size))
        while view.value.dtype == jnp.float32 != x.dtype:
            user = view.value.only_user
            if not user or user.name not in _ON_THE_WAY or not (later := view.ahead(user)):
                break
            view = later
        return view if view.value.dtype == x.dtype else own

    def _refusal(self, backend: Backend, context: Context) -> str | None:
        norm = self.norm
        if exemption := norm.exemption(context):
            return exemption
        if not _ends_in(norm.x, norm.columns):
            return "it is not over the last axis"
        if any(layouts.without(view.layout, norm.columns) for view in norm.vectors.values()):
            return "its gain or its shift differs from row to row"
        makers = filter(None, (value.producer for value in (norm.output, *self._inputs)))
        if not all(map(self.graph.holds, makers)):
            return "another layer has taken a part of it"
        return norm.kernel_refusal(backend)

    def _install(self, backend: Backend) -> bool:
        """Whether the backward kernel also adds the residual stream's gradient."""
        norm, result = self.norm, self._result
        x, y = norm.x.value, result.value
        dtype = x.dtype if x.dtype == y.dtype else jnp.dtype(jnp.float32)
        same_type = (x.dtype, x.aval.manual_axis_type) == (dtype, y.aval.manual_axis_type)
        sums, passed = later_sums(self.graph, x, y) if same_type else [], Value(x.aval)
        layer = functools.partial(normalized, backend, norm.centered, norm.epsilon, bool(sums))

        def compute(given: Sequence[Array], _: Steps) -> list[Array]:
            vectors = {
                atom: jnp.broadcast_to(arranged(vector, view.layout, [norm.columns]), x.shape[-1])
                for (atom, view), vector in zip(norm.vectors.items(), given[1:], strict=True)
            }
            rows, *rest = layer(given[0].astype(dtype), *norm.gamma_and_beta(vectors, x.shape[-1]))
            return [relaid(rows, norm.x.layout, result.layout, y.shape).astype(y.dtype), *rest]

        outputs = [y, passed] if sums else [y]
        Replacement(self._inputs, outputs, compute).install(self.graph, norm.anchor)
        self.graph.reroute(x, passed, sums)
        return bool(sums)

    def settle(self, outcomes: Mapping[Match, Outcome], context: Context) -> Outcome:
        """Once all else is rewritten. A shared expert's chain may have taken the norm by then."""
        own, decision = outcomes[self.norm], outcomes[self.experts].decision
        quantized = decision.grouped and decision.recipe.casts is not None
        if own.decision.backend or not (quantized and decision.backend):
            return own
        if refusal := self._refusal(decision.backend, context):
            return Outcome(leave(f"not taken with its experts, as {refusal}"))
        reason = "on the norm kernels, ahead of its experts"
        if self._install(decision.backend):
            reason += "; the residual's gradient is added in the backward one"
        return Outcome(dataclasses.replace(decision, reason=reason))


def review(found: Found, context: Context) -> Callable[[Outcomes], None]:
    """The norms are looked for before any graph is rewritten."""
    survey, matches = context.weights, {match: graph for graph, own in found for match in own}
    assert isinstance(survey, Survey)
    wanted = any(isinstance(match, Grouped) for match in matches)
    norms = [
        FeedingNorm(graph, norm, experts)
        for norm, graph in matches.items()
        if isinstance(norm, Norm) and wanted
        if (experts := _experts_after(norm.output, survey)) and experts in matches
    ]

    def settle(outcomes: Outcomes) -> None:
        outcomes.update({each.norm: each.settle(outcomes, context) for each in norms})
        for graph in {each.graph for each in norms}:
            graph.prune()

    return settle
