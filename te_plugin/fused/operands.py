"""What a chain takes and gives, and the changes of shape that some recipes need."""

import math
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.fused.dense_gemms import Rows
from te_plugin.fused.stage import Weights
from te_plugin.ops.grouped_matmul.types import Groups
from te_plugin.quant.sources import GatedSum

T = TypeVar("T")


class Routing(NamedTuple, Generic[T]):
    """How tokens become experts' rows, and back. Each array has an entry for each row.

    `read`, `returned` and `summed` are tokens or -1, as in a Grouping. `factor` multiplies the last
    stage's input, which is the same as weighting its result.
    """

    read: T | None = None
    returned: T | None = None
    summed: T | None = None
    factor: T | None = None


class Operands(NamedTuple, Generic[T]):
    """`inputs` is the first stage's x, with the linear factor of a gated activation.

    With `group_sizes`, every kernel is a stack, and each run of rows meets one matrix of it.

    `summands` add up to a norm's input. Its kernel reads them in place of that input, which then
    only takes the gradient, and so need not be computed.
    """

    inputs: tuple[T, ...]
    weights: tuple[tuple[Weights[T], ...], ...]
    gamma: T | None = None
    beta: T | None = None
    group_sizes: T | None = None
    routing: Routing[T] = Routing()
    summands: GatedSum | None = None


class Outputs(NamedTuple):
    """`projected` has None where the next stage has swallowed an output.

    `passed` is a norm's input, unchanged. Its later consumers read it from here, so that their
    gradient comes back here and the norm's backward kernel can add it.

    `branches` has each gated projection's result before its gate, with no gradient.
    """

    projected: tuple[tuple[Rows | None, ...], ...]
    normalized: Rows | None = None
    passed: Rows | None = None
    branches: tuple[tuple[Rows | None, ...], ...] = ()


def with_flat_tokens(operands: Operands[Array]) -> Operands[Array]:
    def rows(x: Array) -> Array:
        return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    def vectors(x: Array) -> Array:
        return rows(x) if x.ndim > 1 else x

    def own(w: Weights[Array]) -> Weights[Array]:
        return w._replace(residual=jax.tree.map(rows, w.residual), end=jax.tree.map(vectors, w.end))

    given = operands.summands
    return operands._replace(
        inputs=jax.tree.map(rows, operands.inputs),
        weights=tuple(tuple(map(own, ws)) for ws in operands.weights),
        gamma=jax.tree.map(vectors, operands.gamma),
        beta=jax.tree.map(vectors, operands.beta),
        summands=given and GatedSum(rows(given.x), vectors(given.gate), rows(given.branch)),
    )


def with_aligned_rows(operands: Operands[Array], length: int) -> Operands[Array]:
    read, sizes = operands.routing.read, operands.group_sizes
    assert read is not None and sizes is not None
    groups = Groups.of(sizes, len(read))

    def spread(x: Array) -> Array:
        return groups.spread(x, length, -1 if jnp.issubdtype(x.dtype, jnp.integer) else 0)

    weights = tuple(
        tuple(w._replace(bias_index=jax.tree.map(spread, w.bias_index)) for w in ws)
        for ws in operands.weights
    )
    starts, ends = groups.aligned(length)
    routing = jax.tree.map(spread, operands.routing)
    return operands._replace(weights=weights, group_sizes=ends - starts, routing=routing)
