"""Proves what a value is in terms of a head's logits.

A sum, a maximum or a gather along the vocabulary turns a formula with a value for each word into
one in each token's statistics. Anything else that such a formula meets cannot be read.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Graph, Node, Value
from te_plugin.ir.layouts import Layout
from te_plugin.ir.views import View
from te_plugin.layers.loss.atoms import (
    HOT,
    LOGSUMEXP,
    PRODUCTS,
    SOFTMAX,
    Capped,
    Picked,
    Statistic,
    Wrapped,
    by_word,
    is_unit,
    substituted,
    uses,
)
from te_plugin.layers.loss.frames import Frame, has_words
from te_plugin.layers.loss.labels import counts_along
from te_plugin.quant.sources import FLOATS
from te_plugin.runtime import private
from te_plugin.symbolic.formulas import ONE, ZERO, Formula, NoFormulaError, atom, constant

_MAX_DEPTH = 100


class Logits(NamedTuple):
    """What the softmax is taken of: `factor` times `unit`."""

    unit: Hashable
    factor: float


class Labels(NamedTuple):
    view: View
    frame: Frame
    clipped: bool


def _only(formula: Formula, how: str) -> Formula | None:
    """What is inside it, if it is one atom that is wrapped in this way."""
    for each in formula.atoms:
        if isinstance(each, Wrapped) and each.how == how and formula == atom(each):
            return each.formula
    return None


def _as_logits(formula: Formula) -> tuple[Logits, Formula]:
    """As a positive multiple of a unit, plus something that all words share."""
    units = [each for each in formula.atoms if by_word(each)]
    if len(units) != 1 or not is_unit(units[0]):
        raise NoFormulaError
    factor, rest = formula.split(units[0])
    if (factor.number or 0) <= 0 or units[0] in rest.atoms:
        raise NoFormulaError
    return Logits(units[0], factor.number or 0), rest


def product(a: Formula, b: Formula) -> Formula:
    """A one-hot selects, as it does once XLA has compiled it: its zeros hide even an infinity."""
    if min(len(a.terms), len(b.terms)) > 1 and not any(map(by_word, a.atoms | b.atoms)):
        # Multiplied out, the square of a small loss would be a difference of large squares.
        raise NoFormulaError
    if ZERO in (a, b) and not a.atoms | b.atoms <= {HOT, LOGSUMEXP}:
        # Zero times infinity is NaN. Where the log-sum-exp is not finite, no loss is.
        raise NoFormulaError
    squared, rest = (a * b).split(HOT, 2)
    return squared * atom(HOT) + rest


def _sum(a: Formula, b: Formula) -> Formula:
    """Only the shift of a softmax may cancel. Anything else could have been inf minus inf."""
    for each in (a.atoms | b.atoms) - (a + b).atoms - {HOT, LOGSUMEXP}:
        is_shift = isinstance(each, Wrapped | Statistic) and uses(atom(each), "peak")
        if not is_shift:
            raise NoFormulaError
    return a + b


def _where_hot(formula: Formula, hot: float) -> Formula:
    return substituted(formula, lambda each: constant(hot) if each == HOT else None)


def at_label(formula: Formula, outside: float | str) -> Formula:
    def change(each: Hashable) -> Formula | None:
        if by_word(each) and not is_unit(each):
            raise NoFormulaError
        return atom(Statistic("picked", each)) if is_unit(each) else None

    return atom(Picked(substituted(formula, change), outside))


class LossReader:
    """`products` is the head's result, and `words` its axis along the vocabulary.

    It learns the `logits` and the `labels` as it reads, and there may be only one of each.
    `given` has formulas that were found by other means, and `aliases` the values that a body's
    inputs stand for. With `unguarded`, a row is NaN unless its largest logit is finite.
    """

    def __init__(self, products: View, words: Layout, tokens: Frame) -> None:
        self.products, self.words, self.tokens = products, words, tokens
        self.given: dict[View, Formula] = {products: atom(PRODUCTS)}
        self.aliases: dict[Value, Value] = {}
        self.logits: Logits | None = None
        self.labels: Labels | None = None
        self.unguarded = False
        self.nodes: set[Node] = set()
        self.others: list[View] = []
        self._depends = {products.value: True}
        self._inner: set[Value] = set()

    def depends(self, value: Value) -> bool:
        """Whether it is computed from the products."""
        pending, start = [value], self.products.value.position
        while pending:
            last = pending[-1]
            inputs = last.producer.inputs if last.producer and last.position > start else ()
            unknown = [] if last in self._depends else [v for v in inputs if v not in self._depends]
            if unknown:
                pending += unknown
            else:
                self._depends.setdefault(pending.pop(), any(map(self._depends.get, inputs)))
        return self._depends[value]

    def enter(self, body: Graph, operands: list[Value]) -> None:
        """Lets it read a function's body. Any further inputs count as computed from the logits."""
        self.aliases.update(zip(body.inputs, operands, strict=False))
        for value in body.inputs:
            self._depends[value] = value not in self.aliases or self.depends(self.aliases[value])
        for node in body.nodes:
            depends = any(self._depends.get(value, False) for value in node.inputs)
            self._depends.update(dict.fromkeys(node.outputs, depends))
            self._inner.update(v for v in (*node.inputs, *node.outputs) if v not in self.aliases)

    def read(self, view: View, depth: int = _MAX_DEPTH) -> Formula:
        if view not in self.given:
            self.given[view] = self._computed(view, depth)
        return self.given[view]

    def _computed(self, view: View, depth: int) -> Formula:
        value, node = view.value, view.value.producer
        if value.number is not None:
            return constant(value.number)
        if value in self.aliases:
            return self.read(View(self.aliases[value], view.layout), depth)
        if not self.depends(value) and not has_words(view.layout) and value not in self._inner:
            if value.dtype not in FLOATS:
                raise NoFormulaError
            self.others.append(view)
            return atom(view)
        if node is None or depth == 0 or value is self.products.value:
            raise NoFormulaError
        if earlier := view.back():
            formula = self.read(View(earlier.value, earlier.layout), depth - 1) * earlier.factor
        elif value.dtype in (*FLOATS, bool) or node.name == "argmax":
            formula = self._applied(node, view, depth - 1)
        else:
            raise NoFormulaError
        self.nodes.add(node)
        return formula

    def _applied(self, node: Node, view: View, depth: int) -> Formula:
        name, reduces = node.name, node.name in ("argmax", "reduce_max", "reduce_sum")
        if reduces or views.contracts(node):
            if has_words(view.layout):
                raise NoFormulaError
            operands = [self.read(each, depth) for each in view.operands(self.words)]
            if name in ("argmax", "reduce_max"):
                return self._largest(operands[0], name)
            return self.summed(product(*operands) if len(operands) > 1 else operands[0])
        if private.has_weighted_log_softmax_rule(node.eqn):
            self.enter(body := node.bodies[0], node.inputs)
            return self.read(View(body.sink.inputs[0], view.layout), depth)
        if not views.is_pointwise(node) and name not in ("log", "stop_gradient"):
            raise NoFormulaError
        sides = view.operands()
        if name in ("eq", "ne") and jnp.issubdtype(node.inputs[0].dtype, jnp.integer):
            hot = self._one_hot(sides, self.tokens.of(view.layout))
            return hot if name == "eq" else ONE - hot
        if name == "max" and -math.inf in (numbers := [each.value.number for each in sides]):
            return self.read(sides[numbers[0] == -math.inf], depth)
        if name == "select_n" and (test := node.inputs[0].producer) and test.name == "is_finite":
            if test.inputs[0] is not node.inputs[2] or node.inputs[1].number != 0:
                raise NoFormulaError
            self.nodes.add(test)
            return atom(Wrapped("finite", self.read(sides[2], depth)))
        return self._elementwise(node, [self.read(each, depth) for each in sides])

    def _elementwise(self, node: Node, operands: list[Formula]) -> Formula:
        a, b = operands[0], operands[-1]
        match node.name:
            case "add" | "add_any":
                return _sum(a, b)
            case "sub":
                return _sum(a, b * -1)
            case "mul" | "dot_general" | "square":
                return product(a, b)
            case "integer_pow" if node.params["y"] == 2:
                return product(a, a)
            case "div" if (exponent := _only(b, "exp")) is not None:
                quotient, rest = a.split(Wrapped("exp", exponent))
                if rest == ZERO:
                    return quotient
            case "tanh" if (scale := a.split(PRODUCTS)[0].number) and a == atom(PRODUCTS) * scale:
                return atom(Capped(abs(scale))) * math.copysign(1, scale)
            case "exp":
                return self._exponential(a)
            case "abs" if _only(a, "exp") is not None:
                return a
            case "log" if (exponent := _only(a, "exp")) is not None:
                return exponent
            case "stop_gradient":
                return a if a.atoms <= {HOT} else atom(Wrapped("stopped", a))
            case "convert_element_type" if node.inputs[0].dtype == bool:
                return a
            case "not":
                return ONE - a
            case "select_n" if len(operands) == 3 and a.atoms <= {HOT}:
                return product(a, b) + product(ONE - a, operands[1])
            case "ne" if a.atoms | b.atoms <= {HOT}:
                off, on = (_where_hot(a - b, hot) != ZERO for hot in (0, 1))
                return atom(HOT) * (on - off) + constant(off)
        raise NoFormulaError

    def _exponential(self, exponent: Formula) -> Formula:
        logits, shift = _as_logits(exponent)
        self.logits = self.logits or logits
        if logits.unit != self.logits.unit or not math.isclose(logits.factor, self.logits.factor):
            raise NoFormulaError
        for each in shift.atoms:
            inner = _only(atom(each), "stopped") or atom(each)
            self.unguarded |= Statistic("peak", logits.unit) in inner.atoms
        total = atom(LOGSUMEXP) + shift
        return atom(SOFTMAX) * (ONE if total == ZERO else atom(Wrapped("exp", total)))

    def _largest(self, formula: Formula, name: str) -> Formula:
        stopped = _only(formula, "stopped")
        logits, rest = _as_logits(stopped or formula)
        if name == "argmax":
            return atom(Statistic("argmax", logits.unit))
        peak = atom(Statistic("peak", logits.unit)) * logits.factor + rest
        return atom(Wrapped("stopped", peak)) if stopped else peak

    def summed(self, formula: Formula) -> Formula:
        hot, rest = formula.split(HOT)
        total = at_label(hot, 0.0) if hot != ZERO else ZERO
        for term, number in rest.terms:
            own = [each for each, power in term if by_word(each) for _ in range(power)]
            shared = Formula.of([(frozenset(f for f in term if not by_word(f[0])), number)])
            if not own:
                total += shared * layouts.size_of(self.words)
            elif own == [SOFTMAX]:
                total += shared
            elif len(own) == 1 and is_unit(own[0]):
                total += shared * atom(Statistic("mean", own[0])) * layouts.size_of(self.words)
            else:
                raise NoFormulaError
        return total

    def _one_hot(self, sides: list[View], frame: Frame) -> Formula:
        for labels, count in sides, sides[::-1]:
            if counts_along(count) == self.words:
                self.use_labels(labels, frame, clipped=False)
                return atom(HOT)
        raise NoFormulaError

    def use_labels(self, view: View, frame: Frame, *, clipped: bool) -> None:
        while (view := view.source).value in self.aliases:
            view = View(self.aliases[view.value], view.layout)
        labels = Labels(view, frame, clipped)
        if has_words(view.layout) or self.depends(view.value) or view.value in self._inner:
            raise NoFormulaError
        self.labels = self.labels or labels
        if labels != self.labels:
            raise NoFormulaError
