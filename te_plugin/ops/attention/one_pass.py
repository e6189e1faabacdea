"""When our backward kernel walks the scores once, with atomics, and how it shares out the heads."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_plugin.ops import ffi
from te_plugin.ops.attention import cudnn
from te_plugin.runtime.probes import Capabilities

# As in csrc/hopper/attention/launch.h.
TILE = 128
_MAX_WIDTH = 128
# What the blocks in flight read and add to should stay in the L2 cache.
_CACHED_BYTES = 2**24
# With fewer blocks than this, some multiprocessors would be idle for long.
_MANY_BLOCKS = 512


class Walk(NamedTuple):
    """The float32 `totals` to add into. With none, the kernels walk twice."""

    totals: ffi.Results
    heads_per_block: int = 1
    sets_together: int = 1


TWICE = Walk({})


def walk_of(
    query: Sequence[int], value: Sequence[int], features: Sequence[str], machine: Capabilities
) -> Walk:
    """Atomics are for the calls that cuDNN could take, whose results do not repeat either."""
    (batch, queries, heads, width), (_, keys, kv_heads, value_width) = query, value
    widest = max(width, value_width)
    plain = cudnn.has_mask_for(features, queries, keys)
    if widest > _MAX_WIDTH or not plain or cudnn.asks_for_determinism(machine):
        return TWICE
    # For each element, a query and its output's gradient are read, and a total is added to.
    cached_heads, group = max(_CACHED_BYTES // (8 * queries * widest), 1), heads // kv_heads
    enough = batch * kv_heads * keys >= _MANY_BLOCKS * TILE
    per_block = group if group <= cached_heads and enough else 1
    sets = batch * heads // per_block

    def total(heads: int, tokens: int, width: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, heads, ffi.round_up(tokens, TILE), width), jnp.float32)

    totals = {"query_total": total(heads, queries, width)}
    if per_block < group:
        totals["key_total"] = total(kv_heads, keys, width)
        totals["value_total"] = total(kv_heads, keys, value_width)
    together = max(n for n in range(1, min(cached_heads, sets) + 1) if sets % n == 0)
    return Walk(totals, per_block, together)
