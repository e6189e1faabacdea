"""One device's share of a mixture's two passes. It sorts its own tokens' rows by expert.

If other devices hold some experts, rows go to them in rounds of a fixed size, until none is left.
Only the first round saves results. The backward pass computes any further one again.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, PyTree

from te_plugin.fused.dense_gemms import Rows
from te_plugin.fused.per_device.expert_plan import (
    KERNELS,
    MOST_SHARES,
    Exchange,
    ExpertPlanner,
    Slots,
    room_for,
    sorted_by,
)
from te_plugin.fused.per_device.held_experts import Gradients, HeldExperts, Hidden, Kernels
from te_plugin.fused.per_device.shares import Stages, added_up, beyond, chain_op, gathered
from te_plugin.fused.prologues import ActivationPrologue
from te_plugin.fused.stage import GradsNeeded, Weights
from te_plugin.ops.cast.types import CastRequest
from te_plugin.ops.dispatch import Device
from te_plugin.ops.grouped_matmul.op import GROUPED_MATMUL
from te_plugin.ops.segment_sum.op import SEGMENT_SUM
from te_plugin.quant import guesses
from te_plugin.quant.scaled_tensor import ScaledTensor
from te_plugin.quant.sources import Plain, rows_at
from te_plugin.sharding.wrapper import DimNames

# The labels whose axes decide what a device saves.
_DECIDING = "t@in", "g@w", "h@w", "d@own"


@dataclasses.dataclass(frozen=True)
class _Round:
    """The `rows` of this device's `slots` that are sent, or with no `exchange`, all of them."""

    device: Device
    slots: Slots
    tokens: int
    exchange: Exchange | None
    rows: Int32[Array, " places"] | None

    def _tokens(self, flags: Array) -> Int32[Array, " places"]:
        assert self.rows is not None
        picks = len(flags) // self.tokens
        return jnp.where(rows_at(flags, self.rows, False), self.rows // picks, -1)

    def received(self, count: int) -> tuple[Slots, int]:
        """The slots for the `count` experts here, and among how many tokens they are."""
        if not self.exchange or (rows := self.rows) is None:
            return self.slots, self.tokens
        sent = jax.tree.map(lambda x: rows_at(x, rows), self.slots[:3])
        expert = jnp.where(rows < 0, count, sent[0] % count)
        flags = [jnp.ones(len(expert), bool)] * 3
        return Slots(*self.exchange.traded((expert, *sent[1:])), *flags), len(expert)

    def sent(self, x: ScaledTensor, flags: Array) -> ScaledTensor:
        """An empty place has the scale of a row of zeros, which never sets a common one."""
        if not self.exchange:
            return x
        index, least = self._tokens(flags), guesses.inverse(guesses.token_scales(jnp.float32(0)))
        scale_inv = jnp.where(index[:, None] < 0, least, rows_at(x.scale_inv, index))
        data, scale_inv = self.exchange.traded((rows_at(x.data, index), scale_inv))
        return dataclasses.replace(x, data=data, scale_inv=scale_inv)

    def returned(self, y: Rows | None, flags: Array) -> Rows | None:
        if not self.exchange or y is None:
            return y
        if early := self.exchange.summed_first:
            y = lax.psum_scatter(y, early, scatter_dimension=1, tiled=True)
        add_up, rows = SEGMENT_SUM.alone(self.device.backend), self.exchange.traded(y)
        return add_up(rows, self._tokens(flags), None, segments=self.tokens, dtype=y.dtype)

    def by_slot(self, values: Array | None) -> Array | None:
        if not self.exchange or values is None:
            return values
        own = jnp.zeros(len(self.slots.expert), values.dtype).at[self.rows]
        return own.set(self.exchange.traded(values), mode="drop", wrap_negative_indices=False)


class _Share:
    """One device's tokens and experts."""

    def __init__(
        self,
        device: Device,
        slots: Slots,
        kernels: Kernels,
        stages: Stages,
        joint: ActivationPrologue,
        plan: ExpertPlanner,
    ) -> None:
        self.device, self.by_token, self._slots = device, slots, jax.tree.map(jnp.ravel, slots)
        shapes = [own[0].cast.data.shape for own in kernels]  # type: ignore[union-attr]
        stages = tuple(dataclasses.replace(s, width=shapes[i][1]) for i, s in enumerate(stages))
        self._layer = stages, joint, kernels
        self._count: int = shapes[1][0]
        self.hidden_width: int = shapes[1][1]
        self.room = room_for(plan.rows, plan.devices) * plan.devices // device.count(["t@in"])
        self.rows, self._exchange, self.rounds = self._slots.expert.size, None, jnp.int32(1)
        if axes := device.axes(["g@w"]):
            holders = device.count(["g@w"])
            order, to = sorted_by(self._slots.expert // self._count, holders)
            # Adding rows costs more than adding tokens, but leaves fewer bytes to return.
            narrow = any(size % device.count(["h@w"]) for size in (shapes[0][1], shapes[1][2]))
            pays = slots.expert.shape[1] <= holders and not (
                narrow or beyond(device, "t@y", "t@in")
            )
            early = device.axes(["h@w"]) if pays else ()
            self._exchange = Exchange(axes, self.room // holders, order, to, early)
            self.rows = self._exchange.room * holders
            self.rounds = self._exchange.rounds(device.axes(["t@in"]))

    @property
    def stamp(self) -> int:
        """It tells which rows a device has saved, and in what order."""
        split = [(self.device.axes([name]), self.device.count([name])) for name in _DECIDING]
        return zlib.crc32(repr(split).encode()) >> 1

    def cast(self, x: Rows, flags: Array) -> ScaledTensor:
        """A token that no row takes may hold anything."""
        stage, taken = self._layer[0][0], flags & (self.by_token.expert < self._all_experts)
        request = CastRequest(True), stage.layer_refs([None] * len(stage.projections))
        (done,) = stage.quantizer(Plain(x, taken.any(1)), "input", [request])
        assert done.rowwise
        return done.rowwise

    @property
    def _all_experts(self) -> int:
        return self._count * self.device.count(["g@w"])

    def round(self, number: Array | int, live: Array | bool = True) -> tuple[_Round, HeldExperts]:
        slots, exchange = self._slots, self._exchange
        rows = exchange and jnp.where(live, exchange.rows_of(number), -1)
        slots = slots._replace(expert=jnp.where(live, slots.expert, self._all_experts))
        own = _Round(self.device, slots, len(self.by_token.expert), exchange, rows)
        return own, HeldExperts.of(*self._layer, *own.received(self._count))

    def whole(self, y: Rows | None) -> Rows | None:
        """The sum over the devices that split the hidden width."""
        if y is not None and self._exchange and (early := self._exchange.summed_first):
            return lax.all_gather(y, early, axis=1, tiled=True)
        axes = self.device.axes(["h@w"])
        return None if y is None else added_up(self.device, y, axes, ["t@in"], ["t@y"])

    def with_the_rest(
        self, total: PyTree, start: Array | int, more: Callable[[Array], PyTree]
    ) -> PyTree:
        """Adds what the rounds from `start` on give."""

        def step(state: PyTree) -> PyTree:
            number, rounds, total = state
            return number + 1, rounds, jax.tree.map(jnp.add, total, more(number))

        state = jnp.int32(start), self.rounds, total
        return lax.while_loop(lambda state: state[0] < state[1], step, state)[2]


def _stored(share: _Share, hidden: Hidden, plan: ExpertPlanner) -> Hidden:
    """In shapes that do not depend on how the layer is split."""
    entries, room = plan.devices // share.device.count(["d@own"]), room_for(plan.rows, plan.devices)

    def fitted(x: Array, width: int) -> Array:
        spare = entries * room * width // math.prod(x.shape[1:]) - len(x)
        return jnp.pad(x, [(0, spare), *[(0, 0)] * (x.ndim - 1)]).reshape(entries, room, width)

    inputs, data = jax.tree.map(lambda x: fitted(x, plan.hidden), hidden[:2])
    return Hidden(inputs, data, fitted(hidden.scale_inv, min(plan.devices, MOST_SHARES)))  # type: ignore[arg-type]


def _restored(share: _Share, stored: Hidden) -> Hidden:
    inputs, data = jax.tree.map(lambda x: x.reshape(-1, share.hidden_width), stored[:2])
    whole = Hidden(inputs, data, jax.tree.map(jnp.ravel, stored.scale_inv))
    return jax.tree.map(lambda x: x[: share.rows], whole)


def _forward(
    device: Device, x: Rows, slots: Slots, kernels: Kernels, _: Array, **layer: PyTree
) -> tuple[Rows | None, Hidden, Int32[Array, ""]]:
    share = _Share(device, slots, kernels, **layer)
    cast = share.cast(x, slots.reads)

    def one(number: Array | int) -> tuple[Rows, Hidden]:
        own, experts = share.round(number)
        hidden = experts.hidden(own.sent(cast, own.slots.reads))
        return own.returned(experts.result(hidden), own.slots.adds), hidden  # type: ignore[return-value]

    y, hidden = one(0)
    if device.axes(["g@w"]):
        y = share.with_the_rest(y, 1, lambda number: one(number)[0])
    return share.whole(y), _stored(share, hidden, layer["plan"]), jnp.int32(share.stamp)


def _backward(
    device: Device,
    x: Rows,
    slots: Slots,
    kernels: Kernels,
    _: Array,
    stored: Hidden,
    stamp: Int32[Array, ""],
    dy: Rows,
    *,
    needs: tuple[GradsNeeded, ...],
    **layer: PyTree,
) -> Gradients:
    """XLA may have split the forward pass in another way. Then the first round is redone too."""
    share = _Share(device, slots, kernels, **layer)
    dy = gathered(device, dy, ["t@in"], ["t@y"])
    cast, cotangent = share.cast(x, slots.reads), share.cast(dy, slots.adds)

    def one(number: Array | int, hidden: Hidden | None = None, live: Array | bool = True) -> PyTree:
        own, experts = share.round(number, live)
        rows, drows = own.sent(cast, own.slots.reads), own.sent(cotangent, own.slots.adds)
        found = experts.gradients(rows, hidden or experts.hidden(rows), drows, needs, x.dtype)
        dx = own.returned(found.x, own.slots.returns)
        return Gradients(dx, own.by_slot(found.factor), found.weights)

    fits = stamp == share.stamp
    total = share.with_the_rest(one(0, _restored(share, stored), fits), fits, one)
    copies = tuple(axis for axis in device.axes(["t@in"]) if axis not in device.axes(["g@w"]))

    def of_weights(s: int, w: Weights[Array | None]) -> Weights[Array | None]:
        labels = ([f"{name}@{place}" for name in KERNELS[s]] for place in ("w", f"dw{s}"))
        kernel = None if w.kernel is None else added_up(device, w.kernel, copies, *labels)
        return Weights(kernel, device.sum(w.bias, ["t@in"]))

    return Gradients(
        share.whole(total.x),
        jax.tree.map(lambda x: device.sum(x, ["h@w"]).reshape(slots.expert.shape), total.factor),
        tuple(tuple(of_weights(s, w) for w in ws) for s, ws in enumerate(total.weights)),
    )


def _kernel_labels(s: int, place: str) -> str:
    return " ".join(f"{name}@{place}" for name in KERNELS[s])


def _operand_labels(slots: Slots, kernels: Kernels) -> dict[str, PyTree[str]]:
    def own(s: int, w: Weights[Array]) -> Weights[PyTree]:
        cast = jax.tree.map(lambda x: _kernel_labels(s, "w") if x.ndim else "", w.cast)
        return Weights(None, "b@all h@w", cast=cast)

    return {
        "input": "t@in in@all",
        "picks": jax.tree.map(lambda _: "t@in p@all", slots),
        "kernel": tuple(tuple(own(s, w) for w in ws) for s, ws in enumerate(kernels)),
        "devices": "d@own",
    }


def _hidden_labels(hidden: Hidden) -> PyTree[str]:
    return jax.tree.map(lambda _: "d@own _ _", hidden)


def _forward_names(
    out: PyTree, _: Rows, slots: Slots, kernels: Kernels, __: Array, **layer: PyTree
) -> DimNames:
    results = "t@y out@all", _hidden_labels(out[1]), ""
    return DimNames(_operand_labels(slots, kernels), results, planner=layer["plan"], moves=True)


def _backward_names(
    _: Gradients, __: Rows, slots: Slots, kernels: Kernels, *rest: PyTree, **layer: PyTree
) -> DimNames:
    more = {"hidden": _hidden_labels(rest[1]), "stamp": "", "grad": "t@y out@all"}
    weights = tuple(
        (Weights(_kernel_labels(s, f"dw{s}"), "b@all h@w"),) * len(ws)
        for s, ws in enumerate(kernels)
    )
    results: PyTree = Gradients("t@y in@all", "t@in p@all", weights)  # type: ignore[arg-type]
    return DimNames(
        _operand_labels(slots, kernels) | more, results, planner=layer["plan"], moves=True
    )


FORWARD = chain_op(GROUPED_MATMUL, _forward, _forward_names)
BACKWARD = chain_op(GROUPED_MATMUL, _backward, _backward_names)
