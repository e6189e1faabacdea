"""The scale state in two arrays for each kind of history, for a caller that never shows it.

The host takes time for every array that a step takes and returns, and a model has hundreds of
scales.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PyTree

from te_plugin.errors import UsageError
from te_plugin.fused.scale_marks import ScaleSite
from te_plugin.ops.pack.op import PACK, UNPACK
from te_plugin.quant import scaling
from te_plugin.quant.formats import History
from te_plugin.runtime.tracing import trace
from te_plugin.step.histories import advance_rows
from te_plugin.step.scales import NOT_RUN, Amaxes, Key, Sites, packer, threaded


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The entries in their order. JAX compares it in every step, so that goes by identity."""

    rule: History
    sites: Mapping[Key, ScaleSite]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A row for each entry, or for each layer of one that is stacked."""

    scale: Float32[Array, " rows"]
    amax_history: Float32[Array, "rows length"]
    layout: Layout = dataclasses.field(metadata={"static": True})


Tables = tuple[Table, ...]


def _new_tables(sites: Mapping[Key, ScaleSite]) -> Tables:
    by_rule = collections.defaultdict[PyTree, dict[Key, ScaleSite]](dict)
    for key, site in sites.items():
        by_rule[site.rule.history][key] = site

    def table(rule: History, own: Mapping[Key, ScaleSite]) -> Table:
        rows = sum(math.prod(site.weight.stack) for site in own.values())
        shapes: PyTree = (
            jax.ShapeDtypeStruct(s, np.float32) for s in [(rows,), (rows, rule.length)]
        )
        return Table(next(shapes), next(shapes), Layout(rule, own))

    return tuple(table(*each) for each in by_rule.items())


def _read(table: Table) -> dict[Key, Array]:
    sites = table.layout.sites
    unpack = UNPACK.on(packer(sites, [table.scale]))
    parts = unpack(table.scale, shapes=tuple(site.weight.stack for site in sites.values()))
    return dict(zip(sites, parts, strict=True))


def _advanced(table: Table, amaxes: Amaxes) -> Table:
    rule, sites = table.layout.rule, table.layout.sites
    found = [
        amaxes[key] if key in amaxes else jnp.full(site.weight.stack, NOT_RUN)
        for key, site in sites.items()
    ]
    limits = [scaling.largest(site.rule.dtype) for site in sites.values()]
    limit = np.repeat(np.array(limits, np.float32), [amax.size for amax in found])
    newest = PACK.on(packer(sites, found))(found)
    return Table(*advance_rows(table.scale, table.amax_history, newest, limit, rule), table.layout)


def with_tables(
    step: Callable[[], PyTree], tables: Tables, lacks: Callable[[Tables], Exception]
) -> tuple[PyTree, Tables]:
    """As `with_scales`, but for the rewriting of loops.

    If entries are missing, it raises `lacks` of the shapes of more tables, which start as zeros.
    """
    traced, finder = trace(step), Sites()
    sites = finder.in_program(traced.jaxpr)
    known = {key: site for table in tables for key, site in table.layout.sites.items()}
    if missing := {key: site for key, site in sites.items() if key not in known}:
        raise lacks(_new_tables(missing))
    for key, site in sites.items():
        if (site.weight.stack, site.rule) != (known[key].weight.stack, known[key].rule):
            raise UsageError(f"The layer {key[1]!r} has another stack or recipe than it first had.")
    scales = {key: scale for table in tables for key, scale in _read(table).items()}
    outputs, amaxes = threaded(traced.jaxpr, finder, scales)
    return traced.rebuild(outputs), tuple(_advanced(table, amaxes) for table in tables)
