"""Puts `custom_partitioning` off until a program is lowered.

JAX refuses a program that holds one if it is exported, has two meshes or is partitioned by GSPMD.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

Flat = Callable[..., list[Any]]

_split_p = Primitive("te_split")
_split_p.multiple_results = True
_split_p.def_abstract_eval(lambda *_, whole, **__: whole.out_avals)


@_split_p.def_impl
def _run(*arrays: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_split_p.bind, **params))(*arrays)


def _obstacle(module: Any) -> str | None:
    if module.lowering_parameters.for_export:
        return "an exported program cannot hold the rule; call the model inside jax.shard_map"
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return "GSPMD does not take the rule; set jax_use_shardy_partitioner=True"
    return None


def _lower(ctx: Any, *values: Any, whole: Any, split: Flat, refuse: Callable[[str], None]) -> Any:
    module = ctx.module_context
    count = getattr(module.axis_context, "num_devices", 1)
    if count > 1 and (obstacle := _obstacle(module)):
        refuse(obstacle)
        count = 1
    if count == 1:
        return mlir.lower_fun(jaxpr_as_fun(whole))(ctx, *values)
    # XLA knows devices by their places in the program, so any will stand for them.
    devices = module.axis_context.device_assignment or tuple(jax.devices()[:count])
    axes = dataclasses.replace(module.axis_context, device_assignment=devices)
    inner = ctx.replace(module_context=module.replace(axis_context=axes))
    return mlir.lower_fun(split)(inner, *values)


mlir.register_lowering(_split_p, _lower, cacheable=False)


def whole_or_split(
    whole: Flat, split: Flat, refuse: Callable[[str], None], arrays: Sequence[Any]
) -> list[Any]:
    """`split(*arrays)` on several devices. If that cannot be, `refuse` is told why."""
    return _split_p.bind(*arrays, whole=jax.make_jaxpr(whole)(*arrays), split=split, refuse=refuse)
