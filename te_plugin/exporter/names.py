"""What each parameter is cut into, and the names that PyTorch would give the parts."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from te_plugin.exporter.tracks import Offsets, Track
from te_plugin.exporter.uses import KernelCast, Use
from te_plugin.ir import views
from te_plugin.ir.weights import STANDARD_LEAVES

Keys = tuple[str, ...]
Index = tuple[int, ...]


class Axes(NamedTuple):
    """A parameter has a tensor for each index of its `stack`. A projection's is [rows, columns]."""

    stack: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()


@dataclasses.dataclass(eq=False)
class Parameter:
    """`places` says after how many of the keys each index of the stack goes, in a name."""

    keys: Keys
    array: Array
    axes: Axes = Axes()
    is_table: bool = False
    places: tuple[int, ...] = ()

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in axes)

    @property
    def stack(self) -> tuple[int, ...]:
        return self.sizes(self.axes.stack)

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.sizes(self.axes.rows)), math.prod(self.sizes(self.axes.columns))

    @property
    def is_projection(self) -> bool:
        return bool(self.axes.columns) and not self.is_table

    @property
    def stem(self) -> Keys:
        """The keys of the module that holds it. A matrix with a name of its own is a module."""
        own = self.is_projection and not self._has_a_standard_name
        return self.keys if own else self.keys[:-1]

    @property
    def _has_a_standard_name(self) -> bool:
        return not self.keys or self.keys[-1] in (*STANDARD_LEAVES, "embedding")

    def indices(self) -> Iterator[Index]:
        return itertools.product(*map(range, self.stack))

    def name(self, index: Index) -> str:
        is_weight = self.is_projection or self._has_a_standard_name
        parts = [*self.stem, "weight" if is_weight else self.keys[-1]]
        for place, i in reversed(list(zip(self.places, index, strict=True))):
            parts.insert(place, str(i))
        return ".".join(parts)


def _matrix_axes(track: Track, shape: Sequence[int], *terms: Sequence[Offsets]) -> Axes | None:
    """The terms are those of the experts, the features and the depth."""
    picks = [pick.offsets for pick in track.picks]
    picked, experts, rows, columns = (track.axes_along(t, (*shape,)) for t in (picks, *terms))
    stack = [axis for axis in picked if axis not in (*experts, *rows, *columns)] + experts
    named = [*stack, *rows, *columns]
    if len(set(named)) < len(named) or not columns or len(shape) - len(stack) < 2:
        return None
    return Axes(tuple(stack), tuple(sorted(rows)), tuple(sorted(columns)))


def terms_of(cast: KernelCast) -> tuple[Offsets, Offsets, Offsets]:
    """Those of the experts, the features and the depth."""
    *experts, first, second = cast.track.dims
    rows, columns = (first, second) if cast.transposed else (second, first)
    return experts[0] if experts else np.zeros(1, np.int64), rows, columns


def _axes_in(use: Use, shape: Sequence[int]) -> Axes | None:
    node, dims = use.node, use.track.dims
    if node.name == "ragged_dot_general":
        numbers = node.params["ragged_dot_dimension_numbers"]
        depth, experts = numbers.dot_dimension_numbers[0][1], numbers.rhs_group_dimensions
    else:
        depth, experts = (each[use.place] for each in node.params["dimension_numbers"])
    features = [d for d in range(len(dims)) if d not in (*depth, *experts)]
    terms = ([dims[d] for d in each] for each in (experts, features, depth))
    return _matrix_axes(use.track, shape, *terms)


def _is_a_matmul(use: Use) -> bool:
    ragged = use.node.name == "ragged_dot_general" and use.place == 1
    return use.alone and (ragged or views.contracts(use.node))


def _axes_of(parameter: Parameter, uses: Sequence[Use], casts: Sequence[KernelCast]) -> Axes | None:
    """If it is a projection's weight, and all its matmuls read it alike."""
    shape = parameter.array.shape
    found = {_axes_in(use, shape) for use in uses if _is_a_matmul(use)}
    # Only its cast shows how a library's kernel reads a weight.
    found = found or {_matrix_axes(c.track, shape, *([t] for t in terms_of(c))) for c in casts}
    return found.pop() if len(found) == 1 else None


def _picked_axes(uses: Sequence[Use], shape: Sequence[int], scans_only: bool) -> tuple[int, ...]:
    """The axes of which every use takes one index."""

    def of(track: Track) -> list[int]:
        picks = [pick.offsets for pick in track.picks if pick.by_a_scan or not scans_only]
        kept = track.axes_along(track.dims, (*shape,))
        return [axis for axis in track.axes_along(picks, (*shape,)) if axis not in kept]

    first, *others = [of(use.track) for use in uses] or [[]]
    return tuple(axis for axis in first if all(axis in other for other in others))


def _bias_axes(bias: Parameter, weight: Parameter) -> Axes:
    """It is stacked as its weight is, and flat."""
    free = [axis for axis in range(bias.array.ndim) if axis not in bias.axes.stack]
    more = max(len(weight.stack) - len(bias.stack), 0)
    axes = Axes((*bias.axes.stack, *free[:more]), tuple(free[more:]))
    fits = (bias.sizes(axes.stack), math.prod(bias.sizes(axes.rows)))
    return axes if fits == (weight.stack, weight.matrix[0]) else bias.axes


def _place_indices(parameters: Sequence[Parameter]) -> None:
    """An index goes after the first key under which all parameters are stacked alike."""
    stacks: dict[Keys, set[tuple[int, ...]]] = {}
    for each in parameters:
        for count in range(len(each.keys) + 1):
            stacks.setdefault(each.keys[:count], set()).add(each.stack)
    # Layers that are the whole model may have a key in common, or none.
    first = int(len({each.keys[:1] for each in parameters}) == 1)
    for each in parameters:
        last = len(each.stem)
        place, places = min(first, last), []
        for depth in range(1, len(each.stack) + 1):
            while place < last and any(
                other[:depth] != each.stack[:depth] for other in stacks[each.keys[:place]]
            ):
                place += 1
            places.append(place)
        each.places = tuple(places)


def lay_out(
    parameters: Sequence[Parameter],
    uses: Mapping[int, Sequence[Use]],
    casts: Mapping[int, Sequence[KernelCast]],
) -> None:
    """Fills in the parameters' fields, from how the model reads them."""
    for number, each in enumerate(parameters):
        own, quantized = uses.get(number, ()), casts.get(number, ())
        looked_up = any(use.node.name == "gather" and use.place == 0 for use in own)
        each.is_table = looked_up or each.keys[-1:] == ("embedding",)
        if quantized or not each.is_table:
            each.axes = _axes_of(each, own, quantized) or Axes()
    weights = {each.stem: each for each in parameters if each.axes.columns}
    stacks = {each.stack[:n] for each in weights.values() for n in range(len(each.stack) + 1)}
    for number, each in enumerate(parameters):
        if each.axes.columns:
            continue
        # Without a scan, rows that are read apart are layers only if matrices are stacked so too.
        own, shape = uses.get(number, ()), each.array.shape
        picked = _picked_axes(own, shape, scans_only=False)
        each.axes = Axes(picked if each.sizes(picked) in stacks else _picked_axes(own, shape, True))
        if each.keys[-1:] == ("bias",) and each.stem in weights:
            each.axes = _bias_axes(each, weights[each.stem])
    _place_indices(parameters)
