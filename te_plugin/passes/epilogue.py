"""What follows a matmul, and can go into its GEMM: a bias, a rounding and a residual."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from te_plugin.ir import layouts
from te_plugin.ir.graph import Node, Origin
from te_plugin.ir.layouts import NoLayoutError
from te_plugin.ir.linear import FEATURES, Linear
from te_plugin.ir.views import View
from te_plugin.ir.weights import Weights, stored_vector
from te_plugin.quant.sources import FLOATS


class Residual(NamedTuple):
    """`total` is the epilogue's output plus `addend`."""

    addend: View
    total: View
    add: Node


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Layouts are in terms of the matmul's axes. `trail` has each value up to the output."""

    trail: tuple[View, ...]
    bias: View | None = None
    residual: Residual | None = None

    @property
    def output(self) -> View:
        return self.trail[-1]


def _is_bias(addend: View, linear: Linear) -> bool:
    """With a single token, data is a residual, which keeps its precision."""
    if addend.value.dtype not in FLOATS or not addend.layout:
        return False
    by_feature = not layouts.without(addend.layout, linear.axis(FEATURES))
    return by_feature and (linear.contraction.m > 1 or addend.value.origin != Origin.DATA)


def epilogue_of(linear: Linear, weights: Weights, taken: set[Node]) -> Epilogue:
    """`taken` has the sums that are some matmul's bias already, and gains this one's."""
    trail = [linear.output]
    found = Epilogue(tuple(trail))
    if linear.contraction.batch:
        return found
    while (user := trail[-1].value.only_user) and user.name != "pvary" and user not in taken:
        view = trail[-1]
        if later := view.ahead(user):
            rounds = later.value.dtype != view.value.dtype
            if later.factor != 1 or (rounds and view.value.dtype != jnp.float32):
                break
            trail.append(later)
            found = dataclasses.replace(found, trail=tuple(trail)) if rounds else found
            continue
        if user.name != "add" or user.outputs[0].size != view.value.size:
            break
        total = view.result_of(user)
        try:
            addend = total.operands()[user.inputs[0] is view.value]
            vector = stored_vector(addend, weights)
            is_bias = not found.bias and _is_bias(vector, linear)
        except NoLayoutError:
            break
        if not is_bias:
            whole = addend.value.size == view.value.size
            return dataclasses.replace(
                found, residual=Residual(addend, total, user) if whole else None
            )
        taken.add(user)
        trail.append(total)
        found = Epilogue(tuple(trail), vector)
    return found
