"""Follows attention's weights from the softmax to their matmul with the values."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from te_plugin.ir import layouts
from te_plugin.ir.graph import Node
from te_plugin.ir.layouts import Layout
from te_plugin.ir.views import View
from te_plugin.layers.attention.conditions import Condition
from te_plugin.layers.attention.masks import MaskReader, two_valued
from te_plugin.layers.attention.walks import result_of
from te_plugin.ops.attention.written import SoftmaxForm
from te_plugin.quant.sources import FLOATS
from te_plugin.symbolic.expressions import Expr, number, symbol
from te_plugin.symbolic.ranges import Range
from te_plugin.symbolic.simplify import substituted

# A weight times this is finite in float16.
_MAX_FACTOR = 2**15
_FINITE = Range(-sys.float_info.max, sys.float_info.max)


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


def bare(expr: Expr) -> Expr:
    """Before any casts from one float to another."""
    while expr.op == "convert_element_type" and {expr.dtype, expr.args[0].dtype} <= set(FLOATS):
        (expr,) = expr.args
    return expr


def _given(view: View, reader: MaskReader) -> Expr:
    reader.given[view] = symbol(view, view.value.dtype, view.layout)
    return reader.given[view]


def kept_by(user: Node, array: View, reader: MaskReader) -> Kept | None:
    """What `user` leaves of `array`, if it applies a mask to it, as dropout does."""
    own, result = _given(array, reader), result_of(array, user)
    if not result or (expr := reader.read(result)).op not in ("mul", "select_n"):
        return Kept((), False) if result and bare(expr) is own else None
    mask, *others = [arg for arg in expr.args if bare(arg) is not own] or [own]
    if any(leaf.op == "symbol" for leaf in mask.leaves) or not (two := two_valued(mask)):
        return None
    if expr.op == "select_n":
        zeroes = len(expr.args) == 3 and [each.number for each in others] == [0]
        kept = two.where(expr.args[2] is own) if zeroes else None
        return None if kept is None else Kept(kept, True)
    factor, kept = two.inside or two.outside, two.where(True)
    alike = two.inside == two.outside or not (two.inside and two.outside)
    usable = kept is not None and alike and not others and math.isfinite(factor)
    return Kept(kept or (), False, factor) if usable else None


def _guard(result: View, trail: Sequence[View], reader: MaskReader) -> bool | None:
    """If it leaves every finite weight as it is, whether it turns NaN into zero.

    It may test the weights as they were earlier on their trail.
    """
    *_, own = weights = [_given(each, reader) for each in trail]
    if (expr := reader.read(result)).op != "select_n" or len(expr.args) != 3:
        return None
    test, *cases = expr.args
    usual = substituted(test, {w: symbol(w, w.dtype, known=_FINITE) for w in weights}).number
    for_nan = substituted(test, {w: number(math.nan, w.dtype) for w in weights}).number
    if usual is None or for_nan is None or cases[int(usual)] is not own:
        return None
    return None if usual != for_nan and cases[int(for_nan)].number != 0 else usual != for_nan


def after_weights(
    found: Weighting, trail: Sequence[View], user: Node, keys: Layout, reader: MaskReader
) -> View | None:
    """Records what `user` does to the weights, which end the trail, and returns its result."""
    weights = trail[-1]
    if later := weights.ahead(user):
        found.factor /= later.factor
        return dataclasses.replace(later, factor=1.0)
    # A select would clear the NaN that a row's factor of infinity makes.
    unbounded = found.row_factors or abs(found.factor) > _MAX_FACTOR
    if not (result := result_of(weights, user)) or (user.name == "select_n" and unbounded):
        return None
    if (clears := _guard(result, trail, reader)) is not None:
        found.clears_nan |= clears
    elif kept := kept_by(user, weights, reader):
        found.zeroings += [ZeroStep(kept.condition, kept.selects)] if kept.condition else []
        found.factor *= kept.factor
    elif user.name in ("dot_general", "mul"):
        factor = result.operands()[1 - user.inputs.index(weights.value)].compact()
        found.row_factors.append(factor)
        return result if layouts.without(keys, factor.layout) == keys else None
    else:
        return None
    return result
