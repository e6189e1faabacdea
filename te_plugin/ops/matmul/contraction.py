"""Views any `dot_general` as a batch of [tokens..., K] by [K, N] products."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from te_plugin.errors import UsageError

Axes = tuple[int, ...]
Dims = tuple[Sequence[int], Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Side:
    """One operand's shape, and the parts that its axes play."""

    shape: tuple[int, ...]
    contracted: Axes
    batch: Axes = ()

    @property
    def free(self) -> Axes:
        return tuple(a for a in range(len(self.shape)) if a not in self.contracted + self.batch)

    def sizes(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def is_stored_as(self, *groups: Axes) -> bool:
        order = [axis for group in groups for axis in group if self.shape[axis] != 1]
        return order == sorted(order)


@dataclasses.dataclass(frozen=True)
class Contraction:
    input: Side
    kernel: Side

    @classmethod
    def of(cls, x: Side, kernel: Side) -> "Contraction":
        """Orders the contracted axes as x stores them, so that x need not be transposed."""
        pairs = sorted(zip(x.contracted, kernel.contracted, strict=True))
        return cls(
            dataclasses.replace(x, contracted=tuple(a for a, _ in pairs)),
            dataclasses.replace(kernel, contracted=tuple(b for _, b in pairs)),
        )

    @property
    def batch(self) -> tuple[int, ...]:
        return self.input.sizes(self.input.batch)

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch)

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.input.sizes(self.input.free)

    @property
    def features(self) -> tuple[int, ...]:
        return self.kernel.sizes(self.kernel.free)

    @property
    def m(self) -> int:
        return math.prod(self.tokens)

    @property
    def k(self) -> int:
        return math.prod(self.input.sizes(self.input.contracted))

    @property
    def n(self) -> int:
        return math.prod(self.features)

    @property
    def flops(self) -> int:
        return 2 * self.batch_size * self.m * self.k * self.n

    @property
    def transposed(self) -> bool:
        """Whether the kernel is better seen as [N, K]."""
        side = self.kernel
        return not side.is_stored_as(side.contracted, side.free) and side.is_stored_as(
            side.free, side.contracted
        )

    def input_matrix(self, x: jax.Array) -> jax.Array:
        side = self.input
        x = jnp.transpose(x, side.batch + side.free + side.contracted)
        return x.reshape(*self.batch, *self.tokens, self.k)

    def kernel_matrix(self, kernel: jax.Array) -> jax.Array:
        side = self.kernel
        if self.transposed:
            kernel = jnp.transpose(kernel, side.batch + side.free + side.contracted)
            return kernel.reshape(*self.batch, self.n, self.k)
        kernel = jnp.transpose(kernel, side.batch + side.contracted + side.free)
        return kernel.reshape(*self.batch, self.k, self.n)

    def apply(
        self, project: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, kernel: jax.Array
    ) -> jax.Array:
        """The product as [batch..., tokens..., features...]. Each batch element is cast apart."""
        for _ in self.batch:
            project = jax.vmap(project)
        y = project(self.input_matrix(x), self.kernel_matrix(kernel))
        return y.reshape(*self.batch, *self.tokens, *self.features)


def checked_contraction(lhs: tuple[int, ...], rhs: tuple[int, ...], dims: Dims) -> Contraction:
    sides = []
    for shape, axes in zip((lhs, rhs), dims, strict=True):
        rank = len(shape)
        if not all(-rank <= a < rank for a in axes) or len({a % rank for a in axes}) != len(axes):
            raise UsageError(
                f"Cannot contract the axes {tuple(axes)} of the shape {shape}. "
                f"Give distinct axes from {-rank} to {rank - 1}."
            )
        sides.append(Side(shape, tuple(a % rank for a in axes)))
    left, right = (side.sizes(side.contracted) for side in sides)
    if left != right:
        raise UsageError(
            f"The contracted sizes differ: {left} of {lhs}, and {right} of {rhs}. "
            "Check contracting_dims."
        )
    return Contraction.of(*sides)
