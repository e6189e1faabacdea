"""Attention for a block of queries at a time, so that no array has a place for every score."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from te_plugin.ops.attention.spec import AttentionSpec

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Block:
    start: Array | int
    size: int

    def of(self, tree: T, axis: int) -> T:
        """Its part of each array that has the queries along `axis`."""

        def own(x: Array) -> Array:
            shared = x.shape[axis] == 1
            return x if shared else lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

        return jax.tree.map(own, tree)

    def of_spec(self, spec: AttentionSpec, queries: int, keys: int) -> AttentionSpec:
        return self.of(dataclasses.replace(spec, visible=spec.visible.unbanded(queries, keys)), 2)


def block_size(scores_per_query: int, most_scores: int) -> int:
    """A multiple of 128, which suits every kernel."""
    return max(most_scores // max(scores_per_query, 1) // 128, 1) * 128


def over_blocks(
    fn: Callable[[Block], tuple[PyTree, PyTree]], queries: int, size: int
) -> tuple[PyTree, PyTree]:
    """`fn` gives arrays that are joined along their axis 1, and float32 arrays that are added."""
    count = (queries - 1) // size
    last, total = fn(Block(count * size, queries - count * size))
    if not count:
        return last, total

    def step(total: PyTree, start: Array) -> tuple[PyTree, PyTree]:
        rows, summands = fn(Block(start, size))
        return jax.tree.map(jnp.add, total, summands), rows

    def joined(stacked: Array, last: Array) -> Array:
        return jnp.concatenate([lax.collapse(stacked.swapaxes(0, 1), 1, 3), last], 1)

    total, stacked = lax.scan(step, total, jnp.arange(count) * size)
    return jax.tree.map(joined, stacked, last), total
