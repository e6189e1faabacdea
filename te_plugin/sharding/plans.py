"""Decides how a call is split over a mesh, from how its operands and results are."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh, PartitionSpec, Sharding

from te_plugin.sharding.meshes import Axes, AxisName, as_spec
from te_plugin.sharding.shards import Shards

# A dimension that is never split, and the mark of one along which a sum may be scattered.
WHOLE_DIM, SCATTERS = "_", "*"
# One that is never split either, and whose gathering is usual and so needs no warning.
GATHERED_DIM = "~"


class Leaf(NamedTuple):
    """An array of a call. Dimensions of one name, in any leaf, are split alike."""

    role: str
    shape: tuple[int, ...]
    labels: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(label.rstrip(SCATTERS) for label in self.labels)


@dataclasses.dataclass(frozen=True)
class Signature:
    """`leaders` are the operands whose shardings count: one, or the two of a product.

    `units` has the run of elements that must stay on one device, for each name that has one.
    `repair` says what to do about a split that cuts such a run.
    """

    operands: tuple[Leaf, ...]
    results: tuple[Leaf, ...]
    leaders: tuple[int, ...]
    units: Mapping[str, int]
    repair: str

    def pieces(self, name: str) -> int:
        """Into how many equal pieces, at most, the dimensions of that name can be cut."""
        sizes = [
            size
            for leaf in (*self.operands, *self.results)
            for size, other in zip(leaf.shape, leaf.names, strict=True)
            if other == name
        ]
        whole, unit = math.gcd(*sizes), self.units.get(name, 1)
        if name in (WHOLE_DIM, GATHERED_DIM) or sizes[0] % unit:
            return 1
        return math.gcd(whole, sizes[0] // unit)

    def batched(self, size: int, mapped: Sequence[bool]) -> "Signature":
        name = f"batch{max(len(leaf.shape) for leaf in self.results)}"

        def grown(leaf: Leaf) -> Leaf:
            return Leaf(leaf.role, (size, *leaf.shape), (name, *leaf.labels))

        operands = (grown(x) if m else x for x, m in zip(self.operands, mapped, strict=True))
        return dataclasses.replace(
            self, operands=tuple(operands), results=tuple(map(grown, self.results))
        )


# For each dimension of a leaf, the mesh axes that split it.
Placement = tuple[Axes, ...]


@functools.lru_cache(maxsize=1024)
def placement_of(sharding: Sharding, mesh: Mesh, ndim: int) -> Placement:
    """Reads any sharding, even one that uses part of an axis, which counts as all of it."""
    slices = sharding.devices_indices_map((mesh.size,) * ndim)
    starts = np.array(
        [[part.start or 0 for part in slices[device]] for device in mesh.devices.flat]
    )
    starts = starts.reshape(*mesh.devices.shape, ndim)
    steps = {
        axis: np.abs(np.diff(starts, axis=i))
        .reshape(mesh.size // size * (size - 1), ndim)
        .max(0, initial=0)
        for i, (axis, size) in enumerate(mesh.shape.items())
    }
    return tuple(
        tuple(sorted((a for a in steps if steps[a][dim]), key=lambda a: -steps[a][dim]))
        for dim in range(ndim)
    )


class ShardingPlan(NamedTuple):
    """`problem` is set if an operand has to be gathered because it cannot be split as it is."""

    shards: Shards
    problem: str | None

    def spec(self, leaf: Leaf) -> PartitionSpec:
        return as_spec(
            self.shards.split.get(name, ())
            + (self.shards.scattered.get(name, ()) if label != name else ())
            for name, label in zip(leaf.names, leaf.labels, strict=True)
        )


def _wishes(leaves: Iterable[tuple[Leaf, Placement]]) -> list[tuple[str, Axes]]:
    pairs = (pair for leaf, at in leaves for pair in zip(leaf.names, at, strict=True))
    return [(name, axes) for name, axes in pairs if axes and name != GATHERED_DIM]


def plan(
    signature: Signature,
    sizes: Mapping[AxisName, int],
    operands: Sequence[Placement],
    results: Sequence[Placement] = (),
) -> ShardingPlan:
    """A cast keeps its source's sharding, so that what is gathered later is 8 bits wide.

    A product keeps a contraction that both sides split, then its result's sharding, and gathers
    the operand that disagrees.
    """
    leading = [_wishes([(signature.operands[i], operands[i])]) for i in signature.leaders]
    given = [wish for wishes in leading for wish in wishes]
    wanted = _wishes(zip(signature.results, results, strict=False))
    order = given + wanted
    if len(leading) == 2:
        kept = {name for leaf in signature.results for name in leaf.names}
        agreed = [
            (name, tuple(axis for axis in axes if axis in dict(leading[1]).get(name, ())))
            for name, axes in leading[0]
        ]
        order = agreed + wanted + sorted(given, key=lambda wish: wish[0] not in kept)

    split: dict[str, Axes] = {}
    used: set[AxisName] = set()
    cut: list[tuple[str, AxisName]] = []

    def fits(name: str, axes: Axes) -> bool:
        return signature.pieces(name) % math.prod(sizes[axis] for axis in axes) == 0

    for name, axes in order:
        taken = split.get(name, ())
        for axis in axes[len(taken) :] if axes[: len(taken)] == taken else ():
            if axis in used:
                break
            if not fits(name, (*taken, axis)):
                cut += [(name, axis)] * ((name, axes) in given)
                break
            taken = split[name] = (*taken, axis)
            used.add(axis)

    summed = {
        a
        for name, axes in split.items()
        if all(name not in r.names for r in signature.results)
        for a in axes
    }
    marked = {label[:-1] for r in signature.results for label in r.labels if label[-1] == SCATTERS}
    scattered = {}
    for name, axes in wanted:
        taken = split.get(name, ())
        further = axes[len(taken) :]
        if (
            name in marked
            and axes[: len(taken)] == taken
            and summed >= set(further)
            and fits(name, axes)
        ):
            scattered[name] = further
    problem = _describe(signature, sizes, operands, *cut[0]) if cut else None
    return ShardingPlan(Shards(split, scattered), problem)


def _describe(
    signature: Signature,
    sizes: Mapping[AxisName, int],
    placed: Sequence[Placement],
    name: str,
    axis: AxisName,
) -> str:
    specs = ", ".join(
        f"{leaf.role} {list(leaf.shape)} is {as_spec(at)}"
        for leaf, at in zip(signature.operands, placed, strict=True)
    )
    repair = "It does not divide the dimension. Pad that to a multiple of the axis."
    if name in signature.units or name == WHOLE_DIM:
        repair = signature.repair.format(unit=signature.units.get(name))
    where = f"the mesh axis {axis!r} of size {sizes[axis]}"
    return f"A kernel cannot be split along {where} ({specs}). {repair}"
