"""A gather of tokens for experts. It is right for any index, and its gradient needs no atomics."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from te_plugin.ir import layouts
from te_plugin.ir.graph import Node, Steps, Value
from te_plugin.ir.groups import Arrays, RowMove
from te_plugin.ir.layouts import NoLayoutError, arranged, relaid, size_of
from te_plugin.ir.lookups import Picks, RowGather, row_gather
from te_plugin.ir.matches import Context, Decision, Replacement, Rule, Survey
from te_plugin.ir.views import View
from te_plugin.layers.experts.routing import experts_near, path_beside
from te_plugin.layers.experts.rows import ROWS, WIDTH, as_rows
from te_plugin.ops.segment_sum.lookup import looked_up
from te_plugin.ops.segment_sum.reference import rows_at

_APART = "its gradient is summed by token, in a fixed order"
_UNPROVED = (
    f"{_APART}; it is not fused, as its index is not provably a permutation; make that an argsort"
)


def _through(outer: Picks, inner: Picks) -> Picks:
    """`outer` takes rows of a table that `inner` has made."""
    read, returned = (rows_at(inner[i] + 1, outer[i]) - 1 for i in (0, 1))  # type: ignore[operator, arg-type]
    spoiled = outer.spoiled
    if inner.spoiled is not None:
        spoiled = rows_at(inner.spoiled, outer.read) | (False if spoiled is None else spoiled)
    return Picks(read, returned, spoiled)


@dataclasses.dataclass(eq=False, kw_only=True)
class Dispatch(RowMove):
    """Each of `gathers` takes rows of the next one's result, and the last of `tokens`, repeated.

    The layout of `tokens` is in terms of the rows and the width of that last table.
    """

    gathers: Sequence[RowGather]
    tokens: View

    @property
    def inputs(self) -> list[Value]:
        return [self.tokens.value, *(gather.indices for gather in self.gathers)]

    @property
    def _axes(self) -> tuple[layouts.Layout, layouts.Layout]:
        width = layouts.whole(WIDTH, self.output.shape[-1])
        return layouts.without(self.tokens.layout, width), width

    def matrix(self, arrays: Arrays) -> Float[Array, "tokens width"]:
        return arranged(arrays[self.tokens.value], self.tokens.layout, self._axes)

    def picks(self, arrays: Arrays) -> Picks:
        picks, *others = (gather.picks(arrays[gather.indices]) for gather in self.gathers)
        tokens, rows = self._axes[0], layouts.whole(ROWS, self.gathers[-1].table.shape[0])
        if tokens != rows:
            repeated = relaid(
                jnp.arange(size_of(tokens), dtype=jnp.int32), tokens, rows, (size_of(rows),)
            )
            others.append(Picks(repeated, repeated, None))
        for inner in others:
            picks = _through(picks, inner)
        return picks

    def replacement(self, decision: Decision, context: Context) -> Replacement | None:
        if not (backend := decision.backend):
            return None

        def compute(given: Sequence[Array], _: Steps) -> list[Array]:
            arrays = dict(zip(self.inputs, given, strict=True))
            tokens, (read, returned, spoiled) = self.matrix(arrays), self.picks(arrays)
            rows = rows_at(tokens, read).astype(self.output.dtype)
            rows = rows if spoiled is None else jnp.where(spoiled[:, None], jnp.nan, rows)
            return [looked_up(backend, tokens, returned, rows, False)[0].reshape(self.output.shape)]

        return Replacement(self.inputs, [self.output], compute)


def _repeated(table: View) -> View:
    """What the table repeats the rows of."""
    source, width = table.compact(), layouts.whole(WIDTH, table.value.shape[1])
    return table if layouts.without(width, source.layout) else source


def match(node: Node, weights: Survey) -> Dispatch | None:
    gather = row_gather(node)
    if not gather or not gather.has_plain_fill or weights.get(gather.table):
        return None
    kind, reason, experts = "dispatch", _APART, experts_near(node.outputs[0], weights, onward=True)
    if not experts:
        kind, reason = "combine", _UNPROVED
        experts = experts_near(gather.table, weights, onward=False)
    if not experts:
        return None
    gathers = [gather]
    try:
        while True:
            table = as_rows(gathers[-1].table, gather.table.shape[1])
            tokens = _repeated(table)
            inner = row_gather(tokens.value.producer) if tokens.layout == table.layout else None
            if not inner or not inner.has_plain_fill or weights.get(inner.table):
                break
            if inner.table.shape[1] != gather.table.shape[1]:
                break
            gathers.append(inner)
    except NoLayoutError:
        return None
    return Dispatch(
        anchor=node,
        nodes=[node],
        kind=kind,
        path=path_beside(experts, kind),
        experts=experts,
        output=node.outputs[0],
        reason=reason,
        gathers=gathers,
        tokens=tokens,
    )


RULE = Rule({"custom_vjp_call", "gather"}, match)
