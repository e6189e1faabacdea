"""Finds the experts that a dispatch, a combine or a norm serves."""

import posixpath
from collections.abc import Iterable

from te_plugin.ir import views
from te_plugin.ir.graph import Node, Value, reachable
from te_plugin.ir.groups import Grouped
from te_plugin.ir.matches import Survey
from te_plugin.ir.weights import Weights
from te_plugin.symbolic.lookups import row_gather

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


def experts_near(rows: Value, survey: Survey, *, onward: bool) -> Grouped | None:
    """The experts that these rows go to, or with `onward` false, come from."""

    def beside(value: Value) -> Iterable[Node]:
        return value.users if onward else filter(None, [value.producer])

    def further(value: Value) -> Iterable[Value]:
        carriers = (node for node in beside(value) if _carries_rows(node, survey))
        return (v for n in carriers for v in (n.outputs if onward else n.inputs) if v.shape[1:])

    met = (node for value in reachable([rows], further, _MAX_STEPS) for node in beside(value))
    return next(filter(None, (survey.find(node, Grouped) for node in met)), None)


def path_beside(experts: Grouped, kind: str) -> str:
    return posixpath.join(posixpath.dirname(experts.path), kind)
