"""Flash attention, through JAX's cuDNN binding."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, PyTree

from te_plugin.ops.attention.reference import Bias, Keys, Mask, Queries
from te_plugin.ops.attention.visibility import Visibility, by_query
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import CUDA, Call, Implementation, Requirements
from te_plugin.sharding.meshes import partly_manual

DTYPES = (jnp.bfloat16, jnp.float16)
_DETERMINISM_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")


def _declines(call: Call, machine: Capabilities) -> str | None:
    query, key, value = call.operands[:3]
    width = query.shape[-1]
    hopper = machine.compute_capability == (9, 0) and (machine.cudnn_version or ()) >= (9, 5)
    widest, lengths = 256 if hopper else 128, (query.shape[1], key.shape[1])
    if query.dtype not in DTYPES:
        return f"cuDNN takes bfloat16 and float16, not {query.dtype}"
    if width % 8 or width > widest or value.shape[-1] != width:
        found = width if value.shape[-1] == width else f"{width} and {value.shape[-1]}"
        return f"cuDNN takes one head size, in steps of 8 up to {widest} here, not {found}"
    if min(lengths) < 2:
        return f"cuDNN takes lengths from 2, not {lengths}"
    if call.biased and not hopper:
        return "the gradient of a bias is taken from cuDNN only on Hopper, from cuDNN 9.5"
    for flag in _DETERMINISM_FLAGS:
        if machine.xla_flag(flag) in (True, "1"):
            return f"XLA_FLAGS has --{flag}, and cuDNN's backward pass may add in any order"
    return partly_manual(query)


def _looped_under_vmap(fn: Callable[..., Array]) -> Callable[..., Array]:
    """JAX's own batching of cuDNN fails unless every operand is batched, and none broadcast."""

    def forward(*arrays: PyTree) -> tuple[Array, PyTree]:
        structures = []

        def flat(*arrays: PyTree) -> PyTree:
            y, pull_back = jax.vjp(fn, *arrays)
            structures.append(jax.tree.structure(pull_back))
            return y, jax.tree.leaves(pull_back)

        y, residuals = sequential_vmap(flat)(*arrays)
        return y, jax.tree.unflatten(structures[0], residuals)

    def backward(pull_back: PyTree, dy: Array) -> tuple[PyTree, ...]:
        # The mask comes last, and has no gradient.
        return *sequential_vmap(lambda pull_back, dy: pull_back(dy)[:-1])(pull_back, dy), None

    looped = jax.custom_vjp(lambda *arrays: sequential_vmap(fn)(*arrays))
    looped.defvjp(forward, backward)
    return looped


def _with_dropout(
    key: Keys, value: Keys, bias: Bias | None, mask: Mask, kept: Mask
) -> tuple[Keys, Keys, Bias | None, Mask]:
    """Exact dropout: a dropped weight goes to a second copy of its key, whose value is zero.

    cuDNN's own dropout takes a fixed seed through JAX, so it cannot follow a PRNG key.
    """
    return (
        jnp.concatenate([key, key], 1),
        jnp.concatenate([value, jnp.zeros_like(value)], 1),
        None if bias is None else jnp.concatenate([bias, bias], -1),
        jnp.concatenate([mask & kept, mask & ~kept], -1),
    )


def _with_even_lengths(
    query: Queries,
    key: Keys,
    value: Keys,
    bias: Bias | None,
    visible: Visibility,
    kept: Mask | None,
) -> tuple[Queries, Keys, Keys, Bias | None, Visibility, Mask | None]:
    """JAX trains on no odd length, so add a query that is dropped, or a key that is hidden."""
    queries, keys = query.shape[1], key.shape[1]

    def longer(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)])

    def wider(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, 0), *((0, n % 2 * (n > 1)) for n in x.shape[2:])], "edge")

    bias, visible, kept = jax.tree.map(wider, (bias, visible, kept))
    if keys % 2 and not (visible.causal and queries <= keys):
        real = (jnp.arange(keys + 1) < keys)[None, None, None]
        visible = dataclasses.replace(
            visible, mask=real if visible.mask is None else visible.mask & real
        )
    return longer(query), longer(key), longer(value), bias, visible, kept


def attention(
    query: Queries,
    key: Keys,
    value: Keys,
    bias: Bias | None,
    visible: Visibility,
    kept: Mask | None,
    *,
    scale: float,
    kernel: Callable[..., Queries],
) -> Queries:
    lengths = query.shape[1], key.shape[1]
    if lengths[0] % 2 or lengths[1] % 2:
        padded = _with_even_lengths(query, key, value, bias, visible, kept)
        return attention(*padded, scale=scale, kernel=kernel)[:, : lengths[0]]
    causal, blind = visible.causal and kept is None, visible.blind_rows(*lengths)
    plain = visible.mask is None and bias is None and kept is None
    windowed = plain and causal and visible.window is not None and lengths[0] == lengths[1]
    mask: PyTree = None
    if not (plain and (windowed or visible.window is None)):
        mask = visible.dense(*lengths)
        # cuDNN's gradient is wrong in a row with no visible key, so such a row sees them all.
        mask = mask if blind is None else mask | blind
    if bias is not None:
        # It is also wrong where the whole row's bias is huge. Softmax ignores a shift.
        floor = jnp.finfo(bias.dtype).min
        peak = lax.stop_gradient(jnp.where(mask, bias, floor).max(-1, keepdims=True))
        bias = jnp.where(mask, jnp.maximum(bias - peak, -3e4), -3e4).astype(query.dtype)
    if kept is not None:
        key, value, bias, mask = _with_dropout(key, value, bias, mask, kept)

    flash = functools.partial(
        kernel,
        scale=scale,
        is_causal=causal,
        local_window_size=(visible.window - 1, 0) if visible.window and windowed else None,
    )
    out = _looped_under_vmap(flash)(query, key, value, bias, mask)
    return out if blind is None else jnp.where(by_query(blind), 0, out)


def _in_plain_jax(
    query: Queries, key: Keys, value: Keys, *rest: PyTree, **options: PyTree
) -> Queries:
    """What cuDNN computes from the same arguments."""
    wide = (x.astype(jnp.float32) for x in (query, key, value))
    return jax.nn.dot_product_attention(*wide, *rest, **options).astype(query.dtype)


FLASH = Implementation(
    "cudnn",
    CUDA,
    functools.partial(
        attention, kernel=functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    ),
    Requirements(compute_capability=(8, 0), cudnn=(9, 2)),
    _declines,
    preview=functools.partial(attention, kernel=_in_plain_jax),
)
