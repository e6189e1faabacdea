"""Puts a proved loss into the graph in its plain form, and takes it out unless it is fused."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from te_plugin.quant.sources import FLOATS
from te_plugin.rewrite import policy, views
from te_plugin.rewrite.custom_passes import both_passes, traced_beside
from te_plugin.rewrite.formulas import Formula, NoFormulaError
from te_plugin.rewrite.graph import Graph, Node, Value
from te_plugin.rewrite.matches import Context, Match, Refusal, scope_path, type_obstacle
from te_plugin.rewrite.rules.cross_entropy import KIND, CrossEntropy
from te_plugin.rewrite.rules.linear import Linear
from te_plugin.rewrite.tiles.algebra import kinds_of
from te_plugin.rewrite.tiles.interpreter import Interpreter
from te_plugin.rewrite.tiles.operands import Roles, differentiated, guesses
from te_plugin.rewrite.tiles.pieces import Tiled, UnprovedError
from te_plugin.rewrite.tiles.plain import Matmul, whole_loss
from te_plugin.rewrite.tiles.proof import Prover
from te_plugin.rewrite.tiles.statistics import NO_LOSS
from te_plugin.rewrite.weights import Weights
from te_plugin.runtime import control_flow
from te_plugin.runtime.control_flow import Program

_MAX_GUESSES = 8


def _matmul(matmuls: dict[Node, Sequence[Tiled]]) -> Matmul:
    """The first that multiplied the input by the weight."""

    def kinds(array: Tiled) -> set[str]:
        values = (each.value for each in array.pieces if isinstance(each.value, Formula))
        return set().union(*map(kinds_of, values))

    for (node, arrays), side in itertools.product(matmuls.items(), (0, 1)):
        if (kinds(arrays[side]), kinds(arrays[1 - side])) == ({"x"}, {"kernel"}):
            result, user = node.outputs[0], node.outputs[0].only_user
            rounded = user.outputs[0] if user and user.name == "convert_element_type" else result
            precision = next(filter(policy.asks_for_highest, matmuls), node).params["precision"]
            x, kernel = node.inputs[side], node.inputs[1 - side]
            return Matmul(x.dtype, kernel.dtype, result.dtype, rounded.dtype, precision)
    raise UnprovedError(NO_LOSS)


def _passes(node: Node) -> Graph:
    if node.params["symbolic_zeros"]:
        raise UnprovedError("with symbolic_zeros, its rules may differ from one use to the next")
    if any(value.dtype not in FLOATS for value in node.outputs):
        raise UnprovedError("one of its results is no float; compute that outside it")
    # Labels that happen to be a constant must stay symbolic, so no operand is filled in here.
    unknown = dataclasses.replace(node, inputs=[Value(value.aval) for value in node.inputs])
    if not (passes := both_passes(unknown, *differentiated(node))):
        raise UnprovedError("its rules could not be traced")
    if obstacle := type_obstacle([node]):
        raise UnprovedError(obstacle)
    return passes


def _plain(prover: Prover, roles: Roles) -> Program:
    node = prover.node
    if node.inputs[roles.labels].dtype.itemsize > 4:
        raise UnprovedError("its labels have 64 bits; cast them to int32")
    # In a shard_map, JAX sums over devices the gradient of an operand that does not vary.
    trained = (node.inputs[i] for i in (roles.x, roles.kernel, roles.bias) if i is not None)
    varying = frozenset().union(*(value.aval.manual_axis_type.varying for value in node.inputs))
    if any(value.aval.manual_axis_type.varying != varying for value in trained):
        raise UnprovedError("its operands vary along different mesh axes; pcast them before it")
    prover.interpreter.matmuls.clear()
    try:
        loss = prover.prove(roles)
    except NoFormulaError:
        raise UnprovedError(NO_LOSS) from None
    plain = functools.partial(whole_loss, loss, _matmul(prover.interpreter.matmuls), node.outputs)
    program = traced_beside(node, plain, node.inputs)
    types = [value.aval.manual_axis_type for value in node.outputs]
    if not program or [aval.manual_axis_type for aval in program.out_avals] != types:
        raise UnprovedError("its arrays are sharded in a way that its plain form cannot keep")
    return program


@dataclasses.dataclass(eq=False)
class _Call:
    """With no `plain` form, it stays as it is for that `reason`. `undo` puts it back."""

    graph: Graph
    node: Node
    kernel: Value
    plain: Program | None = None
    reason: str = ""
    undo: Callable[[], None] = lambda: None
    nodes: frozenset[Node] = frozenset()


def _proved(graph: Graph, node: Node, candidates: Sequence[Roles]) -> _Call:
    failures = []
    try:
        prover = Prover(node, _passes(node), Interpreter())
        prover.interpreter.expect(node.bodies[0], prover.passes)
        for roles in candidates:
            try:
                plain = _plain(prover, roles)
                return _Call(graph, node, node.inputs[roles.kernel], plain)
            except UnprovedError as error:
                failures.append(error)
    except UnprovedError as error:
        failures.append(error)
    reason = f"its custom_vjp keeps its rule, as {failures[0]}"
    return _Call(graph, node, node.inputs[candidates[0].kernel], reason=reason)


def _calls(graph: Graph) -> Iterator[_Call]:
    for node in graph.nodes:
        if node.name == "custom_vjp_call":
            candidates = list(itertools.islice(guesses(node), _MAX_GUESSES))
            inner = list(node.bodies[0].all_nodes()) if candidates else []
            exponentials = [each for each in inner if each.name in ("exp", "exp2")]
            if exponentials and any(map(views.contracts, inner)):
                yield _proved(graph, node, candidates)
        elif node.name != "custom_jvp_call" and node.bodies and control_flow.bodies(node.eqn):
            for body in node.bodies:
                yield from _calls(body)


class TiledLosses:
    """The custom_vjps in a graph that look like a head with its loss. Proved ones are expanded.

    `withdrawn` has the typed nodes of those that were put back, perhaps by a config rule.
    """

    def __init__(self, graph: Graph) -> None:
        self._calls, self.withdrawn = list(_calls(graph)), list[Match]()
        self._expand()

    def _expand(self) -> None:
        for call in self._calls:
            if call.plain:
                before = set(call.graph.nodes)
                call.undo = call.graph.expand(call.node, call.plain)
                call.nodes = frozenset(call.graph.nodes) - before

    def withdraw_unfused(self, matches: Sequence[Match], context: Context) -> bool:
        """Whole logits must never appear where the model had none. True if the graph changed."""
        expanded = [call for call in self._calls if call.plain]
        for call in expanded:
            own = [match for match in matches if match.anchor in call.nodes]
            for match in own:
                if isinstance(head := getattr(match, "linear", match), Linear):
                    # Earlier releases left this head alone, so their scales have no entry for it.
                    head.weight = dataclasses.replace(head.weight, optional=True)
            loss = next((match for match in own if match.kind == KIND), None)
            decision = loss.decide(context) if loss else None
            if isinstance(loss, CrossEntropy) and decision and loss.absorbed(decision):
                continue
            call.plain, call.reason = None, decision.reason if decision else _unmatched(own)
            self.withdrawn += own
        if all(call.plain for call in expanded):
            return False
        for call in reversed(expanded):
            call.undo()
        self._expand()
        return True

    @property
    def reasons(self) -> dict[Node, str]:
        """For the calls that stay as they are."""
        return {call.node: call.reason for call in self._calls if not call.plain}

    def refusals(self, graph: Graph, matches: Sequence[Match], weights: Weights) -> Iterator[Match]:
        """One for each of those in this graph, unless a loss inside it is in the report already."""
        listed = {match.anchor for match in matches if match.kind == KIND}
        for call in (call for call in self._calls if graph.holds(call.node)):
            if listed.isdisjoint(call.node.bodies[0].all_nodes()):
                head = weights.get(call.kernel)
                path = f"{head.path}/loss".lstrip("/") if head else scope_path(call.node, "loss")
                yield Refusal(anchor=call.node, kind=KIND, path=path, reason=call.reason)


def _unmatched(matches: Sequence[Match]) -> str:
    if any(isinstance(match, Linear) for match in matches):
        return f"its custom_vjp keeps its rule, as {NO_LOSS}"
    return "its head's weight is no parameter; pass it among the parameters"
