"""The softmax of attention scores."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from te_plugin.errors import UsageError, check_choice
from te_plugin.flax.masks import like_scores, warn_of_mask
from te_plugin.flax.parts import spelled
from te_plugin.ops.arguments import float_array
from te_plugin.ops.softmax.api import SoftmaxType, softmax


def sink_kind(softmax_type: object) -> str:
    kind = spelled(softmax_type).removesuffix("_softmax")
    check_choice("softmax_type", kind, ["vanilla", "off_by_one", "learnable"])
    return kind


def _kinds(fusion_type: object, softmax_type: object) -> tuple[SoftmaxType, str]:
    """The mask's and the sink's."""
    name, other = spelled(fusion_type).upper(), spelled(softmax_type).upper()
    check_choice("softmax_fusion_type", name, SoftmaxType.__members__)
    if other not in SoftmaxType.__members__:
        return SoftmaxType[name], sink_kind(softmax_type)
    if name not in ("SCALED", other):
        raise UsageError(f"softmax_fusion_type is {name}, and softmax_type {other}. Give only one.")
    return SoftmaxType[other], "vanilla"


def _with_column(x: jax.Array, keys: int, column: jax.Array) -> jax.Array:
    """Something like the scores, with one more key at the end."""
    rows = jnp.broadcast_shapes(x.shape[:3], column.shape[:3])
    pair = jnp.broadcast_to(x, (*rows, keys)), jnp.broadcast_to(column, (*rows, 1))
    return jnp.concatenate(pair, -1, dtype=x.dtype)


def _masked(x: jax.Array, hidden: jax.Array, scale: float) -> jax.Array:
    """The op shares a mask among the heads, so heads with masks of their own become examples."""
    if hidden.shape[1] == 1:
        return softmax(x, hidden, scale, SoftmaxType.SCALED_MASKED)
    rows, hidden = (jnp.broadcast_to(a, x.shape).reshape(-1, 1, *x.shape[2:]) for a in (x, hidden))
    return _masked(rows, hidden, scale).reshape(x.shape)


class Softmax(nn.Module):
    """softmax((inputs + bias) * scale_factor) over the keys of [batch, heads, queries, keys].

    A true `mask` hides. The `softmax_type` "off_by_one" adds 1 to the denominator, and "learnable"
    adds exp(softmax_offset), which is [1, heads, 1, 1]. A SoftmaxType there is the fusion type,
    as in version 1 of Transformer Engine.
    """

    scale_factor: float = 1.0
    softmax_fusion_type: SoftmaxType | str = SoftmaxType.SCALED
    softmax_type: SoftmaxType | str = "vanilla"

    def __call__(
        self,
        inputs: jax.Array,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        softmax_offset: jax.Array | None = None,
    ) -> jax.Array:
        x = float_array(inputs, "inputs")
        kind, sink = _kinds(self.softmax_fusion_type, self.softmax_type)
        if x.ndim != 4:
            raise UsageError(f"inputs has shape {x.shape}. Pass [batch, heads, queries, keys].")
        if (softmax_offset is not None) != (sink == "learnable"):
            raise UsageError("Pass a softmax_offset with softmax_type='learnable', and only then.")
        if mask is None and kind is SoftmaxType.SCALED_MASKED:
            raise UsageError("SCALED_MASKED needs a mask. Pass one, or use SCALED.")
        if mask is not None and kind is not SoftmaxType.SCALED_MASKED:
            warn_of_mask(kind.name, "SCALED_MASKED")
        if bias is not None:
            x += like_scores(bias, "bias", x.shape).astype(x.dtype)
        if mask is None and sink == "vanilla":
            return softmax(x, None, self.scale_factor, kind)

        batch, heads, queries, keys = x.shape
        hidden = jnp.zeros((1, 1, queries, keys), bool)
        if mask is not None:
            hidden |= like_scores(mask, "mask", x.shape) != 0
        if kind is SoftmaxType.SCALED_UPPER_TRIANG_MASKED:
            hidden |= ~jnp.tri(queries, keys, dtype=bool)[None, None]
        if sink == "vanilla":
            return _masked(x, hidden, self.scale_factor)
        zero = offset = jnp.zeros((1, 1, 1, 1))
        if softmax_offset is not None:
            offset = like_scores(softmax_offset, "softmax_offset", (batch, heads, queries, 1))
        logits = _with_column(x.astype(jnp.float32) * self.scale_factor, keys, offset)
        weights = _masked(logits, _with_column(hidden, keys, zero), 1.0)
        return weights[..., :keys].astype(x.dtype)
