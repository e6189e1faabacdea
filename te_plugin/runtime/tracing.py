"""Traces a function whose results, and whose NNX arguments, need not be plain arrays."""

import dataclasses
import gc
import inspect
import types
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, PyTree

from te_plugin.runtime.nnx_types import is_nnx_object


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def partition(
    tree: PyTree, chosen: Callable[[object], bool], is_leaf: Callable[[object], bool] | None = None
) -> tuple[list[PyTree], Callable[[Sequence[PyTree]], PyTree]]:
    """The chosen leaves, and a function that builds the tree again with others in their place."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    slots = [i for i, leaf in enumerate(leaves) if chosen(leaf)]
    picked = [leaves[i] for i in slots]
    for i in slots:
        leaves[i] = None

    def rebuild(replacements: Sequence[PyTree]) -> PyTree:
        filled = list(leaves)
        for i, leaf in zip(slots, replacements, strict=True):
            filled[i] = leaf
        return jax.tree.unflatten(structure, filled)

    return picked, rebuild


@dataclasses.dataclass(frozen=True)
class Traced:
    """`rebuild` turns the program's outputs into the function's result."""

    jaxpr: ClosedJaxpr
    rebuild: Callable[[Sequence[PyTree]], PyTree]


class StructureChangedError(Exception):
    """A traced call returned or changed something that cannot be carried out of the trace."""


def _hides_tracer(thing: object, depth: int = 4) -> bool:
    """Whether an object that is no pytree holds traced arrays, in its attributes or its closure."""
    if isinstance(thing, jax.core.Tracer):
        return True
    if depth == 0 or is_array(thing) or isinstance(thing, type | types.ModuleType):
        return False
    inner = thing.__closure__ or () if inspect.isfunction(thing) else gc.get_referents(thing)
    return any(_hides_tracer(part, depth - 1) for part in inner)


def trace(fn: Callable[..., PyTree], *arrays: Array) -> Traced:
    """Traces `fn(*arrays)`. Leaves of its result that were not traced stay as they are."""
    rebuilds = []

    def flat(*arrays: Array) -> list[PyTree]:
        result = fn(*arrays)
        for leaf in jax.tree.leaves(result):
            if not is_array(leaf) and _hides_tracer(leaf):
                raise StructureChangedError(
                    f"it returns a {type(leaf).__name__}, which is no pytree"
                )
        outputs, rebuild = partition(result, lambda leaf: isinstance(leaf, jax.core.Tracer))
        rebuilds.append(rebuild)
        return outputs

    return Traced(jax.make_jaxpr(flat)(*arrays), rebuilds[0])


def _split(objects: list[PyTree]) -> tuple[PyTree, PyTree]:
    """The graph and the state of NNX objects, or None twice if there are none."""
    if not objects:
        return None, None
    from flax import nnx

    return nnx.split(objects, graph=True)


def _copies(graph: PyTree, state: PyTree) -> list[PyTree]:
    if graph is None:
        return []
    from flax import nnx

    return nnx.merge(graph, state, copy=True)


class PureCall:
    """A call on copies of the NNX objects among its arguments, which may run in an inner trace."""

    def __init__(
        self, fn: Callable[..., PyTree], args: Sequence[PyTree], kwargs: dict[str, PyTree]
    ) -> None:
        self._fn = fn
        self._objects, self._rebuild = partition((args, kwargs), is_nnx_object, is_nnx_object)
        self._graph, self.state = _split(self._objects)

    def __call__(self, state: PyTree) -> tuple[PyTree, PyTree]:
        """The result, and the part of the state that the call changed."""
        copies = _copies(self._graph, state)
        args, kwargs = self._rebuild(copies)
        if not copies:
            return self._fn(*args, **kwargs), None
        from flax import nnx

        before = {path: jax.tree.leaves(leaf) for path, leaf in nnx.to_flat_state(state)}
        result = self._fn(*args, **kwargs)

        def changed(path: PyTree[str], leaf: object) -> bool:
            return list(map(id, jax.tree.leaves(leaf))) != list(map(id, before.get(path, ())))

        graph, after = _split(copies)
        changes = nnx.from_flat_state([item for item in nnx.to_flat_state(after) if changed(*item)])
        if graph != self._graph:
            # New variables, such as sown ones, can be written back. Other changes cannot.
            rehearsal = _copies(self._graph, state)
            try:
                nnx.update(rehearsal, changes)
            except (ValueError, KeyError, TypeError) as error:
                raise StructureChangedError("it adds to the structure of a module") from error
            if nnx.graphdef(rehearsal, graph=True) != graph:
                raise StructureChangedError("it changes an attribute of a module")
        return result, changes

    def write_back(self, changes: PyTree) -> None:
        if changes:
            from flax import nnx

            nnx.update(self._objects, changes)


def on_arrays(
    fn: Callable[..., PyTree], args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> tuple[Callable[..., list[PyTree]], list[PyTree]]:
    """A call as a function from arrays to arrays that changes nothing, and its arguments."""
    if inspect.ismethod(fn):
        args, fn = (fn.__self__, *args), fn.__func__
    objects, with_objects = partition((fn, args, kwargs), is_nnx_object, is_nnx_object)
    graph, state = _split(objects)
    arrays, with_arrays = partition((with_objects([_Slot()] * len(objects)), state), is_array)

    def call(*arrays: Array) -> list[PyTree]:
        with_slots, state = with_arrays(arrays)
        _, fill = partition(with_slots, lambda leaf: isinstance(leaf, _Slot))
        fn, args, kwargs = fill(_copies(graph, state))
        return [x for x in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(x, jax.core.Tracer)]

    return call, arrays


def trace_abstractly(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> ClosedJaxpr:
    """The program of a call. It runs nothing, changes nothing, and takes ShapeDtypeStructs."""
    call, arrays = on_arrays(fn, args, kwargs)
    return jax.make_jaxpr(call)(*arrays)


class _Slot:
    """Holds the place of an NNX object."""
