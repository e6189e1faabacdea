"""How a mixture of experts is split, and how rows reach the devices that hold their experts.

Tokens are "t", experts "g", the model's width "k" and "n", and the hidden width "h". What a device
saves for its own backward pass has a dimension "d", with an entry for each device.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, PyTree

from te_plugin.ops.grouped_matmul.types import Groups
from te_plugin.quant.sources import rows_at
from te_plugin.sharding.meshes import Axes
from te_plugin.sharding.plans import Offer

# Each device that splits the hidden width saves a scale for every row, so room is kept for so many.
MOST_SHARES = 64
# A round has room for an eighth more rows than an even router would send.
_SLACK = 8
# Each stage's kernels, and the hidden width's place among their dimensions.
KERNELS = ("g", "k", "h"), ("g", "h", "n")


def room_for(rows: int, devices: int) -> int:
    """For how many rows of one round each device saves results."""
    return -(-rows * (_SLACK + 1) // (_SLACK * devices))


@dataclasses.dataclass(frozen=True)
class ExpertPlanner:
    """The sizes are those of the whole layer. All axes but those of the hidden width split tokens.

    Experts stay where they are, unless gathering them sends less than their rows would. If there
    are too few rows to pay for gathering FSDP's shards, those are traded for whole experts.
    """

    rows: int
    experts: int
    width: int
    hidden: int
    devices: int

    def __call__(self, offer: Offer) -> Mapping[str, Axes]:
        def fitting(label: str, axes: Axes, most: int) -> Axes:
            prefixes = (axes[:i] for i in range(len(axes), -1, -1))
            return next(p for p in prefixes if offer.fits(label, p) and offer.count(p) <= most)

        given = offer["t@in"]
        hidden = fitting("h", tuple(a for a in offer["h@w"] if a not in given), MOST_SHARES)
        tokens = given + tuple(a for a in offer.sizes if a not in given + hidden)
        shards, experts = offer.count(tokens), offer["g@w"]
        if self.rows < self.experts * self.width:
            experts += tuple(a for a in offer["k@w"] + offer["h@w"] if a not in hidden)
        if self.experts * self.hidden // offer.count(hidden) <= self.rows // shards:
            experts = ()
        experts = fitting("g", experts, room_for(self.rows, self.devices) * self.devices // shards)
        inner = {"t": tokens, "g": experts, "h": hidden}
        split = {f"{name}@{place}": axes for name, axes in inner.items() for place in ("in", "w")}
        split |= offer.scattered({"t@y": tokens}, hidden)
        copies = tuple(axis for axis in tokens if axis not in experts)
        for s, names in enumerate(KERNELS):
            split |= offer.scattered({f"{n}@dw{s}": inner.get(n, ()) for n in names}, copies)
        return split | {"d@own": tuple(offer.sizes)}


class Slots(NamedTuple):
    """An entry for each row. One whose `expert` is past the last is dropped.

    The flags say whether it reads its token, returns a gradient to it, and is added to its result.
    """

    expert: Int32[Array, "*rows"]
    factor: Float32[Array, "*rows"] | None
    biases: tuple[Int32[Array, "*rows"] | None, ...]
    reads: Bool[Array, "*rows"]
    returns: Bool[Array, "*rows"]
    adds: Bool[Array, "*rows"]


def sorted_by(experts: Int32[Array, " rows"], count: int) -> tuple[Int32[Array, " rows"], Groups]:
    keys, order = lax.sort_key_val(experts, jnp.arange(len(experts), dtype=jnp.int32))
    bounds = jnp.arange(count + 1, dtype=jnp.int32)
    ends = jnp.searchsorted(keys, bounds, method="compare_all").astype(jnp.int32)
    return order, Groups(ends[:-1], ends[1:])


class Exchange(NamedTuple):
    """A device's rows, in the `order` of the devices along `axes` that hold their experts.

    A round sends each of those at most `room` rows. Further rounds send the rest. Results
    are `summed_first` over those axes, each of whose devices then returns only some columns.
    """

    axes: Axes
    room: int
    order: Int32[Array, " rows"]
    to: Groups
    summed_first: Axes

    def rounds(self, everyone: Axes) -> Int32[Array, ""]:
        return -lax.pmin((self.to.starts - self.to.ends).min() // self.room, everyone)

    def rows_of(self, number: Array | int) -> Int32[Array, " places"]:
        """The row that each place of that round carries, or -1."""
        places = self.to.starts[:, None] + jnp.arange(self.room, dtype=jnp.int32)[None]
        places += number * self.room
        places = jnp.where(places < self.to.ends[:, None], places, -1)
        return rows_at(self.order, places.ravel(), -1)

    def traded(self, tree: PyTree[Array]) -> PyTree[Array]:
        """Trading a second time returns each place to the device that it came from."""
        return jax.tree.map(lambda x: lax.all_to_all(x, self.axes, 0, 0, tiled=True), tree)
