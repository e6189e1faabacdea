"""What dispatch and combine share: each serves some experts, and is taken if those are."""

import dataclasses
import posixpath
from collections.abc import Iterator

from te_plugin.ir import views
from te_plugin.ir.graph import Graph, Node, Value
from te_plugin.ir.lookups import row_gather
from te_plugin.ir.matches import Context, Decision, Match, Outcome, type_obstacle
from te_plugin.ir.weights import Weights
from te_plugin.layers.experts import match as experts
from te_plugin.layers.experts.match import Experts
from te_plugin.recipe import BF16

_MAX_STEPS = 64
# Rows go through these unmixed, on their way to or from the experts.
_CARRIERS = frozenset(
    {"all_gather", "all_to_all", "ppermute", "psum", "psum_invariant", "ragged_all_to_all"}
    | {"reduce_scatter", "dynamic_slice", "gather", "pad", "scatter", "scatter-add", "slice"}
    | {"mul", "select_n"}
)


def _carries_rows(node: Node, weights: Weights) -> bool:
    if node.name == "add":
        lookups = (row_gather(views.behind(value).producer) for value in node.inputs)
        return any(lookup and weights.get(lookup.table) for lookup in lookups)
    return node.name in _CARRIERS or bool(views.step_of(node) or row_gather(node))


def _neighbours(value: Value, onward: bool) -> Iterator[tuple[Node, list[Value]]]:
    if onward:
        yield from ((user, user.outputs) for user in value.users)
    elif value.producer:
        yield value.producer, value.producer.inputs


def experts_near(value: Value, weights: Weights, *, onward: bool) -> Experts | None:
    """The experts that these rows go to, or with `onward` false, come from."""
    pending = [value]
    for value in pending:
        for node, further in _neighbours(value, onward):
            known = node.name in experts.ANCHORS and experts.match(node, weights)
            if isinstance(known, Experts):
                return known
            if len(pending) < _MAX_STEPS and _carries_rows(node, weights):
                pending += [v for v in further if len(v.shape) > 1 and v not in pending]
    return None


@dataclasses.dataclass(eq=False, kw_only=True)
class RowMove(Match):
    """It moves rows for `experts`. The report lists it only where it runs outside their chain."""

    experts: Experts
    output: Value
    reason: str

    def decide(self, context: Context) -> Decision:
        backend = None if type_obstacle(self.nodes) else self.experts.decide(context).backend
        return Decision(BF16(), backend, self.reason)

    def finish(self, graph: Graph, outcomes: dict[Match, Outcome], context: Context) -> None:
        own = outcomes[self]
        if not own.decision.backend or own.fused_with or not graph.holds(self.output.producer):
            del outcomes[self]


def path_beside(experts: Experts, kind: str) -> str:
    return posixpath.join(posixpath.dirname(experts.path), kind)
