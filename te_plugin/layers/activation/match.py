"""Activations, plain and gated, however they are written."""

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np

from te_plugin.ir import layouts
from te_plugin.ir.graph import Node
from te_plugin.ir.matches import Rule, type_obstacle
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights
from te_plugin.quant.sources import FLOATS
from te_plugin.symbolic import evaluate, functions
from te_plugin.symbolic.formulas import ZERO, Applied, Formula, NoFormulaError, atom
from te_plugin.symbolic.functions import TOLERANCE, FunctionOf, Reading, X
from te_plugin.symbolic.prologues import Activation

_x = atom(X)
# Each is x * gate(argument). tanh and erf are written as those gates in a formula.
_SMOOTH = {
    "silu": ("logistic", _x),
    "quick_gelu": ("logistic", _x * 1.702),
    "gelu": ("logistic", (_x + _x**3 * 0.044715) * math.sqrt(8 / math.pi)),
    "gelu_erf": ("cdf", _x * math.sqrt(0.5)),
}
# Each is zero for a negative x. Here are its value for a positive x, and its slope at zero.
_KINKED = {"relu": (_x, 0.0), "maximum": (_x, 0.5), "squared_relu": (_x**2, 0.0)}
_OTHER_SPECIAL_VALUES = "it treats NaN or infinity as the kernel does not; write it with jax.nn"


def _smooth(curve: Formula, tolerance: float) -> str | None:
    gates = [each for each in curve.atoms if isinstance(each, Applied)]
    if len(gates) != 1 or not curve.is_close(_x * atom(gates[0]), TOLERANCE):
        return None
    for name, (function, argument) in _SMOOTH.items():
        # No format has to round silu's constant, which is 1.
        allowed = TOLERANCE if name == "silu" else tolerance
        if gates[0].function == function and gates[0].argument.is_close(argument, allowed):
            return name
    return None


def _name(read: Callable[[int], Reading], linear: View | None, kinked: bool) -> str | None:
    def curve(sign: int) -> Formula:
        if linear is None:
            return read(sign).formula
        factor, rest = read(sign).formula.split(linear)
        if rest != ZERO:
            raise NoFormulaError
        return factor

    smooth = _smooth(curve(1), read(1).tolerance)
    if not kinked:
        return smooth
    value, slope = functions.at_zero(curve(0)), functions.at_zero(curve(0).derivative(X))
    if smooth:
        return smooth if curve(-1) == curve(1) and (value, slope) == (0, 0.5) else None
    for name, (positive, slope_at_zero) in _KINKED.items():
        if curve(1).is_close(positive, TOLERANCE) and curve(-1) == ZERO:  # noqa: SIM102
            if (value, slope) == (0, slope_at_zero):
                return name
    return None


def _keeps_special_values(name: str, function: FunctionOf, result: View, read: list[View]) -> bool:
    """Whether it is finite exactly where the kernel's is. A select can hide NaN and infinity.

    Each side of a kink has one formula, so these points stand for all.
    """
    special = math.nan, math.inf, -math.inf
    x, linear = np.meshgrid([*special, -1, 0, 1], [*special, 1] if read[1:] else [1])
    inputs = (function.reader.read(view) for view in read)
    given = {each: y.astype(each.dtype) for each, y in zip(inputs, (x, linear), strict=False)}
    try:
        theirs = evaluate.in_numpy(function.reader.read(result), given)
    except evaluate.NoValueError:
        return False
    finite = np.isfinite(np.maximum(x, 0) if name in _KINKED else x) & np.isfinite(linear)
    return bool((np.isfinite(theirs) == finite).all())


def _proven(anchor: Node, function: FunctionOf, result: View) -> Activation | None:
    read = functools.cache(functools.partial(function.read, result))
    positive = read(1)
    others = [each for each in positive.formula.atoms if isinstance(each, View)]
    if len(others) > 1 or not (name := _name(read, next(iter(others), None), positive.kinked)):
        return None
    inputs = [view.narrowest() for view in (positive.x, *others)]
    if any(v.value.size != result.value.size or v.value.dtype not in FLOATS for v in inputs):
        return None
    dtypes = (result.value.dtype, *(view.value.dtype for view in inputs))
    if type_obstacle(positive.nodes) or not positive.rounds_only_to(*dtypes):
        return None
    faithful = not positive.kinked or _keeps_special_values(
        name, function, result, [positive.x, *others]
    )
    return Activation(
        anchor=anchor,
        nodes=positive.nodes,
        kind="activation",
        path=None,
        name=name,
        output=result.value,
        inputs=tuple(inputs),
        obstacle=None if faithful else _OTHER_SPECIAL_VALUES,
    )


def match(anchor: Node, weights: Weights) -> Activation | None:
    size = anchor.outputs[0].size
    inputs = [FunctionOf(x) for x in functions.inputs_behind(anchor) if x.size == size]
    for output in functions.results_after(anchor, size) if inputs else ():
        for function in inputs:
            with contextlib.suppress(NoFormulaError):
                if found := _proven(anchor, function, View(output, layouts.whole(X, size))):
                    return found
    return None


RULE = Rule(
    {"abs", "custom_jvp_call", "erf", "erfc", "exp", "gt", "le", "logistic", "max", "tanh"}, match
)
