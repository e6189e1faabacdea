"""The state of delayed scaling, as the plugin keeps it for a step that it does not own."""

import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, Sharding
from jaxtyping import PyTree


class LacksEntriesError(Exception):
    """A step's trace has met layers that its state has no entries for yet."""

    def __init__(self, needed: PyTree) -> None:
        self.needed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), needed)


def replicated_beside(tree: PyTree) -> Sharding | None:
    """A sharding that puts a whole array on each device that this tree's arrays or shardings use.

    The state must start as the step returns it, or the second step would be compiled again.
    """
    single = None
    for leaf in jax.tree.leaves(tree):
        sharding = getattr(leaf, "sharding", leaf)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return NamedSharding(sharding.mesh, jax.P())
        if isinstance(sharding, jax.sharding.SingleDeviceSharding):
            single = sharding if getattr(leaf, "committed", True) else single
    mesh = jax.sharding.get_mesh()
    return single if mesh.empty else NamedSharding(mesh, jax.P())


def _merged(old: PyTree, new: PyTree) -> PyTree:
    """The entries of both nested dicts. Where both have one, the old one stays."""
    if not isinstance(old, dict):
        return old
    return new | {key: _merged(value, new.get(key, {})) for key, value in old.items()}


class KeptState:
    """Its arrays are made at the first step, as a program may be lowered for absent devices.

    Each step uses them up and gives the next ones, so threads take turns to start a step.
    """

    def __init__(self, sharding: Sharding | None, shapes: PyTree = None) -> None:
        self.sharding, self.shapes, self._arrays = sharding, shapes or {}, None
        self._lock = threading.RLock()

    def blank(self) -> "KeptState":
        return KeptState(self.sharding, self.shapes)

    @staticmethod
    def check(given: PyTree, needed: PyTree) -> None:
        if len(jax.tree.leaves(_merged(given, needed))) > len(jax.tree.leaves(given)):
            raise LacksEntriesError(needed)

    def add(self, needed: PyTree) -> None:
        needed = jax.tree.map(lambda x: x.update(sharding=self.sharding), needed)
        with self._lock:
            self.shapes = _merged(self.shapes, needed)
            self._arrays = self._arrays and _merged(self._arrays, self._fresh())

    def _fresh(self) -> PyTree:
        # Some trainers forbid transfers, to catch their own mistakes.
        with jax.transfer_guard("allow"):
            return jax.tree.map(lambda x: jnp.zeros_like(x, device=x.sharding), self.shapes)

    def run(self, step: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
        with self._lock:
            # A step that was interrupted may have used up the arrays that it was given.
            if not self._arrays or jax.tree.leaves(self._arrays)[0].is_deleted():
                self._arrays = self._fresh()
            result, self._arrays = step(self._arrays, *args, **kwargs)
        return result
