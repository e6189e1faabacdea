"""Who computes a table's gradient, how that is split over a mesh, and how a lookup gets it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from te_plugin.ops import ffi
from te_plugin.ops.dimensions import WIDTH, rows_of, tokens_of
from te_plugin.ops.dispatch import SCOPE, Device, Op
from te_plugin.ops.embedding import cuda, reference
from te_plugin.ops.embedding.reference import Ids, Rows, Table
from te_plugin.runtime.markers import with_gradient_of
from te_plugin.runtime.resolver import Backend
from te_plugin.sharding.wrapper import DimNames

_WORDS = "v"


def _dim_names(_: Table, rows: Rows, ids: Ids, addend: Table | None, **__: object) -> DimNames:
    table = f"{_WORDS} {WIDTH}"
    return DimNames(
        {"grad": rows_of(rows), "ids": " ".join(tokens_of(rows)), "addend": table}, table
    )


def _local(
    device: Device, rows: Rows, ids: Ids, addend: Table | None, *, words: int, dtype: DTypeLike
) -> Table:
    words //= device.count([_WORDS])
    run, ids = GRADIENT.alone(device.backend), ids - device.index([_WORDS]) * words
    if not device.axes(tokens_of(rows)):
        return run(rows, ids, addend, words=words, dtype=dtype)
    share = run(rows, ids, None, words=words, dtype=rows.dtype)
    total = device.sum(share, tokens_of(rows)).astype(dtype)
    return total if addend is None else total + addend


GRADIENT = Op(
    "embedding_gradient",
    [ffi.kernel("te_embedding_gradient", cuda.gradient)],
    reference.gradient,
    _dim_names,
    _local,
)


# A linear map, so that under vmap the examples can share one table and one gradient.
_lookup_p = Primitive("te_lookup")
_lookup_p.multiple_results = True


def _plainly(table: Table, ids: Ids, *, backend: Backend, dtype: DTypeLike) -> list[Array]:
    rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return [rows.astype(dtype), table]


def _types(table: ShapedArray, ids: ShapedArray, *, backend: Backend, dtype: DTypeLike) -> PyTree:
    shape, anywhere = (*ids.shape, table.shape[1]), table.sharding.update(spec=jax.P())
    return [table.update(shape=shape, dtype=dtype, sharding=anywhere), table]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **options: PyTree) -> PyTree:
    return _lookup_p.bind(*primals, **options), _lookup_p.bind(tangents[0], primals[1], **options)


def _transposed(cts: PyTree, table: PyTree, ids: Ids, *, backend: Backend, **_: object) -> PyTree:
    rows, total = (None if isinstance(ct, ad.Zero) else ct for ct in cts)
    if rows is not None:
        (words, _width), dtype = table.aval.shape, table.aval.dtype
        total = GRADIENT.on(backend)(rows, ids, total, words=words, dtype=dtype)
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
def looked_up(backend: Backend, table: Table, ids: Ids, rows: Rows) -> tuple[Rows, Table]:
    """Gives `rows`, which are those of the table at `ids`, their gradient.

    It also passes the table on. The gradient of a tied head that reads it from here comes back
    here, and the rows' gradient is added into that one.
    """
    own, passed = _lookup_p.bind(table, ids, backend=backend, dtype=rows.dtype)
    return with_gradient_of(own, rows), passed
