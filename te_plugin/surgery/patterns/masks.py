"""Reads attention masks without computing them, to tell causal ones from the rest."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from te_plugin.surgery.graph import Node, Origin, Value
from te_plugin.surgery.patterns import axes, numeric
from te_plugin.surgery.patterns.axes import Labelled


@dataclasses.dataclass(frozen=True)
class Band:
    """True where `low` <= the index along `ahead` minus that along `behind` <= `high`."""

    ahead: int
    behind: int
    low: float = -math.inf
    high: float = math.inf

    def facing(self, behind: int) -> "Band":
        return (
            self if self.behind == behind else Band(self.behind, self.ahead, -self.high, -self.low)
        )


@dataclasses.dataclass(frozen=True)
class Given:
    """A boolean array that is only known when the program runs."""

    array: Labelled
    negated: bool = False


Condition = tuple[Band | Given, ...]


@dataclasses.dataclass(frozen=True)
class TwoValued:
    """`inside` where all of `condition` holds, and `outside` elsewhere."""

    condition: Condition
    inside: float
    outside: float

    def where(self, wanted: bool) -> Condition | None:
        """The condition under which its truth is `wanted`, if that is a conjunction."""
        if bool(self.inside) == bool(self.outside):
            return () if bool(self.inside) == wanted else None
        if bool(self.inside) == wanted:
            return self.condition
        match self.condition:
            case (Given(array, negated),):
                return (Given(array, not negated),)
            case (Band(ahead, behind, low, math.inf),):
                return (Band(ahead, behind, high=low - 1),)
            case (Band(ahead, behind, low, high),) if low == -math.inf:
                return (Band(ahead, behind, low=high + 1),)
        return None


@dataclasses.dataclass(frozen=True)
class _Index:
    """A sum of indices along labelled axes, each with a factor, plus an offset."""

    factors: dict[int, float]
    offset: float = 0.0

    def plus(self, other: "_Index", sign: float) -> "_Index":
        labels = self.factors.keys() | other.factors.keys()
        summed = {k: self.factors.get(k, 0) + sign * other.factors.get(k, 0) for k in labels}
        return _Index({k: v for k, v in summed.items() if v}, self.offset + sign * other.offset)


def _number(value: float) -> TwoValued:
    return TwoValued((), value, value)


def _as_index(found: Any) -> _Index | None:
    if isinstance(found, TwoValued) and not found.condition:
        return _Index({}, found.inside)
    return found if isinstance(found, _Index) else None


def _compare(name: str, difference: _Index) -> TwoValued | None:
    by_factor = {factor: label for label, factor in difference.factors.items()}
    if len(difference.factors) != 2 or by_factor.keys() != {1, -1} or difference.offset % 1:
        return None
    edge = -difference.offset + {"gt": 1, "lt": -1}.get(name, 0)
    bound = {"low": edge} if name in ("ge", "gt") else {"high": edge}
    return TwoValued((Band(by_factor[1], by_factor[-1], **bound),), 1, 0)


def _known(array: Labelled) -> TwoValued | _Index | None:
    """A constant that the model closes over, such as the result of np.arange or np.tril."""
    labels, dtype = axes.present(array.labels), array.value.dtype
    traced = isinstance(array.value.constant, jax.core.Tracer)
    if len(labels) not in (1, 2) or traced or not isinstance(dtype, np.dtype) or dtype.kind == "c":
        return None
    known = np.squeeze(np.asarray(array.value.constant))
    if known.ndim == 1:
        counts = _counts(dtype) and np.array_equal(known, np.arange(known.size))
        return _Index({labels[0]: 1}) if counts else None
    inside, outside = known[0, 0], known[0, -1]
    if not np.array_equal(known, np.where(np.tri(*known.shape) > 0, inside, outside)):
        return None
    return TwoValued((Band(labels[0], labels[1], low=0),), float(inside), float(outside))


def _counts(dtype: Any) -> bool:
    """Whether indices and their differences are exact in this type."""
    return dtype in (np.int32, np.int64)


def _elementwise(node: Node, operands: list[Any]) -> Any:
    indices = list(map(_as_index, operands))
    if any(isinstance(operand, _Index) for operand in operands):
        if node.name == "convert_element_type" and _counts(node.outputs[0].dtype):
            return operands[0]
        if len(indices) != 2 or not indices[0] or not indices[1]:
            return None
        if node.name in ("add", "sub"):
            return indices[0].plus(indices[1], 1 if node.name == "add" else -1)
        comparison = node.name in ("ge", "gt", "le", "lt")
        return _compare(node.name, indices[0].plus(indices[1], -1)) if comparison else None
    if not all(isinstance(operand, TwoValued) for operand in operands):
        return None
    if node.name == "and" and node.outputs[0].dtype == bool:
        left, right = (operand.where(True) for operand in operands)
        return None if left is None or right is None else TwoValued(left + right, 1, 0)
    conditions = {operand.condition for operand in operands if operand.condition}
    if len(conditions) > 1:
        return None
    sides = ([getattr(operand, side) for operand in operands] for side in ("inside", "outside"))
    inside, outside = (numeric.scalar(node, numbers) for numbers in sides)
    if math.isnan(inside) or math.isnan(outside):
        return None
    return TwoValued(conditions.pop() if conditions else (), inside, outside)


def _if_static(found: Any) -> Any:
    """For what was read from another graph, or a larger array, whose own arrays are of no use."""
    return None if any(isinstance(c, Given) for c in getattr(found, "condition", ())) else found


def _read(array: Labelled, depth: int) -> Any:
    value, node = array.value, array.value.producer
    if value.outer is not None:
        return _if_static(_read(Labelled(value.outer, array.labels), depth))
    if node is None:
        if value.origin == Origin.LITERALS:
            return _number(float(value.constant))
        return None if value.constant is None else _known(array)
    if depth == 0 or node.replacement:
        return None
    if node.name == "iota":
        label = array.labels[node.params["dimension"]]
        return _number(0) if label is None else _Index({label: 1}) if _counts(value.dtype) else None
    if (labels := axes.before(node, array.labels)) is not None:
        return _read_or_give(Labelled(node.inputs[0], labels), depth - 1)
    if (
        node.name == "slice"
        and not any(node.params["start_indices"])
        and not node.params["strides"]
    ):
        whole = node.inputs[0]
        same_axes = axes.numbered(whole.shape) == axes.numbered(value.shape)
        return _if_static(_read(Labelled(whole, array.labels), depth - 1)) if same_axes else None
    if node.name not in numeric.SCALAR_OPS:
        return None
    return _elementwise(node, [_read_or_give(array.operand(v), depth - 1) for v in node.inputs])


def _read_or_give(array: Labelled, depth: int) -> Any:
    found = _read(array, depth)
    if found is None and array.value.dtype == bool:
        return TwoValued((Given(array),), 1, 0)
    return found


def two_valued(array: Labelled) -> TwoValued | None:
    """What `array` holds, if that is at most two numbers. A boolean array always does."""
    found = _read_or_give(array, depth=16)
    return found if isinstance(found, TwoValued) else None


def constant(value: Value) -> float | None:
    """The one number that fills `value`, if it is known."""
    found = two_valued(Labelled(value, axes.numbered(value.shape)))
    return found.inside if found and not found.condition else None
