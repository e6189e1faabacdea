"""Traces a function, and still gives its Python code the values that it would have had.

Plain tracing gives Python a tracer for every array, and one that is dead afterwards: a cache that
keeps it breaks the next call. A recorder gives an operation to two traces, the one that was in
force and its own. Python gets the first result, which has a *twin* in the recorded program.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Var, set_current_trace
from jaxtyping import Array, PyTree

from te_plugin.runtime import private
from te_plugin.runtime.private import Operation

# Their custom derivatives have no side effects, and so can be traced as well as run.
_PURE_LIBRARIES = (("jax", "_src"), ("optax", "losses"))
_OURS = PurePath(__file__).parents[1]


@dataclasses.dataclass
class _Twin:
    """`is_learnt` says that the value depends on what is differentiated."""

    of: weakref.ref[Array]
    tracer: Array
    is_learnt: bool
    is_read: bool = False


def _unrepeatable(operation: Operation) -> str | None:
    """What the operation is, if it cannot both run and be recorded."""
    if operation.body is None:
        unique = operation.has_effects or "callback" in operation.params
        return "a side effect that would happen twice" if unique else None
    path = PurePath(operation.rule_file)
    folders = set(zip(path.parts, path.parts[1:], strict=False))
    if path.is_relative_to(_OURS) or not folders.isdisjoint(_PURE_LIBRARIES):
        return None
    return "a custom derivative or a shard_map, whose Python code would run twice"


class Recorder:
    """For a gradient under jit, where `outer` is the gradient's trace.

    What the parameters do not reach is computed there too, and XLA drops it if nothing keeps it.
    """

    def __init__(self, outer: PyTree) -> None:
        self._outer, self._inner = outer, private.current_trace()
        self._twins: dict[int, _Twin] = {}

    def _twin(self, x: object) -> _Twin | None:
        # An id is used again once its array is gone.
        twin = self._twins.get(id(x))
        return twin if twin and twin.of() is x else None

    def is_only_recorded(self, x: object) -> bool:
        """Such a value is dead once the recording ends."""
        return private.is_tracer_of(self._inner, x)

    def is_recorded(self, x: object) -> bool:
        return self.is_only_recorded(x) or self._twin(x) is not None

    def recorded(self, x: Array) -> Array:
        if twin := self._twin(x):
            twin.is_read = True
        return twin.tracer if twin else x

    def _is_learnt(self, x: Array) -> bool:
        twin = self._twin(x)
        own = self.is_only_recorded(x) or private.is_tracer_of(self._outer, x)
        return own or bool(twin and twin.is_learnt)

    def _pair(self, values: PyTree, tracers: PyTree, is_learnt: bool = False) -> PyTree:
        for x, tracer in zip(jax.tree.leaves(values), jax.tree.leaves(tracers), strict=True):
            if isinstance(x, jax.Array) and not self._twin(x):
                self._twins[id(x)] = self._new_twin(x, tracer, is_learnt)
        return values

    def _new_twin(self, x: Array, tracer: Array, is_learnt: bool) -> _Twin:
        return _Twin(weakref.ref(x), tracer, is_learnt)

    def _is_computed_on(self, x: Array) -> bool:
        return not self._is_learnt(x)

    def _handle(self, operation: Operation) -> PyTree:
        operands = operation.operands
        tracers = operation.run(self._inner, list(map(self.recorded, operands)))
        if not all(map(self._is_computed_on, operands)) or _unrepeatable(operation):
            return tracers
        operation.forget_call()
        return self._pair(operation.run(self._outer, operands), tracers)

    def _seen_by_flax(self) -> PyTree:
        return self._outer

    def run(self, call: Callable[[], PyTree]) -> PyTree:
        with set_current_trace(private.Interposer(self._seen_by_flax(), self._handle)):
            return call()

    def obstacle(self) -> str | None:
        """Why the recorded program may not take the place of what ran."""
        return None

    def joined_up(self, closed: ClosedJaxpr) -> ClosedJaxpr:
        """With twins also for what a shard_map or a custom derivative closes over."""
        pairs = zip(closed.jaxpr.constvars, map(self._twin, closed.consts), strict=True)
        twins = {var: private.atom_of(twin.tracer) for var, twin in pairs if twin}
        ready, eqns = set(closed.jaxpr.constvars), []

        def joined(atom: PyTree) -> PyTree:
            twin = twins.get(atom, atom) if isinstance(atom, Var) else atom
            return atom if isinstance(twin, Var) and twin not in ready else twin

        for eqn in closed.eqns if twins else ():
            eqns.append(eqn.replace(invars=list(map(joined, eqn.invars))))
            ready.update(eqn.outvars)
        return ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts) if twins else closed


class TableRecorder(Recorder):
    """For a swapped call outside jit. It computes what is made of numbers and vectors alone.

    That covers masks, tables of positions and random keys, and leaves out the layers.
    """

    def _is_computed_on(self, x: Array) -> bool:
        return bool(self._twin(x)) or (not isinstance(x, Tracer) and jax.typeof(x).ndim <= 1)

    def _seen_by_flax(self) -> PyTree:
        return self._inner


class EagerRecorder(Recorder):
    """For a gradient outside jit, where Python can read any value. So everything is computed."""

    def __init__(self, outer: PyTree) -> None:
        super().__init__(outer)
        self._conditions: list[_Twin] = []
        self._in_the_way: str | None = None

    def _new_twin(self, x: Array, tracer: Array, is_learnt: bool) -> _Twin:
        if is_learnt and not jnp.issubdtype(x.dtype, jnp.inexact):
            # Python may act on a pick, as by counting it in NumPy, so it must not come out
            # otherwise under our rounding. The pass still sees where it came from.
            with set_current_trace(self._inner):
                tracer = lax.select(False, tracer, x)
        twin = super()._new_twin(x, tracer, is_learnt)
        if x.dtype == bool and not x.shape:
            self._conditions.append(twin)
        return twin

    def _handle(self, operation: Operation) -> PyTree:
        operands, tracers = operation.operands, None
        twins = list(map(self.recorded, operands))
        try:
            if not (skipped := self._in_the_way or _unrepeatable(operation)):
                tracers = operation.run(self._inner, twins)
        except Exception as error:
            # If the mistake is the program's own, running the operation raises it.
            skipped = f"an operation that cannot be traced ({type(error).__name__})"
        operation.forget_call()
        values = operation.run(self._outer, operands)
        if not skipped:
            return self._pair(values, tracers, any(map(self._is_learnt, operands)))
        # Results with no derivative, as a callback's, are constants of the recorded program.
        if any(private.is_tracer_of(self._outer, x) for x in operation.arrays_in(values)):
            self._in_the_way = skipped
        return values

    def obstacle(self) -> str | None:
        # A condition that no operation read, and that is no result, was read by Python.
        if not all(twin.is_read for twin in self._conditions):
            return "it branches in Python on an array's value"
        return self._in_the_way and f"outside jit, its gradient goes through {self._in_the_way}"


class Recording(NamedTuple):
    """`program` takes `arrays`, the tracers that the loss read."""

    program: ClosedJaxpr
    arrays: list[Array]
    is_eager: bool
    obstacle: str | None


def _with_tracers_as_inputs(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Array]]:
    pairs = list(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    read = {id(atom) for eqn in closed.eqns for atom in eqn.invars}
    read.update(map(id, closed.jaxpr.outvars))
    traced = {var: x for var, x in pairs if isinstance(x, Tracer) and id(var) in read}
    known = {var: x for var, x in pairs if not isinstance(x, Tracer)}
    info = closed.jaxpr.debug_info.with_unknown_names()
    jaxpr = closed.jaxpr.replace(constvars=[*known], invars=[*traced], debug_info=info)
    return ClosedJaxpr(jaxpr, [*known.values()]), [*traced.values()]


def with_outputs(closed: ClosedJaxpr, count: int) -> ClosedJaxpr:
    """With only the first `count` of them."""
    return ClosedJaxpr(closed.jaxpr.replace(outvars=closed.jaxpr.outvars[:count]), closed.consts)


def record(
    call: Callable[[], PyTree], outputs: Callable[[PyTree, Recorder], Sequence[Array]]
) -> Recording:
    """Runs `call` once under a gradient's trace. `outputs` picks the program's from its result."""
    outer, is_eager = private.current_trace(), not private.is_staging()
    recorders, checks_leaks = list[Recorder](), jax.check_tracer_leaks.value

    def recorded() -> list[Array]:
        recorders.append(recorder := (EagerRecorder if is_eager else Recorder)(outer))
        with jax.check_tracer_leaks(checks_leaks):
            result = recorder.run(call)
        return list(map(recorder.recorded, outputs(result, recorder)))

    # The result holds our tracers until the caller puts others in their places.
    with jax.check_tracer_leaks(False):
        closed = jax.make_jaxpr(recorded)()
    recorder = recorders.pop()
    program, arrays = _with_tracers_as_inputs(recorder.joined_up(closed))
    return Recording(program, arrays, is_eager, recorder.obstacle())


def with_real_tables(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, to be traced from here. Outside jit, the tables that it makes are real arrays."""
    if private.is_staging():
        return fn
    outer = private.current_trace()

    def recorded(*arrays: Array) -> PyTree:
        recorder = TableRecorder(outer)
        return jax.tree.map(recorder.recorded, recorder.run(lambda: fn(*arrays)))

    return recorded
