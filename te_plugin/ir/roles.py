"""Tells what a matmul is for from the use of its result: a router, a head, or angles."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator

import jax.numpy as jnp

from te_plugin.ir import views
from te_plugin.ir.graph import Graph, Node, Origin, Value
from te_plugin.runtime import control_flow

_PICKING = frozenset({"approx_top_k", "argmax", "argmin", "sort", "top_k"})
_MATMULS = frozenset({"conv_general_dilated", "ragged_dot_general"})
_KEEPING = frozenset({"convert_element_type", "slice"})

Test = Callable[[Node], bool]


def _is_matmul(node: Node) -> bool:
    if node.primitive == "dot_general":
        return bool(node.params["dimension_numbers"][0][0])
    return node.primitive in _MATMULS


def _carries(node: Node, body: Graph) -> Iterator[tuple[Value, list[Value]]]:
    """Each input that a loop carries, with its first value and its next one."""
    if node.name not in ("scan", "while"):
        return
    first = control_flow.scan_counts(node.eqn)[0] if node.name == "scan" else -len(node.outputs)
    operands = node.inputs[: len(node.eqn.invars)]
    carried = (v for v, outer in zip(body.inputs, body.operands, strict=True) if outer is None)
    for inner, *sources in zip(
        carried, operands[first:], node.bodies[-1].sink.inputs, strict=False
    ):
        yield inner, sources


def _trace_back(graph: Graph, reached: set[Value], starts: Test, passes: Test) -> None:
    """Adds the operands of the nodes that start it, and of those on the way that let it pass."""
    for node in reversed(list(graph.nodes)):
        flagged = [i for i, value in enumerate(node.outputs) if value in reached]
        readable = bool(node.bodies and control_flow.bodies(node.eqn))
        if starts(node) or (flagged and not readable and passes(node)):
            reached.update(node.inputs)
        if readable:
            # A while loop's first body is its test.
            for body in node.bodies[node.name == "while" :]:
                reached.update(body.sink.inputs[i] for i in flagged)
        again = bool(node.bodies)
        while again:
            again = False
            for body in node.bodies:
                _trace_back(body, reached, starts, passes)
                pairs = zip(body.inputs, body.operands, strict=True)
                reached.update(outer for inner, outer in pairs if outer and inner in reached)
                for inner, (first, following) in _carries(node, body):
                    if inner in reached:
                        again |= following not in reached
                        reached.update((first, following))


def _feeds_through_a_matmul(earlier: Value, value: Value) -> bool:
    pending, seen = [(value, False)], set[tuple[Value, bool]]()
    while pending:
        value, crossed = state = pending.pop()
        if value is earlier and crossed:
            return True
        if value.producer and value.position > earlier.position and state not in seen:
            seen.add(state)
            crossed = crossed or _is_matmul(value.producer) or bool(value.producer.bodies)
            pending += [(operand, crossed) for operand in value.producer.inputs]
    return False


def _is_residual_sum(node: Node) -> bool:
    """Whether it is x + layer(x). What reads the residual stream gives no layer a role."""
    if node.name != "add" or node.inputs[0].shape != node.inputs[1].shape:
        return False
    first, second = sorted(map(views.behind, node.inputs), key=lambda value: value.position)
    return first.origin == Origin.DATA and _feeds_through_a_matmul(first, second)


def _matmuls_before(graph: Graph, starts: Test) -> set[Node]:
    """Those whose results reach one of these nodes as floats, with no other matmul between."""

    def passes(node: Node) -> bool:
        floats = any(jnp.issubdtype(value.dtype, jnp.inexact) for value in node.outputs)
        return floats and not _is_matmul(node) and not _is_residual_sum(node)

    nodes, reached = list(graph.all_nodes()), set[Value]()
    if not (first := set(filter(starts, nodes))):
        return set()
    _trace_back(graph, reached, first.__contains__, passes)
    return {node for node in nodes if _is_matmul(node) and node.outputs[0] in reached}


def _is_only_scored(indices: Value, returned: Node) -> bool:
    """Whether they are only compared, and what comes of that stays small, as in an accuracy.

    A comparison that chooses among experts leads to more than one number for each index.
    """
    pending, seen = [(indices, False)], set[Value]()
    for value, compared in pending:
        for user in value.users:
            compares = user.name in ("eq", "ne")
            if user.name == "outputs":
                if not compared or (user is not returned and value.size == indices.size > 1):
                    return False
            elif not (compared or compares or user.name in _KEEPING or views.step_of(user)):
                return False
            if any(_is_larger(each, indices) for each in user.outputs):
                return False
            pending += [(each, compared or compares) for each in user.outputs if each not in seen]
            seen.update(user.outputs)
    return True


def _is_larger(value: Value, indices: Value) -> bool:
    if isinstance(value.size, int) and isinstance(indices.size, int):
        return value.size > indices.size
    return value.size not in (1, indices.size)


def _starts_a_softmax(node: Node) -> bool:
    """An exponential that is summed, in a softmax or a log-sum-exp."""
    if node.primitive not in ("exp", "exp2"):
        return False
    pending = list(node.outputs)
    for value in pending:
        if any(user.primitive == "reduce_sum" for user in value.users):
            return True
        masks = (u for u in value.users if views.step_of(u) or u.name == "select_n")
        pending += [user.outputs[0] for user in masks if user.outputs[0] not in pending]
    return False


def _joins_the_stream(dot: Node) -> bool:
    """Whether the result, perhaps after dropout or scaling, is added to an older activation.

    A bias is none, and nor is the result of an adapter.
    """
    value = dot.outputs[0]
    while (user := value.only_user) and views.is_pointwise(user):
        if user.name == "add":
            other = views.behind(user.inputs[user.inputs[0] is value])
            projected = other.producer is not None and _is_matmul(other.producer)
            if other.origin == Origin.DATA and other.size == value.size and not projected:
                return True
        value = user.outputs[0]
    return False


def feeding(graph: Graph, *waves: str) -> set[Node]:
    """The matmuls whose results reach one of `sin` and `cos`, or a complex exponential."""

    def is_a_wave(node: Node) -> bool:
        turns = node.primitive == "exp" and node.outputs[0].dtype.kind == "c"
        return turns or node.primitive in waves

    return _matmuls_before(graph, is_a_wave)


@dataclasses.dataclass(frozen=True)
class Roles:
    """Each is found for the whole graph when it is made, before anything is rewritten.

    `routers` pick indices. `angles` go into both a sine and a cosine, as rotary and Fourier
    features do. `heads` reach a softmax, or are read by no other projection.
    """

    routers: Collection[Node] = ()
    angles: Collection[Node] = ()
    heads: Collection[Node] = ()

    @classmethod
    def of(cls, graph: Graph, projections: Collection[Node]) -> "Roles":
        scored = functools.partial(_is_only_scored, returned=graph.sink)
        routers = _matmuls_before(
            graph, lambda node: node.primitive in _PICKING and not all(map(scored, node.outputs))
        )
        cosines = feeding(graph, "cos")
        angles = cosines and cosines & feeding(graph, "sin")
        followed = set[Value]()
        _trace_back(graph, followed, projections.__contains__, lambda _: True)
        last = {n for n in projections if n.outputs[0] not in followed and not _joins_the_stream(n)}
        return cls(routers, angles, last | _matmuls_before(graph, _starts_a_softmax))
