"""Which keys each query may attend to."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from te_plugin.quant.pytrees import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    """A key is visible where all of these allow it.

    `mask` is boolean, and broadcasts to [batch, heads, queries, keys]. `causal` hides keys after
    the query, and `window` those that are that many or more places before it.
    """

    mask: jax.Array | None = None
    causal: bool = static(default=False)
    window: int | None = static(default=None)

    def __and__(self, other: "Visibility") -> "Visibility":
        masks = [each.mask for each in (self, other) if each.mask is not None]
        windows = [each.window for each in (self, other) if each.window is not None]
        mask = functools.reduce(jnp.logical_and, masks) if masks else None
        return Visibility(mask, self.causal or other.causal, min(windows, default=None))

    def dense(self, queries: int, keys: int) -> jax.Array:
        """All of it as one mask."""
        shape = (1, 1, queries, keys)
        behind = lax.broadcasted_iota(int, shape, 2) - lax.broadcasted_iota(int, shape, 3)
        parts = [
            behind >= 0 if self.causal else None,
            None if self.window is None else behind < self.window,
            self.mask,
        ]
        present = [part for part in parts if part is not None]
        return functools.reduce(jnp.logical_and, present, jnp.ones(shape, bool))

    def blind_rows(self, queries: int, keys: int) -> jax.Array | None:
        """[batch, heads, queries, 1], true where no key is visible. None if that cannot happen."""
        if self.mask is None and (self.window is None or queries < keys + self.window):
            return None
        return ~self.dense(queries, keys).any(-1, keepdims=True)


def by_query(rows: jax.Array) -> jax.Array:
    """[batch, heads, queries, 1] in the layout of the queries, [batch, queries, heads, 1]."""
    return jnp.swapaxes(rows, 1, 2)
