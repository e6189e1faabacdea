"""The matmuls and convolutions that no other rule has taken. They are only reported."""

from te_plugin.ir import views
from te_plugin.ir.convolutions import why_no_matmul
from te_plugin.ir.graph import Node
from te_plugin.ir.linear import flops_of
from te_plugin.ir.matches import Refusal, Rule, scope_path
from te_plugin.ir.weights import Weights

_REPAIR = "is a frozen weight, pass it in floating point among the parameters, under stop_gradient"
_NO_PARAMETER = f"neither operand is a parameter; if one {_REPAIR}"
_NO_KERNEL = f"its kernel is no parameter; if it {_REPAIR}"


def match(node: Node, weights: Weights) -> Refusal | None:
    if node.name == "dot_general" and not views.contracts(node):
        return None
    weight = next(filter(None, map(weights.get, node.inputs[::-1])), None)
    if node.name == "conv_general_dilated":
        kind, reason = "conv", why_no_matmul(node) or _NO_KERNEL
    elif node.name == "ragged_dot_general":
        kind, reason = "ragged_dot", _NO_PARAMETER
    else:
        kind, reason = (
            "matmul" if node.params["dimension_numbers"][1][0] else "dense",
            _NO_PARAMETER,
        )
    return Refusal(
        anchor=node,
        kind=kind,
        path=weight.path if weight else scope_path(node, kind),
        flops=flops_of(node),
        reason=reason,
        minor=weight is None,
    )


RULE = Rule({"conv_general_dilated", "dot_general", "ragged_dot_general"}, match)
