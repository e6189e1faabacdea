"""Walks a recurrence over chunks of tokens, forward and back. It saves one state for each."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from te_plugin.ops.dispatch import SCOPE
from te_plugin.ops.gradients import Differentiable
from te_plugin.ops.recurrence.non_finite import Chunk
from te_plugin.ops.recurrence.reference import Starts, State, Step, Tokens
from te_plugin.runtime.markers import mapped_with
from te_plugin.sharding.meshes import vary, varying_axes

CHUNK = 64

Rows = Float[Array, "batch tokens heads width"]
Chunks = Float[Array, "chunks batch heads tokens width"]
Inputs = tuple[State, Tokens]
# The state before each chunk, the tokens, and where documents start.
Saved = tuple[Array, Tokens, Array]


def _split(x: Rows) -> Chunks:
    """The last chunk is filled with zeros, which leave the state as it is."""
    batch, tokens, *rest = x.shape
    size = max(min(tokens, CHUNK), 1)
    x = jnp.pad(x, [(0, 0), (0, -tokens % size), (0, 0), (0, 0)])
    return x.reshape(batch, x.shape[1] // size, size, *rest).transpose(1, 0, 3, 2, 4)


def _joined(x: Chunks, like: Rows) -> Rows:
    chunks, batch, heads, size, width = x.shape
    rows = x.transpose(1, 0, 3, 2, 4).reshape(batch, chunks * size, heads, width)
    return rows[:, : like.shape[1]]


def _for_each_head(tokens: Tokens, heads: int) -> Tokens:
    """In float32. Neighbouring heads share a query and a key."""
    return jax.tree.map(lambda x: x.astype(jnp.float32).repeat(heads // x.shape[1], 1), tokens)


def _for_each_group(gradient: Array, like: Array) -> Array:
    batch, groups, *rest = like.shape
    shape = batch, groups, gradient.shape[1] // groups, *rest
    return gradient.reshape(shape).sum(2).astype(like.dtype)


@contextlib.contextmanager
def _arithmetic(tokens: Tokens) -> Iterator[None]:
    """On a GPU, "high" is TF32, which has as many bits as a 16-bit result can show."""
    precision = "highest" if tokens.v.dtype == jnp.float32 else "high"
    with (
        jax.default_matmul_precision(precision),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def in_chunks(
    step: Step, state: State, tokens: Tokens, starts: Bool[Array, "batch tokens"]
) -> tuple[Rows, State]:
    """The outputs and the last state. Each array of `tokens` is [batch, tokens, heads, width]."""

    def chunk(state: State, tokens: Tokens, starts: Starts) -> Chunk:
        return Chunk(step, state, _for_each_head(tokens, state.shape[1]), starts)

    def forward(inputs: Inputs, starts: Array, _: object) -> tuple[tuple[Rows, State], Saved]:
        state, tokens = inputs

        def advance(state: State, own: tuple[Tokens, Starts]) -> tuple[State, tuple[Array, State]]:
            after, outputs = chunk(state, *own).forward()
            return after, (outputs.astype(tokens.v.dtype), state)

        with _arithmetic(tokens):
            chunks = jax.tree.map(_split, (tokens, starts))
            state, stacks = lax.scan(advance, state, chunks)
        outputs, states = stacks
        return (_joined(outputs, tokens.v), state), (states, tokens, starts)

    def backward(saved: Saved, cotangents: tuple[Rows | None, State | None]) -> Inputs:
        (states, tokens, starts), (doutputs, dstate) = saved, cotangents
        if doutputs is None:
            doutputs = jnp.zeros_like(tokens.v)
        if dstate is None:
            dstate = vary(jnp.zeros(states.shape[1:], jnp.float32), varying_axes(states))

        def retreat(dstate: State, own: tuple[State, Tokens, Starts, Array]) -> Inputs:
            state, tokens, starts, doutputs = own
            dstate, dtokens = chunk(state, tokens, starts).backward(
                dstate, doutputs.astype(jnp.float32)
            )
            return dstate, jax.tree.map(_for_each_group, dtokens, tokens)

        with _arithmetic(tokens):
            chunks = states, jax.tree.map(_split, tokens), _split(starts), _split(doutputs)
            dstate, dtokens = lax.scan(retreat, dstate, chunks, reverse=True)
        return dstate, jax.tree.map(_joined, dtokens, tokens)

    with jax.named_scope(SCOPE):
        inputs = mapped_with(state, (tokens, starts)), tokens
        return Differentiable(forward, backward)(inputs, starts[:, :, None, None])
