"""Finds the experts that a dispatch, a combine or a norm serves."""

import posixpath
from collections.abc import Iterator

from te_plugin.ir import views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.groups import Grouped
from te_plugin.ir.lookups import row_gather
from te_plugin.ir.matches import Survey
from te_plugin.ir.weights import Weights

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


def experts_near(value: Value, survey: Survey, *, onward: bool) -> Grouped | None:
    """The experts that these rows go to, or with `onward` false, come from."""
    pending = [value]
    for value in pending:
        for node, further in _neighbours(value, onward):
            if known := survey.find(node, Grouped):
                return known
            if len(pending) < _MAX_STEPS and _carries_rows(node, survey):
                pending += [v for v in further if len(v.shape) > 1 and v not in pending]
    return None


def path_beside(experts: Grouped, kind: str) -> str:
    return posixpath.join(posixpath.dirname(experts.path), kind)
