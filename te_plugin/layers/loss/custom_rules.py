"""Reads a loss under a custom_vjp, if its backward rule is the gradient of what it computes."""

import dataclasses
from collections.abc import Hashable

import jax.numpy as jnp

from te_plugin.ir.custom_passes import both_passes
from te_plugin.ir.graph import Graph, Node
from te_plugin.ir.layouts import size_of
from te_plugin.ir.views import View
from te_plugin.layers.loss.atoms import (
    HOT,
    LOGSUMEXP,
    SOFTMAX,
    Ruled,
    Statistic,
    Wrapped,
    in_vocabulary,
)
from te_plugin.layers.loss.reader import LossReader
from te_plugin.symbolic.formulas import ZERO, Formula, NoFormulaError, atom
from te_plugin.symbolic.functions import TOLERANCE


@dataclasses.dataclass(frozen=True)
class _Cotangent:
    output: int


def _gradient(formula: Formula, words: int, unit: Hashable, factor: float) -> Formula:
    """By the unit, for each word."""
    picked, mean = Statistic("picked", unit), Statistic("mean", unit)
    if not formula.atoms <= {LOGSUMEXP, picked, mean}:
        raise NoFormulaError
    by_softmax = formula.derivative(LOGSUMEXP) * atom(SOFTMAX) * factor
    everywhere = formula.derivative(mean) * (1 / words)
    return by_softmax + formula.derivative(picked) * atom(HOT) + everywhere


def results_of(reader: LossReader, node: Node, logits: View, results: list[View]) -> list[Formula]:
    """A result whose cotangent the rule ignores, such as a z-loss for the log, gets no gradient."""
    for value in node.inputs:
        constant = value.number is not None or not jnp.issubdtype(value.dtype, jnp.inexact)
        if value is logits.value or (constant and not reader.depends(value)):
            continue
        # Only targets that have no gradient are left, so the rule's other results do not matter.
        if value.shape != logits.value.shape or reader.read(View(value, logits.layout)).atoms != {
            HOT
        }:
            raise NoFormulaError
    if node.inputs.count(logits.value) != 1:
        raise NoFormulaError

    def read(body: Graph, views: list[View]) -> list[Formula]:
        reader.enter(body, node.inputs)
        pairs = zip(body.sink.inputs, views, strict=True)
        return [reader.read(View(value, like.layout)) for value, like in pairs]

    values = read(node.bodies[0], results)
    if not (passes := both_passes(node, node.inputs.index(logits.value))):
        raise NoFormulaError
    for i, (value, like) in enumerate(zip(passes.inputs[len(node.inputs) :], results, strict=True)):
        reader.given[View(value, like.layout)] = atom(_Cotangent(i))
    *forward, rule = read(passes, [*results, logits])
    if not reader.logits or not (slope := reader.read(logits).split(reader.logits.unit)[0].number):
        raise NoFormulaError

    found, rule = [], in_vocabulary(rule)
    for i, result in enumerate(values):
        formula, (own, rule) = in_vocabulary(result), rule.split(_Cotangent(i))
        agrees = own == ZERO or (own * slope).is_close(
            _gradient(formula, size_of(reader.words), *reader.logits), TOLERANCE
        )
        if not agrees or not in_vocabulary(forward[i]).is_close(formula, TOLERANCE):
            raise NoFormulaError
        found.append(atom(Wrapped("stopped", result) if own == ZERO else Ruled(formula, result)))
    if rule != ZERO:
        raise NoFormulaError
    return found
