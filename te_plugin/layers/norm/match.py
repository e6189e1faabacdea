"""LayerNorm and RMSNorm, however they are written."""

import functools
import math

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout, NoLayoutError
from te_plugin.ir.matches import Rule, type_obstacle
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights, stored_vector
from te_plugin.quant.sources import FLOATS
from te_plugin.symbolic import functions
from te_plugin.symbolic.formulas import ONE, Applied, Formula, NoFormulaError, atom
from te_plugin.symbolic.functions import (
    MEAN,
    MEAN_SQUARE,
    TOLERANCE,
    VARIANCE,
    FunctionOf,
    Reading,
    X,
)
from te_plugin.symbolic.prologues import Norm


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
    source = reading.x.narrowest()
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
    inputs = [x for x in functions.inputs_behind(anchor) if x.size != rows]
    if not inputs:
        return None
    readers = functools.cache(FunctionOf)
    for output in functions.results_after(anchor, inputs[0].size):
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


RULE = Rule({"pow", "rsqrt", "sqrt"}, match, gives=Norm)
