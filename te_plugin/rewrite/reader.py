"""Reads a part of a graph as a formula in one of its values, x.

Whatever cannot be read becomes an atom: an array that the stock code goes on computing. So a
formula accounts for every primitive and constant between its atoms and its result.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.quant.sources import FLOATS
from te_plugin.rewrite import formulas, layouts, views
from te_plugin.rewrite.formulas import ONE, ZERO, Applied, Formula, NoFormulaError, atom, gate
from te_plugin.rewrite.graph import Graph, Node, Value
from te_plugin.rewrite.layouts import Layout, NoLayoutError
from te_plugin.rewrite.views import View

X = "x"
MEAN = formulas.mean(atom(X), lambda _: False)
MEAN_SQUARE = formulas.mean(atom(X) ** 2, lambda _: False)
VARIANCE = MEAN_SQUARE - MEAN**2
# How far float32 rounding, and the digits that people type, move a constant.
TOLERANCE = 1e-5

_MAX_NODES = 32
_COMPARISONS = {"eq": (0,), "ne": (-1, 1), "gt": (1,), "ge": (0, 1), "lt": (-1,), "le": (-1, 0)}


class Reading(NamedTuple):
    """`nodes` are those that the formula stands for, and `x_layouts` how it reads x."""

    formula: Formula
    nodes: frozenset[Node] = frozenset()
    x_layouts: frozenset[Layout] = frozenset()

    @property
    def tolerance(self) -> float:
        """A 16-bit program has its constants rounded, and two of them may be multiplied."""
        rounded = (v.dtype for n in self.nodes for v in n.inputs if v.number is not None)
        return max([TOLERANCE, *(float(jnp.finfo(d).eps) for d in rounded if d in FLOATS)])

    def input(self, x: Value) -> View:
        """x as it is read, before any widening."""
        (layout,) = self.x_layouts
        return View(x, layout).narrowest()

    def rounds_only_to(self, *dtypes: np.dtype) -> bool:
        """A rounding to any other type is there on purpose, as in simulated quantization."""
        results = {node.outputs[0].dtype for node in self.nodes}
        return results <= {*dtypes, np.dtype(np.float32), np.dtype(bool)}


def _is_row_statistic(each: Hashable) -> bool:
    if not isinstance(each, Applied):
        return False
    return each.function == "mean" or all(map(_is_row_statistic, each.argument.atoms))


class Reader:
    """Reads values for an x that is positive (`sign` 1), negative (-1), zero (0) or any (None).

    At zero, each kink is decided as JAX's gradient decides it, and the rest stays symbolic, so the
    formula has both the value and the slope there. Sums may run over the axes `summed` only.
    """

    def __init__(
        self,
        x: Value | None,
        sign: int | None = None,
        summed: Layout = (),
        given: Mapping[View, Formula] | None = None,
    ) -> None:
        self._x, self._sign, self._summed = x, sign, summed
        self._known = {
            view: Reading(f, x_layouts=frozenset({view.layout}))
            for view, f in (given or {}).items()
        }
        self.met_a_kink = False

    def read(self, view: View, depth: int = _MAX_NODES) -> Reading:
        if view not in self._known:
            try:
                self._known[view] = self._computed(view, depth)
            except (NoFormulaError, NoLayoutError):
                self._known[view] = Reading(atom(view))
        return self._known[view]

    def _computed(self, view: View, depth: int) -> Reading:
        value, node = view.value, view.value.producer
        if value is self._x:
            return Reading(atom(X), x_layouts=frozenset({view.layout}))
        if value.number is not None:
            return Reading(formulas.constant(value.number))
        if node is None or depth == 0 or (self._x and node.position < self._x.position):
            raise NoFormulaError
        if value.dtype not in (*FLOATS, np.dtype(bool)):
            raise NoFormulaError
        if earlier := view.back():
            parts = [self.read(View(earlier.value, earlier.layout), depth - 1)]
        elif is_readable(node):
            sums = node.name == "reduce_sum" or views.contracts(node)
            # The axes that are summed stand for the index of the sum, so the result must lack them.
            if sums and layouts.without(self._summed, view.layout) != self._summed:
                raise NoFormulaError
            parts = [self.read(v, depth - 1) for v in view.operands(self._summed if sums else ())]
        else:
            raise NoFormulaError
        x_layouts = frozenset().union(*(part.x_layouts for part in parts))
        if len(x_layouts) != 1:
            raise NoFormulaError
        operands = [part.formula for part in parts]
        formula = operands[0] * earlier.factor if earlier else self._applied(node, view, operands)
        # x - x and 0 * x are NaN for some x. Past a kink, the caller must try those itself.
        if _cancels(node, operands, formula) and not (self.met_a_kink and self._sign is not None):
            raise NoFormulaError
        return Reading(formula, frozenset({node}).union(*(p.nodes for p in parts)), x_layouts)

    def _applied(self, node: Node, view: View, operands: list[Formula]) -> Formula:
        name, a, b = node.name, operands[0], operands[-1]
        match name:
            case "add" | "add_any":
                return a + b
            case "sub":
                return a - b
            case "mul" | "square":
                return a * b
            case "div":
                return a * b**-1
            case "one_minus_square":
                return ONE - a * a
            case "integer_pow":
                return a ** node.params["y"]
            case "sqrt" | "rsqrt":
                return a ** (0.5 if name == "sqrt" else -0.5)
            case "pow" if b.number is not None:
                return a**b.number
            case "exp":
                return atom(Applied("exp", a))
            case "logistic":
                return gate("logistic", a)
            case "tanh":
                return gate("logistic", a * 2) * 2 - ONE
            case "erf":
                return gate("cdf", a) * 2 - ONE
            case "erfc":
                return gate("cdf", a * -1) * 2
            case "reduce_sum" | "dot_general":
                summand = a * b if name == "dot_general" else a
                if name == "dot_general" and not views.contracts(node):
                    return summand
                return formulas.mean(summand, _is_row_statistic) * layouts.size_of(self._summed)
            case "convert_element_type" if node.inputs[0].dtype == bool:
                return a
            case "custom_jvp_call":
                return self._custom(node, view, operands)
        return self._kinked(name, operands)

    def _kinked(self, name: str, operands: list[Formula]) -> Formula:
        a, b = operands[0], operands[-1]
        if name == "select_n" and a.number is not None:
            return operands[1 + int(a.number)]
        if name == "max" and ZERO in operands and _is_a_variance(a + b):
            # Only rounding makes a variance negative.
            return a + b
        if name in (*_COMPARISONS, "max", "min") and a.atoms and (a - b).number is not None:
            # Such as x != x, which asks for NaN.
            raise NoFormulaError
        if name in _COMPARISONS:
            return ONE if self._sign_of(a - b) in _COMPARISONS[name] else ZERO
        if name in ("max", "min"):
            order = self._sign_of(a - b) * (1 if name == "max" else -1)
            return (a + b) * 0.5 if order == 0 else a if order > 0 else b
        if name == "abs":
            return a * -1 if self._sign_of(a) < 0 else a
        raise NoFormulaError

    def _sign_of(self, formula: Formula) -> int:
        if (number := formula.number) is not None:
            return int(np.sign(number))
        coefficients, self.met_a_kink = formula.coefficients(X), True
        if coefficients is None or self._sign is None:
            raise NoFormulaError
        signs = {int(np.sign(c)) * self._sign**power for power, c in coefficients.items()} - {0}
        if len(signs) > 1:
            raise NoFormulaError
        return signs.pop() if signs else 0

    def _custom(self, node: Node, view: View, operands: list[Formula]) -> Formula:
        """A function with its own JVP rule counts as its body, if the rule is its derivative."""
        if len(operands) != 1 or node.inputs[0].shape != view.value.shape:
            raise NoFormulaError
        value = self._in_body(node.bodies[0], operands)
        slope_at_zero = _slope_at_zero(node)
        if slope_at_zero is None:
            raise NoFormulaError
        self.met_a_kink = True
        if self._sign == 0 and self._sign_of(operands[0]) == 0:
            return formulas.constant(at_zero(value)) + operands[0] * slope_at_zero
        return value

    def _in_body(self, body: Graph, operands: list[Formula]) -> Formula:
        result = body.sink.inputs[0]
        layout = layouts.whole(X, result.size)
        given = {View(v, layout): f for v, f in zip(body.inputs, operands, strict=True)}
        inner = Reader(None, self._sign, given=given)
        reading = inner.read(View(result, layout))
        known = set().union(*(leaves(operand) for operand in operands))
        if not leaves(reading.formula) <= known or not reading.rounds_only_to(result.dtype):
            raise NoFormulaError
        return reading.formula


def _cancels(node: Node, operands: list[Formula], result: Formula) -> bool:
    """Whether an atom of the operands has dropped out of a sum, or been multiplied by zero."""
    atoms = set().union(*(each.atoms for each in operands))
    if node.name in ("add", "add_any", "sub"):
        return not atoms <= result.atoms
    return node.name in ("div", "dot_general", "mul") and bool(atoms) and result == ZERO


def is_readable(node: Node) -> bool:
    if node.name == "custom_jvp_call":
        return len(node.inputs) == len(node.outputs) == 1
    if views.contracts(node):
        # A sum of products, and no matmul: nothing is left of either operand but shared axes.
        return not views.free_dims(node, 0) and not views.free_dims(node, 1)
    return node.name == "reduce_sum" or views.is_pointwise(node)


def leaves(formula: Formula) -> set[Hashable]:
    """The arrays in it, at any depth."""
    inner = (leaves(a.argument) if isinstance(a, Applied) else {a} for a in formula.atoms)
    return set().union(*inner)


def _is_a_variance(formula: Formula) -> bool:
    size = formula.split(*MEAN_SQUARE.atoms)[0].number or 0.0  # type: ignore[arg-type]
    return size > 0 and formula.is_close(VARIANCE * size, TOLERANCE)


def at_zero(formula: Formula) -> float:
    """Its value where x is 0."""
    total = 0.0
    for term, number in formula.terms:
        for each, power in term:
            if isinstance(each, Applied) and each.function in ("logistic", "cdf"):
                inner = gate(each.function, formulas.constant(at_zero(each.argument)))
                number *= (inner.number or 0.0) ** power
            elif each == X and power > 0:
                number = 0.0
            else:
                raise NoFormulaError
        total += number
    return total


@functools.lru_cache(maxsize=1)
def _slope_at_zero(node: Node) -> float | None:
    """That of a custom rule of one operand, if the rule is the derivative everywhere else."""
    aval = node.inputs[0].aval
    # The node may come from inside a shard_map, whose axes are not bound here.
    mesh = aval.sharding.mesh
    axes = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]

    def tangent(x: jax.Array, t: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: node.run([x], {})[0], (x,), (t,))[1]

    try:
        with jax.sharding.use_abstract_mesh(mesh):
            rule = Graph(jax.make_jaxpr(tangent, axis_env=axes)(aval, aval))
    except Exception:
        # A rule may refuse to be traced, in a model that is never differentiated.
        return None

    def slope(sign: int) -> Formula:
        linear, rest = Reader(None, sign)._in_body(rule, [atom(X), atom("t")]).split("t")
        if rest != ZERO:
            raise NoFormulaError
        return linear

    for sign in (1, -1):
        value = Reader(None, sign)._in_body(node.bodies[0], [atom(X)])
        if not slope(sign).is_close(value.derivative(X), TOLERANCE):
            return None
    return at_zero(slope(0))


def inputs_behind(anchor: Node) -> Iterator[Value]:
    """Each value that alone determines the anchor's result, nearest first."""
    frontier = {anchor.outputs[0]}
    for _ in range(_MAX_NODES):
        node = max(frontier, key=lambda value: value.position).producer if frontier else None
        if node is None or not is_readable(node):
            return
        frontier = frontier - {*node.outputs} | {v for v in node.inputs if v.number is None}
        if len(frontier) == 1:
            yield from frontier


def results_after(anchor: Node, size: int) -> list[Value]:
    """The arrays of that size that are computed from the anchor's result alone, latest first."""

    def computes(node: Node) -> bool:
        step = views.step_of(node)
        pointwise = views.is_pointwise(node) or node.name == "custom_jvp_call"
        return pointwise and len(node.outputs) == 1 and (step is None or step.factor != 1)

    found, pending = [], [anchor]
    for node in pending:
        value = node.outputs[0]
        if value.size > size or len(pending) > _MAX_NODES:
            continue
        if value.size == size and computes(node):
            found.append(value)
            # What reads this value would not see it inside a longer formula.
            if not views.only_feeds(value, computes):
                continue
        onward = (user for user in value.users if computes(user) or views.step_of(user))
        pending += [user for user in dict.fromkeys(onward) if user not in pending]
    return sorted(found, key=lambda value: -value.position)
