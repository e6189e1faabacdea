"""Attention on queries, keys and values that lie side by side, as one projection made them.

cuDNN needs three arrays, so XLA would copy them apart, and copy their gradients together again.
Our kernel reads and writes them where they are.
"""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from te_plugin.ops.attention import hopper, reference
from te_plugin.ops.attention.op import BY_SCORE, BY_TOKEN, named
from te_plugin.ops.attention.spec import AttentionSpec, Joined, LogSumExp, Queries
from te_plugin.ops.dispatch import SCOPE, Op
from te_plugin.ops.gradients import Differentiable
from te_plugin.runtime.markers import as_dot_result
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding.wrapper import DimNames

_BY_PART = "b _ _ h _"


def _plain_forward(joined: Joined, spec: AttentionSpec) -> tuple[Queries, LogSumExp]:
    query, key, value = jnp.unstack(joined, axis=2)
    return reference.forward(query, key, value, spec)


def _plain_backward(
    joined: Joined, spec: AttentionSpec, out: Queries, log_sum: LogSumExp, dy: Queries
) -> Joined:
    query, key, value = jnp.unstack(joined, axis=2)
    grads = reference.backward(query, key, value, spec, out, log_sum, dy, bias_grad=False)
    return jnp.stack([grads.query, grads.key, grads.value], 2)


def _operand_names(joined: Joined, spec: AttentionSpec) -> dict[str, PyTree]:
    return {"projection": named(joined, _BY_PART), "mask": named(spec, BY_SCORE)}


def _forward_names(results: tuple[Queries, LogSumExp], *arrays: PyTree) -> DimNames:
    out, log_sum = results
    return DimNames(_operand_names(*arrays), (named(out, BY_TOKEN), named(log_sum, BY_SCORE)))


def _backward_names(grad: Joined, *arrays: PyTree) -> DimNames:
    out, log_sum = named(arrays[2], BY_TOKEN), named(arrays[3], BY_SCORE)
    saved = {"output": out, "log-sum-exp": log_sum, "gradient": out}
    return DimNames(_operand_names(*arrays[:2]) | saved, named(grad, _BY_PART))


JOINED_FORWARD = Op("joined_attention", [hopper.JOINED_FORWARD], _plain_forward, _forward_names)
JOINED_BACKWARD = Op(
    "joined_attention_backward", [hopper.JOINED_BACKWARD], _plain_backward, _backward_names
)


@jax.named_scope(SCOPE)
def attend_joined(backend: Backend, joined: Joined, spec: AttentionSpec) -> Queries:
    """Attention with its gradient. The spec has nothing that could be trained."""
    assert spec.bias is None and spec.sinks is None

    def forward(joined: Joined, spec: AttentionSpec, needs: bool | None) -> PyTree:
        out, log_sum = JOINED_FORWARD.on(backend)(joined, spec)
        if needs is not None:
            # A remat policy that saves matmuls then saves these, and the forward kernel runs once.
            out, log_sum = as_dot_result(out), as_dot_result(log_sum)
        return out, (joined, spec, out, log_sum)

    def backward(saved: PyTree, dy: Queries) -> Joined:
        joined, spec, out, log_sum = saved
        return JOINED_BACKWARD.on(backend)(joined, spec, out, log_sum, dy)

    return Differentiable(forward, backward)(joined, spec)
