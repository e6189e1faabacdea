"""A maximum of the scores that a model only looks at, as QK-clip does."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from te_plugin.ir import layouts
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import Layout
from te_plugin.ir.views import View
from te_plugin.layers.attention.masks import MaskReader
from te_plugin.layers.attention.walks import ahead, between
from te_plugin.symbolic import expressions
from te_plugin.symbolic.expressions import Expr
from te_plugin.symbolic.ranges import is_float

_MAX_OPS = 8


class Maximum(NamedTuple):
    """`reduce` gives the largest `operand`, of the leaf `product`, for each place of `rows`."""

    reduce: Node
    rows: Layout
    operand: Expr
    product: Expr

    @property
    def leaves(self) -> list[Expr]:
        """The others."""
        others = self.operand.leaves - {self.product}
        return [part for part in self.operand.parts() if part in others]


def _gets_no_gradient(value: Value, ends: Collection[Node], depth: int = _MAX_OPS) -> bool:
    def gives_none(user: Node) -> bool:
        if user.name in ("debug_callback", "debug_print", "stop_gradient") or user in ends:
            return True
        plain = depth > 0 and user.name != "outputs" and not user.has_effects
        return plain and all(_gets_no_gradient(each, ends, depth - 1) for each in user.outputs)

    return not is_float(value.dtype) or all(map(gives_none, value.users))


def _is_stopped(expr: Expr) -> bool:
    if expr.op == "stop_gradient" or not is_float(expr.dtype):
        return True
    return not expr.view and all(map(_is_stopped, expr.args))


def maxima_of(
    product: View, keys: Layout, output: Value, members: Collection[Node]
) -> Iterator[Maximum]:
    """Those that something reads besides the attention, which has these nodes and this output."""
    reader, leaf = MaskReader(), expressions.array(product)
    for view in dict.fromkeys(ahead(product, _MAX_OPS)):
        for reduce in (user for user in view.value.users if user.name == "reduce_max"):
            # The softmax's own peak may be the one.
            rest = between([product.value], [output], {reduce})
            own = {reduce, *members} - rest - {product.value.producer}
            read = any(user not in members for node in own for user in node.outputs[0].users)
            kept = (dim for d, dim in enumerate(view.dims) if d not in reduce.params["axes"])
            found = Maximum(reduce, layouts.joined(*kept), reader.read(view), leaf)
            if not read or leaf not in found.operand.leaves:
                continue
            sources = [each.view.value for each in found.leaves if each.view]
            apart = product.value not in sources and not between([product.value], sources)
            stopped = _is_stopped(found.operand) or _gets_no_gradient(reduce.outputs[0], rest)
            if apart and stopped and layouts.without(keys, found.rows) == keys:
                yield found
