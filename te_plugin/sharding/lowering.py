"""Puts `custom_partitioning` off until a program is lowered.

JAX refuses a program that holds one if it is exported, has two meshes or is partitioned by GSPMD.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir

from te_plugin.runtime import private
from te_plugin.sharding.fingerprints import code_version, fingerprint

Flat = Callable[..., list[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class _Settings:
    """Lets anything be a parameter of a primitive, which JAX hashes and prints."""

    value: object = dataclasses.field(repr=False)


_split_p = Primitive("te_split")
_split_p.multiple_results = True
_split_p.def_abstract_eval(lambda *_, whole, **__: whole.out_avals)


@_split_p.def_impl
def _run(*arrays: jax.Array, **params: object) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_split_p.bind, **params))(*arrays)


def _obstacle(ctx: mlir.LoweringRuleContext) -> str | None:
    if private.is_exporting(ctx):
        return "an exported program cannot hold the rule; call the model inside jax.shard_map"
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return "GSPMD does not take the rule; set jax_use_shardy_partitioner=True"
    return None


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: object,
    whole: ClosedJaxpr,
    split: Flat,
    refuse: Callable[[str], None],
    settings: _Settings,
) -> Sequence[object]:
    several = private.device_count(ctx) > 1
    if several and (obstacle := _obstacle(ctx)):
        refuse(obstacle)
    elif several:
        results = mlir.lower_fun(split)(private.with_devices(ctx), *values)
        # XLA gets the op's body from a callback, so the compilation cache's key would not cover
        # it. The key covers this attribute, and XLA drops it. A frontend attribute would stay.
        digest = fingerprint((code_version(), whole, settings))
        results[0].owner.attributes["te_body"] = ir.StringAttr.get(digest)
        return results
    return mlir.lower_fun(jaxpr_as_fun(whole))(ctx, *values)


mlir.register_lowering(_split_p, _lower, cacheable=False)  # type: ignore[arg-type]
private.hide_jaxprs_from_hijax(_split_p)


def whole_or_split(
    whole: Flat,
    split: Flat,
    refuse: Callable[[str], None],
    arrays: Sequence[jax.Array],
    settings: object = None,
) -> list[jax.Array]:
    """`split(*arrays)` on several devices. If that cannot be, `refuse` is told why.

    `settings` has all that a device's share depends on, and the program of `whole` may not show.
    """
    program = jax.make_jaxpr(whole)(*arrays)
    return _split_p.bind(
        *arrays, whole=program, split=split, refuse=refuse, settings=_Settings(settings)
    )
