"""A gather of tokens for experts. It is right for any index, and its gradient needs no atomics."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from te_plugin.ir import layouts
from te_plugin.ir.graph import Arrays, Node, Steps, Value
from te_plugin.ir.groups import RowMove
from te_plugin.ir.layouts import arranged, relaid, size_of
from te_plugin.ir.matches import Context, Pattern, Replacement, Survey
from te_plugin.ir.proofs import require
from te_plugin.ir.views import View
from te_plugin.layers.experts.routing import experts_near, path_beside
from te_plugin.layers.experts.rows import ROWS, WIDTH, as_rows
from te_plugin.ops.segment_sum.lookup import looked_up
from te_plugin.quant.sources import rows_at
from te_plugin.runtime.resolver import Backend
from te_plugin.symbolic.lookups import Picks, RowGather, row_gather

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


@dataclasses.dataclass(eq=False)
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
    def axes(self) -> tuple[layouts.Layout, layouts.Layout]:
        width = layouts.whole(WIDTH, self.output.shape[-1])
        return layouts.without(self.tokens.layout, width), width

    def matrix(self, arrays: Arrays) -> Float[Array, "tokens width"]:
        return arranged(arrays[self.tokens.value], self.tokens.layout, self.axes)

    def picks(self, arrays: Arrays) -> Picks:
        picks = [gather.picks(arrays[gather.indices]) for gather in self.gathers]
        tokens, rows = self.axes[0], layouts.whole(ROWS, self.gathers[-1].table.shape[0])
        if tokens != rows:
            count = jnp.arange(size_of(tokens), dtype=jnp.int32)
            repeated = relaid(count, tokens, rows, (size_of(rows),))
            picks.append(Picks(repeated, repeated, None))
        return functools.reduce(_through, picks)

    def replacement(self, backend: Backend, context: Context) -> Replacement:

        def compute(given: Sequence[Array], _: Steps) -> list[Array]:
            arrays = dict(zip(self.inputs, given, strict=True))
            tokens, (read, returned, spoiled) = self.matrix(arrays), self.picks(arrays)
            rows = rows_at(tokens, read).astype(self.output.dtype)
            rows = rows if spoiled is None else jnp.where(spoiled[:, None], jnp.nan, rows)
            return [looked_up(backend, tokens, returned, rows, False)[0].reshape(self.output.shape)]

        return Replacement(self.inputs, [self.output], compute)


def _gather_of_data(node: Node | None, survey: Survey) -> RowGather | None:
    gather = row_gather(node)
    return gather if gather and gather.has_plain_fill and not survey.get(gather.table) else None


def _back_to_tokens(gather: RowGather, survey: Survey) -> tuple[list[RowGather], View]:
    """It and the gathers that made its table, and the rows that the last one's table repeats."""
    width = gather.table.shape[1]
    table = as_rows(gather.table, width)
    tokens = table.compact()
    if layouts.without(layouts.whole(WIDTH, width), tokens.layout):
        tokens = table
    inner = _gather_of_data(tokens.value.producer, survey)
    if not inner or tokens.layout != table.layout or inner.table.shape[1] != width:
        return [gather], tokens
    gathers, tokens = _back_to_tokens(inner, survey)
    return [gather, *gathers], tokens


def match(node: Node, survey: Survey) -> Dispatch:
    gather = require(_gather_of_data(node, survey))
    kind, reason, experts = "dispatch", _APART, experts_near(node.outputs[0], survey, onward=True)
    if not experts:
        kind, reason = "combine", _UNPROVED
        experts = require(experts_near(gather.table, survey, onward=False))
    gathers, tokens = _back_to_tokens(gather, survey)
    path, output = path_beside(experts, kind), node.outputs[0]
    return Dispatch(node, kind, path, experts, output, reason, gathers, tokens, nodes=[node])


RULE = Pattern({"custom_vjp_call", "gather"}, match)
