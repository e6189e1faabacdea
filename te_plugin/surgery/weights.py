"""Names parameters by their paths, and follows them through a graph."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from te_plugin.kernels.ffi import FLOATS
from te_plugin.ops.delayed import Place
from te_plugin.surgery import control_flow
from te_plugin.surgery.graph import Graph, Node, Origin, Steps, Value

_STANDARD_LEAVES = ("kernel", "weight", "w", "scale")

# One operand and one result, with the same elements.
REARRANGING = frozenset(
    {"reshape", "squeeze", "transpose", "copy", "name", "stop_gradient", "pvary"}
    | {"sharding_constraint", "reshard", "broadcast_in_dim", "convert_element_type"}
)
_SELECTING = frozenset({"slice", "dynamic_slice", "split", "unstack", "all_gather", "device_put"})


def key_names(keys: Sequence[Any]) -> tuple[str, ...]:
    """A pytree path as plain names."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def layer_paths(parameters: Sequence[tuple[str, ...]]) -> list[str]:
    """Each parameter's path, without a standard leaf name unless two would then share a path."""
    short = [keys[:-1] if keys and keys[-1] in _STANDARD_LEAVES else keys for keys in parameters]
    counts = collections.Counter(short)
    return [
        "/".join(brief if counts[brief] == 1 else keys)
        for brief, keys in zip(short, parameters, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Weight:
    """`scans` are those that slice it. `altered_by` is the first op that changed its values."""

    path: str
    scans: tuple[Node, ...] = ()
    altered_by: str | None = None

    def place(self, name: str | None, owner: Hashable) -> Place:
        return Place(name, self.path, tuple(scan.params["length"] for scan in self.scans), owner)

    def layer(self, steps: Steps) -> Any:
        """Its index in the flattened stack, if it is scanned."""
        index = None
        for scan in self.scans:
            index = steps[scan] if index is None else index * scan.params["length"] + steps[scan]
        return index


def is_view(node: Node) -> bool:
    """Whether the results hold elements of the first operand, and only those."""
    if node.name == "convert_element_type":
        return node.inputs[0].dtype in FLOATS and node.outputs[0].dtype in FLOATS
    if node.name == "broadcast_in_dim":
        return math.prod(node.inputs[0].shape) == math.prod(node.outputs[0].shape)
    return node.name in REARRANGING or node.name in _SELECTING


def is_cast(node: Node) -> bool:
    return node.name == "convert_element_type" and is_view(node)


class Weights:
    """Which values of a graph and its bodies are weights. It also sets each value's origin."""

    def __init__(self, graph: Graph, paths: Sequence[str | None]) -> None:
        self._tags: dict[Value, Weight] = {}
        self.lookup_tables: set[str] = set()
        for value, path in zip(graph.inputs, paths, strict=True):
            if path is not None:
                self._tags[value], value.origin = Weight(path), Origin.PARAMETERS
        self._follow(graph)

    def get(self, value: Value) -> Weight | None:
        return self._tags.get(value)

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            origin = max((value.origin for value in node.inputs), default=Origin.LITERALS)
            for output in node.outputs:
                output.origin = Origin.DATA if node.has_effects else origin
            if node.bodies:
                self._enter(node)
            # What goes into te.ops has its recipe already.
            elif not node.name.startswith("te_"):
                self._pass_on(node)

    def _enter(self, node: Node) -> None:
        for graph, body in zip(node.bodies, control_flow.bodies(node.eqn), strict=True):
            for inner, operand in zip(graph.inputs, body.operands, strict=True):
                if operand is None:
                    continue
                outer = node.inputs[operand]
                inner.outer = outer if inner.shape == outer.shape else None
                # A literal is not known by its value inside the body.
                inner.origin = max(outer.origin, Origin.PARAMETERS)
                if weight := self.get(outer):
                    sliced = node.name == "scan" and inner.shape != outer.shape
                    scans = (*weight.scans, node) if sliced else weight.scans
                    self._tags[inner] = dataclasses.replace(weight, scans=scans)
            self._follow(graph)
        if node.name in ("cond", "while"):
            return
        custom = node.name in control_flow.CUSTOM_DERIVATIVES
        for outer, inner in zip(node.outputs, node.bodies[0].sink.inputs, strict=True):
            weight = self.get(inner)
            if weight and node.name == "scan":
                # NNX scans stack their weights again on the way out.
                restacked = weight.scans[-1:] == (node,) and outer.shape != inner.shape
                weight = dataclasses.replace(weight, scans=weight.scans[:-1]) if restacked else None
            if weight:
                outer.origin = inner.origin
                self._tags[outer] = self._altered(weight, node) if custom else weight

    @staticmethod
    def _altered(weight: Weight, node: Node) -> Weight:
        return dataclasses.replace(weight, altered_by=weight.altered_by or node.name)

    def _pass_on(self, node: Node) -> None:
        first = self.get(node.inputs[0]) if node.inputs else None
        if first and is_view(node):
            outputs: Any = node.outputs if node.name != "device_put" else node.outputs[:1]
            self._tags.update(dict.fromkeys(outputs, first))
            return
        if first and node.name == "gather":
            self.lookup_tables.add(first.path)
        for value in node.inputs:
            if not (weight := self.get(value)) or len(value.shape) < 2:
                continue
            for output in node.outputs:
                masked = output.shape == value.shape and node.name in ("mul", "select_n")
                if output.origin < Origin.DATA or masked:
                    self._tags.setdefault(output, self._altered(weight, node))
