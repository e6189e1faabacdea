"""Reads many delayed scales, and advances their histories, together in a few launches."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_plugin.ops.pack.op import PACK, UNPACK
from te_plugin.quant import scaling
from te_plugin.quant.formats import History
from te_plugin.runtime.resolver import Backend


class Tracked(NamedTuple):
    """One operand's state, this step's amax or -1 if it did not run, and its format's limit."""

    scale: jax.Array
    amax_history: jax.Array
    amax: jax.Array
    limit: float


def copy_all(backend: Backend, scales: Sequence[jax.Array]) -> list[jax.Array]:
    """Copies in the step's temporary memory, whose addresses are the same in every step.

    Those of the state are not: a donated scale's buffer goes to whichever scalar result comes
    first, such as the loss. XLA records a launch again whenever one of its addresses moves.
    """
    return UNPACK.on(backend)(PACK.on(backend)(scales), shapes=tuple(x.shape for x in scales))


def advance_rows(
    scale: jax.Array, history: jax.Array, newest: jax.Array, limit: np.ndarray, rule: History
) -> tuple[jax.Array, jax.Array]:
    """A row whose layer did not run stays as it is."""
    skipped = newest < 0
    next_scale, rotated = scaling.advance(scale, history, newest, limit, rule)
    return jnp.where(skipped, scale, next_scale), jnp.where(skipped[:, None], history, rotated)


def advance_all(
    backend: Backend, tracked: Sequence[Tracked], rule: History
) -> list[tuple[jax.Array, jax.Array]]:
    """The next scale and history of each."""
    scales, histories, amaxes, limits = zip(*tracked, strict=True)
    limit = np.repeat(np.array(limits, np.float32), [scale.size for scale in scales])
    scale, newest, history = jnp.split(
        PACK.on(backend)(scales + amaxes + histories), [limit.size, 2 * limit.size]
    )
    scale, history = advance_rows(scale, history.reshape(-1, rule.length), newest, limit, rule)
    parts = UNPACK.on(backend)(
        jnp.concatenate([scale, history.ravel()]),
        shapes=tuple(x.shape for x in scales + histories),
    )
    return list(zip(parts[: len(scales)], parts[len(scales) :], strict=True))
