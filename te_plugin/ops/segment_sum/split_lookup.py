"""A lookup in a table that a mesh may split by word.

XLA would have each device look up its own words, and all-reduce rows that are mostly zeros. Where
it costs less, the devices trade their words for columns, and then only gather the rows.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from te_plugin.ops.arguments import as_index
from te_plugin.ops.dimensions import WIDTH, numbered
from te_plugin.ops.segment_sum.reference import Ids, Rows, Table
from te_plugin.quant.sources import rows_at
from te_plugin.sharding.meshes import mesh_of, partitions
from te_plugin.sharding.plans import SCATTERS
from te_plugin.sharding.shards import Shards
from te_plugin.sharding.wrapper import CallSite, DimNames, sharded

WORDS = "v"


def local(shards: Shards, ids: Ids, table: Table) -> Rows:
    axes, (words, width) = shards.axes([WORDS]), table.shape
    if axes and words < ids.size and not (shards.scattered or width % shards.count([WORDS])):
        columns = lax.all_to_all(table, axes, 1, 0, tiled=True)
        return lax.all_gather(rows_at(columns, ids), axes, axis=ids.ndim, tiled=True)
    own = rows_at(table, ids - shards.index([WORDS]) * words)
    return shards.sum(own, [WORDS], [*numbered("t", ids.ndim), WIDTH])


def is_split_by_us(table: Table, indices: Array) -> bool:
    """On an Explicit mesh the model has said how the rows are split, and XLA keeps the lookup."""
    mesh = mesh_of(jax.typeof(table), jax.typeof(indices))
    return bool(table.size and indices.size) and partitions(mesh) and not mesh.explicit_axes


def gathered_rows(table: Table, indices: Array, fill: float | None) -> Array:
    """A gather of whole rows, with no derivative. With no `fill` it clips."""
    tokens = numbered("t", indices.ndim - 1)
    operands = {"ids": " ".join(tokens), "table": f"{WORDS} {WIDTH}"}
    result = " ".join(x + SCATTERS for x in [*tokens, WIDTH])
    names = DimNames(operands, result, True, frugal=True, moves=True)

    ids = as_index(indices[..., 0], len(table), fill is None)
    rows = sharded(local, lambda _: names, CallSite(), ids, table, settings="lookup")
    return rows if fill is None else jnp.where(ids[..., None] < 0, float(fill), rows)
