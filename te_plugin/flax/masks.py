"""Transformer Engine's mask types and windows, as the keys that each query may see."""

import dataclasses
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from te_plugin.errors import UsageError, check_choice
from te_plugin.flax.parts import spelled
from te_plugin.ops.attention.visibility import Visibility, places
from te_plugin.runtime.tracing import is_array

_TYPES = (
    *("no_mask", "padding", "causal", "padding_causal", "causal_padding"),
    *("causal_bottom_right", "bottom_right_causal"),
    *("padding_causal_bottom_right", "causal_padding_bottom_right"),
    *("bottom_right_causal_padding", "bottom_right_padding_causal"),
)


def like_scores(x: jax.Array, role: str, scores: tuple[int, ...]) -> jax.Array:
    if not is_array(x):
        raise UsageError(f"The {role} is a {type(x).__name__}. Pass an array like {scores}.")
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise UsageError(f"The {role} is {x.shape}. It must broadcast to the scores, {scores}.")
    return jnp.reshape(x, shape)


def warn_of_mask(kind: str, repair: str) -> None:
    warnings.warn(
        f"A mask was given under {kind}. te.flax hides the keys where it is true, while "
        f"Transformer Engine drops it. Leave it out, or use {repair}.",
        stacklevel=2,
    )


@dataclasses.dataclass(frozen=True)
class Masking:
    """A query sees the keys from `left` places before it to `right` after. None is no limit."""

    name: str
    left: int | None
    right: int | None

    @classmethod
    def of(cls, mask_type: str, window: Sequence[int] | None) -> "Masking":
        name = spelled(mask_type)
        check_choice("attention mask type", name, _TYPES)
        window = (-1, -1) if window is None else window
        if not isinstance(window, Sequence) or [type(size) for size in window] != [int, int]:
            raise UsageError(
                f"window_size is {window!r}. Give (left, right), with -1 for no limit."
            )
        left, right = (None if size < 0 else size for size in window)
        return cls(name, left, 0 if "causal" in name else right)

    def visible(
        self, mask: jax.Array | None, scores: tuple[int, ...], start: jax.Array | None = None
    ) -> Visibility:
        """A true `mask` hides. `start` is the first query's place among the keys, when decoding."""
        queries, keys = scores[2:]
        shown = None if mask is None else like_scores(mask, "mask", scores) == 0
        if shown is None and "padding" in self.name and start is None:
            raise UsageError(
                f"The mask type {self.name!r} needs a mask of [batch, 1, queries, keys], which is "
                "true where a key is hidden. Pass one, or use 'causal' or 'no_mask'."
            )
        if shown is not None and "padding" not in self.name:
            warn_of_mask(f"the mask type {self.name!r}", "'padding' or 'padding_causal'")

        shift: jax.Array | int = 0 if start is None else start
        if start is None and "bottom_right" in self.name:
            shift = keys - queries
            if shown is not None and "padding" in self.name:
                whole = jnp.broadcast_to(shown, (*shown.shape[:2], queries, keys))
                shift = (whole.any(2).sum(-1) - whole.any(3).sum(-1))[..., None, None]
        visible = Visibility() if shown is None else Visibility.where(shown)
        if isinstance(shift, int):
            low = None if self.right is None else -self.right - shift
            return visible & Visibility(
                None, (), low, None if self.left is None else self.left - shift
            )
        ahead = places(keys, 3) - places(queries, 2) - shift
        if self.left is not None:
            visible &= Visibility.where(ahead >= -self.left)
        return visible if self.right is None else visible & Visibility.where(ahead <= self.right)
