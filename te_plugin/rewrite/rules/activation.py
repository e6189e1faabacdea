"""Activations, plain and gated, however they are written."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping

from te_plugin.quant.sources import FLOATS
from te_plugin.rewrite import constants, layouts, reader, views
from te_plugin.rewrite.formulas import ZERO, Applied, Formula, NoFormulaError, atom
from te_plugin.rewrite.graph import Node, Value
from te_plugin.rewrite.matches import Context, Decision, Match, Rule, leave, type_obstacle
from te_plugin.rewrite.reader import TOLERANCE, Reader, Reading, X
from te_plugin.rewrite.views import View
from te_plugin.rewrite.weights import Weights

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


@dataclasses.dataclass(eq=False, kw_only=True)
class Activation(Match):
    """output = name(x), times a linear factor if it is gated. `inputs` has those one or two.

    Layouts are in terms of the offset into `output`. With an `obstacle`, no kernel may compute it.
    """

    name: str
    output: Value
    inputs: tuple[View, ...]
    obstacle: str | None = None

    @property
    def label(self) -> str:
        name = "relu" if self.name == "maximum" else self.name
        return f"gated {name}" if len(self.inputs) == 2 else name

    def decide(self, context: Context) -> Decision:
        return leave("no quantized projection reads it")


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
    value, slope = reader.at_zero(curve(0)), reader.at_zero(curve(0).derivative(X))
    if smooth:
        return smooth if curve(-1) == curve(1) and (value, slope) == (0, 0.5) else None
    for name, (positive, slope_at_zero) in _KINKED.items():
        if curve(1).is_close(positive, TOLERANCE) and curve(-1) == ZERO:  # noqa: SIM102
            if (value, slope) == (0, slope_at_zero):
                return name
    return None


def _at(value: Value, known: Mapping[Value, float], depth: int = 40) -> float:
    """An element of the value, where the known arrays hold these numbers."""
    if (number := known.get(value, value.number)) is not None:
        return number
    if not (node := value.producer) or depth == 0:
        raise NoFormulaError
    if step := views.step_of(node):
        return _at(step.operand, known, depth - 1) * step.factor
    numbers = [_at(each, known, depth - 1) for each in node.inputs]
    if node.name == "custom_jvp_call":
        (body,) = node.bodies
        return _at(body.sink.inputs[0], dict(zip(body.inputs, numbers, strict=True)), depth - 1)
    if not views.is_pointwise(node) or (number := constants.applied(node.eqn, numbers)) is None:
        raise NoFormulaError
    return number


def _keeps_special_values(name: str, output: Value, inputs: list[Value]) -> bool:
    """Whether it is finite exactly where the kernel's is. A select can hide NaN and infinity.

    Each side of a kink has one formula, so these points stand for all.
    """
    special = math.nan, math.inf, -math.inf
    points = [(*special, -1.0, 0.0, 1.0), (*special, 1.0)][: len(inputs)]
    for x, *linear in itertools.product(*points):
        ours = (0.0 if name in _KINKED and x < 0 else x) * math.prod(linear)
        theirs = _at(output, dict(zip(inputs, (x, *linear), strict=True)))
        if math.isfinite(ours) != math.isfinite(theirs):
            return False
    return True


def _proven(
    anchor: Node, x: Value, result: View, readers: Callable[[int], Reader]
) -> Activation | None:
    positive = readers(1).read(result)
    others = [each for each in positive.formula.atoms if isinstance(each, View)]
    if len(others) > 1 or not positive.x_layouts:
        return None
    kinked = readers(1).met_a_kink
    name = _name(lambda sign: readers(sign).read(result), next(iter(others), None), kinked)
    readings = [readers(sign).read(result) for sign in ((1, 0, -1) if kinked else (1,))]
    if name is None or any(each.x_layouts != positive.x_layouts for each in readings):
        return None
    inputs = [positive.input(x), *(view.narrowest() for view in others)]
    if any(v.value.size != result.value.size or v.value.dtype not in FLOATS for v in inputs):
        return None
    dtypes = (result.value.dtype, *(view.value.dtype for view in inputs))
    if type_obstacle(positive.nodes) or not positive.rounds_only_to(*dtypes):
        return None
    read = [x, *(view.value for view in others)]
    faithful = not kinked or _keeps_special_values(name, result.value, read)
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
    inputs = [x for x in reader.inputs_behind(anchor) if x.size == size]
    readers = functools.cache(Reader)
    for output in reader.results_after(anchor, size) if inputs else ():
        result = View(output, layouts.whole(X, size))
        for x in inputs:
            try:
                if found := _proven(anchor, x, result, functools.partial(readers, x)):
                    return found
            except NoFormulaError:
                continue
    return None


RULE = Rule(
    {"abs", "custom_jvp_call", "erf", "erfc", "exp", "gt", "le", "logistic", "max", "tanh"}, match
)
