"""LayerNorm and RMSNorm, however they are written."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.config import Rule as ConfigRule
from te_plugin.quant.examples import Vectors
from te_plugin.quant.sources import FLOATS
from te_plugin.recipe import auto
from te_plugin.rewrite import layouts, reader, views
from te_plugin.rewrite.formulas import ONE, ZERO, Applied, Formula, NoFormulaError, atom
from te_plugin.rewrite.graph import Node, Value
from te_plugin.rewrite.layouts import Layout, NoLayoutError
from te_plugin.rewrite.matches import Context, Decision, Match, Rule, leave, type_obstacle
from te_plugin.rewrite.reader import MEAN, MEAN_SQUARE, TOLERANCE, VARIANCE, Reader, Reading, X
from te_plugin.rewrite.views import View
from te_plugin.rewrite.weights import Weights


@dataclasses.dataclass(eq=False, kw_only=True)
class Norm(Match):
    """output = (x - mean) / sqrt(variance + epsilon) * gamma + beta, along `columns`.

    Layouts are in terms of the offset into `output`. `gamma` and `beta` are polynomials, such as
    1 + g, and `vectors` has the array that stands for each of their atoms. In a norm that is
    `modulated`, some of those have row axes too, though none has them all.
    """

    output: Value
    x: View
    columns: Layout
    centered: bool
    epsilon: float
    gamma: Formula
    beta: Formula
    vectors: Mapping[View, View]

    @property
    def modulated(self) -> bool:
        return any(layouts.without(each.layout, self.columns) for each in self.vectors.values())

    def decide(self, context: Context) -> Decision:
        """Unless a chain takes it."""
        recipe = context.settings.recipe_for(self.path or "")
        plain = recipe.casts is None and not isinstance(recipe, auto)
        reason = "no quantized projection reads it, and XLA fuses it with its neighbours"
        return leave(reason, recipe if plain else None)

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        """A norm has no recipe of its own. A rule can only keep it out of a chain."""
        return rule.recipe.casts is None and not isinstance(rule.recipe, auto)

    def gamma_and_beta(
        self, vectors: Mapping[View, Array], shape: int | tuple[int, ...]
    ) -> tuple[Vectors | None, Vectors | None]:
        def evaluated(polynomial: Formula) -> Vectors:
            terms = []
            # A set's order changes from run to run, and the program must not.
            for powers, number in sorted(
                (sorted((order.index(a), p) for a, p in term), n) for term, n in polynomial.terms
            ):
                factors = [wide[i] for i, power in powers for _ in range(power)]
                factors += [jnp.full(shape, number, jnp.float32)] * (number != 1 or not factors)
                terms.append(functools.reduce(jnp.multiply, factors))
            return functools.reduce(jnp.add, terms)

        order: list[Hashable] = list(self.vectors)
        wide = [vectors[each].astype(jnp.float32) for each in self.vectors]
        return (
            None if self.gamma == ONE else evaluated(self.gamma),
            None if self.beta == ZERO else evaluated(self.beta),
        )


def stored_vector(view: View, weights: Weights) -> View:
    """Before it is broadcast, and if it is a parameter, before it is rounded."""
    *_, copy = view.compact().copies()
    stored = weights.get(copy.value)
    return copy if stored and not stored.altered_by else view.compact()


def _columns(anchor: Node, result: View) -> Layout:
    """The axes of `result` that the anchor's value, one number for each row, is repeated along."""
    pending = [result]
    for view in pending:
        node = view.value.producer
        if node is anchor:
            return layouts.without(result.layout, view.layout)
        if node and node.position > anchor.position and views.is_pointwise(node):
            earlier = view.back()
            pending += [earlier] if earlier else view.operands()
        if len(pending) > 64:
            break
    raise NoLayoutError


def _proven(
    anchor: Node, x: Value, result: View, columns: Layout, reading: Reading, weights: Weights
) -> Norm | None:
    formula = reading.formula
    roots = [a for a in formula.atoms if isinstance(a, Applied) and a.function == "sqrt"]
    if len(roots) != 1 or x.dtype not in FLOATS or type_obstacle(reading.nodes):
        return None
    # Under the root is size * (variance + epsilon). A sum in place of a mean only changes the size.
    (root,), (square,) = roots, MEAN_SQUARE.atoms
    size = root.argument.split(square)[0].number or 0.0
    epsilon = dict(root.argument.terms).get(frozenset(), 0.0)
    spread = Formula.of(term for term in root.argument.terms if term[0])
    centered = spread.is_close(VARIANCE * size, TOLERANCE)
    if size <= 0 or epsilon < 0 or not (centered or spread.is_close(MEAN_SQUARE * size, TOLERANCE)):
        return None
    scaled, beta = formula.split(root, -1)
    gamma = scaled.split(X)[0]
    if not scaled.is_close(gamma * (atom(X) - MEAN if centered else atom(X)), TOLERANCE):
        return None
    gamma *= 1 / math.sqrt(size)
    if gamma.is_close(ONE, reading.tolerance):
        gamma = ONE
    atoms = gamma.atoms | beta.atoms
    if gamma.number not in (None, 1) or not all(isinstance(each, View) for each in atoms):
        return None
    if any(power < 0 for part in (gamma, beta) for term, _ in part.terms for _, power in term):
        return None

    read = [v for node in sorted(reading.nodes, key=lambda n: n.position) for v in node.inputs]
    ordered = sorted((a for a in atoms if isinstance(a, View)), key=lambda a: read.index(a.value))
    vectors = {each: stored_vector(each, weights) for each in ordered}
    source = reading.input(x)
    rows = layouts.without(result.layout, columns)
    for vector in vectors.values():
        by_row = bool(rows) and not layouts.without(rows, vector.layout)
        if by_row or vector.value.dtype not in FLOATS:
            return None
    dtypes = (source.value.dtype, result.value.dtype)
    if x.size != result.value.size or not reading.rounds_only_to(*dtypes):
        return None
    named = [
        weights.nearest([v.value], 8)
        for p in (gamma, beta)
        for a, v in vectors.items()
        if a in p.atoms and not layouts.without(v.layout, columns)
    ]
    return Norm(
        anchor=anchor,
        nodes=reading.nodes,
        kind="layernorm" if centered else "rmsnorm",
        path=next((weight.path for weight in named if weight), None),
        output=result.value,
        x=source,
        columns=columns,
        centered=centered,
        epsilon=epsilon / size,
        gamma=gamma,
        beta=beta,
        vectors=vectors,
    )


def match(anchor: Node, weights: Weights) -> Norm | None:
    rows = anchor.outputs[0].size
    inputs = [x for x in reader.inputs_behind(anchor) if x.size != rows]
    if not inputs:
        return None
    readers = functools.cache(lambda x, columns: Reader(x, summed=columns))
    for output in reader.results_after(anchor, inputs[0].size):
        result, best = View(output, layouts.whole(X, output.size)), None
        for x in inputs:
            try:
                columns = _columns(anchor, result)
                found = _proven(
                    anchor, x, result, columns, readers(x, columns).read(result), weights
                )
            except (NoFormulaError, NoLayoutError):
                continue
            best = found if found and (not best or found.centered) else best
            # A LayerNorm is also an RMSNorm, of x minus its mean.
            behind = best and best.x.source.value.producer
            if best and (best.centered or not behind or behind.name != "sub"):
                break
        if best:
            return best
    return None


RULE = Rule({"pow", "rsqrt", "sqrt"}, match)
