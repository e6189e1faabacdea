"""A swapped call: traces the stock code, gives it to the pass, and runs what comes back."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, PyTree

from te_plugin.ir.graph import Graph, Value
from te_plugin.layers import RULES
from te_plugin.ops.dispatch import SCOPE
from te_plugin.passes import audit, entries
from te_plugin.passes.driver import Swap, run_pass
from te_plugin.passes.entries import Entry
from te_plugin.passes.frozen import Candidate, frozen_weights
from te_plugin.runtime.contexts import tracing_for
from te_plugin.runtime.tracing import trace


def run_swapped(
    fn: Callable[..., PyTree],
    arrays: Sequence[Array],
    paths: Sequence[str | None],
    swap: Swap,
    model: Hashable,
    rules: audit.RuleAudit | None = None,
) -> PyTree:
    """`fn(*arrays)` under a swap. `paths` has the path of each array that is a parameter.

    `model` tells one caller's warnings from another's.
    """

    def weights_in(graph: Graph) -> dict[Value, str]:
        pairs = zip(graph.inputs, paths, strict=True)
        return {value: path for value, path in pairs if path is not None}

    return _run(fn, arrays, weights_in, swap, model, rules)[0]


def run_among(
    fn: Callable[..., PyTree],
    arrays: Sequence[Array],
    paths: Mapping[int, str],
    candidates: Mapping[int, Candidate],
    swap: Swap,
    rules: audit.RuleAudit,
) -> tuple[PyTree, list[Entry]]:
    """The same with its report, where weights are known by their ids and may be closed over."""

    def weights_in(graph: Graph) -> dict[Value, str]:
        read = (value for node in graph.nodes for value in node.inputs)
        ids = {value: id(value.constant) for value in read if value.constant is not None}
        ids |= zip(graph.inputs, map(id, arrays), strict=True)
        known = {value: paths[key] for value, key in ids.items() if key in paths}
        maybe = {value: candidates[key] for value, key in ids.items() if key in candidates}
        known |= frozen_weights(graph, known, maybe)
        rules.know(known.values())
        return known

    return _run(fn, arrays, weights_in, swap, swap.settings.name, rules)


def _run(
    fn: Callable[..., PyTree],
    arrays: Sequence[Array],
    weights_in: Callable[[Graph], Mapping[Value, str]],
    swap: Swap,
    model: Hashable,
    rules: audit.RuleAudit | None,
) -> tuple[PyTree, list[Entry]]:
    with tracing_for(swap):
        traced = trace(fn, *arrays)
    graph = Graph(traced.jaxpr)
    audit.check_registered_layers(graph)
    listed = run_pass(graph, weights_in(graph), RULES, swap, rules)
    audit.check_share(listed, swap.settings, model)
    with jax.named_scope(SCOPE):
        outputs = graph.run(arrays, {}) if graph.changed else jaxpr_as_fun(traced.jaxpr)(*arrays)
    return traced.rebuild(entries.mark(outputs, swap.settings.name, listed)), listed
