"""Follows attention's weights from the softmax to their matmul with the values."""

import dataclasses
import math
from typing import NamedTuple

from te_plugin.ir import layouts
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout
from te_plugin.ir.views import View
from te_plugin.layers.attention.conditions import Condition
from te_plugin.layers.attention.masks import MaskReader, two_valued
from te_plugin.ops.attention.written import SoftmaxForm

# A weight times this is finite in float16.
_MAX_FACTOR = 2**15


class ZeroStep(NamedTuple):
    """A Zeroing, with a condition where that has a mask."""

    kept: Condition | None
    selects: bool
    early: bool = False


@dataclasses.dataclass
class Weighting:
    """How scores become weights, in the terms of `Written`, and what multiplies those.

    That is a number, and arrays with a number for each row.
    """

    sinks: View | float | None = None
    limit: Condition | None = None
    form: SoftmaxForm = dataclasses.field(default_factory=SoftmaxForm)
    zeroings: list[ZeroStep] = dataclasses.field(default_factory=list)
    clears_nan: bool = False
    factor: float = 1.0
    row_factors: list[View] = dataclasses.field(default_factory=list)


class Kept(NamedTuple):
    """An op multiplies an array by `factor` where `condition` holds, and zeroes the rest."""

    condition: Condition
    selects: bool
    factor: float = 1.0


def kept_by(user: Node, array: View, reader: MaskReader) -> Kept | None:
    """What `user` leaves of `array`, if it applies a mask to it, as dropout does."""
    same_size = len(user.outputs) == 1 and user.outputs[0].size == array.value.size
    if not same_size or user.name not in ("dot_general", "mul", "select_n"):
        return None
    side = user.inputs.index(array.value)
    mask, *others = (v for i, v in enumerate(array.result_of(user).operands()) if i != side)
    if not (two := two_valued(reader.read(mask))):
        return None
    if user.name == "select_n":
        zeroes = len(others) == 1 and others[0].value.number == 0
        return Kept(kept, True) if zeroes and (kept := two.where(side == 2)) is not None else None
    factor, kept = two.inside or two.outside, two.where(True)
    alike = two.inside == two.outside or not (two.inside and two.outside)
    return (
        Kept(kept, False, factor) if kept is not None and alike and math.isfinite(factor) else None
    )


class _Test(NamedTuple):
    """What a test of `operand` gives for a NaN, and for any weight that is not one."""

    operand: Value
    for_nan: bool
    otherwise: bool


def nan_test(node: Node | None) -> _Test | None:
    """A weight is a number from 0 to 1, or NaN. `isnan` and `nan_to_num` tell no more than that."""
    if node is None:
        return None
    if node.name == "is_finite":
        return _Test(node.inputs[0], False, True)
    if node.name not in ("eq", "ne"):
        return None
    (a, b), differs = node.inputs, node.name == "ne"
    if a is b:
        return _Test(a, differs, not differs)
    return _Test(a, differs, differs) if math.isinf(b.number or 0) else None


def _guard(user: Node, trail: list[View], members: set[Node]) -> bool | None:
    """If `user` selects the weights by a test of theirs, whether it turns NaN into zero."""
    weights, negated = trail[-1], False
    if (
        user.name != "select_n"
        or len(user.inputs) != 3
        or user.outputs[0].shape != weights.value.shape
    ):
        return None
    nodes = [user.inputs[0].producer]
    while nodes[-1] and nodes[-1].name == "not":
        nodes, negated = [*nodes, nodes[-1].inputs[0].producer], not negated
    test, side = nan_test(nodes[-1]), user.inputs.index(weights.value)
    if not test or test.operand.shape != weights.value.shape:
        return None
    if View(test.operand, weights.layout) not in trail or 1 + (test.otherwise != negated) != side:
        return None
    if (clears := test.for_nan != test.otherwise) and user.inputs[3 - side].number != 0:
        return None
    members.update(filter(None, nodes))
    return clears


def after_weights(
    found: Weighting,
    trail: list[View],
    user: Node,
    keys: Layout,
    members: set[Node],
    reader: MaskReader,
) -> View | None:
    """Records what `user` does to the weights, which end the trail, and returns its result."""
    weights = trail[-1]
    if later := weights.ahead(user):
        found.factor /= later.factor
        return dataclasses.replace(later, factor=1.0)
    # A select would clear the NaN that a row's factor of infinity makes.
    if user.name == "select_n" and (found.row_factors or abs(found.factor) > _MAX_FACTOR):
        return None
    if (clears := _guard(user, trail, members)) is not None:
        found.clears_nan |= clears
        return weights.result_of(user)
    if kept := kept_by(user, weights, reader):
        if kept.condition:
            found.zeroings.append(ZeroStep(kept.condition, kept.selects))
        found.factor *= kept.factor
        return weights.result_of(user)
    if user.name not in ("dot_general", "mul") or user.outputs[0].size != weights.value.size:
        return None
    result = weights.result_of(user)
    factor = result.operands()[1 - user.inputs.index(weights.value)].compact()
    if layouts.without(keys, factor.layout) != keys:
        return None
    found.row_factors.append(factor)
    return result
