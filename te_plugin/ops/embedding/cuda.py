"""The kernel that adds sorted rows into a table, in place and in a fixed order."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from te_plugin.ops import ffi
from te_plugin.ops.embedding.reference import Ids, Rows, Table

_LANES = 8


def gradient(rows: Rows, ids: Ids, addend: Table | None, *, words: int, dtype: DTypeLike) -> Table:
    width = rows.shape[-1]
    table = jnp.zeros((words, width), dtype) if addend is None else addend
    table = ffi.as_matrix(table, 1, (1, _LANES))
    ids, order = lax.sort_key_val(ids.ravel(), jnp.arange(ids.size, dtype=jnp.int32))
    operands = {
        "rows": ffi.as_matrix(rows, rows.ndim - 1, (1, _LANES)),
        "ids": ids,
        "order": order,
        "addend": table,
    }
    results = {"table": ffi.result(table.shape, dtype)}
    found = ffi.call("te_embedding_gradient", operands, results, {"addend": "table"})
    return found["table"][:, :width]
