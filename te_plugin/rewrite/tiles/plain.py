"""Writes a proved loss on whole logits, in a form that the rule for a cross-entropy takes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from te_plugin.rewrite.formulas import ZERO, Formula
from te_plugin.rewrite.graph import Value
from te_plugin.rewrite.tiles.algebra import Atom, Word, atoms_of, factors_of, kinds_of
from te_plugin.rewrite.tiles.proof import Loss, Result
from te_plugin.sharding import meshes

_FUNCTIONS = {"eq": jnp.equal, "exp": jnp.exp, "gt": jnp.greater, "max": jnp.maximum}
_FUNCTIONS |= {"min": jnp.minimum, "pole": jnp.reciprocal, "reciprocal": jnp.reciprocal}


class Matmul(NamedTuple):
    """The dtypes of the stock matmul's operands and result, and that which it is rounded to."""

    x: np.dtype
    kernel: np.dtype
    result: np.dtype
    rounded: np.dtype
    precision: lax.PrecisionLike


def _key(each: object) -> str:
    """A set's order changes from run to run, and the program must not."""
    if isinstance(each, Formula):
        return str(sorted((sorted((_key(a), p) for a, p in t), n) for t, n in each.terms))
    if isinstance(each, Atom):
        return str([each.kind, *map(_key, each.args)])
    return hex(each) if isinstance(each, int) else str(each)


@dataclasses.dataclass(frozen=True)
class _Values:
    """What formulas are worth. Each array has the shape of the tokens, or is a scalar."""

    operands: Sequence[Array]
    labels: Array
    statistics: Sequence[Array]

    def of(self, formula: Formula) -> Array:
        terms = []
        for term, number in sorted(formula.terms, key=lambda t: _key(Formula(frozenset({t})))):
            powers = sorted(factors_of(term), key=lambda factor: _key(factor[0]))
            factors = [y for each, power in powers for y in [self._atom(each)] * power]
            factors += [jnp.float32(number)] * (number != 1 or not factors)
            terms.append(functools.reduce(jnp.multiply, factors))
        return functools.reduce(jnp.add, terms or [jnp.float32(0)])

    def _atom(self, each: Atom) -> Array:
        first = each.args[0]
        match each.kind:
            case "statistic":
                return self.statistics[first]
            case "given" | "flag":
                given = lax.stop_gradient(self.operands[first])
                y = given.reshape(self.labels.shape if each.axes else ())
            case "below":
                y = self.labels < first
            case "huge" | "nonfinite":
                shown = self.of(each.args[1]) > 0 if each.args[1:] else True
                y = jnp.where(shown, float(first), 0.0)
            case "sum":
                y = self.of(first).sum()
            case _:
                y = _FUNCTIONS[each.kind](*map(self.of, each.args))  # type: ignore[operator]
        return y.astype(jnp.float32)

    def result(self, result: Result, rows: Array) -> Array:
        """Its value with the rule's gradient, which may differ for a label that is no word."""
        if result.slopes is None and kinds_of(result.value) <= {"statistic"}:
            return self.of(result.value)
        # A factor may be infinite for the other tokens, and would make their gradients NaN.
        own = [jnp.where(rows, each, 0) for each in self.statistics]
        if result.slopes is None:
            return dataclasses.replace(self, statistics=own).of(result.value)
        fixed = dataclasses.replace(self, statistics=lax.stop_gradient(own))
        pairs = [pair for pair in zip(result.slopes, own, strict=True) if pair[0] != ZERO]
        # An infinity hides what is added to it, and then the loss stays linear in the statistics.
        hidden = any(e.kind == "nonfinite" and not e.args[1:] for e in atoms_of(result.value))
        total = fixed.of(result.value)
        for slope, y in pairs:
            total += fixed.of(slope) * y if hidden else _unseen(fixed.of(slope), y)
        return total


def _unseen(slope: Array, y: Array) -> Array:
    """Zero, with the gradient of `slope * y`."""
    return jnp.minimum(slope, jnp.finfo(slope.dtype).max) * (y - lax.stop_gradient(y))


def _among(labels: Array, own: range) -> Array:
    return (labels >= own[0]) & (labels <= own[-1])


def _statistics(
    loss: Loss, matmul: Matmul, operands: Sequence[Array], labels: Array
) -> list[Array]:
    roles, factor, scale = loss.logits.roles, loss.logits.factor, loss.logits.scale
    x, kernel = operands[roles.x].astype(matmul.x), operands[roles.kernel].astype(matmul.kernel)
    numbers = ((x.ndim - 1,), (int(roles.transposed),)), ((), ())
    logits = lax.dot_general(x, kernel, numbers, matmul.precision, matmul.result)
    logits = logits.astype(matmul.rounded).astype(jnp.float32)
    if roles.bias is not None:
        logits += operands[roles.bias].astype(jnp.float32)
    logits = logits if scale is None else jnp.tanh(logits * scale)
    logits = logits if factor == 1 else logits * factor

    words = labels
    for case in loss.cases:
        if case.word != Word(1, 0):
            own = labels * case.word.slope + case.word.offset
            words = jnp.where(_among(labels, case.labels), own, words)
    hot = words[..., None] == jnp.arange(logits.shape[-1], dtype=jnp.int32)
    return [jax.nn.logsumexp(logits, -1), jnp.where(hot, logits, 0).sum(-1), logits.sum(-1)]


def whole_loss(loss: Loss, matmul: Matmul, like: Sequence[Value], *operands: Array) -> list[Array]:
    """The results of the custom_vjp, in the types of `like`."""
    roles = loss.logits.roles
    labels = operands[roles.labels].astype(jnp.int32).reshape(operands[roles.x].shape[:-1])
    values, outputs = _Values(operands, labels, _statistics(loss, matmul, operands, labels)), []
    for i, stock in enumerate(like):
        rows: dict[Result, Array] = {}
        for case in loss.cases:
            own, result = _among(labels, case.labels), case.results[i]
            rows[result] = rows[result] | own if result in rows else own
        parts = [(own, values.result(result, own)) for result, own in rows.items()]
        y = jnp.broadcast_to(parts[0][1], labels.shape)
        for own, other in parts[1:]:
            y = jnp.where(own, other, y)
        if stock.size == 1:
            y = y.sum() + values.of(loss.rests[i])
        y = meshes.vary(y.reshape(stock.shape), stock.aval.manual_axis_type.varying)
        if stock.aval.sharding.mesh.explicit_axes:
            y = jax.sharding.reshard(y, stock.aval.sharding)
        outputs.append(jnp.copy(y.astype(stock.dtype)))
    return outputs
