"""A lookup of rows and a sum of rows, each with the other as its gradient."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from te_plugin.ops.dispatch import SCOPE
from te_plugin.ops.gradients import Differentiable
from te_plugin.ops.segment_sum.op import SEGMENT_SUM
from te_plugin.ops.segment_sum.reference import Factors, Ids, Rows, Table
from te_plugin.quant.sources import rows_at
from te_plugin.runtime.markers import with_gradient_of
from te_plugin.runtime.resolver import Backend

# A linear map, so that under vmap the examples can share one table and one gradient.
_lookup_p = Primitive("te_lookup")
_lookup_p.multiple_results = True


def _plainly(table: Table, ids: Ids, *, dtype: DTypeLike, **_: object) -> list[Array]:
    return [rows_at(table, ids).astype(dtype), table]


def _types(table: ShapedArray, ids: ShapedArray, *, dtype: DTypeLike, **_: object) -> PyTree:
    shape, anywhere = (*ids.shape, table.shape[1]), table.sharding.update(spec=jax.P())
    return [table.update(shape=shape, dtype=dtype, sharding=anywhere), table]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **options: PyTree) -> PyTree:
    return _lookup_p.bind(*primals, **options), _lookup_p.bind(tangents[0], primals[1], **options)


def _transposed(
    cts: PyTree, table: PyTree, ids: Ids, *, backend: Backend, long: bool, **_: object
) -> PyTree:
    rows, total = (None if isinstance(ct, ad.Zero) else ct for ct in cts)
    if rows is not None:
        (words, _width), dtype = table.aval.shape, table.aval.dtype
        total = SEGMENT_SUM.on(backend)(rows, ids, total, segments=words, dtype=dtype, long=long)
    return total, None


def _mapped(args: Sequence[Array], axes: Sequence[int | None], **options: PyTree) -> PyTree:
    if axes[0] is None:
        return _lookup_p.bind(*args, **options), [axes[1], None]
    # Several tables are one long one.
    tables = jnp.moveaxis(args[0], axes[0], 0)
    ids = args[1][None] if axes[1] is None else jnp.moveaxis(args[1], axes[1], 0)
    starts = jnp.arange(len(tables), dtype=ids.dtype) * tables.shape[1]
    ids = jnp.where(ids < 0, -1, ids + starts.reshape(-1, *[1] * (ids.ndim - 1)))
    rows, passed = _lookup_p.bind(lax.collapse(tables, 0, 2), ids, **options)
    return [rows, passed.reshape(tables.shape)], [0, 0]


_lookup_p.def_impl(_plainly)
_lookup_p.def_abstract_eval(_types)
mlir.register_lowering(_lookup_p, mlir.lower_fun(_plainly))
ad.primitive_jvps[_lookup_p], ad.primitive_transposes[_lookup_p] = _jvp, _transposed
batching.primitive_batchers[_lookup_p] = _mapped


@jax.named_scope(SCOPE)
def looked_up(
    backend: Backend, table: Table, ids: Ids, rows: Rows, long: bool = True
) -> tuple[Rows, Table]:
    """Gives `rows`, which are those of the table at `ids`, their gradient.

    It also passes the table on. The gradient of a tied head that reads it from here comes back
    here, and the rows' gradient is added into that one.
    """
    own, passed = _lookup_p.bind(table, ids, backend=backend, dtype=rows.dtype, long=long)
    return with_gradient_of(own, rows), passed


def _spread(saved: PyTree, dy: Table) -> tuple[Rows, Factors | None]:
    rows, ids, factors = saved
    picked = rows_at(dy, ids).astype(jnp.float32)
    if factors is None:
        return picked.astype(rows.dtype), None
    # A row that is added to nothing may hold anything.
    dfactors = jnp.where(ids < 0, 0, jnp.sum(picked * rows.astype(jnp.float32), -1))
    return (picked * factors[..., None]).astype(rows.dtype), dfactors


@jax.named_scope(SCOPE)
def summed(
    backend: Backend, rows: Rows, ids: Ids, factors: Factors | None, segments: int, dtype: DTypeLike
) -> Table:
    """A segment sum with a gradient. An id of -1 adds its row to nothing."""

    def forward(inputs: PyTree, ids: Ids, _: object) -> tuple[Table, PyTree]:
        rows, factors = inputs
        total = SEGMENT_SUM.on(backend)(rows, ids, None, factors, segments=segments, dtype=dtype)
        # With no factors, only the rows' dtype is needed.
        return total, (rows[:0] if factors is None else rows, ids, factors)

    return Differentiable(forward, _spread)((rows, factors), ids)
