"""The pass: traces a stock computation, and runs it with its projections quantized and fused."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from te_plugin.config import Settings
from te_plugin.recipe import auto
from te_plugin.surgery import attention, control_flow, experts, fusion, policy, report
from te_plugin.surgery.fusion import Group
from te_plugin.surgery.graph import Graph, Node, Origin
from te_plugin.surgery.patterns.activation import ActivationMatch
from te_plugin.surgery.patterns.matmul import Matmul, match_matmul
from te_plugin.surgery.patterns.norm import NormMatch, match_norm
from te_plugin.surgery.policy import Verdict
from te_plugin.surgery.report import STOCK, Entry, Layer
from te_plugin.surgery.splice import Splice
from te_plugin.surgery.tracing import trace
from te_plugin.surgery.weights import Weights

# Primitives that multiply by a weight in a way that the pass does not take.
_UNSUPPORTED = {
    "conv_general_dilated": ("conv", "convolutions are not quantized"),
    "pallas_call": ("kernel", "it goes into a Pallas kernel"),
    "ffi_call": ("kernel", "it goes into a foreign kernel"),
}


@dataclasses.dataclass(frozen=True)
class Swap:
    """What one call of `te.swap` asked for. `owner` is set if the model keeps scales."""

    settings: Settings
    owner: Hashable = None


# The swap whose pass is tracing. JAX keys its caches by it, so no stock trace is served in error.
tracing_for = jax.make_user_context(default_value=None)


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies:
            yield from _all_nodes(body)


class _Pass:
    def __init__(self, graph: Graph, paths: Sequence[str | None], swap: Swap) -> None:
        self._swap, self._settings = swap, swap.settings
        self._weights = Weights(graph, paths)
        self._order = {node: i for i, node in enumerate(_all_nodes(graph))}
        self._matmuls = {n: m for n in self._order if (m := match_matmul(n, self._weights))}
        self._ragged = {n: r for n in self._order if (r := experts.match(n, self._weights))}
        self._entries: dict[Node, Entry] = {}
        self._visit(graph, escaping=False, repeats=1, sealed=None)

    @property
    def entries(self) -> list[Entry]:
        return [self._entries[node] for node in sorted(self._entries, key=self._order.__getitem__)]

    def _visit(self, graph: Graph, escaping: bool, repeats: int, sealed: str | None) -> None:
        """`sealed` is the reason why nothing in this graph may change."""
        for found in attention.rewrite(graph, self._settings, self._weights, sealed):
            self._note(found.node, found.path, "attention", found.verdict, ())
        followed = policy.followed_values(graph, {*self._matmuls, *self._ragged}, escaping)
        verdicts: dict[Matmul, Verdict] = {}
        for node in graph.nodes:
            self._note_unsupported(node)
            if matmul := self._matmuls.get(node):
                verdicts[matmul] = (
                    policy.leave(sealed)
                    if sealed
                    else policy.decide(
                        matmul, self._settings, self._weights, node.outputs[0] in followed
                    )
                )
            custom = node.name in control_flow.CUSTOM_DERIVATIVES
            for body in node.bodies:
                self._visit(
                    body,
                    node.name in ("scan", "while") or not followed.isdisjoint(node.outputs),
                    repeats * (node.params["length"] if node.name == "scan" else 1),
                    sealed
                    or (
                        f"it is inside a {node.name[:-5]}, which keeps its rule" if custom else None
                    ),
                )
        self._note_norms(graph)
        self._rewrite(graph, verdicts, repeats)
        self._rewrite_experts(graph, repeats, sealed)

    def _rewrite_experts(self, graph: Graph, repeats: int, sealed: str | None) -> None:
        found = [self._ragged[node] for node in graph.nodes if node in self._ragged]
        for ragged in found:
            verdict = policy.leave(sealed) if sealed else experts.decide(ragged, self._settings)
            self._note(
                ragged.node, ragged.weight.path, "ragged_dot", verdict, (), ragged.flops * repeats
            )
            if verdict.backend != STOCK:
                experts.replace(graph, ragged, verdict, self._settings, self._swap.owner)
        if found and graph.changed:
            graph.prune()

    def _rewrite(self, graph: Graph, verdicts: dict[Matmul, Verdict], repeats: int) -> None:
        groups = fusion.group_by_input({m: v for m, v in verdicts.items() if v.backend != STOCK})
        fusion.attach_activations(groups)
        for group in [group for group in groups if group.verdict.if_faster]:
            fused = bool(group.prologue or match_norm(group.root))
            if reason := policy.too_small([matmul.view for matmul in group.matmuls], fused):
                groups.remove(group)
                verdicts.update(dict.fromkeys(group.matmuls, policy.leave(reason)))
        for matmul, verdict in verdicts.items():
            if verdict.backend == STOCK:
                self._note_matmul(matmul, verdict, (), repeats)

        splices = []
        for chain in fusion.chains(groups):
            if unfused := fusion.attach_norm(chain[0], self._settings, self._weights):
                self._note_norm(unfused[0], policy.leave(f"not fused, as {unfused[1]}"))
            splice = Splice(graph, chain, self._settings, self._swap.owner)
            self._note_chain(splice, repeats)
            splice.apply()
            splices.append(splice)
        if splices:
            graph.prune()
        for splice in splices:
            splice.reroute_residual_stream()

    def _note(
        self,
        node: Node,
        path: str,
        kind: str,
        verdict: Verdict,
        fused_with: Sequence[str],
        flops: int = 0,
    ) -> None:
        layer = Layer(
            path, kind, verdict.recipe.name, verdict.backend, tuple(fused_with), verdict.reason
        )
        self._entries[node] = Entry(
            layer, flops if isinstance(flops, int) else 0, verdict.recipe.casts is not None
        )

    def _note_matmul(
        self, matmul: Matmul, verdict: Verdict, fused_with: Sequence[str], repeats: int
    ) -> None:
        flops = matmul.view.flops * repeats
        self._note(matmul.node, matmul.weight.path, "dense", verdict, fused_with, flops)

    def _note_norm(
        self, match: NormMatch, verdict: Verdict, fused_with: Sequence[str] = ()
    ) -> None:
        if (path := fusion.norm_path(match, self._weights)) is not None:
            statistic = next(node for node in reversed(match.nodes) if node.name == "reduce_sum")
            self._note(statistic, path, match.kind, verdict, fused_with)

    def _note_norms(self, graph: Graph) -> None:
        """Lists every norm as left alone. A chain that takes one replaces its entry."""
        seen: set[Node] = set()
        for node in reversed(list(graph.nodes)):
            with_vector = any(value.origin == Origin.PARAMETERS for value in node.inputs)
            scaled = node.name == "mul" and any(
                v.producer and any(u.origin == Origin.PARAMETERS for u in v.producer.inputs)
                for v in node.inputs
            )
            if node in seen or node.name not in ("mul", "add") or not (with_vector or scaled):
                continue
            if match := match_norm(node.outputs[0]):
                seen.update(match.nodes)
                recipe = self._settings.recipe_for(fusion.norm_path(match, self._weights) or "")
                plain = recipe.casts is None and not isinstance(recipe, auto)
                reason = "no quantized projection reads it, and XLA fuses it with its neighbours"
                self._note_norm(match, policy.leave(reason, recipe if plain else None))

    def _note_unsupported(self, node: Node) -> None:
        for value in node.inputs if node.name in _UNSUPPORTED else ():
            if (weight := self._weights.get(value)) and len(value.shape) > 1:
                kind, reason = _UNSUPPORTED[node.name]
                self._note(node, weight.path, kind, policy.leave(reason), ())

    def _label(self, group: Group) -> str:
        match = group.prologue
        if isinstance(match, NormMatch):
            return fusion.norm_path(match, self._weights) or match.kind
        return match.label if isinstance(match, ActivationMatch) else ""

    def _note_chain(self, splice: Splice, repeats: int) -> None:
        members: list[tuple[Any, str]] = []
        for group in splice.groups:
            members += [(group.prologue, self._label(group))] if group.prologue else []
            members += [(matmul, matmul.weight.path) for matmul in group.matmuls]

        def others(member: Any) -> list[str]:
            return [label for other, label in members if other is not member]

        for group in splice.groups:
            if isinstance(group.prologue, NormMatch):
                verdict = dataclasses.replace(group.verdict, reason="computed inside the cast")
                self._note_norm(group.prologue, verdict, others(group.prologue))
            for matmul in group.matmuls:
                absorbed = {"bias": matmul.epilogue.bias, "residual": splice.residuals.get(matmul)}
                epilogue = " and ".join(name for name, part in absorbed.items() if part)
                parts = (group.verdict.reason, epilogue and f"{epilogue} in the GEMM", group.note)
                verdict = dataclasses.replace(group.verdict, reason="; ".join(filter(None, parts)))
                self._note_matmul(matmul, verdict, others(matmul), repeats)


def run_swapped(
    fn: Callable[..., Any], arrays: Sequence[Any], paths: Sequence[str | None], swap: Swap
) -> Any:
    """`fn(*arrays)` under a swap. `paths` has the path of each array that is a parameter."""
    with tracing_for(swap):
        traced = trace(fn, *arrays)
    graph = Graph(traced.jaxpr)
    entries = _Pass(graph, paths, swap).entries
    outputs = graph.run(arrays, {}) if graph.changed else jaxpr_as_fun(traced.jaxpr)(*arrays)
    return traced.rebuild(report.mark(outputs, swap.settings.name, entries))
