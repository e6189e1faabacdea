"""A short depthwise convolution along one dimension. On a GPU, shifted sums beat cuDNN's kernel."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array

from te_plugin.config import Rule as ConfigRule
from te_plugin.ir.graph import Node, Steps
from te_plugin.ir.linear import flops_of
from te_plugin.ir.matches import (
    Context,
    Decision,
    Match,
    Refusal,
    Replacement,
    Rule,
    leave,
    scope_path,
    type_obstacle,
)
from te_plugin.ir.weights import Weights
from te_plugin.ops.causal_conv.api import depthwise_conv
from te_plugin.passes import policy
from te_plugin.quant.sources import FLOATS
from te_plugin.recipe import BF16
from te_plugin.runtime import resolver

# Each tap is one more shifted read in all three passes. Language models have 3 or 4.
_MOST_TAPS = 8


@dataclasses.dataclass(eq=False, kw_only=True)
class ShortConv(Match):
    path: str

    def decide(self, context: Context) -> Decision:
        if off := policy.switched_off(self.path, context):
            return off
        if not resolver.machine().compute_capabilities:
            return leave("shifted sums replace a convolution only on a GPU, and JAX sees none")
        reason = "shifted sums in plain JAX, in place of cuDNN's grouped convolution"
        return Decision(BF16(), resolver.PLAIN_JAX, reason)

    def replacement(self, decision: Decision, context: Context) -> Replacement | None:
        if not decision.backend:
            return None
        conv, result = self.anchor, self.anchor.outputs[0]
        # Each lists the batch or the kernel's outputs, then the channels, then the tokens.
        own, its, out = conv.params["dimension_numbers"]
        before, after = map(int, conv.params["padding"][0])

        def compute(arrays: Sequence[Array], _: Steps) -> list[Array]:
            x = arrays[0].transpose(own[0], own[2], own[1])
            taps = arrays[1].transpose(its[1], its[2], its[0]).squeeze(0)
            y = depthwise_conv((x, taps, None), (before, after), result.dtype)
            return [y.transpose(np.argsort([out[0], out[2], out[1]]).tolist())]

        return Replacement(list(conv.inputs), [result], compute)

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        return policy.is_switched_by(rule, context.settings)


def _why_no_shifted_sum(conv: Node) -> str | None:
    params, kernel = conv.params, conv.inputs[1]
    outputs, _, *window = (kernel.shape[dim] for dim in params["dimension_numbers"].rhs_spec)
    other = [value.dtype for value in (*conv.inputs, *conv.outputs) if value.dtype not in FLOATS]
    faults = {
        f"runs along {len(window)} dimensions": len(window) != 1,
        "has a stride": any(step > 1 for step in params["window_strides"]),
        "is dilated": any(step > 1 for step in params["rhs_dilation"]),
        "is transposed": any(step > 1 for step in params["lhs_dilation"]),
        "has several outputs for each channel": outputs != params["feature_group_count"],
        f"has more than {_MOST_TAPS} taps": any(size > _MOST_TAPS for size in window),
        **{f"computes in {dtype}": True for dtype in other},
    }
    fault = next((text for text, holds in faults.items() if holds), None)
    return fault and f"only short depthwise convolutions become shifted sums, and it {fault}"


def match(conv: Node, weights: Weights) -> Match | None:
    kernel, params = conv.inputs[1], conv.params
    reads = kernel.shape[params["dimension_numbers"].rhs_spec[1]]
    if params["feature_group_count"] == 1 or reads != 1:
        return None
    weight, flops = weights.get(kernel) or weights.get(conv.inputs[0]), flops_of(conv)
    path = weight.path if weight else scope_path(conv, "conv")
    if why := type_obstacle([conv]) or _why_no_shifted_sum(conv):
        return Refusal(
            anchor=conv, kind="conv", path=path, flops=flops, reason=why, minor=not weight
        )
    return ShortConv(anchor=conv, kind="conv", path=path, flops=flops)


RULE = Rule({"conv_general_dilated"}, match)
