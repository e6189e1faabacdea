"""The one description of attention. The pass, `te.ops.attention` and `te.flax` all make one."""

import dataclasses
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jaxtyping import Array, Float, Float32

from te_plugin.ops.attention.bits import Bits
from te_plugin.ops.attention.visibility import Visibility
from te_plugin.quant.pytrees import static
from te_plugin.runtime.registry import Call

Queries = Float[Array, "batch queries heads width"]
Keys = Float[Array, "batch keys kv_heads width"]
# The queries, the keys and the values.
Joined = Float[Array, "batch tokens 3 heads width"]
Bias = Float[Array, "#batch #heads #queries #keys"]
Sinks = Float[Array, "#batch #heads #queries 1"]
# Minus infinity in a row with no visible key.
LogSumExp = Float32[Array, "batch heads queries"]

# Kernels get a bias from here up to 0. One this low gives no weight, and fits in float16.
LOWEST_BIAS = -3e4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The scores are soft_cap * tanh(scale * query . key / soft_cap) + bias, where `visible`.

    A sink is one more score in its row, which takes weight and has no value. After the softmax,
    weights that are not `kept` are dropped. A query with no visible key gives zeros.
    """

    scale: float = static()
    soft_cap: float | None = static(default=None)
    visible: Visibility = dataclasses.field(default_factory=Visibility)
    bias: Bias | None = None
    sinks: Sinks | None = None
    kept: Bits | None = None

    def features(self, queries: int, keys: int) -> tuple[str, ...]:
        """What it asks of a kernel, in the report's words."""
        visible = self.visible.fitted(queries, keys)
        causal, bounds = visible.min_behind == 0, (visible.min_behind, visible.max_behind)
        kinds = {order.kind for order in visible.orders}
        window = causal and visible.max_behind is not None and visible.max_behind >= 0
        used = {
            "causal": causal,
            "window": window,
            "band": not window and bounds not in ((None, None), (0, None)),
            **{kind: kind in kinds for kind in ("lengths", "padding", "ids")},
            "mask": visible.mask is not None,
            "bias": self.bias is not None,
            "soft cap": self.soft_cap is not None,
            "sinks": self.sinks is not None,
            "dropout": self.kept is not None,
        }
        return tuple(name for name, is_used in used.items() if is_used)


class Gradients(NamedTuple):
    query: Queries
    key: Keys
    value: Keys
    bias: Bias | None = None
    sinks: Sinks | None = None


def call_of(query: Queries, key: Keys, value: Keys, spec: AttentionSpec, *_: Array) -> Call:
    """Its operands are the query, the key, the value and any bias."""
    arrays = (x for x in (query, key, value, spec.bias) if x is not None)
    return Call(
        tuple(x if isinstance(x, ShapedArray) else jax.typeof(x) for x in arrays),
        features=spec.features(query.shape[1], key.shape[1]),
    )


def summed_to(x: Array, like: Array) -> Array:
    """The gradient of `like`, from that of a broadcast of it."""
    spread = tuple(axis for axis, size in enumerate(like.shape) if size != x.shape[axis])
    return x.sum(spread, keepdims=True).astype(like.dtype)
