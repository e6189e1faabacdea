"""The least and the greatest number that an array of integers can hold."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from te_plugin.rewrite import views
from te_plugin.rewrite.graph import Node, Value

_MAX_DEPTH = 32
# Each element of the result is one of the first operand's.
_PICKING = frozenset(
    {"convert_element_type", "cummax", "cummin", "dynamic_slice", "reduce_max", "reduce_min"}
    | {"rev", "slice", "split", "stop_gradient", "unstack"}
)


class Interval(NamedTuple):
    low: int
    high: int

    @classmethod
    def around(cls, *numbers: int) -> "Interval":
        return cls(min(numbers), max(numbers))

    @classmethod
    def of_type(cls, dtype: np.dtype) -> "Interval":
        if dtype.kind == "b":
            return cls(0, 1)
        return cls(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def times(self, *factors: int) -> "Interval":
        return Interval.around(*(end * factor for end in self for factor in factors))


INT32 = Interval.of_type(np.dtype(np.int32))


def is_integer(value: Value) -> bool:
    return isinstance(value.dtype, np.dtype) and value.dtype.kind in "iu"


def _unwrapped(node: Node, operands: list[Interval]) -> Interval | None:
    """That of the node's result, if it had bits enough."""
    a, b = operands[0], operands[-1]
    match node.name:
        case "add" | "sub":
            return a.plus(b if node.name == "add" else b.times(-1))
        case "mul":
            return a.times(*b)
        case "neg":
            return a.times(-1)
        case "abs":
            return Interval(0, a.magnitude)
        case "max" | "min":
            return Interval(*map(max if node.name == "max" else min, a, b))
        case "clamp" | "concatenate" | "pad" | "select_n":
            cases = operands[node.name == "select_n" :]
            return Interval.around(*(end for case in cases for end in case))
        case "div" if b.low > 0:
            return a.times(0, 1)
        case "rem" if b.low > 0:
            return Interval(0 if a.low >= 0 else -b.high, b.high)
        case "cumsum" | "reduce_sum":
            axes = [node.params["axis"]] if node.name == "cumsum" else node.params["axes"]
            return a.times(0, math.prod(node.inputs[0].shape[axis] for axis in axes))
    return a if node.name in _PICKING else None


def interval_of(array: Value) -> Interval:
    @functools.cache
    def of(value: Value, depth: int) -> Interval:
        whole = Interval.of_type(value.dtype)
        found = derived(value, depth) if depth and isinstance(value.size, int) else None
        return found if found and found.within(whole) else whole

    def derived(value: Value, depth: int) -> Interval | None:
        node, constant = value.producer, value.constant
        if value.outer is not None:
            return of(value.outer, depth - 1)
        if node is None:
            if constant is None or isinstance(constant, jax.core.Tracer) or not value.size:
                return None
            return Interval(int((known := np.asarray(constant)).min()), int(known.max()))
        if node.name == "iota":
            return Interval(0, value.shape[node.params["dimension"]])
        if step := views.step_of(node):
            return of(step.operand, depth - 1)
        readable = (
            (is_integer(v) or v.dtype == bool) and isinstance(v.size, int) and v.size
            for v in node.inputs
        )
        # A number that is cast to bool is not kept.
        if value.dtype == bool or not node.inputs or not all(readable):
            return None
        return _unwrapped(node, [of(each, depth - 1) for each in node.inputs])

    return of(array, _MAX_DEPTH)
