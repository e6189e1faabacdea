"""Finds the arrays that come out of a recorded loss, and puts others in their places."""

import collections
import contextlib
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from jaxtyping import Array, PyTree

from te_plugin.runtime.nnx_types import is_nnx_object
from te_plugin.runtime.recording import EagerRecorder, Recorder
from te_plugin.runtime.tracing import is_array, partition

# A loss may close over a whole data set, so only so many objects are searched, and only the
# latest entries of a container.
_OBJECTS, _ENTRIES = 20_000, 256

Put = Callable[[PyTree], object]


def _contents(thing: PyTree) -> Iterator[tuple[object, Put | None]]:
    """What an object holds, each with the way to replace it, if there is one."""

    def entries(holder: PyTree, items: Iterable[PyTree]) -> list[tuple[object, Put]]:
        # Copied in one go, as another thread may be changing the container.
        latest = list(itertools.islice(items, _ENTRIES))
        return [(part, functools.partial(operator.setitem, holder, key)) for key, part in latest]

    kind = type(thing)
    if issubclass(kind, dict):
        yield from entries(thing, reversed(dict.items(thing)))
    elif issubclass(kind, list | collections.deque):
        yield from entries(thing, zip(itertools.count(-1, -1), reversed(thing)))
    elif issubclass(kind, tuple):
        yield from ((part, None) for part in thing[-_ENTRIES:])
    elif kind is functools.partial:
        yield (thing.func, thing.args, thing.keywords), None
    elif kind is types.MethodType:
        yield (thing.__func__, thing.__self__), None
    elif kind is types.FunctionType:
        names = thing.__globals__
        yield from entries(names, ((n, names[n]) for n in thing.__code__.co_names if n in names))
        for cell in thing.__closure__ or ():
            # A cell is empty until its variable is first set.
            with contextlib.suppress(ValueError):
                yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    elif not isinstance(thing, type | types.ModuleType) and not is_array(thing):
        with contextlib.suppress(AttributeError):
            yield object.__getattribute__(thing, "__dict__"), None
        for name, slot in vars(kind).items():
            if inspect.ismemberdescriptor(slot) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    yield slot.__get__(thing), functools.partial(slot.__set__, thing)


def _places(roots: Iterable[object], is_dead: Callable[[object], bool]) -> list[tuple[object, Put]]:
    """The places that hold such a tracer, or a tuple with one."""
    pending, seen, found = collections.deque(roots), dict[int, object](), []
    while pending and len(seen) < _OBJECTS:
        if id(thing := pending.popleft()) in seen or is_nnx_object(thing):
            continue
        seen[id(thing)] = thing
        for part, put in _contents(thing):
            parts = part[:_ENTRIES] if isinstance(part, tuple) else [part]
            if put and any(map(is_dead, parts)):
                found.append((part, put))
            elif not isinstance(part, str | bytes | int | float | None):
                pending.append(part)
    return found


def _nnx_changes(objects: list[PyTree], chosen: Callable[[object], bool]) -> PyTree:
    if not objects:
        return None
    from flax import nnx

    state = nnx.to_flat_state(nnx.state(objects, graph=True))
    return nnx.from_flat_state(
        [each for each in state if any(map(chosen, jax.tree.leaves(each[1])))]
    )


class Results:
    """The arrays of a recorded call, in three groups.

    `primary` are differentiated. `auxiliary` are in its `aux`, or are new state of NNX objects.
    `stored` were left in Python's own objects, such as a dict of metrics that it closes over.
    """

    def __init__(
        self,
        result: PyTree,
        has_aux: bool,
        arguments: PyTree,
        holders: Sequence[object],
        recorder: Recorder,
    ) -> None:
        self.as_run = result
        is_pair = has_aux and isinstance(result, tuple | list) and len(result) == 2
        value, aux = result if is_pair else (result, None)
        self._is_pair, self._modules = (
            is_pair,
            partition((arguments, aux), is_nnx_object, is_nnx_object)[0],
        )
        changes = _nnx_changes(self._modules, recorder.is_recorded)
        self.primary, self._with_primary = partition(value, recorder.is_recorded)
        returned, self._with_returned = partition(aux, recorder.is_recorded, is_nnx_object)
        changed, self._with_changed = partition(changes, recorder.is_recorded)
        self.auxiliary, self._returned = [*returned, *changed], len(returned)
        opaque = jax.tree.leaves(result, is_nnx_object)
        places = (
            []
            if isinstance(recorder, EagerRecorder)
            else _places([*opaque, *holders], recorder.is_only_recorded)
        )
        self.stored, self._with_stored = partition(
            [part for part, _ in places], recorder.is_only_recorded
        )
        self._puts = [put for _, put in places]

    def rebuild(self, outputs: Sequence[Array], stored: Sequence[Array]) -> PyTree:
        """The call's result. `outputs` stand for the primary and the auxiliary arrays."""
        primary, rest = outputs[: len(self.primary)], outputs[len(self.primary) :]
        if changes := self._with_changed(rest[self._returned :]):
            from flax import nnx

            nnx.update(self._modules, changes)
        for put, part in zip(self._puts, self._with_stored(stored), strict=True):
            put(part)
        value = self._with_primary(primary)
        return (value, self._with_returned(rest[: self._returned])) if self._is_pair else value
