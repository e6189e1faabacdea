"""Reads attention masks without computing them, to tell causal ones from the rest."""

import dataclasses
import math

import jax
import numpy as np

from te_plugin.rewrite import constants, layouts, views
from te_plugin.rewrite.graph import Node
from te_plugin.rewrite.layouts import Layout, NoLayoutError
from te_plugin.rewrite.views import View

_MAX_DEPTH = 24
# Indices and their differences are exact in these.
_COUNTING = (np.int32, np.int64)


@dataclasses.dataclass(frozen=True)
class Band:
    """True where `low` <= the index along `ahead` minus that along `behind` <= `high`."""

    ahead: Layout
    behind: Layout
    low: float = -math.inf
    high: float = math.inf

    def facing(self, behind: Layout) -> "Band":
        return (
            self if self.behind == behind else Band(self.behind, self.ahead, -self.high, -self.low)
        )


@dataclasses.dataclass(frozen=True)
class MaskArray:
    """A boolean array that is only known when the program runs."""

    array: View
    negated: bool = False


Condition = tuple[Band | MaskArray, ...]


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
            case (MaskArray(array, negated),):
                return (MaskArray(array, not negated),)
            case (Band(ahead, behind, low, math.inf),):
                return (Band(ahead, behind, high=low - 1),)
            case (Band(ahead, behind, low, high),) if low == -math.inf:
                return (Band(ahead, behind, low=high + 1),)
        return None


@dataclasses.dataclass(frozen=True)
class _Index:
    """A sum of indices along logical axes, each with a factor, plus an offset."""

    factors: dict[Layout, float]
    offset: float = 0.0

    def plus(self, other: "_Index", sign: float) -> "_Index":
        labels = self.factors.keys() | other.factors.keys()
        summed = {k: self.factors.get(k, 0) + sign * other.factors.get(k, 0) for k in labels}
        return _Index({k: v for k, v in summed.items() if v}, self.offset + sign * other.offset)


_Found = TwoValued | _Index | None


def _number(value: float) -> TwoValued:
    return TwoValued((), value, value)


def _as_index(found: _Found) -> _Index | None:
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


def _known(array: View) -> _Found:
    """A constant that the model closes over, such as the result of np.arange or np.tril."""
    dims, dtype = [dim for dim in array.dims if dim], array.value.dtype
    traced = isinstance(array.value.constant, jax.core.Tracer)
    if len(dims) not in (1, 2) or traced or not constants.is_real(dtype):
        return None
    known = np.squeeze(np.asarray(array.value.constant))
    if known.ndim == 1:
        counts = dtype in _COUNTING and np.array_equal(known, np.arange(known.size))
        return _Index({dims[0]: 1}) if counts else None
    inside, outside = known[0, 0], known[0, -1]
    if not np.array_equal(known, np.where(np.tri(*known.shape) > 0, inside, outside)):
        return None
    return TwoValued((Band(dims[0], dims[1], low=0),), float(inside), float(outside))


def _on_indices(node: Node, operands: list[_Found]) -> _Found:
    if node.name == "convert_element_type" and node.outputs[0].dtype in _COUNTING:
        return operands[0]
    indices = list(map(_as_index, operands))
    if len(indices) != 2 or not indices[0] or not indices[1]:
        return None
    if node.name in ("add", "sub"):
        return indices[0].plus(indices[1], 1 if node.name == "add" else -1)
    comparison = node.name in ("ge", "gt", "le", "lt")
    return _compare(node.name, indices[0].plus(indices[1], -1)) if comparison else None


def _elementwise(node: Node, found: list[_Found]) -> _Found:
    if any(isinstance(operand, _Index) for operand in found):
        return _on_indices(node, found)
    operands = [operand for operand in found if isinstance(operand, TwoValued)]
    if len(operands) < len(found):
        return None
    if node.name == "and" and node.outputs[0].dtype == bool:
        left, right = (operand.where(True) for operand in operands)
        return None if left is None or right is None else TwoValued(left + right, 1, 0)
    conditions = {operand.condition for operand in operands if operand.condition}
    inside = constants.folded(node.eqn, [operand.inside for operand in operands])
    outside = constants.folded(node.eqn, [operand.outside for operand in operands])
    if len(conditions) > 1 or inside is None or outside is None:
        return None
    return TwoValued(conditions.pop() if conditions else (), inside, outside)


def _if_static(found: _Found) -> _Found:
    """For what was read from another graph, or a larger array, whose own arrays are of no use."""
    return None if any(isinstance(c, MaskArray) for c in getattr(found, "condition", ())) else found


def _in_corner(array: View, node: Node, depth: int) -> _Found:
    """A slice from the start of a larger array, as of a causal mask for the longest length."""
    whole = node.inputs[0]
    if any(node.params["start_indices"]) or any(s != 1 for s in node.params["strides"] or ()):
        return None
    own = View(whole, layouts.numbered(whole.shape))
    found, ours = _if_static(_read(own, depth)), dict(zip(own.dims, array.dims, strict=True))
    if isinstance(found, _Index):
        axes = [ours.get(dim) for dim in found.factors]
        return (
            _Index({ours[d]: f for d, f in found.factors.items()}, found.offset)
            if all(axes)
            else None
        )
    if found is None:
        return None
    bands = [band for band in found.condition if isinstance(band, Band)]
    if not all(ours.get(band.ahead) and ours.get(band.behind) for band in bands):
        return None
    moved = tuple(Band(ours[b.ahead], ours[b.behind], b.low, b.high) for b in bands)
    return dataclasses.replace(found, condition=moved)


def _read(array: View, depth: int) -> _Found:
    value, node = array.value, array.value.producer
    if value.number is not None:
        return _number(value.number)
    if value.outer is not None:
        return _if_static(_read(View(value.outer, array.layout), depth))
    if node is None:
        return None if value.constant is None else _known(array)
    if depth == 0:
        return None
    if node.name == "iota":
        dim = array.dims[node.params["dimension"]]
        return (_Index({dim: 1}) if value.dtype in _COUNTING else None) if dim else _number(0)
    if node.name == "slice":
        return _in_corner(array, node, depth - 1)
    if node.name not in views.ELEMENTWISE and (earlier := array.back()):
        return _read_or_keep(earlier, depth - 1)
    if not constants.is_scalar_op(node.name):
        return None
    return _elementwise(node, [_read_or_keep(v, depth - 1) for v in array.operands()])


def _read_or_keep(array: View, depth: int) -> _Found:
    try:
        found = _read(array, depth)
    except NoLayoutError:
        found = None
    if found is None and array.value.dtype == bool:
        return TwoValued((MaskArray(array),), 1, 0)
    return found


def two_valued(array: View) -> TwoValued | None:
    """What `array` holds, if that is at most two numbers. A boolean array always does."""
    found = _read_or_keep(array, _MAX_DEPTH)
    return found if isinstance(found, TwoValued) else None
