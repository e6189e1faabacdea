"""Advances many delayed-scaling histories together, in a few launches."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.casts import History
from te_plugin.numerics import scaling
from te_plugin.ops.dimensions import on_every_device
from te_plugin.ops.dispatch import op


@op("pack", on_every_device)
def pack(parts: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([part.ravel() for part in parts])


@op("unpack", on_every_device)
def unpack(whole: jax.Array, *, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    parts = jnp.split(whole, ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


class Tracked(NamedTuple):
    """One operand's state, this step's amax, and the largest value of its format."""

    scale: jax.Array
    amax_history: jax.Array
    amax: jax.Array
    limit: float


def advance_all(
    backend: str, tracked: Sequence[Tracked], rule: History
) -> list[tuple[jax.Array, jax.Array]]:
    """The next scale and history of each."""
    scales, histories, amaxes, limits = zip(*tracked, strict=True)
    limit = np.repeat(np.array(limits, np.float32), [scale.size for scale in scales])
    scale, newest, history = jnp.split(
        pack(backend, scales + amaxes + histories), [limit.size, 2 * limit.size]
    )
    scale, history = scaling.advance(scale, history.reshape(-1, rule.length), newest, limit, rule)
    parts = unpack(
        backend,
        jnp.concatenate([scale, history.ravel()]),
        shapes=tuple(x.shape for x in scales + histories),
    )
    return list(zip(parts[: len(scales)], parts[len(scales) :], strict=True))
