"""Finds in a traced call what becomes of each parameter: its casts, matmuls and other uses."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array, PyTree

from te_plugin.config import parse
from te_plugin.errors import UsageError
from te_plugin.exporter.tracks import Move, Track
from te_plugin.fused.observer import CastRecord
from te_plugin.fused.scale_marks import WeightPath, read_scale_p
from te_plugin.ir import views
from te_plugin.ir.graph import Graph, Node, Value
from te_plugin.passes.driver import Swap
from te_plugin.quant.formats import Cast
from te_plugin.runtime.contexts import observer, tracing_for

_MARK = "te_export_"
# Each of their results is the operand in the same place.
_PASSING = frozenset(
    {"device_put", "optimization_barrier", "pvary", "reshard", "stop_gradient"}
    | {"te_no_derivative", "te_reverse_only"}
)
_NO_SEPARATE_OUTPUTS = ("cond", "while", "scan", "shard_map")


class Use(NamedTuple):
    """The operand of a node in that place. It is `alone` if no other operand is a parameter."""

    node: Node
    place: int
    track: Track
    alone: bool


class KernelCast(NamedTuple):
    """A cast of [K, N], of experts' [E, K, N], or if `transposed` of [N, K]."""

    weight: WeightPath
    rule: Cast
    transposed: bool
    track: Track


def _viewed(node: Node, step: views.Step, track: Track) -> Track | None:
    result = node.outputs[0]
    if result.size != step.operand.size:
        return None
    if node.name == "convert_element_type":
        return track.after(Move("astype", result.dtype))
    if node.name in ("sharding_constraint", "reshard"):
        sharding = node.params.get("sharding") or result.aval.sharding
        if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.abstract_mesh.manual_axes:
            return track
        return track.after(Move("constrain", (sharding.mesh.axis_names, sharding.spec)))
    if step.factor != 1:
        move = Move("div", node.inputs[1].number) if node.name == "div" else None
        return track.after(move or Move("mul", step.factor), factor=track.factor * step.factor)
    order = views.order_of(node)
    return (track if order is None else track.transposed(order)).reshaped(result.shape)


def _dynamically_sliced(node: Node, track: Track) -> Track | None:
    for dim, (start, size) in enumerate(zip(node.inputs[1:], node.outputs[0].shape, strict=False)):
        if start.number is not None:
            first = min(max(int(start.number), 0), track.shape[dim] - size)
            track = track.sliced(dim, first, first + size)
        elif size < track.shape[dim]:
            if size > 1:
                return None
            track = track.picked(dim)
    return track


def _cut(node: Node, track: Track) -> Sequence[Track | None] | None:
    params = node.params
    match node.name:
        case "slice":
            strides = params["strides"] or [1] * len(track.shape)
            cuts = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
            for dim, cut in enumerate(cuts):
                track = track.sliced(dim, *cut)
            return [track]
        case "dynamic_slice":
            return [_dynamically_sliced(node, track)]
        case "split":
            sizes = [int(size) for size in params["sizes"]]
            ends = [sum(sizes[: i + 1]) for i in range(len(sizes))]
            pairs = zip(sizes, ends, strict=True)
            return [track.sliced(params["axis"], end - size, end) for size, end in pairs]
        case "unstack":
            parts = enumerate(node.outputs)
            return [track.sliced(params["axis"], i, i + 1).reshaped(v.shape) for i, v in parts]
    return None


def _results(node: Node, tracks: Mapping[Value, Track]) -> Sequence[Track | None] | None:
    """Those of a node that only moves elements."""
    if not all(value.size for value in node.outputs):
        return None
    if step := views.step_of(node):
        return [_viewed(node, step, tracks[step.operand])] if step.operand in tracks else None
    if node.name in _PASSING:
        return [tracks.get(value) for value in node.inputs]
    if not (track := tracks.get(node.inputs[0])):
        return None
    if node.name == "te_lookup":
        # A tied head reads its table from here.
        return [None, track]
    if node.name == "pad":
        low, high, between = zip(*node.params["padding_config"], strict=True)
        plain = node.inputs[1].number == 0 and not any((*low, *between)) and min(high) >= 0
        padded = track.after(Move("pad", tuple(map(int, high))), shape=node.outputs[0].shape)
        return [padded] if plain else None
    return None if track.is_padded else _cut(node, track)


def _entered(node: Node, track: Track, inner: Value) -> Track | None:
    if node.name == "scan" and inner.shape != track.shape:
        return None if track.is_padded else track.picked(0, by_a_scan=True).reshaped(inner.shape)
    if node.name == "shard_map" and inner.shape == track.shape:
        axes = node.params["mesh"].axis_names
        whole = set(axes) == set(node.params["newly_manual_axes"])
        return track.after(Move("constrain", (axes, jax.P()))) if whole else track
    return track if inner.shape == track.shape else None


def _follow(graph: Graph, tracks: dict[Value, Track]) -> Iterator[Use]:
    for node in graph.nodes:
        read = [(place, tracks[v]) for place, v in enumerate(node.inputs) if v in tracks]
        if not read:
            continue
        for body in node.bodies:
            for inner, outer in zip(body.inputs, body.operands, strict=True):
                if outer in tracks and (track := _entered(node, tracks[outer], inner)):
                    tracks[inner] = track
            yield from _follow(body, tracks)
        results = None if node.bodies else _results(node, tracks)
        if node.bodies and node.name not in _NO_SEPARATE_OUTPUTS:
            results = [tracks.get(value) for value in node.bodies[0].sink.inputs]
        pairs = zip(node.outputs, results or (), strict=False)
        tracks.update({v: track for v, track in pairs if track and track.shape == v.shape})
        if not node.bodies and not any(results or ()):
            yield from (Use(node, place, track, len(read) == 1) for place, track in read)


@dataclasses.dataclass(frozen=True)
class Call:
    """`run(*arrays)`, of which the first `count` are parameters. It is only ever traced."""

    run: Callable[..., PyTree]
    arrays: Sequence[Array]
    count: int

    def _traced(self) -> tuple[Graph, list[Use]]:
        graph = Graph(jax.make_jaxpr(self.run)(*self.arrays), opaque=frozenset())
        own = enumerate(graph.inputs[: self.count])
        tracks = {v: Track.whole(i, v.shape) for i, v in own if math.prod(v.shape)}
        return graph, list(_follow(graph, tracks))

    def stock_uses(self) -> dict[int, list[Use]]:
        """By parameter, in the model as it was written."""
        # Inside another swap's trace, a swapped model runs its stock code.
        with tracing_for(Swap(parse("none"))):
            _, uses = self._traced()
        found = collections.defaultdict(list)
        for use in uses:
            found[use.track.parameter].append(use)
        return found

    def casts(self) -> dict[int, list[KernelCast]]:
        """By parameter."""
        seen: list[tuple[WeightPath, Cast, bool]] = []

        def observe(record: CastRecord) -> None:
            if record.operand == "grad":
                raise UsageError(
                    "te.export was given a function that takes a gradient. Give it the model, or "
                    "the function that is differentiated."
                )
            if record.operand == "kernel":
                # The callback never runs. It keeps the matrix in the program, under its number.
                with jax.named_scope(f"{_MARK}{len(seen)}"):
                    jax.debug.callback(lambda _: None, record.values)
                seen.append((record.weight, record.rule, record.transposed))

        with observer(observe):
            graph, uses = self._traced()
        nodes, tracks = list(graph.all_nodes()), {use.node: use.track for use in uses}
        reads = {n.params["site"].weight for n in nodes if n.name == read_scale_p.name}
        found = collections.defaultdict(list)
        for node in (node for node in nodes if node.name == "debug_callback"):
            for scope in (scope for scope in node.scopes if scope.startswith(_MARK)):
                weight, rule, transposed = seen[int(scope.removeprefix(_MARK))]
                if rule.history and weight not in reads:
                    raise UsageError(
                        "te.export cannot see the scales inside te.with_scales. Give it the model "
                        "itself, and the state as scales=."
                    )
                if not (track := tracks.get(node)):
                    raise UsageError(
                        f"The layer {weight.path!r} quantizes a matrix that is no part of `params` "
                        "as it is stored: it is computed, closed over, or split by a shard_map. "
                        "Compute it first and put it in `params`, or export the model without "
                        "the shard_map."
                    )
                found[track.parameter].append(KernelCast(weight, rule, transposed, track))
        return found
