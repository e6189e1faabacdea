"""Adds a weight's gradient to a loop's running total in the GEMM that makes it."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import jax

from te_plugin.runtime import private
from te_plugin.runtime.markers import summable_p
from te_plugin.step import stacks
from te_plugin.step.loops import Loop, Node, Reader, Value, producers, reads, rearranged, replace

Uses = Mapping[Value, int]
Changes = dict[Node, list[Node]]
# A factor goes into a scale, which must stay far from the ends of float32.
_LARGEST_FACTOR = 2.0**16


class _Source(NamedTuple):
    """A value is `factor` times the elements of this one. `unscaled` leaves that factor out."""

    value: Value
    factor: float
    unscaled: Changes


def _with_number(node: Node, value: Value) -> tuple[Value, float] | None:
    """For a result that is an operand times a number, or plus the zero that `sum` starts from."""
    if node.name not in ("add", "mul", "div"):
        return None
    for x, other in [node.inputs, node.inputs[::-1]][: 1 if node.name == "div" else 2]:
        if x.aval != value.aval or (number := other.number) is None:
            continue
        if node.name == "add":
            return (x, 1.0) if number == 0 else None
        if 1 / _LARGEST_FACTOR <= number <= _LARGEST_FACTOR:
            return x, number if node.name == "mul" else 1 / number
    return None


def _source(value: Value, made_by: Mapping[Value, Node], uses: Uses) -> _Source | None:
    """None if anything else reads it on the way."""
    factor, unscaled = 1.0, Changes()
    while uses[value] == 1:
        node = made_by.get(value)
        if node and (earlier := rearranged(node, value)):
            value = earlier
        elif node and (found := _with_number(node, value)):
            unscaled[node] = [node.passing(found[0], value)]
            value, factor = found[0], factor * found[1]
        else:
            return _Source(value, factor, unscaled)
    return None


def _onto(product: Node | None, total: Value, factor: float) -> list[Node]:
    """The nodes that compute `total + factor * product`, if it is a GEMM that can."""
    if product is None or product.name != summable_p.name:
        return []
    if factor != 1 and not product.eqn.params["takes_a_factor"]:
        return []
    onto, shape = product.eqn.params["onto"], product.outputs[0].aval.shape

    def run(total: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        return [onto(total.reshape(shape), factor, *operands)]

    args = [total, *product.inputs[1:]]
    with private.context_of(product.eqn):
        program = jax.make_jaxpr(run)(*(x.aval for x in args))
    return Reader(lambda _: False).in_place_of(product, program, args)


def _add_in_scan(scan: Loop, term: _Source, total: Value, uses: Uses) -> bool:
    """A scan over layers adds each layer's gradient to that layer's slice of the total."""
    stack = next((each for each in scan.stacks if each.result is term.value), None)
    made_by = producers(scan.body)
    if not (stack and stacks.can_carry(scan, stack)):
        return False
    if not (layer := _source(stack.value, made_by, uses)) or layer.value not in made_by:
        return False
    product, before = made_by[layer.value], Value(stack.value.aval)
    if nodes := _onto(product, before, term.factor * layer.factor):
        stack.onto, stack.before = total, before
        replace(scan, layer.unscaled | {product: nodes})
    return bool(nodes)


def sum_in_gemms(loop: Loop) -> bool:
    """Whether any sum was moved. The product is in float32, so only its rounding can change."""
    made_by, uses = producers(loop.body), collections.Counter(reads(loop))
    carried, changes = {c.current for c in loop.carries}, Changes()
    for add in (node for node in loop.body if node.name in ("add", "add_any")):
        if any(x.aval != add.outputs[0].aval for x in add.inputs):
            continue
        for first, second in (add.inputs, add.inputs[::-1]):
            total, term = _source(first, made_by, uses), _source(second, made_by, uses)
            if not (total and term and total.value in carried and total.factor == 1):
                continue
            node = made_by.get(term.value)
            if not (node and stacks.is_local(total.value)):
                continue
            if nodes := _onto(node, total.value, term.factor):
                changes[node] = nodes
            elif not (isinstance(node, Loop) and _add_in_scan(node, term, total.value, uses)):
                continue
            changes |= term.unscaled | {add: [add.passing(second, add.outputs[0])]}
    replace(loop, changes)
    return bool(changes)
