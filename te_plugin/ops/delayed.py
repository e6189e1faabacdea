"""Casts under delayed scaling. They only mark where a scale is read and an amax is recorded.

`te.with_scales` gives those marks their meaning. Without it the scale reads as zero, which
selects the current scale, and the amax is dropped.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from te_plugin.casts import Cast
from te_plugin.errors import UsageError
from te_plugin.numerics import scaling
from te_plugin.numerics.quantized import Quantized


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a projection keeps its scales.

    `stack` has the lengths of the scans that its weight is stacked for. `owner` tells apart two
    models that were swapped separately.
    """

    name: str | None
    path: str
    stack: tuple[int, ...] = ()
    owner: Hashable = None


@dataclasses.dataclass(frozen=True)
class Site:
    place: Place
    operand: str
    rule: Cast
    backend: str = dataclasses.field(compare=False)


def _no_scale(layer: Any, *, site: Site) -> jax.Array:
    if site.operand == "grad":
        raise UsageError(
            f"The layer {site.place.path!r} uses delayed scaling, so its gradient needs the scale "
            "state. Wrap the step that calls grad:\n"
            "    scales = te.init_scales(step, *args)\n"
            "    result, scales = jax.jit(te.with_scales(step))(scales, *args)\n"
            "Or use Float8CurrentScaling, which has no state."
        )
    return jnp.zeros((), jnp.float32)


read_scale_p = Primitive("te_read_scale")
read_scale_p.def_impl(_no_scale)
read_scale_p.def_abstract_eval(
    lambda layer, *, site: layer.update(dtype=np.dtype(np.float32), weak_type=False)
)
mlir.register_lowering(read_scale_p, mlir.lower_fun(_no_scale, multiple_results=False))

# It passes the cast's scale through, and so is kept for exactly as long as the cast is.
record_amax_p = Primitive("te_record_amax")
record_amax_p.def_impl(lambda carried, amax, layer, *, site: carried)
record_amax_p.def_abstract_eval(lambda carried, amax, layer, *, site: carried)
mlir.register_lowering(record_amax_p, lambda _, carried, *__, site: [carried], cacheable=False)


def _record_batch(args: Sequence[Any], axes: Sequence[Any], *, site: Site) -> tuple[Any, Any]:
    carried, amax, layer = args
    return record_amax_p.bind(carried, scaling.amax(amax), layer, site=site), axes[0]


batching.primitive_batchers[record_amax_p] = _record_batch

# A projection's place, and its index in the flattened stack.
Reader = tuple[Place, Any]


def recorded(done: Quantized, sites: Sequence[tuple[Site, Any]]) -> Quantized:
    """The same cast, whose amax is recorded for each site and layer as long as it is used."""
    layouts = done.rowwise, done.columnwise
    if not any(layouts):
        return done
    scale_inv = (done.rowwise or done.columnwise).scale_inv
    for site, layer in sites:
        scale_inv = record_amax_p.bind(scale_inv, done.amax, layer, site=site)
    rowwise, columnwise = (x and dataclasses.replace(x, scale_inv=scale_inv) for x in layouts)
    return done._replace(rowwise=rowwise, columnwise=columnwise)
