"""A jaxpr as a graph that can be edited and run. Plain calls are inlined."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from te_plugin.surgery import control_flow, private


class Origin(enum.IntEnum):
    """The most variable thing that a value is computed from."""

    LITERALS = 0
    PARAMETERS = 1
    DATA = 2


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """A value with no producer is an input of its graph, or has a `constant`.

    `outer` is the value of the enclosing graph that an input always equals.
    """

    aval: Any
    producer: "Node | None" = None
    constant: Any = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    origin: Origin = Origin.DATA
    outer: "Value | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 else None


# The current step of each enclosing scan.
Steps = Mapping["Node", Any]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An equation, or a `replacement` for several that runs in the context of one of them."""

    name: str
    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    callers: tuple[JaxprEqn, ...] = ()
    bodies: Sequence["Graph"] = ()
    replacement: Callable[[Sequence[Any], Steps], Sequence[Any]] | None = None
    position: int = 0

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    @property
    def has_effects(self) -> bool:
        return self.replacement is None and bool(self.eqn.effects)

    def run(self, args: Sequence[Any], steps: Steps) -> Sequence[Any]:
        def run_body(number: int, args: Sequence[Any], state: Any, step: Any) -> tuple[Any, Any]:
            return self.bodies[number].run(args, {**steps, self: step}), state

        with private.context_of(self.eqn, self.callers):
            if self.replacement:
                return self.replacement(args, steps)
            if any(body.changed for body in self.bodies):
                return control_flow.emit(self.eqn, args, run_body)[0]
            return private.bind(self.eqn, args)


def _constant(aval: Any, constant: Any) -> Value:
    number = getattr(aval, "shape", None) == () and isinstance(aval.dtype, np.dtype)
    known = number and aval.dtype.kind != "c" and not isinstance(constant, jax.core.Tracer)
    return Value(aval, constant=constant, origin=Origin.LITERALS if known else Origin.DATA)


class Graph:
    """Nodes in an order that they can run in. The graph uses its outputs through `sink`."""

    def __init__(self, jaxpr: Any) -> None:
        self._slots: list[Node | None] = []
        self._edited = False
        self.inputs = [Value(var.aval) for var in control_flow.parts(jaxpr)[0].invars]
        outputs = self._inline(jaxpr, self.inputs, ())
        self.sink = Node("outputs", None, outputs, [])  # type: ignore[arg-type]
        self.prune()

    def _inline(
        self, closed: Any, args: Sequence[Value], callers: tuple[JaxprEqn, ...]
    ) -> list[Value]:
        jaxpr, consts = control_flow.parts(closed)
        values = dict(zip(jaxpr.invars, args, strict=True))
        values |= {
            var: _constant(var.aval, c) for var, c in zip(jaxpr.constvars, consts, strict=True)
        }

        def read(atom: Any) -> Value:
            return _constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            inputs, bodies = list(map(read, eqn.invars)), control_flow.bodies(eqn)
            if control_flow.is_plain_call(eqn):
                outputs = self._inline(bodies[0].jaxpr, inputs, (*callers, eqn))
            else:
                graphs = [Graph(body.jaxpr) for body in bodies]
                node = Node(eqn.primitive.name, eqn, inputs, [], callers, graphs)
                outputs = node.outputs = [Value(var.aval, node) for var in eqn.outvars]
                self._slots.append(node)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    @property
    def nodes(self) -> Iterator[Node]:
        return filter(None, self._slots)

    @property
    def changed(self) -> bool:
        return self._edited or any(body.changed for node in self.nodes for body in node.bodies)

    def prune(self) -> None:
        """Drops the nodes that nothing needs, and lists every value's users afresh."""
        needed, kept = set(self.sink.inputs), []
        for node in reversed(list(self.nodes)):
            if node.has_effects or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        kept.reverse()
        self._slots = [*kept]
        for value in (*needed, *self.inputs, *(out for node in kept for out in node.outputs)):
            value.users = []
        for position, node in enumerate((*kept, self.sink)):
            node.position = position
            for value in node.inputs:
                value.users.append(node)

    def dependents(self, members: Collection[Node], until: int) -> set[Node]:
        """The members, and the nodes up to the position `until` that must run after one."""
        found, after_effect = set(members), False
        for node in filter(None, self._slots[min(m.position for m in members) : until + 1]):
            follows = any(value.producer in found for value in node.inputs)
            if follows or (after_effect and node.has_effects):
                found.add(node)
                after_effect = after_effect or node.has_effects
        return found

    def merge(self, members: Collection[Node], merged: Node) -> None:
        """Replaces the members by one node. None of its inputs may depend on a member."""
        first, last = min(m.position for m in members), max(m.position for m in members)
        window, after = (
            list(filter(None, self._slots[first : last + 1])),
            self.dependents(members, last),
        )
        order = [
            *(node for node in window if node not in after),
            merged,
            *(node for node in window if node in after and node not in members),
        ]
        self._slots[first : last + 1] = [*order, *[None] * (last + 1 - first - len(order))]
        for position, node in enumerate(order, first):
            node.position = position
        for member in members:
            for value in member.inputs:
                value.users.remove(member)
        for value in merged.inputs:
            value.users.append(merged)
        for value in merged.outputs:
            value.producer = merged
        self._edited = True

    def run(self, args: Sequence[Any], steps: Steps) -> list[Any]:
        env = dict(zip(self.inputs, args, strict=True))
        # Outside jit these are real arrays, so each is dropped after its last use.
        uses = collections.Counter(v for node in (*self.nodes, self.sink) for v in node.inputs)

        def take(value: Value) -> Any:
            uses[value] -= 1
            if value not in env:
                return value.constant
            return env[value] if uses[value] else env.pop(value)

        for node in self.nodes:
            outputs = node.run(list(map(take, node.inputs)), steps)
            env.update(zip(node.outputs, outputs, strict=True))
        return list(map(take, self.sink.inputs))


def only_feeds(value: Value, consumers: Collection[Node], through: Iterable[str] = ()) -> bool:
    """Whether every use of `value` ends in one of `consumers`, perhaps `through` other ops."""
    return all(
        user in consumers
        or (user.name in through and only_feeds(user.outputs[0], consumers, through))
        for user in value.users
    )
